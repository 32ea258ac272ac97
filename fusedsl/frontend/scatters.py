"""Import rules for scatters that cannot collide, in which each element can look for its update."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

from jax import lax

from fusedsl.access.affine import as_affine
from fusedsl.access.inlining import expand
from fusedsl.errors import Refusal
from fusedsl.frontend.indexing import column_of, in_range
from fusedsl.frontend.movement import integers
from fusedsl.frontend.rules import RULES, Imported
from fusedsl.ir.dtypes import BOOL, I32
from fusedsl.ir.fusion import exprs_behind
from fusedsl.ir.index import Index
from fusedsl.ir.nodes import OpaqueOp, ReductionOp
from fusedsl.ir.tensor import TensorView
from fusedsl.ir.views import DynamicSlice, Pad, Update
from fusedsl.ops.creation import constant
from fusedsl.ops.elementwise import apply, where
from fusedsl.ops.views import broadcast_in_dim, flip, reshape, view

Mode = lax.GatherScatterMode
MAY_COLLIDE = Refusal("its updates may collide")


@dataclass(frozen=True)
class _Scatter:
    x: TensorView
    table: TensorView
    updates: TensorView
    numbers: lax.ScatterDimensionNumbers
    operation: str | None  # None replaces
    mode: lax.GatherScatterMode

    @property
    def windows(self) -> dict[int, int]:
        """For each axis of `updates` that is a window, the axis of `x` that it lies along."""
        dropped = (*self.numbers.inserted_window_dims, *self.numbers.operand_batching_dims)
        axes = [axis for axis in range(self.x.ndim) if axis not in dropped]
        return dict(zip(self.numbers.update_window_dims, axes, strict=True))

    @property
    def batches(self) -> dict[int, int]:
        """Likewise, for each batch axis of `table`."""
        numbers = self.numbers
        return dict(
            zip(numbers.scatter_indices_batching_dims, numbers.operand_batching_dims, strict=True)
        )

    def box(self, along: dict[int, int]) -> TensorView:
        """`updates` with the axes of `x`. `along` gives one for each long axis of `table`."""
        scattered = [axis for axis in range(self.updates.ndim) if axis not in self.windows]
        places = self.windows | {scattered[axis]: place for axis, place in along.items()}
        sizes = {place: self.updates.shape[axis] for axis, place in places.items()}
        return _laid_out(self.updates, places, tuple(sizes.get(a, 1) for a in range(self.x.ndim)))

    def combined(self, old: TensorView, new: TensorView) -> TensorView:
        return new if self.operation is None else apply(self.operation, old, new)


def _laid_out(value: TensorView, places: dict[int, int], shape: tuple[Any, ...]) -> TensorView:
    """Lay each axis of `value` along the axis of `shape` that `places` names. Others are units."""
    kept = sorted(places)
    value = reshape(value, [value.shape[axis] for axis in kept])
    return broadcast_in_dim(value, shape, [places[axis] for axis in kept])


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
    if operation is None and not _keeps_the_update(update_jaxpr):
        return Refusal("it applies a function of the user's")
    if updates.size == 0 or x.size == 0:
        return x
    numbers = lax.ScatterDimensionNumbers(*map(integers, dimension_numbers))
    scatter = _Scatter(x, table, updates, numbers, operation, mode)
    if math.prod(table.sizes[:-1]) == math.prod(table.sizes[axis] for axis in scatter.batches):
        return _one_box_a_batch(scatter)
    return _on_a_lattice(scatter)


def _keeps_the_update(jaxpr: Any) -> bool:
    """Whether a function from the old element and the update to the new one gives the update."""
    return jaxpr is None or jaxpr.outvars[0] is jaxpr.invars[1]


def _one_box_a_batch(scatter: _Scatter) -> TensorView:
    x, box = scatter.x, scatter.box(scatter.batches)
    batch_axes = tuple(sorted(scatter.batches.values()))
    batch_shape = tuple(x.shape[axis] for axis in batch_axes)
    order = {axis: batch_axes.index(place) for axis, place in scatter.batches.items()}
    starts = [constant(0, I32, batch_shape)] * x.ndim
    inside = constant(True, BOOL, batch_shape)
    for column, axis in enumerate(scatter.numbers.scatter_dims_to_operand_dims):
        starts[axis] = _laid_out(column_of(scatter.table, column), order, batch_shape)
        if scatter.mode != Mode.CLIP:  # XLA drops a box that sticks out, whatever was promised
            inside &= in_range(starts[axis], x.sizes[axis] - box.sizes[axis])
    old = view(DynamicSlice(batch_axes, box.shape), x, *starts)
    new = scatter.combined(old, box)
    if not _is_known_true(inside):
        new = where(broadcast_in_dim(inside, box.shape, batch_axes), new, old)
    return view(Update(batch_axes), x, new, *starts)


def _on_a_lattice(scatter: _Scatter) -> Imported:
    """Each start is a constant, or takes equal steps along an axis of the table of its own."""
    x, along = scatter.x, dict(scatter.batches)
    lines = dict.fromkeys(range(x.ndim), (0, 1))  # the first index and the step
    for column, axis in enumerate(scatter.numbers.scatter_dims_to_operand_dims):
        line = _line_of(column_of(scatter.table, column))
        if line is None or (
            line[2] is not None and (line[2] in along or axis in scatter.windows.values())
        ):
            return MAY_COLLIDE
        lines[axis] = line[:2]
        if line[2] is not None:
            along[line[2]] = axis
    if any(n != 1 and axis not in along for axis, n in enumerate(scatter.table.sizes[:-1])):
        return MAY_COLLIDE
    box, widths = scatter.box(along), []
    for axis, (first, step) in lines.items():
        last = first + step * (box.sizes[axis] - 1)
        widths.append((min(first, last), x.sizes[axis] - 1 - max(first, last), abs(step) - 1))
    if any(min(width) < 0 for width in widths):
        return Refusal("some of its indices are out of range")
    box = flip(box, [axis for axis, (_, step) in lines.items() if step < 0])
    spaced = Pad(tuple(widths))
    is_hit = view(spaced, constant(True, BOOL, box.shape), constant(False, BOOL))
    return where(is_hit, scatter.combined(x, view(spaced, box, constant(0, x.dtype))), x)


def _expanded(tensor: TensorView) -> Any:
    """The body of `tensor`, with all inlined that can be."""
    exprs = exprs_behind([tensor.definition] if tensor.definition else [])
    held = {t for expr in exprs if isinstance(expr, OpaqueOp | ReductionOp) for t in expr.outputs}
    return expand(tensor, {*held, *tensor.fusion.inputs})


def _line_of(starts: TensorView) -> tuple[int, int, int | None] | None:
    """(first, step, axis), if `starts` is `first + step * its coordinate along axis`."""
    body = _expanded(starts)
    match as_affine("convert", body.results, starts.dtype):
        case Index(terms=(), constant=first):
            return first, 1, None
        case Index(terms=((variable, step),), constant=first) if variable in body.variables:
            return first, step, body.variables.index(variable)
    return None


def _is_known_true(condition: TensorView) -> bool:
    literal = getattr(_expanded(condition).results[0], "literal", None)
    return literal is not None and literal.value


RULES["scatter"] = partial(_scatter, None)
RULES.update({f"scatter-{op}": partial(_scatter, op) for op in ("add", "sub", "mul", "min", "max")})
