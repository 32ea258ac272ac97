"""How a large tile lies in a CPU's scratch memory, and loops over it a few vectors at a time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fusedsl.ir.dtypes import DType
from fusedsl.ir.index import Index, flatten
from fusedsl.kernel.builder import Builder
from fusedsl.kernel.nodes import Buffer, Tile, TileVar, tile_of
from fusedsl.kernel.tiles import in_order, size_of

MOST_ROWS = 12  # of a product's totals
# Every term after a large one rounds at its size, and an exponential turns that absolute error into
# a relative one. So short sums, such as scores, run in chains. Longer ones are as exact as XLA's.
CHAIN, MOST_CHAINS = 16, 4

Box = dict[TileVar, tuple[Index, int]]  # a start and a length along each dimension of a large tile
Point = dict[TileVar, Index]  # in a large tile, for each element of a small one
Cut = tuple[TileVar, int]  # a loop: a dimension, and the step along it


class Home(NamedTuple):
    """Where a large tile lies."""

    buffer: Buffer
    start: Index
    tile: Tile
    along: TileVar | None  # the dimension that is contiguous


@dataclass(frozen=True)
class Panels:
    """A tile lies panel after panel, each row by row, so a product reads one with no gaps."""

    lanes: int
    registers: int  # in elements

    @property
    def width(self) -> int:
        return max(self.registers // 8, self.lanes)

    def rows_in_registers(self, along: TileVar) -> int:
        """Beside one row of the other factor, and two scalars."""
        width = max(min(along.extent, self.width), self.lanes)
        return max(1, min((self.registers - width - 2 * self.lanes) // width, MOST_ROWS))

    def chains(self, axis: TileVar, factors: DType) -> list[Box]:
        """Cuts a product's terms into the runs that are each summed from zero.

        A run lies within one panel, or starts with one.
        """
        extent, width = axis.extent, self.width
        if extent > CHAIN * min(factors.itemsize, MOST_CHAINS):  # Halves are coarse anyway.
            return [{axis: (Index(), extent)}]
        is_halved = CHAIN <= extent <= min(2 * CHAIN, width)
        length = -(-extent // 2) if is_halved else CHAIN
        return [{axis: (Index() + at, min(length, extent - at))} for at in range(0, extent, length)]

    def room(self, tile: Tile, along: TileVar | None) -> int:
        if along is None or along.extent <= self.width:
            return size_of(tile)
        return size_of(tile - {along}) * (along.extent + -along.extent % self.width)

    def offset(self, home: Home, at: Point) -> Index:
        if home.along is None:
            return home.start
        width, rows = min(home.along.extent, self.width), in_order(home.tile - {home.along})
        place = [at[home.along] // width, *(at[v] for v in rows), at[home.along] % width]
        return home.start + flatten(place, [1, *(v.extent for v in rows), width])

    def even_parts(self, box: Box, along: TileVar | None) -> list[Box]:
        """Its whole vectors, and ever shorter ones for what they leave over."""
        if along is None:
            return [box]
        (start, length), lanes, parts = box[along], self.lanes, []
        while length:
            if even := length - length % lanes:
                parts.append(box | {along: (start, even)})
            start, length, lanes = start + even, length - even, lanes // 2
        return parts

    def vector(self, length: int) -> Tile:
        """That of a `point` of this length."""
        return tile_of([Index.of(TileVar.at(0, min(length, self.lanes), is_vector=True))])

    def point(self, box: Box, along: TileVar | None) -> Point:
        """An even part as one small tile: vectors along one dimension, and the rest unrolled."""
        at = {}
        for variable, (start, length) in box.items():
            if variable == along:
                lanes = min(length, self.lanes)
                assert length % lanes == 0
                vectors = Index.of(TileVar.at(1, length // lanes)) * lanes
                at[variable] = start + vectors + Index.of(TileVar.at(0, lanes, is_vector=True))
            else:
                at[variable] = start + Index.of(TileVar.at(2 + variable.position, length))
        return at


def whole(tile: Tile) -> Box:
    return {variable: (Index(), variable.extent) for variable in in_order(tile)}


def boxes(builder: Builder, box: Box, cuts: Sequence[Cut]) -> Iterator[Box]:
    """Each part of `box`, while the loops over it are open. What a step leaves over comes after."""
    if not cuts:
        yield box
        return
    (variable, step), inner = cuts[0], cuts[1:]
    start, length = box[variable]
    count, rest = divmod(length, step)
    if count:
        turn = builder.variable("b", count)
        with builder.loop(turn):
            yield from boxes(
                builder, box | {variable: (start + Index.of(turn) * step, step)}, inner
            )
    if rest:
        yield from boxes(builder, box | {variable: (start + count * step, rest)}, inner)
