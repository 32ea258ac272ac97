"""Rules for the equations that XLA folds into its own neighbours, where a kernel would copy."""

from collections.abc import Callable, Container, Iterable

import numpy as np
from jax.extend.core import Literal, Var

from fusedsl.frontend.equations import SAME_BYTES, SLICES, VIEWS, elements
from fusedsl.machine.cost import LEAST_COPY
from fusedsl.placement.graph import Graph, Kind, Node

_WINDOW_SHARE = 1 / 4  # of an array, up to which an update or a slice is of a window


def _window_updates(graph: Graph) -> list[Node]:
    """Find the updates of a window of an array in memory, and the slices of the same array.

    A kernel that still read the old array after the update would make XLA copy all of it.
    """
    updates: list[Node] = []
    rewritten: set[Var] = set()  # a kernel writes all of these anyway, and can update them too
    for node in graph.nodes:
        is_in_memory = rewritten.isdisjoint(node.operands[:1])
        if is_in_memory and _updates_window(node):
            updates.append(node)
        elif node in graph.in_kernels and not (is_in_memory and node.name in SAME_BYTES):
            rewritten.update(node.eqn.outvars)
    arrays = [var for node in updates for var in (*node.operands[:1], *node.eqn.outvars)]
    slices = [node for var in arrays for node in graph.readers[var] if node.name in SLICES]
    return updates + [node for node in slices if _is_window(node.eqn.outvars[0], node)]


def _updates_window(node: Node) -> bool:
    # One index for each row is a comparison with an iota, and no window: see the import rule.
    numbers = node.eqn.params.get("dimension_numbers")
    is_by_rows = bool(getattr(numbers, "operand_batching_dims", ()))
    return node.kind is Kind.UPDATE and not is_by_rows and _is_window(node.update, node)


def _is_window(part: Var, node: Node) -> bool:
    whole = elements(node.eqn.invars[0].aval)
    return whole >= LEAST_COPY and elements(part.aval) <= _WINDOW_SHARE * whole


def _sums_with_scatters(graph: Graph) -> list[Node]:
    """Find each `y + zeros.at[i].add(x)`, which XLA makes `y.at[i].add(x)`."""

    def scatters_into_zeros(var: Var) -> bool:
        node = graph.producer.get(var)
        if node is None or node in graph.in_kernels or node.name != "scatter-add":
            return False
        is_only_added = len(graph.readers[var]) == 1 and var not in graph.results
        return is_only_added and any(_makes_zeros(graph.producer.get(x)) for x in node.operands[:1])

    sums = (node for node in graph.nodes if node.name in ("add", "add_any"))
    return [node for node in sums if any(map(scatters_into_zeros, node.operands))]


def _makes_zeros(node: Node | None) -> bool:
    fill = node.eqn.invars[0] if node and node.name == "broadcast_in_dim" else None
    return isinstance(fill, Literal) and not np.any(fill.val)


def _views_for_xla(graph: Graph) -> list[Node]:
    """Find the views of what is in memory anyway that only XLA reads, and reads in place."""
    views = [node for node in graph.nodes if node in graph.in_kernels and node.name in VIEWS]
    only_for_xla: set[Node] = set()
    for node in reversed(views):
        readers = graph.successors(node)
        if readers and all(x in only_for_xla or _reads_in_place(x, node, graph) for x in readers):
            only_for_xla.add(node)
    found: dict[Node, None] = {}

    def is_in_memory(var: Var) -> bool:
        ends = [graph.producer.get(var), *graph.readers[var]]
        return var in graph.results or any(x in found or x not in graph.in_kernels for x in ends)

    for node in views:
        is_free = node in only_for_xla and all(map(is_in_memory, node.operands))
        if is_free or _transposes_matmul(node, graph, found):
            found[node] = None
    return list(found)


def _reads_in_place(reader: Node, view: Node, graph: Graph) -> bool:
    """Tell whether XLA runs `reader`, and needs no transposed copy for it, as a loop would."""
    needs_copy = reader.kind is Kind.CALL and view.name == "transpose"
    return reader not in graph.in_kernels and not needs_copy


def _transposes_matmul(node: Node, graph: Graph, folded: Container[Node]) -> bool:
    """Tell whether XLA swaps the operands of its matmul instead, as for a weight's gradient.

    The gradient of a matrix that was transposed for its matmul is transposed twice.
    """
    if node.name != "transpose" or len(node.eqn.params["permutation"]) != 2:
        return False
    source = graph.producer.get(node.operands[0]) if node.operands else None
    if source is not None and source in folded and source.name == "transpose" and source.operands:
        source = graph.producer.get(source.operands[0])
    return source is not None and source.name == "dot_general" and source not in graph.in_kernels


_FOLDED = "XLA folds it into the operation next to it"
RULES: list[tuple[Callable[[Graph], Iterable[Node]], str]] = [
    (_window_updates, "XLA updates a window in place, where a kernel may make it copy the array"),
    (_sums_with_scatters, _FOLDED),
    (_views_for_xla, _FOLDED),
]
