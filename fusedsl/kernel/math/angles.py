"""Payne and Hanek's reduction of a large angle, which multiplies it by 2 / pi in integers."""

import math

from fusedsl.ir.dtypes import F64, I32, U64
from fusedsl.kernel.math.lanes import Lanes, where

LARGE = 2.0**20  # up to here, subtracting a few pieces of pi / 2 suffices

_LIMB = 0xFFFFFFFF
_FRACTION_LIMBS = 6  # the closest float64 cancels 62 bits, and its significand spoils 53 more
_LARGEST_EXPONENT = 2046  # biased
_HALF_PI_PIECES = (1.570796012878418, 3.139164786504813e-07)  # the first times a limb is exact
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
    """Return n modulo 2^32 and r, where |x| = n pi / 2 + r. Both are undefined for |x| < 1."""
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
    head, tail = _HALF_PI_PIECES
    size = x.astype(F64).like(0.0)
    for place in range(-4, 0):
        piece = (fraction[place] ^ (rounds_up * _LIMB)).astype(F64) * 2.0 ** (32 * place)
        size = piece * head + (piece * tail + size)
    r = where(rounds_up.eq(0), size, -size).astype(x.dtype)
    return (whole + rounds_up).astype(I32), where(abs(x) < math.inf, r, math.nan)
