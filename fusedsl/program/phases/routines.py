"""Turns a compiled body into a *routine*: kernels in a row, whose arrays lie in *slots*.

A slot stands for some memory, and the driver later says which. Here a result gets the slot of the
operand that it overwrites, or that of a carry which nothing reads any more, or else a new one.

    def body(x, v):                 a = kernel_0(x)
        a = kernel_0(x)             v = kernel_1(v, a)       in place
        w = kernel_1(v, a)    ->    x = kernel_2(v)          the old x is no longer needed
        return kernel_2(w), w
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fusedsl.errors import InternalError
from fusedsl.ir.fusion import Fusion
from fusedsl.ir.nodes import GlueOp
from fusedsl.ir.tensor import TensorView, literal_of, stored_as
from fusedsl.kernel.nodes import Buffer, Kernel, Memory
from fusedsl.program.phases.moves import Moves, constant
from fusedsl.program.program import KernelCall

Slot = Buffer
# For some results: the inputs in whose slots each may end, with the one that it prefers first.
Homes = Mapping[int, Sequence[int]]


class Phase(NamedTuple):
    kernel: Kernel
    slots: tuple[Slot, ...]  # of its inputs, and then of its outputs


class Routine(NamedTuple):
    """No two results share a slot, and one is in an input's slot only if that is a home of it."""

    inputs: list[Slot]
    phases: list[Phase]
    outputs: list[Slot]

    def writes(self, slot: Slot) -> bool:
        return any(slot in slots[len(kernel.inputs) :] for kernel, slots in self.phases)


class _Call(NamedTuple):
    kernel: Kernel
    operands: list[TensorView]
    results: list[TensorView]


def routine_of(program: Fusion, homes: Homes, moves: Moves) -> Routine:
    """Give slots to a Fusion of calls. It may write over only those inputs that are homes."""
    calls, outputs = _calls_in(program), list(map(_array_of, program.outputs))
    assigner = _Assigner(program.inputs, calls, outputs, homes, moves)
    for time, call in enumerate(calls):
        assigner.add(call, time)
    slots: list[Slot] = []
    for number, tensor in enumerate(outputs):
        slot = assigner.slot_of(tensor)
        is_home = any(slot is assigner.inputs[home] for home in homes.get(number, ()))
        if slot in slots or (slot in assigner.inputs and not is_home):
            slot = assigner.copy(slot, _new_slot(tensor))
        slots.append(slot)
    return Routine(assigner.inputs, assigner.phases, slots)


def _calls_in(program: Fusion) -> list[_Call]:
    """List the kernels in order. Those that would share a launch are phases of their own."""
    calls = (expr for expr in program.exprs() if isinstance(expr, KernelCall))
    return [
        _Call(member.kernel, list(map(_array_of, operands)), [*results.values()])
        for call in calls
        for member, operands, results in call.by_member(call.inputs, call.outputs)
    ]


def _array_of(tensor: TensorView) -> TensorView:
    """Look through reshapes, and through waits, which the order of the phases makes needless."""
    while isinstance(wait := stored_as(tensor).definition, GlueOp) and wait.label == "wait":
        tensor = wait.inputs[0]
    return stored_as(tensor)


def _new_slot(tensor: TensorView) -> Slot:
    return Buffer(tensor.name, tensor.dtype, tensor.sizes, Memory.STAGED)


class _Assigner:
    def __init__(
        self,
        inputs: Sequence[TensorView],
        calls: Sequence[_Call],
        outputs: Sequence[TensorView],
        homes: Homes,
        moves: Moves,
    ) -> None:
        self.moves, self.phases = moves, list[Phase]()
        self.inputs = list(map(_new_slot, inputs))
        self.slots = dict(zip(inputs, self.inputs, strict=True))
        self.holders = dict(zip(self.inputs, inputs, strict=True))  # the latest tensor in each
        owned = {self.inputs[home] for own in homes.values() for home in own}
        self.read_only = set(self.inputs) - owned
        self.last_use = {x: float(time) for time, call in enumerate(calls) for x in call.operands}
        self.last_use |= dict.fromkeys(outputs, math.inf)
        self.preferred = {outputs[number]: self.inputs[own[0]] for number, own in homes.items()}
        for call in reversed(calls):  # an array that is overwritten prefers what its result does
            for old, new in call.kernel.alias_numbers.items():
                if call.results[new] in self.preferred:
                    self.preferred.setdefault(call.operands[old], self.preferred[call.results[new]])

    def add(self, call: _Call, time: int) -> None:
        operands = list(map(self.slot_of, call.operands))
        overwritten = {new: old for old, new in call.kernel.alias_numbers.items()}
        for number, result in enumerate(call.results):
            if (old := overwritten.get(number)) is None:
                slot = self._free_slot(result, time)
            elif self._may_overwrite(call, call.operands[old], time):
                slot = operands[old]
            else:
                slot = operands[old] = self.copy(operands[old], self._free_slot(result, time))
            self.slots[result], self.holders[slot] = slot, result
            self.last_use.setdefault(result, time)
        self.phases.append(Phase(call.kernel, (*operands, *map(self.slot_of, call.results))))

    def _may_overwrite(self, call: _Call, operand: TensorView, time: int) -> bool:
        is_alone = sum(other is operand for other in call.operands) == 1
        is_last_use = is_alone and self.last_use[operand] == time
        return is_last_use and self.slots[operand] not in self.read_only

    def _free_slot(self, result: TensorView, time: int) -> Slot:
        slot = self.preferred.get(result)
        if slot is None or self.last_use.get(self.holders[slot], -1) >= time:
            return _new_slot(result)
        return slot

    def slot_of(self, tensor: TensorView) -> Slot:
        """Return where `tensor` lies. A constant is first written when it is first needed."""
        if tensor not in self.slots:
            self.slots[tensor] = slot = _new_slot(tensor)
            if (literal := literal_of(tensor)) is not None and tensor.size == 1:
                self.phases.append(Phase(constant(literal), (slot,)))
            elif tensor.size:
                raise InternalError(f"no phase makes {tensor.signature}")
        return self.slots[tensor]

    def copy(self, source: Slot, result: Slot) -> Slot:
        if source.size:
            self.phases.append(Phase(self.moves.copy(source.size, source.dtype), (source, result)))
        return result
