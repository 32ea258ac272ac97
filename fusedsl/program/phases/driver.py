"""Writes the driver of a loop or a branch: a kernel of one program, which launches the phases.

For five steps of a stencil, which cannot work in place:

    kernel(T0: float32[512, 512]) -> (T1: float32[512, 512]), grid():
      staged T1_1: float32[512, 512]
      for step0 < 5:
        (T1, T1_1)[step0 % 2] = phase0((T0, (T1_1, T1)[step0 % 2])[(step0 + 3)//4])
"""

from collections import Counter
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any, cast

from fusedsl.ir.control_flow import LoopOp, ScanOp, SwitchOp, WhileOp
from fusedsl.ir.dtypes import I32
from fusedsl.ir.fusion import Expr, Fusion
from fusedsl.ir.index import Index
from fusedsl.ir.tensor import TensorView
from fusedsl.kernel.builder import Builder
from fusedsl.kernel.nodes import UNBOUNDED, Buffer, Kernel, Memory, Place, Span, Value
from fusedsl.machine.cost import LEAST_COPY
from fusedsl.program.phases.bodies import Bodies, Stacked
from fusedsl.program.phases.carries import Ring, at_first, rings_of
from fusedsl.program.phases.routines import Routine, Slot


def write_driver(fusion: Fusion, bodies: Bodies) -> Kernel:
    """Lower a Fusion of regions. Any other expression in it gets a phase of its own."""
    builder, aliases = Builder(), dict[Buffer, Buffer]()
    inputs = {x: Buffer(x.name, x.dtype, x.sizes, is_read_only=True) for x in fusion.inputs}
    results = {x: Buffer(x.name, x.dtype, x.sizes) for x in fusion.outputs}
    buffers, exprs = inputs | results, fusion.exprs()
    reads = Counter(tensor for expr in exprs for tensor in expr.inputs)
    read_once = {inputs[tensor] for tensor in inputs if reads[tensor] == 1}
    for expr in exprs:
        buffers |= {x: _spare(builder, x) for x in expr.outputs if x not in buffers}
        operands, made = ([buffers[x] for x in end] for end in (expr.inputs, expr.outputs))
        writer = _Writer(builder, bodies, operands, made, read_once, aliases)
        match expr:
            case ScanOp():
                writer.scan(expr)
            case WhileOp():
                writer.repeat(expr)
            case SwitchOp():
                writer.switch(expr)
            case _:
                writer.once(expr)
    ends = (*inputs.values(),), (*results.values(),)
    return Kernel(*ends, (), builder.finish(), aliases, is_sequential=True)


def _spare(builder: Builder, like: Buffer | TensorView) -> Buffer:
    return builder.allocate(like.name, like.dtype, cast(Any, like.shape), Memory.STAGED)


