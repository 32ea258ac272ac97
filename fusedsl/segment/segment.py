"""A candidate kernel: some loop nests, and the facts about them that schedulers decide by."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property

from fusedsl.access.body import Body, Read
from fusedsl.ir.index import Data, Index, Var, unflatten
from fusedsl.ir.tensor import TensorView
from fusedsl.segment.axes import Axis, match_axes, reduced_digits, touched_bytes
from fusedsl.segment.cost import cost_of
from fusedsl.segment.digits import Access, Digits


@dataclass(frozen=True)
class Dependence:
    producer: Body
    consumer: Body
    aligned: frozenset[Axis]  # along these, an iteration reads only what the same iteration wrote


class Segment:
    """`stages` come producers first. What they make beyond `outputs` never reaches memory."""

    def __init__(self, stages: Sequence[Body], outputs: Sequence[TensorView]) -> None:
        self.stages = list(stages)
        self.outputs = list(outputs)
        self.stage_of = {tensor: stage for stage in stages for tensor in stage.tensors}
        read = dict.fromkeys(read.tensor for stage in stages for read in stage.reads)
        read |= dict.fromkeys(s.overwritten for s in stages if s.overwritten is not None)
        self.inputs = [tensor for tensor in read if tensor not in self.stage_of]

    @property
    def outline(self) -> Hashable:
        """Equal for segments that any scheduler treats alike."""
        numbers = {tensor: n for n, tensor in enumerate([*self.inputs, *self.stage_of])}
        touched = [(*(read.tensor for read in s.reads), s.overwritten) for s in self.stages]
        wiring = tuple(tuple(map(numbers.get, tensors)) for tensors in [*touched, self.outputs])  # type: ignore[arg-type]
        return tuple(stage.outline for stage in self.stages), wiring

    @cached_property
    def digits(self) -> Digits:
        return Digits(self.stages)

    @cached_property
    def transfers(self) -> list[Access]:
        """The accesses that reach memory."""
        outputs = set(self.outputs)
        return [
            access
            for access in self.digits.accesses
            if (access.tensor in outputs if access.is_write else access.tensor not in self.stage_of)
        ]

    @cached_property
    def axes(self) -> list[Axis]:
        """The most contiguous one last."""
        return match_axes(self.digits, self.transfers)

    def axes_of(self, stage: Body) -> list[Axis]:
        return [axis for axis in self.axes if stage in axis.digits]

    @cached_property
    def reduced_by(self) -> dict[Body, set[Axis]]:
        found = {}
        for stage in self.stages:
            reduced = reduced_digits(stage, self.digits)
            found[stage] = {a for a in self.axes_of(stage) if a.digits[stage][0] in reduced}
        return found

    def kept_by(self, stage: Body) -> list[Axis]:
        return [axis for axis in self.axes_of(stage) if axis not in self.reduced_by[stage]]

    @cached_property
    def reduced(self) -> set[Axis]:
        """By any stage."""
        return set().union(*self.reduced_by.values())

    @cached_property
    def dependences(self) -> list[Dependence]:
        return [
            Dependence(producer, stage, self._aligned(producer, stage, read))
            for stage in self.stages
            for read in stage.reads
            if (producer := self.stage_of.get(read.tensor))
        ]

    @cached_property
    def independent(self) -> list[Axis]:
        """The axes that every stage has and along which the segment can be cut into programs."""
        return [
            axis
            for axis in self.axes
            if len(axis.digits) == len(self.stages)
            and all(axis in dependence.aligned for dependence in self.dependences)
        ]

    @cached_property
    def partial_bytes(self) -> int:
        """What each program at least leaves for a second step, if there are several programs."""
        reducing = ([s for s in self.stages if x in self.reduced_by[s]] for x in self.independent)
        return min((sum(s.tensor.nbytes for s in stages) for stages in reducing), default=0)

    @cached_property
    def sweeps(self) -> dict[Body, tuple[int, frozenset[Axis]]]:
        """Stages with an equal entry can share all their loops."""
        axes = {stage: frozenset(self.axes_of(stage)) for stage in self.stages}
        turn = dict.fromkeys(self.stages, 0)
        for dependence in self.dependences:
            producer, consumer = dependence.producer, dependence.consumer
            in_step = axes[producer] == axes[consumer] == dependence.aligned
            turn[consumer] = max(turn[consumer], turn[producer] + (not in_step))
        return {stage: (turn[stage], axes[stage]) for stage in self.stages}

    def passes_along(self, axes: Collection[Axis]) -> dict[Body, int]:
        """Counts, for each stage, the passes along `axes` that must end before it can start."""
        passes = dict.fromkeys(self.stages, 0)
        for dependence in self.dependences:
            producer, consumer = dependence.producer, dependence.consumer
            waits = not self.reduced_by[producer].isdisjoint(axes)
            passes[consumer] = max(passes[consumer], passes[producer] + waits)
        return passes

    @property
    def revisited(self) -> set[Axis]:
        """The axes that a stage runs over again after it has waited for their reduction."""
        waits_for: dict[Body, set[Axis]] = defaultdict(set)
        for dependence in self.dependences:
            producer = dependence.producer
            waits_for[dependence.consumer] |= self.reduced_by[producer] | waits_for[producer]
        return {axis for stage, axes in waits_for.items() for axis in axes if stage in axis.digits}

    @property
    def revisits(self) -> bool:
        return bool(self.revisited)

    @cached_property
    def traffic(self) -> dict[TensorView, int]:
        """The bytes of each input and output that pass between memory and the kernel."""
        touched = dict.fromkeys([*self.inputs, *self.outputs], 0)
        distinct = {_elements_of(access): access for access in self.transfers}
        for access in distinct.values():
            touched[access.tensor] += touched_bytes(access)
        return {tensor: min(total, tensor.nbytes) for tensor, total in touched.items()}

    @property
    def bytes_behind_result(self) -> int:
        """What is read for one result of its reductions."""
        shares = math.prod(x.extent for x in self.independent if x not in self.reduced)
        return sum(self.traffic[tensor] for tensor in self.inputs) // shares

    @property
    def bytes_moved(self) -> int:
        return sum(self.traffic.values())

    @cached_property
    def cost(self) -> float:
        return cost_of(self.bytes_moved, sum(s.iterations * s.operations for s in self.stages))

    def _aligned(self, producer: Body, consumer: Body, read: Read) -> frozenset[Axis]:
        kept = [v for axis, v in enumerate(producer.variables) if axis not in producer.reduced]
        wanted: dict[Var, Index] = {}
        for variable, coordinate in zip(kept, read.coordinates, strict=True):
            own = self.digits.of[variable]
            parts = unflatten(coordinate.substitute(self.digits.values), [d.extent for d in own])
            wanted.update(zip(own, parts, strict=True))
        return frozenset(
            axis
            for axis in self.kept_by(producer)
            if consumer in axis.digits
            and [wanted[d] for d in axis.digits[producer]]
            == [Index.of(d) for d in axis.digits[consumer]]
        )


def _elements_of(access: Access) -> Hashable:
    """Equal for two nests that read one slice, each with its own loop variables."""
    if any(isinstance(leaf, Data) for leaf in access.offset.leaves):
        return access.tensor, access.offset
    return access.tensor, access.offset.bounds, touched_bytes(access)
