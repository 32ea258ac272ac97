"""The way into the compiler: chooses a back end, sets up a job, and builds its kernels."""

from collections.abc import Callable
from contextvars import copy_context
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
from jax.extend.core import Jaxpr

import fusedsl_primitives as primitives
from fusedsl import compiler
from fusedsl.backends.base import Backend
from fusedsl.backends.registry import choose_backend
from fusedsl.driver.recovery.boundaries import Recovery
from fusedsl.errors import FusionError, Refusal
from fusedsl.frontend.importer import ImportedJaxpr, has_known_shapes, import_whole
from fusedsl.ir.fusion import Fusion
from fusedsl.loops.groups import first_region
from fusedsl.machine.facts import Execution
from fusedsl.placement.choose import Setting
from fusedsl.placement.loops import needs_usual_order
from fusedsl.program.job import Job
from fusedsl.program.overwriting import run_after_caller
from fusedsl.program.program import KernelCall, Program
from fusedsl.support import switches
from fusedsl.support.options import Options
from fusedsl_primitives import Loop, Site

_AUTOMATIC = "scheduled automatically: the Fusion's own schedule is only for a plain call of it"
_AUTOMATIC_AROUND_LOOPS = "scheduled automatically: only a CPU takes a schedule with loops in it"
_FAILED_TO_BUILD: set[tuple[str, str]] = set()  # fusions' names, with their platforms


@dataclass(frozen=True, eq=False)
class UserFusion:
    """A Fusion with a schedule or aliases, for one call's shapes, as the primitive carries it."""

    fusion: Fusion
    name: str  # of the primitive's fusion, until a transformation renames that

    def fusion_for(self, jaxpr: Jaxpr, name: str) -> Fusion | None:
        """Return a copy to compile, or None if `jaxpr` is transformed or has lost results."""
        ends = ((jaxpr.invars, self.fusion.inputs), (jaxpr.outvars, self.fusion.outputs))
        if name != self.name or any(len(atoms) != len(tensors) for atoms, tensors in ends):
            return None
        fusion = self.fusion.copy()
        fusion.name = name
        if any(x.size == 0 for expr in fusion.exprs() for x in (*expr.inputs, *expr.outputs)):
            fusion.schedule = []  # only the passes know what to do with empty arrays
        return fusion


class Request(NamedTuple):
    """All that a compilation depends on, beside its jaxpr."""

    name: str
    options: Options
    site: Site
    loop: Loop | None
    user_fusion: UserFusion | None


def program_for(jaxpr: Jaxpr, request: Request) -> Program:
    """Return the program as it would run. Its kernels are built only if some have failed to."""
    return _compile(jaxpr, request, (request.name, request.site.platform) in _FAILED_TO_BUILD)


def build(jaxpr: Jaxpr, request: Request) -> Callable[..., list[Any]]:
    """Return the program as a JAX function, with its kernels built."""
    name, options, site, *_ = request
    program = program_for(jaxpr, request)
    if not options.strict and not _can_build(program):
        _FAILED_TO_BUILD.add((name, site.platform))
        program = program_for(jaxpr, request)
    if switches.is_on(switches.CHECK) and program.kernel_calls and not site.is_exported:
        from fusedsl.checking.runtime_check import with_runtime_check

        left = () if options.strict else range(len(jaxpr.eqns))
        source = None if options.passes else jaxpr
        return with_runtime_check(program, source, left, on_gpu=site.platform != "cpu")
    waiting = [pair.operand for pair in site.overwrites if pair.waits]
    return partial(run_after_caller, program, waiting) if waiting else program


def study(jaxpr: Jaxpr, options: Options, loop: Loop | None) -> ImportedJaxpr | None:
    """Import and place a jaxpr while it is traced, for the device that it will likely run on.

    Return None if it will get no kernels. Another device would only make some choices slower.
    """
    setting = _expected_setting(jaxpr, options, loop)
    return None if setting is None else copy_context().run(setting.study, jaxpr)


def loops_for_kernels(jaxpr: Jaxpr, options: Options, loop: Loop | None) -> list[int]:
    """List the positions of the loops that kernels will likely run whole, as `study` foresees."""
    setting = _expected_setting(jaxpr, options, loop)
    return [] if setting is None else sorted(copy_context().run(setting.loops_for_kernels, jaxpr))


