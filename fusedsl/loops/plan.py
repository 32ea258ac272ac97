"""Chooses how a Fusion with loops runs as one kernel, by the instructions that each way takes."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from enum import Enum
from typing import NamedTuple

from fusedsl.analysis.axis_map import axis_map
from fusedsl.ir.control_flow import LoopOp, RegionOp, ScanOp, WhileOp, nested_exprs
from fusedsl.ir.dtypes import F64
from fusedsl.ir.fusion import Expr, Fusion
from fusedsl.ir.nodes import ElementwiseOp, ReductionOp, ViewOp, is_view
from fusedsl.ir.operations import OPERATIONS
from fusedsl.ir.tensor import TensorView
from fusedsl.ir.views import DynamicSlice, Gather, Transpose, Update
from fusedsl.loops.addressed import find_addressed
from fusedsl.loops.independence import IndependentAxis, find_independent_axes, is_free
from fusedsl.machine.cost import Work, seconds
from fusedsl.machine.facts import PHASE_BYTES, Execution, Target

LONGEST_SCALAR_AXIS = 4  # a longer one is worth a vector
SHORT_SUM = 16  # terms along one axis, up to which a sum is pairwise under every plan
USUAL_TRIPS = 100  # a guess, for a while loop
MOST_VECTORS = 32  # in a nest that is written out, and has no loops
LOOP_VECTORS = 4  # in an iteration of any other nest
_MOST_CODE = 8192  # instructions, about as many as a processor keeps decoded
_THROUGH_CACHE = 1.5  # instructions more for each vector of a nest with loops
_LEAD = 1.1  # that a plan with more parts must have
_THREADS_LEAD = 1.25  # since threads slow each other, as two on one core do
_MOST_CARRIED = 128  # words in the registers of a GPU's thread, which has 255
_PHASES_LEAD = 1.3
_WAITING = 0.1  # of a while loop's time, for each doubling of the systems that step together
_MOST_AXES = 3  # that are tried together
FOLD_INSTRUCTIONS = 8  # to combine the lanes of one vector
_COPY_INSTRUCTIONS = 2  # for each vector of a carry
_TRANSPOSE_INSTRUCTIONS = 5  # for each vector of a square
# Instructions in a step, up to which it takes so many vectors to hide their latency.
_UNROLLS = ((4, 300), (2, 1200))


class Strategy(Enum):
    """The values are what `explain` shows as the scheduler."""

    LANES = "loop_in_lanes"  # each lane takes one of many independent systems through all steps
    BLOCKS = "loop_in_blocks"  # each program takes some, with vectors along their own axes
    ONE_THREAD = "loop_in_one_thread"
    PHASES = "loop_in_phases"  # all threads share each large array of each step


class Spread(NamedTuple):
    """How an independent axis is cut."""

    axis: IndependentAxis
    block: int
    is_in_lanes: bool = False

    @property
    def blocks(self) -> int:
        return -(-self.axis.extent // self.block)


class LoopPlan(NamedTuple):
    strategy: Strategy
    spreads: tuple[Spread, ...]
    lanes: int  # in a vector
    seconds: float  # as estimated, for its instructions and for starting its threads
    is_serial: bool = False  # one program takes all the blocks, since threads would not pay
    most_vectors: int = MOST_VECTORS  # in a nest without loops; fewer, where a body is long

    @property
    def blocks(self) -> int:
        return math.prod(spread.blocks for spread in self.spreads)


class _Task(NamedTuple):
    """What the cost of some operations depends on, beside a plan."""

    shape: tuple[int, ...]  # that they run over
    positions: tuple[int | None, ...]  # of each independent axis in that
    reduced: tuple[int, ...] = ()
    lookups: tuple[bool, ...] = ()  # for each such axis: whether indices from data vary along it
    is_stacked: bool = False


def plan_loops(fusion: Fusion, target: Target) -> LoopPlan:
    """Return the quickest plan for a Fusion that `prepare_regions` has made."""
    axes = find_independent_axes(fusion)[:_MOST_AXES]
    if target.execution is Execution.BLOCK_TILES:
        return _WarpModel(fusion, axes, target).best_plan()
    model = _Model(fusion, axes, target)
    best = min(map(model.plan_with, model.candidates()), key=_seconds_with_lead)
    if _swaps_boxes(fusion):
        return best
    alone = model.plan_with([])
    shared = model.share_of_large_arrays(alone)
    in_phases = alone.seconds * (1 - shared + shared / target.processors)
    # Blocks need no waiting. They lose only where each repeats much of the work.
    if shared > 1 / 2 and (best.blocks == 1 or _PHASES_LEAD * in_phases < best.seconds):
        return LoopPlan(Strategy.PHASES, (), best.lanes, in_phases)
    return best


def _swaps_boxes(fusion: Fusion) -> bool:
    """Tell whether a step takes boxes from an array, and then writes two much smaller than it.

    A phase would read its box after the first write, and so need a copy of the whole array.
    """
    exprs = list(nested_exprs(fusion.exprs()))
    sliced = {x.inputs[0] for x in exprs if is_view(x, DynamicSlice)}
    updates = [x for x in exprs if is_view(x, Update) and 8 * x.inputs[1].size <= x.output.size]
    written_once = {x.output for x in updates if x.inputs[0] in sliced}
    return any(x.inputs[0] in written_once for x in updates)


def _seconds_with_lead(plan: LoopPlan) -> float:
    lead = _LEAD ** sum(not spread.is_in_lanes for spread in plan.spreads)
    return plan.seconds * lead * (_THREADS_LEAD if plan.blocks > 1 and not plan.is_serial else 1)


def describe_loops(fusion: Fusion, plan: LoopPlan) -> str:
    """Put the loops of a kernel and its plan into words, for `explain`."""
    parts = [_describe_region(x) for x in fusion.exprs() if isinstance(x, RegionOp)]
    parts = parts or [f"straight code of {len(fusion.exprs()):,} small operations"]
    for axis, block, is_in_lanes in plan.spreads:
        how = "in the lanes of a program" if is_in_lanes else "to a program"
        parts.append(f"{axis.extent:,} independent systems, {min(block, axis.extent):,} {how}")
    return "; ".join(parts)


def _describe_region(region: RegionOp) -> str:
    own = "a while loop" if isinstance(region, LoopOp) else f"{len(region.bodies)} branches"
    if isinstance(region, ScanOp):
        own = f"a scan of {region.length:,} step{'' if region.length == 1 else 's'}"
    inner = [x for body in region.bodies for x in body.exprs() if isinstance(x, RegionOp)]
    return f"{own} around ({', '.join(map(_describe_region, inner))})" if inner else own


def vector_axis(extents: Sequence[int], lanes: int) -> int | None:
    """Return the axis that vectors lie along unless something else decides, or None for scalars."""
    long = [axis for axis, extent in enumerate(extents) if extent > LONGEST_SCALAR_AXIS]
    return max(reversed(long), key=lambda axis: min(extents[axis], lanes // 2), default=None)


def cost_of(expr: Expr) -> int:
    """Return the instructions that `expr` takes for one vector."""
    return OPERATIONS[expr.operation].cost if isinstance(expr, ElementwiseOp) else 1


def trips_of(loop: LoopOp) -> int:
    return loop.length if isinstance(loop, ScanOp) and type(loop.length) is int else USUAL_TRIPS


def _moves_last_axis(expr: Expr) -> bool:
    is_transpose = is_view(expr, Transpose)
    return is_transpose and axis_map(expr)[0].get(last := expr.output.ndim - 1) != last


class _Model:
    def __init__(self, fusion: Fusion, axes: Sequence[IndependentAxis], target: Target) -> None:
        self.fusion, self.axes, self.target = fusion, axes, target
        exprs = list(nested_exprs(fusion.exprs()))
        is_wide = any(tensor.dtype == F64 for expr in exprs for tensor in expr.outputs)
        self.lanes = target.lanes // 2 if is_wide else target.lanes
        self.loops = [expr for expr in exprs if isinstance(expr, LoopOp)]
        self.carries = [x for loop in self.loops for x in loop.outputs[: loop.num_carries]]
        read = {operand for expr in exprs for operand in expr.inputs}
        stacks = (x for loop in self.loops for x in loop.outputs[loop.num_carries :])
        self.stacks = [x for x in stacks if x in read]  # which each program keeps for itself
        outer = (x for x in fusion.exprs() if isinstance(x, LoopOp))
        carries = (self._task_for(x) for loop in outer for x in loop.outputs[: loop.num_carries])
        self.outer_carries = [task._replace(is_stacked=True) for task in carries]
        self.tests = [self._task_for(x.test) for x in self.loops if isinstance(x, WhileOp)]
        self.transposed = sum(x.output.size for x in fusion.exprs() if _moves_last_axis(x))
        self.tasks = Counter[_Task]()  # each with the instructions of all its runs, for a vector
        self.stored = Counter[_Task]()  # with the number of its runs
        self.written = Counter[_Task]()  # with its instructions in the code, for a vector
        self.steps = 1  # of the loops that take the most
        self._count(fusion, 1)

    def _count(self, fusion: Fusion, runs: int) -> None:
        self.steps = max(self.steps, runs)
        for expr in fusion.exprs():
            if isinstance(expr, RegionOp):
                trips = trips_of(expr) if isinstance(expr, LoopOp) else 1
                for body in expr.bodies:
                    self._count(body, runs * trips)
                for result in expr.outputs:
                    self.tasks[self._task_for(result)._replace(is_stacked=True)] += runs
            elif not is_free(expr):
                cost = cost_of(expr)
                self.tasks[task := self._task_of(expr)] += runs * cost
                self.written[task] += cost
                self.stored[task] += runs * (not isinstance(expr, ReductionOp))

    def _task_for(self, tensor: TensorView) -> _Task:
        return _Task(tensor.sizes, tuple(axis.split.get(tensor) for axis in self.axes))

    def _task_of(self, expr: Expr) -> _Task:
        positions = tuple(axis.position_in(expr) for axis in self.axes)
        if isinstance(expr, ReductionOp):
            return _Task(expr.inputs[0].sizes, positions, expr.axes)
        if not is_view(expr, DynamicSlice | Gather | Update):
            return _Task(expr.output.sizes, positions)
        assert isinstance(expr, ViewOp)
        box, *starts = (
            expr.inputs[1:] if isinstance(expr.view, Update) else (expr.output, *expr.inputs[1:])
        )
        lookups = tuple(any(x in axis.split for x in starts) for axis in self.axes)
        return _Task(box.sizes, positions, (), lookups)

    def candidates(self) -> Iterator[list[Spread]]:
        """Yield each choice of an axis for the lanes, or of none, and of others for programs."""
        for in_lanes in (None, *self.axes):
            first = [self._in_lanes(in_lanes)] if in_lanes else []
            others = [axis for axis in self.axes if axis is not in_lanes]
            for count in range(len(others) + 1):
                for chosen in itertools.combinations(others, count):
                    spreads = list(first)
                    for axis in chosen:
                        spreads.append(self._in_blocks(axis, spreads))
                    yield spreads

    def _in_lanes(self, axis: IndependentAxis) -> Spread:
        one = Spread(axis, min(self.lanes, 1 << (axis.extent - 1).bit_length()), True)
        step = self._instructions([one]) / self.steps
        # Lanes that leave a while loop apart wait for each other, so fewer are better.
        waits = any(test.positions[self.axes.index(axis)] is not None for test in self.tests)
        for copies, most in _UNROLLS[waits:]:
            wide = one._replace(block=copies * one.block)
            is_filled = wide.blocks * wide.block <= one.blocks * one.block * 9 / 8
            fits = 2 * self._bytes_of(self.carries, [wide]) <= self.target.l1_bytes
            fits &= 2 * self._bytes_of(self.stacks, [wide]) <= self.target.fast_memory
            if step <= most and is_filled and fits and wide.blocks >= self.target.processors:
                return wide
        return one

    def _in_blocks(self, axis: IndependentAxis, others: Sequence[Spread]) -> Spread:
        """Cut an axis until each processor has a block, and a block's carries stay in cache."""
        if any(spread.is_in_lanes for spread in others):
            return Spread(axis, 1)
        wanted = -(-self.target.processors // math.prod(spread.blocks for spread in others))
        cut = self._bytes_of([x for x in self.carries if x in axis.split], others)
        wanted *= -(-2 * cut // (wanted * self.target.l1_bytes)) or 1
        counts = range(min(wanted, axis.extent), min(2 * wanted, axis.extent) + 1)
        count = next((n for n in counts if axis.extent % n == 0), counts[0])
        return Spread(axis, -(-axis.extent // count))

    def _bytes_of(self, tensors: Sequence[TensorView], spreads: Sequence[Spread]) -> int:
        shapes = ((x, self._local(self._task_for(x), spreads)) for x in tensors)
        return sum(math.prod(shape) * tensor.dtype.itemsize for tensor, shape in shapes)

    def _local(self, task: _Task, spreads: Sequence[Spread]) -> list[int]:
        shape = list(task.shape)
        for spread in spreads:
            if (at := task.positions[self.axes.index(spread.axis)]) is not None:
                shape[at] = spread.block
        return shape

    def _vectors(self, task: _Task, spreads: Sequence[Spread]) -> float:
        """Count the instructions of one cheap operation in one block."""
        shape, lanes = self._local(task, spreads), self.lanes
        numbers = (self.axes.index(spread.axis) for spread in spreads if spread.is_in_lanes)
        number = next((n for n in numbers if task.positions[n] is not None), None)
        along = vector_axis(shape, lanes) if number is None else task.positions[number]
        kept = [1 if axis in task.reduced else n for axis, n in enumerate(shape)]
        if number is None and max(kept, default=0) >= lanes // 2 > 0 and along in task.reduced:
            along = vector_axis(kept, lanes)  # which spares the folds
        if along is None or 0 in shape:
            return math.prod(shape)
        vectors = math.prod(shape) // shape[along] * -(-shape[along] // lanes)
        if along in task.reduced:
            results = math.prod(n for axis, n in enumerate(shape) if axis not in task.reduced)
            return vectors + results * FOLD_INSTRUCTIONS
        if any(
            varies and at == along for varies, at in zip(task.lookups, task.positions, strict=False)
        ):
            return vectors * 2 * lanes  # a gather or a scatter
        if all(axis in task.reduced for axis in range(along + 1, len(shape))):
            return vectors
        if task.is_stacked:
            return vectors * _TRANSPOSE_INSTRUCTIONS
        return vectors * (2 if number is None else 1)  # each nest picks its own layout

    def _instructions(self, spreads: Sequence[Spread]) -> float:
        vectors = {task: self._vectors(task, spreads) for task in self.tasks}
        looped = (n * vectors[x] for x, n in self.stored.items() if vectors[x] > MOST_VECTORS)
        total = sum(n * vectors[x] for x, n in self.tasks.items()) + _THROUGH_CACHE * sum(looped)
        # The systems of a block wait for the slowest of them.
        waiting = max((math.prod(self._local(test, spreads)) for test in self.tests), default=1)
        total *= 1 + _WAITING * math.log2(max(waiting, 1))
        # Only lanes read a transposed array in squares, and anything else gathers it.
        has_lanes = any(spread.is_in_lanes for spread in spreads)
        each = _TRANSPOSE_INSTRUCTIONS / self.lanes if has_lanes else 1
        # Lanes copy their carries in and out, where other plans leave a large one in memory.
        total += has_lanes * _COPY_INSTRUCTIONS * sum(vectors[x] for x in self.outer_carries)
        return total + each * self.transposed / math.prod(spread.blocks for spread in spreads)

    def plan_with(self, spreads: Sequence[Spread]) -> LoopPlan:
        target, blocks = self.target, math.prod(spread.blocks for spread in spreads)
        carried = self._bytes_of(self.carries, spreads)
        slowdown = 1 + (carried > target.l1_bytes) / 2 + (carried > target.fast_memory)
        operations = slowdown * self._instructions(spreads) * target.lanes
        each = seconds(Work(0, operations, programs=1), target)
        together = -(-blocks // target.processors) * each + target.speeds.wake_seconds
        time, is_serial = min(together, blocks * each), blocks * each <= together
        time += self._sharing_seconds(spreads)
        strategy = Strategy.BLOCKS if spreads else Strategy.ONE_THREAD
        strategy = Strategy.LANES if any(spread.is_in_lanes for spread in spreads) else strategy
        return LoopPlan(
            strategy, tuple(spreads), self.lanes, time, is_serial, self._most_vectors(spreads)
        )

    def _most_vectors(self, spreads: Sequence[Spread]) -> int:
        """Return how many vectors a nest may write out, so that the code stays quick to compile."""
        counts = [(self._vectors(task, spreads), task, n) for task, n in self.written.items()]

        def copies(vectors: float, task: _Task, most: int) -> float:
            if task.reduced:
                return min(vectors, LOOP_VECTORS * most)
            return vectors if vectors <= most else min(most, LOOP_VECTORS)

        def code(most: int) -> float:
            return sum(n * copies(vectors, task, most) for vectors, task, n in counts)

        return next((n for n in (MOST_VECTORS, 16, 8, 4, 2) if code(n) <= _MOST_CODE), 1)

    def _sharing_seconds(self, spreads: Sequence[Spread]) -> float:
        """Estimate the time to write the programs' shares of sums, and to read them again."""
        shares = sum(
            x.nbytes * (math.prod(s.blocks for s in spreads if x in s.axis.partial) - 1)
            for x in self.fusion.outputs
        )
        return seconds(Work(2 * shares), self.target)

    def share_of_large_arrays(self, plan: LoopPlan) -> float:
        """Return the share of the instructions that threads could divide among them in a step."""
        tasks = ((task, n) for task, n in self.tasks.items() if not task.is_stacked)
        counts = [(self._vectors(task, plan.spreads), n) for task, n in tasks]
        least = min(self.target.program_bytes, PHASE_BYTES) // self.target.access_bytes
        large = sum(vectors * n for vectors, n in counts if vectors >= least)
        return large / (sum(vectors * n for vectors, n in counts) or 1)


class _WarpModel(_Model):
    """Plans for a GPU: a program is one warp, and each thread takes one system through all steps.

    A warp needs no barrier to leave a while loop, and small programs spread over many processors.
    """

    def best_plan(self) -> LoopPlan:
        """Return the quickest plan, which takes forever if no plan suits the machine."""
        in_lanes = (x for x in self.candidates() if x and x[0].is_in_lanes)
        unfit = LoopPlan(Strategy.ONE_THREAD, (), self.target.lanes, math.inf)
        return min([*map(self.plan_with, in_lanes), unfit], key=_seconds_with_lead)

    def _in_lanes(self, axis: IndependentAxis) -> Spread:
        return Spread(axis, self.target.lanes, True)

    def _vectors(self, task: _Task, spreads: Sequence[Spread]) -> float:
        shape, along = self._local(task, spreads), task.positions[self.axes.index(spreads[0].axis)]
        each = math.prod(n for axis, n in enumerate(shape) if axis != along)
        if along in task.reduced:
            results = math.prod(n for axis, n in enumerate(shape) if axis not in task.reduced)
            return each + results * FOLD_INSTRUCTIONS
        is_scattered = task.is_stacked and along is not None and along < len(shape) - 1
        return each * _TRANSPOSE_INSTRUCTIONS if is_scattered else each

    def plan_with(self, spreads: Sequence[Spread]) -> LoopPlan:
        target, blocks = self.target, math.prod(spread.blocks for spread in spreads)

        def words_of(tensor: TensorView) -> int:
            task = self._task_for(tensor)
            return int(self._vectors(task, spreads))

        addressed = find_addressed(self.fusion, lambda x: words_of(x) > MOST_VECTORS)
        shared = self._bytes_of([*addressed], spreads)
        carried = (
            sum(words_of(x) for x in loop.outputs[: loop.num_carries] if x not in addressed)
            for loop in self.loops
        )
        if shared > target.scratch_bytes or max(carried, default=0) > _MOST_CARRIED:
            return LoopPlan(Strategy.LANES, tuple(spreads), target.lanes, math.inf)
        # Each warp takes as long as if it had all that company, whether it has or not.
        company = target.warps_for_full_rate
        at_once = target.processors * min(company, target.most_shared_bytes // max(shared, 1))
        operations = max(blocks / at_once, 1) * company * self._instructions(spreads) * target.lanes
        time = seconds(Work(0, operations, programs=1), target) + self._sharing_seconds(spreads)
        return LoopPlan(Strategy.LANES, tuple(spreads), target.lanes, time)
