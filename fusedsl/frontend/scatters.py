"""Import rules for scatters whose updates cannot collide, so that they are views and selects.

There are two such forms: one box for each batch element, and indices on a regular lattice.

    x.at[i].add(row)      ->  update(x, dynamic_slice(x, i) + row, i)
    x.at[1::2].set(y)     ->  where(pad(True, interior=1), pad(y, interior=1), x)

In the body of a region, a few updates that may collide are made one after another.
"""

import itertools
import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from jax import lax

from fusedsl.analysis.lines import counted_axis, is_known_true, line_of
from fusedsl.errors import Refusal
from fusedsl.frontend.indexing import column_of, in_range
from fusedsl.frontend.movement import integers
from fusedsl.frontend.rules import REGION_RULES, RULES, Imported
from fusedsl.ir.dtypes import BOOL, I32
from fusedsl.ir.tensor import TensorView
from fusedsl.ir.views import Concatenate, DynamicSlice, Pad, Update
from fusedsl.ops.creation import constant
from fusedsl.ops.elementwise import apply, where
from fusedsl.ops.views import broadcast_in_dim, flip, reshape, slice_along, view

MAY_COLLIDE = Refusal(
    "its updates may collide",
    "update one place in each row, or a slice; or sum over a comparison with jnp.arange",
)

_MOST_IN_TURN = 16  # boxes; each is code of its own


@dataclass(frozen=True)
class _Scatter:
    x: TensorView
    indices: TensorView
    updates: TensorView
    numbers: lax.ScatterDimensionNumbers
    operation: str | None  # None overwrites
    mode: lax.GatherScatterMode

    @property
    def windows(self) -> dict[int, int]:
        """Map each window axis of `updates` to the axis of `x` that it lies along."""
        dropped = (*self.numbers.inserted_window_dims, *self.numbers.operand_batching_dims)
        axes = [axis for axis in range(self.x.ndim) if axis not in dropped]
        return dict(zip(self.numbers.update_window_dims, axes, strict=True))

    @property
    def batches(self) -> dict[int, int]:
        """Map each batch axis of `indices` to the axis of `x` that it is paired with."""
        numbers = self.numbers
        return dict(
            zip(numbers.scatter_indices_batching_dims, numbers.operand_batching_dims, strict=True)
        )

    @property
    def listing_axes(self) -> dict[int, int]:
        """Map each axis of `indices` that lists the boxes of one batch to that of `updates`."""
        scattered = [axis for axis in range(self.updates.ndim) if axis not in self.windows]
        return {axis: own for axis, own in enumerate(scattered) if axis not in self.batches}

    @property
    def boxes_per_batch(self) -> int:
        return math.prod(self.indices.sizes[axis] for axis in self.listing_axes)

    def box(self, along: dict[int, int]) -> TensorView:
        """Return `updates` with the axes of `x`, to which `along` maps the axes of `indices`."""
        scattered = [axis for axis in range(self.updates.ndim) if axis not in self.windows]
        destinations = self.windows | {scattered[axis]: to for axis, to in along.items()}
        sizes = {to: self.updates.shape[axis] for axis, to in destinations.items()}
        shape = tuple(sizes.get(axis, 1) for axis in range(self.x.ndim))
        return _lay_out(self.updates, destinations, shape)

    def combine(self, old: TensorView, new: TensorView) -> TensorView:
        return new if self.operation is None else apply(self.operation, old, new)


def _lay_out(value: TensorView, destinations: dict[int, int], shape: tuple[Any, ...]) -> TensorView:
    """Put axes of `value` at their `destinations` in `shape`. Its other axes have length 1."""
    kept = sorted(destinations)
    value = reshape(value, [value.shape[axis] for axis in kept])
    return broadcast_in_dim(value, shape, [destinations[axis] for axis in kept])


def _scatter(
    operation: str | None,
    most_in_turn: int,
    x: TensorView,
    indices: TensorView,
    updates: TensorView,
    *,
    dimension_numbers: lax.ScatterDimensionNumbers,
    mode: lax.GatherScatterMode,
    update_jaxpr: Any,
    update_consts: Any,
) -> Imported:
    if operation is None and not keeps_the_update(update_jaxpr):
        return Refusal("it applies a function of the user's", "use x.at[i].set(function(x[i]))")
    if updates.size == 0 or x.size == 0:
        return x
    numbers = lax.ScatterDimensionNumbers(*map(integers, dimension_numbers))
    scatter = _Scatter(x, indices, updates, numbers, operation, mode)
    if scatter.boxes_per_batch == 1:
        return _update_one_box_per_batch(scatter)
    if not isinstance(result := _update_on_lattice(scatter), Refusal):
        return result
    scatter = _with_rows_as_batches(scatter)
    return _update_in_turn(scatter) if scatter.boxes_per_batch <= most_in_turn else result


def keeps_the_update(jaxpr: Any) -> bool:
    """Tell whether the combiner, a function of (old, update), just returns the update."""
    return jaxpr is None or jaxpr.outvars[0] is jaxpr.invars[1]


