"""Why two kernels are not one. The question is put to the schedulers again, and then into words."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import networkx as nx

from fusedsl.analysis.legality import hazard
from fusedsl.errors import Refusal
from fusedsl.ir.fusion import Expr, describe
from fusedsl.ir.monoids import CombinePartials
from fusedsl.ir.nodes import ControlFlowOp, OpaqueOp, XlaOp
from fusedsl.ir.tensor import TensorView, stored_as
from fusedsl.kernel.nodes import Buffer
from fusedsl.program.program import CompiledKernel, KernelCall, Program, ShardedCall
from fusedsl.report.calls import Call
from fusedsl.report.gradients import are_parts_of_one
from fusedsl.report.kernels import group_by, results_by_buffer, splice
from fusedsl.schedule import planning
from fusedsl.schedule.schedulers import first_tiling
from fusedsl.schedule.schedulers.matmul import has_matmul
from fusedsl.segment.segment import Dependence, Segment
from fusedsl.support import limits
from fusedsl_primitives import bytes_of, user_location

TWO_STEPS = Refusal(
    "a reduction is spread over all processors, and a second step adds up their parts",
    "nothing: only the parts go through memory",
)
WAITS = Refusal(
    "a reduction that is spread over all processors has to end before this can go on",
    "reduce along the last axis or a shorter one, so that one processor can finish each result",
)
BY_HAND = Refusal(
    "the schedule by hand keeps them apart", "place one in the other's loops with compute_at"
)
IN_PLACE = Refusal(
    "an update in place would overwrite what is still to be read, or is read whole",
    "read what you need of the array before the update, and from other places",
)
TOO_LONG = Refusal("together they are too long for one kernel", "nothing")
MATMUL_READS = Refusal(
    "many tiles of a matrix product read each element, so it is made once and stored",
    "nothing: it would else be made again for each tile",
)
MATMUL_MAKES = Refusal(
    "a matrix product is made in tiles, and what follows needs it in another shape",
    "follow the product only with elementwise work and with sums along its rows or columns",
)
MOVED = Refusal(
    "it is read in another order or at other places, as by a transpose, a shift or a gather",
    "move that view to before the reduction or the costly function, or after all that reads it",
)
CROSSED = Refusal(
    "they reduce along different axes, and the second needs all of the first",
    "nothing, unless both can reduce along the same axis",
)
UNLIKE = Refusal(
    "their loops run over different shapes", "give both the same leading axes, if you can"
)
CROWDED = Refusal(
    "each had already been joined with other work that the other does not fit",
    "return fewer intermediate results",
)
CONTROL_FLOW = Refusal(
    "a loop or a branch has kernels of its own, and its operands and results lie in memory",
    "write a short loop as a Python loop, or a cheap branch with jnp.where",
)
BESIDE_A_LOOP = Refusal(
    "a loop's kernel takes in only what is small, or is independent along the same axes",
    "nothing: the loop's operands and results go through memory once, not at each step",
)
APART = Refusal("they are separate fused calls", "put @fuse on the function that calls both")


@dataclass(frozen=True)
class Cut:
    producer: str  # a kernel's name, or that of a fusion if the cut lies between two
    consumer: str
    nbytes: int
    reason: str
    location: str  # where what is stored is made
    remedy: str
    refusals: str = ""  # of the schedulers, in their own terms


class _Stored(NamedTuple):
    call: KernelCall
    member: CompiledKernel
    buffer: Buffer
    result: TensorView  # in the member's own part


def cuts_of(calls: Sequence[Call]) -> list[Cut]:
    within = functools.cache(lambda program: list(_cuts_within(program)))
    by_trace = {call.traced: call for call in calls}
    return [cut for call in calls for cut in (*_cuts_before(call, by_trace), *within(call.program))]


def _cuts_before(call: Call, by_trace: dict) -> Iterator[Cut]:
    for origin in call.linked_operands:
        if not are_parts_of_one(origin.call, call.traced):
            jaxpr = by_trace[origin.call].jaxpr
            result = jaxpr.outvars[origin.position]
            where = next((user_location(x) for x in jaxpr.eqns if result in x.outvars), None)
            ends = origin.call.name, call.name, bytes_of(result.aval)
            yield Cut(*ends, APART.reason, describe(where), APART.remedy)


def _cuts_within(program: Program) -> Iterator[Cut]:
    exprs = program.fusion.exprs()
    flow = nx.DiGraph((x.definition, expr) for expr in exprs for x in expr.inputs if x.definition)
    stored: dict[TensorView, _Stored] = {}
    for call in program.calls:
        if isinstance(call, ShardedCall):
            yield from _cuts_within(call.on_one_device)
        yield from _cuts_at_control_flow(call)
        if not isinstance(call, KernelCall):
            continue
        for member, operands, results in call.by_member(call.inputs, call.outputs):
            links: dict[tuple[KernelCall, int], dict[TensorView, _Stored]] = {}
            for own, operand in zip(member.part.fusion.inputs, operands, strict=True):
                if (made := stored.get(stored_as(operand))) is not None:
                    links.setdefault((made.call, id(made.member)), {})[own] = made
            yield from (_explain_cut(call, member, each, flow) for each in links.values())
            for buffer, result in results_by_buffer(member).items():
                stored[results[buffer]] = _Stored(call, member, buffer, result)


def _cuts_at_control_flow(call: OpaqueOp) -> Iterator[Cut]:
    for stored in group_by(dict.fromkeys(map(stored_as, call.inputs)), lambda x: x.definition):
        maker = stored[0].definition
        kernel, other = (maker, call) if isinstance(maker, KernelCall) else (call, maker)
        if maker and isinstance(kernel, KernelCall) and isinstance(other, ControlFlowOp):
            ends = maker.label, call.label, sum(tensor.nbytes for tensor in stored)
            yield Cut(*ends, CONTROL_FLOW.reason, describe(maker.location), CONTROL_FLOW.remedy)


def _explain_cut(
    call: KernelCall, reader: CompiledKernel, links: dict[TensorView, _Stored], flow: nx.DiGraph
) -> Cut:
    largest = max(links.values(), key=lambda made: made.buffer.nbytes)
    buffers, maker = {made.buffer for made in links.values()}, largest.result.definition
    refusals = ""
    if not buffers.issubset(largest.member.lowered.results.values()):
        why = TWO_STEPS
    elif (other := _call_between(largest.call, call, flow)) is not None:
        why = _why_interrupted(other)
    elif _is_second_step(largest.member):
        why = WAITS
    elif largest.member.kernel.is_sequential or reader.kernel.is_sequential:
        why = BESIDE_A_LOOP
    elif planning.BY_HAND in (largest.member.report.scheduler, reader.report.scheduler):
        why = BY_HAND
    else:
        tensors = {own: made.result for own, made in links.items()}
        why, refusals = _why_not_joined(largest.member, reader, tensors)
        why = IN_PLACE if why is CROWDED and _overwrites_operand(call, largest.call) else why
    ends = largest.call.label, call.label, sum(buffer.nbytes for buffer in buffers)
    return Cut(*ends, why.reason, describe(maker.location if maker else None), why.remedy, refusals)


def _overwrites_operand(call: KernelCall, earlier: KernelCall) -> bool:
    overwritten = {stored_as(call.inputs[operand]) for _, operand in call.taken_over}
    return not overwritten.isdisjoint(map(stored_as, earlier.inputs))


def _call_between(first: Expr, last: Expr, flow: nx.DiGraph) -> OpaqueOp | None:
    """Find a call that must run between the two. One that is no kernel explains more."""
    both = nx.descendants(flow, first) & nx.ancestors(flow, last)
    calls = (expr for expr in both if isinstance(expr, OpaqueOp))
    return min(calls, key=lambda x: (isinstance(x, KernelCall), x.position), default=None)


def _is_second_step(member: CompiledKernel) -> bool:
    monoids = (getattr(expr, "monoid", None) for expr in member.fusion.exprs())
    return any(isinstance(monoid, CombinePartials) for monoid in monoids)


def _why_interrupted(other: OpaqueOp) -> Refusal:
    if isinstance(other, KernelCall) and any(map(_is_second_step, other.members)):
        return WAITS
    if isinstance(other, KernelCall):
        return Refusal("another kernel has to run between them", "remove the cuts around that one")
    reason = f"XLA runs {other.label} between them"
    if not isinstance(other, XlaOp):
        return Refusal(reason, f"move the {other.label} before or after both, if you can")
    return Refusal(reason, other.refusal.remedy)


def _why_not_joined(
    maker: CompiledKernel, reader: CompiledKernel, links: dict[TensorView, TensorView]
) -> tuple[Refusal, str]:
    try:
        part, late = splice([maker.part, reader.part], links)
        joined = part.as_segment()
    except limits.LimitError:
        return TOO_LONG, ""
    length = sum(stage.length for stage in joined.stages)
    if length > limits.KERNEL_OPERATIONS or len(joined.stages) > limits.KERNEL_NESTS:
        return TOO_LONG, ""
    answer = first_tiling(joined, reader.backend.target)
    if not isinstance(answer, Refusal):
        return IN_PLACE if reader.lowered.kernel.aliases else CROWDED, ""
    crossing = [
        x for x in joined.dependences if x.consumer.tensor in late and x.producer.tensor not in late
    ]
    return _in_plain_words(joined, crossing), answer.reason


def _in_plain_words(joined: Segment, crossing: Sequence[Dependence]) -> Refusal:
    if hazard(joined.stages) is not None:
        return IN_PLACE
    if any(has_matmul(Segment([x.consumer], [])) for x in crossing):
        return MATMUL_READS
    if any(not x.aligned.issuperset(joined.kept_by(x.producer)) for x in crossing):
        return MOVED
    if has_matmul(joined):
        return MATMUL_MAKES
    if len({frozenset(axes) for axes in joined.reduced_by.values() if axes}) > 1:
        return CROSSED
    if joined.revisited:
        read = joined.bytes_behind_result
        return Refusal(
            f"a reduction must end before its data is read again, and the {read:,} bytes "
            "behind each result are too many, or too scattered, for one processor to keep",
            "reduce along the last axis, or along a shorter one",
        )
    return UNLIKE
