"""Large products and arrays of pairs that kernels take from XLA, as they need not store them."""

from collections.abc import Collection, Iterator

import networkx as nx
from jax.extend.core import Jaxpr, JaxprEqn, Var

from fusedsl.frontend.importer import is_accepted
from fusedsl.segment.equations import (
    FOLDS,
    SLICES,
    SMALLEST,
    elements,
    extents,
    is_in_step,
    made_in_tiles,
)
from fusedsl.segment.pairs import arrays_of_pairs
from fusedsl_primitives import variables


def in_tiles(jaxpr: Jaxpr, fused: Collection[int]) -> set[int]:
    """The positions of such products, of what follows at their size, and of what consumes that.

    Kernels could run the equations at the positions in `fused`.
    """
    eqns = [eqn for place, eqn in enumerate(jaxpr.eqns) if place in fused]
    products, pairs = made_in_tiles(eqns), arrays_of_pairs(eqns)
    results, found = set(variables(jaxpr.outvars)), set[int]()
    # Products are judged on their own too: one mask can join the chains of all layers.
    for arrays, places in (*_chains(jaxpr, products), *_chains(jaxpr, products | pairs)):
        is_consumed = all(n in fused and _stores_none(jaxpr.eqns[n], arrays) for n in places)
        pays = max(elements(var.aval) for var in arrays) >= SMALLEST
        if is_consumed and pays and results.isdisjoint(arrays):
            found |= places
    return found


def _chains(jaxpr: Jaxpr, tiled: set[Var]) -> Iterator[tuple[set[Var], set[int]]]:
    """Arrays that meet, and the equations that make or read them."""
    graph: nx.Graph = nx.Graph()
    for place, eqn in enumerate(jaxpr.eqns if tiled else ()):
        touched = tiled.intersection(variables([*eqn.invars, *eqn.outvars]))
        graph.add_edges_from((place, var) for var in touched)
    for nodes in nx.connected_components(graph):
        yield nodes & tiled, nodes - tiled


def _stores_none(eqn: JaxprEqn, arrays: set[Var]) -> bool:
    read = [var for var in variables(eqn.invars) if var in arrays]
    if not read:  # it starts the chain
        return True
    size, name = min(elements(var.aval) for var in read), eqn.primitive.name
    made = max((elements(var.aval) for var in eqn.outvars), default=0)
    if name == "dot_general":
        return made < size and is_accepted(eqn)
    if name in SLICES:  # one element of each row: see passes/picks.py
        box = eqn.params.get("slice_sizes", extents(eqn.outvars[0].aval))
        axes = zip(box, extents(eqn.invars[0].aval), strict=True)
        return read == eqn.invars[:1] and any(n == 1 and made * row == size for n, row in axes)
    return name in FOLDS or (is_in_step(eqn) and (made < size or arrays.issuperset(eqn.outvars)))
