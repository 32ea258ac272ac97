"""Checks that Mosaic GPU can take a kernel, before its passes and after them."""

from collections.abc import Iterator

from fusedsl.backends.gpu.backend import is_in_registers
from fusedsl.backends.gpu.pallas import FOLDS, ON_BOOL, index_type
from fusedsl.backends.mosaic import elementwise
from fusedsl.backends.mosaic.nodes import UnsupportedError
from fusedsl.ir.dtypes import BF16, BOOL, F16, F32, I32, U32
from fusedsl.kernel import nodes
from fusedsl.kernel.nodes import Kernel, Memory, Statement

_IN_MEMORY = (BF16, F16, F32, I32, U32)
TYPES = (BOOL, *_IN_MEMORY)
# What a program's buffers may take, which leaves room for barriers and Mosaic's own scratch.
SHARED_BYTES = 200 << 10  # of 227 KiB
SMALL_SHARED_BYTES = 92 << 10  # of the 99 KiB at compute capability 12


def check_lowered(kernel: Kernel, capability: float) -> None:
    """Refuse a kernel that no pass could make fit."""
    if capability >= 10 and nodes.matmuls_of(kernel):
        raise UnsupportedError(
            f"its products need wgmma, which compute capability {capability} has dropped"
        )
    if index_type(kernel) != I32:
        raise UnsupportedError("its offsets need 64 bits")
    if kernel.aliases:
        raise UnsupportedError("it updates an array in place")


def check_legalized(kernel: Kernel, capability: float) -> None:
    """Refuse a kernel that outgrows shared memory, or that the emitter has no rule for."""
    room = SMALL_SHARED_BYTES if capability >= 12 else SHARED_BYTES
    buffers = (s.buffer for s in kernel.body if isinstance(s, nodes.Allocate))
    needed = sum(buffer.nbytes for buffer in buffers if buffer.memory is Memory.SHARED)
    if needed > room:
        raise UnsupportedError(f"it needs {needed:,} bytes of shared memory, and has {room:,}")
    for statement in nodes.walk(kernel.body):
        for what in _missing(statement):
            raise UnsupportedError(f"it has no {what}")


def _missing(statement: Statement) -> Iterator[str]:
    if isinstance(statement, nodes.Value) and statement.dtype not in TYPES:
        yield f"{statement.dtype} values"
    match statement:
        case nodes.Load(buffer=buffer) | nodes.Store(buffer=buffer):
            is_flag = isinstance(statement, nodes.Load) and buffer.size == 1
            if buffer.dtype not in _IN_MEMORY and not is_in_registers(buffer) and not is_flag:
                yield f"{buffer.dtype} arrays"
        case nodes.Compute(operation=operation, operands=operands, dtype=dtype):
            if not elementwise.supports(operation, tuple(x.dtype for x in operands), dtype):
                yield f"{operation} of {operands[-1].dtype} that gives {dtype}"
        case nodes.TileReduce(operation=operation, dtype=dtype):
            if operation not in (ON_BOOL if dtype == BOOL else FOLDS):
                yield f"reduction by {operation} of {dtype}"
