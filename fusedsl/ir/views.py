"""Views. Each says which element of which operand lies at a coordinate, and nothing else does.

    concatenate([x, y]), with x of length 5, at [i]    ->    x[i] where i < 5, and else y[i - 5]

Inlining composes these index maps, and `analysis/axis_map.py` follows axes through them.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import lax

from fusedsl.ir.dtypes import I32, I64, highest
from fusedsl.ir.extent import Shape, ceil_div, combine
from fusedsl.ir.index import ALWAYS, Coordinates, Index, Predicate, flatten, unflatten


class Piece(NamedTuple):
    """Where `guard` holds and no earlier piece's does, the view is `operand` at `coordinates`."""

    operand: int
    coordinates: Coordinates
    guard: Predicate = ALWAYS


class Operands(NamedTuple):
    shapes: Sequence[tuple[int, ...]]
    # `lookup(operand, at, extent)` is an element of an integer operand, clamped to `range(extent)`.
    lookup: Callable[[int, Coordinates, int], Index]


class View:
    def result_shape(self, shapes: Sequence[Shape]) -> Shape:
        """Return the view's field `shape` if it has one, and else the first operand's shape."""
        return getattr(self, "shape", shapes[0])

    def pieces(self, at: Coordinates, operands: Operands) -> list[Piece]:
        """Return what may lie `at` a coordinate of the result. The last piece needs no guard."""
        raise NotImplementedError

    def evaluate(self, *operands: Any) -> Any:
        """Return the same view of JAX values."""
        raise NotImplementedError


@dataclass(frozen=True)
class Copy(View):
    """The same elements, as a tensor that a schedule can treat apart."""

    def pieces(self, at: Coordinates, operands: Operands) -> list[Piece]:
        return [Piece(0, at)]

    def evaluate(self, *operands: Any) -> Any:
        return operands[0]


@dataclass(frozen=True)
class Broadcast(View):
    shape: Shape
    axes: tuple[int, ...]  # where each of the operand's axes goes, in rising order

    def pieces(self, at: Coordinates, operands: Operands) -> list[Piece]:
        kept = zip(self.axes, operands.shapes[0], strict=True)
        return [Piece(0, tuple(at[axis] if extent != 1 else Index() for axis, extent in kept))]

    def evaluate(self, *operands: Any) -> Any:
        return lax.broadcast_in_dim(operands[0], self.shape, self.axes)


@dataclass(frozen=True)
class Reshape(View):
    shape: Shape

    def pieces(self, at: Coordinates, operands: Operands) -> list[Piece]:
        old, new = operands.shapes[0], cast(tuple[int, ...], self.shape)
        coordinates: list[Index] = []
        # Run by run, so that a coordinate out of range under a guard disturbs no other run.
        for old_run, new_run in _matching_runs(old, new):
            coordinates += unflatten(flatten(at[new_run], new[new_run]), old[old_run])
        return [Piece(0, tuple(coordinates))]

    def evaluate(self, *operands: Any) -> Any:
        return lax.reshape(operands[0], self.shape)


def _matching_runs(old: Sequence[int], new: Sequence[int]) -> list[tuple[slice, slice]]:
    """Cut two shapes of one size into the shortest runs of axes that have equal sizes."""
    old_ends = {math.prod(old[:end]): end for end in range(len(old) + 1)}
    new_ends = {math.prod(new[:end]): end for end in range(len(new) + 1)}
    runs, old_start, new_start = [], 0, 0
    for size in sorted(old_ends.keys() & new_ends.keys()):
        runs.append((slice(old_start, old_ends[size]), slice(new_start, new_ends[size])))
        old_start, new_start = old_ends[size], new_ends[size]
    return runs


@dataclass(frozen=True)
class Transpose(View):
    permutation: tuple[int, ...]

    def result_shape(self, shapes: Sequence[Shape]) -> Shape:
        return tuple(shapes[0][axis] for axis in self.permutation)

    def pieces(self, at: Coordinates, operands: Operands) -> list[Piece]:
        return [Piece(0, tuple(at[self.permutation.index(axis)] for axis in range(len(at))))]

    def evaluate(self, *operands: Any) -> Any:
        return lax.transpose(operands[0], self.permutation)


@dataclass(frozen=True)
class Slice(View):
    starts: Shape
    stops: Shape
    strides: tuple[int, ...]

    def result_shape(self, shapes: Sequence[Shape]) -> Shape:
        ranges = zip(self.starts, self.stops, self.strides, strict=True)
        return tuple(ceil_div(stop - start, stride) for start, stop, stride in ranges)

    def pieces(self, at: Coordinates, operands: Operands) -> list[Piece]:
        ranges = zip(at, cast(tuple[int, ...], self.starts), self.strides, strict=True)
        return [Piece(0, tuple(i * stride + start for i, start, stride in ranges))]

    def evaluate(self, *operands: Any) -> Any:
        return lax.slice(operands[0], cast(Any, self.starts), cast(Any, self.stops), self.strides)


