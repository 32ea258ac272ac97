"""Trigonometric functions and their inverses."""

import math

from fusedsl.backends import polynomials
from fusedsl.backends.cpu.code import Vec, where
from fusedsl.backends.cpu.elementary.floats import (
    Whole,
    bits_of,
    fma,
    odd_polynomial,
    polynomial,
    sqrt,
    subtract_multiple,
    times_sign,
)
from fusedsl.backends.cpu.functions import libm_where
from fusedsl.ir.dtypes import F32, F64

# Up to here the pieces of pi / 2 suffice. In float64 all but the last have 33 bits, so that their
# products are exact without a fused multiply-add.
_REDUCIBLE = 2.0**20
_HALF_PI_PIECES = {
    F32: (1.5707963705062866, -4.371138828673793e-08, -1.7151245100058819e-15),
    F64: (1.5707963267341256, 6.077100506303966e-11, 2.0222662487111665e-21, 8.4784276603689e-32),
}


def sin(x: Vec) -> Vec:
    quadrant, r = _reduce(abs(x))
    return _or_libm("sin", x, times_sign(_sine(quadrant, r), x))


def cos(x: Vec) -> Vec:
    quadrant, r = _reduce(abs(x))
    return _or_libm("cos", x, _sine(quadrant + 1, r))


def tan(x: Vec) -> Vec:
    quadrant, r = _reduce(abs(x))
    tangent = odd_polynomial(polynomials.TAN, r)
    return _or_libm("tan", x, times_sign(where((quadrant & 1).eq(0), tangent, -1.0 / tangent), x))


def _reduce(x: Vec) -> tuple[Vec, Vec]:
    """x = n pi / 2 + r, with |r| at most about pi / 4."""
    n = Whole.nearest(x, 2 / math.pi)
    return n.as_integer(), subtract_multiple(x, n.as_float(), _HALF_PI_PIECES[x.dtype])


def _sine(quadrant: Vec, r: Vec) -> Vec:
    square = r * r
    cosine = fma(square, polynomial(polynomials.COS, square), 1.0)
    value = where((quadrant & 1).eq(0), odd_polynomial(polynomials.SIN, r), cosine)
    return where((quadrant & 2).eq(0), value, -value)


def _or_libm(name: str, x: Vec, value: Vec) -> Vec:
    return libm_where(abs(x) > _REDUCIBLE, name, x, value)


def asin(x: Vec) -> Vec:
    small, angle = _small_arcsine(abs(x))
    return times_sign(where(small, angle, fma(angle, -2.0, math.pi / 2)), x)


def acos(x: Vec) -> Vec:
    small, angle = _small_arcsine(abs(x))
    near_the_ends = where(x < 0.0, fma(angle, -2.0, math.pi), angle + angle)
    return where(small, math.pi / 2 - times_sign(angle, x), near_the_ends)


def _small_arcsine(size: Vec) -> tuple[Vec, Vec]:
    """Whether `size` is small; and asin(size) if so, else acos(size) / 2."""
    small = size <= 0.5
    sine = where(small, size, sqrt(fma(size, -0.5, 0.5)))
    return small, odd_polynomial(polynomials.ASIN, sine)


def atan(x: Vec) -> Vec:
    return times_sign(_first_quadrant(abs(x), x.like(1.0)), x)


def atan2(y: Vec, x: Vec) -> Vec:
    rise, run = abs(y), abs(x)
    on_diagonal = where(rise.eq(0.0), 0.0, x.like(math.pi / 4))  # 0 / 0 and inf / inf are here
    angle = where(rise.eq(run), on_diagonal, _first_quadrant(rise, run))
    return times_sign(where(bits_of(x) < 0, math.pi - angle, angle), y)


def _first_quadrant(rise: Vec, run: Vec) -> Vec:
    steep = rise > run
    angle = odd_polynomial(polynomials.ATAN, where(steep, run, rise) / where(steep, rise, run))
    return where(steep, math.pi / 2 - angle, angle)
