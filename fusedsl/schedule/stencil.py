"""Chains of stencils. Each block of the results is made from overlapping windows in cache."""

import math
from collections.abc import Mapping, Sequence

from fusedsl.access.body import Body
from fusedsl.access.map_fusion import Window, window_read
from fusedsl.errors import Refusal
from fusedsl.ir.index import Coordinates, Index, Var, unflatten
from fusedsl.schedule.sizing import checked, cut_into_programs, programs_for, vectors
from fusedsl.schedule.target import Target
from fusedsl.schedule.tiling import Tile, Tiling, tile_count
from fusedsl.segment.axes import Axis
from fusedsl.segment.cost import cost_of
from fusedsl.segment.segment import Segment

SHORTEST_RUN = 512  # elements; shorter runs waste what memory fetches ahead
TRIAL_SIDE = 8  # of a block whose windows tell how wide the halos are
ENOUGH_GAIN = 0.03  # the share of the work that doubling a block has to save
MOST_REPEATS = 1.5  # of any stage's work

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
    sizes = _window_sizes(anchors, windowed, sides)
    if refusal := _too_costly(segment, sizes, sides, target):
        return Refusal(refusal)
    blocks = {axis: -(-side // math.prod(tile.get(axis, ()))) for axis, side in sides.items()}
    whole_blocks: Tile = {axis: (side,) for axis, side in sides.items()}
    spans = cut_into_programs(anchors, target, whole_blocks, {}, segment.cost)
    spans = {axis: min(n * blocks[axis], tile_count(axis, tile)) for axis, n in spans.items()}
    tiling = Tiling("stencil", tiles, spans, anchors.axes, blocks, anchors, target.lanes)
    return checked(tiling, anchors, target)


def _window_sizes(anchors: Segment, windowed: Sequence[Body], sides: Sides) -> Sizes:
    return {stage: window.sizes for stage, window in _windows(anchors, windowed, sides).items()}


def _block_variable(anchors: Segment, axis: Axis, sides: Sides) -> Var:
    return Var(f"block{anchors.axes.index(axis)}", -(-axis.extent // sides[axis]))


def _windows(anchors: Segment, windowed: Sequence[Body], sides: Sides) -> dict[Body, Window]:
    blocks = {axis: _block_variable(anchors, axis, sides) for axis in sides}
    visits = {stage: _points(stage, anchors, sides, blocks) for stage in anchors.stages}
    windows = {}
    for stage in reversed(windowed):
        windows[stage] = window_read(stage.tensor, visits.items(), set(blocks.values()))
        visits[stage] = windows[stage].points(stage)
    return windows


def _points(stage: Body, anchors: Segment, sides: Sides, blocks: Mapping[Axis, Var]) -> Coordinates:
    """Those that an anchor visits in one block."""
    at: dict[Var, Index] = {}
    for axis, block in blocks.items():
        inside, digits = Var(f"{block.name}_in", sides[axis]), axis.digits[stage]
        position = Index.of(block) * sides[axis] + Index.of(inside)
        at.update(zip(digits, unflatten(position, [d.extent for d in digits]), strict=True))
    return tuple(
        Index.of(v).substitute(anchors.digits.values).substitute(at) for v in stage.variables
    )


def _choose_sides(
    anchors: Segment, windowed: Sequence[Body], tile: Tile, target: Target, programs: int
) -> Sides:
    """Double the block where that saves the most, while windows fit and `programs` get a block."""
    units = {axis: math.prod(tile.get(axis, ())) for axis in anchors.axes}
    most = {axis: tile_count(axis, tile) * unit for axis, unit in units.items()}
    trial = {axis: min(max(unit, TRIAL_SIDE), most[axis]) for axis, unit in units.items()}
    windows = _windows(anchors, windowed, trial)
    blocks = {axis: _block_variable(anchors, axis, trial) for axis in trial}

    def estimate(sides: Sides) -> Sizes:
        growth = {blocks[axis]: sides[axis] / trial[axis] - 1 for axis in sides}
        return {
            stage: [
                min(size + sum(int(abs(start.coefficient(v)) * g) for v, g in growth.items()), n)
                for start, size, n in zip(*window, stage.tensor.sizes, strict=True)
            ]
            for stage, window in windows.items()
        }

    def work(sides: Sides) -> float:
        return sum(_work(s) * _computed(sizes, sides) for s, sizes in estimate(sides).items())

    def suits(sides: Sides) -> bool:
        count = math.prod(-(-axis.extent // side) for axis, side in sides.items())
        fits = _live_bytes(estimate(sides), anchors) <= target.fast_memory // 4
        return fits and count >= programs

    sides = units | {axis: min(SHORTEST_RUN, most[axis]) for axis in anchors.axes[-1:]}
    while True:
        larger = [sides | {axis: min(2 * sides[axis], most[axis])} for axis in sides]
        best = min(filter(suits, larger), key=work, default=sides)
        if work(best) >= work(sides) * (1 - ENOUGH_GAIN):
            return sides
        sides = best


def _work(stage: Body) -> int:
    """In operations, for one element."""
    return stage.operations + len(stage.reads) + 1


def _computed(sizes: Sequence[int], sides: Sides) -> float:
    """The elements of a stage, repeats included. A partial block counts for its part."""
    return math.prod(sizes) * math.prod(max(1, axis.extent / side) for axis, side in sides.items())


def _live_bytes(sizes: Sizes, anchors: Segment) -> int:
    """The most that is needed at once: a window lasts until its last reader has run."""
    live: dict[Body, int] = {}
    owner, peak = {stage.tensor: stage for stage in sizes}, 0
    in_order = sorted(sizes, key=lambda stage: stage.tensor.position)
    for stage in reversed([*in_order, *anchors.stages]):
        for producer in (owner[read.tensor] for read in stage.reads if read.tensor in owner):
            live[producer] = math.prod(sizes[producer]) * producer.tensor.dtype.itemsize
        peak = max(peak, sum(live.values()))
        live.pop(stage, None)
    return peak


def _too_costly(segment: Segment, sizes: Sizes, sides: Sides, target: Target) -> str | None:
    anchors = Segment([stage for stage in segment.stages if stage not in sizes], segment.outputs)
    if (needed := _live_bytes(sizes, anchors)) > target.fast_memory // 2:
        return (
            f"its windows take {needed:,} bytes and {target.name} holds {target.fast_memory // 2:,}"
        )
    for stage, own in sizes.items():
        repeats = _computed(own, sides) / stage.tensor.size
        wasted = cost_of(0, int((repeats - 1) * stage.tensor.size * _work(stage)))
        if repeats > MOST_REPEATS or wasted > 2 * stage.tensor.nbytes:
            return f"{stage.tensor.name} would be computed {repeats:.1f} times over"
    return None
