"""Letting a row's term cancel against a product as cleanly as it can.

Exchanged sums leave `p * (g @ v.T) - p * sum(g * o)`. Where a row of `o` is a row of `v`, as for a
query that sees one key, JAX's difference is zero. So is this one, if the sum is made by a matrix
product too, in the same order. And the difference is taken before `p` scales and rounds its sides.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from fusedsl.ir.base import Expr
from fusedsl.ir.dtypes import I32
from fusedsl.ir.fusion import Fusion
from fusedsl.ir.monoids import Plain
from fusedsl.ir.mutator import Mutator
from fusedsl.ir.nodes import ElementwiseOp, ReductionOp, ViewOp
from fusedsl.ir.products import Dot, is_recomputed, sides_of
from fusedsl.ir.tensor import TensorView, define
from fusedsl.ops.creation import constant, iota
from fusedsl.ops.elementwise import apply, where
from fusedsl.ops.indexing import pad
from fusedsl.ops.reductions import reduce
from fusedsl.ops.views import broadcast_in_dim, reshape, slice_along, transpose
from fusedsl.passes.picks import is_in_step

_BLOCK = 16  # rows, which are multiplied all with all: the fewest that tensor cores take


class _RowTerm(NamedTuple):
    total: Expr
    monoid: Dot  # of the product with which it shares a factor
    difference: Expr  # in which the two meet


def match_row_terms(fusion: Fusion) -> Fusion:
    """`fusion` is simplified."""
    found = list(_row_terms(fusion.exprs()))
    return _Match(found)(fusion) if found else fusion


def _row_terms(exprs: Sequence[Expr]) -> Iterator[_RowTerm]:
    products = defaultdict(list)
    for product in filter(is_recomputed, exprs):
        for x in product.inputs:
            products[_source(x), x.dtype, sides_of(product)[2]].append(product)
    for total in exprs if products else ():
        for x in _factors(total):
            for product in products[_source(x), x.dtype, x.size // max(total.output.size, 1)]:
                assert isinstance(product, ReductionOp) and isinstance(product.monoid, Dot)
                meeting = _meeting(exprs, total.output, product.output)
                if meeting and meeting.label in ("add", "sub"):
                    yield _RowTerm(total, product.monoid, meeting)


def _factors(total: Expr) -> tuple[TensorView, ...]:
    """Of a sum along each row of the product of two different arrays. Otherwise there are none."""
    match total:
        case ReductionOp(monoid=Plain(operation="add"), inputs=(terms,), axes=(_,)):
            pair = _multiplied(terms)
            return pair if terms.ndim > 1 and len(set(pair)) == 2 else ()
    return ()


def _multiplied(x: TensorView) -> tuple[TensorView, ...]:
    return x.definition.inputs if x.definition and x.definition.label == "mul" else ()


def _source(x: TensorView) -> TensorView:
    while isinstance(x.definition, ViewOp) and is_in_step(x.definition):
        x = x.definition.inputs[0]
    return x


def _meeting(exprs: Sequence[Expr], a: TensorView, b: TensorView) -> Expr | None:
    """The first operation that follows both, element by element."""
    after_a, after_b = {a}, {b}
    for expr in filter(is_in_step, exprs):
        reached = [after for after in (after_a, after_b) if not after.isdisjoint(expr.inputs)]
        if len(reached) == 2:
            return expr
        for after in reached:
            after.add(expr.output)
    return None


class _Match(Mutator):
    def __init__(self, found: Sequence[_RowTerm]) -> None:
        self._monoids = {term.total: replace(term.monoid, is_ordered=True) for term in found}
        self._differences = {term.difference for term in found}

    def visit_ReductionOp(self, expr: ReductionOp) -> TensorView | None:
        if self.original not in self._monoids:
            return None
        (summed,), sizes = expr.axes, expr.inputs[0].sizes
        kept = [axis for axis in range(len(sizes)) if axis != summed]
        order = sorted(kept, key=lambda axis: sizes[axis])  # the longest needs the least padding
        a, b = (transpose(x, [*order, summed]) for x in _factors(expr))
        sums = _row_by_row(a, b, self._monoids[self.original])
        return transpose(sums, [order.index(axis) for axis in kept])

    def visit_ElementwiseOp(self, expr: ElementwiseOp) -> TensorView | None:
        if self.original not in self._differences:
            return None
        for (p, x), (q, y) in itertools.product(
            *(itertools.permutations(_multiplied(side), 2) for side in expr.inputs)
        ):
            if p is q:
                return p * apply(expr.operation, x, y)
        return None


def _row_by_row(a: TensorView, b: TensorView, monoid: Dot) -> TensorView:
    """`sum(a * b, -1)`, as the diagonals of the products of blocks of rows."""
    *batch, rows, terms = a.sizes
    widths = [*[(0, 0)] * len(batch), (0, -rows % _BLOCK), (0, 0)]
    a, b = (reshape(pad(x, widths), (*batch, -1, _BLOCK, terms)) for x in (a, b))
    row, column, term = range(a.ndim - 2, a.ndim + 1)
    shape = (*a.sizes[:-1], _BLOCK, terms)
    left = broadcast_in_dim(a, shape, [*range(row), row, term])
    right = broadcast_in_dim(b, shape, [*range(row), column, term])
    (squares,) = define(ReductionOp((left, right), monoid, (term,)))
    is_diagonal = apply("eq", *(iota(squares.shape, axis, I32) for axis in (row, column)))
    sums = reduce("add", where(is_diagonal, squares, constant(0, squares.dtype)), (column,))
    return slice_along(reshape(sums, (*batch, -1)), len(batch), 0, rows)
