"""How many warps share a program's tiles."""

from fusedsl.kernel import nodes
from fusedsl.kernel.nodes import Kernel
from fusedsl.kernel.tiles import size_of

ELEMENTS_PER_WARP = 512


def choose_warps(kernel: Kernel) -> int:
    largest = max(size_of(statement.tile) for statement in nodes.walk(kernel.body))
    return min(max(largest // ELEMENTS_PER_WARP, 1), 32)
