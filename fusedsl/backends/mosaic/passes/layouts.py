"""Decides which of a warpgroup's 128 threads hold which elements of a tile.

Each tile variable has one layout in all tiles, so a broadcast never moves an element. In a [4, 512]
tile of float32, each thread gets 4 neighbouring columns, and has the 4 rows in its own registers.
"""

import math
from collections.abc import Sequence

from fusedsl.backends.gpu.backend import is_in_registers
from fusedsl.backends.mosaic import nodes as extra
from fusedsl.backends.mosaic.nodes import THREADS, Fragment, Layouts, UnsupportedError
from fusedsl.ir.index import Index
from fusedsl.kernel import nodes
from fusedsl.kernel.accesses import alignment, is_global
from fusedsl.kernel.nodes import Kernel, Load, Statement, Store, Tile, TileVar
from fusedsl.kernel.tiles import in_order, size_of, widest_tile
from fusedsl.machine.facts import Target


def assign_layouts(kernel: Kernel, target: Target) -> extra.WarpgroupKernel:
    layouts = _fragments(kernel, target) if nodes.matmuls_of(kernel) else _threads(kernel, target)
    return extra.WarpgroupKernel(**vars(kernel), layouts=layouts)


def _fragments(kernel: Kernel, target: Target) -> Layouts:
    """Lay every tile in registers out as a matmul's result, or as its rows or its columns."""
    statements = [s for s in nodes.walk(kernel.body) if not isinstance(s, extra.LoadedOperand)]
    tiles = [tile for s in statements for tile in (s.tile, widest_tile(s))]
    matrices = [in_order(tile) for tile in tiles if len(tile) > 1]
    rows = {variable for *outer, _ in matrices for variable in outer}
    if any(len(matrix) > 2 or matrix[-1] in rows for matrix in matrices):
        raise UnsupportedError(
            "an axis would be the rows of one tile in registers and the columns of another"
        )
    layouts = {v: Fragment.ROWS if v in rows else Fragment.COLUMNS for t in tiles for v in t}
    units = {Fragment.ROWS: target.matrix_m, Fragment.COLUMNS: target.matrix_units[0].n}
    for variable, fragment in layouts.items():
        if variable.extent % units[fragment]:
            what = f"{units[fragment]} {fragment.name.lower()}"
            raise UnsupportedError(
                f"tensor cores take {what} at a time, and a tile has {variable.extent}"
            )
    for access in statements:
        if isinstance(access, Load | Store) and not is_in_registers(access.buffer):
            columns = [v for v in access.tile - rows if access.offset.coefficient(v) == 1]
            if any(alignment(access.offset - Index.of(v)) % 2 for v in columns):
                fault = "do not start at aligned pairs of elements"
                raise UnsupportedError(f"the rows of {access.buffer.type_name} {fault}")
    return layouts


def _threads(kernel: Kernel, target: Target) -> Layouts:
    statements = list(nodes.walk(kernel.body))
    tiles = {tile for s in statements for tile in (s.tile, widest_tile(s))}
    layouts: dict[TileVar, extra.ThreadLayout] = {}
    for variable in sorted(Tile().union(*tiles), key=lambda v: (v.position, v.extent)):
        own = [tile for tile in tiles if variable in tile]
        vector = _vector(variable, statements, max(map(size_of, own)), target)
        inner = (layouts[v].bits.stop for tile in own for v in tile if v in layouts)
        low, wanted = max(inner, default=0), (variable.extent // vector).bit_length() - 1
        bits = range(low, min(low + wanted, extra.THREAD_BITS))
        layouts[variable] = extra.ThreadLayout(vector, bits)
    # What is one to a row is a column in one nest and a vector in the next. Leave it in place.
    alone = set(layouts).difference(*(tile for tile in tiles if len(tile) > 1))
    for statement in statements:
        if isinstance(statement, Load | Store) and is_in_registers(statement.buffer):
            match in_order(statement.tile):
                case [column] if column.position and TileVar.at(0, column.extent) in alone:
                    layouts[TileVar.at(0, column.extent)] = layouts[column]
    return layouts


def _vector(
    variable: TileVar, statements: Sequence[Statement], elements: int, target: Target
) -> int:
    """Return how many neighbouring elements along `variable` one thread holds."""
    if variable.position:
        return 1
    using = [statement for statement in statements if variable in statement.tile]
    accesses = list(filter(is_global, using))
    narrowest = min((access.buffer.dtype.itemsize for access in accesses), default=4)
    limits = [variable.extent, target.access_bytes // narrowest, max(1, elements // THREADS)]
    for access in accesses:
        limits += [alignment(access.offset - Index.of(variable)), access.buffer.size]
    vector = math.gcd(*limits)
    if variable.extent < THREADS * vector:  # so a reduction that keeps it crosses warps
        sizes = (s.dtype.itemsize for s in using if isinstance(s, nodes.TileReduce))
        return math.gcd(vector, *(target.access_bytes // size for size in sizes))
    return vector
