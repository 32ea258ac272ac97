"""What the passes that save a trip over large data look for around a reduction."""

import math
from collections.abc import Sequence

from fusedsl.ir.dtypes import F32, F64
from fusedsl.ir.monoids import BinaryReduction
from fusedsl.ir.nodes import ElementwiseOp, ReductionOp, ViewOp
from fusedsl.ir.tensor import TensorView
from fusedsl.ir.views import Broadcast
from fusedsl.ops.views import broadcast_in_dim

# The roundings of a 16-bit float are too coarse to move.
WIDE_SUMS = BinaryReduction("add", F32), BinaryReduction("add", F64)


def leaves_cache(expr: ReductionOp, cache_bytes: int) -> bool:
    """Return whether the first element has left the cache by the time that the last is absorbed."""
    x = expr.inputs[0]
    return math.prod(x.sizes[min(expr.axes, default=x.ndim) :]) * x.dtype.itemsize > cache_bytes


def operands_of(tensor: TensorView, operation: str) -> Sequence[TensorView]:
    """Return the operands of `tensor` if that elementwise operation makes it, and else none."""
    expr = tensor.definition
    return expr.inputs if isinstance(expr, ElementwiseOp) and expr.operation == operation else ()


def without_axes(tensor: TensorView, axes: Sequence[int]) -> TensorView | None:
    """Return `tensor` without `axes`, if it is a broadcast along all of them."""
    match tensor.definition:
        case ViewOp(inputs=(core,), view=Broadcast(axes=own)) if set(own).isdisjoint(axes):
            kept = [axis for axis in range(tensor.ndim) if axis not in axes]
            shape = tuple(tensor.shape[axis] for axis in kept)
            return broadcast_in_dim(core, shape, [kept.index(axis) for axis in own])
    return None
