"""Lowers a Fusion with loops to one Kernel, in which each program runs all the steps of its block.

For a scan of `x = x * a` over 4,096 systems, 64 to a block:

    kernel(x, a) -> (y), grid(block < 64):
      carry[16*t1 + t0] = x[64*block + 16*t1 + t0]
      for step < 500:
        carry[16*t1 + t0] = mul(carry[16*t1 + t0], a)
      y[64*block + 16*t1 + t0] = carry[16*t1 + t0]
"""

from collections.abc import Sequence
from contextlib import ExitStack

from fusedsl.ir.fusion import Fusion, FusionGuard, located_at
from fusedsl.ir.index import Index, Predicate, flatten, position_in
from fusedsl.ir.monoids import BinaryReduction
from fusedsl.ir.nodes import ReductionOp
from fusedsl.ir.tensor import TensorView, define
from fusedsl.kernel.builder import Builder
from fusedsl.kernel.lowering.lower import Lowered, check_indices_fit
from fusedsl.kernel.nodes import Buffer, Kernel
from fusedsl.kernel.sequential.arrays import Array
from fusedsl.kernel.sequential.bodies import Body
from fusedsl.kernel.sequential.program import LoopProgram
from fusedsl.kernel.sequential.spans import Span
from fusedsl.loops.plan import LoopPlan
from fusedsl.machine.facts import Execution, Target

_PROGRAMS_PER_PROCESSOR = 16  # enough to even out their times


def lower_loops(fusion: Fusion, plan: LoopPlan, target: Target) -> Lowered:
    """Lower `fusion`. An output of which programs have shares is replaced in it by their sum."""
    builder, in_turn = Builder(), _blocks_in_turn(plan, target)
    counts = [spread.blocks for spread in plan.spreads]
    grid = [builder.variable("block", n // own) for n, own in zip(counts, in_turn, strict=True)]
    turns = [builder.variable("turn", own) for own in in_turn]
    numbers = [position_in(pair) for pair in zip(grid, turns, strict=True)]
    inputs = [Buffer(x.name, x.dtype, x.sizes, is_read_only=True) for x in fusion.inputs]
    with ExitStack() as loops:
        for turn in turns:
            loops.enter_context(builder.loop(turn))
        program = LoopProgram(builder, plan, target, numbers)
        homes = [Array.in_memory(x, [*map(Span.whole, x.shape)], builder.level) for x in inputs]
        ends = [_output_array(tensor, plan, program, numbers) for tensor in fusion.outputs]
        (body := Body(program, fusion, homes, ends)).run()
    outputs, programs = tuple(end.buffer for end in ends), tuple(v for v in grid if v.extent > 1)
    kernel = Kernel(tuple(inputs), outputs, programs, builder.finish(), body.aliases, True)
    check_indices_fit(kernel)
    return _with_sums_of_shares(fusion, kernel)


def _blocks_in_turn(plan: LoopPlan, target: Target) -> list[int]:
    """Return how many blocks of each axis a program takes in turn, so that it is worth starting."""
    if target.execution is not Execution.VECTOR_LOOPS:
        return [1] * len(plan.spreads)
    most = plan.blocks // (1 if plan.is_serial else _PROGRAMS_PER_PROCESSOR * target.processors)
    counts = []
    for count in (spread.blocks for spread in plan.spreads):
        counts.append(next((n for n in range(min(most, count), 1, -1) if count % n == 0), 1))
        most //= counts[-1]
    return counts


def _output_array(
    tensor: TensorView, plan: LoopPlan, program: LoopProgram, numbers: Sequence[Index]
) -> Array:
    """Return where a program writes an output. A share goes into a part of its own."""
    pairs = list(zip(plan.spreads, numbers, strict=True))
    shared = [(s.blocks, n) for s, n in pairs if tensor in s.axis.partial and s.blocks > 1]
    counts = [count for count, _ in shared]
    buffer = Buffer(tensor.name, tensor.dtype, (*counts, *tensor.sizes))
    array = Array.in_memory(buffer, program.spans_of(tensor), program.builder.level)
    array.base = flatten([number for _, number in shared], counts) * tensor.size
    same = (n for s, n in pairs if tensor not in s.axis.partial and tensor not in s.axis.split)
    array.is_written = Predicate.all_of(-number for number in same)
    return array


def _with_sums_of_shares(fusion: Fusion, kernel: Kernel) -> Lowered:
    """Present the shares of an output as the partial results of a sum, which is split."""
    lowered = Lowered(kernel, {}, {})
    for position, (tensor, buffer) in enumerate(zip(fusion.outputs, kernel.outputs, strict=True)):
        if buffer.shape == tensor.shape:
            lowered.results[tensor] = buffer
            continue
        total = ReductionOp((tensor,), BinaryReduction("add", tensor.dtype), ())
        with (
            FusionGuard(fusion),
            located_at(tensor.definition.location if tensor.definition else None),
        ):
            [fusion.outputs[position]] = define(total)
        lowered.unfinished[total] = [buffer]
    return lowered
