"""`Fusion.scheduled`: the automatic schedule, as steps that a user can read, store and change."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fusedsl.errors import FusionError
from fusedsl.generate import segment_for
from fusedsl.ir.base import Expr
from fusedsl.ir.cloner import rewrite
from fusedsl.ir.fusion import Fusion
from fusedsl.ir.nodes import OverwriteOp, ReductionOp, ViewOp
from fusedsl.ir.tensor import TensorView, define, redefine
from fusedsl.passes.rescale import Waiting
from fusedsl.schedule.planning import Part, clone, plan
from fusedsl.segment.segment import Segment
from fusedsl.segmenting import prepared


def scheduled(fusion: Fusion, *arguments: Any, backend: str | None = None) -> Fusion:
    """The Fusion as the compiler rewrites it for these arguments, with the schedule that it picks.

    An argument is an array or a shape, and there need be none if all shapes are known.
    """
    optimized, target = prepared(fusion, arguments, backend)
    whole, steps = rewrite(optimized, _as_saved), []
    for segment in segment_for(whole, target):
        if not isinstance(segment, Segment):
            raise FusionError(f"{fusion.name} has no schedule, since XLA runs its {segment.label}")
        cloner = clone(segment, whole.name)
        names = {new.name: old.name for old, new in cloner.moved.items()}
        stages = [cloner.moved[stage.tensor] for stage in segment.stages]
        for step in plan(Part(cloner.fusion, stages), target).steps:
            roles = {
                role: names[name]
                for role, name in vars(step).items()
                if role in ("tensor", "other")
            }
            steps.append(replace(step, **roles).as_data())
    whole.set_schedule(steps)
    return whole


def _as_saved(expr: Expr, inputs: Sequence[TensorView]) -> Sequence[TensorView]:
    """Redefine `expr`, with a plain kind of expression in place of one that only passes know."""
    if isinstance(expr, OverwriteOp):  # only a declared alias writes in place
        return define(ViewOp(tuple(inputs), expr.view))
    if isinstance(expr, Waiting):  # which adds only a remark for `explain`
        return define(ReductionOp(tuple(inputs), expr.monoid, expr.axes))
    return redefine(expr, inputs)
