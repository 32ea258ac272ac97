"""From masked accesses to windows and asynchronous copies.

- What a loop reads is copied into a ring in shared memory, some iterations ahead.
- A ragged tile goes through shared memory too, since the copy engine stops at the array's edge.
- So does a private value whose readers are other threads than its writers.
- A small tile that is no box moves one element at a time.
- A product's factors stay in shared memory, and its results leave through it if they are halves.
- Float32 factors are rounded to TF32 before tensor cores read them.
- Every other access goes straight between registers and global memory.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import fields, replace
from itertools import count, product
from typing import Any, cast

from fusedsl.errors import Refusal
from fusedsl.ir.dtypes import BOOL, F32
from fusedsl.ir.index import Data, Index, flatten
from fusedsl.ir.nodes import Literal
from fusedsl.ir.predicate import ALWAYS, NEVER, Predicate
from fusedsl.kernel import nodes
from fusedsl.kernel.copy_nodes import (
    Barrier,
    Commit,
    ComputedFactor,
    CopyIn,
    CopyOut,
    Drain,
    FactorLoad,
    Rounded,
    RoundInPlace,
    SharedFactor,
    Swizzled,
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
    TileVar,
    Value,
)
from fusedsl.kernel.rewiring import rewired
from fusedsl.kernel.threads import Fragment, Placements
from fusedsl.kernel.tiles import in_order, is_in_registers, row_major, shape_of, size_of
from fusedsl.kernel.windows import (
    SWIZZLES,
    Window,
    copied_window,
    direct_window,
    swizzled_window,
    uniform,
)

RING_BYTES = 32 << 10  # so that several programs share a processor
FACTOR_RING_BYTES = 72 << 10  # with a tile of results, still two programs to a processor
MOST_SLOTS = 4
MOST_SINGLE_ELEMENTS = 32


class _NoWindowError(Exception):
    pass


def use_copies(kernel: Kernel, placements: Placements) -> WarpgroupKernel | Refusal:
    rewriter = _Rewriter(kernel, placements)
    try:
        body = list(rewriter.block(kernel.body, ALWAYS))
    except _NoWindowError as error:
        return Refusal(str(error))
    parts = {part.name: getattr(kernel, part.name) for part in fields(kernel)}
    parts["body"] = [*rewriter.declared, *body]
    return WarpgroupKernel(**parts, placements=placements)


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


def _slot_of(shared: Buffer, slot: Index, axes: Sequence[TileVar]) -> tuple[Index, Window]:
    shape = (shared.size // size_of(Tile(axes)), *(axis.extent for axis in axes))
    window = Window(shared, shape, (slot, *[Index()] * len(axes)), (1, *shape[1:]))
    return flatten([slot, *map(Index.of, axes)], shape), window


def _factor(shared: Buffer, slot: Index, axes: Sequence[TileVar]) -> SharedFactor:
    offset, window = _slot_of(shared, slot, axes)
    return SharedFactor(shared.dtype, shared, offset, ALWAYS, window, tuple(axes))


def _copied(load: Load, facts: Predicate) -> Window | None:
    if isinstance(load, FactorLoad):
        return swizzled_window(load, load.axes, facts, load.swizzle, load.real)
    return copied_window(load, facts)


def _needs_tensor_map(window: Window) -> bool:
    """Tells whether JAX would store `window` by a flat copy that could run into the next row."""
    return window.is_one_run and window.may_leave_its_row


def _rounding(factor: Load) -> list[Statement]:
    """Returns what must happen between the arrival of a copy and the products that read it."""
    if isinstance(factor, SharedFactor) and factor.dtype == F32:
        return [RoundInPlace(factor.window), Commit()]
    return []


def _beginnings(loop: nodes.ForLoop) -> Iterator[tuple[Index, Predicate]]:
    """Each iteration that may be the loop's first, with the condition under which it is."""
    starts = [*loop.starts(), Index()]
    for n, start in enumerate(starts):
        is_greatest = Predicate.all_of(start - other - (m < n) for m, other in enumerate(starts))
        yield start, is_greatest


