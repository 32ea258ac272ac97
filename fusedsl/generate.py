"""Replaces the segments of a Fusion by calls of generated kernels.

A reduction across the grid leaves a second step behind, because a kernel boundary is how programs
wait for each other. So small segments are put off for a round, in which they can join those steps.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from fusedsl.backends.registry import Backend, Launcher
from fusedsl.ir.base import TensorType
from fusedsl.ir.cloner import Cloner
from fusedsl.ir.fusion import Fusion, FusionGuard, located_at
from fusedsl.ir.identity import structure
from fusedsl.ir.monoids import Resumed
from fusedsl.ir.nodes import OpaqueOp, ReductionOp
from fusedsl.ir.tensor import TensorView, define
from fusedsl.kernel.lower import Lowered, lower
from fusedsl.program import KernelCall, KernelReport, shielded
from fusedsl.schedule.planning import Part, cut_out, plan
from fusedsl.schedule.schedulers import choose_tiling
from fusedsl.schedule.steps import apply_steps
from fusedsl.schedule.target import Target
from fusedsl.segment.segment import Segment
from fusedsl.segment.segmenter import segment


class _Generated(NamedTuple):
    fusion: Fusion  # the segment on its own
    lowered: Lowered
    launcher: Launcher
    report: KernelReport


def generate_kernels(fusion: Fusion, backend: Backend) -> Fusion:
    generator, target = _Generator(backend), backend.target
    while True:
        parts = segment_for(fusion, target)
        segments = [part for part in parts if isinstance(part, Segment)]
        large = [s for s in segments if s.cost > target.launch_bytes or _has_two_steps(s, backend)]
        kernels = {s: generator.generate(s, fusion.name) for s in large}
        if not any(kernel.lowered.unfinished for kernel in kernels.values()):
            kernels |= {s: generator.generate(s, fusion.name) for s in segments if s not in kernels}
        fusion = _with_calls(fusion, parts, kernels)
        if not any(kernel.lowered.unfinished for kernel in kernels.values()):
            return fusion


def segment_for(fusion: Fusion, target: Target) -> list[Segment | OpaqueOp]:
    def accepts(candidate: Segment) -> bool:
        return bool(choose_tiling(candidate, target))

    return segment(fusion, accepts, target.launch_bytes, can_stage=target.has_scratch)


def _has_two_steps(candidate: Segment, backend: Backend) -> bool:
    tiling = choose_tiling(candidate, backend.target)
    return bool(tiling) and not candidate.reduced.isdisjoint(tiling.cut_axes)  # type: ignore[union-attr]


class _Generator:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.known: dict[Hashable, _Generated] = {}  # so that equal segments compile once

    def generate(self, whole: Segment, name: str) -> _Generated:
        part = cut_out(whole, name)
        key = structure(part.fusion)
        if key not in self.known:
            label = f"fusedsl_{name}_{len(self.known)}"
            fusion, scheduler, lowered = _scheduled(_Shape(key, part), self.backend.target)
            backend, note = self.backend.taking(lowered.kernel, label)
            kernel = backend.legalize(lowered.kernel)
            moved = sum(whole.traffic[tensor] for tensor in whole.inputs)
            moved += sum(buffer.nbytes for buffer in kernel.outputs)
            report = KernelReport(label, scheduler, backend.name, moved, note)
            launcher = shielded(backend.emit(kernel, label))
            self.known[key] = _Generated(fusion, lowered, launcher, report)
        return self.known[key]


@dataclass(frozen=True)
class _Shape:
    """A part that equals every other of the same structure."""

    structure: Hashable
    part: Part = field(compare=False)


@functools.lru_cache(maxsize=1024)
def _scheduled(shape: _Shape, target: Target) -> tuple[Fusion, str, Lowered]:
    """Equal segments of different fusions are scheduled once too, and so get the same code."""
    fusion = shape.part.fusion
    scheduler, steps = plan(shape.part, target)
    return fusion, scheduler, lower(fusion, apply_steps(steps, fusion), target)


def _with_calls(
    fusion: Fusion, parts: Sequence[Segment | OpaqueOp], kernels: dict[Segment, _Generated]
) -> Fusion:
    cloner = Cloner(fusion.name, fusion.inputs)
    for part in parts:
        if isinstance(part, OpaqueOp):
            cloner.copy([part])
        elif part in kernels:
            operands = cloner.clones_of(part.inputs)
            last = part.stages[-1].tensor.definition
            with FusionGuard(cloner.fusion), located_at(last.location if last else None):
                cloner.moved.update(zip(part.outputs, _call(kernels[part], operands), strict=True))
        else:
            cloner.clones_of(part.outputs)
    return cloner.finish(fusion.outputs)


def _call(generated: _Generated, operands: Sequence[TensorView]) -> list[TensorView]:
    lowered, report = generated.lowered, generated.report
    types = tuple(TensorType(buffer.shape, buffer.dtype) for buffer in lowered.kernel.outputs)
    made = define(KernelCall(tuple(operands), report.name, "", generated.launcher, types, report))
    tensors = dict(zip(lowered.kernel.outputs, made, strict=True))
    results = {tensor: tensors[buffer] for tensor, buffer in lowered.results.items()}
    for expr, buffers in lowered.unfinished.items():
        states = tuple(tensors[buffer] for buffer in buffers)
        programs = tuple(range(states[0].ndim - expr.output.ndim))
        finished = define(ReductionOp(states, Resumed(expr.monoid), programs))
        results.update(zip(expr.outputs, finished, strict=True))
    return [results[tensor] for tensor in generated.fusion.outputs]
