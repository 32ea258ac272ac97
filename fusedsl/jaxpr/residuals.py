"""Chooses the residuals that a forward pass saves for its backward pass, by a minimum cut.

    e = exp(x - top); y = e / total      saves x, top and total, and rematerializes e

Each value is either saved, at the price of its traffic, or recomputed from its operands. Among all
choices the cut takes the one that moves the fewest bytes, then the one whose backward pass reads
the fewest, then the one that repeats the fewest operations.
"""

import math
from collections.abc import Hashable, Sequence, Set

import networkx as nx
from jax.extend.core import Jaxpr, JaxprEqn, Var

from fusedsl.analysis.never_stored import find_followers
from fusedsl.frontend import equations
from fusedsl.frontend.equations import REDUCTIONS, VIEWS, elements, extents
from fusedsl.frontend.importer import ImportedJaxpr
from fusedsl.ir.dtypes import FLOATS
from fusedsl.ir.matmul import is_recomputed
from fusedsl.ir.nodes import XlaOp
from fusedsl.ir.operations import OPERATIONS
from fusedsl.machine.cost import CHEAP_OPERATIONS
from fusedsl.passes.short_sums import chains_in, find_pairs
from fusedsl.support import limits
from fusedsl_primitives import bytes_of, called_jaxpr, open_jaxpr, variables

_TABLE_READS = 8  # of each element, at least; so a table is small beside the arrays that it serves
_BACKWARD_GROWTH = 8  # operations of a backward Fusion, as a rule, for each forward equation

# One unit of each criterion outweighs any total of the next. Python's integers keep that exact.
_PER_BYTE_READ = 1 << 96
_PER_BYTE_MOVED = 1 << 192

_BACKWARD, _FORWARD = "backward", "forward"


def is_too_long(forward: Jaxpr) -> bool:
    """Tell whether either half may pass the limit and go to XLA, so that nothing may repeat."""
    return len(forward.eqns) > limits.FUSION_OPERATIONS // _BACKWARD_GROWTH


def choose_saved(placed: ImportedJaxpr, needed: Sequence[Var]) -> list[Var]:
    """Choose the residuals of a forward pass, from which `needed` is cheapest to rematerialize."""
    arrays = find_pairs(placed, through_matmuls=False)
    if arrays:  # Those that are stored anyway, as a result is, are cheaper to read than to repeat.
        arrays &= set().union(*chains_in(placed, find_pairs(placed)))
    pairs = {var for var, tensor in placed.tensors.items() if tensor in arrays}
    saved = _minimum_cut(placed, needed, pairs)
    # Once one array of pairs is saved, nothing is gained by unrolling the sums for the others.
    return saved if pairs.isdisjoint(saved) else _minimum_cut(placed, needed, set())


def find_tiled(placed: ImportedJaxpr) -> list[int]:
    """List the equations whose results follow from a matmul that kernels rematerialize."""
    followers = find_followers(placed.all_exprs)
    results = ([placed.tensors[var] for var in eqn.outvars] for eqn in placed.jaxpr.eqns)
    return [n for n, tensors in enumerate(results) if any(x in followers for x in tensors)]


def _minimum_cut(placed: ImportedJaxpr, needed: Sequence[Var], pairs: Set[Var]) -> list[Var]:
    forward, network = placed.jaxpr, _build_network(placed, needed, pairs)
    _, (backward_side, _) = nx.minimum_cut(network, _BACKWARD, _FORWARD)
    run_once = [eqn for index, eqn in enumerate(forward.eqns) if index not in backward_side]
    candidates = [*forward.invars, *(var for eqn in run_once for var in eqn.outvars)]
    return [var for var in candidates if var in backward_side]


