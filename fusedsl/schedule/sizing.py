"""Choices that schedulers share: the sizes of tiles and programs, and whether they fit.

A target that loops over vectors gets its tiles from `vectors`, and one with block tiles from
`block`. For the row sums of a float32[4096, 1000], with 2 cores of 16 lanes:

    vectors            a tile is 4 vectors of 16 lanes along a row
    cut_into_programs  16 programs take 256 whole rows each

Where a constant here or in a scheduler is "a guess", it was set by hand, for the reason given, and
no measurement of other values is on record.
"""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace

from fusedsl.analysis.body import Body
from fusedsl.errors import Refusal
from fusedsl.ir.dtypes import widened
from fusedsl.ir.monoids import CombinePartials
from fusedsl.machine.facts import PAGE_BYTES, WARPGROUP, Execution, Target
from fusedsl.schedule.tiling import (
    Lanes,
    Tile,
    Tiling,
    ceil_div,
    cut_into_chains,
    power_of_two_above,
    tile_count,
    tile_side,
)
from fusedsl.segment.axes import Access, Axis, stride_in, touched_bytes
from fusedsl.segment.segment import Segment

# A guess at what keeps an SM's loads in flight. Each more pays again to fold its accumulators.
RESIDENT_PROGRAMS = 4
PARTIALS_SHARE = 1 / 24  # a guess: of a kernel's traffic, what partial results may add unnoticed
GROUP = 8  # programs that start together if they share data, as in Triton's matmul tutorial
RUN = 8  # rows. Welford's update then takes 14 instructions an element, and with none 22.
HEAVY_BODY = 48  # operations; a guess at where unrolling only costs registers and compile time


def elements(tile: Tile) -> int:
    return math.prod(size for sizes in tile.values() for size in sizes)


def block(axes: Sequence[Axis], budget: int) -> Tile:
    """Return a block tile of up to `budget` elements over `axes`, filled from the last."""
    tile: Tile = {}
    for axis in reversed(axes):
        size = min(power_of_two_above(axis.extent), budget)
        while size > 32 and -axis.extent % size > axis.extent / 4:  # too many masked lanes
            size //= 2
        if size > 1:
            tile[axis] = (size,)
            budget //= size
    return tile


