"""Finds in a jaxpr the arrays of pairs, such as `x[:, None] - y`, that kernels need not store."""

from collections.abc import Container, Iterable
from typing import NamedTuple

from jax.extend.core import Jaxpr, JaxprEqn, Var

from fusedsl.ir.pairs import LEAST_GROWTH, MOST_FEATURES
from fusedsl.segment.equations import (
    REDUCTIONS,
    SMALLEST,
    elements,
    is_arithmetic,
    is_in_step,
    is_large_product,
    makes_floats,
    matrices,
)
from fusedsl_primitives import is_repeated_by_choice, variables

_LEAST_GROWTH = 2 * LEAST_GROWTH  # so that `ir/pairs.py` finds all that is found here


class _Origin(NamedTuple):
    """What it takes to make an array again."""

    source: int  # the size of the largest array that is read or spread for it
    terms: int = 1  # that are summed for each element
    has_product: bool = False


def arrays_of_pairs(
    eqns: Iterable[JaxprEqn], through_products: bool = True, stored: Container[Var] = ()
) -> set[Var]:
    """Finds the arrays in which two smaller ones meet, and the large ones that follow from them.

    With `through_products`, a large product is such an array too. What is `stored` is not.
    """
    origins: dict[Var, _Origin] = {}
    pairs = set[Var]()

    def origin_of(operand: Var, size: int) -> _Origin:
        """An array that is spread counts whole, since another fusion may get it as an input."""
        own = _Origin(elements(operand.aval))
        found = origins.get(operand, own)
        is_spread = own.source < size and operand not in pairs and found.source > 1
        return own if is_spread else found

    for eqn in eqns:
        operands = variables(eqn.invars)
        size = max((elements(var.aval) for var in eqn.outvars), default=0)
        parts = [origin_of(var, size) for var in operands]
        is_product = through_products and is_large_product(eqn)
        origin = _Origin(
            max((part.source for part in parts), default=0),
            max((part.terms for part in parts), default=1) * _terms_of(eqn),
            is_product or any(part.has_product for part in parts),
        )
        if not (is_product or _is_made_again(eqn, origin)):
            continue
        is_large = size >= max(_LEAST_GROWTH * origin.source, SMALLEST)
        is_reached = is_product or _joins(eqn, parts) or not pairs.isdisjoint(operands)
        made = [var for var in eqn.outvars if var not in stored]
        if is_large or eqn.primitive.name not in REDUCTIONS:
            origins.update(dict.fromkeys(made, origin))
        if is_large and is_reached:
            pairs.update(made)
    return pairs


def sums_to_unroll(jaxpr: Jaxpr) -> set[int]:
    """Finds the reductions over the features of pairs, by their positions.

    Kernels write them out term by term, in an order that no schedule changes. What reads a sum has
    no say, because a custom rule or a checkpoint may make it again in another fusion, for other
    readers, and compare the two.
    """
    short = {n: eqn for n, eqn in enumerate(jaxpr.eqns) if _is_short_sum(eqn)}
    if not short:
        return set()
    # Whoever gets the terms as a result sums them in a loop.
    terms = set(variables(jaxpr.outvars)) - {eqn.outvars[0] for eqn in short.values()}
    pairs = arrays_of_pairs(jaxpr.eqns, through_products=False, stored=terms)
    return {n for n, eqn in short.items() if eqn.outvars[0] in pairs or is_repeated_by_choice(eqn)}


def _is_short_sum(eqn: JaxprEqn) -> bool:
    is_short = 1 < _terms_of(eqn) <= MOST_FEATURES
    return is_short and makes_floats(eqn) and elements(eqn.outvars[0].aval) >= SMALLEST


def _terms_of(eqn: JaxprEqn) -> int:
    if eqn.primitive.name not in REDUCTIONS:
        return 1
    return max(elements(eqn.invars[0].aval) // max(elements(eqn.outvars[0].aval), 1), 1)


def _is_made_again(eqn: JaxprEqn, origin: _Origin) -> bool:
    """Tells whether a kernel that reads the result of `eqn` can compute it on the spot."""
    if eqn.primitive.name == "dot_general":
        return matrices(eqn).terms == 1
    if _terms_of(eqn) > 1:
        return _is_short_sum(eqn) and origin.terms <= MOST_FEATURES and not origin.has_product
    return is_in_step(eqn)


def _joins(eqn: JaxprEqn, operands: list[_Origin]) -> bool:
    """Tells whether `eqn` combines two arrays of data, which a mask from indices does not."""
    combines = is_arithmetic(eqn) or eqn.primitive.name == "dot_general"
    return combines and makes_floats(eqn) and sum(x.source > 1 for x in operands) > 1
