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
from fusedsl.program.phases.time_tiling import choose_steps, with_steps_together


def lower_in_phases(
    fusion: Fusion, job: Job, compile_body: Callable[[Fusion, Job], Fusion]
) -> tuple[Lowered, str]:
    """Return the driver of a Fusion that has nothing but one region, and a note for `explain`."""
    [region] = fusion.exprs()
    assert isinstance(region, RegionOp)
    footprint = sum(tensor.nbytes for tensor in region.bodies[0].inputs)
    backend = replace(job.backend, target=target_of_phases(job.target, footprint))
    # This job raises its errors: XLA cannot stand in for one phase, but only for the whole.
    inner = Job(f"{job.name}_phase", backend, job.options)
    bodies = Bodies(lambda body: compile_body(body, inner), Moves(backend, inner.name))
    if (steps := choose_steps(region, backend.target)) == 1:
        return write_driver(fusion, bodies), ""
    tiled = with_steps_together(fusion, steps)
    lowered = write_driver(tiled, bodies)
    results = dict(zip(fusion.outputs, lowered.kernel.outputs, strict=True))
    return lowered._replace(results=results), f"{steps} steps share each pass over memory"
