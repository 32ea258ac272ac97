"""The loops of a scheduled Fusion: which nests share which, and in what order they run."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, reduce

import networkx as nx

from fusedsl.analysis.body import Body
from fusedsl.analysis.regions import Region
from fusedsl.errors import FusionError
from fusedsl.ir.domain import ParallelType, TensorDomain
from fusedsl.ir.index import ALWAYS, Coordinates, Index, Predicate, Var
from fusedsl.kernel.nodes import TileVar


@dataclass(eq=False)
class Loop:
    variable: Var
    depth: int  # how many loops are around it
    is_grid: bool
    nests: list[Nest] = field(default_factory=list)  # all that lie inside it


@dataclass(eq=False)
class Nest:
    """One stage of a kernel with the loops around it, which it may share with other nests."""

    body: Body
    domain: TensorDomain
    loops: list[Loop]  # those around its window, then one for each leaf axis outside the tile
    window: Region | None = None
    producers: list[Nest] = field(default_factory=list)
    consumers: list[Nest] = field(default_factory=list)

    @cached_property
    def borrowed(self) -> int:
        """Return how many of its loops are not of its own domain."""
        return len(self.loops) - sum(not axis.parallel_type.is_in_tile for axis in self.domain.leaf)

    @property
    def grid(self) -> tuple[Var, ...]:
        return tuple(loop.variable for loop in self.loops if loop.is_grid)

    @cached_property
    def tile(self) -> list[TileVar]:
        """Return its tile variables, the outermost first."""
        axes = self.domain.leaf[len(self.loops) - self.borrowed :]
        return [
            TileVar.at(len(axes) - 1 - n, axis.size, axis.parallel_type is ParallelType.VECTORIZE)
            for n, axis in enumerate(axes)
        ]

    @cached_property
    def variables(self) -> list[Var]:
        return [*(loop.variable for loop in self.loops), *self.tile]

    @cached_property
    def reduced(self) -> list[Var]:
        pairs = zip(self.variables[self.borrowed :], self.domain.leaf, strict=True)
        return [variable for variable, axis in pairs if axis.is_reduction]

    @property
    def multiplies_tiles(self) -> bool:
        if self.body.reduction is None or not self.body.reduction.monoid.sides:
            return False
        return sum(v.extent > 1 for v in self.tile) > 2 and not any(v.is_vector for v in self.tile)

    def _visited(self, leaf: Sequence[Index]) -> tuple[Coordinates, Predicate]:
        point, real = self.domain.to_logical(leaf[self.borrowed :])
        return (self.window.to_tensor(point) if self.window else point), real

    @cached_property
    def iteration(self) -> tuple[Coordinates, Predicate]:
        """Return the point that an iteration visits, and the condition that it is not masked."""
        return self._visited([Index.of(variable) for variable in self.variables])

    @cached_property
    def element(self) -> tuple[Coordinates, Predicate]:
        """Return the element that an iteration contributes to, and the condition that it exists."""
        leaf = [Index() if v in self.reduced else Index.of(v) for v in self.variables]
        point, real = self._visited(leaf)
        return tuple(i for axis, i in enumerate(point) if axis not in self.body.reduced), real

    def in_loops(self, index: Index, stepwise: bool = False) -> tuple[Index, Predicate]:
        """Write an index of the body in terms of the loops, with the condition that it is valid.

        Divisions are simplified after each transform, while their ranges are still exact: masked
        iterations would keep them from cancelling. A masked iteration may then stand for another
        point than in a linear index, unless that is placed `stepwise` too.
        """
        if (index.is_linear and not stepwise) or self.window:
            at = dict(zip(self.body.variables, self.iteration[0], strict=True))
            ranges = (Predicate.within(at[v], v.extent) for v in at if v in index.leaves)
            return index.substitute(at), reduce(Predicate.__and__, ranges, ALWAYS)
        safe = ALWAYS
        for values, real in self._substitutions:
            is_used = not (index.leaves | safe.leaves).isdisjoint(values)
            index = index.substitute(values)
            safe = safe.substitute(values) & (real if is_used else ALWAYS)
        return index, safe

    @cached_property
    def _substitutions(self) -> list[tuple[dict[Var, Index], Predicate]]:
        named = dict(zip(self.domain.logical, self.body.variables, strict=True))
        made = (axis for transform in self.domain.transforms for axis in transform.results)
        named |= {axis: Var(f"axis_{axis.name}", axis.size) for axis in made}
        steps = []
        for transform in self.domain.transforms:
            at = {axis: Index.of(named[axis]) for axis in transform.results}
            real = transform.backward(at)
            steps.append(({named[axis]: at[axis] for axis in transform.sources}, real))
        pairs = zip(self.domain.leaf, self.variables, strict=True)
        return [*steps, ({named[axis]: Index.of(variable) for axis, variable in pairs}, ALWAYS)]

    def kept_from(self, depth: int) -> list[Var]:
        """Return the variables from `depth` on that tell elements apart."""
        return [variable for variable in self.variables[depth:] if variable not in self.reduced]

    def depth_shared_with(self, other: Nest) -> int:
        return sum(loop in other.loops for loop in self.loops)

    @cached_property
    def storage_depth(self) -> int | None:
        """Return how many loops are around both it and all its readers, or None if it has none."""
        depth = min(map(self.depth_shared_with, self.consumers), default=None)
        if depth is not None and depth < self.borrowed:
            name = self.body.tensor.name
            raise FusionError(f"{name} is read outside the loops it is computed in")
        return depth


def children(nests: Sequence[Nest], depth: int) -> list[Loop | Nest]:
    """Return what the block at `depth` around `nests` holds, producers before consumers."""
    child = {nest: nest.loops[depth] if depth < len(nest.loops) else nest for nest in nests}
    graph = nx.DiGraph()
    graph.add_nodes_from(child.values())
    edges = ((child[x], child[nest]) for nest in nests for x in nest.producers if x in child)
    graph.add_edges_from((before, after) for before, after in edges if before is not after)
    if not nx.is_directed_acyclic_graph(graph):
        raise FusionError("nests that share a loop each wait for a nest outside it")
    return list(nx.lexicographical_topological_sort(graph, list(graph).index))
