"""The sizes of a contraction's tiles and programs."""

from __future__ import annotations

import math
from collections.abc import Sequence, Set
from dataclasses import replace
from typing import NamedTuple

from fusedsl.access.body import Body
from fusedsl.errors import Refusal
from fusedsl.ir.products import LONGEST_RECOMPUTED
from fusedsl.schedule.footprint import dots_of, overflows, suits_tensor_cores
from fusedsl.schedule.sizing import PARTIALS_SHARE, power_of_two_above
from fusedsl.schedule.target import TENSOR_ROWS, Target
from fusedsl.schedule.tiling import Tile, Tiling
from fusedsl.segment.axes import Axis
from fusedsl.segment.segment import Segment


class Roles(NamedTuple):
    tiled: Set[Axis]
    outer: Sequence[Axis]  # the independent axes, in the order of their loops
    streams: Sequence[Axis]  # their loops come next, and are shared by the stages that have them
    leading: Axis  # a side of the first product: on a CPU, vectors lie along it
    is_chain: bool  # whether a side of a product is summed over
    recomputed: Set[Body]  # products that may be, whose terms are tiled by their number alone


class _Limits(NamedTuple):
    """The most that a tile covers."""

    leading: int
    other: int  # side of a product
    terms: int
    whole: int  # of an axis that has to fit in one tile

    def terms_of(self, axis: Axis) -> int:
        """With no loop over them, a factor is read once for all tiles of the other."""
        return 2 * self.terms if axis.extent <= 2 * self.terms else self.terms


