"""Chooses the threads of a program, and which of its private buffers they must share.

A private buffer stays in registers if every access takes all of it as one tile. The windows of a
stencil are read at other offsets than they were written at, so they go to shared memory.

The constants are guesses, and none was timed on a device.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from fusedsl.backends.mosaic.layout import WARP
from fusedsl.backends.mosaic.nodes import ThreadKernel
from fusedsl.backends.mosaic.passes.products import matrix_unit_for
from fusedsl.kernel.nodes import (
    Allocate,
    Block,
    Kernel,
    Load,
    Memory,
    Statement,
    Store,
    TileReduce,
    matmuls_of,
    walk,
)
from fusedsl.kernel.rewiring import rewrite_values
from fusedsl.kernel.tiles import shape_of, size_of, takes_whole_buffer, vector_of, widest_tile
from fusedsl.machine.facts import WARPGROUP, Target
from fusedsl.schedule.tiling import power_of_two_above

USUAL_SHARE = 32  # elements of the largest tile for each thread, from one warpgroup on
MOST_WORDS = 128  # of accumulators, among a thread's 255 registers
LEAST_LANES = 8  # of an accumulator for each thread: a vector of 16-bit floats
# With more threads than these, each has under 255 registers. They only pay for a light kernel.
MOST_THREADS = 256


def choose_threads(kernel: Kernel, target: Target) -> ThreadKernel:
    if kernel.is_sequential:  # its plan has given each thread of one warp a system
        return ThreadKernel(**vars(kernel), lowered=kernel, threads=WARP)
    largest = max((size_of(widest_tile(statement)) for statement in walk(kernel.body)), default=1)
    wanted = max(
        largest // USUAL_SHARE, power_of_two_above(_accumulated(kernel.body) // MOST_WORDS + 1)
    )
    threads = max(min(wanted, MOST_THREADS), min(largest, WARPGROUP), WARP)
    # More threads would cut up the runs that a scheduler has meant for one.
    folds = (s for s in walk(kernel.body) if isinstance(s, TileReduce))
    if lanes := max((size_of(x.tile) for x in folds if len(vector_of(x.tile)) > 1), default=0):
        threads = min(threads, max(lanes // LEAST_LANES, WARPGROUP))
    if on_units := [x for x in matmuls_of(kernel) if matrix_unit_for(x, target)]:
        rows = min(shape_of(matmul.tile)[0] for matmul in on_units)
        threads = WARPGROUP * min(max(rows // target.matrix_m, 1), target.warpgroups)
    return ThreadKernel(**vars(kernel), lowered=kernel, threads=threads)


def _accumulated(body: Sequence[Statement]) -> int:
    """Count the words of the accumulators that are in use at once, at the most."""
    buffers = (s.buffer for s in body if isinstance(s, Allocate))
    own = sum(buffer.nbytes // 4 for buffer in buffers if buffer.memory is Memory.ACCUMULATOR)
    return own + max((_accumulated(s.body) for s in body if isinstance(s, Block)), default=0)


def share_buffers(kernel: ThreadKernel, target: Target) -> ThreadKernel:
    accesses = (s for s in walk(kernel.body) if isinstance(s, Load | Store))
    private = (x for x in accesses if x.buffer.memory is not Memory.GLOBAL)
    addressed = (access.buffer for access in private if not takes_whole_buffer(access))
    moved = {buffer: replace(buffer, memory=Memory.SHARED) for buffer in addressed}

    def rule(statement: Statement) -> Iterator[Statement]:
        if isinstance(statement, Allocate | Load | Store) and statement.buffer in moved:
            statement = replace(statement, buffer=moved[statement.buffer])
        yield statement

    return replace(kernel, body=rewrite_values(kernel.body, rule)) if moved else kernel
