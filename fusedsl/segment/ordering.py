"""A graph of kernels that stays in topological order while its nodes are joined.

The order bounds every search for a path, which would otherwise cross a whole model. It is kept as
in Pearce and Kelly, "A dynamic topological sort algorithm for directed acyclic graphs".
"""

from collections.abc import Callable, Iterable, Set

import networkx as nx

from fusedsl.ir.fusion import Expr, postorder

Group = frozenset[Expr]  # a node: the definitions of some materialized tensors
Step = Callable[[Group], Iterable[Group]]


class OrderedGraph:
    def __init__(self, graph: nx.DiGraph, key: Callable[[Group], int]) -> None:
        self.graph = graph
        self.rank = {n: r for r, n in enumerate(nx.lexicographical_topological_sort(graph, key))}

    def between(self, a: Group, b: Group) -> set[Group]:
        """Return the nodes on paths from either to the other."""
        first, last = sorted((a, b), key=self.rank.__getitem__)
        ranks = range(self.rank[first] + 1, self.rank[last])
        after = self._reached(first, self.graph.successors, ranks)
        return after and after & self._reached(last, self.graph.predecessors, ranks)

    def contract(self, parts: Set[Group], joined: Group) -> None:
        """Replace `parts` by one node. No path may leave them and come back."""
        graph, freed = self.graph, [self.rank.pop(part) for part in parts]
        edges = [(n, joined) for part in parts for n in graph.predecessors(part) if n not in parts]
        edges += [(joined, n) for part in parts for n in graph.successors(part) if n not in parts]
        graph.remove_nodes_from(parts)
        graph.add_node(joined)
        graph.add_edges_from(edges)

        ranks = range(min(freed), max(freed))
        before, after = (
            sorted(self._reached(joined, step, ranks), key=self.rank.__getitem__)
            for step in (graph.predecessors, graph.successors)
        )
        pool = sorted([*freed, *(self.rank[node] for node in (*before, *after))])
        self.rank.update(zip([*before, joined], pool, strict=False))
        self.rank.update(zip(reversed(after), reversed(pool), strict=False))

    def _reached(self, start: Group, step: Step, ranks: range) -> set[Group]:
        """Return the nodes to which `step` leads from `start`, without leaving `ranks`."""
        found = postorder([start], lambda node: [n for n in step(node) if self.rank[n] in ranks])
        return set(found) - {start}