def _update_one_box_per_batch(scatter: _Scatter) -> TensorView:
    x, box = scatter.x, scatter.box(scatter.batches)
    batch_axes = tuple(sorted(scatter.batches.values()))
    batch_shape = tuple(x.shape[axis] for axis in batch_axes)
    order = {axis: batch_axes.index(destination) for axis, destination in scatter.batches.items()}
    starts = [constant(0, I32, batch_shape)] * x.ndim
    inside = constant(True, BOOL, batch_shape)
    for column, axis in enumerate(scatter.numbers.scatter_dims_to_operand_dims):
        starts[axis] = _lay_out(column_of(scatter.indices, column), order, batch_shape)
        if scatter.mode != lax.GatherScatterMode.CLIP:  # XLA drops a box that sticks out
            inside &= in_range(starts[axis], x.sizes[axis] - box.sizes[axis])
    old = view(DynamicSlice(batch_axes, box.shape), x, *starts)
    new = scatter.combine(old, box)
    if not is_known_true(inside):
        new = where(broadcast_in_dim(inside, box.shape, batch_axes), new, old)
    return view(Update(batch_axes), x, new, *starts)


def _update_in_turn(scatter: _Scatter) -> TensorView:
    """Update the boxes in the order of their indices, as XLA does on a CPU."""
    x, axes = scatter.x, scatter.listing_axes
    for positions in itertools.product(*(range(scatter.indices.sizes[axis]) for axis in axes)):
        indices, updates = scatter.indices, scatter.updates
        for (axis, own), at in zip(axes.items(), positions, strict=True):
            indices = slice_along(indices, axis, at, at + 1)
            updates = slice_along(updates, own, at, at + 1)
        x = _update_one_box_per_batch(replace(scatter, x=x, indices=indices, updates=updates))
    return x


def _update_on_lattice(scatter: _Scatter) -> Imported:
    """Scatter where each start is a constant, or is affine in its own axis of the indices."""
    x, along = scatter.x, dict(scatter.batches)
    lines = dict.fromkeys(range(x.ndim), (0, 1))  # the first index and the step
    for column, axis in enumerate(scatter.numbers.scatter_dims_to_operand_dims):
        line = line_of(column_of(scatter.indices, column))
        if line is None:
            return MAY_COLLIDE
        first, step, varying_axis = line
        lines[axis] = first, step
        if varying_axis is not None:
            if varying_axis in along or axis in scatter.windows.values():
                return MAY_COLLIDE
            along[varying_axis] = axis
    if any(n != 1 and axis not in along for axis, n in enumerate(scatter.indices.sizes[:-1])):
        return MAY_COLLIDE
    box, widths = scatter.box(along), []
    for axis, (first, step) in lines.items():
        last = first + step * (box.sizes[axis] - 1)
        widths.append((min(first, last), x.sizes[axis] - 1 - max(first, last), abs(step) - 1))
    if any(min(width) < 0 for width in widths):
        return Refusal("some of its indices are out of range", "leave those out")
    box = flip(box, [axis for axis, (_, step) in lines.items() if step < 0])
    spaced = Pad(tuple(widths))
    is_hit = view(spaced, constant(True, BOOL, box.shape), constant(False, BOOL))
    return where(is_hit, scatter.combine(x, view(spaced, box, constant(0, x.dtype))), x)


def _with_rows_as_batches(scatter: _Scatter) -> _Scatter:
    """Make a batch axis of each start that is an `arange`, as in `x.at[arange(n), labels]`."""
    batches, numbers, columns = scatter.batches, scatter.numbers, {}
    for column, axis in enumerate(numbers.scatter_dims_to_operand_dims):
        along = counted_axis(column_of(scatter.indices, column), scatter.x.sizes[axis])
        if along is None or along in batches or axis not in numbers.inserted_window_dims:
            columns[column] = axis
        else:
            batches[along] = axis
    if not columns:
        return scatter
    picks = [slice_along(scatter.indices, scatter.indices.ndim - 1, n, n + 1) for n in columns]
    inserted = [axis for axis in numbers.inserted_window_dims if axis not in batches.values()]
    numbers = numbers._replace(
        inserted_window_dims=tuple(inserted),
        scatter_dims_to_operand_dims=tuple(columns.values()),
        operand_batching_dims=tuple(batches.values()),
        scatter_indices_batching_dims=tuple(batches),
    )
    indices = view(Concatenate(scatter.indices.ndim - 1), *picks)
    return replace(scatter, indices=indices, numbers=numbers)


_OPERATIONS = {"scatter": None} | {f"scatter-{x}": x for x in ("add", "sub", "mul", "min", "max")}
RULES.update({name: partial(_scatter, op, 1) for name, op in _OPERATIONS.items()})
REGION_RULES.update(
    {name: partial(_scatter, op, _MOST_IN_TURN) for name, op in _OPERATIONS.items()}
)
