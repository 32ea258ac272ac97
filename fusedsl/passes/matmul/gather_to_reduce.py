"""Turns a gather of one element a row, from a matmul that is never stored, into a reduction.

    tanh(h @ w)[rows, labels]     ->     tanh(max(where(column == labels[:, None], h @ w, -inf), 1))

A gather would force the matmul into memory. So the pick moves up to the matmul itself, where it is
a reduction that waits for no other, and the arithmetic is done on the picked elements alone.
"""

import math
from collections.abc import Container
from dataclasses import dataclass, field, replace

from fusedsl.analysis.lines import counted_axis
from fusedsl.analysis.never_stored import Followers, matmuls_behind
from fusedsl.ir.dtypes import I32
from fusedsl.ir.edit.mutator import Mutator
from fusedsl.ir.fusion import Expr, Fusion
from fusedsl.ir.nodes import ElementwiseOp, ViewOp
from fusedsl.ir.tensor import TensorView, define
from fusedsl.ir.views import DynamicSlice, Gather, Slice, View
from fusedsl.ops.creation import constant, iota
from fusedsl.ops.elementwise import apply, where
from fusedsl.ops.reductions import reduce
from fusedsl.ops.views import broadcast_in_dim, reshape, transpose, view
from fusedsl.support import limits


def reduce_picks(fusion: Fusion) -> Fusion:
    return _ReducePicks()(fusion)


class _ReducePicks(Mutator):
    def __init__(self) -> None:
        self._followers: Followers = {}
        self._steps: dict[TensorView, int] = {}  # on the longest path from a matmul to each

    def visit_Expr(self, expr: Expr) -> TensorView | None:
        if matmuls := matmuls_behind(expr, self._followers):
            steps = 0 if expr in matmuls else max(self._steps.get(x, 0) for x in expr.inputs)
            if steps < limits.SEARCHED_OPERATIONS:  # `pick_from` recurses along the path
                self._followers[expr.output], self._steps[expr.output] = matmuls, steps + 1
        elif isinstance(expr, ViewOp) and (pick := _Pick.of(expr, self._followers)):
            return pick.pick_from(expr.inputs[0], ())
        return None


@dataclass
class _Pick:
    expr: ViewOp
    tiled: Container[TensorView]
    rows: dict[int, int]  # for each long axis of the result, the axis of the operand that it is
    picked_at: dict[int, TensorView]  # for each other long axis of the operand, the index picked
    made: dict[tuple[TensorView, tuple[View, ...]], TensorView] = field(default_factory=dict)

    @staticmethod
    def of(expr: ViewOp, tiled: Container[TensorView]) -> "_Pick | None":
        """Return the pick that `expr` is, if it takes one element from every row."""
        x, *indices = expr.inputs
        if x not in tiled or not isinstance(expr.view, Gather | DynamicSlice | Slice):
            return None
        rows: dict[int, int] = {}
        picked_at: dict[int, TensorView] = {}
        for axis in (axis for axis, extent in enumerate(x.sizes) if extent > 1):
            index = view(expr.view, iota(x.shape, axis, I32), *indices)
            along = counted_axis(index, x.sizes[axis])
            if along is None or along in rows:
                picked_at[axis] = index
            else:
                rows[along] = axis
        is_whole = math.prod(x.sizes[axis] for axis in rows.values()) == expr.output.size
        return _Pick(expr, tiled, rows, picked_at) if picked_at and is_whole else None

    def pick_from(self, x: TensorView, views: tuple[View, ...]) -> TensorView:
        """Return the pick from `x`, as seen through `views`."""
        if (x, views) not in self.made:
            self.made[x, views] = self._move_up(x, views)
        return self.made[x, views]

    def _move_up(self, x: TensorView, views: tuple[View, ...]) -> TensorView:
        match x.definition:
            case ElementwiseOp() as step if x in self.tiled:
                picked = tuple(self.pick_from(operand, views) for operand in step.inputs)
                return define(replace(step, inputs=picked))[0]
            case ViewOp(inputs=(operand,), view=kind) if x in self.tiled:
                return self.pick_from(operand, (kind, *views))
        seen = x
        for kind in views:
            seen = view(kind, seen)
        if x in self.tiled:
            return self._masked_maximum(seen)
        return view(self.expr.view, seen, *self.expr.inputs[1:])

    def _masked_maximum(self, x: TensorView) -> TensorView:
        """Pick from `x` by a maximum, which keeps the sign of a zero where a sum would not."""
        axes = [self.rows[axis] for axis in sorted(self.rows)]
        sizes = [x.sizes[axis] for axis in axes]
        for axis, index in self.picked_at.items():
            wanted = broadcast_in_dim(reshape(index, sizes), x.shape, axes)
            is_hit = apply("eq", iota(x.shape, axis, I32), wanted)
            x = where(is_hit, x, constant(-math.inf, x.dtype))
        found = reduce("max", x, tuple(axis for axis in range(x.ndim) if axis not in axes))
        in_order = transpose(found, [sorted(axes).index(axis) for axis in axes])
        return reshape(in_order, self.expr.output.shape)
