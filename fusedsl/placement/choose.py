"""Chooses, by the model of time, which parts of a Fusion XLA runs although kernels could.

All starts in kernels. Then each of these is priced both ways, and goes to XLA unless kernels pay:
each matmul, each connected region of what remains, and in a loop the whole body.

    gelu(x @ w + b)      ->      XLA: x @ w      kernel: gelu(_ + b)
"""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence, Set
from typing import NamedTuple

from jax.extend.core import Jaxpr

from fusedsl.errors import Refusal
from fusedsl.frontend.equations import VIEWS, elements
from fusedsl.frontend.importer import ImportedJaxpr, import_jaxpr
from fusedsl.ir.tensor import TensorView
from fusedsl.machine.cost import LEAST_SAVING
from fusedsl.machine.facts import Target
from fusedsl.passes.short_sums import chains_in, find_pairs
from fusedsl.placement import folding
from fusedsl.placement.graph import Graph, Kind, Node
from fusedsl.placement.loops import (
    LARGE_MATMUL,
    choose_loops,
    find_cheap_loops,
    straight_code_in,
    suits_a_loop_kernel,
)
from fusedsl.placement.prices import Estimate, Prices
from fusedsl_primitives import Loop, is_rematerialized, is_strict

# Kernels must be ahead by these shares, so that an error of the model seldom makes a loss.
_REGION_LEAD, _MATMUL_LEAD = 0.05, 0.15

_REMEDY = "strict=True makes a kernel anyway"
_LIBRARY = "a kernel is not expected to beat XLA's library by much"
_REGION = "a kernel is not expected to save much"
_WHOLE_LOOP = "XLA makes this loop one function if no kernel is in it"


class Setting(NamedTuple):
    target: Target
    strict: bool
    loop: Loop | None

    def loops_for_kernels(self, jaxpr: Jaxpr) -> set[int]:
        """Return the positions of the loops and branches that kernels run whole."""
        return choose_loops(jaxpr, self.target, self.strict, self.loop.trips if self.loop else 1)

    def left_to_xla(
        self, imported: ImportedJaxpr, whole: Collection[int] = ()
    ) -> dict[int, Refusal]:
        """Return the reason for each equation that is left to XLA by choice, by its position."""
        if self.strict or (
            self.loop and imported.opens_calls and suits_a_loop_kernel(imported, self.target)
        ):
            return {}
        return place(imported, self.target, self.loop, whole)

    def study(self, jaxpr: Jaxpr) -> ImportedJaxpr:
        """Import and place a jaxpr as the compiler later will, for a rewrite that must know."""
        imported = import_jaxpr(jaxpr, "studied", opens_calls=True)
        placed = imported.with_choices(self.left_to_xla(imported))
        return placed._replace(cheap_loops=find_cheap_loops(jaxpr, self.target))


def place(
    imported: ImportedJaxpr, target: Target, loop: Loop | None, whole: Collection[int] = ()
) -> dict[int, Refusal]:
    """Return the reason for each equation that is left to XLA by choice, by its position.

    Kernels run the loops at the positions `whole`, and so keep the work that touches those.
    """
    placer = _Placer(imported, target, loop)
    loops = {placer.graph.nodes[position] for position in whole}
    straight = {placer.graph.nodes[position] for position in straight_code_in(imported, target)}
    placer.graph.in_kernels |= loops
    bound = placer.pinned | loops
    placer.pinned = bound | straight
    for matmuls in placer.matmul_groups():
        placer.leave_unless_it_pays(matmuls, _LIBRARY, lead=0)  # its region is judged again
    for rule, reason in folding.RULES:
        for region in placer.graph.regions(placer.movable(rule(placer.graph))):
            placer.leave(region, reason, placer.prices.estimate(region))
    regions = list(placer.graph.regions(placer.graph.in_kernels))
    placer.prices.share_a_launch(regions)
    for region in regions:
        placer.leave_unless_it_pays(region, _REGION, _REGION_LEAD)
    placer.pinned = bound
    if loop is not None and placer.graph.in_kernels and not bound:
        estimate = placer.prices.estimate_whole_loop()
        if estimate and not pays(estimate, _REGION_LEAD, loop.trips):
            placer.leave(placer.movable(placer.graph.nodes), _WHOLE_LOOP, estimate)
    return placer.reasons


