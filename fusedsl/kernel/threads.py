"""Which of a warpgroup's 128 threads hold which elements of a tile.

Each tile variable has the same place in every tile, so a broadcast never moves an element.
"""

import math
from collections.abc import Mapping, Sequence
from enum import Enum
from typing import NamedTuple

from fusedsl.ir.index import Index
from fusedsl.kernel import nodes
from fusedsl.kernel.nodes import Kernel, Load, Memory, Statement, Store, Tile, TileVar
from fusedsl.kernel.tiles import VECTOR_BYTES, in_order, is_in_registers, size_of
from fusedsl.kernel.windows import alignment

THREAD_BITS = 7
THREADS = 1 << THREAD_BITS


class Placement(NamedTuple):
    """`vector` neighbours to a thread, then the `bits` of a thread's number, then registers."""

    vector: int
    bits: range


class Fragment(Enum):
    """The places that tensor cores give to the two dimensions of a product."""

    ROWS = 0
    COLUMNS = 1  # two neighbours to a thread


Placements = Mapping[TileVar, Placement | Fragment]


def place(kernel: Kernel) -> Placements:
    statements = list(nodes.walk(kernel.body))
    tiles = {statement.tile for statement in statements}
    tiles |= {s.operand.tile | s.axes for s in statements if isinstance(s, nodes.Fold)}
    placements: dict[TileVar, Placement] = {}
    for variable in sorted(Tile().union(*tiles), key=lambda v: (v.position, v.extent)):
        own = [tile for tile in tiles if variable in tile]
        vector = _vector(variable, statements, max(map(size_of, own)))
        inner = (placements[v].bits.stop for tile in own for v in tile if v in placements)
        low, wanted = max(inner, default=0), (variable.extent // vector).bit_length() - 1
        placements[variable] = Placement(vector, range(low, min(low + wanted, THREAD_BITS)))
    # What is one to a row is a column in one nest and a vector in the next. Leave it in place.
    alone = set(placements).difference(*(tile for tile in tiles if len(tile) > 1))
    for statement in statements:
        if isinstance(statement, Load | Store) and is_in_registers(statement.buffer):
            match in_order(statement.tile):
                case [column] if column.position and TileVar.at(0, column.extent) in alone:
                    placements[TileVar.at(0, column.extent)] = placements[column]
    return placements


def _vector(variable: TileVar, statements: Sequence[Statement], elements: int) -> int:
    if variable.position:
        return 1
    using = [statement for statement in statements if variable in statement.tile]
    accesses = [
        s for s in using if isinstance(s, Load | Store) and s.buffer.memory is Memory.GLOBAL
    ]
    narrowest = min((access.buffer.dtype.itemsize for access in accesses), default=4)
    limits = [variable.extent, VECTOR_BYTES // narrowest, max(1, elements // THREADS)]
    for access in accesses:
        limits += [alignment(access.offset - Index.of(variable)), access.buffer.size]
    vector = math.gcd(*limits)
    if variable.extent < THREADS * vector:  # so a fold that keeps it goes from warp to warp
        folds = (VECTOR_BYTES // s.dtype.itemsize for s in using if isinstance(s, nodes.Fold))
        return math.gcd(vector, *folds)
    return vector
