"""Turns masked accesses into boxes and TMA copies.

What a loop reads is copied into a ring of slots in shared memory, some iterations ahead:

    for i < 32:              start ring[0] = x[0 :+ 256]; ...; start ring[3] = x[768 :+ 256]
      v = x[256*i + t0]      for i < 32:
      use(v)           ->      wait barrier[i % 4]; v = ring[i % 4]
                               start ring[i % 4] = x[256*i + 1024 :+ 256] if i < 28
                               use(v)

- A ragged tile goes through shared memory too, since TMA stops at the array's edge.
- So does a private value whose readers are other threads than its writers.
- A small tile that is no box moves one element at a time.
- A matmul's operands stay in shared memory, float32 ones rounded to TF32. Its results leave
  through it if they have 16 bits.
- Every other access goes straight between registers and global memory.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from itertools import count, product
from typing import Any, cast

from fusedsl.analysis.relations import proves
from fusedsl.backends.gpu.backend import is_in_registers
from fusedsl.backends.mosaic import nodes as extra
from fusedsl.backends.mosaic.boxes import SWIZZLES, Box, direct_box, swizzled_box, tma_box, uniform
from fusedsl.backends.mosaic.nodes import Commit, LoadedOperand, UnsupportedError, Wait
from fusedsl.ir.dtypes import BOOL, F32
from fusedsl.ir.index import ALWAYS, NEVER, Index, Predicate, flatten
from fusedsl.ir.nodes import Literal
from fusedsl.kernel import nodes
from fusedsl.kernel.accesses import in_context, is_early_load
from fusedsl.kernel.nodes import Buffer, Load, Memory, Statement, Store, Tile, TileVar, Value
from fusedsl.kernel.rewiring import rewire
from fusedsl.kernel.tiles import in_order, row_major, shape_of, size_of
from fusedsl.machine.facts import Target

# All four are guesses, and none was timed on a device.
RING_BYTES = 32 << 10  # so that several programs share an SM
OPERAND_RING_BYTES = 72 << 10  # with a tile of results, still two programs to an SM
MOST_SLOTS = 4
MOST_SINGLE_ELEMENTS = 32


def use_copies(kernel: extra.WarpgroupKernel, target: Target) -> nodes.Kernel:
    rewriter = _Rewriter(kernel)
    body = list(rewriter.block(kernel.body, ALWAYS))
    return replace(kernel, body=[*rewriter.declared, *body])


def overrun_rows(kernel: nodes.Kernel) -> Iterator[str]:
    """Prove that no flat copy writes the next row, which is no race if one program has both."""
    for copy, context in in_context(kernel.body):
        if isinstance(copy, extra.CopyOut) and copy.is_flat:
            _, far = copy.accesses(context)
            if not proves(copy.box.element(copy.box.lanes)[1], Predicate(far.where)):
                yield f"the flat copy to {copy.box} may run on into the next row"


def _elements(access: Load | Store) -> list[tuple[int, Index, Predicate]]:
    """Return the place in the tile, the offset and the mask of each element, to move it singly."""
    variables = in_order(access.tile)
    is_gathered = any(leaf.source.tile for leaf in nodes.dynamic_in(access.indices))
    if is_gathered or not 1 < size_of(access.tile) <= MOST_SINGLE_ELEMENTS:
        verb = "reads" if isinstance(access, Load) else "writes"
        array = access.buffer.type_name
        raise UnsupportedError(f"it {verb} {array} in tiles that are not aligned, contiguous boxes")
    points = product(*(map(Index.of, range(variable.extent)) for variable in variables))
    places = (dict(zip(variables, point, strict=True)) for point in points)
    found = [(access.offset.substitute(at), access.predicate.substitute(at)) for at in places]
    return [(n, *pair) for n, pair in enumerate(found) if pair[1] != NEVER]


def _slot_of(shared: Buffer, slot: Index, axes: Sequence[TileVar]) -> tuple[Index, Box]:
    shape = (shared.size // size_of(Tile(axes)), *(axis.extent for axis in axes))
    box = Box(shared, shape, (slot, *[Index()] * len(axes)), (1, *shape[1:]))
    return flatten([slot, *map(Index.of, axes)], shape), box


def _operand(shared: Buffer, slot: Index, axes: Sequence[TileVar]) -> extra.SharedOperand:
    offset, box = _slot_of(shared, slot, axes)
    return extra.SharedOperand(shared.dtype, shared, offset, ALWAYS, box, tuple(axes))


def _box_of(load: Load, facts: Predicate) -> Box | None:
    if isinstance(load, LoadedOperand):
        return swizzled_box(load, load.axes, facts, load.swizzle, load.real)
    return tma_box(load, facts)


def _rounding(operand: Load) -> list[Statement]:
    """Return what must happen between the arrival of a copy and each `wgmma` that reads it."""
    if isinstance(operand, extra.SharedOperand) and operand.dtype == F32:
        return [extra.RoundInPlace(operand.box), Commit()]
    return []


def _first_iterations(loop: nodes.ForLoop) -> Iterator[tuple[Index, Predicate]]:
    """Yield each iteration that may be the loop's first, with the condition under which it is."""
    starts = [*loop.starts(), Index()]
    for n, start in enumerate(starts):
        is_greatest = Predicate.all_of(start - other - (m < n) for m, other in enumerate(starts))
        yield start, is_greatest


