"""Where the elements of an array go in a later one, through broadcasts, transposes and reshapes."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax import lax
from jax.extend.core import JaxprEqn

from fusedsl.segment.equations import extents


class Digit(NamedTuple):
    """An axis of the later array, or a part of one."""

    stride: int
    extent: int


Layout = tuple[tuple[Digit, ...], ...]  # for each axis of the earlier array, the outermost first


def own_layout(shape: Sequence[int]) -> Layout:
    digits = (Digit(math.prod(shape[axis + 1 :]), n) for axis, n in enumerate(shape))
    return tuple((digit,) if digit.extent > 1 else () for digit in digits)


def layout_behind(eqn: JaxprEqn, operand: Any, layout: Layout) -> Layout | None:
    """That of an operand of an elementwise equation or such a view, whose result has `layout`."""
    shape, params = extents(operand.aval), eqn.params
    match eqn.primitive.name:
        case "transpose":
            return tuple(layout[params["permutation"].index(axis)] for axis in range(len(shape)))
        case "reshape" | "squeeze":
            is_plain = eqn.primitive.name == "squeeze" or params["dimensions"] is None
            return _regrouped(layout, shape) if is_plain else None
    axes = params.get("broadcast_dimensions", range(len(shape)))
    return tuple(layout[axis] if n > 1 else () for axis, n in zip(axes, shape, strict=True))


def _regrouped(layout: Layout, shape: Sequence[int]) -> Layout | None:
    digits, groups = [*itertools.chain(*layout)][::-1], []
    for extent in shape:
        group = []
        while extent > 1:
            stride, size = digits.pop()
            if size % extent == 0 and size > extent:
                digits.append(Digit(stride, size // extent))
                stride, size = stride * size // extent, extent
            if extent % size:
                return None
            group.append(Digit(stride, size))
            extent //= size
        groups.append(tuple(group))
    return tuple(groups)


def axes_of(layout: Layout, shape: Sequence[int]) -> set[int]:
    """Those of the later array along which the earlier one varies."""
    return {_axis_of(digit, shape) for digit in itertools.chain(*layout)}


def _axis_of(digit: Digit, shape: Sequence[int]) -> int:
    return next(a for a in range(len(shape)) if math.prod(shape[a + 1 :]) <= digit.stride)


def laid_out(x: Any, layout: Layout, shape: Sequence[int]) -> Any:
    """`x` with the axes of the later array, of length one where it does not vary."""
    digits, varying = [*itertools.chain(*layout)], axes_of(layout, shape)
    order = sorted(range(len(digits)), key=lambda place: -digits[place].stride)
    x = lax.transpose(lax.reshape(x, [digit.extent for digit in digits]), order)
    whole = itertools.chain(*own_layout(shape))
    cuts = {end for stride, n in (*digits, *whole) for end in (stride, stride * n)}
    fine = [Digit(low, high // low) for high, low in itertools.pairwise(sorted(cuts)[::-1])]
    fine = [digit for digit in fine if _axis_of(digit, shape) in varying]
    x = lax.broadcast_in_dim(x, [d.extent for d in fine], [fine.index(digits[n]) for n in order])
    return lax.reshape(x, [n if axis in varying else 1 for axis, n in enumerate(shape)])
