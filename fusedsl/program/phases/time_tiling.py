"""Lets several steps of a scan share one pass over arrays that outgrow the cache.

    scan(u, length=19, body=f)    ->    scan(scan(u, length=2, body=f^8), length=1, body=f^3)

The steps of a pass are one segment, and the stencil scheduler takes each block of the arrays
through all of them, with windows that stay in cache. Those overlap more with each step, so the
model of time chooses how many.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

from fusedsl.analysis.body import Body
from fusedsl.analysis.inlining import inline_producers
from fusedsl.errors import Refusal
from fusedsl.ir.control_flow import RegionOp, ScanOp, Subgraph
from fusedsl.ir.dtypes import I32, highest
from fusedsl.ir.edit.cloner import Cloner, extract, rewrite
from fusedsl.ir.fusion import (
    Expr,
    Fusion,
    FusionGuard,
    TensorType,
    exprs_behind,
    located_at,
    uses_in,
)
from fusedsl.ir.nodes import ReductionOp
from fusedsl.ir.tensor import TensorView, add_input, define
from fusedsl.ir.views import Copy, DynamicSlice
from fusedsl.machine.cost import seconds
from fusedsl.machine.facts import Target
from fusedsl.ops.creation import constant
from fusedsl.ops.elementwise import apply
from fusedsl.ops.views import reshape, view
from fusedsl.passes.algebra import ExpandSmallPowers
from fusedsl.passes.simplify import simplify
from fusedsl.program.program import CompiledKernel
from fusedsl.schedule.estimate import estimate_work
from fusedsl.schedule.schedulers import first_tiling
from fusedsl.schedule.segmenting import cut_into_segments
from fusedsl.segment.materialize import choose_materialized
from fusedsl.segment.segment import Segment
from fusedsl.support import limits

_MOST_STEPS = 8  # in a pass, whose code grows with them
_LEAD = 0.3  # the share of the time that they must be expected to save
# The model lets memory and arithmetic overlap more than windows do, so a tie goes to more steps.
_TIE = 1.05


class _Pass(NamedTuple):
    """Several steps, and the one segment that makes their large results."""

    body: Fusion
    segment: Segment
    results: dict[int, TensorView]  # the segment's outputs, by their positions in the body's


def choose_steps(region: RegionOp, target: Target) -> int:
    """Return how many steps should share a pass: one, unless `region` is a scan of stencils."""
    if not isinstance(region, ScanOp) or not _may_gain(region, target):
        return 1
    length, steps = cast(int, region.length), 1
    _, parts = cut_into_segments(simplify(region.body), target)
    alone = best = sum(_seconds(cast(Segment, part), region, target) for part in parts)
    while 2 * steps <= min(_MOST_STEPS, length):
        shared = _pass_of(region, 2 * steps, target)
        time = _seconds(shared.segment, region, target) / (2 * steps) if shared else math.inf
        if time > _TIE * best:
            break
        steps, best = 2 * steps, time
    if best > (1 - _LEAD) * alone:
        return 1
    return next((n for n in range(steps, steps // 2, -1) if length % n == 0), steps)


def _may_gain(loop: ScanOp, target: Target) -> bool:
    """Tell whether its carries outgrow the cache, and no step stacks or reduces anything."""
    carried = sum(carry.nbytes for carry in loop.inputs[loop.carried])
    return (
        carried > target.processors * target.fast_memory
        and len(loop.outputs) == loop.num_carries
        and 1 < cast(int, loop.length) <= highest(I32)
        and not any(isinstance(expr, ReductionOp | RegionOp) for expr in loop.body.exprs())
    )


def _seconds(segment: Segment, loop: ScanOp, target: Target) -> float:
    if isinstance(tiling := first_tiling(segment, target), Refusal):
        return math.inf
    footprint = 2 * sum(tensor.nbytes for tensor in loop.body.inputs)
    return seconds(estimate_work(segment, tiling, target)._replace(footprint=footprint), target)


def with_steps_together(
    fusion: Fusion, steps: int, target: Target, compile_segment: Callable[[Segment], CompiledKernel]
) -> Fusion:
    """Replace a Fusion's one scan by a scan of so many steps at a time, and one for the rest."""

    def rule(loop: Expr, operands: Sequence[TensorView]) -> Sequence[TensorView]:
        assert isinstance(loop, ScanOp)
        fixed = [*operands[: loop.num_invariants], *operands[loop.carried.stop :]]
        carries = [*operands[loop.carried], constant(0, I32)]
        passes, rest = divmod(cast(int, loop.length), steps)
        for length, each in [(passes, steps), (1, rest)][: 1 + bool(rest)]:
            shared = _pass_of(loop, each, target)
            body = _with_call(shared, compile_segment) if shared else _body_of(loop, each)
            counts = len(fixed), len(carries), length
            carries = list(define(ScanOp((*fixed, *carries), (Subgraph(body),), *counts, False)))
        return carries[:-1]

    return rewrite(fusion, rule)


def _with_call(shared: _Pass, compile_segment: Callable[[Segment], CompiledKernel]) -> Fusion:
    body, segment, results = shared
    kernel = compile_segment(segment)
    with FusionGuard(body), located_at(None):
        made = dict(zip(segment.outputs, kernel.call(segment.inputs), strict=True))
    outputs = [made[results[n]] if n in results else x for n, x in enumerate(body.outputs)]
    return extract(body.name, body.inputs, outputs)


def _pass_of(loop: ScanOp, steps: int, target: Target) -> _Pass | None:
    """Make one segment of the steps, or return None if no scheduler takes that.

    The segmenter would not find it: with several fields, no two steps can be joined on their own.
    """

    def is_large(tensor: TensorView) -> bool:
        return tensor.nbytes >= target.program_bytes

    body = simplify(ExpandSmallPowers()(simplify(_body_of(loop, steps))))
    uses, outputs = uses_in(body.exprs()), body.outputs
    made = {n: x for n, x in enumerate(outputs) if x.definition and is_large(x)}
    others = (x.definition for x in outputs if x.definition and not is_large(x))
    if not made or any(is_large(expr.output) for expr in exprs_behind(others)):
        return None
    with FusionGuard(body), located_at(loop.location):  # a result cannot also be a window
        results = {n: view(Copy(), x) if uses[x] else x for n, x in made.items()}
    body.outputs = list(dict.fromkeys(results.values()))
    try:
        segment = _as_one_segment(body, target)
    except limits.LimitError:
        return None
    body.outputs = outputs
    return _Pass(body, segment, results) if first_tiling(segment, target) else None


def _as_one_segment(fusion: Fusion, target: Target) -> Segment:
    chosen = {*choose_materialized(fusion, target, set(), cuts_nests=False), *fusion.outputs}
    stages, needed, most = list[Body](), set(fusion.outputs), limits.KERNEL_OPERATIONS
    for tensor in (expr.output for expr in reversed(fusion.exprs())):
        if tensor in needed:
            stages.append(inline_producers(tensor, chosen, most))
            needed.update(read.tensor for read in stages[-1].reads)
            limits.check_limit(sum(stage.length for stage in stages), most, "operations in a pass")
    limits.check_limit(len(stages), limits.KERNEL_NESTS, "nests in a pass")
    return Segment(stages[::-1], fusion.outputs)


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
