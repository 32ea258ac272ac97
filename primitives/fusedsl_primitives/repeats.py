"""Marking the equations that two fusions both run.

A gradient compares recomputed values with saved maxima, so both must get the same bits, and XLA
rounds differently from a kernel. The mark keeps an equation in kernels. It is a scope in the name
stack, which every transformation carries along.
"""

from collections.abc import Collection

from jax.extend.core import DropVar, Jaxpr, JaxprEqn, Var

_SCOPE = "fusedsl_repeated"


def is_repeated(eqn: JaxprEqn) -> bool:
    return any(scope.name == _SCOPE for scope in eqn.source_info.name_stack.stack)


def mark_repeated(first: Jaxpr, second: Jaxpr, unless: Collection[Var] = ()) -> tuple[Jaxpr, Jaxpr]:
    """Mark in both the equations that define the same variable, `unless` it is one of these."""
    shared = (_defined(first) & _defined(second)).difference(unless)
    return _marked(first, shared), _marked(second, shared)


def _defined(jaxpr: Jaxpr) -> set[Var]:
    return {var for eqn in jaxpr.eqns for var in eqn.outvars if not isinstance(var, DropVar)}


def _marked(jaxpr: Jaxpr, shared: set[Var]) -> Jaxpr:
    def mark(eqn: JaxprEqn) -> JaxprEqn:
        if shared.isdisjoint(eqn.outvars) or is_repeated(eqn):
            return eqn
        name_stack = eqn.source_info.name_stack.extend(_SCOPE)
        return eqn.replace(source_info=eqn.source_info.replace(name_stack=name_stack))

    return jaxpr.replace(eqns=[mark(eqn) for eqn in jaxpr.eqns])
