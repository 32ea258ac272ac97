"""`jax.checkpoint` around a fusion: its policy sees every equation inside."""

from collections.abc import Callable, Sequence
from typing import Any

from jax._src.interpreters import partial_eval as pe
from jax._src.util import weakref_lru_cache
from jax.extend.core import DropVar, Jaxpr, JaxprEqn, Var

from fusedsl_primitives.jaxprs import invert, keep, variables
from fusedsl_primitives.primitive import Compiler, fusion_p
from fusedsl_primitives.repeats import BY_CHECKPOINT, mark_rematerialized

Mask = Sequence[bool]


def _partial_eval_by_policy(
    policy: Callable[..., Any], is_unknown: Mask, is_at_hand: Mask, eqn: JaxprEqn
) -> tuple[JaxprEqn, JaxprEqn, Mask, Mask, list[Var]]:
    """Split a fusion into a forward and a backward one, and return the residuals between them."""
    known, staged, unknown_outputs, staged_outputs, count = _split_by_policy(
        eqn.params["jaxpr"], eqn.params["compiler"], tuple(is_unknown), policy
    )
    known_results = keep(eqn.outvars, invert(unknown_outputs))
    # A value that is a result anyway is saved as that, not a second time.
    outputs = zip(known.outvars, known_results, strict=False)
    results = {id(inner): outer for inner, outer in outputs if not isinstance(outer, DropVar)}
    fresh = [Var(var.aval) for var in staged.invars[:count]]
    residuals = zip(known.outvars[len(known_results) :], fresh, strict=True)
    saved = [results.get(id(inner), var) for inner, var in residuals]

    def call(jaxpr: Jaxpr, invars: list[Any], outvars: list[Var]) -> JaxprEqn:
        params = {**eqn.params, "jaxpr": jaxpr}
        return eqn.replace(invars=invars, outvars=outvars, params=params, effects=jaxpr.effects)

    return (
        call(known, keep(eqn.invars, invert(is_unknown)), [*known_results, *fresh]),
        call(staged, [*saved, *eqn.invars], keep(eqn.outvars, staged_outputs)),
        unknown_outputs,
        staged_outputs,
        [*variables(keep(eqn.invars, invert(is_at_hand))), *saved],
    )


@weakref_lru_cache
def _split_by_policy(
    jaxpr: Jaxpr, compiler: Compiler, is_unknown: tuple[bool, ...], policy: Callable[..., Any]
) -> tuple[Jaxpr, Jaxpr, Mask, Mask, int]:
    known, staged, unknown_outputs, staged_outputs, count = pe.partial_eval_jaxpr_custom(
        jaxpr, is_unknown, True, False, False, policy
    )
    if count:  # a saved value may be compared with a recomputed one
        left = {var for place in compiler.left_to_xla(known) for var in known.eqns[place].outvars}
        known, staged = mark_rematerialized(known, staged, BY_CHECKPOINT, unless=left)
    return known, staged, unknown_outputs, staged_outputs, count


pe.partial_eval_jaxpr_custom_rules[fusion_p] = _partial_eval_by_policy
