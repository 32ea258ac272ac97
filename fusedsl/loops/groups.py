"""Chooses what goes into one kernel with a loop: other loops, and what comes before and after.

    transpose -> scan -> scan -> transpose -> sum over systems
    `-------------- one kernel ------------'

Each addition stands if the model of time says that the whole is no slower than its parts.
"""

import math
from collections.abc import Iterable, Sequence, Set
from typing import NamedTuple

from fusedsl.analysis.axis_map import axis_map
from fusedsl.ir.control_flow import RegionOp
from fusedsl.ir.edit.cloner import Cloner
from fusedsl.ir.fusion import Expr, Fusion, exprs_behind, uses_in
from fusedsl.ir.matmul import is_matmul
from fusedsl.ir.nodes import OpaqueOp, is_view
from fusedsl.ir.tensor import TensorView
from fusedsl.ir.views import Transpose
from fusedsl.loops.independence import is_free
from fusedsl.loops.plan import LoopPlan, Strategy, cost_of, plan_loops
from fusedsl.machine.cost import LEAST_COPY, Work, seconds
from fusedsl.machine.facts import Target
from fusedsl.support import limits

_MOST_REGIONS = 8  # in one kernel, which bounds the times that a group is planned
_TOLERANCE = 1.1


class Group(NamedTuple):
    """Some expressions of a Fusion, cut out as a Fusion of their own."""

    members: frozenset[Expr]
    inputs: Sequence[TensorView]  # in the whole, like `outputs`
    outputs: Sequence[TensorView]
    fusion: Fusion
    clones: dict[TensorView, TensorView]
    plan: LoopPlan


def first_region(fusion: Fusion) -> RegionOp | None:
    return next((expr for expr in fusion.exprs() if isinstance(expr, RegionOp)), None)


def group_around(first: Expr, fusion: Fusion, target: Target) -> Group:
    """Return the group of the first region in a Fusion that `prepare_regions` has made."""
    grouper = Grouper(fusion, target)
    group = grouper.cut_out({first})
    if group.plan.strategy is Strategy.PHASES:  # whose kernels take all operands from memory
        return grouper.cut_out({first}, with_views=False)._replace(plan=group.plan)
    if group.plan.seconds == math.inf:  # anything would join it
        return group
    later = [expr for expr in grouper.exprs if isinstance(expr, RegionOp) and expr is not first]
    for region in later[: _MOST_REGIONS - 1]:
        group = grouper.join_if_quicker(group, grouper.between(group, region))
    group = grouper.join_if_quicker(group, grouper.producers(group))
    return grouper.join_if_quicker(group, grouper.consumers(group))


def waiting_for(members: Set[Expr], fusion: Fusion) -> set[Expr]:
    """Return the other expressions that must run after `members`, for a result or for an effect."""
    late, effects, has_effect = set(members), set(fusion.effects), False
    for expr in fusion.exprs():
        if any(x.definition in late for x in expr.inputs) or (has_effect and expr in effects):
            late.add(expr)
            has_effect |= expr in effects
    return late - members


def largest_size(expr: Expr) -> int:
    """Count the elements of the largest operand or result of `expr`."""
    return max(tensor.size for tensor in (*expr.inputs, *expr.outputs))


def _is_small(expr: Expr) -> bool:
    return largest_size(expr) <= LEAST_COPY


def _is_plain(expr: Expr) -> bool:
    """Tell whether a loop's kernel runs `expr` as well as any other would."""
    return not isinstance(expr, OpaqueOp | RegionOp) and (_is_small(expr) or not is_matmul(expr))


