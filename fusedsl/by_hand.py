"""Compiling a Fusion that has a schedule or aliases of its own, which a jaxpr cannot carry.

The Fusion rides on the primitive beside its jaxpr. Untransformed, it is compiled from itself;
whatever JAX derives from it is compiled from the jaxpr, and scheduled automatically.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import networkx as nx
from jax.extend.core import Jaxpr

from fusedsl.access.inlining import expand
from fusedsl.autotune import generator_for
from fusedsl.backends.registry import Backend
from fusedsl.errors import FusionError
from fusedsl.frontend.calling import as_arrays, frozen, in_order
from fusedsl.frontend.evaluate import evaluate
from fusedsl.frontend.specialize import specialize
from fusedsl.generate import Rescuer, generate_kernels, kernel_or_stand_in, with_calls
from fusedsl.ir.fusion import Fusion
from fusedsl.ir.tensor import TensorView
from fusedsl.options import Options
from fusedsl.passes.pipeline import optimize, with_own_passes
from fusedsl.program import KernelCall, Program
from fusedsl.schedule.methods import nests_of
from fusedsl.schedule.nests import Nests
from fusedsl.schedule.restructuring import restructured
from fusedsl.schedule.schedulers import choose_tiling
from fusedsl.schedule.steps import Step
from fusedsl.schedule.target import Target
from fusedsl.segment.roots import stored_as
from fusedsl.segment.segment import Segment
from fusedsl.tracing import error_at_caller, name_of
from fusedsl_primitives import Site

AUTOMATIC = "scheduled automatically: the Fusion's own schedule is only for a plain call of it"


@dataclass(frozen=True, eq=False)
class _Rider:
    fusion: Fusion  # for one call's shapes
    name: str  # of the fusion, until a transformation renames it


@dataclass(frozen=True)
class WithFusion(Options):
    rider: _Rider = field(kw_only=True)

    def fusion_for(self, jaxpr: Jaxpr, name: str) -> Fusion | None:
        """None if `jaxpr` has been transformed, or has lost results that the caller left unused."""
        fusion = self.rider.fusion
        ends = ((jaxpr.invars, fusion.inputs), (jaxpr.outvars, fusion.outputs))
        is_whole = all(len(atoms) == len(tensors) for atoms, tensors in ends)
        return fusion if is_whole and name == self.rider.name else None

    def noted(self, program: Program) -> Program:
        """Of what was derived from the Fusion."""
        note = AUTOMATIC if self.rider.fusion.schedule else ""
        for call in program.fusion.container.of(KernelCall):
            call.report = replace(call.report, note=call.report.note or note)
        return program


def call_by_hand(
    fusion: Fusion, options: Options, fused: Callable[[Callable[..., Any], Options], Any]
) -> Callable[..., Any]:
    if options.passes and fusion.schedule:
        raise error_at_caller(
            f"{fusion.name} has a schedule of its own, which names tensors that `passes` would "
            "replace: apply the passes first, and schedule their result"
        )
    fusion = frozen(fusion)

    @functools.cache
    def for_shapes(*arguments: Any) -> Callable[..., Any]:
        return _riding(specialize(fusion, arguments), options, fused)

    def function(*args: Any, **kwargs: Any) -> Any:
        arguments = in_order(fusion, args, kwargs)
        arrays = as_arrays(fusion, arguments)
        pairs = zip(arguments, arrays, strict=True)
        return for_shapes(*(x if type(x) is int else array.shape for x, array in pairs))(arrays)

    function.__name__ = function.__qualname__ = fusion.name
    return function


def _riding(known: Fusion, options: Options, fused: Callable[..., Any]) -> Callable[..., Any]:
    """Only what is read goes into the primitive, and only what is made comes out, as JAX has it."""
    inputs, outputs = known.inputs, known.outputs
    live = {tensor.name for tensor in known.container.of(TensorView)}
    known.schedule = [step for step in known.schedule if Step.from_data(step).tensors <= live]
    read = {operand for expr in known.exprs() for operand in expr.inputs}
    known.inputs = [tensor for tensor in inputs if tensor in read]
    known.outputs = [tensor for tensor in dict.fromkeys(outputs) if tensor.definition]
    taken, made = ({t: n for n, t in enumerate(end)} for end in (known.inputs, known.outputs))
    pairs = ((outputs[output], inputs[source]) for output, source in known.aliases.items())
    known.aliases = {made[new]: taken[old] for new, old in pairs if new in made and old in taken}

    def body(*arrays: Any) -> list[Any]:
        return evaluate(known, arrays)

    body.__name__ = known.name
    call = fused(body, WithFusion(**vars(options), rider=_Rider(known, name_of(body))))

    def run(arrays: Sequence[Any]) -> Any:
        values = dict(zip(inputs, arrays, strict=True))
        values.update(zip(known.outputs, call(*(values[x] for x in known.inputs)), strict=True))
        return values[outputs[0]] if len(outputs) == 1 else tuple(values[x] for x in outputs)

    return run


def compile_by_hand(
    jaxpr: Jaxpr, name: str, options: WithFusion, site: Site, backend: Backend, rescue: Rescuer
) -> Program | None:
    """None if the jaxpr has to be compiled instead."""
    fusion = None if site.is_partitioned else options.fusion_for(jaxpr, name)
    if fusion is None:
        return None
    fusion = fusion.copy()
    fusion.name = name
    is_empty = any(
        tensor.size == 0 for expr in fusion.exprs() for tensor in (*expr.inputs, *expr.outputs)
    )
    if is_empty or not fusion.schedule:
        fusion = optimize(with_own_passes(fusion, options.passes), backend.target.fast_memory)
        generator = generator_for(backend, fusion, options.autotune)
        return Program(generate_kernels(fusion, generator, rescue))
    steps = list(map(Step.from_data, fusion.schedule))
    fusion, nests = restructured(fusion, nests_of(fusion))
    parts = _kernels_of(fusion, nests)
    if apart := [p for p in parts if _is_free(p, nests) and _is_better_apart(p, backend.target)]:
        nests.places.update(dict.fromkeys(stage.tensor for part in apart for stage in part.stages))
        parts = _kernels_of(fusion, nests)
    generator, kernels = generator_for(backend, fusion, options.autotune), {}
    by_hand = functools.partial(generator.by_hand, nests=nests, steps=steps)
    for part in parts:
        is_automatic = _is_free(part, nests) and choose_tiling(part, backend.target)
        make = generator.automatic if is_automatic else by_hand
        kernels[part] = kernel_or_stand_in(make, part, name, rescue)
    return Program(generate_kernels(with_calls(fusion, list(kernels), kernels), generator, rescue))


def _is_free(part: Segment, nests: Nests) -> bool:
    return nests.by_hand.isdisjoint(stage.tensor for stage in part.stages)


def _is_better_apart(part: Segment, target: Target) -> bool:
    """Nests that no scheduler takes together would run as plain serial loops."""
    is_too_slow = not target.has_scratch or part.cost > target.launch_bytes
    return is_too_slow and not choose_tiling(part, target)


def _kernels_of(fusion: Fusion, nests: Nests) -> list[Segment]:
    """Nests that lie in each other's loops are one kernel. Producers come first."""
    together = nx.Graph((t, place.beside) for t, place in nests.places.items() if place)
    for tensor in fusion.outputs:  # a mere reshape of what is in memory needs no nest
        is_untouched = tensor not in together and tensor not in nests.by_hand
        if is_untouched and stored_as(tensor) is not tensor and stored_as(tensor) in nests.places:
            nests.places.pop(tensor, None)
    together.add_nodes_from(nests.places)
    owner = {t: root for root in nests.places if root.definition for t in root.definition.outputs}
    bodies = {root: expand(root, {*fusion.inputs, *owner}) for root in nests.places}
    groups = [
        sorted(group, key=lambda t: t.position) for group in nx.connected_components(together)
    ]
    group_of = {t: number for number, group in enumerate(groups) for t in group}

    order = nx.empty_graph(len(groups), nx.DiGraph)
    in_memory = {tensor if tensor in owner else stored_as(tensor) for tensor in fusion.outputs}
    for reader, body in bodies.items():
        for tensor in (read.tensor for read in body.reads if read.tensor in owner):
            if group_of[owner[tensor]] != group_of[reader]:
                order.add_edge(group_of[owner[tensor]], group_of[reader])
                in_memory.add(tensor)
    if not nx.is_directed_acyclic_graph(order):
        first, second = (groups[number][-1].name for number in nx.find_cycle(order)[0])
        raise FusionError(f"the kernels of {first} and {second} each wait for the other: join them")
    parts = []
    for number in nx.lexicographical_topological_sort(order):
        stages = [bodies[tensor] for tensor in groups[number]]
        parts.append(Segment(stages, [t for s in stages for t in s.tensors if t in in_memory]))
    return [part for part in parts if part.outputs]
