"""Where to cut a Fusion into kernels: nests are joined greedily, the largest saving first."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Set
from itertools import pairwise

import networkx as nx

from fusedsl import limits
from fusedsl.access.body import Body
from fusedsl.access.hazards import prevents_overwriting
from fusedsl.access.inlining import expand
from fusedsl.ir.base import Expr
from fusedsl.ir.fusion import Fusion
from fusedsl.ir.nodes import OpaqueOp
from fusedsl.ir.tensor import TensorView
from fusedsl.segment.ordering import OrderedGraph
from fusedsl.segment.placement import SMALL
from fusedsl.segment.recomputing import made_in_tiles, reduced_pairs, with_followers
from fusedsl.segment.roots import held_tensors, needed_by_xla, stored_as, uses_in
from fusedsl.segment.segment import Segment

Group = frozenset[Expr]  # the definitions of some held tensors
Accepts = Callable[[Segment], bool]

NEIGHBOURS = 4  # each reader of a tensor is tried with this many of the readers after it
WORTHWHILE_SHARE = 1 / 16  # of their traffic, for nests that have only an input in common


def segment(
    fusion: Fusion,
    accepts: Accepts,
    launch_bytes: int,
    can_stage: bool = True,
    cuts_to_overwrite: bool = False,
) -> list[Segment | OpaqueOp]:
    """The kernels and XLA's operations, in an order in which they can run.

    `accepts` must take any single nest. Starting a kernel costs as much as `launch_bytes`.
    With `cuts_to_overwrite`, nests stay apart if only then an alias needs no copy of its array.
    """
    try:
        groups = _nests(fusion, accepts, launch_bytes, can_stage, cuts_nests=False)
    except limits.LimitError:  # the search for cuts is slow and cautious, and few programs need it
        groups = _nests(fusion, accepts, launch_bytes, can_stage, cuts_nests=True)
    groups.sources = _large_aliases(fusion) if cuts_to_overwrite else {}
    pairs = groups.pairs_by_saving()
    while any([groups.join(*pair) for pair in pairs]):  # noqa: C419  (a round tries every pair)
        pass
    for pair in groups.small_neighbours():
        groups.join(*pair)
    return groups.in_order()


def _large_aliases(fusion: Fusion) -> dict[TensorView, TensorView]:
    """Maps results to the inputs that they replace. A small copy costs less than a kernel."""
    pairs = ((fusion.outputs[new], fusion.inputs[old]) for new, old in fusion.aliases.items())
    return {stored_as(result): source for result, source in pairs if source.size >= SMALL}


def _nests(
    fusion: Fusion, accepts: Accepts, launch_bytes: int, can_stage: bool, cuts_nests: bool
) -> _Groups:
    """Each in a group of its own."""
    exprs = fusion.exprs()
    needed, uses = needed_by_xla(fusion), uses_in(exprs)
    recomputed, pairs = with_followers(exprs, needed), reduced_pairs(exprs, uses, needed)
    while True:
        held = held_tensors(fusion, can_stage, made_in_tiles(recomputed, uses) | pairs, cuts_nests)
        groups = _Groups(fusion, held, recomputed.keys(), accepts, launch_bytes)
        if not (misfits := groups.misfits()):
            return groups
        recomputed = {expr: own for expr, own in recomputed.items() if expr not in misfits}


class _Groups:
    def __init__(
        self,
        fusion: Fusion,
        held: set[TensorView],
        recomputed: Set[Expr],
        accepts: Accepts,
        launch_bytes: int,
    ) -> None:
        """The nests of `recomputed` belong to no group. Each group that reads one has a copy."""
        self.accepts, self.launch_bytes = accepts, launch_bytes
        self.needed = needed_by_xla(fusion)
        exprs = [e for e in fusion.exprs() if isinstance(e, OpaqueOp) or e.output in held]
        self.bodies: dict[Expr, Body] = {}
        self.recomputed = {expr.output: _body_of(expr, held) for expr in recomputed}
        self.readers: dict[TensorView, dict[Expr, None]] = defaultdict(dict)
        exprs = [expr for expr in exprs if expr not in recomputed]
        self.group_of = {expr: Group([expr]) for expr in exprs}
        self.graph = nx.DiGraph()
        self.sources: dict[TensorView, TensorView] = {}  # that results must be able to overwrite
        self.refused: set[Group] = set()
        self.segments: dict[Group, Segment] = {}
        for expr in reversed(exprs):  # a nest's guards may rule out all reads of a producer
            is_read = any(
                tensor in self.needed or tensor in self.readers for tensor in expr.outputs
            )
            if is_read or expr in fusion.effects:
                self._add(expr, held)
        self.graph.add_edges_from(pairwise(self.group_of[expr] for expr in fusion.effects))
        self.order = OrderedGraph(self.graph, _last_position)
        self.verdicts: dict[Hashable, bool] = {}  # by outline: a model repeats its layers

    def _add(self, expr: Expr, held: set[TensorView]) -> None:
        if isinstance(expr, OpaqueOp):
            operands = [stored_as(operand) for operand in expr.inputs]
        else:
            self.bodies[expr] = _body_of(expr, held)
            stages = self._stages(self.group_of[expr])
            operands = [*Segment(stages, []).inputs, *(stage.tensor for stage in stages[:-1])]
        self.graph.add_node(self.group_of[expr])
        for operand in operands:
            self.readers[operand][expr] = None
            if operand.definition in self.group_of:
                self.graph.add_edge(self.group_of[operand.definition], self.group_of[expr])

    def _stages(self, group: Group) -> list[Body]:
        stages = dict.fromkeys(pending := [self.bodies[expr] for expr in group])
        while pending:
            read = (self.recomputed.get(read.tensor) for read in pending.pop().reads)
            pending += (new := [stage for stage in read if stage and stage not in stages])
            stages |= dict.fromkeys(new)
        return sorted(stages, key=lambda stage: stage.tensor.position)

    def misfits(self) -> set[Expr | None]:
        """The recomputed products that some reader cannot share a kernel with."""
        return {
            tensor.definition
            for tensor in self.recomputed
            if not all(self._is_accepted(self._segment(Group([e]))) for e in self.readers[tensor])
        }

    def pairs_by_saving(self) -> list[tuple[Expr, Expr]]:
        savings: Counter[tuple[Expr, Expr]] = Counter()
        for tensor, all_readers in self.readers.items():
            readers = [expr for expr in reversed(all_readers) if expr in self.bodies]
            read = {
                e: self._segment(Group([e])).traffic.get(tensor, tensor.nbytes) for e in readers
            }
            for place, reader in enumerate(readers):
                if tensor.definition in self.bodies:
                    savings[tensor.definition, reader] += read[reader] + tensor.nbytes
                for other in readers[place + 1 : place + 1 + NEIGHBOURS]:
                    savings[reader, other] += min(read[reader], read[other])
        return sorted(savings, key=lambda p: (-savings[p], p[1].position, p[0].position))

    def small_neighbours(self) -> list[tuple[Expr, Expr]]:
        """Kernels that take less time to run than to start, and feed or follow the same one."""
        pairs = []
        for group in sorted(self.graph, key=_last_position):
            for side in (self.graph.successors(group), self.graph.predecessors(group)):
                small = _by_position(_by_position(g)[-1] for g in side if self._is_small(g))
                pairs += [(a, b) for i, a in enumerate(small) for b in small[i + 1 :][:NEIGHBOURS]]
        return pairs

    def _is_small(self, group: Group) -> bool:
        return group <= self.bodies.keys() and self._segment(group).cost <= self.launch_bytes

    def join(self, first: Expr, second: Expr) -> bool:
        """Try to make one kernel of two, and of whatever has to run between them."""
        a, b = self.group_of[first], self.group_of[second]
        if a is b or (a | b) in self.refused:
            return False
        if self._worthwhile(a, b):
            parts = {a, b, *self.order.between(a, b)}
            joined = Group().union(*parts)
            is_possible = self._fits_a_kernel(joined) and not self._needs_copy(joined)
            is_possible = is_possible and not self._spoils_the_grid(a, b, joined)
            if is_possible and self._is_accepted(self._segment(joined)):
                self.order.contract(parts, joined)
                self.group_of.update(dict.fromkeys(joined, joined))
                return True
        self.refused.add(a | b)
        return False

    def _fits_a_kernel(self, group: Group) -> bool:
        return (
            len(group) <= limits.KERNEL_NESTS
            and group <= self.bodies.keys()
            and sum(self.bodies[expr].length for expr in group) <= limits.KERNEL_OPERATIONS
            and not any(self.bodies[expr].is_tangled for expr in group)
        )

    def _spoils_the_grid(self, a: Group, b: Group, joined: Group) -> bool:
        """Tells whether a small nest would make a chain of products split a larger sum in parts.

        Only an axis that all nests have can be cut into programs, and one over rows lacks columns.
        """
        small, large = (a, b) if self._is_small(a) else (b, a)
        if not self._is_small(small) or len((own := self._segment(large)).stages) == len(large):
            return False
        return self._segment(joined).partial_bytes > own.partial_bytes + self.launch_bytes

    def _needs_copy(self, group: Group) -> bool:
        """A product that is never stored saves more than a copy costs."""
        stages = self._segment(group).stages
        return len(stages) == len(group) and prevents_overwriting(stages, self.sources)

    def _is_accepted(self, candidate: Segment) -> bool:
        if (outline := candidate.outline) not in self.verdicts:
            self.verdicts[outline] = self.accepts(candidate)
        return self.verdicts[outline]

    def _worthwhile(self, a: Group, b: Group) -> bool:
        if self.graph.has_edge(a, b) or self.graph.has_edge(b, a):
            return True
        if self._is_small(a) and self._is_small(b):
            return True
        if not self._segment(a).stage_of.keys().isdisjoint(self._segment(b).stage_of):
            return True  # both recompute a product
        one, other = self._segment(a).traffic, self._segment(b).traffic
        saved = sum(min(one[tensor], other[tensor]) for tensor in one if tensor in other)
        larger = max(sum(one.values()), sum(other.values()))
        return saved >= larger * WORTHWHILE_SHARE

    def _segment(self, group: Group) -> Segment:
        if group not in self.segments:
            outputs = [
                tensor
                for expr in _by_position(group)
                for tensor in expr.outputs
                if tensor in self.needed or not group.issuperset(self.readers.get(tensor, ()))
            ]
            self.segments[group] = Segment(self._stages(group), outputs)
        return self.segments[group]

    def in_order(self) -> list[Segment | OpaqueOp]:
        parts: list[Segment | OpaqueOp] = []
        for group in nx.lexicographical_topological_sort(self.graph, _last_position):
            expr = next(iter(group))
            parts.append(expr if isinstance(expr, OpaqueOp) else self._segment(group))
        return parts


def _body_of(expr: Expr, held: set[TensorView]) -> Body:
    return expand(expr.output, held, limits.KERNEL_OPERATIONS)


def _by_position(exprs: Iterable[Expr]) -> list[Expr]:
    return sorted(exprs, key=lambda expr: expr.position)


def _last_position(group: Group) -> int:
    return max(expr.position for expr in group)
