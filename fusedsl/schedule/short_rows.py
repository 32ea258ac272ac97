"""Rows shorter than a vector, such as pixels and points: each lane takes a row of its own."""

from fusedsl.errors import Refusal
from fusedsl.schedule.sizing import checked, cut_into_programs, elements
from fusedsl.schedule.target import Target
from fusedsl.schedule.tiling import Lanes, Tile, Tiling
from fusedsl.segment.axes import stride_in
from fusedsl.segment.segment import Segment

LONGEST = 16  # elements of a row, each with its own copy of the code
MOST_OPERATIONS = 1500  # in all the copies


def schedule(segment: Segment, target: Target) -> Tiling | Refusal:
    if not target.has_scratch:
        return Refusal("a tile takes several rows anyway")
    long = [place for place, axis in enumerate(segment.axes) if axis.extent > LONGEST]
    if not long or (across := segment.axes[long[-1]]) not in segment.independent:
        return Refusal("it has no long, independent axis to lay vectors along")
    outer, short = segment.axes[: long[-1]], segment.axes[long[-1] + 1 :]
    length = max(stride_in(access, across) for access in segment.transfers)
    if not short or not 1 < length <= LONGEST:
        return Refusal("its rows are long")
    # Dealing rows out to lanes takes shuffles, and so does a reduction within a vector.
    folds = not segment.reduced.isdisjoint(short)
    fills = length.bit_count() == 1 or (2 * length > target.lanes and not folds)
    if fills and not (folds and length >= target.lanes):
        return Refusal("its rows fill vectors")
    if not set(outer) <= set(segment.independent):
        return Refusal("its rows depend on each other")
    tiles = {}
    for stage in segment.stages:
        own: Tile = {axis: (axis.extent,) for axis in short if stage in axis.digits}
        tiles[stage] = own | {across: (Lanes(target.lanes),)}
    copies = [elements(tile) // target.lanes for tile in tiles.values()]
    work = sum(n * stage.operations for n, stage in zip(copies, segment.stages, strict=True))
    if max(copies) > LONGEST or work > MOST_OPERATIONS:
        return Refusal("its code would be too long")
    spans = cut_into_programs(
        segment, target, tiles[segment.stages[0]], {a: 1 for a in short if a in segment.independent}
    )
    return checked(Tiling("short_rows", tiles, spans, [*outer, across]), segment, target)
