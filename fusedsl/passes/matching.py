"""What the passes that save a trip over large data look for around a reduction."""

import math
from collections.abc import Sequence

from fusedsl.ir.dtypes import F32, F64
from fusedsl.ir.monoids import BinaryReduction
from fusedsl.ir.nodes import ReductionOp
from fusedsl.ir.tensor import TensorView, unbroadcast
from fusedsl.ops.views import broadcast_in_dim

# The roundings of a 16-bit float are too coarse to move.
WIDE_SUMS = BinaryReduction("add", F32), BinaryReduction("add", F64)


def leaves_cache(expr: ReductionOp, cache_bytes: int) -> bool:
    """Return whether the first element has left the cache by the time that the last is absorbed."""
    x = expr.inputs[0]
    return math.prod(x.sizes[min(expr.axes, default=x.ndim) :]) * x.dtype.itemsize > cache_bytes


def without_axes(tensor: TensorView, axes: Sequence[int]) -> TensorView | None:
    """Return `tensor` without `axes`, if it is a broadcast along all of them."""
    core, own = unbroadcast(tensor)
    if not set(own).isdisjoint(axes):
        return None
    kept = [axis for axis in range(tensor.ndim) if axis not in axes]
    return broadcast_in_dim(core, tuple(tensor.shape[a] for a in kept), list(map(kept.index, own)))
