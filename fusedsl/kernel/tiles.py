"""The shapes of tiles, for targets that keep a whole tile in registers."""

import math

from fusedsl.ir.index import Index, flatten
from fusedsl.kernel import nodes
from fusedsl.kernel.nodes import (
    Buffer,
    Fold,
    Kernel,
    Load,
    Memory,
    Statement,
    Store,
    Tile,
    TileVar,
    walk,
)

LARGEST_TILE = 1 << 20
VECTOR_BYTES = 16  # the most that a thread moves in one instruction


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


def is_plain(statement: Statement) -> bool:
    """Whether it is an access, elementwise work or a fold, and so no block and no other kind."""
    made = nodes.Constant | nodes.IndexValue | nodes.Holds | nodes.Compute | Fold
    return isinstance(statement, made | Load | Store | nodes.Allocate)


def obstacle(kernel: Kernel) -> str | None:
    """Why a GPU cannot run it, if a schedule made by hand has asked for too much."""
    for statement in walk(kernel.body):
        tile = statement.tile
        if isinstance(statement, Fold):
            tile |= statement.axes
        if size_of(tile).bit_count() != 1 or size_of(tile) > LARGEST_TILE:
            shape = list(shape_of(tile))
            return f"a tile must have a power of two elements, 2^20 at most, not {shape}"
        if isinstance(statement, Load | Store) and not _suits_its_memory(statement):
            return (
                f"{statement.buffer.name} is kept in registers, so every reader and writer must "
                "take all of it as one tile, in the same order"
            )
    return None


def _suits_its_memory(access: Load | Store) -> bool:
    is_whole = access.offset == row_major(access.tile) and access.buffer.size == size_of(
        access.tile
    )
    return is_whole or not is_in_registers(access.buffer)