def _expected_setting(jaxpr: Jaxpr, options: Options, loop: Loop | None) -> Setting | None:
    platform = {"cpu": "cpu", "triton": "cuda", "mosaic": "cuda"}.get(options.backend or "")
    try:
        card = primitives.find_card(jax.devices())
        backend = choose_backend(options, platform or jax.default_backend(), card)
    except FusionError:  # a mistake of the user's, which is for the compiler to raise
        return None
    if isinstance(backend, Refusal) or not has_known_shapes(jaxpr):
        return None
    return Setting(backend.target, options.strict, loop)


def _can_build(program: Program) -> bool:
    """Build the final kernels. To build each as it is made would also build those replaced."""
    distinct = {call.run: call for call in program.calls if isinstance(call, KernelCall)}
    try:
        for call in distinct.values():
            call.members[0].backend.build(call.run, call.inputs)
    except Exception:  # it will be met again, inside the boundary that it belongs to
        return False
    return True


@primitives.cached_by_jaxpr
def _compile(jaxpr: Jaxpr, request: Request, builds_at_once: bool) -> Program:
    name, options, site, loop, user = request
    strict_lines = set(map(primitives.user_location, filter(primitives.is_strict, jaxpr.eqns)))
    strict = options.strict or (options.backend != "xla" and bool(strict_lines))
    backend = _backend_for(options, site, strict)
    if isinstance(backend, Refusal):
        refusal = replace(backend, is_forbidden=strict)
        return _check_strictness(Program(import_whole(jaxpr, name, refusal)), options)
    own = user.fusion_for(jaxpr, name) if user and not site.is_partitioned else None
    job = Job(
        name,
        backend,
        options,
        site,
        # Of a loop outside the fused function, only its carry shows.
        loop=loop or (Loop() if any(pair.is_carry for pair in site.overwrites) else None),
        user_fusion=own if own and _compiles_from_itself(own, backend) else None,
        user_aliases=own.aliases if own else {},
        is_strict=strict,
        needs_bitwise_match=any(map(primitives.is_rematerialized, jaxpr.eqns)),
        may_reorder_sums=not needs_usual_order(jaxpr.eqns),
        # The kernels of shards are made while XLA compiles, when it is too late to begin again.
        builds_at_once=builds_at_once or (site.is_partitioned and not options.strict),
        recover=Recovery(strict_lines),
    )
    if options.autotune:
        from fusedsl.tuning.autotune import fastest_variant

        job = replace(job, choose_variant=fastest_variant)
    # In a context of its own, so that no interrupt can leave a FusionGuard active.
    fusion = copy_context().run(compiler.compile_jaxpr, jaxpr, job)
    program = _check_strictness(Program(fusion, job.whole_bodies), options)
    if user and (own or user.fusion).schedule and job.user_fusion is None:
        why = _AUTOMATIC_AROUND_LOOPS if own else _AUTOMATIC
        for call in program.fusion.container.of(KernelCall):
            notes = filter(None, [call.report.note, why])
            call.report = replace(call.report, note="; ".join(notes))
    return program


def _compiles_from_itself(own: Fusion, backend: Backend) -> bool:
    """Tell whether to compile a user's Fusion. Only its jaxpr can leave a loop to XLA."""
    has_loop_kernels = backend.target.execution is Execution.VECTOR_LOOPS
    return first_region(own) is None or (bool(own.schedule) and has_loop_kernels)


def _backend_for(options: Options, site: Site, strict: bool) -> Backend | Refusal:
    backend = choose_backend(options, site.platform, site.card)
    if isinstance(backend, Refusal):
        return backend
    if site.is_exported and not strict:
        return Refusal("what is exported should load anywhere", "strict=True exports the kernels")
    return backend if site.obstacle is None else Refusal(*site.obstacle)


def _check_strictness(program: Program, options: Options) -> Program:
    """Return `program`, or raise if it leaves to XLA what it must not."""
    for fallback, call in zip(program.fallbacks, program.xla_calls, strict=True):
        if options.strict or call.refusal.is_forbidden:
            part = "" if options.strict else "a function inside "
            raise fallback.under_strict(part + program.fusion.name)
    return program
