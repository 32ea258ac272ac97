"""Lowers a loop or a branch over large arrays to one launch, whose kernels are its phases."""

from collections.abc import Callable
from dataclasses import replace

from fusedsl.ir.control_flow import RegionOp
from fusedsl.ir.fusion import Fusion
from fusedsl.kernel.lowering.lower import Lowered
from fusedsl.machine.facts import target_of_phases
from fusedsl.program.job import Job
from fusedsl.program.phases.bodies import Bodies
from fusedsl.program.phases.driver import write_driver
from fusedsl.program.phases.moves import Moves
from fusedsl.program.phases.padding import with_padded_rows
from fusedsl.program.phases.time_tiling import choose_steps, with_steps_together
from fusedsl.program.program import CompiledKernel
from fusedsl.segment.segment import Segment


def lower_in_phases(
    fusion: Fusion,
    job: Job,
    compile_fusion: Callable[[Fusion, Job], Fusion],
    compile_segment: Callable[[Segment, Job], CompiledKernel],
) -> tuple[Lowered, str]:
    """Return the driver of a Fusion that has nothing but one region, and a note for `explain`."""
    [region] = fusion.exprs()
    assert isinstance(region, RegionOp)
    footprint = sum(tensor.nbytes for tensor in region.bodies[0].inputs)
    target = target_of_phases(job.target, footprint)
    # This job raises its errors: XLA cannot stand in for one phase, but only for the whole.
    inner = Job(f"{job.name}_phase", replace(job.backend, target=target), job.options)
    if (steps := choose_steps(region, target)) > 1:
        rewritten = with_steps_together(fusion, steps, target, lambda x: compile_segment(x, inner))
        note = f"{steps} steps share each pass over memory"
    else:
        rewritten = with_padded_rows(fusion, target)
        note = "" if rewritten is fusion else "its rows are padded to whole vectors"
    bodies = Bodies(lambda body: compile_fusion(body, inner), Moves(inner.backend, inner.name))
    kernel = write_driver(rewritten, bodies)
    return Lowered(kernel, dict(zip(fusion.outputs, kernel.outputs, strict=True)), {}), note
