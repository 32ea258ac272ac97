"""Compiles the bodies of a loop or a branch into routines, by the ordinary pipeline."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fusedsl.ir.control_flow import LoopOp, ScanOp, SwitchOp, WhileOp
from fusedsl.ir.edit.cloner import extract
from fusedsl.ir.fusion import Expr, Fusion, FusionGuard, located_at
from fusedsl.ir.tensor import TensorView, stored_as
from fusedsl.ops.reductions import reduce
from fusedsl.program.phases.moves import Moves
from fusedsl.program.phases.routines import Homes, Routine, routine_of


class Stacked(NamedTuple):
    """A carry that a scan also stacks. It lives in the stack's rows, so that it is written once."""

    carry: int
    stack: int  # among the scan's results
    is_next: bool  # whether a row has it as its step leaves it, or else as its step finds it


@dataclass(frozen=True)
class Bodies:
    compile: Callable[[Fusion], Fusion]
    moves: Moves

    def of_expr(self, expr: Expr) -> Routine:
        alone = extract(expr.label, expr.inputs, expr.outputs)
        return self._routine(alone, alone.outputs, {})

    def of_scan(self, loop: ScanOp) -> tuple[Routine, list[Stacked]]:
        """Return a step. It lacks the rows of the stacks in which carries live."""
        stacked = _stacked_carries(loop)
        filled = {each.stack for each in stacked}
        outputs = [x for number, x in enumerate(loop.body.outputs) if number not in filled]
        free = [n for n in range(loop.num_carries) if all(each.carry != n for each in stacked)]
        return self._routine(loop.body, outputs, _homes_of_carries(loop, free)), stacked

    def of_while(self, loop: WhileOp) -> tuple[Routine, Routine]:
        """Return the test, which gives one bool, and a step."""
        test = extract("test", loop.body.inputs, [loop.test])
        with FusionGuard(test), located_at(loop.location):
            goes_on = reduce("or", test.outputs[0], None)
        homes = _homes_of_carries(loop, range(loop.num_carries))
        return self._routine(test, [goes_on], {}), self._routine(
            loop.body, loop.next_carries, homes
        )

    def of_switch(self, switch: SwitchOp) -> tuple[list[Routine], dict[int, int]]:
        """Return the branches, and for some results the operand whose memory they take over."""
        kept: dict[int, int] = {}
        for body in switch.bodies:
            for number, result in enumerate(body.outputs):
                operand = _position(stored_as(result), body.inputs)
                if operand is not None and operand not in kept.values() and result.size:
                    kept.setdefault(number, operand)
        homes = {number: [operand] for number, operand in kept.items()}
        return [self._routine(body, body.outputs, homes) for body in switch.bodies], kept

    def _routine(self, body: Fusion, outputs: Sequence[TensorView], homes: Homes) -> Routine:
        part = extract(body.name, body.inputs, outputs)
        made = (number for number in homes if stored_as(outputs[number]).definition)
        pairs = {number: homes[number][0] for number in made}
        part.aliases = {n: x for n, x in pairs.items() if outputs[n].shape == body.inputs[x].shape}
        return routine_of(self.compile(part), homes, self.moves)


def _position(tensor: TensorView, among: Sequence[TensorView]) -> int | None:
    return next((number for number, other in enumerate(among) if other is tensor), None)


def _stacked_carries(loop: ScanOp) -> list[Stacked]:
    found: dict[int, Stacked] = {}
    starts, ends = loop.body.inputs[loop.carried], list(map(stored_as, loop.next_carries))
    for stack in range(loop.num_carries, len(loop.body.outputs)):
        row = stored_as(loop.body.outputs[stack])
        for is_next, values in ((False, starts), (True, ends)):
            if (carry := _position(row, values)) is not None and row.size:
                found.setdefault(carry, Stacked(carry, stack, is_next))
                break
    return list(found.values())


def _homes_of_carries(loop: LoopOp, carries: Sequence[int]) -> Mapping[int, list[int]]:
    """Let each of these carries end in the slot of any. It prefers one that the step gives up.

    In `a, b = b, f(a, b)` the slot of `b` passes to `a`, so the next `b` prefers that of `a`.
    """
    starts, ends = loop.body.inputs[loop.carried], list(map(stored_as, loop.next_carries))
    heirs: dict[int, int] = {}
    for carry in carries:
        source = _position(ends[carry], starts)
        if source is not None and source in carries:
            heirs.setdefault(source, carry)
    homes = {}
    for carry in carries:
        preferred = carry
        while preferred in heirs and carry not in heirs.values():
            preferred = heirs[preferred]
        homes[carry] = [loop.num_invariants + n for n in (preferred, *carries)]
    return homes
