"""The pipeline, from a jaxpr to a Program."""

from functools import partial

from jax.extend.core import Jaxpr

from fusedsl.autotune import generator_for
from fusedsl.backends.registry import Backend, choose_backend
from fusedsl.by_hand import WithFusion, compile_by_hand
from fusedsl.errors import FusionError
from fusedsl.frontend.importer import import_jaxpr, import_whole
from fusedsl.generate import generate_kernels
from fusedsl.ir.fusion import Fusion
from fusedsl.loops import alternate_buffers
from fusedsl.options import Options
from fusedsl.passes.pipeline import optimize
from fusedsl.passes.simplify import simplify
from fusedsl.program import Program
from fusedsl.segment.placement import left_to_xla
from fusedsl.sharding.partition import partition
from fusedsl.siblings import share_launches
from fusedsl_primitives import Site, cached_by_jaxpr


@cached_by_jaxpr
def compile_jaxpr(jaxpr: Jaxpr, name: str, options: Options, site: Site) -> Program:
    backend = choose_backend(options, site.platform)
    if reason := _obstacle(options, site, backend):
        return _checked(Program(import_whole(jaxpr, name, reason)), options)
    assert backend is not None
    if isinstance(options, WithFusion):
        program = compile_by_hand(jaxpr, name, options, site, backend)
        return program or options.noted(_compiled(jaxpr, name, options, site, backend))
    return _compiled(jaxpr, name, options, site, backend)


def _compiled(jaxpr: Jaxpr, name: str, options: Options, site: Site, backend: Backend) -> Program:
    jaxpr = alternate_buffers(jaxpr, partial(compile_jaxpr, site=site))
    fusion = import_jaxpr(jaxpr, name, {} if options.strict else left_to_xla(jaxpr))
    generate = partial(_on_one_device, backend=backend, options=options)
    if site.is_partitioned:
        fusion = partition(simplify(fusion), backend.target, options.strict, generate)
    else:
        fusion = generate(fusion)
    return _checked(Program(fusion), options)


def _on_one_device(fusion: Fusion, backend: Backend, options: Options) -> Fusion:
    fusion = optimize(fusion, backend.target.fast_memory, options.passes)
    fusion = generate_kernels(fusion, generator_for(backend, fusion, options.autotune))
    return share_launches(fusion, backend)


def _obstacle(options: Options, site: Site, backend: Backend | None) -> str | None:
    if backend is None:
        return "fusion is off" if options.backend else f"there is no back end for {site.platform}"
    if site.is_exported and not options.strict:
        return "what is exported should load anywhere"
    return site.obstacle


def _checked(program: Program, options: Options) -> Program:
    if options.strict and program.fallbacks:
        first = program.fallbacks[0]
        raise FusionError(
            f"{first.location}: {program.fusion.name} is strict, and {first.op} has no kernel: "
            f"{first.reason}"
        )
    return program
