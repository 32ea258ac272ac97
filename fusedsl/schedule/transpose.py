"""Elementwise work on arrays that are contiguous along different axes: square tiles serve both."""

import math

from fusedsl.errors import Refusal
from fusedsl.schedule.sizing import block, checked, cut_into_programs, swizzled
from fusedsl.schedule.target import Target
from fusedsl.schedule.tiling import Lanes, Tile, Tiling, tile_count
from fusedsl.segment.axes import Axis, stride_in, touched_bytes
from fusedsl.segment.digits import Access
from fusedsl.segment.segment import Segment

LEAST_SHARE = 1 / 16  # of the traffic, for an access whose layout matters
# The side of a block of tiles, in elements. All its rows' pages stay in the TLB together.
BLOCK_SIDE = 256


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
    if target.has_scratch:
        tile: Tile = {across: (target.lanes,), along: (Lanes(target.lanes),)}
        blocks = {axis: min(BLOCK_SIDE // target.lanes, tile_count(axis, tile)) for axis in tile}
    else:
        side = 1 << math.isqrt(target.tile_elements).bit_length()  # whole cache lines both ways
        tile = block([along], side)
        tile |= block([across], side * side // tile[along][0])
        blocks = dict.fromkeys(tile, 1)
    whole_blocks: Tile = {axis: (tile[axis][0] * n,) for axis, n in blocks.items()}
    spans = cut_into_programs(segment, target, whole_blocks, {})
    spans = {
        axis: min(n * blocks.get(axis, 1), tile_count(axis, tile)) for axis, n in spans.items()
    }
    tiles = dict.fromkeys(segment.stages, tile)
    tiling = Tiling("transpose", tiles, spans, segment.axes, blocks)
    return checked(swizzled(tiling, segment, target, [along, across]), segment, target)


def _contiguous_axis(access: Access, segment: Segment) -> Axis | None:
    return next((axis for axis in reversed(segment.axes) if stride_in(access, axis) == 1), None)
