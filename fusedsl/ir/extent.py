"""Extents: integers, or scalars that are bound when a Fusion is called."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping
from functools import reduce

from fusedsl.ir.base import Val
from fusedsl.ir.fusion import Fusion

_ARITHMETIC: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": operator.floordiv,
}


class Scalar(Val):
    """A symbolic extent: an axis of an input, or arithmetic on other extents."""

    prefix = "n"

    def __init__(self, fusion: Fusion, formula: tuple[str, Extent, Extent] | None = None) -> None:
        self.formula = formula
        self.join(fusion)

    def __add__(self, other: Extent) -> Extent:
        return self if other == 0 else Scalar(self.fusion, ("+", self, other))

    def __sub__(self, other: Extent) -> Extent:
        return self if other == 0 else Scalar(self.fusion, ("-", self, other))

    def __rsub__(self, other: Extent) -> Extent:
        return Scalar(self.fusion, ("-", other, self))

    def __mul__(self, other: Extent) -> Extent:
        return self if other == 1 else Scalar(self.fusion, ("*", self, other))

    def __floordiv__(self, other: Extent) -> Extent:
        return self if other == 1 else Scalar(self.fusion, ("//", self, other))

    def __rfloordiv__(self, other: Extent) -> Extent:
        return Scalar(self.fusion, ("//", other, self))

    __radd__ = __add__
    __rmul__ = __mul__

    def __repr__(self) -> str:
        if self.formula is None:
            return self.name
        symbol, left, right = self.formula
        return f"({left} {symbol} {right})"


Extent = int | Scalar
Shape = tuple[Extent, ...]


def product(extents: Iterable[Extent]) -> Extent:
    return reduce(operator.mul, extents, 1)


def ceil_div(extent: Extent, divisor: Extent) -> Extent:
    return (extent + (divisor - 1)) // divisor


def may_equal(a: Extent, b: Extent) -> bool:
    """Symbolic extents are taken to agree, and are checked at the call."""
    return isinstance(a, Scalar) or isinstance(b, Scalar) or a == b


def value_of(extent: Extent, bound: Mapping[Scalar, int]) -> int:
    if not isinstance(extent, Scalar):
        return extent
    if extent.formula is None:
        return bound[extent]
    symbol, left, right = extent.formula
    return _ARITHMETIC[symbol](value_of(left, bound), value_of(right, bound))
