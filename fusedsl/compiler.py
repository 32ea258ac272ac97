"""The pipeline, from a jaxpr to a Program."""

from collections.abc import Callable, Mapping, Set
from contextvars import copy_context
from dataclasses import replace
from functools import partial
from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn

from fusedsl import limits, switches
from fusedsl.autotune import generator_for
from fusedsl.backends.registry import Backend, choose_backend
from fusedsl.by_hand import WithFusion, compile_by_hand
from fusedsl.errors import FusionError, Refusal
from fusedsl.faults import Faults, users_own
from fusedsl.frontend.importer import import_jaxpr, import_whole
from fusedsl.generate import generate_kernels
from fusedsl.ir.declarations import alias_fault
from fusedsl.ir.fusion import Fusion, Location
from fusedsl.loops import alternate_buffers
from fusedsl.options import Options
from fusedsl.overwriting import run_after_caller
from fusedsl.passes.pipeline import optimize, with_own_passes
from fusedsl.passes.simplify import simplify
from fusedsl.program import Program
from fusedsl.reproducer import report_of, script_for
from fusedsl.rescue import Rescue
from fusedsl.segment.centring import centre_cotangents
from fusedsl.segment.pairs import sums_to_unroll
from fusedsl.segment.placement import left_to_xla
from fusedsl.sharding.partition import partition
from fusedsl.siblings import share_launches
from fusedsl_primitives import (
    Site,
    cached_by_jaxpr,
    is_repeated,
    is_strict,
    jaxpr_to_compile,
    overwrites_within,
    user_location,
)

_FAILED_TO_BUILD: set[tuple[str, str]] = set()  # fusions' names, with their platforms


def as_it_runs(jaxpr: Jaxpr, name: str, options: Options, site: Site) -> Program:
    """Its kernels are built only if some have failed to build before."""
    if (name, site.platform) in _FAILED_TO_BUILD:
        return compile_jaxpr(jaxpr, name, options, site=site, builds_at_once=True)
    return compile_jaxpr(jaxpr, name, options, site=site)


def runnable(jaxpr: Jaxpr, name: str, options: Options, site: Site) -> Callable[..., list[Any]]:
    """The program, with its kernels built."""
    program = compile_jaxpr(jaxpr, name, options, site=site)
    if not options.strict and not _builds(program, _backend_for(options, site, False)):
        _FAILED_TO_BUILD.add((name, site.platform))
        program = as_it_runs(jaxpr, name, options, site)
    if switches.is_on(switches.CHECK) and program.kernel_calls and not site.is_exported:
        from fusedsl.checking.watching import watched

        left = () if options.strict else range(len(jaxpr.eqns))
        return watched(program, None if options.passes else jaxpr, left, site.platform != "cpu")
    waiting = [pair.operand for pair in site.overwrites if pair.waits]
    return partial(run_after_caller, program, waiting) if waiting else program


@cached_by_jaxpr
def compile_jaxpr(
    jaxpr: Jaxpr, name: str, options: Options, site: Site, builds_at_once: bool = False
) -> Program:
    strict = _is_strict_anywhere(jaxpr, options)
    backend = _backend_for(options, site, strict)
    if isinstance(backend, Refusal):
        refusal = replace(backend, is_forbidden=strict)
        return _checked(Program(import_whole(jaxpr, name, refusal)), options)
    # The kernels of shards are made while XLA compiles, when it is too late to begin again.
    is_last_chance = builds_at_once or (site.is_partitioned and not options.strict)
    # A loop has a quicker way around the copy: see loops.py.
    cuts = backend.can_overwrite and not all(pair.is_carry for pair in site.overwrites)
    backend = replace(backend, builds_at_once=is_last_chance, cuts_to_overwrite=cuts)
    faults = Faults(name, strict)
    try:
        # In a context of its own, so that no interrupt can leave a FusionGuard active.
        program = copy_context().run(_by_hand_or_not, jaxpr, name, options, site, backend)
    except Exception as error:
        if _has_repeats(jaxpr):
            raise faults.without_way_out(error) from error
        program = Program(import_whole(jaxpr, name, faults.reason_for(error)))
    faults.warn(partial(report_of, program=jaxpr))
    return _checked(program, options)


def _by_hand_or_not(
    jaxpr: Jaxpr, name: str, options: Options, site: Site, backend: Backend
) -> Program:
    if not isinstance(options, WithFusion):
        return _compiled(jaxpr, name, options, site, backend)
    rescue = Rescue(Faults(name, options.strict), backend, keeps_bits=False)
    with users_own(FusionError):
        program = compile_by_hand(jaxpr, name, options, site, backend, rescue.if_declined)
    return program or options.noted(_compiled(jaxpr, name, options, site, backend))