class _Rewriter:
    def __init__(self, kernel: Kernel, placements: Placements) -> None:
        self.placements = placements
        self.declared: list[Statement] = []
        self._numbers = count()
        self._new: dict[Value, Value] = {}
        self._exchanged: dict[Buffer, Buffer] = {}
        self._outgoing: dict[Hashable, Buffer] = {}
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
                yield self._write(self._exchanged[buffer], statement.value, statement.tile)
            case Load(buffer=Buffer(memory=Memory.GLOBAL)):
                yield from self._load(statement, facts)
            case Store(buffer=Buffer(memory=Memory.GLOBAL)):
                yield from self._store(statement, facts)
            case ComputedFactor(operand=value, swizzle=swizzle):
                like = Buffer("factor", value.dtype, ())
                shared = self._shared(like, 1, shape_of(value.tile), swizzle)
                if value.dtype == F32:
                    yield (value := Rounded(F32, value))
                yield self._write(shared, value, value.tile)
                yield Commit()
                yield _factor(shared, Index(), in_order(value.tile))
            case _:
                yield statement

    def _load(self, load: Load, facts: Predicate) -> Iterator[Statement]:
        if not isinstance(load, FactorLoad) and (window := direct_window(load, facts)):
            yield WindowLoad(load.dtype, load.buffer, load.offset, uniform(load.predicate), window)
        elif window := _copied(load, facts):
            shared, barrier = self._ring(window, 1), self._barrier(1, 1)
            yield Commit()
            yield CopyIn(window, shared, Index(), ALWAYS, barrier)
            yield Wait(barrier, Index())
            yield from _rounding(arrived := self._arrived(load, shared, Index()))
            yield arrived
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
        swizzled = self._swizzled(store, facts)
        if not swizzled and (window := direct_window(store, facts)):
            yield WindowStore(buffer, store.offset, when, store.value, window=window)
        elif window := swizzled or copied_window(store, facts):
            if (key := (buffer.dtype, window.extents, window.swizzle)) not in self._outgoing:
                self._outgoing[key] = self._ring(window, 1)  # free again after each drain
            yield self._write(shared := self._outgoing[key], store.value, store.tile)
            yield Commit()
            yield CopyOut(window, shared, Index(), when, _needs_tensor_map(window))
            yield Drain()
        else:
            elements = _elements(store)
            shared = self._shared(buffer, 1, shape_of(store.tile))
            yield self._write(shared, store.value, store.tile)
            for number, offset, predicate in elements:
                yield (element := self._read(shared, Index.of(number), Tile()))
                yield from self._store(Store(buffer, offset, predicate, element), facts)

    def _swizzled(self, store: Store, facts: Predicate) -> Window | None:
        """Straight from a product's registers, halves would fill no whole sector of memory."""
        axes = in_order(store.tile)
        if store.buffer.dtype.itemsize > 2 or [self.placements[v] for v in axes] != list(Fragment):
            return None
        return next(filter(None, (swizzled_window(store, axes, facts, n) for n in SWIZZLES)), None)

    def _loop(self, loop: nodes.ForLoop, facts: Predicate) -> Iterator[Statement]:
        loop = rewired(loop, self._new)
        facts &= loop.limit
        ahead = {
            load: window
            for load in loop.body
            if isinstance(load, Load) and load.buffer.memory is Memory.GLOBAL and not load.uses()
            if (window := _copied(load, facts))
        }
        before, take, refill = self._pipeline(loop, ahead) if ahead else ([], [], [])
        work = list(self.block(loop.body, facts))
        is_read_late = any(isinstance(load, FactorLoad) for load in ahead)
        yield from before
        yield replace(loop, body=take + (work + refill if is_read_late else refill + work))

    def _pipeline(
        self, loop: nodes.ForLoop, ahead: dict[Load, Window]
    ) -> tuple[list[Statement], list[Statement], list[Statement]]:
        """What fills the ring before the loop, and how an iteration takes and refills its slot."""
        variable, now = loop.variable, Index.of(loop.variable)
        room = FACTOR_RING_BYTES if any(w.swizzle for w in ahead.values()) else RING_BYTES
        affordable = room // sum(window.nbytes for window in ahead.values())
        slots = min(max(affordable, 2), MOST_SLOTS, variable.extent)
        barrier = self._barrier(slots, copies=len(ahead))
        rings = {load: self._ring(window, slots) for load, window in ahead.items()}

        def fetch(iteration: Index, when: Predicate = ALWAYS) -> list[Statement]:
            at = {variable: iteration}
            runs = when & loop.limit.substitute(at) & Predicate.within(iteration, variable.extent)
            copies = (
                CopyIn(window.substitute(at), rings[load], iteration % slots, runs, barrier)
                for load, window in ahead.items()
            )
            return [] if runs == NEVER else list(copies)

        reads = {load: self._arrived(load, ring, now % slots) for load, ring in rings.items()}
        self._new.update(reads.items())
        first = [
            copy
            for start, when in _beginnings(loop)
            for turn in range(slots)
            for copy in fetch(start + turn, when)
        ]
        refill = [Commit(), *later] if (later := fetch(now + slots)) else []
        rounding = [step for read in reads.values() for step in _rounding(read)]
        return [Commit(), *first], [Wait(barrier, now % slots), *rounding, *reads.values()], refill

    def _ring(self, window: Window, slots: int) -> Buffer:
        return self._shared(window.buffer, slots, window.extents, window.swizzle)

    def _shared(self, like: Buffer, slots: int, extents: Sequence[int], swizzle: int = 0) -> Buffer:
        shape = (slots, *(extent for extent in extents if extent > 1))
        parts = f"{like.name}_s{next(self._numbers)}", like.dtype, shape, Memory.SHARED
        buffer = Swizzled(*parts, swizzle=swizzle) if swizzle else Buffer(*parts)
        self.declared.append(nodes.Allocate(buffer))
        return buffer

    def _barrier(self, slots: int, copies: int) -> Barrier:
        self.declared.append(barrier := Barrier(f"b{next(self._numbers)}", slots, copies))
        return barrier

    def _arrived(self, load: Load, shared: Buffer, slot: Index) -> Load:
        if isinstance(load, FactorLoad):
            return _factor(shared, slot, load.axes)
        return self._read(shared, slot, load.tile)

    def _read(self, shared: Buffer, slot: Index, tile: Tile) -> Load:
        offset, window = _slot_of(shared, slot, in_order(tile))
        return WindowLoad(shared.dtype, shared, offset, ALWAYS, window)

    def _write(self, shared: Buffer, value: Value, tile: Tile) -> Store:
        offset, window = _slot_of(shared, Index(), in_order(tile))
        return WindowStore(shared, offset, ALWAYS, value, window=window)