class Grouper:
    def __init__(self, fusion: Fusion, target: Target) -> None:
        self.fusion, self.target, self.exprs = fusion, target, fusion.exprs()
        self.uses, self.results = uses_in(self.exprs), set(fusion.outputs)

    def cut_out(self, members: Set[Expr], with_views: bool = True) -> Group:
        """Plan `members`. The views behind them are copied, and stay for their other readers."""
        inside = set(members)
        for expr in reversed(self.exprs) if with_views else ():
            if is_free(expr) and not inside.isdisjoint(self.uses[expr.output]):
                inside.add(expr)
        ordered = [expr for expr in self.exprs if expr in inside]
        read = (x for expr in ordered for x in expr.inputs if x.definition not in inside)
        made = (x for expr in ordered if expr in members for x in expr.outputs)
        outputs = [x for x in made if x in self.results or not set(self.uses[x]) <= members]
        cloner = Cloner(self.fusion.name, inputs := list(dict.fromkeys(read)))
        alone = cloner.finish(outputs)
        plan = plan_loops(alone, self.target)
        return Group(frozenset(members), inputs, outputs, alone, cloner.moved, plan)

    def join_if_quicker(self, group: Group, added: Set[Expr]) -> Group:
        if not added or len(group.members) + len(added) > limits.KERNEL_OPERATIONS:
            return group
        joined = self.cut_out(group.members | added)
        if joined.plan.strategy is Strategy.PHASES:
            return group
        apart = self._time_of(group) + self._seconds_of(added) + self.target.speeds.launch_seconds
        return joined if self._time_of(joined) <= _TOLERANCE * apart else group

    def _time_of(self, group: Group) -> float:
        moved = sum(tensor.nbytes for tensor in (*group.inputs, *group.outputs))
        work = Work(moved, programs=group.plan.blocks, footprint=math.inf)
        return group.plan.seconds + seconds(work, self.target)

    def _seconds_of(self, exprs: Iterable[Expr]) -> float:
        """Estimate what the kernels of `exprs` would take by themselves."""
        regions, operations, moved = 0.0, 0, 0
        for expr in exprs:
            if isinstance(expr, RegionOp):
                regions += self._time_of(self.cut_out({expr}))
            else:
                cost = cost_of(expr)
                operations += cost * max(largest_size(expr), self.target.lanes**2)
                moved = max(moved, *(2 * x.nbytes for x in (*expr.inputs, *expr.outputs)))
        return regions + seconds(Work(moved, operations, footprint=math.inf), self.target)

    def between(self, group: Group, region: RegionOp) -> set[Expr]:
        """Return a later region and all that leads to it from the group, if that is plain."""
        path = waiting_for(group.members, self.fusion).intersection(exprs_behind([region]))
        return path if all(expr is region or _is_plain(expr) for expr in path) else set()

    def producers(self, group: Group) -> set[Expr]:
        """Find what only the group reads, and is small or is cut along the same axes."""
        inside, found = set(group.members), set[Expr]()
        extents = {spread.axis.extent for spread in group.plan.spreads}
        for expr in reversed(self.exprs):
            readers = [use for tensor in expr.outputs for use in self.uses[tensor]]
            is_own = inside.issuperset(readers) and self.results.isdisjoint(expr.outputs)
            if expr in inside or not (readers and is_own) or not _is_plain(expr):
                continue
            is_cut_alike = extents and extents <= set(expr.output.sizes)
            if is_free(expr) or _is_small(expr) or is_cut_alike:
                inside.add(expr)
                found.add(expr)
        return set() if all(map(is_free, found)) else found

    def consumers(self, group: Group) -> set[Expr]:
        """Find what follows from the group, and is small or is cut along the same axes."""
        spreads, inside = group.plan.spreads, set(group.members)
        clones = {x: group.clones[x] for x in group.outputs}
        splits = [
            {x: s.axis.split[y] for x, y in clones.items() if y in s.axis.split} for s in spreads
        ]
        partial = {x for x, y in clones.items() if any(y in s.axis.partial for s in spreads)}
        late = waiting_for(group.members, self.fusion)
        for expr in (expr for expr in self.exprs if expr in late and _is_plain(expr)):
            is_ready = all(x.definition in inside or x.definition not in late for x in expr.inputs)
            if not is_ready or not partial.isdisjoint(expr.inputs):
                continue
            followed = [_follow(expr, split) for split in splits]
            is_cut_alike = followed and all(followed)
            if all(len(axes) < 2 and None not in axes for axes in followed) and (
                is_cut_alike or _is_small(expr)
            ):
                inside.add(expr)
                for split, axes in zip(splits, followed, strict=True):
                    split.update({x: at for x in expr.outputs for at in axes if at is not None})
        for expr in reversed(self.exprs):  # a last view costs its next reader nothing
            is_last = expr in inside and is_free(expr) and inside.isdisjoint(self.uses[expr.output])
            if is_last and not (spreads and is_view(expr, Transpose)):
                inside.remove(expr)
        return inside - group.members


def _follow(expr: Expr, split: dict[TensorView, int]) -> set[int | None]:
    """Return where the results have the axes along which operands are split. None is nowhere."""
    pairs = zip(expr.inputs, axis_map(expr), strict=True)
    return {axes.get(split[operand]) for operand, axes in pairs if operand in split}
