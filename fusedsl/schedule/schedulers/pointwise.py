"""Elementwise work, with broadcasts and views: every element on its own."""

import math

from fusedsl.errors import Refusal
from fusedsl.machine.facts import Execution, Target
from fusedsl.schedule import sizing
from fusedsl.schedule.tiling import Tiling
from fusedsl.segment.segment import Segment


def schedule(segment: Segment, target: Target) -> Tiling | Refusal:
    if segment.reduced:
        return Refusal("it has a reduction")
    if segment.independent != segment.axes:
        return Refusal("its results do not match element for element")
    if target.execution is Execution.VECTOR_LOOPS:
        tiles, sharing = sizing.vectors(segment, target, ()), []
    else:
        tiles = dict.fromkeys(
            segment.stages, sizing.block(segment.axes, _tile_elements(segment, target))
        )
        sharing = sizing.stencil_axes(segment)
    spans = sizing.cut_into_programs(segment, target, tiles[segment.stages[0]], {})
    tiling = sizing.group_programs(Tiling("pointwise", tiles, spans), segment, sharing)
    return sizing.checked(tiling, segment, target)


def _tile_elements(segment: Segment, target: Target) -> int:
    """Double the tile where programs are plenty: a thread pays once for addresses and scalars."""
    programs = math.prod(axis.extent for axis in segment.axes) // (2 * target.tile_elements)
    are_plenty = programs >= target.programs_per_processor * target.processors
    return target.tile_elements * (2 if are_plenty else 1)
