"""Matrix products, with what feeds and follows them, one large tile at a time.

A product that is summed over in turn is never whole: its tiles stream through a loop that it
shares with those sums. Where some sums wait for others, a CPU runs that loop again, over a strip of
the product's tiles that it has kept in scratch.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from fusedsl.access.body import Body
from fusedsl.errors import Refusal
from fusedsl.ir.products import is_worth_recomputing
from fusedsl.schedule.blocks import Roles, sized
from fusedsl.schedule.target import Target
from fusedsl.schedule.tiling import Tiling
from fusedsl.segment.axes import Axis, stride_in, touched_bytes
from fusedsl.segment.segment import Segment

Axes = frozenset[Axis]


class _Product(NamedTuple):
    stage: Body
    rows: list[Axis]  # that only the left factor varies along
    columns: list[Axis]
    terms: list[Axis]

    @property
    def is_recomputed(self) -> bool:
        return is_worth_recomputing(*(math.prod(a.extent for a in axes) for axes in self[1:]))


def has_product(segment: Segment) -> bool:
    return any(_products(segment))


def schedule(segment: Segment, target: Target) -> Tiling | Refusal:
    products = list(_products(segment))
    tiled = _tiled_axes(products)
    if reason := _not_in_matrices(segment, products, tiled) or _out_of_step(segment):
        return Refusal(reason)
    roles = _roles(segment, products, tiled, target)
    if any(
        0 < len(set(roles.streams) & set(segment.axes_of(s))) < len(roles.streams)
        for s in segment.stages
    ):
        return Refusal("its products would stream along different axes")
    tiling = sized(segment, roles, target)
    if isinstance(tiling, Refusal):
        return tiling
    return replace(tiling, scheduler="chained_contraction" if roles.is_chain else "contraction")


def _axes_behind(segment: Segment, stage: Body, operands: Iterable[int]) -> Axes:
    """Those that some operands of a reduction may vary along."""
    variables = (v for n in operands for v in stage.variables_behind[stage.results[n]])
    digits = {digit for variable in variables for digit in segment.digits.of[variable]}
    return Axes(a for a in segment.axes_of(stage) if not digits.isdisjoint(a.digits[stage]))


def _products(segment: Segment) -> Iterator[_Product]:
    for stage in segment.stages:
        if stage.reduction and (sides := stage.reduction.monoid.sides):
            kept = segment.kept_by(stage)
            left, right = (_axes_behind(segment, stage, side) for side in sides)
            rows, columns = ([a for a in kept if a in own] for own in (left - right, right - left))
            terms = [axis for axis in segment.axes_of(stage) if axis not in kept]
            if rows and columns and terms:
                yield _Product(stage, rows, columns, terms)


def _tiled_axes(products: Sequence[_Product]) -> Axes:
    """One of each product's rows, columns and terms. Loops take the others, and the batch."""
    tiled: set[Axis] = set()
    for axes in (axes for product in products for axes in product[1:]):
        if tiled.isdisjoint(axes):
            tiled.add(max(reversed(axes), key=lambda axis: axis.extent))
    return Axes(tiled)


def _not_in_matrices(segment: Segment, products: Sequence[_Product], tiled: Axes) -> str | None:
    own = {product.stage: product for product in products}
    for stage in segment.stages:
        count = len(tiled.intersection(segment.axes_of(stage)))
        if stage in own:
            fits = count == 3 and all(len(tiled & set(axes)) == 1 for axes in own[stage][1:])
        elif stage.reduction and stage.reduction.monoid.sides:  # a factor is a mere vector
            used = segment.reduced_by[stage] | _axes_behind(
                segment, stage, range(len(stage.results))
            )
            fits = max(len(tiled & used), len(tiled.intersection(segment.kept_by(stage)))) <= 2
        else:
            fits = count <= 2 and stage.overwritten is None
        if not fits:
            return "its tiles would not all be matrices"
    return None


def _out_of_step(segment: Segment) -> str | None:
    for dependence in segment.dependences:
        if not dependence.aligned.issuperset(segment.kept_by(dependence.producer)):
            return "elements would move from one tile to another"
    return None


def _roles(segment: Segment, products: Sequence[_Product], tiled: Axes, target: Target) -> Roles:
    flowing = {
        axis
        for dependence in segment.dependences
        for axis in dependence.aligned & segment.reduced_by[dependence.consumer]
    }
    # Wherever a product is recomputed, its terms are summed in the same order.
    recomputed = {p.stage: p.terms for p in products if p.is_recomputed}
    # With scratch, a later loop along a side of such a product finds the tiles of an earlier one.
    in_strips = {a for stage in recomputed for a in segment.kept_by(stage) if target.has_scratch}
    whole = (segment.revisited - in_strips).union(*recomputed.values())
    inside = [axis for axis in segment.axes if axis not in segment.independent]
    streams = [axis for axis in inside if axis in flowing and axis not in whole]

    def summed_bytes(axis: Axis) -> int:
        return sum(s.tensor.nbytes for s in segment.stages if axis in segment.reduced_by[s])

    # What a loop sums over is live from its first turn to its last, so the most goes innermost.
    outer = sorted(segment.independent, key=lambda a: (summed_bytes(a), a in tiled))
    is_chain = any(axis in flowing for p in products for axis in (*p.rows, *p.columns))
    sides = [a for a in (*outer, *streams, *inside) if a in tiled]
    sides = [a for a in sides if a in products[0].rows or a in products[0].columns]
    if not is_chain:
        written = max((x for x in segment.transfers if x.is_write), key=touched_bytes)
        sides.sort(key=lambda axis: stride_in(written, axis) or math.inf)
    wants_length = target.has_scratch or is_chain  # else it is the columns, which may be few
    if wants_length and sides[0].extent < min(sides[1].extent, 2 * target.lanes):
        sides.reverse()
    return Roles(tiled, outer, streams, sides[0], is_chain, set(recomputed))
