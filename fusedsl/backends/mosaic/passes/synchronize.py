"""Places buffers in shared memory, and then inserts the waits and barriers that the accesses need.

    s[t0] = v                     s[t0] = v
    p = wgmma(a, operand s)       fence and barrier; p = wgmma(a, operand s)
    y[t0] = p               ->    wait for p; y[t0] = p

Every condition and every loop's limit is the same in all threads, so all reach each barrier.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from fusedsl.backends.mosaic import nodes as extra
from fusedsl.backends.mosaic.nodes import (
    BANK_BYTES,
    Arrivals,
    Matrix,
    ThreadKernel,
    Wgmma,
    shared_room,
)
from fusedsl.errors import FusionError
from fusedsl.ir.index import Index
from fusedsl.kernel.accesses import alignment
from fusedsl.kernel.allocation import assign_bytes
from fusedsl.kernel.nodes import (
    Allocate,
    Block,
    Buffer,
    ExitUnless,
    ForLoop,
    Load,
    Memory,
    Statement,
    Store,
    walk,
)
from fusedsl.kernel.tiles import row_major, size_of
from fusedsl.machine.facts import Target

# The tensor cores' swizzle repeats after so many bytes. A program's shared memory starts at a
# multiple of them, as long as Mosaic GPU's symbol for it is the only one that the kernel declares.
MATRIX_ALIGNMENT = 1024
# So many buffers this small get bytes of their own: to reuse bytes takes another barrier.
SMALL_BYTES, MOST_SMALL = 512, 8


def allocate_shared_memory(kernel: ThreadKernel, target: Target) -> ThreadKernel:
    buffers = [s.buffer for s in walk(kernel.body) if isinstance(s, Allocate)]
    shared = [buffer for buffer in buffers if buffer.memory is Memory.SHARED]
    small = [buffer for buffer in shared if buffer.nbytes <= SMALL_BYTES]
    small = [x for x in small if not isinstance(x, Matrix | Arrivals)][:MOST_SMALL]
    small += [buffer for buffer in shared if isinstance(buffer, Arrivals)]
    unit = MATRIX_ALIGNMENT if any(isinstance(x, Matrix) for x in shared) else BANK_BYTES
    places = assign_bytes(kernel.body, set(shared) - set(small), unit)
    top = max((place.stop for place in places.values()), default=0)
    for buffer in small:
        places[buffer] = range(top, top := top + SMALL_BYTES)
    if top > (room := shared_room(target)):
        raise FusionError(
            f"it needs {top:,} bytes of shared memory, and {target.name} has {room:,}"
        )
    return replace(kernel, shared=places) if places else kernel


def wait_for_products(kernel: ThreadKernel, target: Target) -> ThreadKernel:
    def block(body: Sequence[Statement]) -> Iterator[Statement]:
        running: list[Wgmma] = []
        for statement in body:
            needed = [n for n, x in enumerate(running, 1) if _must_follow(statement, x, kernel)]
            if count := max(needed, default=0):
                yield extra.WaitForProducts(tuple(running[:count]), len(running) - count)
                del running[:count]
            if isinstance(statement, Block):
                statement = replace(statement, body=list(block(statement.body)))
            elif isinstance(statement, Wgmma):
                running.append(statement)
            yield statement
        if running:
            yield extra.WaitForProducts(tuple(running), 0)

    has_any = any(isinstance(statement, Wgmma) for statement in walk(kernel.body))
    return replace(kernel, body=list(block(kernel.body))) if has_any else kernel


def _must_follow(statement: Statement, product: Wgmma, kernel: ThreadKernel) -> bool:
    if isinstance(statement, Block) or product in statement.uses():
        return True
    own, reads = _touches(statement, kernel), list(_touches(product, kernel))
    return any(_conflict(touch, read) for touch in own for read in reads)


class _Touch(NamedTuple):
    """An access to memory that other threads of the program can reach too."""

    memory: Buffer | None  # a result, or None for shared memory
    place: range  # the bytes of shared memory
    is_store: bool
    # If a store and another access have the same, each element is touched by one thread alone: no
    # two iterations of a store reach one element from different lanes.
    owner: Hashable
    is_of_matrix: bool = False
    is_by_wgmma: bool = False


def _touches(statement: Statement, kernel: ThreadKernel) -> Iterator[_Touch]:
    def touch(buffer: Buffer, is_store: bool, owner: Hashable = None) -> Iterator[_Touch]:
        if buffer.memory is Memory.SHARED:
            yield _Touch(None, kernel.shared[buffer], is_store, owner, isinstance(buffer, Matrix))
        elif (result := kernel.aliases.get(buffer, buffer)) in kernel.reread:
            yield _Touch(result, range(1), is_store, owner)

    match statement:
        case extra.Operand():
            pass
        case Load(buffer=buffer) | Store(buffer=buffer):
            layout, is_store = kernel.layouts[statement], isinstance(statement, Store)
            owner = kernel.aliases.get(buffer, buffer), _column_of(statement), layout
            yield from touch(buffer, is_store, owner if is_store or all(layout.threads) else None)
        case extra.Copy(buffer=buffer, source=source):
            yield from (*touch(buffer, True), *touch(source, False))
        case extra.WaitForCopies(buffers=buffers):
            yield from (x for buffer in buffers for x in touch(buffer, True))
        case extra.WaitForProducts(products=products):
            yield from (x for product in products for x in _touches(product, kernel))
        case Wgmma(arguments=arguments):
            operands = (x for x in arguments if isinstance(x, extra.Operand))
            reads = (x for operand in operands for x in touch(operand.buffer, False))
            yield from (read._replace(is_by_wgmma=True) for read in reads)


def _column_of(access: Load | Store) -> Index:
    """Return the offset, without whole tiles if those are all that it adds to a tile's own.

    32*step + t0   ->   t0          so a thread that keeps to its column needs no barrier
    """
    own = row_major(access.tile)
    return own if alignment(access.offset - own) % size_of(access.tile) == 0 else access.offset


def _conflict(a: _Touch, b: _Touch) -> bool:
    meet = a.memory is b.memory and a.place.start < b.place.stop and b.place.start < a.place.stop
    return meet and (a.is_store or b.is_store) and (a.owner is None or a.owner != b.owner)


def place_barriers(kernel: ThreadKernel, target: Target) -> ThreadKernel:
    if not kernel.shared and not kernel.reread:
        return kernel
    return replace(kernel, body=_with_barriers(kernel.body, set(), kernel)[0])


def _with_barriers(
    body: Sequence[Statement], pending: set[_Touch], kernel: ThreadKernel
) -> tuple[list[Statement], set[_Touch]]:
    """Return the new block and the accesses since its last barrier, given those before it."""
    new: list[Statement] = []
    at_exits: set[_Touch] = set()
    for statement in body:
        if isinstance(statement, ExitUnless):
            at_exits |= pending
        if isinstance(statement, Block):
            inside, after = _with_barriers(statement.body, pending, kernel)
            while isinstance(statement, ForLoop) and not after <= pending:
                pending = pending | after
                inside, after = _with_barriers(statement.body, pending, kernel)
            new.append(replace(statement, body=inside))
            pending = pending | after
            continue
        touches = set(_touches(statement, kernel))
        # A wait only ends an access. That was checked when it started.
        is_wait = isinstance(statement, extra.WaitForCopies | extra.WaitForProducts)
        if not is_wait and any(_conflict(x, earlier) for x in touches for earlier in pending):
            new.append(extra.Barrier(_needs_fence(pending, kernel)))
            pending = set()
        if isinstance(statement, extra.Copy):  # its stores happen at the wait
            touches = {touch for touch in touches if not touch.is_store}
        new.append(statement)
        pending = pending | touches
    return new, pending | at_exits


def _needs_fence(pending: set[_Touch], kernel: ThreadKernel) -> bool:
    """Tell whether `wgmma` may read what threads have stored, or TMA replace what they used."""
    kinds = set(map(type, walk(kernel.body)))
    by_threads = [touch for touch in pending if touch.memory is None and not touch.is_by_wgmma]
    is_read = Wgmma in kinds and any(touch.is_store and touch.is_of_matrix for touch in by_threads)
    return is_read or (extra.BoxCopy in kinds and bool(by_threads))
