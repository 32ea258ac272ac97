"""`fusion.segment()`: the kernels that a Fusion is cut into, each as a Fusion."""

from typing import Any

import jax

from fusedsl.backends.registry import choose_backend
from fusedsl.errors import FusionError
from fusedsl.frontend.calling import frozen
from fusedsl.frontend.complex_ends import has_complex_ends
from fusedsl.frontend.specialize import specialize
from fusedsl.ir.cloner import Cloner
from fusedsl.ir.fusion import Fusion, exprs_behind
from fusedsl.options import Options
from fusedsl.passes.pipeline import optimize
from fusedsl.schedule.schedulers import choose_tiling
from fusedsl.segment.segment import Segment
from fusedsl.segment.segmenter import segment


def segment_fusion(fusion: Fusion, *arguments: Any, backend: str | None = None) -> list[Fusion]:
    """The parts that the automatic schedulers take, in the order in which they run.

    An argument is an array or a shape, and there need be none if all shapes are known. A tensor
    has one name in all the parts, and the arguments are T0, T1 and so on.
    """
    options = Options(backend=backend, interpret=backend in ("triton", "mosaic"))
    chosen = choose_backend(options, "cpu" if backend == "cpu" else jax.default_backend())
    if chosen is None:
        raise FusionError("segment needs a back end that makes kernels")
    if has_complex_ends(fusion):
        raise FusionError("segment takes real inputs and outputs: use ops.view_as_real")
    if not arguments and any(not isinstance(n, int) for x in fusion.inputs for n in x.shape):
        raise FusionError(f"{fusion.name} has symbolic extents: give segment each input's shape")
    known = specialize(frozen(fusion), arguments or [tensor.shape for tensor in fusion.inputs])
    target = chosen.target
    whole = optimize(known, target.fast_memory)
    parts = segment(whole, lambda s: bool(choose_tiling(s, target)), target.launch_bytes)
    segments = [part for part in parts if isinstance(part, Segment)]
    return [_on_its_own(part, f"{fusion.name}_{n}", whole) for n, part in enumerate(segments)]


def _on_its_own(part: Segment, name: str, whole: Fusion) -> Fusion:
    # An input that a guard or a unit axis keeps the kernel from reading is an operand still.
    exprs = exprs_behind([x.definition for x in part.outputs if x.definition], set(part.inputs))
    unread = [x for expr in exprs for x in expr.inputs if x.definition is None]
    cloner = Cloner(name, list(dict.fromkeys([*part.inputs, *unread])))
    fusion = cloner.finish(part.outputs)
    for old, new in cloner.moved.items():
        new.name = old.name
    fusion.container.counts |= whole.container.counts
    return fusion
