"""Chooses which tensors of a body are stored, and in what order they are computed.

    e = exp(x); y = e / sum(e) + 1      stores e, the sum and y; the division is inlined

A stage that may overwrite an array runs as late as it can, so that other readers are done by then.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence, Set
from typing import NamedTuple

import networkx as nx

from fusedsl.ir.control_flow import RegionOp
from fusedsl.ir.dtypes import INTEGERS
from fusedsl.ir.fusion import Expr, Fusion, exprs_behind
from fusedsl.ir.nodes import ElementwiseOp, ReductionOp, ViewOp, is_view
from fusedsl.ir.tensor import TensorView
from fusedsl.ir.views import DynamicSlice, Gather, Reshape, Slice
from fusedsl.loops.independence import is_free

# An expression whose results are stored, or the position of an output that is copied out.
Stage = Expr | int
Path = Hashable  # how a stage reaches a tensor
SAME_ELEMENT: Path = ()
_REPEATED: Path = "repeated"
_MOST_RESHAPES = 3
_WINDOW_SHARE = 1 / 4  # of an array, up to which a slice is copied so that the array may change


class Stages(NamedTuple):
    order: Sequence[Stage]
    stored: Set[TensorView]  # inputs too
    # A region and an update in place reach their own operands by the paths 0, 1 and so on.
    reads: dict[Stage, dict[TensorView, set[Path]]]


class Roles(NamedTuple):
    """What the region around a body makes of its parts."""

    kept: range  # the positions of the outputs that are put in their places only at the end
    steady: Set[TensorView]  # the inputs that nothing overwrites
    in_place: Set[Expr]  # the updates that write only their boxes
    has_test: bool  # as its first output, which has to be known before all else


def choose_stages(fusion: Fusion, roles: Roles) -> Stages:
    exprs, in_place = fusion.exprs(), roles.in_place
    copied = [n for n in range(len(fusion.outputs)) if n not in roles.kept]
    stored = {*fusion.inputs, *_must_be_stored(fusion, roles), *_cuts_for_indices(exprs)}
    readers: dict[TensorView, set[tuple[Stage, Path]]] = defaultdict(set)
    for position in copied:
        readers[fusion.outputs[position]].add((position, 0))
    for expr in reversed(exprs):
        own = readers[expr.outputs[0]] if expr.outputs else set()
        if not is_free(expr) and not _is_read_once(own):
            stored.update(expr.outputs)
        is_stage = not stored.isdisjoint(expr.outputs)
        for position, operand in enumerate(expr.inputs):
            if isinstance(expr, RegionOp) or expr in in_place:
                readers[operand].add((expr, position))
            else:
                ways = {(expr, SAME_ELEMENT)} if is_stage else own
                readers[operand] |= {(x, _extend(path, expr, operand)) for x, path in ways}
    reads: dict[Stage, dict[TensorView, set[Path]]] = defaultdict(lambda: defaultdict(set))
    for tensor in sorted(stored, key=lambda tensor: tensor.position):
        for stage, path in readers[tensor]:
            reads[stage][tensor].add(path)
    stages: list[Stage] = [
        *(expr for expr in exprs if not stored.isdisjoint(expr.outputs)),
        *copied,
    ]
    return Stages(_in_order(fusion, stages, reads, roles), stored, reads)


def _must_be_stored(fusion: Fusion, roles: Roles) -> set[TensorView]:
    in_place, steady = roles.in_place, set(roles.steady)
    steady.update(x.output for x in fusion.exprs() if is_free(x) and steady.issuperset(x.inputs))
    found = {fusion.outputs[position] for position in roles.kept}
    changing = {update.inputs[0] for update in in_place}
    found = (found | {update.inputs[1] for update in in_place}) - steady
    for expr in fusion.exprs():
        is_slice = is_view(expr, Slice | DynamicSlice | Gather)
        is_window = is_slice and expr.output.size <= _WINDOW_SHARE * expr.inputs[0].size
        is_changing = is_window and expr.inputs[0] in changing and expr.output not in steady
        is_looked_up = is_slice and len(expr.inputs) > 1
        # An integer may be the next index, and lookups within lookups are limited.
        if is_changing or (
            is_looked_up and (expr.output.size == 1 or expr.output.dtype in INTEGERS)
        ):
            found.add(expr.output)
        elif isinstance(expr, RegionOp | ReductionOp) or expr in in_place:
            found.update(expr.outputs)
    return found


def _cuts_for_indices(exprs: Sequence[Expr]) -> Iterator[TensorView]:
    """Yield a tensor after every few reshapes in a row, since each may double an index's terms."""
    counts: dict[TensorView, int] = {}
    for expr in (expr for expr in exprs if isinstance(expr, ElementwiseOp | ViewOp)):
        count = max((counts.get(operand, 0) for operand in expr.inputs), default=0)
        if is_view(expr, Reshape):
            before, after = ([n for n in x.shape if n != 1] for x in (*expr.inputs, expr.output))
            count += before != after
        if count < _MOST_RESHAPES:
            counts[expr.output] = count
        else:
            yield expr.output


def _is_read_once(readers: Set[tuple[Stage, Path]]) -> bool:
    """Tell whether one plain stage needs each element, at most once."""
    if len(readers) != 1:
        return False
    [(stage, path)] = readers
    return isinstance(stage, Expr) and not isinstance(stage, RegionOp) and path != _REPEATED


def _extend(path: Path, expr: Expr, operand: TensorView) -> Path:
    if isinstance(expr, ElementwiseOp) or path == _REPEATED:
        return path
    # A hash, since a chain of views can be thousands long.
    return _REPEATED if expr.output.size >= 2 * operand.size else (hash((expr.position, path)),)


def _in_order(
    fusion: Fusion,
    stages: Sequence[Stage],
    reads: dict[Stage, dict[TensorView, set[Path]]],
    roles: Roles,
) -> list[Stage]:
    kept, _, in_place, has_test = roles
    graph: nx.DiGraph = nx.empty_graph(stages, nx.DiGraph)
    graph.add_edges_from((x.definition, s) for s in stages for x in reads[s] if x.definition)
    last = fusion.outputs[0].definition if has_test else None
    early: set[Stage] = {0, *exprs_behind([last] if last else [])} if has_test else set()
    overwriting = {fusion.outputs[position].definition for position in kept} | set(in_place)
    places = {stage: place for place, stage in enumerate(stages)}

    def priority(stage: Stage) -> tuple[bool, bool, int]:
        return (
            stage not in early,
            stage in overwriting or isinstance(stage, RegionOp),
            places[stage],
        )

    return list(nx.lexicographical_topological_sort(graph, priority))
