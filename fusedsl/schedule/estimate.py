"""The work of a segment under a tiling, by which the schedulers compete.

It counts vector instructions. For a batch of 3-by-3 matmuls on 16 lanes, the matmul scheduler pads
each to 4 x 4 x 4 and fills 4 lanes, while `short_rows` gives each lane a matrix and fills them all.
"""

import math
from collections.abc import Sequence

from fusedsl.analysis.body import Body
from fusedsl.machine.cost import Work
from fusedsl.machine.facts import Target
from fusedsl.schedule.tiling import Tiling
from fusedsl.segment.axes import Axis, stride_in
from fusedsl.segment.segment import Segment

PACKING = 2  # more instructions for each vector of a matmul's tiles: a store and a second load


def estimate_work(segment: Segment, tiling: Tiling, target: Target) -> Work:
    """Estimate the work of the kernel that `tiling` makes of `segment`."""
    tiled = tiling.anchors or segment
    instructions = sum(_count_instructions(tiled, s, tiling, target) for s in tiled.stages)
    operations = instructions * target.lanes + tiling.window_operations  # masked lanes count too
    return Work(segment.bytes_moved, operations, programs=tiling.programs)


def _count_instructions(segment: Segment, stage: Body, tiling: Tiling, target: Target) -> float:
    """Count the vector instructions of `stage`: arithmetic, loads, stores and shuffles."""
    loops, along = segment.axes_of(stage), tiling.lane_axes(stage)
    lanes = min(math.prod(tiling.tiles[stage][axis][-1] for axis in along), target.lanes)
    shuffles = math.log2(lanes)  # to transpose a vector, or to reduce it

    def vectors(axes: Sequence[Axis]) -> float:
        """Count the vectors that cover `axes`, padding included."""
        covered = (tiling.tile_count(stage, a) * tiling.tile_side(stage, a) for a in axes)
        return math.prod(covered) / (1 if set(along).isdisjoint(axes) else lanes)

    # A matmul's prologue runs on its operands, so only the multiply-add is done M x N x K times.
    is_matmul = bool(tiling.matrix_axes) and len(tiling.tiles[stage]) == 3
    count = vectors(loops) * (1 if is_matmul else stage.operations)
    if not segment.reduced_by[stage].isdisjoint(along):
        count += vectors(segment.kept_by(stage)) * 2 * shuffles
    for access in (access for access in segment.sub_axes.accesses if access.body is stage):
        stride, each = tiling.lane_stride(access), 1.0
        if is_matmul:  # the operand that is read scalar by scalar is still packed in vectors
            each += PACKING if stride else PACKING / lanes
        if stride > 1:  # unless the tile has the elements between, it gathers
            has_between = any(stride_in(access, axis) == 1 for axis in tiling.tiles[stage])
            each += shuffles if has_between else lanes
        moving = [axis for axis in loops if stride_in(access, axis)]
        rereads = math.prod(tiling.tile_count(stage, a) for a in loops if a not in moving)
        count += vectors(moving) * each * (1 if access.is_write else rereads)
    return count
