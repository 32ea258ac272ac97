"""Compiles a loop or a branch over large arrays as one launch, whose kernels are its phases."""

from collections.abc import Callable
from dataclasses import replace

from fusedsl.ir.control_flow import RegionOp
from fusedsl.ir.fusion import Fusion
from fusedsl.machine.facts import target_of_phases
from fusedsl.program.job import Job
from fusedsl.program.phases.bodies import Bodies
from fusedsl.program.phases.driver import write_driver
from fusedsl.program.phases.moves import Moves
from fusedsl.program.program import CompiledKernel, KernelReport
from fusedsl.schedule.planning import ExtractedSegment


def compile_phases(
    loop: Fusion, job: Job, compile_body: Callable[[Fusion, Job], Fusion]
) -> CompiledKernel:
    """Compile a Fusion that has just one region, whose operands are its inputs."""
    [region] = (expr for expr in loop.exprs() if isinstance(expr, RegionOp))
    name, footprint = job.next_kernel_name, _footprint(region)
    backend = replace(job.backend, target=target_of_phases(job.target, footprint))
    # An error in a body is raised: XLA cannot stand in for one phase, only for all of the loop.
    inner = Job(f"{job.name}_phase", backend, job.options)
    bodies = Bodies(lambda body: compile_body(body, inner), Moves(backend, name))
    lowered = write_driver(loop, region, bodies)
    kernel = job.backend.legalize(lowered.kernel, name)
    launcher = job.make_launcher(job.backend, job.backend.emit(kernel, name), kernel.inputs)
    report = KernelReport(name, "phases", backend.name, kernel.nbytes)
    part = ExtractedSegment(loop, [])
    return CompiledKernel(report, part, (), loop, lowered, kernel, job.backend, launcher)


def _footprint(region: RegionOp) -> int:
    """Count the bytes that one run of a body is given."""
    return sum(tensor.nbytes for tensor in region.bodies[0].inputs)
