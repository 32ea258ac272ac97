"""Matching the loops of several nests: which of them are, in effect, the same axis.

The match is a heuristic, and nothing rests on it but speed. What is legal is tested afterwards.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from fusedsl.access.body import Body
from fusedsl.ir.index import FloorDiv, Index, Var
from fusedsl.ir.tensor import TensorView
from fusedsl.segment.digits import Access, Digits


@dataclass(eq=False)
class Axis:
    extent: int
    digits: dict[Body, list[Var]]  # what it is made of in each nest that has it, outermost first


def match_axes(digits: Digits, transfers: Sequence[Access]) -> list[Axis]:
    """The axes of a group of nests, with the one along which memory is most contiguous last."""
    axes = _paired_by_extent(_joined(_unified(digits), digits), digits)
    strides = _mean_log_strides(axes, transfers)
    return sorted(axes, key=lambda axis: -strides.get(axis, _log_stride_as_written(axis, digits)))


def _log_stride_as_written(axis: Axis, digits: Digits) -> float:
    """For an axis that moves through no memory: its stride if its nest's points were stored."""
    body, own = next(iter(axis.digits.items()))
    ordered = digits.of_body(body)
    return math.log2(math.prod(digit.extent for digit in ordered[ordered.index(own[-1]) + 1 :]))


def _unified(digits: Digits) -> list[Axis]:
    """Digits of different nests are one axis if they take the same steps through a tensor."""
    axis_of = {
        digit: Axis(digit.extent, {body: [digit]})
        for body in digits.bodies
        for digit in digits.of_body(body)
        if digit.extent > 1
    }
    written = {access.tensor for access in digits.accesses if access.is_write}
    first: dict[tuple[TensorView, int, int], Var] = {}
    # Where the evidence conflicts, a dependence counts for more than a shared input.
    for access in sorted(
        digits.accesses, key=lambda a: (a.tensor not in written, -a.tensor.nbytes)
    ):
        for digit, stride in access.offset.terms:
            if isinstance(digit, Var):
                kept = axis_of[first.setdefault((access.tensor, stride, digit.extent), digit)]
                gone = axis_of[digit]
                if kept.digits.keys().isdisjoint(gone.digits):
                    kept.digits |= gone.digits
                    axis_of.update({own[0]: kept for own in gone.digits.values()})
    return list(dict.fromkeys(axis_of.values()))


def _paired_by_extent(axes: list[Axis], digits: Digits) -> list[Axis]:
    """Nests that have no tensor in common can still share loops of equal length."""
    reduced = {digit for body in digits.bodies for digit in reduced_digits(body, digits)}

    def is_reduced(axis: Axis) -> bool:
        return any(own[0] in reduced for own in axis.digits.values())

    paired: list[Axis] = []
    for axis in axes:
        for other in paired:
            is_alike = other.extent == axis.extent and is_reduced(other) == is_reduced(axis)
            if is_alike and other.digits.keys().isdisjoint(axis.digits):
                other.digits |= axis.digits
                break
        else:
            paired.append(axis)
    return paired


def reduced_digits(body: Body, digits: Digits) -> set[Var]:
    return {digit for axis in body.reduced for digit in digits.of[body.variables[axis]]}


def _joined(axes: list[Axis], digits: Digits) -> list[Axis]:
    """Make one axis of two wherever every index treats them as one."""
    indices = {
        body: {index.substitute(digits.values) for index in _indices_of(body)}
        for body in digits.bodies
    }
    reduced = {digit for body in digits.bodies for digit in reduced_digits(body, digits)}

    def joins(outer: Axis, inner: Axis) -> bool:
        if outer is inner or outer.digits.keys() != inner.digits.keys():
            return False
        pairs = [(body, own[-1], inner.digits[body][0]) for body, own in outer.digits.items()]
        return all(
            (a in reduced) == (b in reduced) and _continues(indices[body], a, b)
            for body, a, b in pairs
        )

    while pair := next(((a, b) for a in axes for b in axes if joins(a, b)), None):
        outer, inner = pair
        outer.extent *= inner.extent
        outer.digits = {body: own + inner.digits[body] for body, own in outer.digits.items()}
        axes.remove(inner)
    return axes


def _indices_of(body: Body) -> Iterable[Index]:
    yield body.written
    yield from (read.offset for read in body.reads)
    reads = set(body.reads)
    yield from (index for node in body.nodes if node not in reads for index in node.indices)


def _continues(indices: Iterable[Index], outer: Var, inner: Var) -> bool:
    """Whether a step of `outer` always equals a whole turn of `inner`."""
    return all(
        index.coefficient(outer) == index.coefficient(inner) * inner.extent
        and _continues(
            (a.numerator for a, _ in index.terms if isinstance(a, FloorDiv)), outer, inner
        )
        for index in indices
    )


def _mean_log_strides(axes: Sequence[Axis], accesses: Sequence[Access]) -> dict[Axis, float]:
    """Weighted by the bytes that each access touches."""
    totals: dict[Axis, float] = defaultdict(float)
    weights: dict[Axis, float] = defaultdict(float)
    for access in accesses:
        weight = touched_bytes(access)
        for axis in axes:
            if stride := stride_in(access, axis):
                totals[axis] += weight * math.log2(stride)
                weights[axis] += weight
    return {axis: total / weights[axis] for axis, total in totals.items()}


def stride_in(access: Access, axis: Axis) -> int:
    """The first step that `axis` takes, and at least one. Zero if it never moves."""
    own, offset = axis.digits.get(access.body), access.offset
    if not own or own[-1] not in offset.leaves:
        return 0
    origin = dict.fromkeys(offset.leaves, 0)
    return max(abs(offset.evaluate(origin | {own[-1]: 1}) - offset.evaluate(origin)), 1)


def touched_bytes(access: Access) -> int:
    """At most; an index that comes from data counts once for each iteration."""
    leaves = access.offset.leaves
    reach = math.prod(leaf.extent for leaf in leaves)
    return min(reach, access.body.iterations, access.tensor.size) * access.tensor.dtype.itemsize
