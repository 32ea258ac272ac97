"""On a GPU a whole tile lies in registers, and so does a private buffer. That limits both."""

from fusedsl.kernel.nodes import Buffer, Kernel, Load, Memory, Store, walk
from fusedsl.kernel.tiles import row_major, shape_of, size_of, widest_tile

LARGEST_TILE = 1 << 20  # elements; Triton's own limit


def is_in_registers(buffer: Buffer) -> bool:
    return buffer.memory in (Memory.STAGED, Memory.ACCUMULATOR)


def why_unfit(kernel: Kernel) -> str | None:
    """Say why a GPU cannot run `kernel`, if a schedule made by hand has asked for too much."""
    for statement in walk(kernel.body):
        tile = widest_tile(statement)
        size = size_of(tile)
        if size.bit_count() != 1 or size > LARGEST_TILE:
            shape = list(shape_of(tile))
            return f"a tile must have a power of two elements, 2^20 at most, not {shape}"
        if not isinstance(statement, Load | Store) or not is_in_registers(statement.buffer):
            continue
        if statement.offset != row_major(tile) or statement.buffer.size != size:
            return (
                f"{statement.buffer.name} is kept in registers, so every reader and writer must "
                "take all of it as one tile, in the same order"
            )
    return None
