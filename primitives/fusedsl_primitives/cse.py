"""Common subexpression elimination, so that a value computed twice is saved once."""

from collections.abc import Hashable, Mapping, Sequence

import numpy as np
from jax.extend.core import DropVar, Jaxpr, JaxprEqn, Literal, Var

from fusedsl_primitives.jaxprs import assemble, rewire, substitute
from fusedsl_primitives.repeats import is_repeated_by_choice

_STATEFUL_WITHOUT_EFFECT = frozenset({"rng_uniform"})


def find_duplicates(eqns: Sequence[JaxprEqn]) -> dict[Var, Var]:
    """Map each result of an equation that repeats an earlier one to that one's result."""
    originals: dict[Var, Var] = {}
    first_seen: dict[Hashable, JaxprEqn] = {}
    for eqn in filter(_is_pure, eqns):
        first = first_seen.setdefault(_signature(rewire(eqn, originals)), eqn)
        if first is not eqn:
            originals.update(zip(eqn.outvars, first.outvars, strict=True))
    return originals


def without_duplicates(eqns: Sequence[JaxprEqn], originals: Mapping[Var, Var]) -> list[JaxprEqn]:
    return [rewire(eqn, originals) for eqn in eqns if originals.keys().isdisjoint(eqn.outvars)]


def merge_rematerialized(jaxpr: Jaxpr) -> Jaxpr:
    """Compute once each value that `jaxpr` rematerializes, when no derivative can follow."""
    originals = find_duplicates(list(filter(is_repeated_by_choice, jaxpr.eqns)))
    if not originals:
        return jaxpr
    eqns, outputs = without_duplicates(jaxpr.eqns, originals), substitute(jaxpr.outvars, originals)
    return assemble(jaxpr.invars, eqns, outputs, jaxpr.debug_info)


def _is_pure(eqn: JaxprEqn) -> bool:
    return not eqn.effects and eqn.primitive.name not in _STATEFUL_WITHOUT_EFFECT


def _signature(eqn: JaxprEqn) -> Hashable:
    operands = tuple(x if isinstance(x, Var) else literal_identity(x) for x in eqn.invars)
    results = tuple((var.aval, isinstance(var, DropVar)) for var in eqn.outvars)
    return eqn.primitive, operands, results, frozenset(eqn.params.items()), eqn.ctx


def literal_identity(literal: Literal) -> Hashable:
    """Return a key that compares by bits, so that 0.0 differs from -0.0 and NaN equals NaN."""
    return literal.aval, np.asarray(literal.val).tobytes()
