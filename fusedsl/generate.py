"""Replaces the segments of a Fusion by calls of generated kernels.

A reduction across the grid leaves a second step behind, because a kernel boundary is how programs
wait for each other. So small segments are put off for a round, in which they can join those steps.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from fusedsl.backends.registry import Backend
from fusedsl.errors import Refusal
from fusedsl.ir.base import TensorType
from fusedsl.ir.cloner import Cloner
from fusedsl.ir.fusion import Fusion, FusionGuard, located_at
from fusedsl.ir.identity import structure
from fusedsl.ir.monoids import Resumed
from fusedsl.ir.nodes import OpaqueOp, ReductionOp
from fusedsl.ir.tensor import TensorView, define
from fusedsl.kernel.lower import Lowered, lower
from fusedsl.overwriting import overwrite_inputs
from fusedsl.passes.rescale import why_waiting
from fusedsl.program import Generated, KernelCall, KernelReport, shielded
from fusedsl.schedule.contraction import has_product
from fusedsl.schedule.nests import Nests
from fusedsl.schedule.planning import Part, Plan, clone, cut_out, plan
from fusedsl.schedule.restructuring import carried_over
from fusedsl.schedule.schedulers import choose_tiling
from fusedsl.schedule.steps import Step, apply_steps
from fusedsl.schedule.target import Target
from fusedsl.schedule.tiling import Tiling
from fusedsl.schedule.variants import Variant
from fusedsl.segment.segment import Segment
from fusedsl.segment.segmenter import segment


class StandIn(NamedTuple):
    """What runs a segment whose kernel could not be made."""

    fusion: Fusion
    refusal: Refusal
    run: Callable[..., list[Any]]


Rescuer = Callable[[Fusion, Exception], StandIn]


def generate_kernels(fusion: Fusion, generator: Generator, rescue: Rescuer | None = None) -> Fusion:
    """`rescue` takes each segment that meets an error."""
    target = generator.backend.target

    def made(whole: Segment) -> Generated | StandIn:
        return kernel_or_stand_in(generator.automatic, whole, fusion.name, rescue)

    while True:
        parts = segment_for(fusion, target, generator.backend.cuts_to_overwrite)
        segments = [part for part in parts if isinstance(part, Segment)]
        large = [s for s in segments if s.cost > target.launch_bytes or _has_two_steps(s, target)]
        kernels = {s: made(s) for s in large}
        if not any(map(_is_unfinished, kernels.values())):
            kernels |= {s: made(s) for s in segments if s not in kernels}
        fusion = with_calls(fusion, parts, kernels)
        if not any(map(_is_unfinished, kernels.values())):
            return overwrite_inputs(fusion)


def kernel_or_stand_in(
    make: Callable[[Segment], Generated], whole: Segment, name: str, rescue: Rescuer | None
) -> Generated | StandIn:
    try:
        return make(whole)
    except Exception as error:
        if rescue is None:
            raise
        return rescue(cut_out(whole, name).fusion, error)


def _is_unfinished(kernel: Generated | StandIn) -> bool:
    return isinstance(kernel, Generated) and bool(kernel.lowered.unfinished)


def segment_for(
    fusion: Fusion, target: Target, cuts_to_overwrite: bool = False
) -> list[Segment | OpaqueOp]:
    def accepts(candidate: Segment) -> bool:
        return bool(choose_tiling(candidate, target))

    return segment(fusion, accepts, target.launch_bytes, target.has_scratch, cuts_to_overwrite)


def _has_two_steps(candidate: Segment, target: Target) -> bool:
    tiling = choose_tiling(candidate, target)
    return isinstance(tiling, Tiling) and not candidate.reduced.isdisjoint(tiling.cut_axes)


class Generator:
    """Makes the kernels of the segments of `fusion`, and numbers them."""

    def __init__(self, backend: Backend, fusion: Fusion) -> None:
        self.backend, self.fusion = backend, fusion
        self.known: dict[Hashable, Generated] = {}  # so that equal segments compile once

    @property
    def next_label(self) -> str:
        return f"fusedsl_{self.fusion.name}_{len(self.known)}"

    def automatic(self, whole: Segment) -> Generated:
        part = cut_out(whole, self.fusion.name)
        if (key := structure(part.fusion)) not in self.known:
            self.known[key] = self.varied(whole, part, self.variant_for(whole, part))
        return self.known[key]._replace(part=part)

    def variant_for(self, whole: Segment, part: Part) -> Variant:
        return Variant(self.backend.target)

    def varied(self, whole: Segment, part: Part, variant: Variant) -> Generated:
        scheduled = _scheduled(_Shape(structure(part.fusion), part), variant)
        return self._emitted(whole, *scheduled, replace(self.backend, target=variant.target))

    def by_hand(self, whole: Segment, nests: Nests, steps: Sequence[Step]) -> Generated:
        cloner, target = clone(whole, self.fusion.name), self.backend.target
        own = {stage.tensor for stage in whole.stages}
        nests = replace(nests, places={t: place for t, place in nests.places.items() if t in own})
        lowered = lower(cloner.fusion, carried_over(nests, cloner.moved), target)
        part = Part(cloner.fusion, [cloner.moved[stage.tensor] for stage in whole.stages])
        self.known[whole] = self._emitted(
            whole, part, Plan("by hand", steps), lowered, self.backend
        )
        return self.known[whole]

    def _emitted(
        self, whole: Segment, part: Part, planned: Plan, lowered: Lowered, backend: Backend
    ) -> Generated:
        kernel, label = lowered.kernel, self.next_label
        backend, note = backend.taking(kernel, label)
        kernel = backend.legalize(kernel)
        moved = sum(whole.traffic[tensor] for tensor in (*whole.inputs, *whole.outputs))
        moved += sum(buffer.nbytes for parts in lowered.unfinished.values() for buffer in parts)
        waits = why_waiting(stage.reduction for stage in whole.stages)
        notes = filter(None, [note, _reading_again(whole, backend.target), *waits])
        report = KernelReport(label, planned.scheduler, backend.name, moved, "; ".join(notes))
        launcher = shielded(backend.emit(kernel, label))
        if backend.builds_at_once:
            backend.build(launcher, kernel.inputs)
        return Generated(
            report, part, planned.steps, part.fusion, lowered, kernel, backend, launcher
        )


def _reading_again(whole: Segment, target: Target) -> str:
    is_reread = whole.revisits and whole.revisited >= whole.reduced and not has_product(whole)
    if not is_reread or whole.bytes_behind_result <= target.fast_memory:
        return ""
    return (
        f"the {whole.bytes_behind_result:,} bytes behind each result outgrow the cache, "
        "so they are read again after the reduction"
    )


@dataclass(frozen=True)
class _Shape:
    """A part that equals every other of the same structure."""

    structure: Hashable
    part: Part = field(compare=False)


@functools.lru_cache(maxsize=1024)
def _scheduled(shape: _Shape, variant: Variant) -> tuple[Part, Plan, Lowered]:
    """Equal segments of different fusions are scheduled once too, and so get the same code."""
    fusion, planned = shape.part.fusion, plan(shape.part, *variant)
    return shape.part, planned, lower(fusion, apply_steps(planned.steps, fusion), variant.target)


def with_calls(
    fusion: Fusion,
    parts: Sequence[Segment | OpaqueOp],
    kernels: Mapping[Segment, Generated | StandIn],
) -> Fusion:
    cloner = Cloner(fusion.name, fusion.inputs)
    for part in parts:
        if isinstance(part, OpaqueOp):
            cloner.copy([part])
        elif part in kernels:
            operands = cloner.clones_of(part.inputs)
            last = part.stages[-1].tensor.definition
            with FusionGuard(cloner.fusion), located_at(last.location if last else None):
                cloner.moved.update(zip(part.outputs, call(kernels[part], operands), strict=True))
        else:
            cloner.clones_of(part.outputs)
    cloner.fusion.aliases = dict(fusion.aliases)
    return cloner.finish(fusion.outputs)


def call(generated: Generated | StandIn, operands: Sequence[TensorView]) -> Sequence[TensorView]:
    if isinstance(generated, StandIn):
        outputs, run = generated.fusion.outputs, generated.run
        label = ", ".join(dict.fromkeys(x.definition.label for x in outputs if x.definition))
        types = tuple(x.type for x in outputs)
        return define(OpaqueOp(tuple(operands), label, generated.refusal, run, types))
    lowered, report = generated.lowered, generated.report
    types = tuple(TensorType(buffer.shape, buffer.dtype) for buffer in lowered.kernel.outputs)
    opaque = (tuple(operands), report.name, None, generated.launcher, types)
    updated = tuple(pair[::-1] for pair in lowered.kernel.alias_numbers.items())
    made = define(KernelCall(*opaque, report, (generated,), taken_over=updated))
    tensors = dict(zip(lowered.kernel.outputs, made, strict=True))
    results = {tensor: tensors[buffer] for tensor, buffer in lowered.results.items()}
    for expr, buffers in lowered.unfinished.items():
        states = tuple(tensors[buffer] for buffer in buffers)
        programs = tuple(range(states[0].ndim - expr.output.ndim))
        with located_at(generated.own(expr).location):
            finished = define(ReductionOp(states, Resumed(expr.monoid), programs))
        results.update(zip(expr.outputs, finished, strict=True))
    return [results[tensor] for tensor in generated.fusion.outputs]
