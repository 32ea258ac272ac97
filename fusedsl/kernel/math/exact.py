"""Operations on floats that have one right answer: roundings, the remainder and `nextafter`."""

import math

import numpy as np

from fusedsl.kernel.math.floats import bits_of, fma, times_sign
from fusedsl.kernel.math.lanes import Lanes, compute, where


def round_even(x: Lanes) -> Lanes:
    size, shift = abs(x), 2.0**x.fraction_bits  # adding it pushes out the fraction
    return where(size < shift, times_sign((size + shift) - shift, x), x)


def floor(x: Lanes) -> Lanes:
    nearest = compute("round_even", x)
    return where(nearest > x, nearest - 1.0, nearest)


def ceil(x: Lanes) -> Lanes:
    return -compute("floor", -x)


def round_away(x: Lanes) -> Lanes:
    below = compute("floor", abs(x))
    return times_sign(where(abs(x) - below >= 0.5, below + 1.0, below), x)


def remainder(x: Lanes, y: Lanes) -> Lanes:
    """Return C's fmod. While the quotient is a whole float, one FMA gives the exact rest."""
    if not x.has("exact_fma"):
        return long_remainder(x, y)
    size, divisor = abs(x), abs(y)
    quotient = compute("round_even", size / divisor)
    overshoots = bits_of(fma(-quotient, divisor, size)) < 0  # also if it flushes to -0.0
    rest = fma(where(overshoots, 1.0 - quotient, -quotient), divisor, size)
    usual = where(size < divisor, x, times_sign(rest, x))
    return (quotient > 2.0**x.fraction_bits).rarely("rem", long_remainder, usual, x, y)


def long_remainder(x: Lanes, y: Lanes) -> Lanes:
    """Return C's fmod by long division of the significands, a few bits in each iteration."""
    room = 8 * x.dtype.itemsize - x.fraction_bits - 2  # above a significand in a signed word
    (dividend, high), (divisor, low) = _unpack(x), _unpack(y)
    is_defined = compute("is_finite", x) & (abs(y) > 0.0)

    def step(gap: Lanes, rest: Lanes) -> tuple[Lanes, Lanes]:
        shift = compute("min", gap, room)
        return gap - shift, compute("rem", rest << shift, divisor)

    gap = where(is_defined & (high > low), high - low, 0)
    rest = gap.count_down(step, compute("rem", dividend, divisor))
    size = rest.astype(x.dtype) * 2.0**-x.fraction_bits * (low << x.fraction_bits).view(x.dtype)
    return where(is_defined, where(abs(x) < abs(y), x, times_sign(size, x)), math.nan)


def _unpack(x: Lanes) -> tuple[Lanes, Lanes]:
    """Return the significand as an integer, and the biased exponent."""
    bits = bits_of(abs(x))
    exponent = compute("max", bits >> x.fraction_bits, 1)
    return bits - ((exponent - 1) << x.fraction_bits), exponent


def next_after(x: Lanes, y: Lanes) -> Lanes:
    bits, target = bits_of(x), bits_of(y)
    limits = np.iinfo(bits.dtype)
    towards_zero = (x < y).eq(bits < 0)
    stepped = where(towards_zero, bits - 1, bits + 1)
    stepped = where((bits & limits.max).eq(0), (target & limits.min) | 1, stepped)
    moved = where(x.eq(y), target, stepped)
    return where(x.ne(x) | y.ne(y), bits_of(x.like(math.nan)), moved).view(x.dtype)
