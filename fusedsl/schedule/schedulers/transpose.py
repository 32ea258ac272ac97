"""Elementwise work on arrays that are contiguous along different axes: square tiles serve both."""

import math

from fusedsl.errors import Refusal
from fusedsl.machine.facts import Execution, Target
from fusedsl.schedule import sizing
from fusedsl.schedule.tiling import Lanes, Tile, Tiling, tile_count
from fusedsl.segment.axes import Access, Axis, stride_in, touched_bytes
from fusedsl.segment.segment import Segment

LEAST_SHARE = 1 / 16  # a guess: the layout of an access with less of the traffic does not matter
BLOCK_SIDE = 256  # elements; a guess at how many rows of a block of tiles stay in the TLB together


def schedule(segment: Segment, target: Target) -> Tiling | Refusal:
    if segment.reduced or segment.independent != segment.axes:
        return Refusal("it is not elementwise")
    large = [a for a in segment.transfers if touched_bytes(a) >= segment.bytes_moved * LEAST_SHARE]
    written = max((a for a in segment.transfers if a.is_write), key=touched_bytes)
    along = _contiguous_axis(written, segment)
    others = (_contiguous_axis(a, segment) for a in large if along and stride_in(a, along) > 1)
    across = next(filter(None, others), None)
    if along is None or across is None:
        return Refusal("its arrays are contiguous along the same axis")
    if min(along.extent, across.extent) < min(target.lanes, 8):
        return Refusal("one of the two axes is too short for a tile")
    if target.execution is Execution.VECTOR_LOOPS:
        tile: Tile = {across: (target.lanes,), along: (Lanes(target.lanes),)}
        blocks = {axis: min(BLOCK_SIDE // target.lanes, tile_count(axis, tile)) for axis in tile}
        sharing = []
    else:
        side = 1 << math.isqrt(target.tile_elements).bit_length()  # whole cache lines both ways
        tile = sizing.block([along], side)
        tile |= sizing.block([across], side * side // tile[along][0])
        blocks, sharing = dict.fromkeys(tile, 1), [along, across]
    spans = sizing.cut_blocks_into_programs(segment, target, tile, blocks, segment.cost)
    tiling = Tiling("transpose", dict.fromkeys(segment.stages, tile), spans, segment.axes, blocks)
    return sizing.checked(sizing.group_programs(tiling, segment, sharing), segment, target)


def _contiguous_axis(access: Access, segment: Segment) -> Axis | None:
    return next((axis for axis in reversed(segment.axes) if stride_in(access, axis) == 1), None)
