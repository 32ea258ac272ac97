"""Powers and the cube root, as exponentials of logarithms."""

import math

from fusedsl.ir.dtypes import F32, F64
from fusedsl.kernel.math import polynomials
from fusedsl.kernel.math.exponential import clamp_exponent
from fusedsl.kernel.math.floats import Whole, fma, polynomial, times_sign, upper_half
from fusedsl.kernel.math.lanes import Lanes, compute, where
from fusedsl.kernel.math.logarithm import split_exponent
from fusedsl.kernel.math.polynomials import LOG_2, LOG_2_PIECES
from fusedsl.passes.algebra import SMALL_EXPONENTS, small_powers

Pair = tuple[Lanes, Lanes]  # a double-double: a float, and a much smaller one to add to it

_TWO_THIRDS_ERROR = 2.0**-53 / 3  # what 2 / 3 loses as a float64


def cbrt(x: Lanes) -> Lanes:
    size = abs(x)
    guess = compute("exp", compute("log", size) * (1 / 3))
    root = fma(size / (guess * guess) - guess, 1 / 3, guess)  # one step of Newton's method
    return times_sign(where(root < math.inf, root, guess), x)  # the step fails at 0 and infinity


def power(x: Lanes, y: Lanes) -> Lanes:
    """Return x ** y, with the bits that passes/algebra.py gives it where `y` is a constant."""

    def from_table(x: Lanes, y: Lanes, result: Lanes) -> Lanes:
        for exponent, value in small_powers(x, compute).items():
            result = where(y.eq(exponent), value, result)
        return result

    general = compute("general_pow", x, y)
    may_be_small = _is_whole(y + y) & (abs(y) <= max(map(abs, SMALL_EXPONENTS)))
    return may_be_small.rarely("pow", from_table, general, x, y, general)


def general_power(x: Lanes, y: Lanes) -> Lanes:
    # The exponential magnifies the logarithm's error a hundredfold or more, so both are wider.
    if x.dtype == F32:
        size = compute("exp", y.astype(F64) * compute("log", abs(x).astype(F64))).astype(F32)
    else:
        high, low = _wide_log(abs(x))
        product, error = _exact_product(y, high)
        size = _wide_exp(product, fma(y, low, error))
    whole = _is_whole(y)
    signed = where(whole & ~_is_whole(y * 0.5), times_sign(size, x), size)
    imaginary = (x < 0.0) & (x > -math.inf) & ~whole
    one = x.eq(1.0) | y.eq(0.0) | (x.eq(-1.0) & abs(y).eq(math.inf))
    return where(one, 1.0, where(imaginary, math.nan, signed))


def _is_whole(x: Lanes) -> Lanes:
    return compute("round_even", x).eq(x)


def _wide_log(x: Lanes) -> Pair:
    """Return the logarithm to 63 bits, from log(m) = 2 atanh(s) with s = (m - 1) / (m + 1)."""
    exponent, significand = split_exponent(x)
    above = significand - 1.0
    below, below_error = _exact_sum(x.like(2.0), above)
    s = above / below
    back, back_error = _exact_product(s, below)
    # This is what the rounding of s costs the logarithm.
    lost = fma(-s, below_error, (above - back) - back_error) / (1.0 + s)

    square, square_error = _exact_product(s, s)
    cube, cube_error = _exact_product(square, s)
    series = square * polynomial(polynomials.ATANH, square)
    factor, factor_error = _exact_sum(x.like(2 / 3), series)
    term, term_error = _exact_product(cube, factor)
    lost = fma(cube, factor_error + _TWO_THIRDS_ERROR, lost + term_error)
    lost = fma(fma(square_error, s, cube_error), factor, lost)

    high, low = LOG_2_PIECES[F64]
    total, first_error = _exact_sum(exponent * high, s + s)
    total, second_error = _exact_sum(total, term)
    return total, fma(exponent, low, (first_error + second_error) + lost)


def _wide_exp(x: Lanes, small: Lanes) -> Lanes:
    """Return exp(x + small), so near to half an ulp that a power which the type holds is exact."""
    clamped, (high, low) = clamp_exponent(x), LOG_2_PIECES[F64]
    small = where(clamped.eq(x), small, 0.0)  # it may be huge or NaN elsewhere
    n = Whole.nearest(clamped, 1 / LOG_2)
    r, r_error = _exact_sum(fma(n.as_float(), -high, clamped), fma(n.as_float(), -low, small))
    linear, error = _exact_sum(x.like(1.0), r)
    rest = fma(r * r, polynomial(polynomials.EXPM1, r), fma(r_error, linear, error))
    return n.scale(linear + rest)


def _exact_sum(large: Lanes, small: Lanes) -> Pair:
    """Return the rounded sum and its error, by Dekker's fast two-sum."""
    total = large + small
    return total, small - (total - large)


def _exact_product(x: Lanes, y: Lanes) -> Pair:
    """Return the rounded product and its error."""
    product = x * y
    if x.has("exact_fma"):
        return product, fma(x, y, -product)
    x_high, y_high = upper_half(x), upper_half(y)
    return product, (x_high * y_high - product) + x_high * (y - y_high) + (x - x_high) * y
