"""Which kernels Mosaic GPU takes."""

from collections.abc import Iterator

from fusedsl.backends.gpu.folds import ON_BOOL
from fusedsl.backends.mosaic import elementwise
from fusedsl.backends.mosaic.emitter import FOLDS
from fusedsl.backends.pallas import index_type
from fusedsl.errors import Refusal
from fusedsl.ir.dtypes import BF16, BOOL, F16, F32, I32, U32
from fusedsl.kernel import nodes
from fusedsl.kernel.copies import use_copies
from fusedsl.kernel.copy_nodes import WarpgroupKernel
from fusedsl.kernel.nodes import Kernel, Memory, Statement
from fusedsl.kernel.tensor_cores import use_tensor_cores
from fusedsl.kernel.threads import place
from fusedsl.kernel.tiles import is_in_registers
from fusedsl_primitives import Card

_IN_MEMORY = (BF16, F16, F32, I32, U32)
TYPES = (BOOL, *_IN_MEMORY)
# What a program's buffers may take, which leaves room for barriers and Mosaic's own scratch.
SHARED_BYTES = 200 << 10  # of 227 KiB
SMALL_SHARED_BYTES = 92 << 10  # of the 99 KiB at compute capability 12


def legalize(kernel: Kernel, card: Card) -> WarpgroupKernel | Refusal:
    """Rewrites `kernel` for Mosaic GPU on `card`, or returns the reason why it cannot run there."""
    capability = card.capability
    assert capability is not None
    if capability >= 10 and nodes.products_of(kernel):
        return Refusal(
            f"its products need wgmma, which compute capability {capability} has dropped"
        )
    if index_type(kernel) != I32:
        return Refusal("its offsets need 64 bits")
    if kernel.aliases:
        return Refusal("it updates an array in place")
    placed = use_tensor_cores(kernel) if nodes.products_of(kernel) else (kernel, place(kernel))
    legal = placed if isinstance(placed, Refusal) else use_copies(*placed)
    if isinstance(legal, Refusal):
        return legal
    room = SMALL_SHARED_BYTES if capability >= 12 else SHARED_BYTES
    if (needed := _shared_bytes(legal)) > room:
        return Refusal(f"it needs {needed:,} bytes of shared memory, and has {room:,}")
    missing = (what for statement in nodes.walk(legal.body) for what in _missing(statement))
    return Refusal(f"it has no {what}") if (what := next(missing, None)) else legal


def _shared_bytes(kernel: Kernel) -> int:
    buffers = (s.buffer for s in kernel.body if isinstance(s, nodes.Allocate))
    return sum(buffer.nbytes for buffer in buffers if buffer.memory is Memory.SHARED)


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
        case nodes.Fold(operation=operation, dtype=dtype):
            if operation not in (ON_BOOL if dtype == BOOL else FOLDS):
                yield f"reduction by {operation} of {dtype}"
