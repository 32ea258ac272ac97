"""Work along contiguous rows, each kept in fast memory between its reductions and so read once.

Reductions down the columns ride along: a program sums its own rows, and a second step its sums.
"""

from collections import defaultdict
from collections.abc import Sequence

from fusedsl.access.body import Body
from fusedsl.errors import Refusal
from fusedsl.schedule.sizing import (
    block,
    checked,
    cut_into_programs,
    elements,
    leading_axes,
    power_of_two_above,
    vectors,
)
from fusedsl.schedule.target import Target
from fusedsl.schedule.tiling import Tile, Tiling
from fusedsl.segment.axes import Axis, stride_in
from fusedsl.segment.segment import Segment


def schedule(segment: Segment, target: Target) -> Tiling | Refusal:
    rows = leading_axes(segment)
    along = segment.axes[len(rows) :]
    if any(axis in segment.independent and axis not in segment.reduced for axis in along):
        return Refusal("its independent work lies side by side in memory, not row after row")
    tiles = vectors(segment, target, rows) if target.has_scratch else _blocks(segment, target, rows)
    spans = cut_into_programs(segment, target, tiles[segment.stages[0]], {})
    return checked(Tiling(_name(segment, rows), tiles, spans, rows), segment, target)


def _name(segment: Segment, rows: Sequence[Axis]) -> str:
    if not segment.revisits:
        return "inner_reduction" if segment.reduced else "rows"
    has_columns = any(
        not reduced.isdisjoint(rows) and segment.kept_by(stage)
        for stage, reduced in segment.reduced_by.items()
    )
    return "inner_outer_normalization" if has_columns else "normalization"


def _blocks(segment: Segment, target: Target, rows: Sequence[Axis]) -> dict[Body, Tile]:
    """A whole row to a tile if it fits and is needed again; several rows if they are short."""
    held = _rows_held(segment, rows)
    limit = min(target.largest_tile, target.registers // held) if held else target.tile_elements
    # A row that is swept again has one program to itself, which needs more loads in flight.
    states = [len(s.reduction.monoid.identity) for s in segment.stages if s.reduction]
    step = target.tile_elements * (2 if segment.revisits and max(states) == 1 else 1)
    tiles = {}
    for stage in segment.stages:
        along = [axis for axis in segment.axes_of(stage) if axis not in rows]
        whole: Tile = {axis: (power_of_two_above(axis.extent),) for axis in along}
        tiles[stage] = whole if elements(whole) <= limit else block(along, step)
    # The grid may cut an independent axis, so all stages must tile it alike.
    alike = {a: size for a, size in tiles[segment.stages[0]].items() if a in segment.independent}
    for tile in tiles.values():
        for axis in segment.independent:
            tile.pop(axis, None)
        tile |= alike
    widest = max(map(elements, tiles.values()))
    several = block(rows, max(1, target.tile_elements // widest))
    return {stage: several | tile for stage, tile in tiles.items()}


def _rows_held(segment: Segment, rows: Sequence[Axis]) -> int:
    """How many values as long as a row outlive a sweep: those read again, and column sums."""
    along = [axis for axis in segment.axes if axis not in rows]
    sweeps = defaultdict(set)
    for access in segment.digits.accesses:
        if any(stride_in(access, axis) for axis in along):
            sweeps[access.tensor].add(segment.sweeps[access.body])
    column_sums = [
        stage.reduction.monoid
        for stage in segment.stages
        if stage.reduction and not set(segment.kept_by(stage)).isdisjoint(along)
    ]
    return sum(len(turns) > 1 for turns in sweeps.values()) + sum(
        len(monoid.identity) for monoid in column_sums
    )
