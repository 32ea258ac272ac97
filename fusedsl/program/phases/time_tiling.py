"""Lets several steps of a scan share one pass over arrays that outgrow the cache.

    scan(u, length=19, body=f)    ->    scan(scan(u, length=2, body=f^8), length=1, body=f^3)

In a body of several steps, the stencil scheduler takes each block of the arrays through all of
them, with windows that stay in cache. Those overlap more with each step, so the model of time
chooses how many.
"""

from collections.abc import Sequence
from typing import NamedTuple, cast

from fusedsl.ir.control_flow import RegionOp, ScanOp, Subgraph
from fusedsl.ir.dtypes import I32, highest
from fusedsl.ir.edit.cloner import Cloner, rewrite
from fusedsl.ir.fusion import Expr, Fusion, FusionGuard, TensorType, located_at
from fusedsl.ir.nodes import ReductionOp
from fusedsl.ir.tensor import TensorView, add_input, define
from fusedsl.ir.views import DynamicSlice
from fusedsl.machine.cost import LEAST_COPY, seconds
from fusedsl.machine.facts import Target
from fusedsl.ops.creation import constant
from fusedsl.ops.elementwise import apply
from fusedsl.ops.views import reshape, view
from fusedsl.passes.pipeline import optimize
from fusedsl.schedule.estimate import estimate_work
from fusedsl.schedule.schedulers import first_tiling
from fusedsl.schedule.segmenting import cut_into_segments
from fusedsl.schedule.tiling import Tiling
from fusedsl.segment.segment import Segment

_MOST_STEPS = 8  # in a pass, whose code grows with them
_MOST_OPERATIONS = 1000  # in the steps of a pass, for the same reason
_LEAD = 0.3  # the share of the time that they must be expected to save
# The model lets memory and arithmetic overlap more than windows do, so a tie goes to more steps.
_TIE = 1.05


class _Estimate(NamedTuple):
    steps: int
    passes: int  # that they take together
    seconds: float  # for each step


def choose_steps(region: RegionOp, target: Target) -> int:
    """Return how many steps should share a pass: one, unless `region` is a scan of stencils."""
    if not isinstance(region, ScanOp) or not _may_gain(region, target):
        return 1
    length = cast(int, region.length)
    most = min(_MOST_STEPS, length, _MOST_OPERATIONS // len(region.body.exprs()))
    alone = best = _estimate(region, 1, target)
    while 2 * best.steps <= most:
        more = _estimate(region, 2 * best.steps, target)
        if more.passes > best.passes or more.seconds > _TIE * best.seconds:
            break
        best = more
    steps = best.steps if best.seconds <= (1 - _LEAD) * alone.seconds else 1
    return next((n for n in range(steps, steps // 2, -1) if length % n == 0), steps)


def _may_gain(loop: ScanOp, target: Target) -> bool:
    """Tell whether its carries outgrow the cache, and no step needs all of one, or stacks any."""
    carried = sum(carry.nbytes for carry in loop.inputs[loop.carried])
    exprs = loop.body.exprs()
    waits = (x for x in exprs if isinstance(x, ReductionOp | RegionOp))
    return (
        carried > target.processors * target.fast_memory
        and len(loop.outputs) == loop.num_carries
        and 1 < cast(int, loop.length) <= highest(I32)
        and not any(isinstance(x, RegionOp) or x.output.size < LEAST_COPY for x in waits)
        and bool(exprs)
    )


def _estimate(loop: ScanOp, steps: int, target: Target) -> _Estimate:
    _, parts = cut_into_segments(optimize(_body_of(loop, steps), target), target)
    large = [part for part in cast(Sequence[Segment], parts) if part.cost > target.launch_bytes]
    footprint = 2 * sum(tensor.nbytes for tensor in loop.body.inputs)
    works = (estimate_work(x, cast(Tiling, first_tiling(x, target)), target) for x in large)
    total = sum(seconds(work._replace(footprint=footprint), target) for work in works)
    return _Estimate(steps, len(large), total / steps)


def with_steps_together(fusion: Fusion, steps: int) -> Fusion:
    """Replace a Fusion's one scan by a scan of so many steps at a time, and one for the rest."""

    def rule(loop: Expr, operands: Sequence[TensorView]) -> Sequence[TensorView]:
        assert isinstance(loop, ScanOp)
        fixed = [*operands[: loop.num_invariants], *operands[loop.carried.stop :]]
        carries = [*operands[loop.carried], constant(0, I32)]
        passes, rest = divmod(cast(int, loop.length), steps)
        for length, each in [(passes, steps), (1, rest)][: 1 + bool(rest)]:
            body = (Subgraph(_body_of(loop, each)),)
            scan = ScanOp((*fixed, *carries), body, len(fixed), len(carries), length, False)
            carries = list(define(scan))
        return carries[:-1]

    return rewrite(fusion, rule)


def _body_of(loop: ScanOp, steps: int) -> Fusion:
    """Return several steps. The stacks are invariants, and a last carry counts the rows taken."""
    body, end, cloner = loop.body, loop.carried.stop, Cloner(loop.body.name, [])
    fusion = cloner.fusion
    fixed = [add_input(fusion, x.type) for x in loop.inputs[: loop.num_invariants]]
    stacks = [add_input(fusion, x.type) for x in loop.inputs[end:]]
    carries = [add_input(fusion, x.type) for x in loop.inputs[loop.carried]]
    taken = add_input(fusion, TensorType((), I32))
    for _ in range(steps):
        with FusionGuard(fusion), located_at(loop.location):
            last = constant(cast(int, loop.length) - 1, I32)
            number = apply("sub", last, taken) if loop.reverse else taken
            rows = [_row_of(stack, number) for stack in stacks]
            taken = apply("add", taken, constant(1, I32))
        cloner.moved = dict(zip(body.inputs, [*fixed, *carries, *rows], strict=True))
        carries = cloner.clones_of(body.outputs)
    fusion.outputs = [*carries, taken]
    return fusion


def _row_of(stack: TensorView, number: TensorView) -> TensorView:
    starts = [number, *[constant(0, I32)] * (stack.ndim - 1)]
    return reshape(view(DynamicSlice((), (1, *stack.shape[1:])), stack, *starts), stack.shape[1:])
