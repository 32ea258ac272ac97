"""Logarithms, and the inverse hyperbolic functions that are made of them."""

import math

import numpy as np

from fusedsl.ir.dtypes import I32
from fusedsl.kernel.math import polynomials
from fusedsl.kernel.math.floats import bits_of, fma, polynomial, times_sign
from fusedsl.kernel.math.lanes import Lanes, compute, where
from fusedsl.kernel.math.polynomials import LOG_2

_HUGE = 2.0**60  # x + 1 rounds to x, and x^2 is still finite


def log(x: Lanes) -> Lanes:
    exponent, significand = split_exponent(x)
    return fma(exponent, LOG_2, _log_near_one(significand))


def log2(x: Lanes) -> Lanes:
    """Return a logarithm that is exact at powers of two, where programs take its floor."""
    exponent, significand = split_exponent(x)
    return fma(_log_near_one(significand), 1 / LOG_2, exponent)


def _log_near_one(x: Lanes) -> Lanes:
    f = x - 1.0
    return fma(f * f, polynomial(polynomials.LOG1P, f), f)


def split_exponent(x: Lanes) -> tuple[Lanes, Lanes]:
    """Return e and m of x = 2^e m, with m in [0.75, 1.5). e + m is any infinite or NaN log(x)."""
    if x.has("scale"):
        significand = compute("significand", x)
        return compute("exponent", x) - compute("exponent", significand), significand
    least = float(np.finfo(x.dtype).tiny)
    if x.has("subnormals"):
        is_subnormal = x < least
        x = where(is_subnormal, x * 2.0**x.fraction_bits, x)
    whole = (bits_of(x) - bits_of(x.like(0.75))) >> x.fraction_bits
    significand = (bits_of(x) - (whole << x.fraction_bits)).view(x.dtype)
    exponent = whole.astype(I32).astype(x.dtype)  # AVX2 converts no 64-bit integers
    if x.has("subnormals"):
        exponent = where(is_subnormal, exponent - x.fraction_bits, exponent)
    # A subnormal counts as zero also where LLVM, which never flushes, folds these comparisons.
    too_small = where(x > -least, x.like(-math.inf), math.nan)
    return where(x >= least, where(x < math.inf, exponent, x), too_small), significand


def log1p(x: Lanes) -> Lanes:
    u = x + 1.0
    lost = (x - (u - 1.0)) / u  # NaN where the logarithm is infinite
    return where(u.eq(1.0), x, compute("log", u) + where(lost > -1.0, lost, 0.0))


def asinh(x: Lanes) -> Lanes:
    size = abs(x)
    square = size * size
    argument = size + square / (1.0 + compute("sqrt", square + 1.0))
    return times_sign(_log1p_or_twice(argument, size), x)


def acosh(x: Lanes) -> Lanes:
    t = x - 1.0
    return where(x < 1.0, math.nan, _log1p_or_twice(t + compute("sqrt", fma(t, t, t + t)), x))


def _log1p_or_twice(argument: Lanes, x: Lanes) -> Lanes:
    """Return log1p(argument), or log(2 x) where `x` is so large that `argument` may overflow."""
    huge = x > _HUGE
    return log1p(where(huge, x, argument)) + where(huge, x.like(LOG_2), 0.0)


def atanh(x: Lanes) -> Lanes:
    size = abs(x)
    return times_sign(0.5 * log1p((size + size) / (1.0 - size)), x)
