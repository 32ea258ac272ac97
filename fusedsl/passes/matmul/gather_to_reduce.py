"""Turns a gather of one element a row, from a matmul that is never stored, into a reduction.

    tanh(h @ w)[rows, labels]     ->     tanh(max(where(column == labels[:, None], h @ w, -inf), 1))

A gather would force the matmul into memory. So the pick moves up to the matmul itself, where it is
a reduction that waits for no other, and the arithmetic is done on the picked elements alone.
"""

import math
from collections.abc import Container, Mapping
from functools import cache

from fusedsl.analysis.lines import counted_axis
from fusedsl.analysis.never_stored import Followers, matmuls_behind
from fusedsl.ir.dtypes import I32
from fusedsl.ir.fusion import Expr
from fusedsl.ir.nodes import ElementwiseOp, ViewOp, is_view
from fusedsl.ir.tensor import TensorView, redefine
from fusedsl.ir.views import DynamicSlice, Gather, Slice, View
from fusedsl.ops.creation import constant, iota
from fusedsl.ops.elementwise import apply, where
from fusedsl.ops.reductions import reduce
from fusedsl.ops.views import broadcast_in_dim, reshape, transpose, view
from fusedsl.passes.mutator import Mutator
from fusedsl.support import limits


class ReducePicks(Mutator):
    def __init__(self) -> None:
        self._followers: Followers = {}
        self._steps: dict[TensorView, int] = {}  # on the longest path from a matmul to each

    def visit_Expr(self, expr: Expr) -> TensorView | None:
        if matmuls := matmuls_behind(expr, self._followers):
            steps = 0 if expr in matmuls else max(self._steps.get(x, 0) for x in expr.inputs)
            if steps < limits.SEARCHED_OPERATIONS:  # `pick_from` recurses along the path
                self._followers[expr.output], self._steps[expr.output] = matmuls, steps + 1
        elif is_view(expr, Gather | DynamicSlice | Slice):
            return _reduce_pick(expr, self._followers)
        return None


def _reduce_pick(pick: ViewOp, tiled: Container[TensorView]) -> TensorView | None:
    """Return what replaces `pick`, if it takes one element from every row of a `tiled` array."""
    source, *indices = pick.inputs
    if source not in tiled:
        return None
    rows: dict[int, int] = {}  # for each long axis of the result, the source's axis that it is
    picked_at: dict[int, TensorView] = {}  # for each other long axis of the source, the index
    for axis in (axis for axis, extent in enumerate(source.sizes) if extent > 1):
        index = view(pick.view, iota(source.shape, axis, I32), *indices)
        along = counted_axis(index, source.sizes[axis])
        if along is None or along in rows:
            picked_at[axis] = index
        else:
            rows[along] = axis
    if not picked_at or math.prod(source.sizes[axis] for axis in rows.values()) != pick.output.size:
        return None

    @cache
    def pick_from(x: TensorView, views: tuple[View, ...]) -> TensorView:
        """Return the pick from `x`, as seen through `views`."""
        match x.definition:
            case ElementwiseOp() as step if x in tiled:
                return redefine(step, [pick_from(operand, views) for operand in step.inputs])[0]
            case ViewOp(inputs=(operand,), view=kind) if x in tiled:
                return pick_from(operand, (kind, *views))
        seen = x
        for kind in views:
            seen = view(kind, seen)
        if x in tiled:
            return reshape(_masked_maximum(seen, rows, picked_at), pick.output.shape)
        return view(pick.view, seen, *indices)

    return pick_from(source, ())


def _masked_maximum(
    x: TensorView, rows: Mapping[int, int], picked_at: Mapping[int, TensorView]
) -> TensorView:
    """Pick from `x` by a maximum, which keeps the sign of a zero where a sum would not."""
    axes = [rows[axis] for axis in sorted(rows)]
    sizes = [x.sizes[axis] for axis in axes]
    for axis, index in picked_at.items():
        wanted = broadcast_in_dim(reshape(index, sizes), x.shape, axes)
        is_hit = apply("eq", iota(x.shape, axis, I32), wanted)
        x = where(is_hit, x, constant(-math.inf, x.dtype))
    found = reduce("max", x, tuple(axis for axis in range(x.ndim) if axis not in axes))
    return transpose(found, [sorted(axes).index(axis) for axis in axes])
