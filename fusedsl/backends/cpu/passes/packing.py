"""Packing: how a large tile lies in a CPU's scratch, and the loops over its vectors.

A tile is cut into *panels* of NR columns. They lie one after another, each row by row, so the
micro-kernel reads one with no gaps. With NR = 16, element [k, n] of a [K, N] tile is at
`[n // 16, k, n % 16]`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fusedsl.ir.dtypes import DType
from fusedsl.ir.index import Index, flatten
from fusedsl.kernel.builder import Builder
from fusedsl.kernel.nodes import Buffer, Tile, TileVar, tile_of
from fusedsl.kernel.tiles import in_order, size_of

MOST_MR = 12  # a guess
# Every term after a large one rounds at its size, and an exponential turns that absolute error into
# a relative one. So short sums, such as scores, run in chains. Longer ones are as exact as XLA's.
CHAIN, MOST_CHAINS = 16, 4  # guesses

SubTile = dict[TileVar, tuple[Index, int]]  # a start and a length along each dimension of a tile
Point = dict[TileVar, Index]  # in a large tile, for each element of a small one
Cut = tuple[TileVar, int]  # a loop: a dimension, and the step along it


class PackedTile(NamedTuple):
    """Where a large tile lies."""

    buffer: Buffer
    start: Index
    tile: Tile
    along: TileVar | None  # the dimension that is contiguous


@dataclass(frozen=True)
class Panels:
    """The sizes of panels and of the micro-kernel, for a register file."""

    lanes: int
    registers: int  # in elements

    @property
    def width(self) -> int:
        """Return NR, the columns of a panel: 16 floats with AVX2, and 64 with AVX-512."""
        return max(self.registers // 8, self.lanes)

    def mr(self, along: TileVar) -> int:
        """Return MR, the rows of sums that fit in registers beside a panel's row and two splats."""
        width = max(min(along.extent, self.width), self.lanes)
        return max(1, min((self.registers - width - 2 * self.lanes) // width, MOST_MR))

    def chains(self, axis: TileVar, operands: DType) -> list[SubTile]:
        """Cut K into the runs that are each summed from zero.

        A run lies within one panel, or starts with one.
        """
        extent, width = axis.extent, self.width
        if extent > CHAIN * min(operands.itemsize, MOST_CHAINS):  # 16-bit floats are coarse anyway
            return [{axis: (Index(), extent)}]
        is_halved = CHAIN <= extent <= min(2 * CHAIN, width)
        length = -(-extent // 2) if is_halved else CHAIN
        return [{axis: (Index() + at, min(length, extent - at))} for at in range(0, extent, length)]

    def packed_size(self, tile: Tile, along: TileVar | None) -> int:
        if along is None or along.extent <= self.width:
            return size_of(tile)
        return size_of(tile - {along}) * (along.extent + -along.extent % self.width)

    def offset(self, home: PackedTile, at: Point) -> Index:
        if home.along is None:
            return home.start
        width, rows = min(home.along.extent, self.width), in_order(home.tile - {home.along})
        place = [at[home.along] // width, *(at[v] for v in rows), at[home.along] % width]
        return home.start + flatten(place, [1, *(v.extent for v in rows), width])

    def even_parts(self, box: SubTile, along: TileVar | None) -> list[SubTile]:
        """Cut `box` into its whole vectors, and ever shorter ones for what they leave over."""
        if along is None:
            return [box]
        (start, length), lanes, parts = box[along], self.lanes, []
        while length:
            if even := length - length % lanes:
                parts.append(box | {along: (start, even)})
            start, length, lanes = start + even, length - even, lanes // 2
        return parts

    def vector(self, length: int) -> Tile:
        """Return the vector dimension that `point` gives to an even part of this length."""
        return tile_of([Index.of(TileVar.at(0, min(length, self.lanes), is_vector=True))])

    def point(self, box: SubTile, along: TileVar | None) -> Point:
        """See an even part as a small tile: vectors along one dimension, and the rest unrolled."""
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


def whole(tile: Tile) -> SubTile:
    return {variable: (Index(), variable.extent) for variable in in_order(tile)}


def loop_over(builder: Builder, box: SubTile, cuts: Sequence[Cut]) -> Iterator[SubTile]:
    """Yield each part of `box` while the loops over it are open. Leftovers come after a loop."""
    if not cuts:
        yield box
        return
    (variable, step), inner = cuts[0], cuts[1:]
    start, length = box[variable]
    count, rest = divmod(length, step)
    if count:
        counter = builder.variable("b", count)
        with builder.loop(counter):
            part = box | {variable: (start + Index.of(counter) * step, step)}
            yield from loop_over(builder, part, inner)
    if rest:
        yield from loop_over(builder, box | {variable: (start + count * step, rest)}, inner)
