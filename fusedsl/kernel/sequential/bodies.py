"""Lowers a body, stage by stage, and the loops and branches in it.

for step < 500:                 The carries are arrays that outlive the loop. A stage writes
  box = f(x[i])                 over one once nothing needs its old value. Where something
  x[i] = box                    does, the new value is made apart and copied at the step's end.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import cast

from fusedsl.ir.control_flow import LoopOp, ScanOp, SwitchOp, WhileOp
from fusedsl.ir.dtypes import I32
from fusedsl.ir.fusion import Expr, Fusion
from fusedsl.ir.index import ALWAYS, Index, Var
from fusedsl.ir.nodes import ReductionOp, ViewOp, is_view
from fusedsl.ir.tensor import TensorView
from fusedsl.ir.views import Update
from fusedsl.kernel.nodes import STEP, UNBOUNDED, Buffer
from fusedsl.kernel.sequential.arrays import Array, changing
from fusedsl.kernel.sequential.elements import Elements, Operand, Scope
from fusedsl.kernel.sequential.nests import Nests, lies_across
from fusedsl.kernel.sequential.overlap import interleave, steps_to_overlap
from fusedsl.kernel.sequential.program import LoopProgram
from fusedsl.kernel.sequential.spans import count_vectors
from fusedsl.loops.stages import SAME_ELEMENT, Path, Roles, choose_stages

_MOST_SELECTED = 8  # vectors of an array in which an update is a select on each, not a store


class Body:
    """One lowering of a Fusion.

    `homes` has a place for each input, and `ends` an array for each output, or None for a while
    loop's test. The arrays at the positions `kept` are the body's to use until its end.
    """

    def __init__(
        self,
        program: LoopProgram,
        fusion: Fusion,
        homes: Sequence[Array | Operand],
        ends: Sequence[Array | None],
        kept: range = range(0),
    ) -> None:
        self.program, self.builder, self.fusion, self.ends = program, program.builder, fusion, ends
        self.in_place = {
            x for x in fusion.exprs() if is_view(x, Update) and self._is_large(x.output)
        }
        given, has_test = dict(zip(fusion.inputs, homes, strict=True)), None in ends
        steady = {
            x for x, home in given.items() if isinstance(home, Operand) or home.buffer.is_read_only
        }
        self.stages = choose_stages(fusion, Roles(kept, steady, self.in_place, has_test))
        self.scope = Scope(self.stages.stored, given)
        self.nests = Nests(program, self.scope)
        self.carried = {end: fusion.outputs[n] for n in kept if (end := ends[n])}
        self.wanted = {
            x: end for x, end in reversed([*zip(fusion.outputs, ends, strict=True)]) if end
        }
        self.wanted |= {tensor: end for end, tensor in reversed(self.carried.items())}
        self.readers = Counter(x for stage in self.stages.order for x in self.stages.reads[stage])
        self.readers.update(self.carried.values())
        self.held = {home: x for x, home in self.scope.homes.items() if isinstance(home, Array)}
        # The arrays that may be overwritten. A while loop's carries wait for its test.
        self.owned = set() if has_test else set(self.carried)
        self.aliases: dict[Buffer, Buffer] = {}  # from the kernel's inputs to its outputs

    def run(self) -> None:
        for stage in self.stages.order:
            self.readers.subtract(list(self.stages.reads[stage]))
            if isinstance(stage, int):
                self._output(stage)
                continue
            for tensor, array in zip(stage.outputs, self._compute(stage), strict=True):
                self.scope.homes[tensor], self.held[array] = array, tensor
        self._end_step()

    def _is_large(self, tensor: TensorView) -> bool:
        return (
            count_vectors(self.program.usual_layout(self.program.spans_of(tensor))) > _MOST_SELECTED
        )

    def _output(self, position: int) -> None:
        tensor, end = self.fusion.outputs[position], self.ends[position]
        if end is None:
            self.builder.exit_unless(self.nests.holds_anywhere(tensor))
            self.owned |= self.carried.keys()
        elif self.scope.homes.get(tensor) is not end:
            self._copy(tensor, end)

    def _end_step(self) -> None:
        """Put each next carry in its array. One that lies in another's is first moved aside."""
        homes = self.scope.homes
        moved = {end: x for end, x in self.carried.items() if homes.get(x) is not end}
        for tensor in dict.fromkeys(moved.values()):
            if isinstance(home := homes.get(tensor), Array) and home in moved:
                self._copy(tensor, aside := self.program.allocate(tensor))
                homes[tensor] = aside
        for end, tensor in moved.items():
            self._copy(tensor, end)

    def _copy(self, tensor: TensorView, into: Array) -> None:
        spans = self.nests.with_vectors(into.part, [tensor], False, (), into)
        self.nests.fill(into, spans, tensor, False)

    def _compute(self, expr: Expr) -> Sequence[Array]:
        match expr:
            case ReductionOp():
                return [self._own(array) for array in self.nests.reduce(expr)]
            case ScanOp():
                return self._scan(expr)
            case WhileOp():
                return self._while(expr)
            case SwitchOp():
                return self._switch(expr)
            case ViewOp() if expr in self.in_place:
                self.nests.overwrite(array := self._array_from(expr, 0, expr.output), expr)
                return [array]
        tensor = expr.output
        end = self._free_end(tensor, expr, {SAME_ELEMENT})
        spans = self.nests.with_vectors(self.program.spans_of(tensor), [tensor], True, (), end)
        if end is None or (end.is_global and lies_across(end, spans)):
            end = self._own(self.program.allocate(tensor, spans))
        self.nests.fill(end, spans, tensor, True)
        return [end]

    def _own(self, array: Array) -> Array:
        self.owned.add(array)
        return array

    def _is_spent(self, array: Array, stage: Expr, paths: set[Path]) -> bool:
        """Tell whether `stage`, which may read `array` along these paths, may overwrite it."""
        if array not in self.owned or (tensor := self.held.get(array)) is None:
            return array in self.owned
        return not self.readers[tensor] and self.stages.reads[stage].get(tensor, set()) <= paths

    def _free_end(self, tensor: TensorView, stage: Expr, paths: set[Path]) -> Array | None:
        """Return the array in which an output has to end, if it can be made there at once."""
        if (end := self.wanted.get(tensor)) is None or not self._is_cut_like(end, tensor):
            return None
        if end in self.carried:
            return end if self._is_spent(end, stage, paths) else None
        return end if end.is_written == ALWAYS or self.readers[tensor] == 1 else None

    def _is_cut_like(self, array: Array, tensor: TensorView) -> bool:
        """Tell whether a program has the same part of both. Of a stored view, it has the whole."""
        return list(array.part) == self.program.spans_of(tensor)

    def _take_over(self, expr: Expr, position: int, result: TensorView) -> Array | None:
        """Return the array of an operand, if `expr` may overwrite it."""
        home = self.scope.homes.get(expr.inputs[position])
        if not isinstance(home, Array) or not self._is_cut_like(home, result):
            return None
        return home if self._is_spent(home, expr, {position}) else None

    def _array_from(self, expr: Expr, position: int, result: TensorView) -> Array:
        """Return an array that holds an operand, and that `expr` may turn into `result`."""
        if (array := self._take_over(expr, position, result)) is not None:
            return array
        operand, array = expr.inputs[position], self._array_for(expr, result)
        home = self.scope.homes.get(operand)
        is_input = isinstance(home, Array) and home.buffer.is_read_only
        readers = [paths[operand] for paths in self.stages.reads.values() if operand in paths]
        if isinstance(home, Array) and is_input and array.is_global and readers == [{position}]:
            self.aliases[home.buffer] = array.buffer  # XLA copies it if others still need it
        else:
            self._copy(operand, array)
        return array

    def _array_for(self, expr: Expr, result: TensorView) -> Array:
        """Return an array for a result that `expr` also reads. A small one should be registers."""
        end, part = self._free_end(result, expr, set()), self.program.spans_of(result)
        if end is not None and end not in self.carried:
            nbytes = math.prod(span.extent for span in part) * result.dtype.itemsize
            is_small = 2 * nbytes <= self.program.target.l1_bytes
            if is_small or end.is_written != ALWAYS or any(span.tile for span in part):
                end = None
        return end or self._own(self.program.allocate(result))

    def _carries_of(self, loop: LoopOp) -> list[Array]:
        positions = range(len(loop.inputs))[loop.carried]
        return [
            self._array_from(loop, *pair) for pair in zip(positions, loop.outputs, strict=False)
        ]

    def _scan(self, scan: ScanOp) -> Sequence[Array]:
        carries, length = self._carries_of(scan), cast(int, scan.length)
        stacks = [self._stack_for(scan, result) for result in scan.outputs[scan.num_carries :]]
        together = steps_to_overlap(scan) if self.program.has_one_thread else 1
        done = length // together * together
        for first, iterations, steps in (0, length // together, together), (done, length - done, 1):
            if not iterations:
                continue
            with self._loop(variable := self.builder.variable(STEP, iterations), carries):
                for taken in (Index.of(variable) * steps + first + n for n in range(steps)):
                    self._step(scan, length - 1 - taken if scan.reverse else taken, carries, stacks)
                if steps > 1:
                    self.builder.reorder(interleave)
        return [*carries, *stacks]

    def _step(
        self, scan: ScanOp, row: Index, carries: Sequence[Array], stacks: Sequence[Array]
    ) -> None:
        rows = [Operand(self.scope, x, (row,)) for x in scan.inputs[scan.carried.stop :]]
        homes = [*self._invariants_of(scan), *carries, *rows]
        ends = [*carries, *(stack.row(row, self.builder.level) for stack in stacks)]
        Body(self.program, scan.body, homes, ends, range(len(carries))).run()

    def _stack_for(self, scan: ScanOp, result: TensorView) -> Array:
        end = self._free_end(result, scan, set())
        if end is not None and end not in self.carried and self.readers[result] == 1:
            return end
        time, *row = self.program.spans_of(result)
        return self._own(self.program.allocate(result, [time, *self.program.usual_layout(row)]))

    def _while(self, loop: WhileOp) -> Sequence[Array]:
        carries = self._carries_of(loop)
        with self._loop(self.builder.variable(STEP, UNBOUNDED), carries):
            homes = [*self._invariants_of(loop), *carries]
            Body(self.program, loop.body, homes, [None, *carries], range(1, 1 + len(carries))).run()
        return carries

    def _invariants_of(self, loop: LoopOp) -> list[Array | Operand]:
        return [Operand(self.scope, x) for x in loop.inputs[: loop.num_invariants]]

    @contextmanager
    def _loop(self, variable: Var, carries: Sequence[Array]) -> Iterator[None]:
        program, outer = self.program, self.program.loop_level
        with self.builder.loop(variable), changing(carries, self.builder.level):
            program.steps[variable] = program.loop_level = self.builder.level
            yield
        del program.steps[variable]
        program.loop_level = outer

    def _switch(self, switch: SwitchOp) -> Sequence[Array]:
        """Run one branch. A large operand that some branch updates becomes that result."""
        builder, count = self.builder, len(switch.bodies)
        homes: list[Array | Operand] = [Operand(self.scope, x) for x in switch.inputs[1:]]
        ends = []
        for position, result in enumerate(switch.outputs):
            sources = (_updated_input(body, position) for body in switch.bodies)
            free = [n for n in sources if n is not None and isinstance(homes[n], Operand)]
            array = (
                self._take_over(switch, 1 + free[0], result)
                if free and self._is_large(result)
                else None
            )
            if array is not None:
                homes[free[0]] = array
            ends.append(array or self._array_for(switch, result))
        number = Elements(self.program, self.scope).element(switch.inputs[0], ())
        for operation, limit in ("max", 0), ("min", count - 1):
            number = builder.compute(operation, number, builder.constant(limit, I32))
        chosen = builder.as_index(number, count)
        for case, body in enumerate(switch.bodies):
            with builder.branch(chosen - case), changing(ends, builder.level):
                Body(self.program, body, homes, ends, range(len(ends))).run()
        return ends


def _updated_input(body: Fusion, position: int) -> int | None:
    """Return the position of the input that an output is, or is made from by updates alone."""
    tensor = body.outputs[position]
    while is_view(tensor.definition, Update):
        tensor = tensor.definition.inputs[0]
    return next((n for n, x in enumerate(body.inputs) if x is tensor), None)
