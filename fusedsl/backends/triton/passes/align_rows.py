"""Aligns the accesses to rows of odd length, by starting each row at the aligned address below it.

With rows of 131 floats and vectors of 4, let `shift = 131*row % 4`:

    x[131*row + t0] if t0 < 131    ->    x[131*row - shift + t0] if shift <= t0 < 131 + shift

So the lanes of each pass over a row are rotated, and masked ones from past its end come first.
Every column is still visited once, by another lane.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from fusedsl.analysis.relations import holds, proves
from fusedsl.backends.gpu.backend import is_in_registers
from fusedsl.backends.triton.passes.launch import TritonKernel, is_plain
from fusedsl.ir.index import Index, Leaf, Predicate, Var, position_in
from fusedsl.kernel import nodes
from fusedsl.kernel.accesses import Context, alignment, in_context, is_global
from fusedsl.kernel.nodes import Kernel, Load, Memory, Statement, Store, TileVar, tile_of
from fusedsl.kernel.rewiring import rewrite_values
from fusedsl.machine.facts import Target

# The fewest tiles in a row that is written, whose first and last need narrow stores too. A guess.
WRITTEN_TILES = 4

_InContext = Sequence[tuple[Statement, Context]]


class _Pass(NamedTuple):
    column: Index  # the lane, plus whole tiles for each iteration of its loops or of the grid
    cover: int  # the columns that it visits, masked ones included


def align_rows(kernel: TritonKernel, target: Target) -> Kernel:
    """Rotate only if that aligns every access along the rows, as a stray one would get slower."""
    if not kernel.may_grow or kernel.aliases:
        return kernel
    statements = list(in_context(kernel.body))
    accesses = [s for s, _ in statements if is_global(s)]
    largest = max(accesses, key=lambda access: access.buffer.nbytes, default=None)
    if largest is None or largest.buffer.nbytes < target.fast_memory:
        return kernel
    rotation = _plan(largest, statements, target.access_bytes)
    if rotation is None or not rotation.is_safe(statements, kernel.grid):
        return kernel
    writes_rows = any(isinstance(s, Store) and rotation.lane in s.tile for s in accesses)
    tiles = min(row_pass.cover for row_pass in rotation.passes) // rotation.lane.extent
    if writes_rows and tiles < WRITTEN_TILES:
        return kernel
    return replace(kernel, body=rewrite_values(kernel.body, rotation.apply))


def _plan(largest: Statement, statements: _InContext, access_bytes: int) -> _Rotation | None:
    lane = next((variable for variable in largest.tile if variable.position == 0), None)
    if lane is None:
        return None
    along = [(s, Predicate(at.facts)) for s, at in statements if is_global(s) and lane in s.tile]
    vector = access_bytes // min(access.buffer.dtype.itemsize for access, _ in along)
    passes: set[_Pass | None] = set()
    starts = []
    for access, facts in along:
        if (row_pass := _pass_of(access.predicate, facts, lane, vector)) is None:
            return None
        passes.add(row_pass)
        starts.append(access.offset - row_pass.column)
    for test, context in statements:  # a pass may touch no memory
        if isinstance(test, nodes.Mask):
            passes.add(_pass_of(test.predicate, Predicate(context.facts), lane, vector))
    shift = starts[0] % vector
    if any(alignment(start - shift) % vector or lane in start.leaves for start in starts):
        return None
    return _Rotation(lane, shift, vector, frozenset(filter(None, passes))) if shift.terms else None


def _pass_of(mask: Predicate, facts: Predicate, lane: TileVar, vector: int) -> _Pass | None:
    """Read a pass off the constraint that masks the row's end, if that leaves room for a shift."""
    for constraint in mask.constraints:
        column, tiles = -Index(constraint.terms), constraint.constant // lane.extent + 1
        steps = sorted(column.terms, key=lambda term: -term[1])
        variables = [a for a, _ in steps if isinstance(a, Var) and (a == lane or type(a) is Var)]
        extents, cover = [v.extent for v in variables], tiles * lane.extent
        is_counted = variables[-1:] == [lane] and column == position_in(variables)
        if is_counted and constraint.constant + vector <= cover <= math.prod(extents):
            covered = Predicate.within(column, cover)
            if holds(covered, facts) and holds(facts, covered):
                return _Pass(column, cover)
    return None


