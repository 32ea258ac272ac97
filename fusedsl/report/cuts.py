"""Why two kernels are not one. The question is put to the schedulers again, and then into words."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import networkx as nx

from fusedsl import limits
from fusedsl.access.hazards import hazard
from fusedsl.errors import Refusal
from fusedsl.ir.base import Expr
from fusedsl.ir.fusion import Location, describe
from fusedsl.ir.monoids import Resumed
from fusedsl.ir.nodes import OpaqueOp
from fusedsl.ir.tensor import TensorView
from fusedsl.kernel.nodes import Buffer
from fusedsl.program import Generated, KernelCall, Program, ShardedCall
from fusedsl.report.calls import Call
from fusedsl.report.gradients import are_parts_of_one
from fusedsl.report.splicing import spliced
from fusedsl.schedule.contraction import has_product
from fusedsl.schedule.schedulers import choose_tiling
from fusedsl.segment.equations import bytes_of
from fusedsl.segment.roots import stored_as
from fusedsl.segment.segment import Dependence, Segment
from fusedsl_primitives import Layout, user_location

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
TOO_LONG = Refusal("together they are too long for one kernel", "nothing: little is lost")
PRODUCT_READS = Refusal(
    "many tiles of a matrix product read each element, so it is made once and stored",
    "nothing: making it again for each tile would cost more",
)
PRODUCT_MAKES = Refusal(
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
APART = Refusal("they are separate fused calls", "put @fuse on the function that calls both")

_CONTROL = ("scan", "while", "cond")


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
    member: Generated
    buffer: Buffer

    @property
    def tensor(self) -> TensorView | None:
        """In the member's own part. None if it is one of the parts of a reduction."""
        made = zip(self.member.fusion.outputs, self.member.part.fusion.outputs, strict=True)
        results = self.member.lowered.results
        return next((own for x, own in made if results.get(x) is self.buffer), None)

    @property
    def location(self) -> Location:
        lowered = self.member.lowered
        makers = [x.definition for x, buffer in lowered.results.items() if buffer is self.buffer]
        makers += [expr for expr, parts in lowered.unfinished.items() if self.buffer in parts]
        return None if makers[0] is None else self.member.own(makers[0]).location


def cuts_of(calls: Sequence[Call]) -> list[Cut]:
    within = functools.cache(lambda program: list(_within(program)))
    by_trace = {call.traced: call for call in calls}
    return [cut for call in calls for cut in (*_before(call, by_trace), *within(call.program))]


def _before(call: Call, by_trace: dict) -> Iterator[Cut]:
    for origin in call.linked_operands:
        if not are_parts_of_one(origin.call, call.traced) and origin.call in by_trace:
            jaxpr = by_trace[origin.call].jaxpr
            result = jaxpr.outvars[origin.position]
            where = next((user_location(x) for x in jaxpr.eqns if result in x.outvars), None)
            ends = origin.call.name, call.name, bytes_of(result.aval)
            yield Cut(*ends, APART.reason, describe(where), APART.remedy)


def _within(program: Program) -> Iterator[Cut]:
    exprs = program.fusion.exprs()
    flow = nx.DiGraph((x.definition, expr) for expr in exprs for x in expr.inputs if x.definition)
    stored: dict[TensorView, _Stored] = {}
    for call in program.calls:
        if isinstance(call, ShardedCall):
            yield from _within(call.on_shards(Layout(devices=1)))
        yield from _at_control_flow(call)
        if not isinstance(call, KernelCall):
            continue
        for member, operands, results in call.by_member(call.inputs, call.outputs):
            links: dict[tuple[KernelCall, int], dict[TensorView, _Stored]] = {}
            for own, operand in zip(member.part.fusion.inputs, operands, strict=True):
                if (made := stored.get(stored_as(operand))) is not None:
                    links.setdefault((made.call, id(made.member)), {})[own] = made
            yield from (_cut(call, member, each, flow) for each in links.values())
            stored |= {x: _Stored(call, member, buffer) for buffer, x in results.items()}


def _at_control_flow(call: OpaqueOp) -> Iterator[Cut]:
    for maker, stored in _operands_by_maker(call).items():
        kernel, other = (maker, call) if isinstance(maker, KernelCall) else (call, maker)
        if isinstance(kernel, KernelCall) and type(other) is OpaqueOp and other.label in _CONTROL:
            ends = maker.label, call.label, sum(tensor.nbytes for tensor in stored)
            yield Cut(*ends, CONTROL_FLOW.reason, describe(maker.location), CONTROL_FLOW.remedy)


