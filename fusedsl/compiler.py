"""The pipeline, from a jaxpr to calls of kernels. docs/architecture.md follows a softmax down it.

Automatic schedules and the user's own take the same path. Errors are not handled here: what a stage
under `falls_back_to_xla` raises goes to `driver/recovery/`, which lets XLA run that part.
"""

from dataclasses import replace
from functools import lru_cache, partial

from jax.extend.core import Jaxpr, jaxprs_in_params

from fusedsl.frontend.importer import import_jaxpr
from fusedsl.ir.fusion import Fusion
from fusedsl.ir.identity import structure
from fusedsl.jaxpr.centring import centre_cotangents
from fusedsl.jaxpr.residuals import find_tiled
from fusedsl.kernel.lowering.lower import Lowered, lower
from fusedsl.kernel.sequential.lower import lower_loops
from fusedsl.loops.groups import Group, first_region, group_around
from fusedsl.loops.plan import Strategy
from fusedsl.loops.rewrites import prepare_body, prepare_regions
from fusedsl.loops.straight_code import find_straight_code
from fusedsl.passes.pipeline import optimize, run_user_passes
from fusedsl.passes.short_sums import sums_to_unroll
from fusedsl.program.double_buffering import double_buffer_loops
from fusedsl.program.horizontal import fuse_horizontally
from fusedsl.program.job import Job, falls_back_to_xla
from fusedsl.program.overwriting import declare_aliases, overwrite_inputs
from fusedsl.program.phases.lower import lower_in_phases
from fusedsl.program.program import CompiledKernel, KernelReport, replace_group, replace_with_calls
from fusedsl.program.scheduled_loops import replace_scheduled_loops
from fusedsl.schedule.planning import ExtractedSegment, KernelSource, Plan, Variant, choose_schedule
from fusedsl.schedule.segmenting import cut_into_segments, segments_due
from fusedsl.segment.segment import Segment
from fusedsl.sharding.partition import partition


@falls_back_to_xla
def compile_jaxpr(jaxpr: Jaxpr, job: Job) -> Fusion:
    """Compile a flat jaxpr into a Fusion of calls: kernels, and what is left to XLA."""
    if (fusion := job.user_fusion) is None:
        jaxpr = centre_cotangents(jaxpr, lambda x: find_tiled(job.setting.study(x)))
        whole = () if job.site.is_partitioned else job.setting.loops_for_kernels(jaxpr)
        job.whole_bodies.update(x for n in whole for x in jaxprs_in_params(jaxpr.eqns[n].params))
        imported = import_jaxpr(double_buffer_loops(jaxpr, job.site, whole), job.name)
        declare_aliases(imported.fusion, job.site)
        imported.fusion.aliases = dict(job.user_aliases) or imported.fusion.aliases
        left = job.setting.left_to_xla(imported, whole)  # where no kernel is expected to pay
        fusion = imported.with_choices(left, sums_to_unroll(imported), whole).fusion
    else:
        job.whole_bodies.update(x for eqn in jaxpr.eqns for x in jaxprs_in_params(eqn.params))
    fusion = run_user_passes(fusion, job.options.passes)
    if job.site.is_partitioned:  # each shard is compiled once XLA has chosen the shardings
        return partition(fusion, job, compile_fusion)
    return compile_fusion(fusion, job)


@falls_back_to_xla
def compile_fusion(fusion: Fusion, job: Job) -> Fusion:
    """Compile a Fusion for one device."""
    fusion = make_loop_kernels(fusion, job)
    if not fusion.schedule:  # the user's schedule names tensors that passes would replace
        fusion = optimize(make_straight_kernels(fusion, job), job.target)
    fusion = make_kernels(fusion, job)
    fusion = overwrite_inputs(fusion, job)
    return fuse_horizontally(fusion, job)


