"""What one device computes of a Fusion: the same on its shards, and collectives for reductions.

sum(x * 2), with x of (8, 6) cut in two by rows    ->    psum(sum(x * 2)), with x of (4, 6)
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

import jax.numpy as jnp
import numpy as np
from jax import lax

from fusedsl.ir import dtypes
from fusedsl.ir.edit.cloner import Cloner
from fusedsl.ir.fusion import Expr, Fusion, TensorType
from fusedsl.ir.matmul import Dot
from fusedsl.ir.monoids import BinaryReduction
from fusedsl.ir.nodes import FullOp, GlueOp, IotaOp, ReductionOp, ViewOp
from fusedsl.ir.tensor import TensorView, add_input, define, redefine
from fusedsl.ir.views import Broadcast, DynamicSlice, Gather, Reshape, Slice, View, Window
from fusedsl.ops.creation import iota
from fusedsl.ops.elementwise import convert
from fusedsl.ops.reductions import reduce
from fusedsl_primitives import Factors, Layout


def one_shard(fusion: Fusion, factors: Mapping[TensorView, Factors], layout: Layout) -> Fusion:
    cutter = _Cutter(factors, layout)
    cloner = Cloner(fusion.name, [], cutter.cut)
    for x in fusion.inputs:
        cloner.moved[x] = add_input(cloner.fusion, TensorType(cutter.shape_of(x), x.dtype))
    return cloner.finish(fusion.outputs)


class _Cutter:
    def __init__(self, factors: Mapping[TensorView, Factors], layout: Layout) -> None:
        self.factors, self.layout = factors, layout

    def shape_of(self, tensor: TensorView) -> tuple[int, ...]:
        return self.layout.shard_shape(tensor.sizes, self.factors[tensor])

    def cut(self, expr: Expr, operands: Sequence[TensorView]) -> Sequence[TensorView]:
        shape = self.shape_of(expr.output)
        match expr:
            case FullOp():
                expr = replace(expr, shape=shape)
            case IotaOp():
                return [self._iota(expr, shape)]
            case ViewOp(view=view):
                expr = replace(expr, view=_resize_view(view, operands[0].sizes, shape))
            case ReductionOp(monoid=BinaryReduction() | Dot()) if operands[0].size:
                over = tuple(self.factors[expr.inputs[0]][axis] for axis in expr.axes)
                if any(self.layout.count(factor) > 1 for factor in over):
                    return [convert(self._all_reduce(expr, operands, over), expr.output.dtype)]
        return redefine(expr, operands)

    def _iota(self, expr: IotaOp, shape: tuple[int, ...]) -> TensorView:
        factor, extent = self.factors[expr.output][expr.axis], shape[expr.axis]
        if self.layout.count(factor) == 1:
            return iota(shape, expr.axis, expr.dtype)
        exact = expr.dtype if expr.dtype in dtypes.INTEGERS else dtypes.I32

        def start() -> Any:
            return self.layout.index((factor,)).astype(exact) * np.asarray(extent).astype(exact)

        offset = _exchange("axis_index", start, (), TensorType((), exact))
        return convert(iota(shape, expr.axis, exact) + offset, expr.dtype)

    def _all_reduce(
        self, expr: ReductionOp, operands: Sequence[TensorView], over: Factors
    ) -> TensorView:
        """Reduce each shard, and then the shards' results. Floats have at least float32."""
        layout, kept, x = self.layout, self.factors[expr.output], operands[0]
        if isinstance(expr.monoid, BinaryReduction):
            operation, wide = expr.monoid.operation, convert(x, dtypes.widened(x.dtype))
            own = define(ReductionOp((wide,), replace(expr.monoid, dtype=wide.dtype), expr.axes))[0]
        else:
            operation, own = "add", redefine(expr, operands)[0]
        if operation == "add":
            return _exchange("psum", lambda own: layout.sum(own, over, kept), (own,), own.type)
        shards = math.prod(map(layout.count, over))

        def collect(own: Any) -> Any:
            """Gather the results as sums of bits: XLA's other collectives may lose a NaN."""
            is_bool = own.dtype == dtypes.BOOL
            bits = own.astype(np.uint8) if is_bool else own.view(f"u{own.dtype.itemsize}")
            slots = jnp.zeros((shards, *own.shape), bits.dtype)
            slots = lax.dynamic_update_index_in_dim(slots, bits, layout.index(over), 0)
            slots = layout.sum(slots, over, kept)
            return slots.astype(bool) if is_bool else slots.view(own.dtype)

        everyones = _exchange("psum", collect, (own,), TensorType((shards, *own.shape), own.dtype))
        return reduce(operation, everyones, (0,))


def _resize_view(view: View, operand: tuple[int, ...], result: tuple[int, ...]) -> View:
    """Return `view` for shards of these shapes. Only axes that it takes whole have been cut."""
    match view:
        case Broadcast() | DynamicSlice() | Reshape():
            return replace(view, shape=result)
        case Slice(stops=stops):
            return replace(view, stops=tuple(map(min, cast(tuple[int, ...], stops), operand)))
        case Gather(slice_sizes=sizes):
            return replace(view, slice_sizes=tuple(map(min, sizes, operand)))
        case Window():
            return replace(view, sizes=result[len(operand) :])
    return view


def _exchange(
    name: str, run: Callable[..., Any], operands: tuple[TensorView, ...], type_: TensorType
) -> TensorView:
    return define(GlueOp(operands, name, lambda *xs: [run(*xs)], (type_,)))[0]
