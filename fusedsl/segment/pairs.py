"""Finds in a jaxpr the arrays of pairs, such as `x[:, None] - y`, that kernels need not store."""

from collections import defaultdict
from collections.abc import Container, Hashable, Iterable

from jax.extend.core import Jaxpr, JaxprEqn, Var

from fusedsl.ir.pairs import LEAST_GROWTH
from fusedsl.segment.equations import (
    FOLDS,
    REDUCTIONS,
    SMALLEST,
    elements,
    is_arithmetic,
    is_in_step,
    is_large_product,
    makes_floats,
    matrices,
)
from fusedsl_primitives import is_repeated, is_repeated_by_choice, variables

MOST_FEATURES = 128  # terms that are summed for each pair, in all of its nested sums together
_LEAST_GROWTH = 2 * LEAST_GROWTH  # so that `ir/pairs.py` finds all that is found here
_STORED = "stored"  # stands among the reductions that read an array for any other reader


def arrays_of_pairs(eqns: Iterable[JaxprEqn], through_products: bool = True) -> set[Var]:
    """Finds the arrays in which two smaller ones meet, and the large ones that follow from them.

    With `through_products`, a large product is such an array too.
    """
    behind: dict[Var, int] = {}  # the size of the largest array that a value is made again from
    terms: dict[Var, int] = {}  # how many terms that takes for each element
    pairs, of_products = set[Var](), set[Var]()
    for eqn in eqns:
        operands = variables(eqn.invars)
        is_product = through_products and is_large_product(eqn)
        follows_product = not of_products.isdisjoint(operands)
        inner = max((terms.get(var, 1) for var in operands), default=1)
        most = 1 if follows_product or not _may_be_unrolled(eqn) else MOST_FEATURES // inner
        if not (is_product or _is_made_again(eqn, most)):
            continue
        sources = [behind.get(var, elements(var.aval)) for var in operands]
        largest = max(sources, default=0)
        is_reached = is_product or _joins(eqn, sources) or not pairs.isdisjoint(operands)
        for var in eqn.outvars:
            is_large = elements(var.aval) >= max(_LEAST_GROWTH * largest, SMALLEST)
            if is_large or eqn.primitive.name not in REDUCTIONS:
                behind[var], terms[var] = largest, inner * _terms_of(eqn)
            if is_large and is_reached:
                pairs.add(var)
                of_products.update([var] if is_product or follows_product else [])
    return pairs


def sums_to_unroll(jaxpr: Jaxpr, left: Container[int]) -> set[int]:
    """Finds the reductions over features that kernels write out, by their positions.

    An unrolled sum is slower, and rounds in an order of its own. So it is unrolled where two passes
    of a gradient both make it, which each can tell from its mark, and where it would otherwise be
    stored for reductions along different axes. XLA runs the equations at the positions in `left`.
    """
    eqns = {n: eqn for n, eqn in enumerate(jaxpr.eqns) if n not in left}
    short = {n for n, eqn in eqns.items() if _may_be_unrolled(eqn)}
    if not short:
        return set()
    pairs = arrays_of_pairs(eqns.values(), through_products=False)
    readers: dict[Var, set[Hashable]] = defaultdict(set)
    readers.update((var, {_STORED}) for var in variables(jaxpr.outvars))
    chosen = {_outline(eqns[n]) for n in short if is_repeated_by_choice(eqns[n])}
    for n, eqn in reversed(list(enumerate(jaxpr.eqns))):
        later = set().union(*(readers[var] for var in eqn.outvars))
        is_shared = n in short and eqn.outvars[0] in pairs and len(later) > 1
        if is_unrolled := is_shared and _STORED not in later:
            chosen.add(_outline(eqn))
        passes_on = n in eqns and (is_unrolled or _is_made_again(eqn, 1))
        for var in variables(eqn.invars):
            readers[var] |= later if passes_on else _axes_reduced(eqn) if n in eqns else {_STORED}
    # A value that is written twice must have the same bits both times.
    return {n for n in short if _outline(eqns[n]) in chosen}


def _may_be_unrolled(eqn: JaxprEqn) -> bool:
    """Tells it from the equation alone, so that both passes of a gradient agree."""
    if eqn.primitive.name not in REDUCTIONS or not makes_floats(eqn):
        return False
    is_short = 1 < _terms_of(eqn) <= MOST_FEATURES and elements(eqn.outvars[0].aval) >= SMALLEST
    # The copy that a checkpoint makes is in another fusion, which might decide otherwise.
    return is_short and (is_repeated_by_choice(eqn) or not is_repeated(eqn))


def _terms_of(eqn: JaxprEqn) -> int:
    if eqn.primitive.name not in REDUCTIONS:
        return 1
    return max(elements(eqn.invars[0].aval) // max(elements(eqn.outvars[0].aval), 1), 1)


def _outline(reduction: JaxprEqn) -> Hashable:
    return reduction.primitive, elements(reduction.invars[0].aval), _terms_of(reduction)


def _axes_reduced(eqn: JaxprEqn) -> set[Hashable]:
    """Describes how `eqn` reads an array. A product takes it in tiles, along both of its axes."""
    if eqn.primitive.name == "dot_general":
        return {"rows", "columns"}
    return {eqn.params["axes"] if eqn.primitive.name in FOLDS else _STORED}


def _is_made_again(eqn: JaxprEqn, most_terms: int) -> bool:
    """Tells whether a kernel that reads the result of `eqn` can compute it on the spot."""
    if eqn.primitive.name == "dot_general":
        return matrices(eqn).terms == 1
    if eqn.primitive.name in REDUCTIONS:
        return _terms_of(eqn) <= most_terms
    return is_in_step(eqn)


def _joins(eqn: JaxprEqn, sources: list[int]) -> bool:
    """Tells whether `eqn` combines two arrays of data, which a mask from indices does not."""
    combines = is_arithmetic(eqn) or eqn.primitive.name == "dot_general"
    return combines and makes_floats(eqn) and sum(size > 1 for size in sources) > 1
