"""Exponentials and hyperbolic functions, from exp(x) = 2^n exp(r) with |r| <= log(2) / 2."""

from fusedsl.backends import polynomials
from fusedsl.backends.cpu.code import Vec, where
from fusedsl.backends.cpu.elementary import avx512
from fusedsl.backends.cpu.elementary.floats import (
    Whole,
    at_least,
    at_most,
    fma,
    fraction_bits,
    largest_exponent,
    odd_polynomial,
    polynomial,
    subtract_multiple,
    times_sign,
)
from fusedsl.backends.polynomials import LOG_2, LOG_2_PIECES
from fusedsl.ir.dtypes import F32


def exp(x: Vec) -> Vec:
    if x.dtype == F32 and not avx512.available(x):
        return _exp_by_one_power(x)
    n, r = _reduce(_clamp(x, LOG_2))
    if x.dtype == F32:
        return _scale(fma(r, polynomial(polynomials.EXP, r), 1.0), n)
    return _scale(expm1_near_zero(r) + 1.0, n)


def _exp_by_one_power(x: Vec) -> Vec:
    """Keeps 2^n representable by capping n. Then r grows instead, until the product overflows."""
    x = at_least(x, -largest_exponent(x) * LOG_2)
    n = Whole.nearest(x, 1 / LOG_2).at_most(largest_exponent(x))
    r = subtract_multiple(x, n.as_float(), LOG_2_PIECES[x.dtype])
    return fma(r, polynomial(polynomials.EXP_WIDE, r), 1.0) * n.power_of_two()


def exp2(x: Vec) -> Vec:
    x = _clamp(x, 1.0)
    n = Whole.nearest(x)
    return _scale(expm1_near_zero((x - n.as_float()) * LOG_2) + 1.0, n)


def expm1(x: Vec) -> Vec:
    low, high = -(fraction_bits(x) + 3) * LOG_2, (largest_exponent(x) + 1.25) * LOG_2
    n, r = _reduce(at_most(at_least(x, low), high))
    half_power = n.plus(-1).power_of_two()  # 2^n may overflow though the result does not
    result = fma(half_power, expm1_near_zero(r), half_power - 0.5) * 2.0
    return where(abs(x) < 2.0 ** -(fraction_bits(x) + 1), x, result)


def expm1_near_zero(r: Vec) -> Vec:
    return fma(r * r, polynomial(polynomials.EXPM1, r), r)


def logistic(x: Vec) -> Vec:
    return 1.0 / (1.0 + exp(-x))


def tanh(x: Vec) -> Vec:
    if x.dtype == F32:
        # The quotient damps errors in a large v, so one polynomial serves for expm1 throughout.
        size = at_most(abs(x), 9.2)
        v = fma(size * size, polynomial(polynomials.TANH, size), size)
        u = fma(v, v, v + v)
    else:
        u = expm1(2.0 * at_most(abs(x), 20.0))
    return times_sign(u / (u + 2.0), x)


def sinh(x: Vec) -> Vec:
    size = abs(x)
    half = _half_exp(size)
    near_zero = odd_polynomial(polynomials.SINH, size)
    return times_sign(where(size < 1.0, near_zero, half - 0.25 / half), x)


def cosh(x: Vec) -> Vec:
    half = _half_exp(abs(x))
    return half + 0.25 / half


def _half_exp(x: Vec) -> Vec:
    """exp(x) / 2, which is finite a little longer than exp(x)."""
    n, r = _reduce(_clamp(x, LOG_2))
    return _scale(expm1_near_zero(r) + 1.0, n.plus(-1))


def _clamp(x: Vec, doubling: float) -> Vec:
    """Limit `x` to where the result has long been 0 or infinite, but n is still small."""
    limit = 1.5 * largest_exponent(x) * doubling
    return at_most(at_least(x, -limit), limit)


def _reduce(x: Vec) -> tuple[Whole, Vec]:
    n = Whole.nearest(x, 1 / LOG_2)
    return n, subtract_multiple(x, n.as_float(), LOG_2_PIECES[x.dtype])


def _scale(x: Vec, n: Whole) -> Vec:
    """x * 2^n, also where 2^n is not representable."""
    exponent = n.as_float()
    if avx512.available(x):
        return avx512.scale(x, exponent)
    half = Whole.nearest(exponent, 0.5)
    rest = Whole(n.offset_value - half.as_float())
    return x * half.power_of_two() * rest.power_of_two()
