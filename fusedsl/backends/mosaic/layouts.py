"""Placements, in Mosaic's words."""

import functools
from typing import Any

from jax.experimental.pallas import mosaic_gpu as plgpu

from fusedsl.kernel.threads import THREAD_BITS, Fragment, Placement

_WARP_BITS = 2


@functools.cache
def layout_of(placements: tuple[Placement | Fragment, ...]) -> Any:
    """For a tile with one dimension for each placement."""
    if not placements:
        return plgpu.Layout.WG_SPLAT(())
    if threads := [placement for placement in placements if isinstance(placement, Placement)]:
        return _tiled(threads)
    absent = [fragment.value for fragment in Fragment if fragment not in placements]
    return plgpu.Layout.WGMMA.reduce(*absent) if absent else plgpu.Layout.WGMMA


def _tiled(placements: list[Placement]) -> Any:
    rank = len(placements)

    def covered(bits: int) -> tuple[int, ...]:
        """By the threads whose numbers have only so many bits."""
        return tuple(p.vector << sum(bit < bits for bit in p.bits) for p in placements)

    def dimension(bit: int) -> Any:
        owners = [axis for axis, placement in enumerate(placements) if bit in placement.bits]
        return owners[0] - (bit + 2) * rank if owners else plgpu.Replicated(2)

    # Each bit gets a tiled dimension of its own. Mosaic compares layouts by their spelling, and
    # only so is the layout that a reduction leaves spelled like that of the smaller tile.
    tiling = plgpu.Tiling(tuple(map(covered, range(THREAD_BITS, -1, -1))))
    dimensions = tuple(map(dimension, reversed(range(THREAD_BITS))))
    warps, lanes = dimensions[:_WARP_BITS], dimensions[_WARP_BITS:]
    loose: Any = plgpu.Layout.TILED(tiling, warps, lanes, -1, _check_canonical=False)
    exact = loose.to_mgpu().canonicalize()
    return plgpu.Layout.TILED(exact.tiling, exact.warp_dims, exact.lane_dims, exact.vector_dim)
