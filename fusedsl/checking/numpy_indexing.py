"""JAX's operations at computed indices, in NumPy, since XLA would compile each for each shape."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.lax import GatherScatterMode


class Windows(NamedTuple):
    """The elements that a gather reads or a scatter writes, in the shape of its small array."""

    coordinates: tuple[np.ndarray, ...]  # for each axis of the operand, after clamping
    is_inside: np.ndarray  # the whole window of each element lay in the operand


def _box(shape: Sequence[int], starts: Sequence[Any], sizes: Sequence[int]) -> tuple[Any, ...]:
    firsts = (min(max(int(i), 0), n - k) for i, n, k in zip(starts, shape, sizes, strict=True))
    return (*(slice(first, first + k) for first, k in zip(firsts, sizes, strict=True)), ...)


def dynamic_slice(x: Any, *starts: Any, slice_sizes: Sequence[int]) -> Any:
    return x[_box(x.shape, starts, slice_sizes)]


def dynamic_update_slice(x: Any, update: Any, *starts: Any) -> Any:
    result = np.array(x)
    result[_box(x.shape, starts, update.shape)] = update
    return result


def _windows(shape: Any, indices: Any, sizes: Sequence[int], numbers: Sequence[Any]) -> Windows:
    """Find the windows. The dimension numbers of a gather and a scatter have the same order."""
    window_axes, collapsed, indexed, batched, batched_in_indices = numbers
    spanned = [axis for axis in range(len(shape)) if axis not in (*collapsed, *batched)]
    batch = indices.shape[:-1]
    whole = (*batch, *(sizes[axis] for axis in spanned))
    grid = np.indices(whole, sparse=True)
    coordinates, is_inside = [np.zeros((), np.int64)] * len(shape), np.ones((), bool)
    for axis, position in zip(spanned, grid[len(batch) :], strict=True):
        coordinates[axis] = position
    for axis, place in zip(batched, batched_in_indices, strict=True):
        coordinates[axis] = grid[place]
    for place, axis in enumerate(indexed):
        start = indices[..., place].reshape(batch + (1,) * len(spanned))
        clamped = np.clip(start, 0, shape[axis] - sizes[axis])
        coordinates[axis], is_inside = coordinates[axis] + clamped, is_inside & (start == clamped)

    def arranged(x: np.ndarray) -> np.ndarray:
        return np.moveaxis(np.broadcast_to(x, whole), range(len(batch), len(whole)), window_axes)

    return Windows(tuple(map(arranged, coordinates)), arranged(is_inside))


def gather(x: Any, indices: Any, *, dimension_numbers: Any, slice_sizes: Any, **params: Any) -> Any:
    coordinates, is_inside = _windows(x.shape, indices, slice_sizes, dimension_numbers)
    if params["mode"] != GatherScatterMode.FILL_OR_DROP:
        return x[coordinates]
    return np.where(is_inside, x[coordinates], np.asarray(params["fill_value"], x.dtype))


def scattered(x: Any, indices: Any, updates: Any, **params: Any) -> tuple[Any, Any] | None:
    """Return the flat places that a scatter writes, and their updates, unless two collide."""
    numbers = params["dimension_numbers"]
    unit = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    extents = (updates.shape[axis] for axis in numbers.update_window_dims)
    sizes = [1 if axis in unit else next(extents) for axis in range(x.ndim)]
    coordinates, is_inside = _windows(x.shape, indices, sizes, numbers)
    is_written = is_inside | (params["mode"] == GatherScatterMode.CLIP)
    places = np.asarray(np.ravel_multi_index(coordinates, x.shape))[is_written]
    return (places, updates[is_written]) if len(np.unique(places)) == len(places) else None
