"""Views that slice, concatenate, pad and slide, and Python's indexing."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fusedsl.errors import FusionError
from fusedsl.ir import views
from fusedsl.ir.dtypes import INTEGERS, UNSIGNED, highest
from fusedsl.ir.extent import Extent, Scalar, combine
from fusedsl.ir.nodes import ViewOp
from fusedsl.ir.tensor import TensorView
from fusedsl.ir.verifier import fault_of
from fusedsl.ops import checks
from fusedsl.ops.checks import Axes, as_axes, as_axis, as_extent, as_integer, as_tensor, as_tuple
from fusedsl.ops.elementwise import convert, minimum, promote, result_type, where
from fusedsl.ops.ranges import full
from fusedsl.ops.views import expand_dims, flip, real_operands, transpose, view

_INDEX_TYPES = (int, np.integer, Scalar, slice, type(...), type(None))


def _checked_view(name: str, kind: views.View, *operands: TensorView) -> TensorView:
    """Build a view, or raise the verifier's complaint in the name of the user's operation."""
    if fault := fault_of(ViewOp(real_operands(operands)[0], kind)):
        raise FusionError(f"{name}: {fault}")
    return view(kind, *operands)


def copy(x: TensorView) -> TensorView:
    """Return the same elements, as a tensor that a schedule can treat separately."""
    return view(views.Copy(), as_tensor(x, "copy"))


def squeeze(x: TensorView, axis: Axes = None) -> TensorView:
    """Drop axes of length 1: by default, all that are declared to be 1."""
    shape = as_tensor(x, "squeeze").shape
    axes = [a for a in as_axes(axis, x.ndim) if axis is not None or shape[a] == 1]
    if any(isinstance(shape[a], int) and shape[a] != 1 for a in axes):
        raise FusionError(f"squeeze: the axes {axis} of {x.signature} are not all of length 1")
    kept = tuple(n for a, n in enumerate(shape) if a not in axes)
    return view(views.Reshape(kept), x) if axes else x


def swapaxes(x: TensorView, axis1: int, axis2: int) -> TensorView:
    first, second = (as_axis(axis, as_tensor(x, "swapaxes").ndim) for axis in (axis1, axis2))
    return transpose(x, [{first: second, second: first}.get(a, a) for a in range(x.ndim)])


def _promote_list(name: str, arrays: Any) -> list[TensorView]:
    if not isinstance(arrays, list | tuple) or not arrays:
        raise FusionError(f"{name} takes a list of one tensor or more, not {arrays!r}")
    return promote(name, [as_tensor(x, name) for x in arrays])


def concatenate(arrays: Sequence[TensorView], axis: int = 0) -> TensorView:
    parts = _promote_list("concatenate", arrays)
    return _checked_view("concatenate", views.Concatenate(as_axis(axis, parts[0].ndim)), *parts)


def stack(arrays: Sequence[TensorView], axis: int = 0) -> TensorView:
    axis = as_integer(axis, "an axis")
    return concatenate([expand_dims(x, axis) for x in _promote_list("stack", arrays)], axis)


def pad(x: TensorView, pad_width: Any, *, constant_values: Any = 0) -> TensorView:
    """Pad by `pad_width`: a number, a pair (before, after), or such a pair for each axis."""
    try:
        pairs = np.broadcast_to(np.array(pad_width, object), (as_tensor(x, "pad").ndim, 2))
    except ValueError:
        raise FusionError(f"pad: {pad_width} gives no pair to each axis of {x.signature}") from None
    widths = tuple((as_integer(a, "a width"), as_integer(b, "a width"), 0) for a, b in pairs)
    if any(min(width) < 0 for width in widths):
        raise FusionError(f"pad: {pad_width} has a negative width")
    return view(views.Pad(widths), x, full((), constant_values, x.dtype))


def _number_per_axis(name: str, numbers: Any, axes: Sequence[int]) -> dict[int, int]:
    """Map each of `axes` to its number. A single number stands for all of them."""
    given = [as_integer(number, name) for number in as_tuple(numbers)]
    if len(given) not in (1, len(axes)):
        raise FusionError(f"{name} must be one number or one for each of {len(axes)} axes: {given}")
    return dict(zip(axes, given * len(axes), strict=False))


def shift(x: TensorView, shift: Any, axis: Axes = None, *, fill_value: Any = 0) -> TensorView:
    """Shift like `jnp.roll`, but drop what leaves an axis, and bring `fill_value` in."""
    moves = _number_per_axis("a shift", shift, as_axes(axis, as_tensor(x, "shift").ndim))
    widths = tuple((moves.get(a, 0), -moves.get(a, 0), 0) for a in range(x.ndim))
    return view(views.Pad(widths), x, full((), fill_value, x.dtype))


def sliding_window_view(
    x: TensorView, window_shape: Any, axis: Axes = None, *, strides: Any = 1
) -> TensorView:
    """Slide as NumPy does: each of the axes counts windows, and gains a last axis within one."""
    axes = as_axes(axis, as_tensor(x, "sliding_window_view").ndim)
    sizes = _number_per_axis("a window", window_shape, axes)
    steps = _number_per_axis("a stride", strides, axes)
    per_axis = [tuple(table.get(a, 1) for a in range(x.ndim)) for table in (sizes, steps, {})]
    windows = _checked_view("sliding_window_view", views.Window(*per_axis), x)
    inner = [x.ndim + a for a in (*axes, *(a for a in range(x.ndim) if a not in axes))]
    ordered = transpose(windows, [*range(x.ndim), *inner])
    return squeeze(ordered, range(x.ndim + len(axes), ordered.ndim))


def dynamic_slice(x: TensorView, start_indices: Sequence[Any], slice_sizes: Any) -> TensorView:
    """Slice as `lax.dynamic_slice` does: starts are clamped to keep the box inside `x`."""
    starts = _start_indices("dynamic_slice", x, start_indices)
    return _checked_view(
        "dynamic_slice", views.DynamicSlice((), checks.as_shape(slice_sizes)), x, *starts
    )


def dynamic_update_slice(
    x: TensorView, update: TensorView, start_indices: Sequence[Any]
) -> TensorView:
    """Return `x` with a box replaced by `update`, as `lax.dynamic_update_slice` does."""
    name = "dynamic_update_slice"
    starts = _start_indices(name, x, start_indices)
    if as_tensor(update, name).dtype != x.dtype:
        raise FusionError(f"{name}: {update.signature} must have the dtype of {x.signature}")
    return _checked_view(name, views.Update(()), x, update, *starts)


def _start_indices(name: str, x: TensorView, given: Any) -> list[TensorView]:
    """Return the starts as tensors of one type. A negative start counts from the end."""
    starts = as_tuple(given)
    if len(starts) != as_tensor(x, name).ndim:
        raise FusionError(f"{name} takes a start for each axis of {x.signature}, not {given!r}")
    for start in starts:
        if result_type(name, [start]) not in INTEGERS or getattr(start, "ndim", 0) != 0:
            raise FusionError(f"{name}: a start is an integer with no axes, not {start!r}")
    return [_start_index(start, n) for start, n in zip(starts, x.shape, strict=True)]


def _start_index(start: Any, n: Extent) -> TensorView:
    if not isinstance(start, TensorView):
        return full((), _wrap_negative(start, n), int)
    wide = checks.as_dtype(int)
    if start.dtype in UNSIGNED:
        return convert(minimum(start, min(highest(wide), highest(start.dtype))), wide)
    return where(start < 0, convert(start, wide) + n, convert(start, wide))


class _Range(NamedTuple):
    start: Extent
    stop: Extent
    stride: int = 1
    is_reversed: bool = False  # it is a range of the flipped axis


def index(x: TensorView, key: Any) -> TensorView:
    """Return `x[key]`, for a key of integers, slices, None and an Ellipsis."""
    items = _expand_ellipsis(x, key if isinstance(key, tuple) else (key,))
    cuts = [item for item in items if item is not None]
    ranges = [_range_of(item, extent) for item, extent in zip(cuts, x.shape, strict=True)]
    if flipped := [axis for axis, cut in enumerate(ranges) if cut.is_reversed]:
        x = flip(x, flipped)
    if ranges != [_Range(0, n, 1, axis in flipped) for axis, n in enumerate(x.shape)]:
        starts, stops, strides, _ = zip(*ranges, strict=True)
        x = _checked_view("index", views.Slice(starts, stops, strides), x)
    x = squeeze(x, [axis for axis, item in enumerate(cuts) if not isinstance(item, slice)])
    kept = [item for item in items if item is None or isinstance(item, slice)]
    return expand_dims(x, [axis for axis, item in enumerate(kept) if item is None])


def _expand_ellipsis(x: TensorView, items: tuple[Any, ...]) -> list[Any]:
    for item in items:
        if isinstance(item, bool) or not isinstance(item, _INDEX_TYPES):
            raise FusionError(f"an index is an integer, a slice, None or ..., not {item!r}")
    dots = [position for position, item in enumerate(items) if item is ...] or [len(items)]
    missing = x.ndim - sum(item is not None and item is not ... for item in items)
    if missing < 0 or len(dots) > 1:
        raise FusionError(f"{items} has too many indices for {x.signature}")
    return [*items[: dots[0]], *[slice(None)] * missing, *items[dots[0] + 1 :]]


def _range_of(item: Any, n: Extent) -> _Range:
    if not isinstance(item, slice):
        start = _wrap_negative(item, n)
        if isinstance(n, int) and isinstance(start, int) and not 0 <= start < n:
            raise FusionError(f"the index {item} is out of range for {n} elements")
        return _Range(start, start + 1)
    step = 1 if item.step is None else as_integer(item.step, "a step")
    if step == 0:
        raise FusionError("a slice's step cannot be 0")

    def bound(given: Any, default: Extent) -> Extent:
        if given is None:
            return default
        position = _wrap_negative(given, n)
        return combine("min", combine("max", position if step > 0 else n - 1 - position, 0), n)

    start, stop = bound(item.start, 0), bound(item.stop, n)
    is_ordered = item.start is None or item.stop is None
    return _Range(start, stop if is_ordered else combine("max", start, stop), abs(step), step < 0)


def _wrap_negative(position: Any, n: Extent) -> Extent:
    position = as_extent(position)
    if isinstance(position, int):
        return n + position if position < 0 else position
    return position - n * combine("max", combine("min", position, 0), -1)  # adds n if below 0
