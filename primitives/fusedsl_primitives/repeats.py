"""Marking rematerialized equations: those that the forward and the backward fusion both run.

A gradient compares recomputed values with saved maxima, so both must get the same bits, and XLA
rounds differently from a kernel. The mark keeps an equation in kernels. It is a scope in the name
stack, which every transformation carries along.
"""

from collections.abc import Collection, Mapping

from jax.extend.core import DropVar, Jaxpr, JaxprEqn, Var

BY_CHECKPOINT = "fusedsl_repeated"
BY_CHOICE = "fusedsl_rematerialized"  # the compiler could have saved the value instead


def is_rematerialized(eqn: JaxprEqn, causes: Collection[str] = (BY_CHECKPOINT, BY_CHOICE)) -> bool:
    return any(scope.name in causes for scope in eqn.source_info.name_stack.stack)


def is_repeated_by_choice(eqn: JaxprEqn) -> bool:
    return is_rematerialized(eqn, [BY_CHOICE])


def mark_rematerialized(
    first: Jaxpr,
    second: Jaxpr,
    cause: str,
    unless: Collection[Var] = (),
    originals: Mapping[Var, Var] | None = None,
) -> tuple[Jaxpr, Jaxpr]:
    """Mark in both the equations that define the same variable, `unless` it is one of these.

    `originals` gives, for each duplicate in `second`, the variable that it counts as.
    """
    in_first, shared = _defined_variables(first).difference(unless), set()
    for var in _defined_variables(second):
        if (original := (originals or {}).get(var, var)) in in_first:
            shared |= {var, original}
    return _add_mark(first, shared, cause), _add_mark(second, shared, cause)


def _defined_variables(jaxpr: Jaxpr) -> set[Var]:
    return {var for eqn in jaxpr.eqns for var in eqn.outvars if not isinstance(var, DropVar)}


def _add_mark(jaxpr: Jaxpr, shared: set[Var], cause: str) -> Jaxpr:
    def mark(eqn: JaxprEqn) -> JaxprEqn:
        if shared.isdisjoint(eqn.outvars) or is_rematerialized(eqn, [cause]):
            return eqn
        name_stack = eqn.source_info.name_stack.extend(cause)
        return eqn.replace(source_info=eqn.source_info.replace(name_stack=name_stack))

    return jaxpr.replace(eqns=[mark(eqn) for eqn in jaxpr.eqns])
