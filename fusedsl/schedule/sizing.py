"""Choices that schedulers share: the sizes of tiles and programs, and whether they fit."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from fusedsl.access.body import Body
from fusedsl.errors import Refusal
from fusedsl.ir.dtypes import widened
from fusedsl.ir.monoids import Resumed
from fusedsl.schedule.target import PAGE_BYTES, Target
from fusedsl.schedule.tiling import Lanes, Tile, Tiling, tile_count
from fusedsl.segment.axes import Axis, stride_in, touched_bytes
from fusedsl.segment.segment import Dependence, Segment

PROGRAMS_PER_PROCESSOR = 8  # so that the last ones to finish leave little idle
PARTIALS_SHARE = 1 / 24  # of a kernel's traffic, at most, for the states of its grid reductions
BUSY_SHARE = 3 / 4  # of a GPU's processors, which can keep its memory busy
GROUP = 8  # programs along an outer axis that start together, if they share data
HEAVY_BODY = 48  # operations; beyond it, unrolling costs registers and compile time for nothing


def power_of_two_above(extent: int) -> int:
    return 1 << (extent - 1).bit_length()


def elements(tile: Tile) -> int:
    return math.prod(size for sizes in tile.values() for size in sizes)


def block(axes: Sequence[Axis], budget: int) -> Tile:
    """A tile of up to `budget` elements over `axes`, filled from the last, with little padding."""
    tile: Tile = {}
    for axis in reversed(axes):
        size = min(power_of_two_above(axis.extent), budget)
        while size > 32 and -axis.extent % size > axis.extent / 4:
            size //= 2
        if size > 1:
            tile[axis] = (size,)
            budget //= size
    return tile


def _lanes(axis: Axis, most: int) -> Lanes:
    return Lanes(min(power_of_two_above(axis.extent), most))


def _innermost_vector(segment: Segment, target: Target) -> Tile:
    """Along the most contiguous axis, and on into the next if that one fills only part of it."""
    if not segment.axes:
        return {}
    last = segment.axes[-1]
    lanes = _lanes(last, target.lanes)
    if lanes == last.extent < target.lanes and len(segment.axes) > 1:
        before = segment.axes[-2]
        heaviest = max(segment.transfers, key=touched_bytes)
        if stride_in(heaviest, before) == lanes and stride_in(heaviest, last) == 1:
            return {before: (_lanes(before, target.lanes // lanes),), last: (lanes,)}
    return {last: (lanes,)}


def vectors(segment: Segment, target: Target, outer: Sequence[Axis]) -> dict[Body, Tile]:
    """A vector along each sweep's most contiguous axis; a few of them to a reduction's step."""
    sweeps: dict[object, list[Body]] = {}
    for stage in segment.stages:
        sweeps.setdefault(segment.sweeps[stage], []).append(stage)
    # Where the grid or a shared loop runs over an axis, all stages must tile it alike.
    fixed = set(outer) if len(sweeps) == 1 else {*outer, *segment.independent}
    common, tiles = _innermost_vector(segment, target), {}
    for stages in sweeps.values():
        axes = segment.axes_of(stages[0])
        tile = {axis: lanes for axis, lanes in common.items() if axis in axes}
        if axes and axes[-1] not in fixed and len(tile) < 2:
            tile = {a: n for a, n in tile.items() if a in fixed}
            tile[axes[-1]] = (_lanes(axes[-1], target.lanes // elements(tile)),)
        reduced = [
            a for a in axes if a not in fixed and any(a in segment.reduced_by[s] for s in stages)
        ]
        if unrollable := [axis for axis in reduced if tile_count(axis, tile) > 1]:
            axis = unrollable[-1]
            is_heavy = max(stage.operations for stage in stages) > HEAVY_BODY
            copies = _copies(segment, axis, tile, target) // (1 + is_heavy)
            copies = max(1, min(copies, tile_count(axis, tile)))
            tile[axis] = (copies, *tile.get(axis, ()))
        tiles.update(dict.fromkeys(stages, tile))
    return tiles


def _copies(segment: Segment, axis: Axis, tile: Tile, target: Target) -> int:
    """Rows in different pages are fetched at once. Within one page they confuse the prefetcher."""
    heaviest = max(segment.transfers, key=touched_bytes)
    usual, stride = target.tile_elements // target.lanes, stride_in(heaviest, axis)
    if axis in tile or stride <= target.lanes or touched_bytes(heaviest) <= target.fast_memory:
        return usual
    apart = stride * heaviest.tensor.dtype.itemsize
    return (
        2 * usual if apart >= PAGE_BYTES // 2 else usual // 2 if apart < PAGE_BYTES // 4 else usual
    )


def programs_for(cost: float, target: Target) -> int:
    most = target.processors * PROGRAMS_PER_PROCESSOR if target.processors > 1 else 1
    return max(1, min(int(cost / target.program_bytes), most))


def cut_into_programs(
    segment: Segment,
    target: Target,
    tile: Tile,
    fixed: Mapping[Axis, int],
    cost: float | None = None,
) -> dict[Axis, int]:
    """The span of a program along each independent axis. `fixed` has those already chosen."""
    spans = dict(fixed)
    programs = math.prod(-(-tile_count(axis, tile) // span) for axis, span in spans.items())
    wanted = programs_for(cost or segment.cost, target)
    free = [axis for axis in segment.independent if axis not in fixed]
    for axis in sorted(free, key=lambda axis: axis in segment.reduced):
        count = tile_count(axis, tile)
        pieces = min(count, -(-wanted // programs))
        if axis in segment.reduced:  # cutting it takes a second kernel
            is_busy = programs >= min(wanted, 2 * target.processors)
            affordable = _affordable_pieces(segment, axis)
            if not target.has_scratch:  # idle processors would cost more than a few more partials
                affordable = min(
                    max(affordable // 2, target.processors // programs), affordable * 4
                )
            pieces = 1 if is_busy or is_second_step(segment) else max(1, min(pieces, affordable))
        elif not target.has_scratch:
            pieces = count
        spans[axis] = -(-count // pieces)
        if not target.has_scratch and pieces > 1:  # it divides the usual extents, so no masks
            spans[axis] = min(power_of_two_above(spans[axis]), count)
        programs *= -(-count // spans[axis])
    return spans


def swizzled(tiling: Tiling, segment: Segment, target: Target, sharing: Sequence[Axis]) -> Tiling:
    """Start programs in groups down the outermost axis along which they share cache lines.

    In row-major order a whole row of programs lies between two such neighbours.
    """
    cut = [axis for axis in segment.axes if axis in tiling.cut_axes]
    for axis in () if target.has_scratch else cut[:-1]:
        if axis in sharing and tiling.tile_count(segment.stages[0], axis) >= 2 * GROUP:
            return replace(tiling, groups={axis: GROUP})
    return tiling


def is_second_step(segment: Segment) -> bool:
    return any(s.reduction and isinstance(s.reduction.monoid, Resumed) for s in segment.stages)


def _affordable_pieces(segment: Segment, axis: Axis) -> int:
    partials = sum(
        s.tensor.size * _state_bytes(s) for s in segment.stages if axis in segment.reduced_by[s]
    )
    work = max(segment.bytes_moved, *(stage.iterations for stage in segment.stages))
    return max(1, int(work * PARTIALS_SHARE / partials))


def _state_bytes(stage: Body) -> int:
    if stage.reduction is None:
        return stage.tensor.dtype.itemsize
    return sum(widened(dtype).itemsize for _, dtype in stage.reduction.monoid.identity)


def checked(tiling: Tiling, segment: Segment, target: Target) -> Tiling | Refusal:
    """`tiling`, unless the target cannot run it or separate kernels would be faster."""
    if len(segment.stages) == 1:
        return tiling
    enough = target.processors if target.has_scratch else target.processors * BUSY_SHARE
    if tiling.programs < enough and segment.cost / tiling.programs > target.fast_memory:
        return Refusal(f"it makes {tiling.programs} programs for {target.processors} processors")
    kept = _kept_between_iterations(tiling, segment)
    if not target.has_scratch:
        if not all(_stays_in_place(d, tiling, segment) for d in segment.dependences):
            return Refusal(f"elements would move within a tile, and {target.name} has no scratch")
        if any(tiling.serial_count(stage, axis) > 1 for stage, axes in kept for axis in axes):
            return Refusal(f"what is kept between loops exceeds a tile on {target.name}")
        return tiling
    needed = sum(
        _state_bytes(stage) * math.prod(_covered(tiling, stage, axis) for axis in axes)
        for stage, axes in kept
    )
    if needed > target.fast_memory // 2:
        return Refusal(
            f"it keeps {needed:,} bytes and {target.name} holds {target.fast_memory // 2:,}"
        )
    return tiling


def _stays_in_place(dependence: Dependence, tiling: Tiling, segment: Segment) -> bool:
    made, read = tiling.tiles[dependence.producer], tiling.tiles[dependence.consumer]
    return all(
        axis in dependence.aligned and made.get(axis, ()) == read.get(axis, ())
        for axis in segment.kept_by(dependence.producer)
    )


def _covered(tiling: Tiling, stage: Body, axis: Axis) -> int:
    return tiling.serial_count(stage, axis) * math.prod(tiling.tiles[stage].get(axis, ()))


def _kept_between_iterations(tiling: Tiling, segment: Segment) -> list[tuple[Body, list[Axis]]]:
    """The accumulators, and the values that a later sweep reads, each with the axes it spans."""
    kept = []
    for stage in segment.stages:
        if reduced := segment.reduced_by[stage]:
            loops = sorted(segment.axes_of(stage), key=lambda axis: axis not in tiling.outer)
            inside = loops[min(map(loops.index, reduced)) :]
            kept.append((stage, [axis for axis in inside if axis not in reduced]))
    later = (
        d for d in segment.dependences if segment.sweeps[d.producer] != segment.sweeps[d.consumer]
    )
    for stage in dict.fromkeys(dependence.producer for dependence in later):
        kept.append((stage, [axis for axis in segment.kept_by(stage) if axis not in tiling.outer]))
    return kept


def leading_axes(segment: Segment) -> list[Axis]:
    """The independent axes that lie outside all others in memory, short of the innermost."""
    leading = []
    for axis in segment.axes[:-1]:
        if axis not in segment.independent:
            break
        leading.append(axis)
    return leading
