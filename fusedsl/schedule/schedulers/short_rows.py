"""Rows shorter than a vector, such as pixels and points: each lane takes a row of its own."""

from fusedsl.errors import Refusal
from fusedsl.machine.facts import Execution, Target
from fusedsl.schedule.schedulers.matmul import has_matmul
from fusedsl.schedule.sizing import checked, cut_into_programs, elements
from fusedsl.schedule.tiling import Lanes, Tile, Tiling
from fusedsl.segment.axes import stride_in
from fusedsl.segment.segment import Segment

LONGEST = 16  # elements of a row, each with its own copy of the code: the widest vector's lanes
MOST_OPERATIONS = 1500  # in all the copies; a guess at what LLVM still compiles quickly
# Of M x N x K. On Zen 4, 3 x 3 x 3 took 0.6 of the matmul scheduler's time, and 4 x 4 x 4 took 1.9.
LARGEST_MATMUL = 32


def schedule(segment: Segment, target: Target) -> Tiling | Refusal:
    if target.execution is Execution.BLOCK_TILES:
        return Refusal("a tile takes several rows anyway")
    long = [place for place, axis in enumerate(segment.axes) if axis.extent > LONGEST]
    if not long or (across := segment.axes[long[-1]]) not in segment.independent:
        return Refusal("it has no long, independent axis to lay vectors along")
    outer, short = segment.axes[: long[-1]], segment.axes[long[-1] + 1 :]
    length = max(stride_in(access, across) for access in segment.transfers)
    if not short or not 1 < length <= LONGEST:
        return Refusal("its rows are long")
    # Dealing rows out to lanes takes shuffles, and so does a reduction within a vector.
    reduces_rows = not segment.reduced.isdisjoint(short)
    fills = length.bit_count() == 1 or (2 * length > target.lanes and not reduces_rows)
    if fills and not (reduces_rows and length >= target.lanes):
        return Refusal("its rows fill vectors")
    if not set(outer) <= set(segment.independent):
        return Refusal("its rows depend on each other")
    tiles = {}
    for stage in segment.stages:
        own: Tile = {axis: (axis.extent,) for axis in short if stage in axis.sub_axes}
        tiles[stage] = own | {across: (Lanes(target.lanes),)}
    copies = {stage: elements(tile) // target.lanes for stage, tile in tiles.items()}
    operations = sum(count * stage.operations for stage, count in copies.items())
    most_copies = LARGEST_MATMUL if has_matmul(segment) else LONGEST
    if max(copies.values()) > most_copies or operations > MOST_OPERATIONS:
        return Refusal("its code would be too long")
    whole_rows = {axis: 1 for axis in short if axis in segment.independent}
    spans = cut_into_programs(segment, target, tiles[segment.stages[0]], whole_rows)
    return checked(Tiling("short_rows", tiles, spans, [*outer, across]), segment, target)
