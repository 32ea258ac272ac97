"""Tells which parts of Mosaic GPU, and which strategies for loops, a program has reached."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

from fusedsl.backends.mosaic import nodes as extra
from fusedsl.backends.mosaic.nodes import ThreadKernel
from fusedsl.backends.mosaic.passes.rings import is_ring
from fusedsl.driver import build
from fusedsl.ir.control_flow import RegionOp
from fusedsl.ir.nodes import ControlFlowOp
from fusedsl.kernel.nodes import Allocate, Memory, MultiplyAdd, dynamic_in, walk
from fusedsl.machine.facts import WARPGROUP
from fusedsl.program.program import Program
from fuzz.gpus import Launch

Test = Callable[[ThreadKernel], bool]
SHARED_LAUNCH = "a shared launch"
XLAS_LOOP = "XLA's own loop"


def _has(kind: type) -> Test:
    return lambda kernel: any(isinstance(statement, kind) for statement in walk(kernel.body))


def _allocates(prefix: str) -> Test:
    """Make a test for a buffer that a pass has added, by how that pass names them."""
    return lambda kernel: any(
        isinstance(x, Allocate) and x.buffer.name.startswith(prefix) for x in walk(kernel.body)
    )


def _converts_a_layout(kernel: ThreadKernel) -> bool:
    """Tell whether there is an exchange besides the one of each reduction across warps."""
    statements = list(walk(kernel.body))
    names = [x.buffer.name for x in statements if isinstance(x, Allocate)]
    exchanges = sum(name.startswith("exchange") for name in names)
    return exchanges > sum(isinstance(x, extra.WarpReduce) for x in statements)


def _has_ring(kernel: ThreadKernel) -> bool:
    return any(isinstance(x, extra.Copy) and is_ring(x.buffer) for x in walk(kernel.body))


def _shares_a_buffer(kernel: ThreadKernel) -> bool:
    own = {x.buffer.name for x in walk(kernel.lowered.body) if isinstance(x, Allocate)}
    buffers = (x.buffer for x in walk(kernel.body) if isinstance(x, Allocate))
    return any(buffer.name in own and buffer.memory is Memory.SHARED for buffer in buffers)


PARTS: dict[str, Test] = {
    "a layout conversion": _converts_a_layout,
    "a reduction across warps": _has(extra.WarpReduce),
    "a shared buffer": _shares_a_buffer,
    "several warpgroups": lambda kernel: kernel.threads > WARPGROUP,
    "a computed index": lambda kernel: any(any(dynamic_in(x.indices)) for x in walk(kernel.body)),
    "a result in place": lambda kernel: bool(kernel.aliases),
    "wgmma": _has(extra.Wgmma),
    "mma.sync": _has(extra.Mma),
    "TF32": _has(extra.Rounded),
    "a matmul without tensor cores": _has(MultiplyAdd),
    "a ring of copies": _has_ring,
    "a box of the copy engine": _has(extra.BoxCopy),
    "a copy of what is worked on": _allocates("fetched"),
    "an early wgmma": _allocates("next_"),
}


def parts_reached(launches: Sequence[Launch]) -> frozenset[str]:
    kernels = [x for members in launches for x in members if isinstance(x, ThreadKernel)]
    parts = {name for name, test in PARTS.items() if any(map(test, kernels))}
    is_shared = any(len(members) > 1 for members in launches)
    return frozenset(parts | {SHARED_LAUNCH} if is_shared else parts)


@contextmanager
def watching_loops() -> Iterator[set[str]]:
    """Yield a set that grows by the strategy of each loop or branch that is compiled."""
    strategies: set[str] = set()
    program_for = build.program_for

    def watched(*request: Any) -> Program:
        strategies.update(_strategies_in(program := program_for(*request)))
        return program

    with mock.patch.object(build, "program_for", watched):
        yield strategies


def _strategies_in(program: Program) -> Iterator[str]:
    yield from (XLAS_LOOP for call in program.calls if isinstance(call, ControlFlowOp))
    for kernel in (member for call in program.kernel_calls for member in call.members):
        if any(isinstance(expr, RegionOp) for expr in kernel.fusion.exprs()):
            yield kernel.report.scheduler
            yield from ["shares of a sum"] * bool(kernel.lowered.unfinished)
            yield from ["steps that share a pass"] * ("share each pass" in kernel.report.note)
        elif kernel.kernel.is_sequential:
            yield "straight code"
