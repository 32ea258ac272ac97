"""Cuts a Fusion into segments that the schedulers accept, or as the user has scheduled it."""

from collections.abc import Sequence

import networkx as nx

from fusedsl.analysis.inlining import inline_producers
from fusedsl.errors import FusionError
from fusedsl.ir.fusion import Fusion, ScheduleStep
from fusedsl.ir.nodes import OpaqueOp
from fusedsl.ir.tensor import stored_as
from fusedsl.machine.cost import Work
from fusedsl.machine.facts import Execution, Target
from fusedsl.schedule.estimate import estimate_work
from fusedsl.schedule.methods import nests_of
from fusedsl.schedule.nests import Nests, is_given, read_by_loops
from fusedsl.schedule.restructuring import insert_derived_tensors
from fusedsl.schedule.schedulers import first_tiling
from fusedsl.schedule.tiling import Tiling
from fusedsl.segment.segment import Segment
from fusedsl.segment.segmenter import segment

Parts = Sequence[Segment | OpaqueOp]  # of a Fusion, in an order in which they can run


def cut_into_segments(
    fusion: Fusion, target: Target, cuts_to_overwrite: bool = False
) -> tuple[Fusion, Parts]:
    """Return the Fusion, to which a user's schedule may add tensors, and its parts."""
    if fusion.schedule:
        return cut_as_scheduled(fusion, target)

    def work_of(candidate: Segment) -> Work | None:
        tiling = first_tiling(candidate, target)
        return estimate_work(candidate, tiling, target) if isinstance(tiling, Tiling) else None

    return fusion, segment(fusion, work_of, target, cuts_to_overwrite)


def segments_due(parts: Parts, target: Target) -> list[Segment]:
    """Choose the segments to compile in this round.

    A reduction that is split over programs ends in a second, small kernel, because the end of a
    kernel is how programs wait for each other. Small segments wait a round, to join that one.
    """
    segments = [part for part in parts if isinstance(part, Segment)]
    if any(isinstance(part, UserSegment) for part in segments):
        return segments
    large = [part for part in segments if part.cost > target.launch_bytes]
    small = [part for part in segments if part.cost <= target.launch_bytes]
    split = {part for part in segments if _splits_reduction(part, target)} if small else set()
    return large + [part for part in small if part in split or not split]


def _splits_reduction(candidate: Segment, target: Target) -> bool:
    tiling = first_tiling(candidate, target) if candidate.reduced else None
    return isinstance(tiling, Tiling) and not candidate.reduced.isdisjoint(tiling.cut_axes)


class UserSegment(Segment):
    """A segment that is lowered under the user's steps, and not under a scheduler's."""

    def __init__(self, segment: Segment, nests: Nests, steps: Sequence[ScheduleStep]) -> None:
        super().__init__(segment.stages, segment.outputs)
        self.nests, self.steps = nests, steps


def cut_as_scheduled(fusion: Fusion, target: Target) -> tuple[Fusion, list[Segment]]:
    """Return the Fusion with the tensors that its steps add, and its segments.

    A segment whose loops the user has left alone still goes to the schedulers.
    """
    steps = fusion.schedule
    fusion, nests = insert_derived_tensors(fusion, nests_of(fusion))
    parts = _group_nests(fusion, nests)
    if apart := [p for p in parts if _is_untouched(p, nests) and _is_better_apart(p, target)]:
        nests.places.update(dict.fromkeys(stage.tensor for part in apart for stage in part.stages))
        parts = _group_nests(fusion, nests)

    def is_automatic(part: Segment) -> bool:
        return _is_untouched(part, nests) and bool(first_tiling(part, target))

    return fusion, [x if is_automatic(x) else UserSegment(x, nests, steps) for x in parts]


def _is_untouched(part: Segment, nests: Nests) -> bool:
    return nests.by_hand.isdisjoint(stage.tensor for stage in part.stages)


def _is_better_apart(part: Segment, target: Target) -> bool:
    """Tell whether no scheduler takes these nests together, and serial loops would be slow."""
    is_too_slow = target.execution is Execution.BLOCK_TILES or part.cost > target.launch_bytes
    return is_too_slow and not first_tiling(part, target)


def _group_nests(fusion: Fusion, nests: Nests) -> list[Segment]:
    """Group the nests that lie in each other's loops into segments, producers first."""
    together = nx.Graph((t, place.beside) for t, place in nests.places.items() if place)
    calls = [expr for expr in fusion.exprs() if isinstance(expr, OpaqueOp)]  # of loops' kernels
    fixed = {*nests.by_hand, *read_by_loops(calls)}
    for tensor in fusion.outputs:  # a mere reshape of what is in memory needs no nest
        is_untouched = tensor not in together and tensor not in fixed
        if is_untouched and stored_as(tensor) is not tensor and stored_as(tensor) in nests.places:
            nests.places.pop(tensor, None)
    together.add_nodes_from(nests.places)
    owner = {t: root for root in nests.places if root.definition for t in root.definition.outputs}
    owner |= {tensor: call.output for call in calls for tensor in call.outputs}
    bodies = {root: inline_producers(root, {*fusion.inputs, *owner}) for root in nests.places}
    reads = {root: [read.tensor for read in body.reads] for root, body in bodies.items()}
    reads |= {call.output: list(call.inputs) for call in calls}
    together.add_nodes_from(call.output for call in calls)
    groups = [sorted(x, key=lambda t: t.position) for x in nx.connected_components(together)]
    group_of = {t: number for number, group in enumerate(groups) for t in group}

    order = nx.empty_graph(len(groups), nx.DiGraph)
    in_memory = {tensor if tensor in owner else stored_as(tensor) for tensor in fusion.outputs}
    for reader, tensors in reads.items():
        for tensor in (tensor for tensor in tensors if tensor in owner):
            if group_of[owner[tensor]] != group_of[reader]:
                order.add_edge(group_of[owner[tensor]], group_of[reader])
                in_memory.add(tensor)
    if not nx.is_directed_acyclic_graph(order):
        cycle = [groups[number][-1] for number, _ in nx.find_cycle(order)]
        if any(map(is_given, cycle)):
            nest = next(tensor for tensor in cycle if not is_given(tensor))
            raise FusionError(f"the kernel of {nest.name} has nests from before and after a loop")
        first, second = (tensor.name for tensor in cycle[:2])
        raise FusionError(f"the kernels of {first} and {second} each wait for the other: join them")
    parts = []
    for number in nx.lexicographical_topological_sort(order):
        if stages := [bodies[tensor] for tensor in groups[number] if tensor in bodies]:
            parts.append(Segment(stages, [t for s in stages for t in s.tensors if t in in_memory]))
    return [part for part in parts if part.outputs]
