"""The JVP of a jaxpr, put together from the JVPs of its equations.

Tracing through JAX's rules is slow, and a model repeats a few kinds of equation thousands of times.
So each kind is traced once, and copied.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
from jax._src import core, util
from jax.extend.core import Jaxpr, JaxprEqn, Var, jaxprs_in_params
from jax.extend.source_info_util import SourceInfo, new_source_info

from fusedsl_primitives.cse import literal_identity
from fusedsl_primitives.inlining import Inliner
from fusedsl_primitives.jaxprs import (
    Atom,
    bind,
    dependent_outputs,
    interleave,
    invert,
    keep,
    substitute,
    variables,
)
from fusedsl_primitives.tracing import trace


def has_tangent(aval: Any) -> bool:
    if isinstance(aval, core.AbstractToken):
        return False
    return getattr(aval.to_tangent_aval(), "dtype", None) != jax.dtypes.float0


def linearize(jaxpr: Jaxpr, active: Sequence[bool]) -> tuple[Jaxpr, list[Any], list[bool]]:
    """(constants, primals, active tangents) -> (results, nonzero tangents).

    Also gives the constants, and which results have such a tangent. No equation makes both a primal
    and a tangent.
    """
    given = {var: Var(var.aval.to_tangent_aval()) for var in keep(jaxpr.invars, active)}
    tangents: dict[Var, Atom] = dict(given)
    values: dict[Var, Atom] = {}
    joint = Inliner()
    for eqn in jaxpr.eqns:
        operands = variables(eqn.invars)
        moving = tuple(var in tangents for var in operands)
        if not any(moving):
            joint.copy(eqn, values)
            continue
        rule, source = _rule_for(eqn, moving)
        inputs = [*substitute(operands, values), *substitute(keep(operands, moving), tangents)]
        results = joint.append_traced(rule.jaxpr, rule.consts, inputs, source)
        count = len(eqn.outvars)
        values.update(zip(eqn.outvars, results[:count], strict=True))
        tangents.update(zip(keep(eqn.outvars, rule.nonzero), results[count:], strict=True))
    nonzero = [isinstance(atom, Var) and atom in tangents for atom in jaxpr.outvars]
    pushed = substitute(keep(jaxpr.outvars, nonzero), tangents)
    outputs = [*substitute(jaxpr.outvars, values), *pushed]
    return *joint.finish([*jaxpr.invars, *given.values()], outputs, jaxpr.debug_info), nonzero


class _Rule(NamedTuple):
    """What `linearize` gives, for one equation and the variables among its operands."""

    jaxpr: Jaxpr
    consts: list[Any]
    nonzero: list[bool]


@dataclass(frozen=True)
class _Kind:
    """An equation that equals every other with the same JVP."""

    signature: Hashable
    eqn: JaxprEqn = field(compare=False)


def _rule_for(eqn: JaxprEqn, moving: tuple[bool, ...]) -> tuple[_Rule, SourceInfo]:
    """And the source for the copies of its equations."""
    if eqn.effects or any(True for _ in jaxprs_in_params(eqn.params)):
        return _traced_rule(eqn, moving), new_source_info()  # a body has lines of its own
    operands = tuple(x.aval if isinstance(x, Var) else literal_identity(x) for x in eqn.invars)
    signature = eqn.primitive, operands, frozenset(eqn.params.items()), eqn.ctx
    return _shared_rule(_Kind(signature, eqn), moving), eqn.source_info


@util.cache()
def _shared_rule(kind: _Kind, moving: tuple[bool, ...]) -> _Rule:
    unnamed = SourceInfo(kind.eqn.source_info.traceback, new_source_info().name_stack)
    return _traced_rule(kind.eqn.replace(source_info=unnamed), moving)


def _traced_rule(eqn: JaxprEqn, moving: tuple[bool, ...]) -> _Rule:
    is_variable = [isinstance(atom, Var) for atom in eqn.invars]
    literals = [atom.val for atom in eqn.invars if not isinstance(atom, Var)]
    differentiable = [has_tangent(var.aval) for var in eqn.outvars]

    def jvp(primals: list[Any], tangents: list[Any]) -> list[Any]:
        def of_moving(*values: Any) -> tuple[list[Any], list[Any]]:
            operands = interleave(moving, values, keep(primals, invert(moving)))
            results = bind(eqn, *interleave(is_variable, operands, literals))
            return keep(results, differentiable), results

        # Unlike jax.jvp, this gives each primal and its tangent in separate equations.
        _, push, results = jax.linearize(of_moving, *keep(primals, moving), has_aux=True)
        return [*results, *push(*tangents)]

    avals = [var.aval for var in variables(eqn.invars)]
    joint, consts = trace(jvp, [avals, [aval.to_tangent_aval() for aval in keep(avals, moving)]])
    count = len(eqn.outvars)
    is_tangent = [False] * (len(consts) + len(avals)) + [True] * sum(moving)
    moved = dependent_outputs(joint, is_tangent)[count:]
    joint = joint.replace(outvars=keep(joint.outvars, [True] * count + moved))
    return _Rule(joint, consts, interleave(differentiable, moved, [False] * count))