def make_loop_kernels(fusion: Fusion, job: Job) -> Fusion:
    """Replace each loop or branch, with the work around it that should join it, by a call."""
    if first_region(fusion) is None:
        return fusion
    if fusion.schedule:
        stages = partial(compile_loop, job=job), partial(make_loop_kernels, job=job)
        return replace_scheduled_loops(fusion, job.target, *stages)
    fusion = prepare_regions(fusion)
    while (region := first_region(fusion)) is not None:
        group = group_around(region, fusion, job.target)
        fusion = replace_group(fusion, group, compile_loop(group, job))
    return fusion


def make_straight_kernels(fusion: Fusion, job: Job) -> Fusion:
    """Replace each long piece of small code by one call."""
    if job.may_reorder_sums and any(find_straight_code(fusion, job.target)):
        fusion = prepare_body(fusion)
        while (group := next(find_straight_code(fusion, job.target), None)) is not None:
            fusion = replace_group(fusion, group, compile_loop(group, job))
    return fusion


def compile_loop(group: Group, job: Job) -> CompiledKernel:
    """Return the kernel of a group of loops. Equal groups share one."""
    part = ExtractedSegment(group.fusion, ())
    if (source := KernelSource(structure(group.fusion), part)) not in job.kernels:
        name, backend = job.next_kernel_name, job.backend
        if group.plan.strategy is Strategy.PHASES:
            lowered, note = lower_in_phases(group.fusion, job, compile_fusion, compile_segment)
        else:
            lowered, note = lower_loops(group.fusion, group.plan, job.target), ""
        kernel = backend.legalize(lowered.kernel, name)
        launcher = job.make_launcher(backend, backend.emit(kernel, name), kernel.inputs)
        report = KernelReport.of_loops(name, group, kernel, backend, note)
        stages = part, (), group.fusion, lowered, kernel
        job.kernels[source] = CompiledKernel(report, *stages, backend, launcher)
    return job.kernels[source]


def make_kernels(fusion: Fusion, job: Job) -> Fusion:
    """Replace all segments by calls. A split reduction leaves its last step for another round."""
    is_finished = False
    while not is_finished:
        fusion, parts = cut_into_segments(fusion, job.target, job.cuts_to_overwrite)
        kernels = {part: compile_segment(part, job) for part in segments_due(parts, job.target)}
        fusion, is_finished = replace_with_calls(fusion, parts, kernels)
    return fusion


@falls_back_to_xla
def compile_segment(segment: Segment, job: Job) -> CompiledKernel:
    """Return the kernel of a segment. Equal segments, such as a model's layers, share one."""
    source = KernelSource.of(segment)
    if source not in job.kernels:
        variant = job.choose_variant(source, job)  # without autotuning, just the job's target
        job.kernels[source] = compile_variant(segment, source, variant, job)
    return job.kernels[source]._replace(part=source.part)


def compile_variant(
    segment: Segment, source: KernelSource, variant: Variant, job: Job
) -> CompiledKernel:
    """Schedule and lower a segment, run the back end's passes over it, and emit it."""
    name, backend = job.next_kernel_name, replace(job.backend, target=variant.target)
    fusion, plan, lowered = lower_segment(source, variant)
    kernel = backend.legalize(lowered.kernel, name)
    launcher = job.make_launcher(backend, backend.emit(kernel, name), kernel.inputs)
    report = KernelReport.of(name, segment, plan, lowered, backend)
    stages = source.part, plan.steps, fusion, lowered, kernel
    return CompiledKernel(report, *stages, backend, launcher)


@lru_cache(maxsize=1024)  # so that equal segments of different fusions get the same code too
def lower_segment(source: KernelSource, variant: Variant) -> tuple[Fusion, Plan, Lowered]:
    """Choose a schedule, and turn the scheduled Fusion into the kernel IR."""
    plan, nests = source.user_schedule or choose_schedule(source.part, variant)
    return source.part.fusion, plan, lower(source.part.fusion, nests, variant.target)
