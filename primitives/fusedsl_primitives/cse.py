"""Common subexpression elimination, so that a value computed twice is saved once."""

from collections.abc import Hashable

import numpy as np
from jax.extend.core import DropVar, Jaxpr, JaxprEqn, Literal, Var

from fusedsl_primitives.jaxprs import Atom, assemble, rewire, substitute

_STATEFUL_WITHOUT_EFFECT = frozenset({"rng_uniform"})


def merge_duplicates(jaxpr: Jaxpr, leave: set[Var]) -> Jaxpr:
    """`jaxpr` with repeated equations computed once, except those that define any of `leave`."""
    renamed: dict[Var, Atom] = {}
    first_seen: dict[Hashable, JaxprEqn] = {}
    eqns = []
    for original in jaxpr.eqns:
        eqn = rewire(original, renamed)
        mergeable = leave.isdisjoint(eqn.outvars) and _is_pure(eqn)
        earlier = first_seen.setdefault(_signature(eqn), eqn) if mergeable else eqn
        if earlier is eqn:
            eqns.append(eqn)
        else:
            renamed.update(zip(eqn.outvars, earlier.outvars, strict=True))
    return assemble(jaxpr.invars, eqns, substitute(jaxpr.outvars, renamed), jaxpr.debug_info)


def _is_pure(eqn: JaxprEqn) -> bool:
    return not eqn.effects and eqn.primitive.name not in _STATEFUL_WITHOUT_EFFECT


def _signature(eqn: JaxprEqn) -> Hashable:
    operands = tuple(x if isinstance(x, Var) else literal_identity(x) for x in eqn.invars)
    results = tuple((var.aval, isinstance(var, DropVar)) for var in eqn.outvars)
    return eqn.primitive, operands, results, frozenset(eqn.params.items()), eqn.ctx


def literal_identity(literal: Literal) -> Hashable:
    """Literals are compared by their bits, which tells 0.0 from -0.0 and finds NaN equal."""
    return literal.aval, np.asarray(literal.val).tobytes()
