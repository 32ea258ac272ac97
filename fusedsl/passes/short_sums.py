"""Writes out a short reduction for each pair of points, such as a distance, term by term.

    ((x[:, None] - y) ** 2).sum(-1)   ->   (x[:, None, 0] - y[:, 0]) ** 2 + (x[:, None, 1] - ...

The result is elementwise, so each kernel that needs it can make it again, with the same bits, and
no array of pairs is stored. `segment/pairs.py` chooses the reductions.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from fusedsl.ir.base import Expr
from fusedsl.ir.dtypes import FLOATS, widened
from fusedsl.ir.fusion import Fusion
from fusedsl.ir.monoids import Unrolled, fold_in_halves
from fusedsl.ir.mutator import Mutator
from fusedsl.ir.nodes import ElementwiseOp, ReductionOp, ViewOp
from fusedsl.ir.pairs import MOST_FEATURES
from fusedsl.ir.tensor import TensorView, define
from fusedsl.ir.views import Broadcast
from fusedsl.ops.elementwise import apply, convert
from fusedsl.ops.views import broadcast_in_dim, reshape, slice_along, transpose

_MOST_INTERLEAVED = 4  # features, which a vector can pick out of a few whole loads


def unroll_short_sums(fusion: Fusion) -> Fusion:
    """Takes a simplified Fusion, and leaves one that has to be simplified again."""
    return _Unroll()(fusion) if any(map(_is_unrolled, fusion.exprs())) else fusion


def _is_unrolled(expr: Expr) -> bool:
    """A saved Fusion may ask for it of any reduction. Others than these stay loops."""
    match expr:
        case ReductionOp(monoid=Unrolled(dtype=dtype), inputs=(terms,), axes=axes):
            return dtype in FLOATS and 1 < math.prod(terms.sizes[a] for a in axes) <= MOST_FEATURES
    return False


class _Unroll(Mutator):
    def visit_ReductionOp(self, expr: ReductionOp) -> TensorView | None:
        if not _is_unrolled(expr):
            return None
        assert isinstance(expr.monoid, Unrolled)
        operation, dtype = expr.monoid.operation, expr.output.dtype
        terms = [convert(term, widened(dtype)) for term in _terms(expr.inputs[0], expr.axes)]
        total = fold_in_halves(partial(apply, operation), terms)
        # A sum starts from 0.0, so it is never -0.0.
        return convert(total + 0.0 if operation == "add" else total, dtype)


def _terms(x: TensorView, axes: Sequence[int]) -> Iterator[TensorView]:
    """Yields the slices of `x` along `axes`, each computed from slices of what `x` is made from."""
    steps, leaves = _arithmetic_behind(x)
    slices = {leaf: _slices(leaf, axes) for leaf in leaves}
    for point in np.ndindex(*(x.sizes[axis] for axis in axes)):
        values = {leaf: own[point] for leaf, own in slices.items()}
        for step in steps:
            operands = tuple(values[operand] for operand in step.inputs)
            values[step.output] = define(replace(step, inputs=operands))[0]
        yield values[x]


def _arithmetic_behind(x: TensorView) -> tuple[list[Expr], list[TensorView]]:
    """Returns the elementwise operations that make `x`, in order, and what they start from."""
    found, pending = {x}, [x]
    while pending:
        if isinstance(expr := pending.pop().definition, ElementwiseOp):
            pending += (new := set(expr.inputs) - found)
            found |= new
    ordered = sorted(found, key=lambda tensor: tensor.position)
    steps: list[Expr] = [t.definition for t in ordered if isinstance(t.definition, ElementwiseOp)]
    return steps, [t for t in ordered if not isinstance(t.definition, ElementwiseOp)]


def _slices(x: TensorView, axes: Sequence[int]) -> dict[tuple[int, ...], TensorView]:
    """Returns `x` at each point of `axes`. A broadcast is sliced before it is repeated."""
    core, own = x, tuple(range(x.ndim))
    match x.definition:
        case ViewOp(inputs=(source,), view=Broadcast(axes=spread)):
            core, own = source, spread
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    shape = tuple(x.sizes[axis] for axis in kept)
    places = [kept.index(axis) for axis in own if axis in kept]
    sliced = [own.index(axis) for axis in axes if axis in own]
    parts = {at: broadcast_in_dim(part, shape, places) for at, part in _parts(core, sliced)}
    return {
        point: parts[tuple(at for at, axis in zip(point, axes, strict=True) if axis in own)]
        for point in np.ndindex(*(x.sizes[axis] for axis in axes))
    }


def _parts(x: TensorView, axes: Sequence[int]) -> Iterator[tuple[tuple[int, ...], TensorView]]:
    """Yields each point of `axes`, and `x` at that point."""
    extents, kept = [x.sizes[a] for a in axes], [a for a in range(x.ndim) if a not in axes]
    shape = [x.sizes[axis] for axis in kept]
    if np.prod(extents) > _MOST_INTERLEAVED:  # Each part then lies in one piece.
        x, axes = transpose(x, [*axes, *kept]), range(len(axes))
    for point in np.ndindex(*extents):
        part = x
        for axis, at in zip(axes, point, strict=True):
            part = slice_along(part, axis, at, at + 1)
        yield point, reshape(part, shape)
