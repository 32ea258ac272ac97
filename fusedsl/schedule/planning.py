"""From a segment to a Fusion of its own with a schedule."""

from collections.abc import Sequence
from typing import NamedTuple

from fusedsl.access.inlining import expand
from fusedsl.errors import Refusal
from fusedsl.ir.fusion import Fusion
from fusedsl.ir.mutator import extract
from fusedsl.ir.tensor import TensorView
from fusedsl.schedule.schedulers import choose_tiling
from fusedsl.schedule.steps import Step
from fusedsl.schedule.target import Target
from fusedsl.schedule.tiling import steps_of
from fusedsl.segment.roots import worth_staging
from fusedsl.segment.segment import Segment


class Part(NamedTuple):
    """A segment, cut out of its Fusion."""

    fusion: Fusion
    stages: Sequence[TensorView]


class Plan(NamedTuple):
    scheduler: str
    steps: list[Step]


def cut_out(segment: Segment, name: str) -> Part:
    fusion = extract(name, segment.inputs, [*segment.outputs, *(s.tensor for s in segment.stages)])
    stages = fusion.outputs[len(segment.outputs) :]
    del fusion.outputs[len(segment.outputs) :]
    return Part(fusion, stages)


def plan(part: Part, target: Target) -> Plan:
    """With scratch memory, a costly value that two sweeps need is kept from one to the other."""
    held = _held(part.fusion, part.stages)
    extra = worth_staging(part.fusion, held) if target.has_scratch else set()
    for stages in ([[*part.stages, *extra]] if extra else []) + [part.stages]:
        held, in_order = _held(part.fusion, stages), sorted(stages, key=lambda t: t.position)
        segment = Segment([expand(tensor, held) for tensor in in_order], part.fusion.outputs)
        tiling = choose_tiling(segment, target)
        if not isinstance(tiling, Refusal):
            return Plan(tiling.scheduler, steps_of(tiling, segment))
    raise AssertionError(f"a segment that was accepted has no schedule: {tiling}")


def _held(fusion: Fusion, stages: Sequence[TensorView]) -> set[TensorView]:
    made = (tensor for stage in stages if stage.definition for tensor in stage.definition.outputs)
    return {*fusion.inputs, *made}
