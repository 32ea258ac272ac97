"""The Mosaic GPU back end, which takes every kernel. It writes the code of each thread."""

from collections.abc import Sequence
from typing import Any

import jax

from fusedsl.backends.gpu.backend import PallasBackend
from fusedsl.backends.mosaic.nodes import ThreadKernel
from fusedsl.backends.mosaic.passes import synchronize
from fusedsl.backends.mosaic.passes.copies import copy_operands
from fusedsl.backends.mosaic.passes.layouts import assign_layouts
from fusedsl.backends.mosaic.passes.overlap import overlap_products
from fusedsl.backends.mosaic.passes.products import use_tensor_cores
from fusedsl.backends.mosaic.passes.registers import split_arrays
from fusedsl.backends.mosaic.passes.threads import choose_threads, share_buffers
from fusedsl.kernel.nodes import Kernel

# Every program of a launch gets the registers and the shared memory of its greediest member.
_MOST_BYTES_OF_A_SIBLING = 8 << 10


class MosaicBackend(PallasBackend):
    name = "mosaic"
    most_arrays = 256  # a launch has 4 KiB for its addresses, and each kernel has its own code
    passes = (
        choose_threads,
        split_arrays,  # the small arrays of a loop -> a buffer for each tile
        share_buffers,  # private buffers that are no single tile -> shared memory
        use_tensor_cores,  # Contract -> wgmma, mma.sync or a loop
        copy_operands,  # loads of operands -> asynchronous copies, some iterations ahead
        assign_layouts,  # which thread holds which element, and conversions
        overlap_products,  # start each wgmma early, and use its result late
        synchronize.allocate_shared_memory,
        synchronize.wait_for_products,
        synchronize.place_barriers,
    )

    def can_share_launch(self, kernel: Any) -> bool:
        return kernel.shared_bytes <= _MOST_BYTES_OF_A_SIBLING

    def _plain_kernel(self, kernel: ThreadKernel) -> Kernel:
        return kernel.lowered

    def _launch(self, members: Sequence[Any], name: str, *operands: jax.Array) -> list[jax.Array]:
        from fusedsl.backends.mosaic.codegen.launch import launch

        return launch(members, name, *operands)
