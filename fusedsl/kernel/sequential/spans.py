"""The coordinates that a loop nest visits, and the loops that visit them.

Span(start 0, extent 37, vectors of 16), in groups of one
->  for i < 2: [16*i + t0]      and then      [32 + t0], of which five lanes are real
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fusedsl.ir.index import Coordinates, Index, Predicate
from fusedsl.kernel.builder import Builder
from fusedsl.kernel.nodes import Tile, TileVar
from fusedsl.kernel.tiles import row_major, size_of


class Span(NamedTuple):
    """The part of one axis that a program has. Each step along it takes a whole `tile`."""

    start: Index
    extent: int
    end: int  # of the whole axis, which the last block may overhang
    tile: Tile = Tile()

    @staticmethod
    def whole(extent: int) -> Span:
        return Span(Index(), extent, extent)

    @property
    def width(self) -> int:
        return size_of(self.tile)

    @property
    def steps(self) -> int:
        return -(-self.extent // self.width)

    def in_vectors(self, lanes: int) -> Span:
        width = min(lanes, 1 << (self.extent - 1).bit_length())
        return self._replace(tile=Tile([TileVar.at(0, width, is_vector=True)]))

    def at(self, step: Index | int) -> Index:
        return self.start + step * self.width + row_major(self.tile)


def are_inside(spans: Sequence[Span], at: Coordinates) -> Predicate:
    """Return the condition that a point which `Span.at` has given lies in this program's part."""
    pairs = zip(spans, at, strict=True)
    return Predicate.all_of(span.start + span.extent - 1 - i for span, i in pairs)


def are_real(spans: Sequence[Span], at: Coordinates) -> Predicate:
    """Return the condition that such a point also lies in the whole tensor."""
    pairs = zip(spans, at, strict=True)
    return are_inside(spans, at) & Predicate.all_of(span.end - 1 - i for span, i in pairs)


def count_vectors(spans: Sequence[Span]) -> int:
    copies = (v.extent for span in spans for v in span.tile if not v.is_vector)
    return math.prod(span.steps for span in spans) * math.prod(copies)


def visit(
    builder: Builder, spans: Sequence[Span], groups: Sequence[int], order: Sequence[int]
) -> Iterator[list[Coordinates]]:
    """Open loops over `spans`, and yield the points of an iteration while they are open.

    An iteration takes `groups[axis]` steps along each axis. `order` has the outermost first.
    """

    def nest(axes: Sequence[int], chosen: dict[int, list[Index]]) -> Iterator[list[Coordinates]]:
        if not axes:
            yield list(itertools.product(*(chosen[axis] for axis in range(len(spans)))))
            return
        for coordinates in _visit_axis(builder, spans[axes[0]], groups[axes[0]]):
            yield from nest(axes[1:], chosen | {axes[0]: coordinates})

    return nest(order, {})


def _visit_axis(builder: Builder, span: Span, group: int) -> Iterator[list[Index]]:
    """Loop over the whole groups, which need no mask, and then give the rest."""
    iterations = span.extent // span.width // group if group < span.steps else 0
    if iterations:
        variable = builder.variable("i", iterations)
        with builder.loop(variable):
            yield [span.at(Index.of(variable) * group + n) for n in range(group)]
    if rest := [span.at(step) for step in range(iterations * group, span.steps)]:
        yield rest
