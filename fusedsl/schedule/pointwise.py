"""Elementwise work, with broadcasts and views: every element on its own."""

from fusedsl.errors import Refusal
from fusedsl.schedule.sizing import block, checked, cut_into_programs, vectors
from fusedsl.schedule.target import Target
from fusedsl.schedule.tiling import Tiling
from fusedsl.segment.segment import Segment


def schedule(segment: Segment, target: Target) -> Tiling | Refusal:
    if segment.reduced:
        return Refusal("it has a reduction")
    if segment.independent != segment.axes:
        return Refusal("its results do not match element for element")
    if target.has_scratch:
        tiles = vectors(segment, target, ())
    else:
        tiles = dict.fromkeys(segment.stages, block(segment.axes, target.tile_elements))
    spans = cut_into_programs(segment, target, tiles[segment.stages[0]], {})
    return checked(Tiling("pointwise", tiles, spans), segment, target)
