"""Trigonometric functions and their inverses."""

import math

from fusedsl.ir.dtypes import F32, F64
from fusedsl.kernel.math import angles, polynomials
from fusedsl.kernel.math.floats import Whole, bits_of, fma, odd_polynomial, polynomial, times_sign
from fusedsl.kernel.math.lanes import Function, Lanes, compute, where

# Float32 needs an exact FMA. In float64 all but the last have 33 bits, so their products are exact.
_HALF_PI_PIECES = {
    F32: (1.5707963705062866, -4.371138828673793e-08, -1.7151245100058819e-15),
    F64: (1.5707963267341256, 6.077100506303966e-11, 2.0222662487111665e-21, 8.4784276603689e-32),
}


def sin(x: Lanes) -> Lanes:
    return _periodic("sin", x, lambda x, quadrant, r: times_sign(_sine(quadrant, r), x))


def cos(x: Lanes) -> Lanes:
    return _periodic("cos", x, lambda x, quadrant, r: _sine(quadrant + 1, r))


def tan(x: Lanes) -> Lanes:
    return _periodic("tan", x, lambda x, quadrant, r: times_sign(_tangent(quadrant, r), x))


def _periodic(name: str, x: Lanes, from_quadrant: Function) -> Lanes:
    """Return `from_quadrant(x, n, r)`, where |x| = n pi / 2 + r and |r| is at most about pi / 4."""
    n = Whole.nearest(abs(x), 2 / math.pi)
    r = n.subtract_from(abs(x), _HALF_PI_PIECES[x.dtype])
    usual = from_quadrant(x, n.as_integer(), r)
    is_large = abs(x) > angles.LARGE
    return is_large.rarely(name, lambda x: from_quadrant(x, *angles.reduce_large(x)), usual, x)


def _sine(quadrant: Lanes, r: Lanes) -> Lanes:
    square = r * r
    cosine = fma(square, polynomial(polynomials.COS, square), 1.0)
    value = where((quadrant & 1).eq(0), odd_polynomial(polynomials.SIN, r), cosine)
    return where((quadrant & 2).eq(0), value, -value)


def _tangent(quadrant: Lanes, r: Lanes) -> Lanes:
    tangent = odd_polynomial(polynomials.TAN, r)
    return where((quadrant & 1).eq(0), tangent, -1.0 / tangent)


def asin(x: Lanes) -> Lanes:
    small, angle = _small_arcsine(abs(x))
    return times_sign(where(small, angle, fma(angle, -2.0, math.pi / 2)), x)


def acos(x: Lanes) -> Lanes:
    small, angle = _small_arcsine(abs(x))
    near_the_ends = where(x < 0.0, fma(angle, -2.0, math.pi), angle + angle)
    return where(small, math.pi / 2 - times_sign(angle, x), near_the_ends)


def _small_arcsine(size: Lanes) -> tuple[Lanes, Lanes]:
    """Return whether `size` is small, and with it asin(size) if so, and else acos(size) / 2."""
    small = size <= 0.5
    sine = where(small, size, compute("sqrt", fma(size, -0.5, 0.5)))
    return small, odd_polynomial(polynomials.ASIN, sine)


def atan(x: Lanes) -> Lanes:
    return times_sign(_first_quadrant(abs(x), x.like(1.0)), x)


def atan2(y: Lanes, x: Lanes) -> Lanes:
    rise, run = abs(y), abs(x)
    on_diagonal = where(rise.eq(0.0), 0.0, x.like(math.pi / 4))  # 0 / 0 and inf / inf are here
    angle = where(rise.eq(run), on_diagonal, _first_quadrant(rise, run))
    return times_sign(where(bits_of(x) < 0, math.pi - angle, angle), y)


def _first_quadrant(rise: Lanes, run: Lanes) -> Lanes:
    steep = rise > run
    angle = odd_polynomial(polynomials.ATAN, where(steep, run, rise) / where(steep, rise, run))
    return where(steep, math.pi / 2 - angle, angle)