@dataclass(frozen=True)
class _Rotation:
    lane: TileVar
    shift: Index  # of each row
    vector: int
    passes: frozenset[_Pass]

    @property
    def counters(self) -> set[Leaf]:
        """Return the variables that count the tiles of a pass."""
        return {leaf for row_pass in self.passes for leaf in row_pass.column.leaves} - {self.lane}

    def is_safe(self, statements: _InContext, grid: Sequence[Var]) -> bool:
        """Tell whether no result depends on which lane or iteration a column falls to."""
        rows = tile_of([self.shift])
        if not self.shift.leaves <= {*grid, *rows} - self.counters:
            return False
        reduces = any(isinstance(s, nodes.TileReduce) for s, _ in statements)
        tiles: dict[nodes.Buffer, nodes.Tile] = {}
        for statement, context in statements:
            if isinstance(statement, nodes.ForLoop):
                continue
            if not is_plain(statement):
                return False
            if isinstance(statement, Load | Store) and is_in_registers(buffer := statement.buffer):
                known = tiles.setdefault(buffer, statement.tile)
                if self.lane in known | statement.tile and known != statement.tile:
                    return False
                around = {*grid, *(loop.variable for loop in context.loops)}
                is_handed_on = isinstance(statement, Store) and buffer.memory is Memory.STAGED
                if reduces and is_handed_on and not self.counters.isdisjoint(around):
                    return False  # the result of a part of a row
            elif self._pass_for(statement.indices) is None:
                return False
            if not self._keeps_rows_apart(statement, rows):
                return False
        return True

    def _keeps_rows_apart(self, statement: Statement, rows: nodes.Tile) -> bool:
        if isinstance(statement, nodes.TileReduce) and self.lane in statement.tile | statement.axes:
            return rows <= statement.tile
        is_kept = isinstance(statement, Store) and self.lane in statement.tile
        return not is_kept or rows <= statement.tile

    def _pass_for(self, indices: Sequence[Index]) -> _Pass | None:
        """Find a pass whose column is all that `indices` know of lanes and counters."""
        moving = {self.lane, *self.counters}
        for row_pass in self.passes:
            rests = (index - row_pass.column * index.coefficient(self.lane) for index in indices)
            if all(rest.leaves.isdisjoint(moving) for rest in rests):
                return row_pass
        return None

    def apply(self, statement: Statement) -> Iterator[Statement]:
        moves = any(self.lane in index.leaves for index in statement.indices)
        is_private = isinstance(statement, Load | Store) and is_in_registers(statement.buffer)
        row_pass = self._pass_for(statement.indices) if moves and not is_private else None
        yield statement if row_pass is None else self._rotate(statement, row_pass)

    def _rotate(self, statement: Statement, row_pass: _Pass) -> Statement:
        column = row_pass.column - self.shift
        shifted = {self.lane: Index.of(self.lane) - self.shift}
        wrapped = {self.lane: Index.of(self.lane) + column % row_pass.cover - row_pass.column}
        if isinstance(statement, nodes.IndexValue):
            return replace(statement, index=statement.index.substitute(wrapped))
        assert isinstance(statement, Load | Store | nodes.Mask)
        # Lanes that wrap around need no remainder if they are masked anyway.
        stays = Predicate((row_pass.cover - self.vector - row_pass.column,))
        if not proves(stays, statement.predicate):
            assert isinstance(statement, nodes.Mask)
            return replace(statement, predicate=statement.predicate.substitute(wrapped))
        predicate = statement.predicate.substitute(shifted) & Predicate.all_of([column])
        if isinstance(statement, nodes.Mask):
            return replace(statement, predicate=predicate)
        return replace(statement, offset=statement.offset.substitute(shifted), predicate=predicate)
