"""Splits a private array into one buffer for each of its tiles, which can then be registers.

    staged y: float32[64]             accumulator y.0: float32[32]; accumulator y.1: float32[32]
    y[t0] = v; y[t0 + 32] = w   ->    y.0[t0] = v; y.1[t0] = w

Registers have no addresses, so an array that a loop or data indexes stays as it is.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from fusedsl.backends.mosaic.nodes import ThreadKernel
from fusedsl.ir.index import ALWAYS
from fusedsl.kernel.nodes import Allocate, Buffer, Load, Memory, Statement, Store, walk
from fusedsl.kernel.rewiring import rewrite_values
from fusedsl.kernel.tiles import row_major, size_of
from fusedsl.machine.facts import Target


def split_arrays(kernel: ThreadKernel, target: Target) -> ThreadKernel:
    accesses: dict[Buffer, list[Load | Store]] = defaultdict(list)
    for statement in walk(kernel.body) if kernel.is_sequential else ():
        if isinstance(statement, Load | Store) and statement.buffer.memory is Memory.STAGED:
            accesses[statement.buffer].append(statement)
    parts = {x: _parts_of(x, own) for x, own in accesses.items() if _are_whole_tiles(own)}

    def rule(statement: Statement) -> Iterator[Statement]:
        if isinstance(statement, Allocate) and statement.buffer in parts:
            yield from map(Allocate, parts[statement.buffer].values())
        elif isinstance(statement, Load | Store) and statement.buffer in parts:
            part = parts[statement.buffer][statement.offset.constant]
            yield replace(statement, buffer=part, offset=row_major(statement.tile))
        else:
            yield statement

    return replace(kernel, body=rewrite_values(kernel.body, rule)) if parts else kernel


def _are_whole_tiles(accesses: Sequence[Load | Store]) -> bool:
    """Tell whether any two of these accesses take the same elements, or none in common."""
    tile = accesses[0].tile
    terms, size = row_major(tile).terms, size_of(tile)
    return all(
        x.offset.terms == terms and x.offset.constant % size == 0 and x.predicate == ALWAYS
        for x in accesses
    )


def _parts_of(array: Buffer, accesses: Sequence[Load | Store]) -> dict[int, Buffer]:
    """Return a buffer for each tile that is used, by the offset at which the tile starts."""
    size = size_of(accesses[0].tile)
    return {
        start: Buffer(f"{array.name}.{start // size}", array.dtype, (size,), Memory.ACCUMULATOR)
        for start in sorted({access.offset.constant for access in accesses})
    }
