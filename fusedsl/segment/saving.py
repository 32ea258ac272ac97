"""Choosing what a forward pass saves for its backward pass, by a minimum cut.

Each value is either saved, at the price of its traffic, or recomputed from its operands. Among all
choices the cut takes the one that moves the fewest bytes, then the one whose backward pass reads
the fewest, then the one that repeats the fewest operations.
"""

from collections.abc import Collection, Hashable, Sequence, Set

import networkx as nx
from jax.extend.core import Jaxpr, JaxprEqn, Var

from fusedsl import limits
from fusedsl.frontend.importer import is_accepted
from fusedsl.ir.operations import OPERATIONS
from fusedsl.segment.equations import (
    REDUCTIONS,
    VIEWS,
    bytes_of,
    elements,
    has_rules,
    is_arithmetic,
    is_large_product,
    is_random,
    made_in_tiles,
    makes_floats,
    matrices,
)
from fusedsl.segment.pairs import arrays_of_pairs
from fusedsl.segment.roots import REPEAT_UP_TO
from fusedsl.segment.tiled import in_tiles
from fusedsl_primitives import called_jaxpr, open_jaxpr, variables

_TABLE_READS = 8  # of each element, at least; so a table is small beside the arrays that it serves
_BACKWARD_GROWTH = 8  # operations of a backward Fusion, as a rule, for each forward equation

# One unit of each criterion outweighs any total of the next. Python's integers keep that exact.
_PER_BYTE_READ = 1 << 96
_PER_BYTE_MOVED = 1 << 192

_BACKWARD, _FORWARD = "backward", "forward"


def choose_saved(forward: Jaxpr, needed: Sequence[Var], left: Collection[int] = ()) -> list[Var]:
    """The variables of `forward` to save, from which `needed` can be recomputed most cheaply.

    XLA runs the equations at the positions in `left`. It may round a repeat differently.
    """
    if len(forward.eqns) > limits.FUSION_OPERATIONS // _BACKWARD_GROWTH:
        return list(needed)  # either half may be left to XLA
    in_kernels = {n for n, eqn in enumerate(forward.eqns) if n not in left and has_rules(eqn)}
    eqns = [forward.eqns[n] for n in sorted(in_kernels)]
    pairs = arrays_of_pairs(eqns, through_products=False)
    if pairs:  # Those that are stored anyway, as a result is, are cheaper to read than to repeat.
        pairs &= {var for n in in_tiles(forward, in_kernels) for var in forward.eqns[n].outvars}
    saved = _minimum_cut(forward, needed, left, pairs)
    # Once one array of pairs is saved, nothing is gained by unrolling the sums for the others.
    return saved if pairs.isdisjoint(saved) else _minimum_cut(forward, needed, left, set())


def _minimum_cut(
    forward: Jaxpr, needed: Sequence[Var], left: Collection[int], pairs: Set[Var]
) -> list[Var]:
    network = _network(forward, needed, left, pairs)
    _, (backward_side, _) = nx.minimum_cut(network, _BACKWARD, _FORWARD)
    run_once = [eqn for index, eqn in enumerate(forward.eqns) if index not in backward_side]
    candidates = [*forward.invars, *(var for eqn in run_once for var in eqn.outvars)]
    return [var for var in candidates if var in backward_side]


def _network(
    forward: Jaxpr, needed: Sequence[Var], left: Collection[int], pairs: Set[Var]
) -> nx.DiGraph:
    """Demand flows against the data. Nodes are variables, and equations by their index.

    A variable on the backward side of the cut is available there, and an equation there is
    repeated. An edge with no capacity cannot be cut.
    """
    in_memory = {*forward.invars, *variables(forward.outvars)}
    network: nx.DiGraph = nx.DiGraph()
    network.add_nodes_from([_BACKWARD, _FORWARD])
    network.add_edges_from((_BACKWARD, var) for var in needed)

    def offer(var: Var, producer: Hashable) -> None:
        network.add_edge(var, producer, capacity=_price_of_saving(var, var in in_memory))

    for var in forward.invars:
        offer(var, _FORWARD)
    tables, tiled = _tables(forward) - pairs, _products_and_draws(forward, left)
    tiled |= {n for n, eqn in enumerate(forward.eqns) if _makes_pairs(eqn, pairs)}
    once = _behind_results(forward).intersection(left)
    depths: dict[Var, int] = {}  # how many equations in a row could be repeated to make it
    for index, eqn in enumerate(forward.eqns):
        depth = 1 + max((depths.get(var, 0) for var in variables(eqn.invars)), default=0)
        repeatable = index in tiled or (_is_recomputable(eqn) and tables.isdisjoint(eqn.outvars))
        repeatable &= index not in once or eqn.primitive.name in VIEWS
        repeatable &= depth <= limits.RECOMPUTED_CHAIN  # the cut takes long over long paths
        for var in eqn.outvars:
            offer(var, index if repeatable else _FORWARD)
        if repeatable:
            depths.update(dict.fromkeys(eqn.outvars, depth))
            network.add_edge(index, _FORWARD, capacity=_operations(eqn))
            network.add_edges_from((index, operand) for operand in variables(eqn.invars))
    return network