def complete_block_tiles(
    tiles: Mapping[Body, Tile], segment: Segment, outer: Sequence[Axis], target: Target
) -> dict[Body, Tile]:
    """Make `tiles` alike wherever the grid may cut them, and fill small ones up along `outer`."""
    alike = {axis: tiles[segment.stages[0]].get(axis, ()) for axis in segment.independent}
    widest = max(elements(tile | alike) for tile in tiles.values())
    several = block(outer, max(1, target.tile_elements // widest))
    return {stage: tile | alike | several for stage, tile in tiles.items()}


def heaviest_transfer(segment: Segment) -> Access:
    """Return the load or store of `segment` that touches the most bytes."""
    return max(segment.transfers, key=touched_bytes)


def count_warpgroup_elements(segment: Segment, target: Target) -> int:
    """Count the elements that a warpgroup moves when each of its threads moves one vector."""
    return WARPGROUP * target.access_bytes // heaviest_transfer(segment).tensor.dtype.itemsize


def with_runs(tiles: dict[Body, Tile], segment: Segment, target: Target) -> dict[Body, Tile]:
    """Let each thread reduce a run of rows by itself, where to combine two states is costly.

    [32, 64] becomes [8, 16, 64]: only the last two dimensions, the lanes, have an accumulator.
    """
    states = [len(stage.reduction.monoid.identity) for stage in segment.stages if stage.reduction]
    tile = tiles[segment.stages[0]]
    down = next((a for a in segment.axes if a in tile and a in segment.reduced), None)
    is_alike = all(other == tile for other in tiles.values())
    if not down or max(states) < 3 or not is_alike or is_final_reduction(segment):
        return tiles
    side = tile_side(down, tile)
    rows = min(side, max(1, count_warpgroup_elements(segment, target) * side // elements(tile)))
    if down.extent < RUN * RUN * rows:
        return tiles
    lanes: Tile = {axis: tuple(map(Lanes, sides)) for axis, sides in tile.items()}
    return dict.fromkeys(tiles, lanes | {down: (RUN, Lanes(rows))})


def vectors(segment: Segment, target: Target, outer: Sequence[Axis]) -> dict[Body, Tile]:
    """Give each stage a vector along its most contiguous axis, and a reduction several of them.

    All stages share the loops over `outer`.
    """
    passes: dict[object, list[Body]] = {}
    for stage in segment.stages:
        passes.setdefault(segment.sweeps[stage], []).append(stage)
    # Where the grid or a shared loop runs over an axis, all stages must tile it alike.
    fixed = set(outer) if len(passes) == 1 else {*outer, *segment.independent}
    common, tiles = _innermost_vector(segment, target), {}
    for stages in passes.values():
        axes = segment.axes_of(stages[0])
        tile = {axis: lanes for axis, lanes in common.items() if axis in axes}
        if axes and axes[-1] not in fixed and len(tile) < 2:
            tile = {axis: lanes for axis, lanes in tile.items() if axis in fixed}
            tile[axes[-1]] = (_lanes(axes[-1], target.lanes // elements(tile)),)
        reduced = {axis for stage in stages for axis in segment.reduced_by[stage]} - fixed
        if unrollable := [a for a in axes if a in reduced and tile_count(a, tile) > 1]:
            axis = unrollable[-1]
            copies = _unroll_factor(segment, axis, tile, target)
            if max(stage.operations for stage in stages) > HEAVY_BODY:
                copies //= 2
            tile[axis] = (max(1, min(copies, tile_count(axis, tile))), *tile.get(axis, ()))
        tiles.update(dict.fromkeys(stages, tile))
    return tiles


def _lanes(axis: Axis, most: int) -> Lanes:
    return Lanes(min(power_of_two_above(axis.extent), most))


def _innermost_vector(segment: Segment, target: Target) -> Tile:
    """Lay a vector along the most contiguous axis, and on into the next if lanes are left."""
    if not segment.axes:
        return {}
    last = segment.axes[-1]
    lanes = _lanes(last, target.lanes)
    if lanes == last.extent < target.lanes and len(segment.axes) > 1:
        before, heaviest = segment.axes[-2], heaviest_transfer(segment)
        if stride_in(heaviest, before) == lanes and stride_in(heaviest, last) == 1:
            return {before: (_lanes(before, target.lanes // lanes),), last: (lanes,)}
    return {last: (lanes,)}


def _unroll_factor(segment: Segment, axis: Axis, tile: Tile, target: Target) -> int:
    """Return how many vectors along the reduced `axis` one iteration loads."""
    heaviest = heaviest_transfer(segment)
    usual, stride = target.tile_elements // target.lanes, stride_in(heaviest, axis)
    if axis in tile or stride <= target.lanes or touched_bytes(heaviest) <= target.fast_memory:
        return usual
    # Rows in different pages are fetched at once. Within one page they confuse the prefetcher.
    bytes_apart = stride * heaviest.tensor.dtype.itemsize
    if bytes_apart >= PAGE_BYTES // 2:
        return 2 * usual
    return usual if bytes_apart >= PAGE_BYTES // 4 else usual // 2


def programs_for(cost: float, target: Target) -> int:
    """Return how many programs should share work of this `cost`."""
    most = target.processors * target.programs_per_processor if target.processors > 1 else 1
    return max(1, min(int(cost / target.program_bytes), most))


def cut_into_programs(
    segment: Segment,
    target: Target,
    tile: Tile,
    fixed: Mapping[Axis, int],
    cost: float | None = None,
) -> dict[Axis, int]:
    """Return how many tiles one program spans along each independent axis.

    `fixed` has the spans that are already chosen. Reduced axes are cut last, and only while
    processors are idle, since a final reduction in a second kernel must combine the partials.
    """
    spans = dict(fixed)
    programs = math.prod(ceil_div(tile_count(axis, tile), span) for axis, span in spans.items())
    wanted = programs_for(cost or segment.cost, target)
    free = [axis for axis in segment.independent if axis not in fixed]
    for axis in sorted(free, key=lambda axis: axis in segment.reduced):
        count, pieces = tile_count(axis, tile), ceil_div(wanted, programs)
        if axis not in segment.reduced:
            is_tile_a_program = target.execution is Execution.BLOCK_TILES
            spans[axis] = 1 if is_tile_a_program else ceil_div(count, pieces)
        elif programs >= min(wanted, 2 * target.processors) or is_final_reduction(segment):
            spans[axis] = count
        else:
            spans[axis] = _span_of_split_reduction(segment, axis, count, pieces, programs, target)
        programs *= ceil_div(count, spans[axis])
    return spans


def _span_of_split_reduction(
    segment: Segment, axis: Axis, count: int, pieces: int, programs: int, target: Target
) -> int:
    """Cut `count` tiles into up to `pieces`, as far as their partial results stay cheap."""
    reducing = (stage for stage in segment.stages if axis in segment.reduced_by[stage])
    partial_bytes = sum(stage.tensor.size * _state_bytes(stage) for stage in reducing)
    work = max(segment.bytes_moved, *(stage.iterations for stage in segment.stages))
    cheap = max(1, int(work * PARTIALS_SHARE / partial_bytes))
    if target.execution is Execution.VECTOR_LOOPS:
        return ceil_div(count, min(pieces, cheap))
    # Idle SMs would cost more than a few more partials.
    pieces = min(pieces, max(cheap // 2, target.processors // programs, 1), 4 * cheap)
    pieces = min(pieces, max(RESIDENT_PROGRAMS * target.processors // programs, 1))
    # A power of two divides the usual extents, and then no lane is masked.
    return min(power_of_two_above(ceil_div(count, pieces)), count)


def cut_blocks_into_programs(
    segment: Segment, target: Target, tile: Tile, blocks: Mapping[Axis, int], cost: float
) -> dict[Axis, int]:
    """Cut the axes into programs, and keep each block of `blocks` tiles in one program."""
    one_block: Tile = {axis: (n, *tile.get(axis, ())) for axis, n in blocks.items()}
    spans = cut_into_programs(segment, target, one_block, {}, cost)
    return {a: min(n * blocks.get(a, 1), tile_count(a, tile)) for a, n in spans.items()}


def group_programs(tiling: Tiling, segment: Segment, sharing: Sequence[Axis]) -> Tiling:
    """Start programs in groups, down the outermost axis along which they share cache lines.

    In row-major order, a whole row of programs would lie between two such neighbours.
    """
    cut = [axis for axis in segment.axes if axis in tiling.cut_axes]
    for axis in cut[:-1]:
        if axis in sharing and tiling.tile_count(segment.stages[0], axis) >= 2 * GROUP:
            return replace(tiling, groups={axis: GROUP})
    return tiling


def stencil_axes(segment: Segment) -> list[Axis]:
    """List the axes along which one array is read again a few steps further on."""
    starts: dict[Hashable, int] = {}
    axes = []
    for access in segment.transfers:
        start = access.offset.constant
        gap = abs(start - starts.setdefault((access.tensor, access.offset.terms), start))
        for axis in segment.axes:
            if gap and (step := stride_in(access, axis)) and 1 <= round(gap / step) < GROUP:
                axes.append(axis)
    return axes


def is_final_reduction(segment: Segment) -> bool:
    """Tell whether `segment` combines the partial results of an earlier kernel's programs."""
    monoids = (stage.reduction.monoid for stage in segment.stages if stage.reduction)
    return any(isinstance(monoid, CombinePartials) for monoid in monoids)


def _state_bytes(stage: Body) -> int:
    """Return the size of one element of a stage's accumulator, or else of its result."""
    if stage.reduction is None:
        return stage.tensor.dtype.itemsize
    return sum(widened(dtype).itemsize for _, dtype in stage.reduction.monoid.identity)


def checked(tiling: Tiling, segment: Segment, target: Target) -> Tiling | Refusal:
    """Return `tiling`, unless the target cannot run it or separate kernels would be faster."""
    if len(segment.stages) == 1:
        return tiling
    is_underused = tiling.programs < target.processors * target.busy_share
    most = min(target.fast_memory, target.serial_bytes)
    if is_underused and segment.cost / tiling.programs > most:
        return Refusal(f"it makes {tiling.programs} programs for {target.processors} processors")
    if target.execution is Execution.VECTOR_LOOPS:
        return _check_fits_scratch(tiling, segment, target)
    # Only rows that would else be read twice are worth having fewer programs on an SM.
    widest = max(map(elements, tiling.tiles.values())) if segment.revisited else 0
    return check_fits_tiles(tiling, segment, target, target.shared_room(widest))


def _check_fits_scratch(tiling: Tiling, segment: Segment, target: Target) -> Tiling | Refusal:
    needed, room = 0, target.fast_memory // 2
    for stage, axes in (*_accumulators(tiling, segment), *_kept_between_passes(tiling, segment)):
        sides = (tiling.serial_count(stage, a) * tiling.tile_side(stage, a) for a in axes)
        needed += _state_bytes(stage) * math.prod(sides)
    if needed > room:
        return Refusal(f"it keeps {needed:,} bytes and {target.name} holds {room:,}")
    return tiling


def check_fits_tiles(
    tiling: Tiling, segment: Segment, target: Target, room: int
) -> Tiling | Refusal:
    """Check that what cannot stay in a tile of registers fits `room` bytes of shared memory."""
    moved = moved_within_tiles(tiling, segment)
    if moved and not target.has_scratch:
        return Refusal(f"elements would move within a tile, and {target.name} has no scratch")
    needed = 0
    for stage, axes in _accumulators(tiling, segment):
        if (tiles := math.prod(tiling.serial_count(stage, axis) for axis in axes)) > 1:
            copies = _count_summing_loops(tiling, segment, stage, target)
            needed += copies * tiles * elements(tiling.tiles[stage]) * _state_bytes(stage)
    for stage, axes in _kept_between_passes(tiling, segment):
        tiles = math.prod(tiling.serial_count(stage, axis) for axis in axes)
        if tiles > 1 or stage in moved:
            tile = math.prod(tiling.tile_side(stage, axis) for axis in segment.kept_by(stage))
            needed += tiles * tile * sum(tensor.dtype.itemsize for tensor in stage.tensors)
    if needed and not target.has_scratch:
        return Refusal(f"what is kept between loops exceeds a tile on {target.name}")
    if needed > room:
        return Refusal(f"it keeps {needed:,} bytes and {target.name} holds {room:,}")
    return tiling


def moved_within_tiles(tiling: Tiling, segment: Segment) -> set[Body]:
    """Find the stages whose elements are read at another place of a tile than they are made at."""
    moved = set()
    for edge in segment.dependences:
        made, read = tiling.tiles[edge.producer], tiling.tiles[edge.consumer]
        kept = segment.kept_by(edge.producer)
        if any(a not in edge.aligned or made.get(a, ()) != read.get(a, ()) for a in kept):
            moved.add(edge.producer)
    return moved


def _count_summing_loops(tiling: Tiling, segment: Segment, stage: Body, target: Target) -> int:
    """Count the serial loops of a reduction, since each has an accumulator. The least is 1."""
    counts = (tiling.serial_count(stage, axis) for axis in segment.reduced_by[stage])
    return max(1, sum(len(cut_into_chains(n, target.longest_chain)) for n in counts if n > 1))


def _accumulators(tiling: Tiling, segment: Segment) -> Iterator[tuple[Body, list[Axis]]]:
    """Yield each reduction, with the axes whose loops its accumulator spans."""
    for stage in segment.stages:
        if reduced := segment.reduced_by[stage]:
            loops = sorted(segment.axes_of(stage), key=lambda axis: axis not in tiling.outer)
            inside = loops[min(map(loops.index, reduced)) :]
            yield stage, [axis for axis in inside if axis not in reduced]


def _kept_between_passes(tiling: Tiling, segment: Segment) -> Iterator[tuple[Body, list[Axis]]]:
    """Yield each stage that a later pass reads, with the axes whose loops its values span."""
    passes = segment.sweeps
    between_passes = (d for d in segment.dependences if passes[d.producer] != passes[d.consumer])
    for stage in {d.producer for d in between_passes}:
        yield stage, [axis for axis in segment.kept_by(stage) if axis not in tiling.outer]
