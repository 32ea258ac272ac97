"""Elementwise work, with broadcasts and views: every element on its own."""

from collections.abc import Hashable

from fusedsl.errors import Refusal
from fusedsl.schedule.sizing import GROUP, block, checked, cut_into_programs, swizzled, vectors
from fusedsl.schedule.target import Target
from fusedsl.schedule.tiling import Tiling
from fusedsl.segment.axes import Axis, stride_in
from fusedsl.segment.digits import Access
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
    tiling = swizzled(Tiling("pointwise", tiles, spans), segment, target, _stencil_axes(segment))
    return checked(tiling, segment, target)


def _stencil_axes(segment: Segment) -> list[Axis]:
    """Those along which one array is read again a few steps further on."""
    first: dict[Hashable, Access] = {}
    axes = []
    for access in segment.transfers:
        other = first.setdefault((access.tensor, access.offset.terms), access)
        gap = abs(access.offset.constant - other.offset.constant)
        for axis in segment.axes if gap else ():
            if (stride := stride_in(access, axis)) and 1 <= round(gap / stride) < GROUP:
                axes.append(axis)
    return axes
