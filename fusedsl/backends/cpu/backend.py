"""The CPU back end: loops over vectors, compiled by LLVM and called through XLA's FFI."""

from collections.abc import Sequence

import jax

from fusedsl.backends.base import Backend, Launcher
from fusedsl.backends.cpu.codegen import emitter, horizontal
from fusedsl.backends.cpu.host import host
from fusedsl.backends.cpu.passes import prefetch
from fusedsl.backends.cpu.passes.microkernel import lower_matmul_tiles
from fusedsl.backends.cpu.passes.nontemporal import (
    mark_nontemporal_stores,
    misaligned_phases,
    unmark_misaligned_phases,
)
from fusedsl.backends.cpu.passes.partition_loops import partition_loops
from fusedsl.backends.cpu.passes.prefetch_steps import prefetch_later_steps
from fusedsl.backends.cpu.runtime import calls
from fusedsl.backends.cpu.scratch import scratch_clashes
from fusedsl.kernel.aliasing import joint_aliases
from fusedsl.kernel.nodes import Kernel, launches_of
from fusedsl_primitives import fence


class CpuBackend(Backend):
    name = platform = "cpu"
    proofs = (scratch_clashes, misaligned_phases)
    passes = (
        prefetch.prefetch_next_row,  # keep memory busy during the later passes over a row
        partition_loops,  # peel the edges, so that interiors need no mask
        lower_matmul_tiles,  # Contract -> packed panels and a register micro-kernel
        prefetch.prefetch_next_tiles,  # keep memory busy during the micro-kernel
        mark_nontemporal_stores,
        unmark_misaligned_phases,
        prefetch_later_steps,  # the rows of a scan's stacks
        prefetch.prefetch_streams,
    )

    def _as_it_runs(self, kernel: Kernel) -> Kernel:
        # A large tile is not worked on as a whole: each store's loops load again what it needs.
        return lower_matmul_tiles(kernel, self.target)

    def source(self, kernel: Kernel, name: str) -> str:
        return emitter.emit(kernel, name, host()).ir

    def _launcher(self, kernel: Kernel, name: str) -> Launcher:
        return _launcher_of(emitter.emit(kernel, name, host()), [kernel])

    def can_share_launch(self, kernel: Kernel) -> bool:
        return not launches_of(kernel)  # its phases need a crew of their own

    def emit_together(self, members: Sequence[Kernel], name: str, is_read_again: bool) -> Launcher:
        if not is_read_again:  # together they may overflow the cache, although none does alone
            total = sum(kernel.nbytes for kernel in members)
            marked = {
                kernel: mark_nontemporal_stores(kernel, self.target, kernel.nbytes / total)
                for kernel in set(members)
            }
            members = [marked[kernel] for kernel in members]
        return _launcher_of(horizontal.emit_together(members, name, host()), members)


def _launcher_of(native: calls.NativeKernel, members: Sequence[Kernel]) -> Launcher:
    results = [jax.ShapeDtypeStruct(b.shape, b.dtype) for one in members for b in one.outputs]
    aliases = joint_aliases(members)

    def launch(*operands: jax.Array) -> list[jax.Array]:
        given = list(operands)
        for operand, result in aliases.items():
            # Without the fence, XLA would merge its precautionary copy into the reshape.
            if given[operand].shape != results[result].shape:
                [given[operand]] = fence(given[operand].reshape(results[result].shape))
        return calls.launch(native, given, results, aliases)

    return launch