def _limits(segment: Segment, target: Target, roles: Roles) -> _Limits:
    side = power_of_two_above(math.isqrt(target.fast_memory // 16) + 1) // 2
    if not target.has_scratch:
        return _limits_on_gpu(segment, roles, side)
    side, panel = min(side, 256), min(side, 128)  # a panel of terms fits the first-level cache
    # Tiles that overflow the cache are a price worth paying only to keep a product out of memory.
    whole = LONGEST_RECOMPUTED if roles.recomputed else 1024
    if roles.is_chain:  # long factors take longer to pack, so each serves a longer tile
        terms = (axis.extent for stage in roles.recomputed for axis in segment.reduced_by[stage])
        return _Limits(side if max(terms, default=0) > panel else panel, panel, panel, whole)
    return _Limits(2 * side, side, panel, whole)


def _limits_on_gpu(segment: Segment, roles: Roles, side: int) -> _Limits:
    dots = dots_of(segment).values()
    # A turn reads whole cache lines. What is recomputed must not depend on its neighbours' types.
    terms = _LINE_ON_GPU // (2 if roles.recomputed else max(dot.dtype.itemsize for dot in dots))
    side *= 1 if roles.is_chain else 2
    return _Limits(side, side, terms, 256)


_MOST_CROSSWISE_TILES = 8  # that may each leave partial sums, to save a small problem a kernel
_SHORTEST_ON_GPU = 16  # side that tensor cores take
_LINE_ON_GPU = 128  # bytes
_SMALLEST_SIDE = 64  # that is worth having for the sake of more programs


def sized(segment: Segment, roles: Roles, target: Target) -> Tiling | Refusal:
    limits = _limits(segment, target, roles)
    tiling = _tiling(segment, roles, target, limits)
    while _is_short_of_programs(segment, tiling, target) and limits.leading > _SMALLEST_SIDE:
        half = max(limits.leading // 2, _SMALLEST_SIDE)
        limits = limits._replace(
            leading=half, other=min(limits.other, max(half, limits.other // 2))
        )
        tiling = _tiling(segment, roles, target, limits)
    if not target.has_scratch:
        tiling = _on_chip(segment, roles, target, limits)
    reason = _obstacle(segment, roles, tiling, target) if len(segment.stages) > 1 else None
    return Refusal(reason) if reason else tiling


def _on_chip(segment: Segment, roles: Roles, target: Target, limits: _Limits) -> Tiling:
    """The largest tiles that fit, with enough rows for a warpgroup's tensor cores if possible."""

    def halves(side: int) -> list[int]:
        return [side >> n for n in range(max(1, (side // _SHORTEST_ON_GPU).bit_length()))]

    def rows(x: _Limits) -> int:
        return x.leading if roles.is_chain else x.other

    def merit(x: _Limits) -> tuple[int, ...]:
        return min(rows(x), TENSOR_ROWS), x.leading * x.other, min(x.leading, x.other), x.leading

    others = halves(limits.other)
    rounds = all(suits_tensor_cores(x.dtype, x.precision) for x in dots_of(segment).values())
    if roles.recomputed and not rounds:  # then a thread holds all the terms of its factors
        others = halves(min(limits.other, TENSOR_ROWS // 2))
    choices = (limits._replace(leading=a, other=b) for a in halves(limits.leading) for b in others)
    for choice in sorted(choices, key=merit, reverse=True):
        tiling = _tiling(segment, roles, target, choice, held=4 * limits.other)
        warpgroups = min(-(-rows(choice) // TENSOR_ROWS), target.warpgroups)
        if not overflows(segment, tiling, warpgroups, target):
            break
    return tiling


def _tiling(
    segment: Segment, roles: Roles, target: Target, limits: _Limits, held: int | None = None
) -> Tiling:
    """`held` is the longest side of a recomputed product that may have to fit in one tile."""
    held = min(limits.whole, held or 4 * limits.other)

    def most(stage: Body, axis: Axis) -> int:
        is_looped = axis in roles.outer or axis in roles.streams
        is_kept = any(axis in segment.kept_by(other) for other in segment.stages)
        if is_looped and is_kept:
            return limits.leading if axis is roles.leading else limits.other
        is_read = any(d.consumer is stage and axis in d.aligned for d in segment.dependences)
        is_summed = axis in segment.reduced_by[stage] and not is_read
        if is_looped or is_summed:
            return limits.terms_of(axis)
        is_side = any(axis in segment.kept_by(product) for product in roles.recomputed)
        return held if is_side and roles.is_chain else limits.whole

    tiles: dict[Body, Tile] = {
        stage: {
            axis: (_side(axis.extent, most(stage, axis), target),)
            for axis in segment.axes_of(stage)
            if axis in roles.tiled
        }
        for stage in segment.stages
    }
    order = [
        a for a in dict.fromkeys([*roles.outer, *roles.streams, *segment.axes]) if a in roles.tiled
    ]
    if target.has_scratch or not roles.is_chain:
        order.sort(key=lambda axis: axis is roles.leading)
    tiling = Tiling("", tiles, {}, roles.outer, streams=roles.streams, matrix_axes=order)
    return replace(tiling, spans=_spans(segment, roles, tiling, target))


def _side(extent: int, most: int, target: Target) -> int:
    if not target.has_scratch:
        return min(max(power_of_two_above(extent), _SHORTEST_ON_GPU), most)
    if extent < target.lanes:
        return power_of_two_above(extent)
    even = -(-extent // -(-extent // most))
    return even + -even % target.lanes


def _spans(segment: Segment, roles: Roles, tiling: Tiling, target: Target) -> dict[Axis, int]:
    counts = {axis: tiling.tile_count(segment.stages[0], axis) for axis in roles.outer}
    free = [axis for axis in roles.outer if axis not in segment.reduced]
    programs, spans = math.prod(counts[axis] for axis in free), dict(counts)
    together = (
        math.ceil(target.program_bytes * programs / segment.cost) if target.has_scratch else 1
    )
    for axis in reversed(free):
        spans[axis] = min(together, counts[axis])
        together = -(-together // spans[axis])
    summed = next((a for a in roles.outer if a in segment.reduced and counts[a] > 1), None)
    if summed is not None:
        pieces = min(counts[summed], _pieces(segment, summed, programs, target))
        spans[summed] = -(-counts[summed] // pieces)
    return spans


def _pieces(segment: Segment, axis: Axis, programs: int, target: Target) -> int:
    """Into which a sum is cut. Each leaves partial sums for a second kernel."""
    is_kept = any(axis in segment.kept_by(stage) for stage in segment.stages)
    if programs >= _enough(target) or not (is_kept or axis.extent > LONGEST_RECOMPUTED):
        return 1
    partials = sum(s.tensor.nbytes for s in segment.stages if axis in segment.reduced_by[s])
    share = segment.bytes_moved / partials
    wanted = max(-(-2 * target.processors // programs), share * PARTIALS_SHARE)
    return max(1, int(min(wanted, 2 * share, segment.cost / _least_cost(target) / programs)))


def _enough(target: Target) -> int:
    """Programs, which may differ in length."""
    return 2 * target.processors - 2 if target.has_scratch else target.processors // 2


def _least_cost(target: Target) -> int:
    """Of a program, for a second kernel to be worth its start."""
    return 4 * target.launch_bytes if target.has_scratch else target.launch_bytes


def _is_short_of_programs(segment: Segment, tiling: Tiling, target: Target) -> bool:
    return tiling.programs < _enough(target) and segment.cost / tiling.programs > _least_cost(
        target
    )


def _obstacle(segment: Segment, roles: Roles, tiling: Tiling, target: Target) -> str | None:
    shared = {*roles.outer, *roles.streams}
    for stage in segment.stages:
        own = set(segment.kept_by(stage)) - shared
        if target.has_scratch and all(d.producer is not stage for d in segment.dependences):
            own &= roles.tiled  # Its accumulator has a tile for each turn of any other loop.
        if any(tiling.tile_count(stage, axis) > 1 for axis in own):
            return "one tile cannot hold all of an axis that only some of its products have"
    for d in segment.dependences:
        if any(
            tiling.tiles[d.producer].get(a) != tiling.tiles[d.consumer].get(a) for a in d.aligned
        ):
            return "elements would move from one tile to another"
    limits = _limits(segment, target, roles)
    for stage in roles.recomputed:
        for axis in segment.reduced_by[stage] & roles.tiled:
            if tiling.tiles[stage][axis] != (_side(axis.extent, limits.terms_of(axis), target),):
                return "a product would be summed in another order than where it is recomputed"
    spanning = [s for s in segment.stages if _outlives_a_loop(segment, roles, tiling, s)]
    if not target.has_scratch and (spanning or _leaves_sums_for_each_tile(segment, roles, tiling)):
        return f"sums along both sides of a product need scratch, and {target.name} has none"
    if sum(s.tensor.nbytes for s in spanning) > target.fast_memory // 2 and not roles.recomputed:
        return "sums along both sides of a product would not stay in cache"
    if reason := _against_a_second_pass(segment, roles, tiling, target, spanning):
        return reason
    can_be_cut = roles.streams or any(
        a.extent > LONGEST_RECOMPUTED for a in segment.reduced - shared
    )
    if (
        can_be_cut
        and 2 * tiling.programs < _enough(target) + 1
        and _is_short_of_programs(segment, tiling, target)
    ):
        return f"it makes {tiling.programs} programs for {target.processors} processors"
    return None


def _against_a_second_pass(
    segment: Segment, roles: Roles, tiling: Tiling, target: Target, spanning: Sequence[Body]
) -> str | None:
    """Says why a program should not keep strips of tiles for a later pass along its streams."""
    passes = segment.passes_along(roles.streams)
    if not any(passes[s] for s in segment.stages if any(s in a.digits for a in roles.streams)):
        return None
    kept = {d.producer for d in segment.dependences if passes[d.producer] < passes[d.consumer]}
    if not (products := kept & roles.recomputed):
        return "a second pass along a product would reuse none of its tiles"
    strips, sums = (sum(_bytes_held(segment, tiling, s) for s in own) for own in (kept, spanning))
    scratch = (strips + sums) * min(tiling.programs, target.processors)
    spared = sum(stage.tensor.nbytes for stage in products)
    if strips > target.fast_memory and scratch > min(spared / 4, 4 * segment.bytes_moved):
        return "the tiles that it would keep for a second pass take too much memory"
    return None


def _bytes_held(segment: Segment, tiling: Tiling, stage: Body) -> int:
    """Measures the results of `stage` that belong to one turn of the outer loops."""
    tile = tiling.tiles[stage]
    return stage.tensor.dtype.itemsize * math.prod(
        math.prod(tile.get(axis, ())) if axis in tiling.outer else axis.extent
        for axis in segment.kept_by(stage)
    )


def _leaves_sums_for_each_tile(segment: Segment, roles: Roles, tiling: Tiling) -> bool:
    """Tells whether sums along both sides of a large product would leave many partial sums.

    Those grow like the product. Attention's row term would, beside the gradient of its values.
    """
    sides = {axis for product in roles.recomputed for axis in segment.kept_by(product)}
    summed = [axis for axis in roles.outer if axis in sides & segment.reduced & roles.tiled]
    counts = [tiling.tile_count(segment.stages[0], axis) for axis in summed]
    return len(counts) > 1 and min(counts) > _MOST_CROSSWISE_TILES


def _outlives_a_loop(segment: Segment, roles: Roles, tiling: Tiling, stage: Body) -> bool:
    """Whether its accumulator has a tile for each turn of an inner loop."""
    own = [a for a in (*roles.outer, *roles.streams) if stage in a.digits]
    is_summed = [a in segment.reduced_by[stage] for a in own if tiling.serial_count(stage, a) > 1]
    return is_summed != sorted(is_summed)
