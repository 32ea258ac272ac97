"""Elementwise work, with broadcasts and views: every element on its own."""

from collections.abc import Hashable

from fusedsl.errors import Refusal
from fusedsl.machine.facts import Execution, Target
from fusedsl.schedule import sizing
from fusedsl.schedule.tiling import Tiling
from fusedsl.segment.axes import Axis, stride_in
from fusedsl.segment.segment import Segment


def schedule(segment: Segment, target: Target) -> Tiling | Refusal:
    if segment.reduced:
        return Refusal("it has a reduction")
    if segment.independent != segment.axes:
        return Refusal("its results do not match element for element")
    if target.execution is Execution.VECTOR_LOOPS:
        tiles, sharing = sizing.vectors(segment, target, ()), []
    else:
        tiles = dict.fromkeys(segment.stages, sizing.block(segment.axes, target.tile_elements))
        sharing = _stencil_axes(segment)
    spans = sizing.cut_into_programs(segment, target, tiles[segment.stages[0]], {})
    tiling = sizing.group_programs(Tiling("pointwise", tiles, spans), segment, sharing)
    return sizing.checked(tiling, segment, target)


def _stencil_axes(segment: Segment) -> list[Axis]:
    """List the axes along which one array is read again a few steps further on."""
    starts: dict[Hashable, int] = {}
    axes = []
    for access in segment.transfers:
        start = access.offset.constant
        gap = abs(start - starts.setdefault((access.tensor, access.offset.terms), start))
        for axis in segment.axes:
            if gap and (step := stride_in(access, axis)) and 1 <= round(gap / step) < sizing.GROUP:
                axes.append(axis)
    return axes
