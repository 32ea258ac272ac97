"""What the elementary functions are built from: bits, polynomials and range reduction."""

from dataclasses import dataclass

import numpy as np

from fusedsl.ir.dtypes import DType
from fusedsl.kernel.math.lanes import Lanes, compute
from fusedsl.kernel.math.polynomials import Polynomial


def bits_of(x: Lanes) -> Lanes:
    return x.view(np.dtype(f"int{8 * x.dtype.itemsize}"))


def times_sign(x: Lanes, source: Lanes) -> Lanes:
    """Return `x`, negated where `source` has its sign bit set."""
    bits = bits_of(source)
    return (bits_of(x) ^ (bits & np.iinfo(bits.dtype).min)).view(x.dtype)


def upper_half(x: Lanes) -> Lanes:
    """Return `x` with only the upper half of its significand, so that its products are exact."""
    return (bits_of(x) & -(2 << x.fraction_bits // 2)).view(x.dtype)


def fma(x: Lanes, y: Lanes | float, z: Lanes | float) -> Lanes:
    """Return x * y + z. The product may be rounded, unless the back end has "exact_fma"."""
    return compute("fma", x, y, z)


def polynomial(table: dict[DType, Polynomial], x: Lanes) -> Lanes:
    """Evaluate the table's polynomial for the type of `x`, by Horner's rule."""
    center, coefficients = table[x.dtype]
    distance = x - center if center else x
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, distance, coefficient)
    return total


def odd_polynomial(table: dict[DType, Polynomial], x: Lanes) -> Lanes:
    """Return x + x^3 P(x^2)."""
    square = x * x
    return fma(x, square * polynomial(table, square), x)


@dataclass(frozen=True)
class Whole:
    """A small whole number n, as a float so large that its last bits are n plus the exponent bias.

    Adding the offset is what rounds, and it leaves 2^n one shift away.
    """

    offset_value: Lanes

    @staticmethod
    def nearest(x: Lanes, factor: float = 1.0) -> "Whole":
        """Round x * factor to a whole number."""
        return Whole(fma(x, factor, _offset(x)))

    def at_most(self, bound: int) -> "Whole":
        return Whole(self.offset_value.at_most(_offset(self.offset_value) + bound))

    def plus(self, step: int) -> "Whole":
        return Whole(self.offset_value + step)

    def as_float(self) -> Lanes:
        return self.offset_value - _offset(self.offset_value)

    def as_integer(self) -> Lanes:
        x = self.offset_value
        return bits_of(x) - bits_of(x.like(_offset(x)))

    def subtract_from(self, x: Lanes, pieces: tuple[float, ...]) -> Lanes:
        """Return x - n sum(pieces), by Cody and Waite's reduction, which survives cancelling."""
        count = self.as_float()
        for piece in pieces:
            x = fma(count, -piece, x)
        return x

    def power_of_two(self) -> Lanes:
        """Return 2^n for the exponent of a normal number, and 0 for the one below."""
        x = self.offset_value
        return (bits_of(x) << x.fraction_bits).view(x.dtype)

    def scale(self, x: Lanes) -> Lanes:
        """Return x * 2^n, also where 2^n is not representable."""
        if x.has("scale"):
            return compute("scale", x, self.as_float())
        half = Whole.nearest(self.as_float(), 0.5)
        rest = Whole(self.offset_value - half.as_float())
        return x * half.power_of_two() * rest.power_of_two()


def _offset(x: Lanes) -> float:
    return 1.5 * 2.0**x.fraction_bits + x.largest_exponent
