"""Finds in a jaxpr the arrays of pairs, such as `x[:, None] - y`, that kernels need not store.

Its bounds are stricter than those of `ir/pairs.py`. So a sum over features that it lets a backward
pass repeat is unrolled in both passes, and has the same bits in both.
"""

from collections.abc import Iterable

from jax.extend.core import JaxprEqn, Var

from fusedsl.ir.dtypes import FLOATS
from fusedsl.ir.pairs import LEAST_GROWTH, MOST_FEATURES
from fusedsl.segment.equations import (
    REDUCTIONS,
    SMALLEST,
    elements,
    is_arithmetic,
    is_in_step,
    is_large_product,
    matrices,
)
from fusedsl_primitives import variables

_LEAST_GROWTH = 2 * LEAST_GROWTH


def arrays_of_pairs(eqns: Iterable[JaxprEqn], through_products: bool = True) -> set[Var]:
    """Finds the arrays in which two smaller ones meet, and the large ones that follow from them.

    With `through_products`, a large product is such an array too.
    """
    behind: dict[Var, int] = {}  # the size of the largest array that a value is made again from
    pairs, of_products = set[Var](), set[Var]()
    for eqn in eqns:
        operands = variables(eqn.invars)
        is_product = through_products and is_large_product(eqn)
        follows_product = not of_products.isdisjoint(operands)
        if not (is_product or _is_made_again(eqn, 1 if follows_product else MOST_FEATURES)):
            continue
        sources = [behind.get(var, elements(var.aval)) for var in operands]
        largest = max(sources, default=0)
        is_reached = is_product or _joins(eqn, sources) or not pairs.isdisjoint(operands)
        for var in eqn.outvars:
            is_large = elements(var.aval) >= max(_LEAST_GROWTH * largest, SMALLEST)
            if is_large or eqn.primitive.name not in REDUCTIONS:
                behind[var] = largest
            if is_large and is_reached:
                pairs.add(var)
                of_products.update([var] if is_product or follows_product else [])
    return pairs


def _is_made_again(eqn: JaxprEqn, most_terms: int) -> bool:
    """Tells whether a kernel that reads the result of `eqn` can compute it on the spot."""
    if eqn.primitive.name == "dot_general":
        return matrices(eqn).terms == 1
    if eqn.primitive.name in REDUCTIONS:
        terms, result = elements(eqn.invars[0].aval), elements(eqn.outvars[0].aval)
        return terms <= (most_terms if _is_float(eqn) else 1) * result
    return is_in_step(eqn)


def _joins(eqn: JaxprEqn, sources: list[int]) -> bool:
    """Tells whether `eqn` combines two arrays of data, which a mask from indices does not."""
    combines = is_arithmetic(eqn) or eqn.primitive.name == "dot_general"
    return combines and _is_float(eqn) and sum(size > 1 for size in sources) > 1


def _is_float(eqn: JaxprEqn) -> bool:
    return getattr(eqn.outvars[0].aval, "dtype", None) in FLOATS
