"""Trigonometric functions and their inverses."""

import math

from fusedsl.ir.dtypes import F32, F64, I32, U64
from fusedsl.kernel.math import polynomials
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
    is_large = abs(x) > LARGE
    return is_large.rarely(name, lambda x: from_quadrant(x, *reduce_large(x)), usual, x)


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


LARGE = 2.0**20  # up to here, subtracting a few pieces of pi / 2 suffices

_LIMB = 0xFFFFFFFF
_FRACTION_LIMBS = 6  # the closest float64 cancels 62 bits, and its significand spoils 53 more
_LARGEST_EXPONENT = 2046  # biased
_HALF_PI_FOR_LIMBS = (1.570796012878418, 3.139164786504813e-07)  # the first times a limb is exact
# 2 / pi, with as many bits as the last place of the largest float64 and the fraction take: 1163.
_TWO_OVER_PI = int(
    "517CC1B727220A94FE13ABE8FA9A6EE06DB14ACC9E21C820FF28B1D5EF5DE2B0DB92371D2126E970"
    "0324977504E8C90E7F0EF58E5894D39F74411AFA975DA24274CE38135A2FBF209CC8EB1CC1A99CFA"
    "4E422FC5DEFC941D8FFC4BFFEF02CC07F79788C5AD05368FB69B3F6793E584DBA7A31FB34F2FF516"
    "BA93DD63F5F2F8BD9E839CFBC529497535FDAFD88FC6AE842B0",
    16,
)
WORDS = tuple((_TWO_OVER_PI >> 32 * k) % 2**64 for k in range(33 + _FRACTION_LIMBS))


def reduce_large(x: Lanes) -> tuple[Lanes, Lanes]:
    """Return n modulo 2^32 and r, where |x| = n pi / 2 + r. Both are undefined for |x| < 1.

    This is Payne and Hanek's reduction, which multiplies a large angle by 2 / pi in integers.
    """
    bits = x.astype(F64).view(U64)
    skipped = (_LARGEST_EXPONENT - (bits >> 52)) & 1023  # bits of 2 / pi that are too small
    low, high = bits & _LIMB, ((bits >> 32) & 0xFFFFF) | 0x100000
    limbs, carry = [], bits & 0
    for place in range(_FRACTION_LIMBS + 1):
        word = ((skipped >> 5) + place).look_up("two_over_pi", WORDS)
        factor = (word >> (skipped & 31)) & _LIMB
        column = low * factor + (carry & _LIMB)
        limbs.append(column & _LIMB)
        carry = high * factor + (column >> 32) + (carry >> 32)
    *fraction, whole = limbs
    rounds_up = fraction[-1] >> 31
    head, tail = _HALF_PI_FOR_LIMBS
    size = x.astype(F64).like(0.0)
    for place in range(-4, 0):
        piece = (fraction[place] ^ (rounds_up * _LIMB)).astype(F64) * 2.0 ** (32 * place)
        size = piece * head + (piece * tail + size)
    r = where(rounds_up.eq(0), size, -size).astype(x.dtype)
    return (whole + rounds_up).astype(I32), where(abs(x) < math.inf, r, math.nan)
