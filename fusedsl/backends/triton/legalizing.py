"""The passes between lowering and Triton."""

from dataclasses import dataclass, fields

from fusedsl.backends.triton.warps import choose_warps, has_spare_registers
from fusedsl.kernel.nodes import Kernel
from fusedsl.kernel.pipelining import load_ahead
from fusedsl.kernel.rotation import rotate_rows
from fusedsl.kernel.whole_vectors import use_whole_vectors
from fusedsl.schedule.target import Target


@dataclass(frozen=True, eq=False, kw_only=True)
class TritonKernel(Kernel):
    warps: int


def for_triton(kernel: Kernel, target: Target) -> TritonKernel:
    """Each pass takes registers. Arrays that fit in fast memory are not worth code for edges."""
    warps = choose_warps(kernel)
    if has_spare_registers(kernel, warps):
        kernel = rotate_rows(kernel, target.fast_memory)
        # Triton's own `num_stages` does nothing to a loop that has no matrix product.
        if has_spare_registers(staged := load_ahead(kernel), warps):
            kernel = staged
        kernel = use_whole_vectors(kernel, target.fast_memory)
    return TritonKernel(**{f.name: getattr(kernel, f.name) for f in fields(kernel)}, warps=warps)
