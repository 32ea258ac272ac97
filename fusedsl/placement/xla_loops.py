"""Predicts the loops that XLA makes of some equations. Each makes one array.

    y = exp(x); total = y.sum(-1); z = y / total * 2      ->      [exp]  [sum]  [div, mul]

It repeats what is cheap in each loop that reads it, and stores what is costly and shared. On a GPU
it also joins loops that read the same array. It makes one kernel of some normalizations there too,
which is not predicted: they go to kernels, which move no more bytes.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence, Set

import networkx as nx
from jax.extend.core import Var

from fusedsl.frontend.equations import LAPACK_CALLS, SAME_BYTES, VIEWS, elements, is_arithmetic
from fusedsl.ir.fusion import postorder
from fusedsl.machine.cost import Work, total_work
from fusedsl.machine.facts import Target
from fusedsl.placement.graph import Graph, Kind, Node
from fusedsl.placement.sides import count_arithmetic, xla_side
from fusedsl_primitives import bytes_of

_LARGEST_INLINE_MATMUL = 64  # multiply-adds. XLA calls a library for more.


class XlaLoops:
    def __init__(self, graph: Graph, target: Target) -> None:
        self.graph, self.target, self.side = graph, target, xla_side(target)

    def works(self, nodes: Sequence[Node], spared: Set[Var] = frozenset()) -> Iterator[Work]:
        """Yield the work of each loop. The `spared` values are neither read nor written."""
        fused = self._fuse(nodes).items()
        loops = {root: own for root, own in fused if root.name not in SAME_BYTES or len(own) > 1}
        for roots in self._siblings(loops) if self.side.joins_siblings else ([x] for x in loops):
            members = dict.fromkeys(node for root in roots for node in loops[root])
            yield self._work(roots, list(members), spared)

    def fuses(self, var: Var) -> bool:
        """Tell whether XLA, if it had the producer and all readers of `var`, would not store it."""
        graph = self.graph
        producer, readers = graph.producer.get(var), graph.readers[var]
        if producer is None:
            return var in graph.sliced and all(self._inlines(var, node) for node in readers)
        if var in graph.stacked:  # it is made where it is stacked
            return producer.kind is Kind.FUSIBLE and not readers
        if producer.kind is not Kind.FUSIBLE or producer.name in SAME_BYTES or graph.is_result(var):
            return False
        return all(self._inlines(var, reader) for reader in readers)

    def kept_by_library(self, var: Var, nodes: Sequence[Node]) -> list[Var]:
        """List what XLA's library never stores, if it has `nodes` too, which read its result `var`.

        That is `var`, if all that follows is cheap. If that ends in a reduction, the library also
        keeps in cache the chain of matmuls and cheap operations before `var`.
        """
        graph = self.graph

        def is_in_chain(value: Var) -> bool:
            source = graph.producer.get(value)
            if source is None or source in graph.in_kernels or len(graph.readers[value]) > 1:
                return False
            return source.kind is Kind.MATMUL or _is_light(source)

        if not _is_epilogue(graph.producer.get(var), nodes):
            return []
        if not any(map(self._is_library_reduction, nodes)):
            return [var]
        return postorder([var], lambda x: list(filter(is_in_chain, graph.producer[x].operands)))

    def is_inline(self, node: Node) -> bool:
        """Tell whether XLA needs no library for `node`, which would split a loop's function."""
        if node.kind is Kind.MATMUL:
            return node.matrices is not None and math.prod(node.matrices) <= _LARGEST_INLINE_MATMUL
        if node.kind in (Kind.CALL, Kind.UPDATE):
            return not node.is_refused and node.name not in LAPACK_CALLS
        return not self._is_library_reduction(node)

    def _inlines(self, var: Var, reader: Node) -> bool:
        if reader.kind is Kind.MATMUL:
            return var in self.graph.producer and self.graph.producer[var].name == "transpose"
        if reader.kind is Kind.UPDATE:  # a scatter by indices from data reads from memory
            return reader.has_kernel and var is not reader.eqn.invars[0]
        return reader.kind is not Kind.CALL and not self._is_library_reduction(reader)

    def _is_library_reduction(self, node: Node) -> bool:
        terms = max((elements(var.aval) for var in node.operands), default=0)
        return node.kind is Kind.REDUCTION and terms >= self.side.least_vector_reduction

    def _fuse(self, nodes: Sequence[Node]) -> dict[Node, list[Node]]:
        """Return the members of each loop, by the node whose result it stores."""
        inside, graph, side = set(nodes), self.graph, self.side
        roots: dict[Node, set[Node]] = {}  # of the loops that each node is computed in
        loops: dict[Node, list[Node]] = defaultdict(list)
        for node in reversed(nodes):
            readers = graph.successors(node)
            shared = set[Node]().union(*(roots.get(reader, ()) for reader in readers))
            is_fused = node.name in VIEWS or all(map(self.fuses, node.eqn.outvars))
            is_fused &= node.kind is Kind.FUSIBLE and bool(readers) and inside.issuperset(readers)
            is_broadcast = any(reader.size > node.size for reader in readers)
            costly = 0 if is_broadcast else side.costly_repeats
            most = side.cheap_repeats if node.is_cheap else costly
            roots[node] = shared if is_fused and len(shared) <= most else {node}
            for root in roots[node]:
                loops[root].append(node)
        for matmul in [root for root in loops if root.kind is Kind.MATMUL]:
            match [root for reader in graph.successors(matmul) for root in roots.get(reader, ())]:
                case [root] if root in loops and _is_epilogue(matmul, loops[root]):
                    loops[root] += loops.pop(matmul)
        return loops

    def _siblings(self, loops: Mapping[Node, Sequence[Node]]) -> Iterator[list[Node]]:
        """Group the loops that read one array of their own size, and do not wait for each other."""
        graph, depths = self.graph, dict[Node, int]()
        sharing: nx.Graph = nx.empty_graph(loops)
        first: dict[tuple[Var, int], Node] = {}
        for root in sorted(loops, key=lambda node: node.position):
            made = {var for node in loops[root] for var in node.eqn.outvars}
            read = {var for node in loops[root] for var in node.operands} - made
            sources = (graph.producer[var] for var in read if var in graph.producer)
            depths[root] = 1 + max((depths.get(source, 0) for source in sources), default=0)
            if all(node.kind in (Kind.FUSIBLE, Kind.REDUCTION) for node in loops[root]):
                size = max(node.size for node in loops[root])
                for var in (var for var in read if elements(var.aval) >= size):
                    sharing.add_edge(root, first.setdefault((var, depths[root]), root))
        for group in nx.connected_components(sharing):
            yield sorted(group, key=lambda node: node.position)

    def _work(self, roots: Sequence[Node], members: Sequence[Node], spared: Set[Var]) -> Work:
        read = {var for node in members for var in node.operands} - spared
        results = (var for root in roots for var in root.eqn.outvars)
        written = sum(bytes_of(var.aval) for var in results if var not in spared)
        if (root := roots[0]).kind is Kind.UPDATE:  # of a box in place, which takes no arithmetic
            copies = self.side.copies_for_updates if root.name.startswith("scatter") else 0
            written = 2 * (bytes_of(root.update.aval) + copies * written)
            read -= set(root.operands[:1])
        moved = self.graph.bytes_read(members, read) + written
        if moved >= (self.target.streaming_bytes or math.inf):
            moved += written  # XLA's stores first read each line, and a kernel's skip the cache
        counted = [x for x in members if x.kind is not Kind.UPDATE]
        if any(x.kind is Kind.MATMUL for x in members):  # a library reads operands in either order
            counted = [x for x in counted if x.name != "transpose"]
        arithmetic = (count_arithmetic(x, self.side, self.target) for x in counted)
        return total_work([Work(moved), *arithmetic])


def _is_epilogue(producer: Node | None, nodes: Sequence[Node]) -> bool:
    """Tell whether XLA's library, with the matmul `producer`, would do all that is large here."""
    if producer is None or producer.kind is not Kind.MATMUL:
        return False
    large = [node for node in nodes if node.size >= producer.size or node.kind is Kind.MATMUL]
    return bool(large) and all(map(_is_light, large))


def _is_light(node: Node) -> bool:
    """Tell whether XLA's library can do `node` in the same call as a matmul or a reduction."""
    return node.is_cheap and is_arithmetic(node.eqn)