class _Rewriter:
    def __init__(self, kernel: extra.WarpgroupKernel) -> None:
        self.layouts = kernel.layouts
        self.declared: list[Statement] = []
        self._numbers = count()
        self._new: dict[Value, Value] = {}
        self._exchanged: dict[Buffer, Buffer] = {}
        self._outgoing: dict[Hashable, Buffer] = {}
        first: dict[Buffer, Any] = {}
        for access in nodes.walk(kernel.body):
            if isinstance(access, Load | Store) and is_in_registers(buffer := access.buffer):
                held = [(v.extent, self.layouts[v]) for v in in_order(access.tile)]
                if first.setdefault(buffer, held) != held and buffer not in self._exchanged:
                    self._exchanged[buffer] = self._shared(buffer, 1, buffer.shape)

    def block(self, statements: Sequence[Statement], facts: Predicate) -> Iterator[Statement]:
        for old in statements:
            is_replaced = isinstance(old, nodes.Allocate) and old.buffer in self._exchanged
            if is_replaced or old in self._new:
                continue
            if isinstance(old, nodes.ForLoop):
                yield from self._loop(old, facts)
                continue
            made = list(self._statement(rewire(old, self._new), facts))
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
            case extra.ComputedOperand(operand=value, swizzle=swizzle):
                like = Buffer("factor", value.dtype, ())
                shared = self._shared(like, 1, shape_of(value.tile), swizzle)
                if value.dtype == F32:
                    yield (value := extra.Rounded(F32, value))
                yield self._write(shared, value, value.tile)
                yield Commit()
                yield _operand(shared, Index(), in_order(value.tile))
            case _:
                yield statement

    def _load(self, load: Load, facts: Predicate) -> Iterator[Statement]:
        if not isinstance(load, LoadedOperand) and (box := direct_box(load, facts)):
            yield extra.BoxLoad(load.dtype, load.buffer, load.offset, uniform(load.predicate), box)
        elif box := _box_of(load, facts):
            shared, barrier = self._ring(box, 1), self._barrier(1, 1)
            yield Commit()
            yield extra.CopyIn(box, shared, Index(), ALWAYS, barrier)
            yield Wait(barrier, Index())
            yield from _rounding(arrived := self._read_slot(load, shared, Index()))
            yield arrived
        else:
            tile: Value = nodes.Constant(load.dtype, Literal.of(0, load.dtype))
            yield tile
            for number, offset, predicate in _elements(load):
                [element] = self._load(Load(load.dtype, load.buffer, offset, predicate), facts)
                here = nodes.Mask(BOOL, Predicate((row_major(load.tile) - number,)))
                tile = nodes.Compute(load.dtype, "select", (here, cast(Value, element), tile))
                yield from (element, here, tile)

    def _store(self, store: Store, facts: Predicate) -> Iterator[Statement]:
        buffer, when = store.buffer, uniform(store.predicate)
        swizzled = self._swizzled_box(store, facts)
        if not swizzled and (box := direct_box(store, facts)):
            yield extra.BoxStore(buffer, store.offset, when, store.value, box=box)
        elif box := swizzled or tma_box(store, facts):
            if (key := (buffer.dtype, box.extents, box.swizzle)) not in self._outgoing:
                self._outgoing[key] = self._ring(box, 1)  # free again after each drain
            yield self._write(shared := self._outgoing[key], store.value, store.tile)
            yield Commit()
            yield extra.CopyOut(box, shared, Index(), when)
            yield extra.Drain()
        else:
            elements = _elements(store)
            shared = self._shared(buffer, 1, shape_of(store.tile))
            yield self._write(shared, store.value, store.tile)
            for number, offset, predicate in elements:
                yield (element := self._read(shared, Index.of(number), Tile()))
                yield from self._store(Store(buffer, offset, predicate, element), facts)

    def _swizzled_box(self, store: Store, facts: Predicate) -> Box | None:
        """Find a box for a matmul's 16-bit results: from registers they would fill no sector."""
        axes = in_order(store.tile)
        is_result = [self.layouts[v] for v in axes] == list(extra.Fragment)
        if store.buffer.dtype.itemsize > 2 or not is_result:
            return None
        return next(filter(None, (swizzled_box(store, axes, facts, n) for n in SWIZZLES)), None)

    def _loop(self, loop: nodes.ForLoop, facts: Predicate) -> Iterator[Statement]:
        loop = rewire(loop, self._new)
        facts &= loop.limit
        boxes = {load: _box_of(load, facts) for load in filter(is_early_load, loop.body)}
        ahead = {load: box for load, box in boxes.items() if box}
        before, take, refill = self._pipeline(loop, ahead) if ahead else ([], [], [])
        work = list(self.block(loop.body, facts))
        is_read_late = any(isinstance(load, LoadedOperand) for load in ahead)
        yield from before
        yield replace(loop, body=take + (work + refill if is_read_late else refill + work))

    def _pipeline(
        self, loop: nodes.ForLoop, ahead: dict[Load, Box]
    ) -> tuple[list[Statement], list[Statement], list[Statement]]:
        """Return what fills the ring before the loop, what takes a slot, and what refills it."""
        variable, now = loop.variable, Index.of(loop.variable)
        room = OPERAND_RING_BYTES if any(w.swizzle for w in ahead.values()) else RING_BYTES
        affordable = room // sum(box.nbytes for box in ahead.values())
        slots = min(max(affordable, 2), MOST_SLOTS, variable.extent)
        barrier = self._barrier(slots, copies=len(ahead))
        rings = {load: self._ring(box, slots) for load, box in ahead.items()}

        def fetch(iteration: Index, when: Predicate = ALWAYS) -> list[Statement]:
            at = {variable: iteration}
            runs = when & loop.limit.substitute(at) & Predicate.within(iteration, variable.extent)
            copies = (
                extra.CopyIn(box.substitute(at), rings[load], iteration % slots, runs, barrier)
                for load, box in ahead.items()
            )
            return [] if runs == NEVER else list(copies)

        reads = {load: self._read_slot(load, ring, now % slots) for load, ring in rings.items()}
        self._new.update(reads.items())
        first = [
            copy
            for start, when in _first_iterations(loop)
            for ahead_by in range(slots)
            for copy in fetch(start + ahead_by, when)
        ]
        refill = [Commit(), *later] if (later := fetch(now + slots)) else []
        rounding = [step for read in reads.values() for step in _rounding(read)]
        return [Commit(), *first], [Wait(barrier, now % slots), *rounding, *reads.values()], refill

    def _ring(self, box: Box, slots: int) -> Buffer:
        return self._shared(box.buffer, slots, box.extents, box.swizzle)

    def _shared(self, like: Buffer, slots: int, extents: Sequence[int], swizzle: int = 0) -> Buffer:
        shape = (slots, *(extent for extent in extents if extent > 1))
        parts = f"{like.name}_s{next(self._numbers)}", like.dtype, shape, Memory.SHARED
        buffer = extra.Swizzled(*parts, swizzle=swizzle) if swizzle else Buffer(*parts)
        self.declared.append(nodes.Allocate(buffer))
        return buffer

    def _barrier(self, slots: int, copies: int) -> extra.Barrier:
        self.declared.append(barrier := extra.Barrier(f"b{next(self._numbers)}", slots, copies))
        return barrier

    def _read_slot(self, load: Load, shared: Buffer, slot: Index) -> Load:
        if isinstance(load, LoadedOperand):
            return _operand(shared, slot, load.axes)
        return self._read(shared, slot, load.tile)

    def _read(self, shared: Buffer, slot: Index, tile: Tile) -> Load:
        offset, box = _slot_of(shared, slot, in_order(tile))
        return extra.BoxLoad(shared.dtype, shared, offset, ALWAYS, box)

    def _write(self, shared: Buffer, value: Value, tile: Tile) -> Store:
        offset, box = _slot_of(shared, Index(), in_order(tile))
        return extra.BoxStore(shared, offset, ALWAYS, value, box=box)