def _operands_by_maker(call: OpaqueOp) -> dict[Expr, set[TensorView]]:
    made = defaultdict(set)
    for tensor in map(stored_as, call.inputs):
        if tensor.definition:
            made[tensor.definition].add(tensor)
    return made


def _cut(
    call: KernelCall, reader: Generated, links: dict[TensorView, _Stored], flow: nx.DiGraph
) -> Cut:
    largest = max(links.values(), key=lambda made: made.buffer.nbytes)
    tensors = {own: x for own, made in links.items() if (x := made.tensor) is not None}
    refusals = ""
    if len(tensors) < len(links):
        why = TWO_STEPS
    elif (other := _between(largest.call, call, flow)) is not None:
        why = _interrupted(other)
    elif _is_second_step(largest.member):
        why = WAITS
    elif "by hand" in (largest.member.report.scheduler, reader.report.scheduler):
        why = BY_HAND
    else:
        why, refusals = _refused(largest.member, reader, tensors)
        why = IN_PLACE if why is CROWDED and _overwrites_operand(call, largest.call) else why
    nbytes = sum(buffer.nbytes for buffer in {made.buffer for made in links.values()})
    ends = largest.call.label, call.label, nbytes
    return Cut(*ends, why.reason, describe(largest.location), why.remedy, refusals)


def _overwrites_operand(call: KernelCall, earlier: KernelCall) -> bool:
    overwritten = {stored_as(call.inputs[operand]) for _, operand in call.taken_over}
    return not overwritten.isdisjoint(map(stored_as, earlier.inputs))


def _between(first: Expr, last: Expr, flow: nx.DiGraph) -> OpaqueOp | None:
    """A call that has to run between the two. One that is no kernel is the better explanation."""
    both = nx.descendants(flow, first) & nx.ancestors(flow, last)
    calls = (expr for expr in both if isinstance(expr, OpaqueOp))
    return min(calls, key=lambda x: (isinstance(x, KernelCall), x.position), default=None)


def _is_second_step(member: Generated) -> bool:
    return any(isinstance(getattr(x, "monoid", None), Resumed) for x in member.fusion.exprs())


def _interrupted(other: OpaqueOp) -> Refusal:
    if isinstance(other, KernelCall) and any(map(_is_second_step, other.members)):
        return WAITS
    if isinstance(other, KernelCall):
        return Refusal("another kernel has to run between them", "remove the cuts around that one")
    reason = f"XLA runs {other.label} between them"
    if other.refusal is None:
        return Refusal(reason, f"move the {other.label} before or after both, if you can")
    return Refusal(reason, other.refusal.remedy)


def _refused(
    maker: Generated, reader: Generated, links: dict[TensorView, TensorView]
) -> tuple[Refusal, str]:
    try:
        part, late = spliced([maker.part, reader.part], links)
        joined = part.as_segment()
    except limits.LimitError:
        return TOO_LONG, ""
    length = sum(stage.length for stage in joined.stages)
    if length > limits.KERNEL_OPERATIONS or len(joined.stages) > limits.KERNEL_NESTS:
        return TOO_LONG, ""
    answer = choose_tiling(joined, reader.backend.target)
    if not isinstance(answer, Refusal):
        return IN_PLACE if reader.lowered.kernel.aliases else CROWDED, ""
    crossing = [
        x for x in joined.dependences if x.consumer.tensor in late and x.producer.tensor not in late
    ]
    return _in_plain_words(joined, crossing), answer.reason


def _in_plain_words(joined: Segment, crossing: Sequence[Dependence]) -> Refusal:
    if hazard(joined.stages) is not None:
        return IN_PLACE
    if any(has_product(Segment([x.consumer], [])) for x in crossing):
        return PRODUCT_READS
    if any(not x.aligned.issuperset(joined.kept_by(x.producer)) for x in crossing):
        return MOVED
    if has_product(joined):
        return PRODUCT_MAKES
    if len({frozenset(axes) for axes in joined.reduced_by.values() if axes}) > 1:
        return CROSSED
    if joined.revisits:
        read = joined.bytes_behind_result
        return Refusal(
            f"a reduction must end before its data is read again, and the {read:,} bytes "
            "behind each result are too many, or too scattered, for one processor to keep",
            "reduce along the last axis, or along a shorter one",
        )
    return UNLIKE
