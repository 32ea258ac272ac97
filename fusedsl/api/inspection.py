"""`Fusion.segment` and `Fusion.scheduled`, which show a user what the compiler would do."""

from collections.abc import Sequence
from typing import Any

import jax

from fusedsl.backends.registry import choose_backend
from fusedsl.errors import FusionError, Refusal
from fusedsl.frontend.calling import verified_copy
from fusedsl.frontend.complex_ends import has_complex_ends
from fusedsl.frontend.specialize import specialize
from fusedsl.ir.edit.cloner import rewrite
from fusedsl.ir.fusion import Expr, Fusion
from fusedsl.ir.nodes import OverwriteOp, ViewOp
from fusedsl.ir.tensor import TensorView, define, redefine
from fusedsl.loops.groups import first_region
from fusedsl.machine.facts import Target
from fusedsl.passes.pipeline import optimize
from fusedsl.schedule.planning import Variant, choose_schedule, extract_segment
from fusedsl.schedule.segmenting import cut_into_segments
from fusedsl.segment.segment import Segment
from fusedsl.support.options import Options


def segment_fusion(fusion: Fusion, *arguments: Any, backend: str | None = None) -> list[Fusion]:
    """Return the segments that the automatic schedulers take, in the order in which they run.

    An argument is an array or a shape, and there need be none if all shapes are known. A tensor
    has one name in all the parts, and the arguments are T0, T1 and so on.
    """
    whole, target = _optimize_for(fusion, arguments, backend)
    segments = [part for part in cut_into_segments(whole, target)[1] if isinstance(part, Segment)]
    return [_extract_with_names(x, f"{fusion.name}_{n}", whole) for n, x in enumerate(segments)]


def scheduled(fusion: Fusion, *arguments: Any, backend: str | None = None) -> Fusion:
    """Return the Fusion as the compiler rewrites it for these arguments, with its schedule.

    An argument is an array or a shape, and there need be none if all shapes are known.
    """
    optimized, target = _optimize_for(fusion, arguments, backend)
    whole, steps = rewrite(optimized, _in_saved_form), []
    for segment in cut_into_segments(whole, target)[1]:
        if not isinstance(segment, Segment):
            raise FusionError(f"{fusion.name} has no schedule, since XLA runs its {segment.label}")
        part, moved = extract_segment(segment, whole.name)
        names = {new.name: old.name for old, new in moved.items()}
        plan, _ = choose_schedule(part, Variant(target))
        steps += [tuple(names.get(word, word) for word in step) for step in plan.steps]
    whole.set_schedule(steps)
    return whole


def _optimize_for(
    fusion: Fusion, arguments: Sequence[Any], backend: str | None
) -> tuple[Fusion, Target]:
    """Return the Fusion as the segmenter gets it for these arguments, and the target."""
    options = Options(backend=backend, interpret=backend in ("triton", "mosaic"))
    chosen = choose_backend(options, "cpu" if backend == "cpu" else jax.default_backend())
    if isinstance(chosen, Refusal):
        raise FusionError("there are no kernels without a back end that makes them")
    if has_complex_ends(fusion):
        raise FusionError(f"{fusion.name} has complex inputs or outputs: use ops.view_as_real")
    if (region := first_region(fusion)) is not None:
        raise FusionError(
            f"{fusion.name} has a {region.label}, whose kernel is no segment and has no automatic "
            "steps: explain(fuse(fusion), ...) lists all its kernels, each with its Fusion"
        )
    if not arguments and any(not isinstance(n, int) for x in fusion.inputs for n in x.shape):
        raise FusionError(f"{fusion.name} has symbolic extents: give a shape for each input")
    shapes = arguments or [tensor.shape for tensor in fusion.inputs]
    known = specialize(verified_copy(fusion), shapes)
    return optimize(known, chosen.target), chosen.target


def _extract_with_names(segment: Segment, name: str, whole: Fusion) -> Fusion:
    part, moved = extract_segment(segment, name)
    for old, new in moved.items():
        new.name = old.name
    part.fusion.container.counts |= whole.container.counts
    return part.fusion


def _in_saved_form(expr: Expr, inputs: Sequence[TensorView]) -> Sequence[TensorView]:
    """Redefine `expr`, with a plain kind of expression in place of one that only passes know."""
    if isinstance(expr, OverwriteOp):  # only a declared alias writes in place
        return define(ViewOp(tuple(inputs), expr.view))
    return redefine(expr, inputs)