def _compiled(jaxpr: Jaxpr, name: str, options: Options, site: Site, backend: Backend) -> Program:
    limits.check_limit(len(jaxpr.eqns), limits.FUSION_OPERATIONS, "operations in a fusion")
    of_bodies = overwrites_within(jaxpr, site.overwrites)
    left = {} if options.strict else left_to_xla(jaxpr)
    if (centred := centre_cotangents(jaxpr, left)) is not jaxpr:
        jaxpr, left = centred, {} if options.strict else left_to_xla(centred)
    jaxpr = alternate_buffers(jaxpr, partial(_program_of_body, site, of_bodies))
    fusion = import_jaxpr(jaxpr, name, left, sums_to_unroll(jaxpr))
    fusion.aliases = {
        pair.result: len(fusion.inputs) + pair.operand
        for pair in site.overwrites
        if not alias_fault(fusion.outputs[pair.result], fusion.inputs[pair.operand])
    }
    keeps_bits = _has_repeats(jaxpr)
    lines = frozenset(user_location(eqn) for eqn in jaxpr.eqns if is_strict(eqn))
    generate = partial(
        _despite_faults, backend=backend, options=options, keeps_bits=keeps_bits, strict_lines=lines
    )
    if site.is_partitioned:
        strict = _is_strict_anywhere(jaxpr, options)
        return Program(partition(simplify(fusion), backend.target, strict, keeps_bits, generate))
    return Program(generate(fusion))


def _program_of_body(site: Site, overwrites: Mapping[Jaxpr, Any], call: JaxprEqn) -> Program:
    jaxpr, compiler = call.params["jaxpr"], call.params["compiler"]
    site = site._replace(overwrites=overwrites.get(jaxpr, ()))
    flat, _ = jaxpr_to_compile(jaxpr, compiler)
    return compile_jaxpr(flat, compiler.name, compiler.options, site=site)


def _on_one_device(
    fusion: Fusion, backend: Backend, autotune: bool = False, rescue: Rescue | None = None
) -> Fusion:
    fusion = optimize(fusion, backend.target.fast_memory)
    generator = generator_for(backend, fusion, autotune)
    fusion = generate_kernels(fusion, generator, rescue.stand_in if rescue else None)
    return share_launches(fusion, backend, rescue.faults if rescue else None)


def _despite_faults(
    fusion: Fusion,
    backend: Backend,
    options: Options,
    keeps_bits: bool,
    strict_lines: Set[Location],
) -> Fusion:
    """An error in one segment costs that its kernel, and an error before there are any, all."""
    rescue = Rescue(Faults(fusion.name, options.strict), backend, keeps_bits, strict_lines)
    try:
        fusion = with_own_passes(fusion, options.passes)
        compiled = _on_one_device(fusion, backend, options.autotune, rescue)
    except Exception as error:
        compiled = rescue.of_all(fusion, error)
    rescue.faults.warn(partial(script_for, fusion, backend, replay))
    return compiled


def replay(fusion: Fusion, backend: Backend) -> None:
    """What a reproducer calls."""
    _on_one_device(fusion, replace(backend, builds_at_once=True))


def _has_repeats(jaxpr: Jaxpr) -> bool:
    return any(map(is_repeated, jaxpr.eqns))


def _builds(program: Program, backend: Backend | Refusal) -> bool:
    if isinstance(backend, Refusal):
        return True
    try:
        for call in program.launchers:
            backend.build(call.run, call.inputs)
    except Exception:  # it will be met again, at the segment that it belongs to
        return False
    return True


def _is_strict_anywhere(jaxpr: Jaxpr, options: Options) -> bool:
    """An inner function's `strict` forbids what would leave the whole fusion to XLA."""
    return options.strict or (options.backend != "xla" and any(map(is_strict, jaxpr.eqns)))


def _backend_for(options: Options, site: Site, strict: bool) -> Backend | Refusal:
    backend = choose_backend(options, site.platform, site.card)
    if isinstance(backend, Refusal):
        return backend
    if site.is_exported and not strict:
        return Refusal("what is exported should load anywhere", "strict=True exports the kernels")
    return backend if site.obstacle is None else Refusal(*site.obstacle)


def _checked(program: Program, options: Options) -> Program:
    refusals = [call.refusal for call in program.calls if call.refusal is not None]
    for fallback, refusal in zip(program.fallbacks, refusals, strict=True):
        if options.strict or refusal.is_forbidden:
            part = "" if options.strict else "a function inside "
            raise fallback.under_strict(part + program.fusion.name)
    return program
