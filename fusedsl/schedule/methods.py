"""Schedules by hand: the methods that add steps to a Fusion."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from fusedsl.errors import FusionError
from fusedsl.ir.domain import TensorDomain
from fusedsl.ir.fusion import Fusion, ScheduleStep
from fusedsl.ir.tensor import TensorView
from fusedsl.schedule.nests import Nests
from fusedsl.schedule.steps import apply_steps, text_of, well_formed


def nests_of(fusion: Fusion) -> Nests:
    """Apply the Fusion's schedule, from fresh domains."""
    for statement in list(fusion.container):
        statement.forget_schedule()
    return apply_steps(map(well_formed, fusion.schedule), fusion)


def extend_schedule(fusion: Fusion, steps: Iterable[ScheduleStep]) -> None:
    """Append all of `steps` to the schedule, or none if one is illegal."""
    before = fusion.schedule
    try:
        fusion.set_schedule([*before, *steps])
    except FusionError:
        fusion.set_schedule(before)
        raise


def _integer(value: Any) -> Any:
    """Convert `value` to an int. Anything else becomes text, for the step to refuse."""
    try:
        return operator.index(value)
    except TypeError:
        return repr(value)


class Loops:
    """The scheduling methods of a TensorView or an Intermediate. An `axis` counts its loops."""

    fusion: Fusion
    name: str

    @property
    def domain(self) -> TensorDomain:
        raise NotImplementedError

    def stage(self) -> Self:
        """Compute it in a nest of its own, instead of wherever it is read."""
        return _add(self, "stage")

    def split(self, axis: int, factor: int, inner: bool = True) -> Self:
        """Make two loops of one. The inner has `factor` iterations, or else the outer."""
        return _add(self, "split", _axis(self, axis), _integer(factor), inner)

    def merge(self, axis: int) -> Self:
        """Make one loop of `axis` and the one after it."""
        return _add(self, "merge", _axis(self, axis))

    def swizzle(self, axis: int, kind: str = "cyclic") -> Self:
        """Visit the points of `axis` and the one after it in another order."""
        return _add(self, "swizzle", _axis(self, axis), kind)

    def reorder(self, order: Sequence[int] | Mapping[int, int]) -> Self:
        """Permute the loops, given the old axes in their new order or a map from old to new."""
        if not isinstance(order, Iterable):
            raise FusionError(f"reorder takes a list of axes or a dict of moves, not {order!r}")
        axes = [_axis(self, axis) for axis in order]
        if isinstance(order, Mapping):
            moved = {_axis(self, new): old for old, new in zip(axes, order.values(), strict=True)}
            places = range(len(self.domain.leaf))
            others = iter(axis for axis in places if axis not in axes)
            axes = [moved[place] if place in moved else next(others, None) for place in places]
        return _add(self, "reorder", tuple(axes))

    def parallelize(self, axis: int, kind: str) -> Self:
        """Make the loop `axis` of this kind: "grid", "serial", "unroll" or "vectorize"."""
        return _add(self, "parallelize", _axis(self, axis), kind)

    def compute_at(self, consumer: Loops, depth: int) -> Self:
        """Inside the first `depth` loops of `consumer`, compute what an iteration reads."""
        return _add(self, "compute_at", _name_beside(self, consumer), _depth(consumer, depth))

    def compute_with(self, other: Loops, depth: int) -> Self:
        """Run its own first `depth` loops together with those of `other`, which must be alike."""
        return _add(self, "compute_with", _name_beside(self, other), _depth(other, depth))

    def cache_after(self) -> Intermediate:
        """Add and return a copy that all its readers read instead."""
        return _find_intermediate(_add(self, "cache_after"), "after")

    def cache_before(self) -> Intermediate:
        """Add and return a tensor that does its work, and of which it becomes a copy."""
        return _find_intermediate(_add(self, "cache_before"), "before")

    def rfactor(self, axes: int | Sequence[int]) -> Intermediate:
        """Add and return a reduction over just these loops, whose results it then reduces."""
        chosen = tuple(_axis(self, axis) for axis in np.ravel(np.asarray(axes, object)))
        return _find_intermediate(_add(self, "rfactor", chosen), "partial")

    def spread_transforms(self) -> Self:
        """Give its loops to every nest that has no transforms yet, as far as their axes match."""
        nests = nests_of(_add(self, "stage").fusion)
        from fusedsl.schedule.spreading import spread_steps  # networkx is slow to import

        extend_schedule(self.fusion, spread_steps(self.fusion, nests, nests.named(self.name)))
        return self


@dataclass(frozen=True, eq=False)
class Intermediate(Loops):
    """A tensor that a step added. It can be scheduled, but no operation can read it."""

    fusion: Fusion
    name: str

    @property
    def domain(self) -> TensorDomain:
        return nests_of(self.fusion).named(self.name).domain


def _add(loops: Any, step: str, *arguments: Any) -> Any:
    if isinstance(loops, TensorView):
        loops.fusion.check_owns(loops, step)
    extend_schedule(loops.fusion, [(step, loops.name, *arguments)])
    return loops


def _find_intermediate(loops: Loops, role: str) -> Intermediate:
    return Intermediate(loops.fusion, f"{nests_of(loops.fusion).named(loops.name).name}.{role}")


def _axis(loops: Loops, axis: Any) -> Any:
    axis, count = _integer(axis), len(loops.domain.leaf)
    return axis + count if isinstance(axis, int) and -count <= axis < 0 else axis


def _depth(loops: Loops, depth: Any) -> Any:
    """Resolve a depth of -1, which is inside all the loops that are no part of the tile."""
    if (depth := _integer(depth)) == -1:
        return sum(not axis.parallel_type.is_in_tile for axis in loops.domain.leaf)
    return depth


def _name_beside(loops: Loops, other: Any) -> str:
    if not isinstance(other, TensorView | Intermediate):
        raise FusionError(f"{loops.name} can be placed beside a tensor, not {other!r}")
    if other.fusion is not loops.fusion:
        raise FusionError(f"{other.name} belongs to another Fusion than {loops.name}")
    return other.name


def schedule_text(fusion: Fusion) -> str:
    """Print the steps as the calls that make them."""
    return text_of(map(well_formed, fusion.schedule))
