"""The shapes of tiles, for targets that keep a whole tile in registers."""

import math

from fusedsl.ir.index import FloorDiv, Index, flatten
from fusedsl.kernel.nodes import Buffer, Load, Memory, Store, Tile, TileVar


def in_order(tile: Tile) -> list[TileVar]:
    """Outermost first."""
    return sorted(tile, key=lambda variable: -variable.position)


def shape_of(tile: Tile) -> tuple[int, ...]:
    return tuple(variable.extent for variable in in_order(tile))


def size_of(tile: Tile) -> int:
    return math.prod(variable.extent for variable in tile)


def row_major(tile: Tile) -> Index:
    return flatten([Index.of(variable) for variable in in_order(tile)], shape_of(tile))


def is_in_registers(buffer: Buffer) -> bool:
    return buffer.memory in (Memory.STAGED, Memory.ACCUMULATOR)


def whole_tile(access: Load | Store) -> Tile:
    """The tile of an access to registers, which cannot be indexed: it takes them all, in order.

    Divisions in its offset only carry idle lanes into the next row.
    """
    tile, terms = access.tile, access.offset.terms
    linear = Index.summing(term for term in terms if not isinstance(term[0], FloorDiv))
    if linear != row_major(tile) or access.buffer.size != size_of(tile):
        raise AssertionError(f"{access.buffer.name}[{access.offset}] needs scratch memory")
    return tile
