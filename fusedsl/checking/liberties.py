"""Finds the equations that the numerical promise lets a kernel round otherwise than JAX does."""

from collections import Counter
from collections.abc import Collection, Iterator

from jax.extend.core import Jaxpr, JaxprEqn, Var, jaxprs_in_params

from fusedsl.ir.dtypes import HALVES
from fusedsl_primitives import carries_of, variables

ADDITIONS = ("add", "add_any", "sub")
UNDERFLOWING = ("mul", "div", "square", "convert_element_type")
_SUMS = ("reduce_sum", "dot_general")


def rewritable_equations(jaxpr: Jaxpr) -> set[int]:
    """Number the equations that a one-pass form, such as online softmax, may round otherwise."""
    summed: set[Var] = set()
    for eqn in reversed(jaxpr.eqns):
        if eqn.primitive.name in _SUMS or summed & {*eqn.outvars}:
            summed.update(variables(eqn.invars))
    terms = summed & _dependents(jaxpr, ["reduce_max", "reduce_min"])  # are kept in float32
    factored = _dependents(jaxpr, ["dot_general"]) & _dependents(jaxpr, ["reduce_sum"])

    def is_rewritable(name: str, result: Var) -> bool:
        is_term = name in (*ADDITIONS, *UNDERFLOWING) and result in terms
        is_half = getattr(result.aval, "dtype", None) in HALVES
        return (is_term and is_half) or (name in ADDITIONS and result in factored)

    eqns = ((n, eqn.primitive.name, x) for n, eqn in enumerate(jaxpr.eqns) for x in eqn.outvars)
    return {n for n, name, result in eqns if is_rewritable(name, result)}


def accumulations(loop: JaxprEqn, body: Jaxpr) -> Iterator[JaxprEqn]:
    """Yield the additions in a loop's flat body by which a carry only accumulates sums.

    Each program of a kernel may keep such a carry of its own, and they are added in the end.
    """
    carried = carries_of(loop)
    first = len(body.invars) - len(loop.invars) + carried.start
    sums = _dependents(body, _SUMS)
    for carry, following in zip(body.invars[first:][: len(carried)], body.outvars, strict=False):
        chain = _additions_to(carry, body)
        if chain and chain[-1].outvars[0] is following and following in sums:
            yield from chain


def _additions_to(total: Var, jaxpr: Jaxpr) -> list[JaxprEqn]:
    """List the additions that `total` goes through in turn, or none if anything else reads it."""
    uses = Counter(variables([*jaxpr.outvars, *(x for eqn in jaxpr.eqns for x in eqn.invars)]))
    chain = []
    for eqn in jaxpr.eqns:
        if total in variables(eqn.invars):
            is_subtracted = eqn.primitive.name == "sub" and eqn.invars[1] is total
            if eqn.primitive.name not in ADDITIONS or is_subtracted or uses[total] > 1:
                return []
            chain.append(eqn)
            total = eqn.outvars[0]
    return chain if uses[total] == 1 else []


def _dependents(jaxpr: Jaxpr, names: Collection[str]) -> set[Var]:
    """Return the values that come from one of these primitives, or from a body that has one."""
    found: set[Var] = set()
    for eqn in jaxpr.eqns:
        if _has_any(eqn, names) or found & {*variables(eqn.invars)}:
            found.update(eqn.outvars)
    return found


def _has_any(eqn: JaxprEqn, names: Collection[str]) -> bool:
    inner = (x for body in jaxprs_in_params(eqn.params) for x in body.eqns)
    return eqn.primitive.name in names or any(_has_any(x, names) for x in inner)