@dataclass(frozen=True)
class Flip(View):
    axes: tuple[int, ...]

    def pieces(self, at: Coordinates, operands: Operands) -> list[Piece]:
        axes = enumerate(zip(at, operands.shapes[0], strict=True))
        return [Piece(0, tuple(n - 1 - i if axis in self.axes else i for axis, (i, n) in axes))]

    def evaluate(self, *operands: Any) -> Any:
        return lax.rev(operands[0], self.axes)


@dataclass(frozen=True)
class Pad(View):
    """The operands are the array and the scalar that fills the rest."""

    widths: tuple[tuple[int, int, int], ...]  # before, after, between; the first two may crop

    def result_shape(self, shapes: Sequence[Shape]) -> Shape:
        return tuple(
            n + (before + after) + (0 if not between else combine("max", n - 1, 0) * between)
            for n, (before, after, between) in zip(shapes[0], self.widths, strict=True)
        )

    def pieces(self, at: Coordinates, operands: Operands) -> list[Piece]:
        coordinates, guard = [], ALWAYS
        axes = zip(at, operands.shapes[0], self.widths, strict=True)
        for i, extent, (before, _, between) in axes:
            coordinates.append((i - before) // (between + 1))
            guard &= Predicate.within(coordinates[-1], extent)
            guard &= Predicate.all_of([-((i - before) % (between + 1))])
        return [Piece(0, tuple(coordinates), guard), Piece(1, ())]

    def evaluate(self, *operands: Any) -> Any:
        return lax.pad(operands[0], operands[1], self.widths)


@dataclass(frozen=True)
class Concatenate(View):
    axis: int

    def result_shape(self, shapes: Sequence[Shape]) -> Shape:
        joined = sum((shape[self.axis] for shape in shapes[1:]), shapes[0][self.axis])
        return (*shapes[0][: self.axis], joined, *shapes[0][self.axis + 1 :])

    def pieces(self, at: Coordinates, operands: Operands) -> list[Piece]:
        pieces, along = [], at[self.axis]
        for operand, shape in enumerate(operands.shapes):
            coordinates = (*at[: self.axis], along, *at[self.axis + 1 :])
            along -= shape[self.axis]
            pieces.append(Piece(operand, coordinates, Predicate.all_of([-1 - along])))
        return pieces

    def evaluate(self, *operands: Any) -> Any:
        return lax.concatenate(operands, self.axis)


@dataclass(frozen=True)
class Window(View):
    """Sliding windows: the first half of the axes picks a window, the second a place in it."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]

    def result_shape(self, shapes: Sequence[Shape]) -> Shape:
        axes = zip(shapes[0], self.sizes, self.strides, self.dilations, strict=True)
        counts = (ceil_div(n - (size - 1) * gap, stride) for n, size, stride, gap in axes)
        return (*(combine("max", n, 0) for n in counts), *self.sizes)

    def pieces(self, at: Coordinates, operands: Operands) -> list[Piece]:
        axes = zip(at, at[len(self.sizes) :], self.strides, self.dilations, strict=False)
        return [Piece(0, tuple(window * stride + i * gap for window, i, stride, gap in axes))]

    def evaluate(self, *operands: Any) -> Any:
        x = operands[0]
        shape = cast(tuple[int, ...], self.result_shape([x.shape]))
        if 0 in shape:
            return lax.full(shape, 0, x.dtype)
        axes = zip(self.sizes, self.strides, self.dilations, strict=True)
        for axis, (size, stride, gap) in enumerate(axes):
            span = (shape[axis] - 1) * stride + 1
            rows = _staggered_rows(jnp.moveaxis(x, axis, -1), size, gap)
            x = jnp.moveaxis(lax.slice_in_dim(rows, 0, span, stride, -1), -1, axis)
        return x


def _staggered_rows(x: Any, count: int, gap: int) -> Any:
    """Return `count` rows of the last axis, each `gap` further on, by cutting up its repeats.

    A gather would say so more plainly, but its gradient is a scatter, and this one's is a sum.
    """
    *batch, n = x.shape
    if count == 1:
        return x[..., None, :]
    repeats = jnp.broadcast_to(x[..., None, :], (*batch, count + 2, n)).reshape(*batch, -1)
    return repeats[..., : count * (n + gap)].reshape(*batch, count, n + gap)


@dataclass(frozen=True)
class _DynamicBox(View):
    """A box whose start comes from data, clamped so that the box lies inside the array.

    The last operands are the starts, one for each axis. Each has the shape of `batch_axes`, along
    which the box is whole and starts anew.
    """

    batch_axes: tuple[int, ...]

    def corner(self, at: Coordinates, sizes: Sequence[int], operands: Operands) -> Coordinates:
        batch, first = tuple(at[axis] for axis in self.batch_axes), len(operands.shapes) - len(at)
        axes = enumerate(zip(operands.shapes[0], sizes, strict=True))
        return tuple(operands.lookup(first + axis, batch, n - size + 1) for axis, (n, size) in axes)

    def _map_batches(self, function: Any, arrays: Sequence[Any], starts: Sequence[Any]) -> Any:
        """Call `function(*arrays, starts)` for each batch, on arrays that lack the batch axes."""
        for depth, axis in reversed(list(enumerate(sorted(self.batch_axes)))):
            function = jax.vmap(function, (*[axis - depth] * len(arrays), 0), axis - depth)
        own = [x for axis, x in enumerate(starts) if axis not in self.batch_axes]
        return function(*arrays, _in_one_type(own))


def _in_one_type(starts: Sequence[Any]) -> list[Any]:
    """Convert the starts, as JAX wants. An unsigned one that is too large stays past the end."""
    dtype = I64 if any(x.dtype.itemsize == 8 for x in starts) else I32
    return [jnp.minimum(x, min(highest(x.dtype), highest(dtype))).astype(dtype) for x in starts]


@dataclass(frozen=True)
class DynamicSlice(_DynamicBox):
    shape: Shape

    def pieces(self, at: Coordinates, operands: Operands) -> list[Piece]:
        corner = self.corner(at, cast(tuple[int, ...], self.shape), operands)
        return [Piece(0, tuple(i + start for i, start in zip(at, corner, strict=True)))]

    def evaluate(self, *operands: Any) -> Any:
        sizes = [n for axis, n in enumerate(self.shape) if axis not in self.batch_axes]
        take = partial(lax.dynamic_slice, slice_sizes=sizes, allow_negative_indices=False)
        return self._map_batches(take, operands[:1], operands[1:])


@dataclass(frozen=True)
class Update(_DynamicBox):
    """The first operand, with the second in the place of a box of it."""

    def pieces(self, at: Coordinates, operands: Operands) -> list[Piece]:
        sizes, inside, guard = operands.shapes[1], [], ALWAYS
        for i, start, size in zip(at, self.corner(at, sizes, operands), sizes, strict=True):
            inside.append(i - start if size != 1 else Index())
            guard &= Predicate.within(i - start, size)
        return [Piece(1, tuple(inside), guard), Piece(0, at)]

    def evaluate(self, *operands: Any) -> Any:
        put = partial(lax.dynamic_update_slice, allow_negative_indices=False)
        return self._map_batches(put, operands[:2], operands[2:])


@dataclass(frozen=True)
class Gather(View):
    """XLA's gather, with starts clamped. The operands are the array and the table of starts."""

    dimensions: lax.GatherDimensionNumbers
    slice_sizes: tuple[int, ...]

    def _sliced_axes(self) -> list[int]:
        dropped = (*self.dimensions.collapsed_slice_dims, *self.dimensions.operand_batching_dims)
        return [axis for axis in range(len(self.slice_sizes)) if axis not in dropped]

    def result_shape(self, shapes: Sequence[Shape]) -> Shape:
        shape = list(shapes[1][:-1])
        for place, axis in zip(self.dimensions.offset_dims, self._sliced_axes(), strict=True):
            shape.insert(place, self.slice_sizes[axis])
        return tuple(shape)

    def pieces(self, at: Coordinates, operands: Operands) -> list[Piece]:
        offsets, _, started, batched, paired = self.dimensions
        shape = operands.shapes[0]
        batch = tuple(i for place, i in enumerate(at) if place not in offsets)
        coordinates = [Index()] * len(shape)
        for place, axis in zip(offsets, self._sliced_axes(), strict=True):
            coordinates[axis] = at[place]
        for axis, place in zip(batched, paired, strict=True):
            coordinates[axis] = batch[place]
        for column, axis in enumerate(started):
            room = shape[axis] - self.slice_sizes[axis] + 1
            coordinates[axis] += operands.lookup(1, (*batch, Index.of(column)), room)
        return [Piece(0, tuple(coordinates))]

    def evaluate(self, *operands: Any) -> Any:
        return lax.gather(operands[0], operands[1], self.dimensions, self.slice_sizes, mode="clip")
