"""Picking one element a row from a product that is never stored.

A gather would force the product into memory. So the pick moves up to the product itself, where it
is a reduction that waits for no other, and the arithmetic is done on the picked elements alone.
"""

import math
from collections.abc import Container, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce as fold

from fusedsl import limits
from fusedsl.access.lines import counted_axis
from fusedsl.ir.base import Expr
from fusedsl.ir.dtypes import I32
from fusedsl.ir.fusion import Fusion
from fusedsl.ir.mutator import Mutator
from fusedsl.ir.nodes import ElementwiseOp, ViewOp
from fusedsl.ir.pairs import is_in_step
from fusedsl.ir.products import is_recomputed
from fusedsl.ir.tensor import TensorView, define
from fusedsl.ir.views import DynamicSlice, Gather, Slice, View
from fusedsl.ops.creation import constant, iota
from fusedsl.ops.elementwise import apply, where
from fusedsl.ops.reductions import reduce
from fusedsl.ops.views import broadcast_in_dim, reshape, transpose, view


def reduce_picks(fusion: Fusion) -> Fusion:
    return _ReducePicks()(fusion)


class _ReducePicks(Mutator):
    def __init__(self) -> None:
        # Such products, and what follows them in step, with the longest path from one.
        self._tiled: dict[TensorView, int] = {}

    def visit_Expr(self, expr: Expr) -> TensorView | None:
        sizes = {x.size for x in expr.inputs if x in self._tiled}
        if is_recomputed(expr) or (sizes and is_in_step(expr) and expr.output.size in sizes):
            steps = 0 if is_recomputed(expr) else max(self._tiled.get(x, 0) for x in expr.inputs)
            if steps < limits.SEARCHED_OPERATIONS:  # `from_` recurses along the path
                self._tiled[expr.output] = steps + 1
        elif sizes and isinstance(expr, ViewOp) and (pick := _Pick.of(expr, self._tiled)):
            return pick.from_(expr.inputs[0], ())
        return None


@dataclass
class _Pick:
    expr: ViewOp
    tiled: Container[TensorView]
    rows: dict[int, int]  # for each long axis of the result, the axis of the operand that it is
    places: dict[int, TensorView]  # for each other long axis of the operand, the index picked
    made: dict[tuple[TensorView, tuple[View, ...]], TensorView] = field(default_factory=dict)

    @staticmethod
    def of(expr: ViewOp, tiled: Container[TensorView]) -> "_Pick | None":
        """None, unless `expr` takes one element from every row."""
        x, *indices = expr.inputs
        if x not in tiled or not isinstance(expr.view, Gather | DynamicSlice | Slice):
            return None
        rows: dict[int, int] = {}
        places: dict[int, TensorView] = {}
        for axis in (axis for axis, extent in enumerate(x.sizes) if extent > 1):
            place = view(expr.view, iota(x.shape, axis, I32), *indices)
            along = counted_axis(place, x.sizes[axis])
            if along is None or along in rows:
                places[axis] = place
            else:
                rows[along] = axis
        is_whole = math.prod(x.sizes[axis] for axis in rows.values()) == expr.output.size
        return _Pick(expr, tiled, rows, places) if places and is_whole else None

    def from_(self, x: TensorView, views: tuple[View, ...]) -> TensorView:
        """The pick from `x`, as seen through `views`."""
        if (x, views) not in self.made:
            self.made[x, views] = self._moved_up(x, views)
        return self.made[x, views]

    def _moved_up(self, x: TensorView, views: tuple[View, ...]) -> TensorView:
        match x.definition:
            case ElementwiseOp() as step if x in self.tiled:
                picked = tuple(self.from_(operand, views) for operand in step.inputs)
                return define(replace(step, inputs=picked))[0]
            case ViewOp(inputs=(operand,), view=kind) if x in self.tiled:
                return self.from_(operand, (kind, *views))
        seen = fold(lambda tensor, kind: view(kind, tensor), views, x)
        if x in self.tiled:
            return self._masked_maximum(seen)
        return view(self.expr.view, seen, *self.expr.inputs[1:])

    def _masked_maximum(self, x: TensorView) -> TensorView:
        """Unlike a masked sum, it keeps the sign of a zero."""
        long = sorted(self.rows)
        axes: Sequence[int] = [self.rows[axis] for axis in long]
        sizes = [x.sizes[axis] for axis in axes]
        for axis, place in self.places.items():
            wanted = broadcast_in_dim(reshape(place, sizes), x.shape, axes)
            is_hit = apply("eq", iota(x.shape, axis, I32), wanted)
            x = where(is_hit, x, constant(-math.inf, x.dtype))
        found = reduce("max", x, tuple(axis for axis in range(x.ndim) if axis not in axes))
        in_order = transpose(found, [sorted(axes).index(axis) for axis in axes])
        return reshape(in_order, self.expr.output.shape)
