"""Operations that move elements without changing them."""

from collections.abc import Sequence
from typing import Any

from fusedsl.errors import FusionError
from fusedsl.ir.dtypes import COMPLEX
from fusedsl.ir.extent import Extent, Shape, known_equal, may_equal, product
from fusedsl.ir.nodes import ViewOp
from fusedsl.ir.tensor import TensorView, define
from fusedsl.ir.views import Broadcast, Flip, Reshape, Slice, Transpose, View
from fusedsl.ops.checks import Axes, as_axes, as_shape, as_tensor, as_tuple
from fusedsl.ops.parts import joined, parts


def view(kind: View, *operands: TensorView) -> TensorView:
    if operands[0].dtype in COMPLEX:
        return joined(*(view(kind, *same_part) for same_part in real_operands(operands)))
    return define(ViewOp(operands, kind))[0]


def real_operands(operands: Sequence[TensorView]) -> list[tuple[TensorView, ...]]:
    """The operands of one type, or else all their real parts and all their imaginary ones."""
    if operands[0].dtype in COMPLEX:
        return list(zip(*map(parts, operands), strict=True))
    return [tuple(operands)]


def broadcast_in_dim(x: TensorView, shape: Shape, axes: Sequence[int]) -> TensorView:
    """Axis i of `x` becomes axis `axes[i]` of the result."""
    if list(axes) != sorted(axes):
        x = transpose(x, sorted(range(x.ndim), key=lambda axis: axes[axis]))
    if x.shape == shape or (x.ndim == len(shape) and all(map(known_equal, x.shape, shape))):
        return x
    return view(Broadcast(shape, tuple(sorted(map(int, axes)))), x)


def broadcast_to(x: TensorView, shape: Any) -> TensorView:
    x, shape = as_tensor(x, "broadcast_to"), as_shape(shape)
    pairs = zip(reversed(x.shape), reversed(shape), strict=False)
    if x.ndim > len(shape) or not all(old == 1 or may_equal(old, new) for old, new in pairs):
        raise FusionError(f"cannot broadcast {x.signature} to {list(shape)}")
    return broadcast_in_dim(x, shape, range(len(shape) - x.ndim, len(shape)))


def common_shape(operation: str, operands: Sequence[TensorView]) -> Shape:
    """By numpy's rules, except that a symbolic extent is never stretched."""
    ndim = max(operand.ndim for operand in operands)
    shape: list[Extent] = []
    for extents in zip(*((1,) * (ndim - t.ndim) + t.shape for t in operands), strict=True):
        long = [n for n in extents if n != 1]
        known = {n for n in long if isinstance(n, int)}
        if len(known) > 1:
            shapes = " and ".join(operand.signature for operand in operands)
            raise FusionError(f"{operation}: the shapes of {shapes} do not broadcast")
        shape.append(known.pop() if known else long[0] if long else 1)
    return tuple(shape)


def reshape(x: TensorView, shape: Any) -> TensorView:
    """One extent may be -1."""
    x, shape = as_tensor(x, "reshape"), as_shape(shape, least=-1)
    size, rest = product(x.shape), product(n for n in shape if n != -1)
    if shape.count(-1) == 1 and rest != 0:
        shape = tuple(size // rest if n == -1 else n for n in shape)
    if -1 in shape or not may_equal(size, product(shape)):
        raise FusionError(f"cannot reshape {x.signature} to {list(shape)}")
    return view(Reshape(shape), x)


def expand_dims(x: TensorView, axis: int | Sequence[int]) -> TensorView:
    given = as_tuple(axis)
    ndim = as_tensor(x, "expand_dims").ndim + len(given)
    new = as_axes(given, ndim)
    kept = [place for place in range(ndim) if place not in new]
    shape = tuple(1 if place in new else x.shape[kept.index(place)] for place in range(ndim))
    return broadcast_in_dim(x, shape, kept)


def transpose(x: TensorView, axes: Sequence[int] | None = None) -> TensorView:
    ndim = as_tensor(x, "transpose").ndim
    order = tuple(reversed(range(ndim))) if axes is None else as_axes(axes, ndim)
    if len(order) != ndim:
        raise FusionError(f"transpose: {axes} is not an order of the axes of {x.signature}")
    return view(Transpose(order), x)


def slice_along(x: TensorView, axis: int, start: int, stop: int) -> TensorView:
    starts = tuple(start if place == axis else 0 for place in range(x.ndim))
    stops = tuple(stop if place == axis else n for place, n in enumerate(x.shape))
    return view(Slice(starts, stops, (1,) * x.ndim), x)


def flip(x: TensorView, axis: Axes = None) -> TensorView:
    return view(Flip(tuple(sorted(as_axes(axis, as_tensor(x, "flip").ndim)))), x)
