"""Import rules for the primitives that are views with static index maps."""

from collections.abc import Sequence
from itertools import accumulate, chain
from typing import Any

from fusedsl.frontend.rules import RULES, imports
from fusedsl.ir.tensor import TensorView
from fusedsl.ir.views import Concatenate, Pad, Slice
from fusedsl.ops.indexing import squeeze
from fusedsl.ops.views import (
    broadcast_in_dim,
    expand_dims,
    flip,
    reshape,
    slice_along,
    transpose,
    view,
)

Integers = Sequence[int]


def integers(values: Integers) -> tuple[int, ...]:
    """Convert parameters to Python's integers, since NumPy's would overflow."""
    return tuple(map(int, values))


@imports("broadcast_in_dim")
def _broadcast(x: TensorView, *, shape: Integers, broadcast_dimensions: Integers) -> TensorView:
    return broadcast_in_dim(x, integers(shape), broadcast_dimensions)


@imports("reshape")
def _reshape(x: TensorView, *, new_sizes: Integers, dimensions: Any) -> TensorView:
    return reshape(x if dimensions is None else transpose(x, dimensions), new_sizes)


RULES["squeeze"] = lambda x, *, dimensions: squeeze(x, dimensions)
RULES["transpose"] = lambda x, *, permutation: transpose(x, permutation)
RULES["rev"] = lambda x, *, dimensions: flip(x, dimensions)


@imports("slice")
def _slice(
    x: TensorView, *, start_indices: Integers, limit_indices: Integers, strides: Integers | None
) -> TensorView:
    steps = integers(strides or [1] * x.ndim)
    return view(Slice(integers(start_indices), integers(limit_indices), steps), x)


@imports("split")
def _split(x: TensorView, *, sizes: Integers, axis: int) -> list[TensorView]:
    ends = zip(accumulate(integers(sizes)), integers(sizes), strict=True)
    return [slice_along(x, axis, end - size, end) for end, size in ends]


@imports("unstack")
def _unstack(x: TensorView, *, axis: int) -> list[TensorView]:
    parts = _split(x, sizes=[1] * x.sizes[axis], axis=axis)
    return [squeeze(part, axis) for part in parts]


@imports("concatenate")
def _concatenate(*parts: TensorView, dimension: int) -> TensorView:
    return view(Concatenate(int(dimension)), *parts)


@imports("stack")
def stack(*parts: TensorView, axis: int) -> TensorView:
    return _concatenate(*(expand_dims(part, axis) for part in parts), dimension=axis)


@imports("tile")
def _tile(x: TensorView, *, reps: Integers) -> TensorView:
    pairs = list(zip(integers(reps), x.sizes, strict=True))
    spread = broadcast_in_dim(x, tuple(chain(*pairs)), range(1, 2 * x.ndim, 2))
    return reshape(spread, [copies * extent for copies, extent in pairs])


@imports("pad")
def _pad(x: TensorView, fill: TensorView, *, padding_config: Sequence[Integers]) -> TensorView:
    return view(Pad(tuple((int(a), int(b), int(c)) for a, b, c in padding_config)), x, fill)
