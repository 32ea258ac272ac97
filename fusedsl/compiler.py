"""The pipeline, from a jaxpr to a Program."""

from jax.extend.core import Jaxpr

from fusedsl.backends.registry import choose_backend
from fusedsl.errors import FusionError
from fusedsl.frontend.importer import import_jaxpr, import_whole
from fusedsl.generate import generate_kernels
from fusedsl.options import Options
from fusedsl.passes.one_pass import hoist_factors, use_welford
from fusedsl.passes.simplify import simplify
from fusedsl.program import Program


def compile_jaxpr(jaxpr: Jaxpr, name: str, options: Options, platform: str) -> Program:
    backend = choose_backend(options, platform)
    if backend is None:
        reason = "fusion is off" if options.backend else f"there is no back end for {platform}"
        return _checked(Program(import_whole(jaxpr, name, reason)), options)
    fusion = import_jaxpr(jaxpr, name)
    fusion = simplify(fusion)
    fusion = use_welford(fusion, backend.target.fast_memory)
    fusion = hoist_factors(fusion, backend.target.fast_memory)
    fusion = simplify(fusion)
    fusion = generate_kernels(fusion, backend)
    return _checked(Program(fusion), options)


def _checked(program: Program, options: Options) -> Program:
    if options.strict and program.fallbacks:
        first = program.fallbacks[0]
        raise FusionError(
            f"{first.location}: {program.fusion.name} is strict, and {first.op} has no kernel: "
            f"{first.reason}"
        )
    return program
