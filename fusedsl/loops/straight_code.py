"""Finds straight code of many small operations, which a loop's kernel runs better than many others.

A chain of 4 by 4 matmuls is one call then, alone or for many systems in the lanes.
"""

from collections.abc import Iterator

import networkx as nx

from fusedsl.ir.control_flow import RegionOp
from fusedsl.ir.fusion import Expr, Fusion
from fusedsl.ir.nodes import OpaqueOp, ReductionOp
from fusedsl.loops.groups import Group, Grouper, largest_size
from fusedsl.loops.plan import SHORT_SUM, Strategy
from fusedsl.machine.facts import Execution, Target
from fusedsl.support import limits

_FEWEST_REDUCTIONS = 12  # in a row, of which each would end a kernel or a loop of XLA's
_LARGEST_SYSTEM = 256  # elements of a tensor, or terms of a reduction


def find_straight_code(fusion: Fusion, target: Target) -> Iterator[Group]:
    """Yield the groups, each of which can run as one call."""
    exprs = fusion.exprs()
    reductions = (x for x in exprs if isinstance(x, ReductionOp) and _is_small_for_each_system(x))
    if target.execution is not Execution.VECTOR_LOOPS or len([*reductions]) < _FEWEST_REDUCTIONS:
        return
    for members in _connected_parts(fusion):
        if _reductions_in_a_row(members) >= _FEWEST_REDUCTIONS:
            group = Grouper(fusion, target).cut_out(set(members))
            is_tiny = all(largest_size(expr) <= _LARGEST_SYSTEM for expr in members)
            if is_tiny or group.plan.strategy is Strategy.LANES:
                yield group


def _is_small_for_each_system(expr: Expr) -> bool:
    """Tell whether `expr` is tiny, or would be without one axis, along which it reduces nothing."""
    if isinstance(expr, OpaqueOp | RegionOp):
        return False
    if largest_size(expr) <= _LARGEST_SYSTEM:
        return True
    is_long = isinstance(expr, ReductionOp) and largest_size(expr) > SHORT_SUM * expr.output.size
    return not is_long and largest_size(expr) <= _LARGEST_SYSTEM * max(expr.output.sizes, default=1)


def _connected_parts(fusion: Fusion) -> Iterator[list[Expr]]:
    """Join the small expressions that come after equally many others, so that none lies between."""
    small = {expr for expr in fusion.exprs() if _is_small_for_each_system(expr)}
    earlier_effect = dict(zip(fusion.effects[1:], fusion.effects, strict=False))
    depths: dict[Expr, int] = {}
    graph: nx.Graph = nx.Graph()
    for expr in fusion.exprs():
        sources = [*filter(None, [earlier_effect.get(expr), *(x.definition for x in expr.inputs)])]
        depths[expr] = max((depths[x] + (x not in small) for x in sources), default=0)
        joined = (x for x in sources if {x, expr} <= small and depths[x] == depths[expr])
        graph.add_edges_from((source, expr) for source in joined)
    for part in nx.connected_components(graph):
        if len(part) <= limits.KERNEL_OPERATIONS:
            yield sorted(part, key=lambda expr: expr.position)


def _reductions_in_a_row(exprs: list[Expr]) -> int:
    counts: dict[Expr | None, int] = {}
    for expr in exprs:
        before = max((counts.get(operand.definition, 0) for operand in expr.inputs), default=0)
        counts[expr] = before + isinstance(expr, ReductionOp)
    return max(counts.values())
