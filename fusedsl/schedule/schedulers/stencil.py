"""Chains of stencils, by overlapped tiling: each block of the results has its own windows in cache.

For `blur(blur(x))` with a 3-by-3 blur, a block of 32 by 512 results first computes a window of 34
by 514 elements of the inner blur. Its rim, the halo, is computed again by the neighbouring blocks.
The stages that no other reads are the anchors, and only they are tiled.
"""

import math
from collections.abc import Mapping, Sequence

from fusedsl.analysis.body import Body
from fusedsl.analysis.regions import Region, window_read
from fusedsl.errors import Refusal
from fusedsl.ir.index import Coordinates, Index, Var, unflatten
from fusedsl.machine.cost import cost_of
from fusedsl.machine.facts import Target
from fusedsl.schedule.sizing import checked, cut_blocks_into_programs, programs_for, vectors
from fusedsl.schedule.tiling import Tile, Tiling, ceil_div, tile_count, tile_side
from fusedsl.segment.axes import Axis
from fusedsl.segment.segment import Segment

# All four are guesses.
SHORTEST_RUN = 512  # elements; shorter runs waste what the prefetcher fetches
TRIAL_SIDE = 8  # of a block whose windows tell how wide the halos are
ENOUGH_GAIN = 0.03  # the share of the work that doubling a block has to save
MOST_REPEATS = 1.5  # times that a stage may be computed, halos included

Sides = Mapping[Axis, int]  # of a block, in elements
Sizes = Mapping[Body, Sequence[int]]  # of the stages' windows


def schedule(segment: Segment, target: Target) -> Tiling | Refusal:
    if not target.has_scratch:
        return Refusal(f"{target.name} has no scratch memory for windows")
    read = {dependence.producer for dependence in segment.dependences}
    windowed = [stage for stage in segment.stages if stage in read]
    if not windowed:
        return Refusal("no stage reads another")
    if any(stage.reduction or stage.tensor in set(segment.outputs) for stage in windowed):
        return Refusal("a reduction or a result would be computed once for each window")
    anchors = Segment([stage for stage in segment.stages if stage not in read], segment.outputs)
    if anchors.independent != anchors.axes:
        return Refusal("its results do not match element for element")

    tiles = vectors(anchors, target, anchors.axes)
    tile = tiles[anchors.stages[0]]
    programs = min(programs_for(segment.cost, target), 2 * target.processors)
    sides = _choose_sides(anchors, windowed, tile, target, programs)
    windows = _windows(anchors, windowed, sides, _block_variables(sides))
    sizes = {stage: window.sizes for stage, window in windows.items()}
    if reason := _why_too_costly(anchors, sizes, sides, target):
        return Refusal(reason)
    blocks = {axis: ceil_div(side, tile_side(axis, tile)) for axis, side in sides.items()}
    spans = cut_blocks_into_programs(anchors, target, tile, blocks, segment.cost)
    work = sum(_lane_operations(s, sizes[s], sides, target.lanes) for s in windowed)
    tiling = Tiling("stencil", tiles, spans, anchors.axes, blocks, anchors, work)
    return checked(tiling, anchors, target)


def _block_variables(sides: Sides) -> dict[Axis, Var]:
    return {a: Var(f"block{n}", ceil_div(a.extent, sides[a])) for n, a in enumerate(sides)}


def _windows(
    anchors: Segment, windowed: Sequence[Body], sides: Sides, blocks: Mapping[Axis, Var]
) -> dict[Body, Region]:
    """Find the region of each stage that one block needs, from the last stage to the first."""
    visits = {stage: _points(stage, anchors, sides, blocks) for stage in anchors.stages}
    windows = {}
    for stage in reversed(windowed):
        windows[stage] = window_read(stage.tensor, visits.items(), set(blocks.values()))
        visits[stage] = windows[stage].points(stage)
    return windows


def _points(stage: Body, anchors: Segment, sides: Sides, blocks: Mapping[Axis, Var]) -> Coordinates:
    """Return the coordinates that the anchor `stage` visits in one block."""
    at: dict[Var, Index] = {}
    for axis, block in blocks.items():
        inside, sub_axes = Var(f"{block.name}_in", sides[axis]), axis.sub_axes[stage]
        position = Index.of(block) * sides[axis] + Index.of(inside)
        at.update(zip(sub_axes, unflatten(position, [d.extent for d in sub_axes]), strict=True))
    split = (Index.of(v).substitute(anchors.sub_axes.values) for v in stage.variables)
    return tuple(index.substitute(at) for index in split)


