"""The loops of a scheduled Fusion: which nests share which, and in what order they run."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count, takewhile

import networkx as nx

from fusedsl.access.body import Body
from fusedsl.access.inlining import expand
from fusedsl.access.map_fusion import Window, window_read
from fusedsl.errors import FusionError
from fusedsl.ir.domain import ParallelType, TensorDomain
from fusedsl.ir.fusion import Fusion
from fusedsl.ir.index import Coordinates, Index, Var
from fusedsl.ir.predicate import Predicate
from fusedsl.ir.tensor import TensorView
from fusedsl.kernel.nodes import TileVar
from fusedsl.schedule.steps import Nests


@dataclass(eq=False)
class Loop:
    variable: Var
    depth: int  # how many loops are around it
    is_grid: bool
    nests: list[Nest] = field(default_factory=list)  # all that lie inside it


@dataclass(eq=False)
class Nest:
    body: Body
    domain: TensorDomain
    loops: list[Loop]  # those around its window, then one for each leaf axis outside the tile
    window: Window | None = None
    producers: list[Nest] = field(default_factory=list)
    consumers: list[Nest] = field(default_factory=list)

    @cached_property
    def borrowed(self) -> int:
        """How many of its loops are not of its own domain."""
        return len(self.loops) - sum(not axis.parallel_type.is_in_tile for axis in self.domain.leaf)

    @cached_property
    def variables(self) -> list[Var]:
        """Of its loops, then of its tile."""
        tiled = reversed(self.domain.leaf[len(self.loops) - self.borrowed :])
        tile = [
            TileVar.at(position, axis.size, axis.parallel_type is ParallelType.VECTORIZE)
            for position, axis in enumerate(tiled)
        ]
        return [*(loop.variable for loop in self.loops), *reversed(tile)]

    @cached_property
    def reduced(self) -> list[Var]:
        pairs = zip(self.variables[self.borrowed :], self.domain.leaf, strict=True)
        return [variable for variable, axis in pairs if axis.is_reduction]

    def _visited(self, leaf: Sequence[Index]) -> tuple[Coordinates, Predicate]:
        point, real = self.domain.to_logical(leaf[self.borrowed :])
        return (self.window.to_tensor(point) if self.window else point), real

    @cached_property
    def iteration(self) -> tuple[Coordinates, Predicate]:
        """The point that the current iteration visits, and whether the iteration is real."""
        return self._visited([Index.of(variable) for variable in self.variables])

    @cached_property
    def element(self) -> tuple[Coordinates, Predicate]:
        """The element that the current iteration contributes to, and whether it exists."""
        point, real = self._visited(
            [Index() if v in self.reduced else Index.of(v) for v in self.variables]
        )
        return tuple(i for axis, i in enumerate(point) if axis not in self.body.reduced), real

    def kept_from(self, depth: int) -> list[Var]:
        """The variables from `depth` on that tell elements apart."""
        return [variable for variable in self.variables[depth:] if variable not in self.reduced]

    def depth_shared_with(self, other: Nest) -> int:
        pairs = zip(self.loops, other.loops, strict=False)
        return len(list(takewhile(lambda pair: pair[0] is pair[1], pairs)))

    @cached_property
    def storage_depth(self) -> int | None:
        """How many loops are around its results and all their readers. None if it has none."""
        depth = min(map(self.depth_shared_with, self.consumers), default=None)
        if depth is not None and depth < self.borrowed:
            raise FusionError(
                f"{self.body.tensor.name} is read outside the loops it is computed in"
            )
        return depth


def build_nests(fusion: Fusion, scheduled: Nests) -> list[Nest]:
    """Producers first."""
    held = {*fusion.inputs, *(t for root in scheduled.places for t in _siblings(root))}
    bodies = {t: expand(t, held) for t in sorted(scheduled.places, key=lambda t: t.position)}
    nests: dict[TensorView, Nest] = {}
    names = (f"i{number}" for number in count())

    def nest_of(tensor: TensorView) -> Nest:
        if tensor not in nests:
            place, domain, window = scheduled.places[tensor], tensor.domain, None
            loops = nest_of(place.beside).loops[: place.depth] if place else []
            if place and place.is_windowed:
                readers = [nest_of(t) for t, body in bodies.items() if body.reads_of(tensor)]
                window = _window(tensor, readers, loops)
                domain = domain.resized(window.sizes)
            for axis in domain.leaf[0 if window else len(loops) :]:
                if not axis.parallel_type.is_in_tile:
                    is_grid = axis.parallel_type is ParallelType.GRID
                    loops.append(Loop(Var(next(names), axis.size), len(loops), is_grid))
            nests[tensor] = Nest(bodies[tensor], domain, loops, window)
        return nests[tensor]

    ordered = [nest_of(tensor) for tensor in reversed(bodies)][::-1]
    owner = {tensor: nest for nest in ordered for tensor in nest.body.tensors}
    for nest in ordered:
        for loop in nest.loops:
            loop.nests.append(nest)
        read = (read.tensor for read in nest.body.reads)
        nest.producers = list(dict.fromkeys(owner[t] for t in read if t in owner))
        for producer in nest.producers:
            producer.consumers.append(nest)
    return ordered


def _window(tensor: TensorView, readers: Sequence[Nest], around: Sequence[Loop]) -> Window:
    # A reader's idle lanes do not count, or each window would be a vector wider than the last.
    visits = [(r.body, r.window.points(r.body) if r.window else r.iteration[0]) for r in readers]
    return window_read(tensor, visits, {loop.variable for loop in around})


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
