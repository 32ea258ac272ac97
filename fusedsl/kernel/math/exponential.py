"""Exponentials and hyperbolic functions, from exp(x) = 2^n exp(r) with |r| <= log(2) / 2."""

from fusedsl.ir.dtypes import F32
from fusedsl.kernel.math import polynomials
from fusedsl.kernel.math.floats import Whole, fma, odd_polynomial, polynomial, times_sign
from fusedsl.kernel.math.lanes import Lanes, compute, where
from fusedsl.kernel.math.polynomials import LOG_2, LOG_2_PIECES


def exp(x: Lanes) -> Lanes:
    if x.dtype == F32 and not x.has("scale"):
        return _exp_by_one_power(x)
    n, r = _reduce(clamp_exponent(x))
    if x.dtype == F32:
        return n.scale(fma(r, polynomial(polynomials.EXP, r), 1.0))
    return n.scale(expm1_near_zero(r) + 1.0)


def _exp_by_one_power(x: Lanes) -> Lanes:
    """Keep 2^n representable by capping n. Then r grows instead, until the product overflows."""
    x = x.at_least(-x.largest_exponent * LOG_2)
    n = Whole.nearest(x, 1 / LOG_2).at_most(x.largest_exponent)
    r = n.subtract_from(x, LOG_2_PIECES[x.dtype])
    return fma(r, polynomial(polynomials.EXP_WIDE, r), 1.0) * n.power_of_two()


def exp2(x: Lanes) -> Lanes:
    x = clamp_exponent(x, 1.0)
    n = Whole.nearest(x)
    return n.scale(expm1_near_zero((x - n.as_float()) * LOG_2) + 1.0)


def expm1(x: Lanes) -> Lanes:
    low, high = -(x.fraction_bits + 3) * LOG_2, (x.largest_exponent + 1.25) * LOG_2
    n, r = _reduce(x.at_least(low).at_most(high))
    half_power = n.plus(-1).power_of_two()  # 2^n may overflow though the result does not
    result = fma(half_power, expm1_near_zero(r), half_power - 0.5) * 2.0
    return where(abs(x) < 2.0 ** -(x.fraction_bits + 1), x, result)


def expm1_near_zero(r: Lanes) -> Lanes:
    return fma(r * r, polynomial(polynomials.EXPM1, r), r)


def logistic(x: Lanes) -> Lanes:
    return 1.0 / (1.0 + compute("exp", -x))


def tanh(x: Lanes) -> Lanes:
    if x.dtype == F32 and x.has("exact_fma"):
        # The quotient damps errors in a large v, so one polynomial serves for expm1 throughout.
        size = abs(x).at_most(9.2)
        v = fma(size * size, polynomial(polynomials.TANH, size), size)
        u = fma(v, v, v + v)
    else:
        u = expm1(2.0 * abs(x).at_most(20.0))
    return times_sign(u / (u + 2.0), x)


def sinh(x: Lanes) -> Lanes:
    size = abs(x)
    half = _half_exp(size)
    near_zero = odd_polynomial(polynomials.SINH, size)
    return times_sign(where(size < 1.0, near_zero, half - 0.25 / half), x)


def cosh(x: Lanes) -> Lanes:
    half = _half_exp(abs(x))
    return half + 0.25 / half


def _half_exp(x: Lanes) -> Lanes:
    """Return exp(x) / 2, which is finite a little longer than exp(x)."""
    n, r = _reduce(clamp_exponent(x))
    return n.plus(-1).scale(expm1_near_zero(r) + 1.0)


def clamp_exponent(x: Lanes, doubling: float = LOG_2) -> Lanes:
    """Limit `x` to where the result has long been 0 or infinite, but n is still small."""
    limit = 1.5 * x.largest_exponent * doubling
    return x.at_least(-limit).at_most(limit)


def _reduce(x: Lanes) -> tuple[Whole, Lanes]:
    n = Whole.nearest(x, 1 / LOG_2)
    return n, n.subtract_from(x, LOG_2_PIECES[x.dtype])
