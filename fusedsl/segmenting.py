"""`fusion.segment()`: the kernels that a Fusion is cut into, each as a Fusion."""

from collections.abc import Sequence
from typing import Any

import jax

from fusedsl.backends.registry import choose_backend
from fusedsl.errors import FusionError, Refusal
from fusedsl.frontend.calling import frozen
from fusedsl.frontend.complex_ends import has_complex_ends
from fusedsl.frontend.specialize import specialize
from fusedsl.generate import segment_for
from fusedsl.ir.fusion import Fusion
from fusedsl.options import Options
from fusedsl.passes.pipeline import optimize
from fusedsl.schedule.planning import clone
from fusedsl.schedule.target import Target
from fusedsl.segment.segment import Segment


def segment_fusion(fusion: Fusion, *arguments: Any, backend: str | None = None) -> list[Fusion]:
    """The parts that the automatic schedulers take, in the order in which they run.

    An argument is an array or a shape, and there need be none if all shapes are known. A tensor
    has one name in all the parts, and the arguments are T0, T1 and so on.
    """
    whole, target = prepared(fusion, arguments, backend)
    segments = [part for part in segment_for(whole, target) if isinstance(part, Segment)]
    return [_on_its_own(part, f"{fusion.name}_{n}", whole) for n, part in enumerate(segments)]


def prepared(
    fusion: Fusion, arguments: Sequence[Any], backend: str | None
) -> tuple[Fusion, Target]:
    """The Fusion as the segmenter gets it for these arguments, and the machine to cut it for."""
    options = Options(backend=backend, interpret=backend in ("triton", "mosaic"))
    chosen = choose_backend(options, "cpu" if backend == "cpu" else jax.default_backend())
    if isinstance(chosen, Refusal):
        raise FusionError("there are no kernels without a back end that makes them")
    if has_complex_ends(fusion):
        raise FusionError(f"{fusion.name} has complex inputs or outputs: use ops.view_as_real")
    if not arguments and any(not isinstance(n, int) for x in fusion.inputs for n in x.shape):
        raise FusionError(f"{fusion.name} has symbolic extents: give a shape for each input")
    known = specialize(frozen(fusion), arguments or [tensor.shape for tensor in fusion.inputs])
    return optimize(known, chosen.target.fast_memory), chosen.target


def _on_its_own(part: Segment, name: str, whole: Fusion) -> Fusion:
    cloner = clone(part, name)
    for old, new in cloner.moved.items():
        new.name = old.name
    cloner.fusion.container.counts |= whole.container.counts
    return cloner.fusion