def _choose_sides(
    anchors: Segment, windowed: Sequence[Body], tile: Tile, target: Target, programs: int
) -> Sides:
    """Double the block where that saves the most, while windows fit and `programs` get a block."""
    units = {axis: tile_side(axis, tile) for axis in anchors.axes}
    most = {axis: tile_count(axis, tile) * unit for axis, unit in units.items()}
    trial = {axis: min(max(unit, TRIAL_SIDE), most[axis]) for axis, unit in units.items()}
    blocks = _block_variables(trial)
    windows = _windows(anchors, windowed, trial, blocks)

    def extrapolate(sides: Sides) -> Sizes:
        """Windows are slow to find, so scale those of the trial block."""
        growth = {blocks[axis]: sides[axis] / trial[axis] - 1 for axis in sides}
        return {
            stage: [
                min(size + sum(int(abs(start.coefficient(v)) * g) for v, g in growth.items()), n)
                for start, size, n in zip(*window, stage.tensor.sizes, strict=True)
            ]
            for stage, window in windows.items()
        }

    def work(sides: Sides) -> float:
        sizes = extrapolate(sides)
        return sum(_work_per_element(s) * _elements_computed(sizes[s], sides) for s in sizes)

    def suits(sides: Sides) -> bool:
        count = math.prod(ceil_div(axis.extent, side) for axis, side in sides.items())
        fits = _live_bytes(extrapolate(sides), anchors) <= target.fast_memory // 4
        return fits and count >= programs

    sides = units | {axis: min(SHORTEST_RUN, most[axis]) for axis in anchors.axes[-1:]}
    while True:
        larger = [sides | {axis: min(2 * sides[axis], most[axis])} for axis in sides]
        best = min(filter(suits, larger), key=work, default=sides)
        if work(best) >= work(sides) * (1 - ENOUGH_GAIN):
            return sides
        sides = best


def _lane_operations(stage: Body, window: Sequence[int], sides: Sides, lanes: int) -> float:
    """Count the work in all of a stage's windows, with the masked lanes at the ends of rows."""
    rows = [size for size, n in zip(window, stage.tensor.sizes, strict=True) if n > 1] or [1]
    padded = [*rows[:-1], ceil_div(rows[-1], lanes) * lanes]
    return _work_per_element(stage) * _elements_computed(padded, sides)


def _work_per_element(stage: Body) -> int:
    """Count a stage's operations, its loads and its store."""
    return stage.operations + len(stage.reads) + 1


def _elements_computed(window: Sequence[int], sides: Sides) -> float:
    """Count the elements in all of a stage's windows. A partial block counts for its part."""
    return math.prod(window) * math.prod(max(1, axis.extent / side) for axis, side in sides.items())


def _live_bytes(sizes: Sizes, anchors: Segment) -> int:
    """Return the most scratch that is in use at once. A window lasts until its last reader."""
    live: dict[Body, int] = {}
    owner, peak = {stage.tensor: stage for stage in sizes}, 0
    in_order = sorted(sizes, key=lambda stage: stage.tensor.position)
    for stage in reversed([*in_order, *anchors.stages]):
        for producer in (owner[read.tensor] for read in stage.reads if read.tensor in owner):
            live[producer] = math.prod(sizes[producer]) * producer.tensor.dtype.itemsize
        peak = max(peak, sum(live.values()))
        live.pop(stage, None)
    return peak


def _why_too_costly(anchors: Segment, sizes: Sizes, sides: Sides, target: Target) -> str | None:
    needed, room = _live_bytes(sizes, anchors), target.fast_memory // 2
    if needed > room:
        return f"its windows take {needed:,} bytes and {target.name} holds {room:,}"
    for stage, window in sizes.items():
        repeats = _elements_computed(window, sides) / stage.tensor.size
        wasted = cost_of(0, int((repeats - 1) * stage.tensor.size * _work_per_element(stage)))
        if repeats > MOST_REPEATS or wasted > 2 * stage.tensor.nbytes:  # its store and its load
            return f"{stage.tensor.name} would be computed {repeats:.1f} times over"
    return None
