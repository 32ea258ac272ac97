"""The passes between lowering and Triton."""

from dataclasses import dataclass, fields

from fusedsl.backends.triton.products import finished_products, stages_for, warps_for
from fusedsl.backends.triton.warps import choose_warps, has_spare_registers
from fusedsl.kernel.nodes import Kernel, Value, products_of
from fusedsl.kernel.pipelining import load_ahead
from fusedsl.kernel.rotation import rotate_rows
from fusedsl.kernel.whole_vectors import use_whole_vectors
from fusedsl.schedule.target import Target


@dataclass(frozen=True, eq=False, kw_only=True)
class TritonKernel(Kernel):
    warps: int
    stages: int  # turns of a loop whose factors are in shared memory at once
    sealed: frozenset[Value]  # what reads these must not be merged into them


def for_triton(kernel: Kernel, target: Target) -> TritonKernel:
    """Each pass takes registers. Arrays that fit in fast memory are not worth code for edges."""
    if products_of(kernel):
        return _launched(kernel, warps_for(kernel), stages_for(kernel, target))
    warps = choose_warps(kernel)
    if has_spare_registers(kernel, warps):
        kernel = rotate_rows(kernel, target.fast_memory)
        # Triton's own `num_stages` does nothing to a loop that has no matrix product.
        if has_spare_registers(staged := load_ahead(kernel), warps):
            kernel = staged
        kernel = use_whole_vectors(kernel, target.fast_memory)
    return _launched(kernel, warps, stages=1)


def _launched(kernel: Kernel, warps: int, stages: int) -> TritonKernel:
    parts = {part.name: getattr(kernel, part.name) for part in fields(kernel)}
    return TritonKernel(**parts, warps=warps, stages=stages, sealed=finished_products(kernel))