def _makes_pairs(eqn: JaxprEqn, pairs: Set[Var]) -> bool:
    """Tells whether `eqn` is an outer product, or a reduction over the features of each pair."""
    return eqn.primitive.name in ("dot_general", *REDUCTIONS) and eqn.outvars[0] in pairs


def _behind_results(forward: Jaxpr) -> set[int]:
    """The other equations serve only the derivative, such as the `2 * x` of a square."""
    needed, found = set(variables(forward.outvars)), set[int]()
    for index, eqn in reversed(list(enumerate(forward.eqns))):
        if eqn.effects or not needed.isdisjoint(eqn.outvars):
            found.add(index)
            needed.update(variables(eqn.invars))
    return found


def _products_and_draws(forward: Jaxpr, left: Collection[int]) -> set[int]:
    """Large products, and the draws of random numbers that go into arrays made from them."""
    eqns = {index: eqn for index, eqn in enumerate(forward.eqns) if index not in left}
    tiled, found = made_in_tiles(eqns.values()), set[int]()
    for index, eqn in reversed(eqns.items()):
        if tiled.isdisjoint(eqn.outvars):
            continue
        if is_large_product(eqn) or (is_random(eqn) and not eqn.effects and is_accepted(eqn)):
            found.add(index)
        elif _is_recomputable(eqn):
            tiled.update(variables(eqn.invars))
    return found


def _tables(forward: Jaxpr) -> set[Var]:
    """Costly values that are broadcast, and that no reduction's kernel makes on the side.

    To repeat one takes a kernel of its own, which writes as many bytes as saving it does.
    """
    cheap, eqns = {*forward.invars}, []
    for eqn in forward.eqns:
        if _is_recomputable(eqn) and cheap.issuperset(variables(eqn.invars)):
            cheap.update(eqn.outvars)
            eqns.append(eqn)
    reach: dict[Var, int] = {}  # the size of the largest array that a value goes into
    for eqn in filter(_is_recomputable, reversed(forward.eqns)):
        largest = max((reach.get(var, elements(var.aval)) for var in eqn.outvars), default=0)
        for var in variables(eqn.invars):
            reach[var] = max(reach.get(var, elements(var.aval)), largest)
    costly = (var for eqn in eqns if _is_costly(eqn) for var in eqn.outvars)
    return {var for var in costly if 1 < elements(var.aval) <= reach.get(var, 0) / _TABLE_READS}


def _is_costly(eqn: JaxprEqn) -> bool:
    """Arithmetic on integers is mostly indices and masks, which a kernel has to see through."""
    return makes_floats(eqn) and _cost(eqn) > REPEAT_UP_TO


def _is_recomputable(eqn: JaxprEqn) -> bool:
    """Whether `eqn` costs a few operations an element. Anything else, or unknown, runs once."""
    name = eqn.primitive.name
    # With `checkpoint_name` the user has pointed at a value to keep.
    if eqn.effects or name == "name":
        return False
    if is_random(eqn):  # elementwise in form, but a mask is much cheaper to save than to draw again
        return False
    if (body := called_jaxpr(eqn)) is not None:
        return all(map(_is_recomputable, open_jaxpr(body)[0].eqns))
    if name in REDUCTIONS:
        return elements(eqn.invars[0].aval) <= elements(eqn.outvars[0].aval)
    return name in VIEWS or is_arithmetic(eqn)


def _price_of_saving(var: Var, is_in_memory: bool) -> int:
    read = bytes_of(var.aval)
    moved = read if is_in_memory else 2 * read
    # Nothing is free, or the cut would save empty arrays that the backward pass never reads.
    return moved * _PER_BYTE_MOVED + read * _PER_BYTE_READ + 1


def _operations(eqn: JaxprEqn) -> int:
    if eqn.primitive.name in VIEWS:
        return 1
    return 1 + _cost(eqn) * sum(elements(var.aval) for var in eqn.outvars)


def _cost(eqn: JaxprEqn) -> int:
    if eqn.primitive.name == "dot_general":
        return matrices(eqn).terms
    return OPERATIONS[name].cost if (name := eqn.primitive.name) in OPERATIONS else 1
