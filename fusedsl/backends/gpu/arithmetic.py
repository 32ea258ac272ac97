"""The exact operations that Pallas lacks on a GPU, or gives another meaning than JAX."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fusedsl.backends.gpu import floats
from fusedsl.backends.gpu.floats import bits_of, from_bits, sign_bit, times_sign
from fusedsl.ir.dtypes import (
    BOOL,
    F16,
    F32,
    F64,
    FLOATS,
    HALVES,
    I32,
    SIGNED,
    U32,
    DType,
    lowest,
    widened,
)


def _width(x: jax.Array) -> int:
    return 8 * x.dtype.itemsize


def _unsigned(x: jax.Array) -> jax.Array:
    return floats.bitcast(x, np.dtype(f"uint{_width(x)}"))


def _all_ones(x: jax.Array) -> jax.Array:
    """Pallas cannot lower a constant of 2^63 or more, nor `~x`, which needs one."""
    return floats.bitcast(jnp.full_like(bits_of(x), -1), x.dtype)


def invert(x: jax.Array) -> jax.Array:
    return ~x if x.dtype == BOOL else x ^ _all_ones(x)


def convert(x: jax.Array, dtype: DType, interpret: bool) -> jax.Array:
    if x.dtype == dtype:
        return x
    has_half = x.dtype in HALVES or dtype in HALVES
    # A GPU has an instruction for float64 to float16, which rounds once.
    if has_half and F32 not in (x.dtype, dtype) and (x.dtype, dtype) != (F64, F16):
        return convert(convert(x, F32, interpret), dtype, interpret)  # as XLA:CPU does
    if dtype == BOOL:
        return x != 0
    if x.dtype in FLOATS and dtype not in FLOATS:
        return _saturate(x, dtype)
    result = lax.convert_element_type(x, dtype)
    narrows = x.dtype in FLOATS and dtype.itemsize < x.dtype.itemsize
    # XLA would also turn a product with a converted flag into a select, and lose NaN and -0.0.
    is_exposed = narrows or (x.dtype == BOOL and dtype in FLOATS)
    return floats.pinned(result) if interpret and is_exposed else result


def _saturate(x: jax.Array, dtype: DType) -> jax.Array:
    """Pallas clamps to a bound that may round out of range, and leaves NaN undefined."""
    limits = np.iinfo(dtype)
    end = float(limits.max + 1)
    whole = lax.convert_element_type(jnp.where(x < end, x, 0.0), dtype)
    highest = jnp.full_like(whole, limits.max) if dtype in SIGNED else _all_ones(whole)
    return lax.select(x >= end, highest, whole)


def negate(x: jax.Array) -> jax.Array:
    return floats.negate(x) if x.dtype in FLOATS else -x


def absolute(x: jax.Array) -> jax.Array:
    return floats.magnitude(x) if x.dtype in FLOATS else lax.max(x, -x)


def sign(x: jax.Array) -> jax.Array:
    if x.dtype in FLOATS:
        return lax.select(abs(x) > 0, times_sign(jnp.ones_like(x), x), x)
    return (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype)


def divide(x: jax.Array, y: jax.Array, interpret: bool) -> jax.Array:
    if x.dtype in FLOATS:
        return floats.divide(x, y, interpret)
    return lax.select(y == 0, _all_ones(x), lax.div(x, _safe_divisor(x, y)))


def remainder(x: jax.Array, y: jax.Array) -> jax.Array:
    if x.dtype in FLOATS:
        return _float_remainder(x, y)
    return lax.select(y == 0, x, lax.rem(x, _safe_divisor(x, y)))


def _float_remainder(x: jax.Array, y: jax.Array) -> jax.Array:
    """Long division of the significands. The device's own x - trunc(x / y) * y is not exact."""
    fraction_bits = jnp.finfo(x.dtype).nmant
    room = _width(x) - fraction_bits - 2  # how far a significand can be shifted in a signed word
    (dividend, high), (divisor, low) = _unpack(x), _unpack(y)
    divisor = jnp.maximum(divisor, 1)
    defined = is_finite(x) & (abs(y) > 0)
    gap = jnp.where(defined, jnp.maximum(high - low, 0), 0)

    def step(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        rest, gap = state
        shift = jnp.minimum(gap, room)
        return lax.rem(rest << shift, divisor), gap - shift

    rest, _ = lax.while_loop(
        lambda state: state[1].max() > 0, step, (lax.rem(dividend, divisor), gap)
    )
    size = rest.astype(x.dtype) * 2.0**-fraction_bits * from_bits(low << fraction_bits, x)
    return jnp.where(defined, lax.select(abs(x) < abs(y), x, times_sign(size, x)), math.nan)


def _unpack(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The significand as an integer, and the biased exponent."""
    bits, fraction_bits = bits_of(floats.magnitude(x)), jnp.finfo(x.dtype).nmant
    exponent = jnp.maximum(bits >> fraction_bits, 1)
    return bits - ((exponent - 1) << fraction_bits), exponent


def _safe_divisor(x: jax.Array, y: jax.Array) -> jax.Array:
    undefined = y == 0
    if x.dtype in SIGNED:
        undefined |= (y == -1) & (x == lowest(x.dtype))
    return jnp.where(undefined, 1, y)


def maximum(x: jax.Array, y: jax.Array) -> jax.Array:
    return x | y if x.dtype == BOOL else _keeping_nan(lax.max(x, y), x, y)


def minimum(x: jax.Array, y: jax.Array) -> jax.Array:
    return x & y if x.dtype == BOOL else _keeping_nan(lax.min(x, y), x, y)


def _keeping_nan(result: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
    return jnp.where((x != x) | (y != y), math.nan, result) if x.dtype in FLOATS else result


def shift_left(x: jax.Array, amount: jax.Array) -> jax.Array:
    return jnp.where(_unsigned(amount) < _width(x), lax.shift_left(x, amount), 0)


def shift_right_logical(x: jax.Array, amount: jax.Array) -> jax.Array:
    return jnp.where(_unsigned(amount) < _width(x), lax.shift_right_logical(x, amount), 0)


def shift_right_arithmetic(x: jax.Array, amount: jax.Array) -> jax.Array:
    capped = jnp.where(_unsigned(amount) < _width(x), amount, _width(x) - 1)
    return lax.shift_right_arithmetic(x, capped)


def multiply_high(x: jax.Array, y: jax.Array) -> jax.Array:
    """By halves of words, since there is no type of 128 bits."""
    half, a, b = _width(x) // 2, _unsigned(x), _unsigned(y)
    mask = a.dtype.type((1 << half) - 1)
    a_low, a_high, b_low, b_high = a & mask, a >> half, b & mask, b >> half
    middle = a_high * b_low + (a_low * b_low >> half)
    high = a_high * b_high + (middle >> half) + ((middle & mask) + a_low * b_high >> half)
    return (high - jnp.where(x < 0, b, 0) - jnp.where(y < 0, a, 0)).astype(x.dtype)


def _words(x: jax.Array) -> list[jax.Array]:
    """The bits of `x` in int32 pieces, lowest first. Pallas counts bits reliably in those only."""
    bits = _unsigned(x)
    pieces = [bits, bits >> 32] if _width(x) == 64 else [bits]
    return [piece.astype(U32).astype(I32) for piece in pieces]


def population_count(x: jax.Array) -> jax.Array:
    first, *others = map(lax.population_count, _words(x))
    return sum(others, first).astype(x.dtype)


def count_leading_zeros(x: jax.Array) -> jax.Array:
    counts = [lax.clz(word) for word in _words(x)]
    if _width(x) < 64:
        return (counts[0] - (32 - _width(x))).astype(x.dtype)
    low, high = counts
    return jnp.where(high == 32, high + low, high).astype(x.dtype)


def is_finite(x: jax.Array) -> jax.Array:
    return abs(x) < math.inf


def round_even(x: jax.Array) -> jax.Array:
    return _round(x, lambda below: lax.floor(below * 0.5) * 2 != below)


def round_away(x: jax.Array) -> jax.Array:
    return _round(x, lambda below: True)


def _round(x: jax.Array, tie_goes_up: Callable[[jax.Array], jax.Array | bool]) -> jax.Array:
    below = lax.floor(abs(x))
    fraction = abs(x) - below
    up = (fraction > 0.5) | ((fraction == 0.5) & tie_goes_up(below))
    return times_sign(lax.select(up, below + 1, below), x)


def next_after(x: jax.Array, y: jax.Array) -> jax.Array:
    bits = bits_of(x)
    start, target = x.astype(widened(x.dtype)), y.astype(widened(x.dtype))
    towards_zero = (start < target) == (bits < 0)
    stepped = lax.select(towards_zero, bits - 1, bits + 1)
    stepped = lax.select(bits == sign_bit(x), sign_bit(y) | 1, stepped)
    moved = lax.select(start == target, bits_of(y), stepped)
    not_a_number = bits_of(jnp.full_like(x, math.nan))
    return from_bits(lax.select((start != start) | (target != target), not_a_number, moved), x)
