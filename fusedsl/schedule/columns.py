"""Reductions down columns: many independent ones side by side, a strip of them to a program."""

from collections.abc import Sequence

from fusedsl.access.body import Body
from fusedsl.errors import Refusal
from fusedsl.schedule.sizing import (
    block,
    checked,
    cut_into_programs,
    elements,
    is_second_step,
    vectors,
)
from fusedsl.schedule.target import Target
from fusedsl.schedule.tiling import Tile, Tiling
from fusedsl.segment.axes import Axis, touched_bytes
from fusedsl.segment.segment import Segment

WIDEST_STRIP = 2048  # elements; its accumulators stay in the first-level cache
NARROWEST_STRIP = 128  # elements; shorter runs waste what memory fetches ahead


def schedule(segment: Segment, target: Target) -> Tiling | Refusal:
    if not segment.reduced:
        return Refusal("it has no reduction")
    free = [axis for axis in segment.independent if axis not in segment.reduced]
    first = next(place for place, axis in enumerate(segment.axes) if axis not in free)
    outer, inside = segment.axes[:first], segment.axes[first:]
    columns = [axis for axis in inside if axis in free]
    if not columns:
        return Refusal("it has no independent columns")
    if target.has_scratch:
        tiles = vectors(segment, target, outer)
        strips = _strips(segment, target, tiles[segment.stages[0]], inside, columns)
        if isinstance(strips, Refusal):
            return strips
    else:
        tiles, strips = _blocks(segment, target, outer, columns), {}
    spans = cut_into_programs(segment, target, tiles[segment.stages[0]], strips)
    name = "outer_normalization" if segment.revisits else "outer_reduction"
    return checked(Tiling(name, tiles, spans, outer), segment, target)


def _strips(
    segment: Segment, target: Target, tile: Tile, inside: Sequence[Axis], columns: Sequence[Axis]
) -> dict[Axis, int] | Refusal:
    """The span of a program along each column axis."""
    across = inside[inside.index(columns[0]) :]
    width = WIDEST_STRIP
    if segment.revisits:  # a strip has to stay in cache until its last sweep
        column_bytes = sum(segment.traffic[tensor] for tensor in segment.inputs)
        for axis in [*segment.axes[: -len(inside)], *across]:
            column_bytes = -(-column_bytes // axis.extent)
        width = min(width, target.fast_memory // max(column_bytes, 1))
        if width < NARROWEST_STRIP and segment.cost > target.fast_memory:
            return Refusal(f"only {width} columns would stay in cache between their passes")
    spans = {}
    for axis in reversed(across):
        if axis in columns:
            step = elements({axis: tile.get(axis, ())})
            spans[axis] = max(1, -(-min(axis.extent, width) // step))
        width = max(1, width // axis.extent)
    return spans


def _blocks(
    segment: Segment, target: Target, outer: Sequence[Axis], columns: Sequence[Axis]
) -> dict[Body, Tile]:
    # A cache line wide: more strips need fewer partial results to make enough programs. A second
    # step has no third, so it finds its programs in narrower strips still.
    line = 4 * target.lanes // max(segment.transfers, key=touched_bytes).tensor.dtype.itemsize
    strip = block(columns, target.lanes // 4 if is_second_step(segment) else line)
    tiles = {}
    for stage in segment.stages:
        down = [a for a in segment.axes_of(stage) if a not in columns and a not in outer]
        tiles[stage] = block(down, target.tile_elements // elements(strip)) | strip
    first = tiles[segment.stages[0]]
    for axis in segment.independent:  # the grid may cut it, so all stages must tile it alike
        for tile in tiles.values():
            tile[axis] = first.get(axis, ())
    several = block(outer, max(1, target.tile_elements // max(map(elements, tiles.values()))))
    return {stage: tile | several for stage, tile in tiles.items()}
