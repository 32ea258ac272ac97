"""Conditions on indices."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from fusedsl.ir.index import FloorDiv, Index, Leaf


@dataclass(frozen=True)
class Predicate:
    """Holds where every one of `margins` is at least zero."""

    margins: tuple[Index, ...] = ()

    @staticmethod
    def all_of(margins: Iterable[Index]) -> Predicate:
        tightest: dict[Any, Index] = {}
        for margin in map(_normalize, margins):
            low, high = margin.bounds
            if high < 0:
                return NEVER
            known = tightest.get(margin.terms)
            if low < 0 and (known is None or margin.constant < known.constant):
                tightest[margin.terms] = margin
        return Predicate(tuple(sorted(tightest.values(), key=str)))

    @staticmethod
    def within(index: Index, extent: int) -> Predicate:
        return Predicate.all_of([index, extent - 1 - index])

    def __and__(self, other: Predicate) -> Predicate:
        if not self.margins or not other.margins:
            return self if self.margins else other
        return Predicate.all_of(self.margins + other.margins)

    def substitute(self, values: Mapping[Any, Index]) -> Predicate:
        return Predicate.all_of(margin.substitute(values) for margin in self.margins)

    def given(self, facts: Predicate) -> Predicate:
        """What remains to be tested where `facts` holds."""
        if any((m + fact).bounds[1] < 0 for m in self.margins for fact in facts.margins):
            return NEVER
        return Predicate(
            tuple(m for m in self.margins if all((m - f).bounds[0] < 0 for f in facts.margins))
        )

    @property
    def leaves(self) -> frozenset[Leaf]:
        return frozenset().union(*(margin.leaves for margin in self.margins))

    def __str__(self) -> str:
        return " and ".join(map(_inequality, self.margins)) or "True"


ALWAYS = Predicate()
NEVER = Predicate((Index.of(-1),))


def _normalize(margin: Index) -> Index:
    """An equivalent margin with coprime coefficients, and with no division if it is only one."""
    common = math.gcd(*(coefficient for _, coefficient in margin.terms))
    if common > 1:
        margin = margin // common
    match margin.terms:
        case ((FloorDiv(numerator, divisor), 1),):
            return _normalize(numerator + margin.constant * divisor)
        case ((FloorDiv(numerator, divisor), -1),):
            return _normalize((margin.constant + 1) * divisor - 1 - numerator)
    return margin


def _inequality(margin: Index) -> str:
    variable = Index(margin.terms)
    if all(coefficient < 0 for _, coefficient in margin.terms):
        return f"{-variable} < {margin.constant + 1}"
    return f"{variable} >= {-margin.constant}"
