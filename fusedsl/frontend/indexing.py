"""Import rules for the primitives whose indices come from data."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from jax import lax

from fusedsl.errors import Refusal
from fusedsl.frontend.movement import integers, slice_along, squeeze
from fusedsl.frontend.rules import RULES, Imported, imports
from fusedsl.ir import dtypes
from fusedsl.ir.dtypes import BOOL, I32, I64
from fusedsl.ir.tensor import TensorView
from fusedsl.ir.views import Gather
from fusedsl.ops.creation import constant, iota
from fusedsl.ops.elementwise import apply, convert, where
from fusedsl.ops.views import broadcast_in_dim, reshape, view

Mode = lax.GatherScatterMode


def _column(table: TensorView, column: int) -> TensorView:
    last = table.ndim - 1
    return squeeze(slice_along(table, last, column, column + 1), dimensions=[last])


def _in_range(starts: TensorView, highest: int) -> TensorView:
    return apply("ge", starts, 0) & apply("le", starts, min(highest, dtypes.highest(starts.dtype)))


@imports("gather")
def _gather(
    x: TensorView,
    table: TensorView,
    *,
    dimension_numbers: lax.GatherDimensionNumbers,
    slice_sizes: Sequence[int],
    mode: lax.GatherScatterMode,
    fill_value: Any,
    **_: Any,
) -> TensorView:
    numbers = lax.GatherDimensionNumbers(*map(integers, dimension_numbers))
    clamped = view(Gather(numbers, integers(slice_sizes)), x, table)
    if mode != Mode.FILL_OR_DROP:
        return clamped
    inside = constant(True, BOOL, table.shape[:-1])
    for column, axis in enumerate(numbers.start_index_map):
        inside &= _in_range(_column(table, column), x.sizes[axis] - int(slice_sizes[axis]))
    batch_axes = [axis for axis in range(clamped.ndim) if axis not in numbers.offset_dims]
    inside = broadcast_in_dim(inside, clamped.shape, batch_axes)
    return where(inside, clamped, constant(fill_value, x.dtype))


def _scatter(
    operation: str | None,
    x: TensorView,
    table: TensorView,
    updates: TensorView,
    *,
    dimension_numbers: lax.ScatterDimensionNumbers,
    mode: lax.GatherScatterMode,
    update_jaxpr: Any,
    **_: Any,
) -> Imported:
    """With one window for each batch nothing collides, and each element can look for its update."""
    numbers = lax.ScatterDimensionNumbers(*map(integers, dimension_numbers))
    batches = math.prod(table.sizes[axis] for axis in numbers.scatter_indices_batching_dims)
    if math.prod(table.sizes[:-1]) != batches:
        return Refusal("its updates may collide")
    if operation is None and update_jaxpr is not None and update_jaxpr.eqns:
        return Refusal("it applies a function of the user's")
    dropped = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    window_axes = [axis for axis in range(x.ndim) if axis not in dropped]
    window = dict(zip(window_axes, numbers.update_window_dims, strict=True))
    if any(updates.shape[place] != x.shape[axis] for axis, place in window.items()):
        return Refusal("it updates part of an axis")

    batch = dict(
        zip(numbers.scatter_indices_batching_dims, numbers.operand_batching_dims, strict=True)
    )
    index_type = I32 if max(x.sizes, default=0) < 2**31 else I64
    hit = constant(True, BOOL)
    for column, axis in enumerate(numbers.scatter_dims_to_operand_dims):
        start = _spread(_column(table, column), batch, x)
        highest = 0 if axis in window else x.sizes[axis] - 1
        if mode == Mode.CLIP:
            start = apply("min", apply("max", start, 0), min(highest, dtypes.highest(start.dtype)))
        # Out of range it matches no position, however its type narrows.
        start = where(
            _in_range(start, highest), convert(start, index_type), constant(-1, index_type)
        )
        hit &= apply("eq", start, 0 if axis in window else iota(x.shape, axis, index_type))
    for axis in set(numbers.inserted_window_dims) - set(numbers.scatter_dims_to_operand_dims):
        hit &= apply("eq", iota(x.shape, axis, index_type), 0)

    scattered = [p for p in range(updates.ndim) if p not in numbers.update_window_dims]
    places = {scattered[p]: axis for p, axis in batch.items()} | {p: a for a, p in window.items()}
    new = _spread(updates, places, x)
    return where(hit, new if operation is None else apply(operation, x, new), x)


def _spread(value: TensorView, places: dict[int, int], like: TensorView) -> TensorView:
    """Lay each axis of `value` along the axis of `like` that `places` names. Others are units."""
    kept = sorted(places)
    value = reshape(value, [value.shape[axis] for axis in kept])
    return broadcast_in_dim(value, like.shape, [places[axis] for axis in kept])


RULES["scatter"] = partial(_scatter, None)
RULES.update({f"scatter-{op}": partial(_scatter, op) for op in ("add", "sub", "mul", "min", "max")})
