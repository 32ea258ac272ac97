"""Import rules for the primitives that read or write at data-dependent indices."""

from typing import Any

from jax import lax

from fusedsl.frontend.movement import Integers, integers
from fusedsl.frontend.rules import imports
from fusedsl.ir import dtypes
from fusedsl.ir.dtypes import BOOL
from fusedsl.ir.tensor import TensorView
from fusedsl.ir.views import DynamicSlice, Gather, Update
from fusedsl.ops.creation import constant
from fusedsl.ops.elementwise import apply, where
from fusedsl.ops.indexing import index
from fusedsl.ops.views import broadcast_in_dim, view


def column_of(indices: TensorView, column: int) -> TensorView:
    return index(indices, (..., column))


def in_range(starts: TensorView, highest: int) -> TensorView:
    return apply("ge", starts, 0) & apply("le", starts, min(highest, dtypes.highest(starts.dtype)))


@imports("dynamic_slice")
def _dynamic_slice(x: TensorView, *starts: TensorView, slice_sizes: Integers) -> TensorView:
    return view(DynamicSlice((), integers(slice_sizes)), x, *starts)


@imports("dynamic_update_slice")
def _dynamic_update_slice(x: TensorView, update: TensorView, *starts: TensorView) -> TensorView:
    return view(Update(()), x, update, *starts) if update.size else x


@imports("gather")
def _gather(
    x: TensorView,
    indices: TensorView,
    *,
    dimension_numbers: lax.GatherDimensionNumbers,
    slice_sizes: Integers,
    mode: lax.GatherScatterMode,
    fill_value: Any,
) -> TensorView:
    numbers = lax.GatherDimensionNumbers(*map(integers, dimension_numbers))
    clamped = view(Gather(numbers, integers(slice_sizes)), x, indices)
    if mode != lax.GatherScatterMode.FILL_OR_DROP:
        return clamped
    inside = constant(True, BOOL, indices.shape[:-1])
    for column, axis in enumerate(numbers.start_index_map):
        inside &= in_range(column_of(indices, column), x.sizes[axis] - int(slice_sizes[axis]))
    batch_axes = [axis for axis in range(clamped.ndim) if axis not in numbers.offset_dims]
    inside = broadcast_in_dim(inside, clamped.shape, batch_axes)
    return where(inside, clamped, constant(fill_value, x.dtype))
