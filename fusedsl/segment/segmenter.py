"""Cuts a Fusion into kernels. Loop nests are joined greedily, the largest saving in bytes first.

    top = max(x); total = sum(exp(x - top)); y = exp(x - top) / total     three nests, one segment

A join stands if a scheduler accepts it, and the model of time does not find it clearly slower.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Set
from itertools import pairwise

import networkx as nx

from fusedsl.analysis.body import Body
from fusedsl.analysis.inlining import inline_producers
from fusedsl.analysis.legality import prevents_overwriting
from fusedsl.analysis.never_stored import made_in_tiles, reduced_pairs, rematerialized_matmuls
from fusedsl.ir.fusion import Expr, Fusion, postorder, uses_in
from fusedsl.ir.nodes import OpaqueOp
from fusedsl.ir.tensor import TensorView, stored_as
from fusedsl.machine.cost import LEAST_COPY, MODEL_ERROR, Work, seconds
from fusedsl.machine.facts import Target
from fusedsl.segment.materialize import choose_materialized, needed_by_xla
from fusedsl.segment.ordering import Group, OrderedGraph
from fusedsl.segment.segment import Segment
from fusedsl.support import limits

WorkOf = Callable[[Segment], Work | None]  # as one kernel, or None if no scheduler takes it

# These two bound the search, and so the time to compile.
NEIGHBOURS = 4  # each reader of a tensor is tried with this many of the readers after it
WORTHWHILE_SHARE = 1 / 16  # of their traffic, for nests that have only an input in common


def segment(
    fusion: Fusion, work_of: WorkOf, target: Target, cuts_to_overwrite: bool = False
) -> list[Segment | OpaqueOp]:
    """Return the kernels and XLA's operations, in an order in which they can run.

    `work_of` must take any single nest. With `cuts_to_overwrite`, nests stay apart if only then an
    alias needs no copy of its array.
    """
    try:
        groups = _one_group_a_nest(fusion, work_of, target, cuts_nests=False)
    except limits.LimitError:  # the search for cuts is slow and cautious, and few programs need it
        groups = _one_group_a_nest(fusion, work_of, target, cuts_nests=True)
    groups.sources = _large_aliases(fusion) if cuts_to_overwrite else {}
    pairs, has_joined = groups.pairs_by_saving(), True
    while has_joined:
        has_joined = sum(groups.join(*pair) for pair in pairs) > 0
    for pair in groups.small_neighbours():
        groups.join(*pair)
    return groups.in_order()


def _large_aliases(fusion: Fusion) -> dict[TensorView, TensorView]:
    """Map results to the inputs that they replace. A small copy costs less than a kernel."""
    pairs = ((fusion.outputs[new], fusion.inputs[old]) for new, old in fusion.aliases.items())
    return {stored_as(result): source for result, source in pairs if source.size >= LEAST_COPY}


def _one_group_a_nest(fusion: Fusion, work_of: WorkOf, target: Target, cuts_nests: bool) -> _Groups:
    exprs = fusion.exprs()
    needed, uses = needed_by_xla(fusion), uses_in(exprs)
    recomputed, pairs = rematerialized_matmuls(exprs, needed), reduced_pairs(exprs, uses, needed)
    while True:
        in_tiles = made_in_tiles(recomputed, uses) | pairs
        materialized = choose_materialized(fusion, target, in_tiles, cuts_nests)
        groups = _Groups(fusion, materialized, recomputed.keys(), work_of, target)
        if not (misfits := groups.misfits()):
            return groups
        recomputed = {expr: own for expr, own in recomputed.items() if expr not in misfits}


class _Groups:
    def __init__(
        self,
        fusion: Fusion,
        materialized: set[TensorView],
        recomputed: Set[Expr],
        work_of: WorkOf,
        target: Target,
    ) -> None:
        """Start a group for each nest. Those of `recomputed` get none: each reader has a copy."""
        self.work_of, self.target = work_of, target
        self.needed = needed_by_xla(fusion)
        exprs = [e for e in fusion.exprs() if isinstance(e, OpaqueOp) or e.output in materialized]
        self.bodies: dict[Expr, Body] = {}
        self.recomputed = {expr.output: _body_of(expr, materialized) for expr in recomputed}
        self.readers: dict[TensorView, dict[Expr, None]] = defaultdict(dict)
        exprs = [expr for expr in exprs if expr not in recomputed]
        self.group_of = {expr: Group([expr]) for expr in exprs}
        self.graph = nx.DiGraph()
        self.sources: dict[TensorView, TensorView] = {}  # that results must be able to overwrite
        self.refused: set[Group] = set()
        self.segments: dict[Group, Segment] = {}
        for expr in reversed(exprs):  # a nest's guards may rule out all reads of a producer
            is_read = any(x in self.needed or x in self.readers for x in expr.outputs)
            if is_read or expr in fusion.effects:
                self._add(expr, materialized)
        self.graph.add_edges_from(pairwise(self.group_of[expr] for expr in fusion.effects))
        self.order = OrderedGraph(self.graph, _last_position)
        self.works: dict[Hashable, Work | None] = {}  # by outline: a model repeats its layers

    def _add(self, expr: Expr, materialized: set[TensorView]) -> None:
        if isinstance(expr, OpaqueOp):
            operands = [stored_as(operand) for operand in expr.inputs]
        else:
            self.bodies[expr] = _body_of(expr, materialized)
            stages = self._stages(self.group_of[expr])
            operands = [*Segment(stages, []).inputs, *(stage.tensor for stage in stages[:-1])]
        self.graph.add_node(self.group_of[expr])
        for operand in operands:
            self.readers[operand][expr] = None
            if operand.definition in self.group_of:
                self.graph.add_edge(self.group_of[operand.definition], self.group_of[expr])

    def _stages(self, group: Group) -> list[Body]:
        def rematerialized_for(stage: Body) -> list[Body]:
            return [self.recomputed[x.tensor] for x in stage.reads if x.tensor in self.recomputed]

        stages = postorder([self.bodies[expr] for expr in group], rematerialized_for)
        return sorted(stages, key=lambda stage: stage.tensor.position)

    def misfits(self) -> set[Expr | None]:
        """Find the rematerialized matmuls that some reader cannot share a kernel with."""
        fits = {x: all(self._work(Group([e])) for e in self.readers[x]) for x in self.recomputed}
        return {tensor.definition for tensor in fits if not fits[tensor]}

    def pairs_by_saving(self) -> list[tuple[Expr, Expr]]:
        savings: Counter[tuple[Expr, Expr]] = Counter()
        for tensor, all_readers in self.readers.items():
            readers = [expr for expr in reversed(all_readers) if expr in self.bodies]
            traffic = {expr: self._segment(Group([expr])).traffic for expr in readers}
            read = {expr: own.get(tensor, tensor.nbytes) for expr, own in traffic.items()}
            for at, reader in enumerate(readers):
                if tensor.definition in self.bodies:
                    savings[tensor.definition, reader] += read[reader] + tensor.nbytes
                for other in readers[at + 1 : at + 1 + NEIGHBOURS]:
                    savings[reader, other] += min(read[reader], read[other])
        return sorted(savings, key=lambda p: (-savings[p], p[1].position, p[0].position))

    def small_neighbours(self) -> list[tuple[Expr, Expr]]:
        """List pairs of brief kernels that feed or follow the same one."""
        pairs = []
        for group in sorted(self.graph, key=_last_position):
            for side in (self.graph.successors(group), self.graph.predecessors(group)):
                small = _by_position(_by_position(g)[-1] for g in side if self._is_small(g))
                pairs += [(a, b) for i, a in enumerate(small) for b in small[i + 1 :][:NEIGHBOURS]]
        return pairs

    def _is_small(self, group: Group) -> bool:
        return group <= self.bodies.keys() and self._segment(group).cost <= self.target.launch_bytes

    def join(self, first: Expr, second: Expr) -> bool:
        """Try to make one kernel of two, and of whatever has to run between them."""
        a, b = self.group_of[first], self.group_of[second]
        if a is b or (a | b) in self.refused:
            return False
        if self._is_worth_trying(a, b):
            parts = {a, b, *self.order.between(a, b)}
            joined = Group().union(*parts)
            is_possible = self._fits_a_kernel(joined) and not self._needs_copy(joined)
            is_possible = is_possible and not self._spoils_the_grid(a, b, joined)
            if is_possible and self._is_faster(joined, parts):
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
        """Tell whether a small nest would make a chain of matmuls split a larger sum in parts.

        Only an axis that all nests have can be cut into programs, and one over rows lacks columns.
        """
        small, large = (a, b) if self._is_small(a) else (b, a)
        if not self._is_small(small) or len((own := self._segment(large)).stages) == len(large):
            return False
        return self._segment(joined).partial_bytes > own.partial_bytes + self.target.launch_bytes

    def _needs_copy(self, group: Group) -> bool:
        """Tell whether XLA would copy an aliased array. A rematerialized matmul is worth that."""
        stages = self._segment(group).stages
        return len(stages) == len(group) and prevents_overwriting(stages, self.sources)

    def _work(self, group: Group) -> Work | None:
        candidate = self._segment(group)
        if (outline := candidate.outline) not in self.works:
            self.works[outline] = self.work_of(candidate)
        return self.works[outline]

    def _is_faster(self, joined: Group, parts: Set[Group]) -> bool:
        """Tell whether one kernel can do the work of `parts`, and is not clearly slower at it."""
        if (together := self._work(joined)) is None:
            return False
        apart = [work for part in parts if (work := self._work(part))]
        # The same arrays compete for the caches either way.
        footprint = sum(work.bytes_moved for work in apart)
        works = (work._replace(footprint=footprint) for work in (together, *apart))
        one, *several = (seconds(x, self.target) + self.target.speeds.launch_seconds for x in works)
        return len(apart) < len(parts) or one <= MODEL_ERROR * sum(several)

    def _is_worth_trying(self, a: Group, b: Group) -> bool:
        if self.graph.has_edge(a, b) or self.graph.has_edge(b, a):
            return True
        if self._is_small(a) and self._is_small(b):
            return True
        if not self._segment(a).stage_of.keys().isdisjoint(self._segment(b).stage_of):
            return True  # both recompute a matmul
        one, other = self._segment(a).traffic, self._segment(b).traffic
        saved = sum(min(one[tensor], other[tensor]) for tensor in one if tensor in other)
        larger = max(sum(one.values()), sum(other.values()))
        return saved >= larger * WORTHWHILE_SHARE

    def _segment(self, group: Group) -> Segment:
        if group not in self.segments:
            made = [tensor for expr in _by_position(group) for tensor in expr.outputs]
            leaving = {x for x in made if not group.issuperset(self.readers.get(x, ()))}
            outputs = [x for x in made if x in self.needed or x in leaving]
            self.segments[group] = Segment(self._stages(group), outputs)
        return self.segments[group]

    def in_order(self) -> list[Segment | OpaqueOp]:
        parts: list[Segment | OpaqueOp] = []
        for group in nx.lexicographical_topological_sort(self.graph, _last_position):
            expr = next(iter(group))
            parts.append(expr if isinstance(expr, OpaqueOp) else self._segment(group))
        return parts


def _body_of(expr: Expr, materialized: set[TensorView]) -> Body:
    return inline_producers(expr.output, materialized, limits.KERNEL_OPERATIONS)


def _by_position(exprs: Iterable[Expr]) -> list[Expr]:
    return sorted(exprs, key=lambda expr: expr.position)


def _last_position(group: Group) -> int:
    return max(expr.position for expr in group)