def pays(estimate: Estimate, lead: float, trips: int) -> bool:
    """Tell whether kernels are enough ahead, in something that runs `trips` times a call."""
    saving = estimate.in_xla - estimate.in_kernels
    return saving >= lead * estimate.in_xla and saving * trips >= LEAST_SAVING


class _Placer:
    def __init__(self, imported: ImportedJaxpr, target: Target, loop: Loop | None) -> None:
        self.graph = graph = Graph(imported, loop)
        self.prices, self.trips = Prices(graph, target), loop.trips if loop else 1
        self.reasons: dict[int, Refusal] = {}
        pairs = find_pairs(imported)
        # Matmuls are judged on their own too: one mask can join the chains of all layers.
        self.chains = chains_in(imported, set())
        all_chains = [*self.chains, *(chains_in(imported, pairs) if pairs else ())]
        never_stored = set().union(*all_chains)
        for var, node in graph.producer.items():
            node.is_never_stored = imported.tensors[var] in never_stored
        # Libraries are hard to beat at a large matmul, unless kernels spare its operand or result.
        large = (node for node in graph.nodes if _is_large_matmul(node))
        self.for_library = {node for node in large if not _touches(node, never_stored)}
        # Memory that grows with the square of the inputs is a loss that no time makes up for.
        vast = set().union(*(chain for chain in all_chains if not chain.isdisjoint(pairs)))
        self.pinned = {x for x in graph.in_kernels if _is_bound(x) or _touches(x, vast)}

    def matmul_groups(self) -> Iterator[list[Node]]:
        """Yield the matmuls around each chain that is never stored, and then each other one."""
        alone = [node for node in self.movable(self.graph.nodes) if node.matrices]
        for chain in self.chains:
            if group := [node for node in alone if _touches(node, chain)]:
                alone = [node for node in alone if node not in group]
                yield group
        yield from ([node] for node in alone if node.kind is Kind.MATMUL)

    def movable(self, nodes: Iterable[Node]) -> list[Node]:
        return [node for node in nodes if node in self.graph.in_kernels and node not in self.pinned]

    def leave_unless_it_pays(self, nodes: Sequence[Node], reason: str, lead: float) -> None:
        if self.pinned.isdisjoint(nodes):
            estimate = self.prices.estimate_with_residuals(nodes)
            lead = lead if self.for_library.isdisjoint(nodes) else _MATMUL_LEAD
            if not pays(estimate, lead, self.trips):
                self.leave(nodes, reason, estimate)

    def leave(self, nodes: Sequence[Node], reason: str, estimate: Estimate) -> None:
        in_kernels, in_xla = map(_in_words, estimate)
        times = f"an estimated {in_xla} in XLA and {in_kernels} in kernels"
        refusal = Refusal(f"{reason}: on {_shapes_of(nodes)}, {times}", _REMEDY)
        self.graph.in_kernels.difference_update(nodes)
        self.reasons.update(dict.fromkeys((node.position for node in nodes), refusal))


def _is_large_matmul(node: Node) -> bool:
    sizes = node.matrices
    return sizes is not None and sizes.reuses_both and math.prod(sizes) >= LARGE_MATMUL


def _is_bound(node: Node) -> bool:
    """Tell whether `node` must be in a kernel: as the user asks, or for another fusion's bits."""
    is_view = node.name in VIEWS  # which moves bits unchanged, on either side
    return is_strict(node.eqn) or (is_rematerialized(node.eqn) and not is_view)


def _touches(node: Node, arrays: Set[TensorView]) -> bool:
    return any(x in arrays for expr in node.exprs for x in (*expr.inputs, *expr.outputs))


def _shapes_of(nodes: Sequence[Node]) -> str:
    """Name the operands of a lone matmul, or else the largest array that `nodes` touch."""
    if len(nodes) == 1 and nodes[0].matrices:
        avals = [atom.aval for atom in nodes[0].eqn.invars]
    else:
        atoms = (x for node in nodes for x in (*node.eqn.invars, *node.eqn.outvars))
        avals = [max((atom.aval for atom in atoms), key=elements)]
    return " and ".join(f"{aval.dtype}{list(aval.shape)}" for aval in avals)  # type: ignore[attr-defined]


def _in_words(seconds: float) -> str:
    """Write a time with two digits, which is more than the model knows."""
    units = (1, "s"), (1e-3, "ms"), (1e-6, "us")
    scale, unit = next((x for x in units if seconds >= x[0]), (1e-9, "ns"))
    return f"{float(f'{seconds / scale:.2g}'):g} {unit}"
