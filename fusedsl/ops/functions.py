"""Elementwise operations of jax.numpy that take several rows of the operation table."""

import math
from typing import Any

from fusedsl.errors import FusionError
from fusedsl.ir.dtypes import BOOL, COMPLEX, FLOATS, I32, SIGNED, UNSIGNED
from fusedsl.ir.tensor import TensorView
from fusedsl.ops.creation import constant
from fusedsl.ops.elementwise import absolute, apply, convert, maximum, minimum, promote, where


def _promote_to_numbers(name: str, *operands: Any) -> list[TensorView]:
    """Promote the operands, and convert booleans to integers."""
    return [convert(x, I32) if x.dtype == BOOL else x for x in promote(name, operands)]


def _as_booleans(name: str, *operands: Any) -> list[TensorView]:
    return [convert(promote(name, [x])[0], BOOL) for x in operands]


def _round_floats(operation: str, x: Any) -> TensorView:
    (x,) = promote(operation, [x])
    return apply(operation, x) if x.dtype in FLOATS + COMPLEX else x


def floor(x: Any) -> TensorView:
    return _round_floats("floor", x)


def ceil(x: Any) -> TensorView:
    return _round_floats("ceil", x)


def round_(x: Any) -> TensorView:
    """Round to the nearest integer, with ties to even."""
    return _round_floats("round_even", x)


def trunc(x: Any) -> TensorView:
    return where(apply("lt", *promote("trunc", [x, 0])), ceil(x), floor(x))


def square(x: Any) -> TensorView:
    (x,) = _promote_to_numbers("square", x)
    return x * x


def reciprocal(x: Any) -> TensorView:
    return 1 / promote("reciprocal", [x], to_float=True)[0]


def log2(x: Any) -> TensorView:
    (x,) = promote("log2", [x], to_float=True)
    return apply("log", x) / math.log(2) if x.dtype in COMPLEX else apply("log2", x)


def isfinite(x: Any) -> TensorView:
    (x,) = promote("isfinite", [x])
    return apply("is_finite", x) if x.dtype in FLOATS + COMPLEX else constant(True, BOOL, x.shape)


def isnan(x: Any) -> TensorView:
    (x,) = promote("isnan", [x])
    return apply("ne", x, x)


def logical_not(x: Any) -> TensorView:
    return apply("not", *_as_booleans("logical_not", x))


def logical_and(x: Any, y: Any) -> TensorView:
    return apply("and", *_as_booleans("logical_and", x, y))


def logical_or(x: Any, y: Any) -> TensorView:
    return apply("or", *_as_booleans("logical_or", x, y))


def logical_xor(x: Any, y: Any) -> TensorView:
    return apply("xor", *_as_booleans("logical_xor", x, y))


def left_shift(x: Any, y: Any) -> TensorView:
    return apply("shift_left", *_promote_to_numbers("left_shift", x, y))


def right_shift(x: Any, y: Any) -> TensorView:
    x, y = _promote_to_numbers("right_shift", x, y)
    return apply("shift_right_arithmetic" if x.dtype in SIGNED else "shift_right_logical", x, y)


def _truncated_remainder(x: TensorView, y: TensorView) -> TensorView:
    return apply("rem", x, y if x.dtype in FLOATS else where(apply("eq", y, 0), 1, y))


def fmod(x: Any, y: Any) -> TensorView:
    """Return the remainder that has the sign of `x`, as in C."""
    return _truncated_remainder(*_promote_to_numbers("fmod", x, y))


def remainder(x: Any, y: Any) -> TensorView:
    """Return the remainder that has the sign of `y`, as in Python."""
    x, y = _promote_to_numbers("remainder", x, y)
    rest = _truncated_remainder(x, y)
    return where(apply("ne", rest, 0) & ((rest < 0) ^ (y < 0)), rest + y, rest)


def floor_divide(x: Any, y: Any) -> TensorView:
    x, y = _promote_to_numbers("floor_divide", x, y)
    if x.dtype in UNSIGNED:
        return apply("div", x, y)
    rest = apply("rem", x, y)
    quotient = apply("div", x - rest if x.dtype in FLOATS else x, y)
    signs = apply("sign", rest if x.dtype in FLOATS else x), apply("sign", y)
    floored = where(apply("ne", rest, 0) & apply("ne", *signs), quotient - 1, quotient)
    if x.dtype in FLOATS:
        return where(apply("eq", y, 0), x / y, apply("round_away", floored))
    return floored


def hypot(x: Any, y: Any) -> TensorView:
    x, y = promote("hypot", [x, y], to_float=True)
    if x.dtype in COMPLEX:
        raise FusionError(f"hypot does not take {x.dtype}")
    x, y = absolute(x), absolute(y)
    large, small = maximum(x, y), minimum(x, y)
    ratio = small / where(apply("eq", large, 0), 1, large)
    is_infinite = apply("eq", x, math.inf) | apply("eq", y, math.inf)
    return where(is_infinite, math.inf, large * apply("sqrt", ratio * ratio + 1))


def clip(x: Any, min: Any = None, max: Any = None) -> TensorView:
    x = x if min is None else maximum(min, x)
    return promote("clip", [x])[0] if max is None else minimum(max, x)
