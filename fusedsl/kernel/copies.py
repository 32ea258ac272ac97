"""From masked accesses to windows and asynchronous copies.

- What a loop reads is copied into a ring in shared memory, some iterations ahead.
- A ragged tile goes through shared memory too, since the copy engine stops at the array's edge.
- So does a private value whose readers are other threads than its writers.
- A small tile that is no box moves one element at a time.
- Every other access goes straight between registers and global memory.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import fields
from itertools import count, product
from typing import Any, cast

from fusedsl.errors import Refusal
from fusedsl.ir.dtypes import BOOL
from fusedsl.ir.index import Data, Index
from fusedsl.ir.nodes import Literal
from fusedsl.ir.predicate import ALWAYS, NEVER, Predicate
from fusedsl.kernel import nodes
from fusedsl.kernel.copy_nodes import (
    Barrier,
    Commit,
    CopyIn,
    CopyOut,
    Drain,
    Wait,
    WarpgroupKernel,
    WindowLoad,
    WindowStore,
)
from fusedsl.kernel.nodes import (
    Buffer,
    Kernel,
    Load,
    Memory,
    Statement,
    Store,
    Tile,
    Value,
)
from fusedsl.kernel.rewiring import rewired
from fusedsl.kernel.threads import place
from fusedsl.kernel.tiles import in_order, is_in_registers, row_major, shape_of, size_of
from fusedsl.kernel.windows import Window, copied_window, direct_window, uniform

SHARED_BYTES = 200 << 10  # that a program can have
RING_BYTES = 32 << 10  # so that several programs share a processor
MOST_SLOTS = 4
MOST_SINGLE_ELEMENTS = 32


class _NoWindowError(Exception):
    pass


def use_copies(kernel: Kernel) -> WarpgroupKernel | Refusal:
    rewriter = _Rewriter(kernel)
    try:
        body = list(rewriter.block(kernel.body, ALWAYS))
    except _NoWindowError as error:
        return Refusal(str(error))
    needed = sum(s.buffer.nbytes for s in rewriter.declared if isinstance(s, nodes.Allocate))
    if needed > SHARED_BYTES:
        return Refusal(f"it needs {needed:,} bytes of shared memory, and has {SHARED_BYTES:,}")
    parts = {part.name: getattr(kernel, part.name) for part in fields(kernel)}
    parts["body"] = [*rewriter.declared, *body]
    return WarpgroupKernel(**parts, placements=rewriter.placements)


def _elements(access: Load | Store) -> list[tuple[int, Index, Predicate]]:
    """The place in the tile, the offset and the mask of each element, for moving them singly."""
    variables, indices = in_order(access.tile), access.indices
    is_gathered = any(isinstance(x, Data) and x.source.tile for i in indices for x in i.leaves)
    if is_gathered or not 1 < size_of(access.tile) <= MOST_SINGLE_ELEMENTS:
        verb = "reads" if isinstance(access, Load) else "writes"
        array = f"{access.buffer.dtype}{list(access.buffer.shape)}"
        raise _NoWindowError(f"it {verb} {array} in tiles that are not aligned, contiguous boxes")
    points = product(*(map(Index.of, range(variable.extent)) for variable in variables))
    places = (dict(zip(variables, point, strict=True)) for point in points)
    found = [(access.offset.substitute(at), access.predicate.substitute(at)) for at in places]
    return [(n, *pair) for n, pair in enumerate(found) if pair[1] != NEVER]


def _slot_of(shared: Buffer, slot: Index, tile: Tile) -> tuple[Index, Window]:
    shape = (shared.size // size_of(tile), *shape_of(tile))
    window = Window(shared, shape, (slot, *[Index()] * len(tile)), (1, *shape[1:]))
    return slot * size_of(tile) + row_major(tile), window


class _Rewriter:
    def __init__(self, kernel: Kernel) -> None:
        self.placements = place(kernel)
        self.declared: list[Statement] = []
        self._numbers = count()
        self._new: dict[Value, Value] = {}
        self._exchanged: dict[Buffer, Buffer] = {}
        first: dict[Buffer, Any] = {}
        for access in nodes.walk(kernel.body):
            if isinstance(access, Load | Store) and is_in_registers(buffer := access.buffer):
                held = [(v.extent, self.placements[v]) for v in in_order(access.tile)]
                if first.setdefault(buffer, held) != held and buffer not in self._exchanged:
                    self._exchanged[buffer] = self._shared(buffer, 1, buffer.shape)

    def block(self, statements: Sequence[Statement], facts: Predicate) -> Iterator[Statement]:
        for old in statements:
            if old in self._new or (
                isinstance(old, nodes.Allocate) and old.buffer in self._exchanged
            ):
                continue
            if isinstance(old, nodes.ForLoop):
                yield from self._loop(old, facts)
                continue
            made = list(self._statement(rewired(old, self._new), facts))
            if isinstance(old, Value) and isinstance(made[-1], Value):
                self._new[old] = made[-1]
            yield from made

    def _statement(self, statement: Statement, facts: Predicate) -> Iterator[Statement]:
        match statement:
            case Load(buffer=buffer) if buffer in self._exchanged:
                yield self._read(self._exchanged[buffer], Index(), statement.tile)
            case Store(buffer=buffer) if buffer in self._exchanged:
                yield self._write(self._exchanged[buffer], statement)
            case Load(buffer=Buffer(memory=Memory.GLOBAL)):
                yield from self._load(statement, facts)
            case Store(buffer=Buffer(memory=Memory.GLOBAL)):
                yield from self._store(statement, facts)
            case _:
                yield statement

    def _load(self, load: Load, facts: Predicate) -> Iterator[Statement]:
        if window := direct_window(load, facts):
            yield WindowLoad(load.dtype, load.buffer, load.offset, uniform(load.predicate), window)
        elif window := copied_window(load, facts):
            shared, barrier = self._shared(load.buffer, 1, window.extents), self._barrier(1, 1)
            yield Commit()
            yield CopyIn(window, shared, Index(), ALWAYS, barrier)
            yield Wait(barrier, Index())
            yield self._read(shared, Index(), load.tile)
        else:
            tile: Value = nodes.Constant(load.dtype, Literal.of(0, load.dtype))
            yield tile
            for number, offset, predicate in _elements(load):
                [element] = self._load(Load(load.dtype, load.buffer, offset, predicate), facts)
                here = nodes.Holds(BOOL, Predicate((row_major(load.tile) - number,)))
                tile = nodes.Compute(load.dtype, "select", (here, cast(Value, element), tile))
                yield from (element, here, tile)

    def _store(self, store: Store, facts: Predicate) -> Iterator[Statement]:
        buffer, when = store.buffer, uniform(store.predicate)
        if window := direct_window(store, facts):
            yield WindowStore(buffer, store.offset, when, store.value, window=window)
        elif window := copied_window(store, facts):
            yield self._write(shared := self._shared(buffer, 1, window.extents), store)
            yield Commit()
            yield CopyOut(window, shared, Index(), when)
            yield Drain()
        else:
            elements = _elements(store)
            yield self._write(shared := self._shared(buffer, 1, shape_of(store.tile)), store)
            for number, offset, predicate in elements:
                yield (element := self._read(shared, Index.of(number), Tile()))
                yield from self._store(Store(buffer, offset, predicate, element), facts)

    def _loop(self, loop: nodes.ForLoop, facts: Predicate) -> Iterator[Statement]:
        limit = rewired(loop, self._new).limit
        facts &= limit
        ahead = {
            load: window
            for load in loop.body
            if isinstance(load, Load) and load.buffer.memory is Memory.GLOBAL and not load.uses()
            if (window := copied_window(load, facts))
        }
        before, body = self._pipeline(loop, limit, ahead) if ahead else ([], [])
        yield from before
        yield nodes.ForLoop(loop.variable, [*body, *self.block(loop.body, facts)], limit)

    def _pipeline(
        self, loop: nodes.ForLoop, limit: Predicate, ahead: dict[Load, Window]
    ) -> tuple[list[Statement], list[Statement]]:
        """What fills the ring before the loop, and what an iteration does to take its slot."""
        variable, now = loop.variable, Index.of(loop.variable)
        affordable = RING_BYTES // sum(window.nbytes for window in ahead.values())
        slots = min(max(affordable, 2), MOST_SLOTS, variable.extent)
        barrier = self._barrier(slots, copies=len(ahead))
        rings = {load: self._shared(load.buffer, slots, w.extents) for load, w in ahead.items()}

        def fetch(iteration: Index) -> list[Statement]:
            at = {variable: iteration}
            runs = limit.substitute(at) & Predicate.within(iteration, variable.extent)
            copies = (
                CopyIn(window.substitute(at), rings[load], iteration % slots, runs, barrier)
                for load, window in ahead.items()
            )
            return [] if runs == NEVER else list(copies)

        reads = {load: self._read(ring, now % slots, load.tile) for load, ring in rings.items()}
        self._new.update(reads.items())
        first = [copy for iteration in range(slots) for copy in fetch(Index.of(iteration))]
        refill = [Commit(), *later] if (later := fetch(now + slots)) else []
        return [Commit(), *first], [Wait(barrier, now % slots), *reads.values(), *refill]

    def _shared(self, like: Buffer, slots: int, extents: Sequence[int]) -> Buffer:
        shape = (slots, *(extent for extent in extents if extent > 1))
        buffer = Buffer(f"{like.name}_s{next(self._numbers)}", like.dtype, shape, Memory.SHARED)
        self.declared.append(nodes.Allocate(buffer))
        return buffer

    def _barrier(self, slots: int, copies: int) -> Barrier:
        self.declared.append(barrier := Barrier(f"b{next(self._numbers)}", slots, copies))
        return barrier

    def _read(self, shared: Buffer, slot: Index, tile: Tile) -> Load:
        offset, window = _slot_of(shared, slot, tile)
        return WindowLoad(shared.dtype, shared, offset, ALWAYS, window)

    def _write(self, shared: Buffer, store: Store) -> Store:
        offset, window = _slot_of(shared, Index(), store.tile)
        return WindowStore(shared, offset, ALWAYS, store.value, window=window)
