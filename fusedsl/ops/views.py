"""Operations that move elements, or the parts of complex numbers, without changing them."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from fusedsl.errors import FusionError
from fusedsl.ir.dtypes import COMPLEX
from fusedsl.ir.extent import Extent, Shape, known_equal, may_equal
from fusedsl.ir.nodes import ComplexOp, PartOp, ViewOp
from fusedsl.ir.tensor import TensorView, define
from fusedsl.ir.views import Broadcast, Flip, Reshape, Slice, Transpose, View
from fusedsl.ops.checks import Axes, as_axes, as_shape, as_tensor, as_tuple


class Parts(NamedTuple):
    real: TensorView
    imag: TensorView


def parts(z: TensorView) -> Parts:
    if isinstance(z.definition, ComplexOp):
        return Parts(*z.definition.inputs)
    return Parts(*(define(PartOp((z,), part))[0] for part in Parts._fields))


def from_parts(real: TensorView, imag: TensorView) -> TensorView:
    """Return the complex tensor with these parts, which have one shape and type."""
    return define(ComplexOp((real, imag)))[0]


def view(kind: View, *operands: TensorView) -> TensorView:
    if operands[0].dtype in COMPLEX:
        return from_parts(*(view(kind, *same_part) for same_part in real_operands(operands)))
    return define(ViewOp(operands, kind))[0]


def real_operands(operands: Sequence[TensorView]) -> list[tuple[TensorView, ...]]:
    """Return the operands of the real views that make up one: two lists if it is complex."""
    if operands[0].dtype in COMPLEX:
        pairs = [parts(x) if x.dtype in COMPLEX else (x, x) for x in operands]  # indices are shared
        return list(zip(*pairs, strict=True))
    return [tuple(operands)]


def broadcast_in_dim(x: TensorView, shape: Shape, axes: Sequence[int]) -> TensorView:
    """Broadcast to `shape`, where axis i of `x` becomes axis `axes[i]`."""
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
    """Broadcast shapes by NumPy's rules, except that a symbolic extent is never stretched."""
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
    """Give `x` another shape, in which one extent may be -1."""
    x, shape = as_tensor(x, "reshape"), as_shape(shape, least=-1)
    size, rest = math.prod(x.shape), math.prod(n for n in shape if n != -1)
    if shape.count(-1) == 1 and rest != 0:
        shape = tuple(size // rest if n == -1 else n for n in shape)
    if -1 in shape or not may_equal(size, math.prod(shape)):
        raise FusionError(f"cannot reshape {x.signature} to {list(shape)}")
    return view(Reshape(shape), x)


def expand_dims(x: TensorView, axis: int | Sequence[int]) -> TensorView:
    given = as_tuple(axis)
    ndim = as_tensor(x, "expand_dims").ndim + len(given)
    new = as_axes(given, ndim)
    kept = [a for a in range(ndim) if a not in new]
    shape = tuple(1 if a in new else x.shape[kept.index(a)] for a in range(ndim))
    return broadcast_in_dim(x, shape, kept)


def transpose(x: TensorView, axes: Sequence[int] | None = None) -> TensorView:
    ndim = as_tensor(x, "transpose").ndim
    order = tuple(reversed(range(ndim))) if axes is None else as_axes(axes, ndim)
    if len(order) != ndim:
        raise FusionError(f"transpose: {axes} is not an order of the axes of {x.signature}")
    return view(Transpose(order), x)


def slice_along(x: TensorView, axis: int, start: int, stop: int) -> TensorView:
    starts = tuple(start if a == axis else 0 for a in range(x.ndim))
    stops = tuple(stop if a == axis else n for a, n in enumerate(x.shape))
    return view(Slice(starts, stops, (1,) * x.ndim), x)


def flip(x: TensorView, axis: Axes = None) -> TensorView:
    return view(Flip(tuple(sorted(as_axes(axis, as_tensor(x, "flip").ndim)))), x)
