"""The loops of a scheduled Fusion: which nests share which, and in what order they run."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import takewhile

import networkx as nx

from fusedsl.access.body import Body, expand
from fusedsl.errors import FusionError
from fusedsl.ir.domain import IterDomain, ParallelType
from fusedsl.ir.fusion import Fusion
from fusedsl.ir.index import Coordinates, Index, Var
from fusedsl.ir.predicate import Predicate
from fusedsl.ir.tensor import TensorView
from fusedsl.kernel.nodes import TileVar
from fusedsl.schedule.steps import Nests


@dataclass(eq=False)
class Loop:
    variable: Var
    depth: int  # its place among the leaf axes of its nests
    is_grid: bool
    nests: list[Nest] = field(default_factory=list)  # all that lie inside it


@dataclass(eq=False)
class Nest:
    body: Body
    loops: list[Loop]  # one for each leaf axis that is no tile axis
    producers: list[Nest] = field(default_factory=list)
    consumers: list[Nest] = field(default_factory=list)

    @property
    def leaf(self) -> list[IterDomain]:
        return self.body.tensor.domain.leaf

    @cached_property
    def variables(self) -> list[Var]:
        """One for each leaf axis."""
        tiled = self.leaf[len(self.loops) :]
        tile = [TileVar.at(len(tiled) - 1 - place, axis.size) for place, axis in enumerate(tiled)]
        return [*(loop.variable for loop in self.loops), *tile]

    @cached_property
    def iteration(self) -> tuple[Coordinates, Predicate]:
        """The point that the current iteration visits, and whether the iteration is real."""
        return self.body.tensor.domain.to_logical([Index.of(v) for v in self.variables])

    @cached_property
    def element(self) -> tuple[Coordinates, Predicate]:
        """The element that the current iteration contributes to, and whether it exists."""
        pairs = zip(self.variables, self.leaf, strict=True)
        leaf = [Index() if axis.is_reduction else Index.of(v) for v, axis in pairs]
        point, real = self.body.tensor.domain.to_logical(leaf)
        return tuple(i for axis, i in enumerate(point) if axis not in self.body.reduced), real

    def kept_from(self, depth: int) -> list[Var]:
        """The variables from `depth` on that tell elements apart."""
        pairs = zip(self.variables[depth:], self.leaf[depth:], strict=True)
        return [variable for variable, axis in pairs if not axis.is_reduction]

    def depth_shared_with(self, other: Nest) -> int:
        pairs = zip(self.loops, other.loops, strict=False)
        return len(list(takewhile(lambda pair: pair[0] is pair[1], pairs)))

    @cached_property
    def storage_depth(self) -> int | None:
        """How many loops are around its results and all their readers. None if it has none."""
        return min(map(self.depth_shared_with, self.consumers), default=None)


def build_nests(fusion: Fusion, scheduled: Nests) -> list[Nest]:
    """Producers first."""
    held = {*fusion.inputs, *(t for root in scheduled.places for t in _siblings(root))}
    nests: dict[TensorView, Nest] = {}
    names = (f"i{number}" for number in range(1 << 30))

    def nest_of(tensor: TensorView) -> Nest:
        if tensor not in nests:
            place = scheduled.places[tensor]
            loops = nest_of(place.beside).loops[: place.depth] if place else []
            for axis in tensor.domain.leaf[len(loops) :]:
                if axis.parallel_type is not ParallelType.TILE:
                    is_grid = axis.parallel_type is ParallelType.GRID
                    loops.append(Loop(Var(next(names), axis.size), len(loops), is_grid))
            nests[tensor] = Nest(expand(tensor, held), loops)
        return nests[tensor]

    ordered = [nest_of(tensor) for tensor in sorted(scheduled.places, key=lambda t: t.position)]
    owner = {tensor: nest for nest in ordered for tensor in nest.body.tensors}
    for nest in ordered:
        for loop in nest.loops:
            loop.nests.append(nest)
        read = (read.tensor for read in nest.body.reads)
        nest.producers = list(dict.fromkeys(owner[t] for t in read if t in owner))
        for producer in nest.producers:
            producer.consumers.append(nest)
    return ordered


def _siblings(tensor: TensorView) -> Sequence[TensorView]:
    return tensor.definition.outputs if tensor.definition else ()


def children(nests: Sequence[Nest], depth: int) -> list[Loop | Nest]:
    """What a block at `depth` holds, given the nests inside it, in an order that can run."""
    child = {nest: nest.loops[depth] if depth < len(nest.loops) else nest for nest in nests}
    graph = nx.DiGraph()
    graph.add_nodes_from(child.values())
    graph.add_edges_from(
        (child[producer], child[nest])
        for nest in nests
        for producer in nest.producers
        if producer in child and child[producer] is not child[nest]
    )
    if not nx.is_directed_acyclic_graph(graph):
        raise FusionError("nests that share a loop each wait for a nest outside it")
    return list(nx.lexicographical_topological_sort(graph, list(graph).index))