def _row(stack: Buffer, number: Index) -> Span:
    return Span(stack, number * (stack.size // stack.shape[0]))


@dataclass(frozen=True)
class _Writer:
    """Writes one expression."""

    builder: Builder
    bodies: Bodies
    operands: Sequence[Buffer]
    results: Sequence[Buffer]
    read_once: Set[Buffer]  # the driver's inputs that are just one operand of one region
    aliases: dict[Buffer, Buffer]  # the driver's

    def once(self, expr: Expr) -> None:
        routine, buffers = self.bodies.of_expr(expr), [*self.operands, *self.results]
        slots = [*routine.inputs, *routine.outputs]
        self._run(routine, dict(zip(slots, map(Span, buffers), strict=True)))

    def scan(self, loop: ScanOp) -> None:
        length, carried = cast(int, loop.length), loop.carried
        if not length:
            for operand, result in zip(self.operands[carried], self.results, strict=False):
                self._start_from(operand, result)
            return
        counter = self.builder.variable("step", length)
        step, (routine, stacked) = Index.of(counter), self.bodies.of_scan(loop)
        row = length - 1 - step if loop.reverse else step
        places = self._invariants(loop, routine)
        places |= self._carries(loop, routine, step, skipped={x.carry for x in stacked})
        places |= self._rows(loop, routine, row, skipped={x.stack for x in stacked})
        for each in stacked:
            ends = routine.inputs[carried.start + each.carry], routine.outputs[each.carry]
            places.update(zip(ends, self._in_stack(loop, each, step, row), strict=True))
        with self.builder.loop(counter):
            self._run(routine, places)
        for each in (x for x in stacked if x.is_next):
            last = _row(self.results[each.stack], Index.of(0 if loop.reverse else length - 1))
            self._copy(last, Span(self.results[each.carry]), self.results[each.carry])

    def _rows(
        self, loop: ScanOp, routine: Routine, row: Index, skipped: Set[int]
    ) -> dict[Slot, Place]:
        """Return the places of the rows that a step takes and fills, but for `skipped` results."""
        taken, count = slice(loop.carried.stop, None), loop.num_carries
        filled = [x for n, x in enumerate(self.results) if n >= count and n not in skipped]
        slots = [*routine.inputs[taken], *routine.outputs[count:]]
        pairs = zip(slots, [*self.operands[taken], *filled], strict=True)
        return {slot: _row(stack, row) for slot, stack in pairs}

    def _in_stack(self, loop: ScanOp, stacked: Stacked, step: Index, row: Index) -> list[Place]:
        """Return where a carry starts and ends a step, if the rows of a stack hold it."""
        operand, result = self.operands[loop.carried][stacked.carry], self.results[stacked.carry]
        stack, onward = self.results[stacked.stack], -1 if loop.reverse else 1
        if stacked.is_next:
            return [at_first(step, Span(operand), _row(stack, row - onward)), _row(stack, row)]
        last = stack.shape[0] - 1
        self._copy(Span(operand), _row(stack, Index.of(last if loop.reverse else 0)), operand)
        return [_row(stack, row), at_first(last - step, Span(result), _row(stack, row + onward))]

    def repeat(self, loop: WhileOp) -> None:
        builder, (test, routine) = self.builder, self.bodies.of_while(loop)
        counter = builder.variable("step", UNBOUNDED)
        places = self._invariants(loop, routine) | self._carries(loop, routine, Index.of(counter))
        given = [places[slot] for slot in routine.inputs]
        with builder.loop(counter):
            goes_on = self._test(test, given)
            with builder.branch(self._as_index(builder.convert(goes_on, I32), 2)):
                for ring in self._rings(loop, routine):
                    self._deliver(ring, places, Index.of(counter))
            builder.exit_unless(goes_on)
            self._run(routine, places)

    def _test(self, test: Routine, inputs: Sequence[Place]) -> Value:
        places = dict(zip(test.inputs, inputs, strict=True))
        flag = _spare(self.builder, test.outputs[0])
        self._run(test, places | {test.outputs[0]: Span(flag)})
        return self.builder.load(flag, Index())

    def _deliver(self, ring: Ring, places: Mapping[Slot, Place], step: Index) -> None:
        """Copy the carries of a while loop to its results, unless they lie there."""
        if len(ring.slots) == 1:
            return
        with self.builder.branch(step % 2 if len(ring.carries) == 1 else Index()):
            for carry, position in ring.carries.items():
                result = self.results[carry]
                self._copy(places[ring.slots[position]], Span(result), result)

    def _invariants(self, loop: LoopOp, routine: Routine) -> dict[Slot, Place]:
        pairs = zip(routine.inputs[: loop.num_invariants], self.operands, strict=False)
        return {slot: Span(operand) for slot, operand in pairs}

    def _rings(self, loop: LoopOp, routine: Routine, skipped: Set[int] = frozenset()) -> list[Ring]:
        carries = [carry for carry in range(loop.num_carries) if carry not in skipped]
        starts = {carry: routine.inputs[loop.num_invariants + carry] for carry in carries}
        return rings_of(starts, {carry: routine.outputs[carry] for carry in carries})

    def _carries(
        self, loop: LoopOp, routine: Routine, step: Index, skipped: Set[int] = frozenset()
    ) -> dict[Slot, Place]:
        """Set up the carries for the first step, and return their places at `step`."""
        places: dict[Slot, Place] = {}
        for ring in self._rings(loop, routine, skipped):
            buffers = self._buffers_of(ring, loop)
            spans = list(map(Span, buffers))
            places |= {slot: ring.place(n, step, spans) for n, slot in enumerate(ring.slots)}
            for carry, position in ring.carries.items():
                operand, slot = self.operands[loop.carried][carry], ring.slots[position]
                if routine.writes(slot) or slot in routine.outputs:
                    self._start_from(operand, buffers[position])
                else:  # the first step can read it where it lies
                    places[slot] = at_first(step, Span(operand), places[slot])
        return places

    def _buffers_of(self, ring: Ring, loop: LoopOp) -> list[Buffer]:
        """Choose buffers so that each carry ends in its result, as far as that can be foreseen.

        A while loop bets on an odd number of steps. With several carries in one ring it does not,
        since the copies after a lost bet would overwrite each other's sources.
        """
        steps, length = cast(int, loop.length) if isinstance(loop, ScanOp) else 1, len(ring.slots)
        ends = {(n - steps) % length: self.results[carry] for carry, n in ring.carries.items()}
        if isinstance(loop, WhileOp) and len(ends) > 1:
            ends = {}
        return [ends.get(n) or _spare(self.builder, ring.slots[0]) for n in range(length)]

    def switch(self, switch: SwitchOp) -> None:
        builder, (index, *operands) = self.builder, self.operands
        branches, kept = self.bodies.of_switch(switch)
        for result, operand in kept.items():
            self._start_from(operands[operand], self.results[result])
            operands[operand] = self.results[result]
        number = self._as_index(builder.load(index, Index()), len(branches))
        for case, routine in enumerate(branches):
            with builder.branch(number - case):
                self._branch(routine, operands, kept)

    def _branch(
        self, routine: Routine, operands: Sequence[Buffer], kept: Mapping[int, int]
    ) -> None:
        places: dict[Slot, Place] = dict(zip(routine.inputs, map(Span, operands), strict=True))
        late = []  # results whose memory holds an operand until the branch has ended
        for number, (slot, result) in enumerate(zip(routine.outputs, self.results, strict=True)):
            if number in kept and slot not in places:
                places[slot] = Span(_spare(self.builder, slot))
                late.append((places[slot], result))
            else:
                places[slot] = Span(result)
        self._run(routine, places)
        for source, result in late:
            self._copy(source, Span(result), result)

    def _as_index(self, number: Value, extent: int) -> Index:
        builder = self.builder
        for operation, limit in (("max", 0), ("min", extent - 1)):
            number = builder.compute(operation, number, builder.constant(limit, number.dtype))
        return builder.as_index(number, extent)

    def _run(self, routine: Routine, given: Mapping[Slot, Place]) -> None:
        """Launch the phases. A slot that has no place is a temporary."""
        places = dict(given)
        for kernel, slots in routine.phases:
            for slot in slots:
                places[slot] = places.get(slot) or Span(_spare(self.builder, slot))
            self.builder.launch(kernel, [places[slot] for slot in slots])

    def _start_from(self, operand: Buffer, buffer: Buffer) -> None:
        """Put `operand` in `buffer`. A large result takes over its memory, and so needs no copy."""
        may_alias = buffer.memory is Memory.GLOBAL and operand in self.read_once
        if may_alias and operand.size >= LEAST_COPY:
            self.aliases[operand] = buffer
        else:
            self._copy(Span(operand), Span(buffer), operand)

    def _copy(self, source: Place, result: Place, like: Buffer) -> None:
        if like.size:
            self.builder.launch(self.bodies.moves.copy(like.size, like.dtype), [source, result])
