"""Opening `custom_jvp` calls after differentiation, without losing their rules.

A closed call (`jax.nn.softmax` on JAX 0.12) hides its reductions from the choice of residuals.
Simply inlining it would make the next derivative wrong. So the body is inlined behind
`stop_gradient`, and its results pass through an identity that carries the rule:

    custom_jvp_call[f, rule](x)  ->  custom_jvp_call[identity, rule](f(stop_gradient(x)), x)
"""

from functools import partial
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Var
from jax.extend.source_info_util import new_source_info

from fusedsl_primitives.builtin import builtin_name
from fusedsl_primitives.inlining import Inliner, flatten_to_operands
from fusedsl_primitives.jaxprs import Atom, assemble, bind, reads_any, replay, source_of, substitute
from fusedsl_primitives.tracing import trace


def open_custom_jvps(jaxpr: Jaxpr, tangents: set[Var]) -> tuple[Jaxpr, list[Any]]:
    """Open the calls that read no tangent; `stop_gradient` on one could not be transposed."""

    def can_open(eqn: JaxprEqn) -> bool:
        if builtin_name(eqn) != "custom_jvp_call" or eqn.params["symbolic_zeros"]:
            return False
        return not eqn.effects and not reads_any(eqn, tangents)

    if not any(map(can_open, jaxpr.eqns)):
        return jaxpr, []
    inliner = Inliner()
    renamed: dict[Var, Atom] = {}
    for eqn in jaxpr.eqns:
        if can_open(eqn):
            opened = trace(partial(_apply_opened, eqn, jaxpr), [x.aval for x in eqn.invars])
            operands = substitute(eqn.invars, renamed)
            results = inliner.append_traced(*opened, operands, new_source_info())
            renamed.update(zip(eqn.outvars, results, strict=True))
        else:
            inliner.copy(eqn, renamed)
    return inliner.finish(jaxpr.invars, substitute(jaxpr.outvars, renamed), jaxpr.debug_info)


def _apply_opened(call: JaxprEqn, within: Jaxpr, *args: Any) -> list[Any]:
    @jax.custom_jvp
    def with_rule(results: list[Any], args: tuple[Any, ...]) -> list[Any]:
        return results

    @with_rule.defjvp
    def rule(primals: Any, tangents: Any) -> Any:
        return jax.jvp(partial(bind, call), primals[1], tangents[1])

    inputs = [Var(atom.aval) for atom in call.invars]
    outputs = [Var(var.aval) for var in call.outvars]
    alone = call.replace(invars=[*inputs], outvars=outputs)
    body, consts = flatten_to_operands(assemble(inputs, [alone], outputs, within.debug_info))
    with source_of(call):
        stopped = jax.lax.stop_gradient(args)
    results = replay(body, *consts, *stopped)
    with source_of(call):
        return with_rule(results, args)
