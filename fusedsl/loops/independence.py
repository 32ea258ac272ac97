"""Finds the axes along which a Fusion with loops falls into parts that never meet.

Each program can then take a block of such an axis through all the steps. One axis of a carry is
followed through the axis maps, forward and backward, into the bodies and around them:

    h[b, n] = h[b, n] * a[n] + x[t, b]      b is independent, and so is n
    y[t, n] = sum(h[b, n] over b)           b still is: each program stacks its share of y
    h[b, n] = h[b - 1, n]                   b is not

A tensor is *split* if each program has only its own block of it, and *partial* if each has a share
of a sum. Every program has the whole of any other.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakKeyDictionary

from fusedsl.analysis.axis_map import AxisMap, axis_map
from fusedsl.ir.control_flow import LoopOp, RegionOp, ScanOp, SwitchOp, WhileOp, nested_exprs
from fusedsl.ir.dtypes import HALVES
from fusedsl.ir.fusion import Expr, Fusion
from fusedsl.ir.nodes import ElementwiseOp, FullOp, IotaOp, ReductionOp, ViewOp
from fusedsl.ir.tensor import TensorView, literal_of
from fusedsl.ir.views import DynamicSlice, Gather, Update

_INDICES_FROM = {DynamicSlice: 1, Gather: 1, Update: 2}  # the position of the first that is one
_AXIS_MAPS: WeakKeyDictionary[Expr, list[AxisMap]] = WeakKeyDictionary()


@dataclass(eq=False)
class IndependentAxis:
    extent: int
    split: dict[TensorView, int] = field(default_factory=dict)  # where each has the axis
    partial: set[TensorView] = field(default_factory=set)
    summed: dict[Expr, int] = field(default_factory=dict)  # the reductions over it, likewise

    def position_in(self, expr: Expr) -> int | None:
        """Return where the axis lies among those that `expr` runs over, if it is split."""
        at = self.split.get(expr.output)
        if not isinstance(expr, ReductionOp) or at is None:
            return self.summed.get(expr, at)
        return [axis for axis in range(expr.inputs[0].ndim) if axis not in expr.axes][at]


class _Edge(NamedTuple):
    """A tensor is made from another, by an expression or across the border of a region."""

    source: TensorView
    result: TensorView
    axes: AxisMap
    expr: Expr | None = None


def is_free(expr: Expr | None) -> bool:
    """Tell whether `expr` only renames elements, or makes them from their coordinates."""
    return isinstance(expr, FullOp | IotaOp) or (isinstance(expr, ViewOp) and len(expr.inputs) == 1)


def find_independent_axes(fusion: Fusion) -> list[IndependentAxis]:
    """List the axes of the largest carries and results that are independent, the longest first."""
    flow, found = _Flow(fusion), list[IndependentAxis]()
    regions = (expr for expr in fusion.exprs() if isinstance(expr, RegionOp))
    seeds = [x for region in regions for x in region.outputs] or fusion.outputs
    seeds = sorted(seeds, key=lambda tensor: -tensor.size)
    failed: set[tuple[TensorView, int]] = set()
    for tensor, at in ((x, at) for x in seeds for at, n in enumerate(x.sizes) if n > 1):
        if (tensor, at) in failed or any(axis.split.get(tensor) == at for axis in found):
            continue
        axis = IndependentAxis(tensor.sizes[at])
        if not flow.follow(axis, tensor, at):
            failed.update(axis.split.items())
        elif (twin := next((x for x in found if _can_join(x, axis)), None)) is None:
            found.append(axis)
        else:  # carries that never meet, as of two systems in one loop
            twin.split |= axis.split
            twin.partial |= axis.partial
            twin.summed |= axis.summed
    return sorted(found, key=lambda axis: -axis.extent)


def _can_join(first: IndependentAxis, second: IndependentAxis) -> bool:
    touched = ({*axis.split, *axis.partial} for axis in (first, second))
    return first.extent == second.extent and next(touched).isdisjoint(next(touched))


class _Flow:
    def __init__(self, fusion: Fusion) -> None:
        self.out_of: dict[TensorView, list[_Edge]] = defaultdict(list)
        self.into: dict[TensorView, list[_Edge]] = defaultdict(list)
        self.anywhere = set(fusion.inputs)  # what a program can read at any index, for nothing
        self.decisive: set[TensorView] = set()  # tests, and numbers of branches
        for expr in nested_exprs(fusion.exprs()):
            for edge in _edges_of(expr):
                self.out_of[edge.source].append(edge)
                self.into[edge.result].append(edge)
            if is_free(expr) and self.anywhere.issuperset(expr.inputs):
                self.anywhere.add(expr.output)
            elif isinstance(expr, RegionOp):
                self.anywhere.update(x for source, x in passed_in(expr) if source in self.anywhere)
                self.decisive.update([expr.test] if isinstance(expr, WhileOp) else [])
                self.decisive.update(expr.inputs[:1] if isinstance(expr, SwitchOp) else [])

    def follow(self, axis: IndependentAxis, seed: TensorView, at: int) -> bool:
        """Fill in `axis`, from one tensor that has it, and tell whether it is independent."""
        pending = [(seed, at)]
        while pending:
            tensor, at = pending.pop()
            if tensor in axis.split or tensor in self.anywhere:
                if axis.split.get(tensor, at) != at:
                    return False
                continue
            axis.split[tensor] = at
            for edge in self.out_of[tensor]:
                if at in edge.axes:
                    pending.append((edge.result, edge.axes[at]))
                elif (
                    _is_sum(edge.expr) and edge.expr and axis.summed.setdefault(edge.expr, at) == at
                ):
                    pending += [(operand, at) for operand in edge.expr.inputs]
                else:
                    return False
            for edge in self.into[tensor]:
                sources = [(edge.source, old) for old, new in edge.axes.items() if new == at]
                if edge.expr is None and not sources:  # it is the axis of time
                    return False
                pending += sources
        return self._follow_shares(axis)

    def _follow_shares(self, axis: IndependentAxis) -> bool:
        """Mark what is made from the sums over `axis`, and tell whether all of that only adds."""
        sums = {expr.output for expr in axis.summed}
        pending = list(sums)
        while pending:
            if (tensor := pending.pop()) not in axis.partial:
                axis.partial.add(tensor)
                pending += [edge.result for edge in self.out_of[tensor]]
        if any(x in axis.split or x in self.decisive or x.dtype in HALVES for x in axis.partial):
            return False
        edges = (edge for tensor in axis.partial - sums for edge in self.into[tensor])
        return all(_keeps_shares(edge, edge.source in axis.partial) for edge in edges)


def _is_sum(expr: Expr | None) -> bool:
    return isinstance(expr, ReductionOp) and expr.monoid.name in ("sum", "dot")


def _keeps_shares(edge: _Edge, is_partial: bool) -> bool:
    """Tell whether the shares that are made along this edge add up to the whole result."""
    match edge.expr:
        case ViewOp(view=view, inputs=operands) if type(view) in _INDICES_FROM:
            if edge.source in set(operands[_INDICES_FROM[type(view)] :]):
                return not is_partial and edge.source not in set(
                    operands[: _INDICES_FROM[type(view)]]
                )
        case ElementwiseOp(operation=operation) if operation not in ("add", "sub", "neg"):
            return False
        case ReductionOp(monoid=monoid) if monoid.name != "sum":
            return False
    literal = literal_of(edge.source)
    return is_partial or (literal is not None and literal.value == 0)


def _edges_of(expr: Expr) -> Iterator[_Edge]:
    if not isinstance(expr, RegionOp):
        if expr not in _AXIS_MAPS:
            _AXIS_MAPS[expr] = axis_map(expr)
        for operand, axes in zip(expr.inputs, _AXIS_MAPS[expr], strict=True):
            yield from (_Edge(operand, result, axes, expr) for result in expr.outputs)
        return
    for source, result in (*passed_in(expr), *_passed_on(expr)):
        shift = result.ndim - source.ndim  # a stack has one axis more than its rows
        axes = {axis: axis + shift for axis in range(source.ndim) if axis + shift >= 0}
        yield _Edge(source, result, axes)


Pairs = Sequence[tuple[TensorView, TensorView]]


def passed_in(region: RegionOp) -> Pairs:
    """Pair each operand that a region only reads with what stands for it in a body."""
    if not isinstance(region, LoopOp):
        return [
            x for body in region.bodies for x in zip(region.inputs[1:], body.inputs, strict=True)
        ]
    pairs = list(zip(region.inputs, region.body.inputs, strict=True))
    del pairs[region.carried]
    return pairs


def _passed_on(region: RegionOp) -> Pairs:
    """Pair each first carry and each result of a body with what it becomes."""
    if not isinstance(region, LoopOp):
        return [x for body in region.bodies for x in zip(body.outputs, region.outputs, strict=True)]
    carries, count = region.body.inputs[region.carried], region.num_carries
    rows = region.body.outputs[count:] if isinstance(region, ScanOp) else []
    return [
        *zip(region.inputs[region.carried], carries, strict=True),
        *zip(region.next_carries, carries, strict=True),
        *zip([*carries, *rows], region.outputs, strict=True),
    ]
