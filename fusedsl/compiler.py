"""The pipeline, from a jaxpr to a Program."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

from jax.extend.core import Jaxpr

from fusedsl.backends.registry import Backend, choose_backend
from fusedsl.errors import FusionError
from fusedsl.frontend.evaluate import evaluate
from fusedsl.frontend.importer import import_jaxpr
from fusedsl.ir.fusion import Fusion, describe
from fusedsl.ir.mutator import extract, structure
from fusedsl.ir.nodes import OpaqueOp
from fusedsl.ir.tensor import TensorView
from fusedsl.kernel.lower import lower
from fusedsl.kernel.second_step import second_step
from fusedsl.options import Options
from fusedsl.passes.one_pass import hoist_factors, use_welford
from fusedsl.passes.simplify import simplify
from fusedsl.program import Fallback, KernelReport, Program
from fusedsl.schedule.planning import Part, cut_out, plan
from fusedsl.schedule.schedulers import choose_tiling
from fusedsl.schedule.steps import apply_steps
from fusedsl.segment.roots import stored_as
from fusedsl.segment.segmenter import segment
from fusedsl_primitives import replay


def compile_jaxpr(jaxpr: Jaxpr, name: str, options: Options, platform: str) -> Program:
    backend = choose_backend(options, platform)
    if backend is None:
        return _left_to_xla(jaxpr, name, options, platform)
    cache_bytes = backend.target.fast_memory
    fusion = import_jaxpr(jaxpr, name)
    fusion = simplify(fusion)
    fusion = use_welford(fusion, cache_bytes)
    fusion = hoist_factors(fusion, cache_bytes)
    fusion = simplify(fusion)
    program = _Compilation(backend).program(fusion)
    if options.strict and program.fallbacks:
        first = program.fallbacks[0]
        raise FusionError(
            f"{first.location}: {name} is strict, and {first.op} has no kernel: {first.reason}"
        )
    return program


def _left_to_xla(jaxpr: Jaxpr, name: str, options: Options, platform: str) -> Program:
    reason = "fusion is off" if options.backend else f"there is no back end for {platform}"
    if options.strict:
        raise FusionError(f"{name} is strict, and {reason}")
    program = Program(len(jaxpr.invars), fallbacks=[Fallback(name, reason, "everywhere")])
    program.results += program.add_call(
        partial(replay, jaxpr), range(program.arrays), len(jaxpr.outvars)
    )
    arrays = [atom.aval for atom in (*jaxpr.invars, *jaxpr.outvars) if hasattr(atom.aval, "dtype")]
    program.bytes_moved = sum(aval.size * aval.dtype.itemsize for aval in arrays)
    return program


class _Compilation:
    def __init__(self, backend: Backend) -> None:
        self.backend, self.target = backend, backend.target
        self.compiled: dict[Hashable, Program] = {}  # so that equal segments compile once
        self.kernels = 0

    def program(self, fusion: Fusion) -> Program:
        program = Program(len(fusion.inputs))
        numbers = {tensor: number for number, tensor in enumerate(fusion.inputs)}
        parts = segment(
            fusion, lambda s: bool(choose_tiling(s, self.target)), self.target.launch_bytes
        )
        for part in parts:
            if isinstance(part, OpaqueOp):
                operands = [_number_of(tensor, numbers, program) for tensor in part.inputs]
                made = program.add_call(part.run, operands, len(part.outputs))
                program.fallbacks.append(Fallback(part.label, part.reason, describe(part.location)))
                program.bytes_moved += sum(t.nbytes for t in (*part.inputs, *part.outputs))
            else:
                kernel = self._kernel(cut_out(part, fusion.name), part.traffic)
                made = program.add_program(kernel, [numbers[tensor] for tensor in part.inputs])
            numbers.update(zip(part.outputs, made, strict=True))
        program.results = [_number_of(tensor, numbers, program) for tensor in fusion.outputs]
        return program

    def _kernel(self, part: Part, traffic: dict[TensorView, int]) -> Program:
        key = structure(part.fusion)
        if key not in self.compiled:
            read = sum(list(traffic.values())[: len(part.fusion.inputs)])
            self.compiled[key] = self._schedule_and_emit(part, read)
        return self.compiled[key]

    def _schedule_and_emit(self, part: Part, bytes_read: int) -> Program:
        fusion = part.fusion
        scheduler, steps = plan(part, self.target)
        lowered = lower(fusion, apply_steps(steps, fusion), self.target)
        kernel = self.backend.legalize(lowered.kernel)
        name = f"fusedsl_{fusion.name}_{self.kernels}"
        self.kernels += 1
        launcher = self.backend.emit(kernel, name)

        moved = bytes_read + sum(buffer.nbytes for buffer in kernel.outputs)
        report = KernelReport(name, scheduler, self.backend.name, moved)
        program = Program(len(fusion.inputs), kernels=[report], bytes_moved=moved)
        made = program.add_call(launcher, range(len(fusion.inputs)), len(kernel.outputs))
        numbers = dict(zip(lowered.results, made, strict=False))
        if lowered.unfinished:
            rest = self.program(second_step(fusion.name, lowered.unfinished))
            finished = (tensor for expr in lowered.unfinished for tensor in expr.outputs)
            numbers.update(
                zip(finished, program.add_program(rest, made[len(numbers) :]), strict=True)
            )
        program.results = [numbers[tensor] for tensor in fusion.outputs]
        return program


def _number_of(tensor: TensorView, numbers: dict[TensorView, int], program: Program) -> int:
    """Reshaping an array and spelling out a literal move no data, so they need no kernel."""
    if tensor not in numbers:
        sources = [stored_as(tensor)] if stored_as(tensor) in numbers else []
        rest = extract("view", sources, [tensor])

        def run(*arrays: Any) -> Sequence[Any]:
            return evaluate(rest, arrays)

        numbers[tensor] = program.add_call(run, [numbers[source] for source in sources], 1)[0]
    return numbers[tensor]