def _build_network(placed: ImportedJaxpr, needed: Sequence[Var], pairs: Set[Var]) -> nx.DiGraph:
    """Build the flow network, of variables and of equations by index. Demand runs against data.

    A variable on the backward side of the cut is available there, and an equation there is
    repeated. An edge with no capacity cannot be cut.
    """
    forward = placed.jaxpr
    in_memory = {*forward.invars, *variables(forward.outvars)}
    network: nx.DiGraph = nx.DiGraph()
    network.add_nodes_from([_BACKWARD, _FORWARD])
    network.add_edges_from((_BACKWARD, var) for var in needed)

    def offer(var: Var, producer: Hashable) -> None:
        network.add_edge(var, producer, capacity=_price_of_saving(var, var in in_memory))

    for var in forward.invars:
        offer(var, _FORWARD)
    tables, tiled = _find_tables(forward) - pairs, _find_matmuls_and_draws(placed)
    tiled |= {n for n, eqn in enumerate(forward.eqns) if _makes_pairs(eqn, pairs)}
    tiled.update(placed.cheap_loops)
    once = _find_behind_results(forward) & placed.left.keys()  # XLA may round a repeat differently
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
            network.add_edge(index, _FORWARD, capacity=_count_operations(eqn))
            network.add_edges_from((index, operand) for operand in variables(eqn.invars))
    return network


def _makes_pairs(eqn: JaxprEqn, pairs: Set[Var]) -> bool:
    """Tell whether `eqn` is an outer product, or a reduction over the features of each pair."""
    return eqn.primitive.name in ("dot_general", *REDUCTIONS) and eqn.outvars[0] in pairs


def _find_behind_results(forward: Jaxpr) -> set[int]:
    """Find the equations behind the results. Others serve the derivative, as `2 * x` does."""
    needed, found = set(variables(forward.outvars)), set[int]()
    for index, eqn in reversed(list(enumerate(forward.eqns))):
        if eqn.effects or not needed.isdisjoint(eqn.outvars):
            found.add(index)
            needed.update(variables(eqn.invars))
    return found


def _find_matmuls_and_draws(placed: ImportedJaxpr) -> set[int]:
    """Find the rematerialized matmuls, and the random draws that go into their followers."""
    eqns = placed.jaxpr.eqns
    tiled, found = {var for n in find_tiled(placed) for var in eqns[n].outvars}, set[int]()
    for index, eqn in reversed(list(enumerate(eqns))):
        exprs = placed.exprs[index]
        if tiled.isdisjoint(eqn.outvars) or any(isinstance(expr, XlaOp) for expr in exprs):
            continue
        is_matmul = eqn.primitive.name == "dot_general" and any(map(is_recomputed, exprs))
        if is_matmul or (equations.is_random(eqn) and not eqn.effects):
            found.add(index)
        elif _is_recomputable(eqn):
            tiled.update(variables(eqn.invars))
    return found


def _find_tables(forward: Jaxpr) -> set[Var]:
    """Find the costly values that are broadcast, and that no reduction's kernel makes on the side.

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
    """Tell whether `eqn` is costly. Integers are mostly indices, which kernels see through."""
    is_float = getattr(eqn.outvars[0].aval, "dtype", None) in FLOATS
    return is_float and _cost_per_element(eqn) > CHEAP_OPERATIONS


def _is_recomputable(eqn: JaxprEqn) -> bool:
    """Tell whether `eqn` costs a few operations an element. All else runs once."""
    name = eqn.primitive.name
    # With `checkpoint_name` the user has pointed at a value to keep.
    if eqn.effects or name == "name":
        return False
    if equations.is_random(eqn):  # elementwise, but a mask is cheaper to save than to draw again
        return False
    if (body := called_jaxpr(eqn)) is not None:
        return all(map(_is_recomputable, open_jaxpr(body)[0].eqns))
    if name in REDUCTIONS:
        return elements(eqn.invars[0].aval) <= elements(eqn.outvars[0].aval)
    return equations.is_fusible(eqn)


def _price_of_saving(var: Var, is_in_memory: bool) -> int:
    read = bytes_of(var.aval)
    moved = read if is_in_memory else 2 * read
    # Nothing is free, or the cut would save empty arrays that the backward pass never reads.
    return moved * _PER_BYTE_MOVED + read * _PER_BYTE_READ + 1


def _count_operations(eqn: JaxprEqn) -> int:
    if eqn.primitive.name in VIEWS:
        return 1
    return 1 + _cost_per_element(eqn) * sum(elements(var.aval) for var in eqn.outvars)


def _cost_per_element(eqn: JaxprEqn) -> int:
    if eqn.primitive.name == "dot_general":
        (summed, _), _ = eqn.params["dimension_numbers"]
        return math.prod(extents(eqn.invars[0].aval)[axis] for axis in summed)
    return OPERATIONS[name].cost if (name := eqn.primitive.name) in OPERATIONS else 1
