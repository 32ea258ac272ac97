"""Finds the masks on indices that keep an element from adding anything to its reduction.

    sum over j of exp(where(j <= i, q @ k.T, -inf) + slope * (j - i) - row_max)   ->   i - j >= 0

For each condition on indices in a loop body, value ranges are followed through the body with that
condition false. Here they give `exp(-inf) = 0`, which a sum ignores. They also give NaN, but a NaN
in a hidden tile need not spread (docs/contractions.md), unless its whole row is hidden.

Libraries mask with a very low finite number, the fill, and not with -inf. That hides an element
only if the maximum of its row is far above the fill. So this is first assumed, and then checked:
each row must have a visible element, and no visible score may be able to fall as low as a fill.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from fusedsl.analysis.body import Body, Choose, Compute, Constant, Coordinate, Node, Read
from fusedsl.analysis.relations import reaches_all
from fusedsl.ir.dtypes import BOOL
from fusedsl.ir.index import ALWAYS, NEVER, Index, Predicate, Var
from fusedsl.ir.matmul import is_matmul
from fusedsl.ir.value_ranges import Range, result_range

Ranges = Mapping[Node, Range]
# Gives the range in which a node takes one of its operands, from the ranges that are known so far.
OperandRule = Callable[[Node, Node, Ranges], Range]

LOWEST_SCORE = -1e24  # anything lower is a fill: -1e30 still is, after a scale of 1e-5
_ROW_MAXIMUM = Range(LOWEST_SCORE, math.inf, True)
# Matmuls and scales are taken to lie in these, to tell whether a program's own constants and
# functions can take them down to a fill. That data alone does not is taken on trust.
_TYPICAL = Range(-1e6, 1e6, True)
_TYPICAL_DIVISOR = Range(1e-6, 1e6, True)


class _Row(NamedTuple):
    """A condition for skipping: each value of `variables` has a visible element."""

    variables: frozenset[Var]
    score: Node | None = None  # which must be above any fill there


def visibility_constraints(body: Body) -> list[Index]:
    """Return constraints `c >= 0` outside each of which an element adds nothing to `body`."""
    tests = {c for node in body.nodes if isinstance(node, Choose) for c in node.guard.constraints}
    tests = {c for c in tests if all(isinstance(leaf, Var) for leaf in c.leaves)}
    if not tests or _adds_nothing(body, _ranges(body, ALWAYS)):  # `0 * x` keeps its NaNs
        return []
    candidates = ((c, _conditions_to_skip(body, c)) for test in tests for c in (test, -1 - test))
    hiding = {constraint: rows for constraint, rows in candidates if rows is not None}
    while failed := _constraints_that_fail(body, hiding):
        hiding = {c: rows for c, rows in hiding.items() if c not in failed}
    return list(hiding)


def _constraints_that_fail(body: Body, hiding: Mapping[Index, Sequence[_Row]]) -> set[Index]:
    """Return the constraints whose conditions fail on the elements that all of them leave."""
    visible, rows = Predicate.all_of(hiding), {row for own in hiding.values() for row in own}
    typical = _typical_ranges(body, visible) if rows else {}
    too_low = {row for row in rows if row.score and typical[row.score].low < LOWEST_SCORE}
    unmet = too_low | {row for row in rows - too_low if not reaches_all(visible, row.variables)}
    return {constraint for constraint, own in hiding.items() if not unmet.isdisjoint(own)}


def _conditions_to_skip(body: Body, constraint: Index) -> list[_Row] | None:
    """Return the conditions on which elements with `constraint < 0` add nothing, if any do."""
    hidden, behind = Predicate.all_of([-1 - constraint]), body.variables_behind
    proven = _ranges(body, hidden)
    is_proven = _adds_nothing(body, proven)
    if not is_proven and not any(map(_is_huge, proven.values())):
        return None
    typical = _typical_ranges(body, hidden)
    if is_proven:
        # In a row that is wholly hidden, `-inf - max` is NaN, and that NaN has to spread.
        shifts = [x.sources() for x in body.nodes if _subtracts_maximum(x, proven, typical)]
        rows = [_Row(behind[top]) for score, top in shifts if proven[score].is_only(-math.inf)]
        return rows + _scaled_rows(body, constraint, proven)

    def beside_fill(node: Node, operand: Node, ranges: Ranges) -> Range:
        is_sum = isinstance(node, Compute) and node.operation in ("add", "sub")
        if not is_sum or _is_huge(ranges[operand]):
            return ranges[operand]
        if not any(_is_huge(ranges[x]) for x in node.sources()):
            return ranges[operand]
        return _ROW_MAXIMUM if _subtracts_maximum(node, ranges, typical) else typical[operand]

    assumed = _ranges(body, hidden, beside_fill)
    shifts = [x.sources() for x in body.nodes if _subtracts_maximum(x, assumed, typical)]
    rows = [_Row(behind[top], score) for score, top in shifts]
    along = constraint.leaves.difference(*(row.variables for row in rows))
    is_hidden = _adds_nothing(body, assumed, LOWEST_SCORE)
    if not is_hidden or (rows and _masks_weights(body, along, proven, assumed)):
        return None
    kept = frozenset(v for axis, v in enumerate(body.variables) if axis not in body.reduced)
    rows += [_Row(kept, key) for key in body.results if _is_fill(assumed[key])]
    return rows + _scaled_rows(body, constraint, assumed)


def _scaled_rows(body: Body, constraint: Index, ranges: Ranges) -> list[_Row]:
    """Return the rows whose hidden zeros are scaled by data, as in `weights / sum(weights)`.

    If such a row is wholly hidden its sum is zero, and the NaN of `0 / 0` has to spread.
    """
    scalings = (x for x in body.nodes if _is_scaling(x) and ranges[x].is_only(0))
    factors = (x for scaling in scalings for x in scaling.sources() if ranges[x].may_be_nan)
    rows = (body.variables_behind[x] for x in factors if not ranges[x].is_only(0))
    return [_Row(variables) for variables in rows if not constraint.leaves <= variables]


def _is_scaling(node: Node) -> bool:
    return isinstance(node, Compute) and node.operation in ("mul", "div")


def _adds_nothing(body: Body, ranges: Ranges, reached: float = -math.inf) -> bool:
    assert body.reduction is not None
    return body.reduction.monoid.ignores([ranges[x] for x in body.results], reached)


def _is_fill(values: Range) -> bool:
    return values.is_at_most(LOWEST_SCORE)


def _is_huge(values: Range) -> bool:
    """Tell whether these are a fill, or what is subtracted to make one."""
    return _is_fill(values) or -LOWEST_SCORE <= values.low <= values.high


def _subtracts_maximum(node: Node, ranges: Ranges, typical: Ranges) -> bool:
    """Tell whether `node` is `fill - x`, where `x` is data that may be the maximum of a row."""
    match node:
        case Compute(operation="sub", operands=(score, other)):
            return _is_fill(ranges[score]) and typical[other].low < LOWEST_SCORE
    return False


def _masks_weights(body: Body, along: frozenset[object], proven: Ranges, assumed: Ranges) -> bool:
    """Tell whether data that varies `along` a row selects weights. It may mask the maximum too.

    A factor is harmless. Where the maximum is the fill, the visible weights overflow, and whatever
    they are multiplied by, the row's result is infinite or NaN with or without the hidden tiles.
    """
    varying: set[Node] = set()
    for node in body.nodes:
        reads_varying = not varying.isdisjoint(node.sources())
        if assumed[node].is_only(0) and not proven[node].is_only(0):  # a hidden weight
            if isinstance(node, Choose) or (reads_varying and not _is_scaling(node)):
                return True
        elif not _is_fill(assumed[node]):
            is_source = isinstance(node, Read | Choose)
            if reads_varying or (is_source and not along.isdisjoint(body.variables_behind[node])):
                varying.add(node)
    return False


def _typical_ranges(body: Body, facts: Predicate) -> Ranges:
    """Return the ranges where `facts` holds, for matmuls and scales of an ordinary size.

    A scale, such as a temperature or an ALiBi slope, is data that is the same all over the mask and
    that multiplies or divides a matmul or a coordinate. All other data may be a second mask.
    """
    uniform = {x for x in body.nodes if facts.leaves.isdisjoint(body.variables_behind[x])}
    matmuls = {x for x in body.reads if is_matmul(x.tensor.definition)}
    smooth: set[Node] = set()  # made from those and from indices, with no test on the way
    for node in (x for x in body.nodes if x.dtype != BOOL):
        is_arithmetic = isinstance(node, Compute) and smooth.issuperset(node.operands)
        is_trusted = node in matmuls or (isinstance(node, Read) and node in uniform)
        is_modest = isinstance(node, Constant) and abs(node.literal.value) <= _TYPICAL.high
        if is_arithmetic or is_trusted or is_modest or isinstance(node, Coordinate):
            smooth.add(node)

    def typical(node: Node, operand: Node, ranges: Ranges) -> Range:
        if node.dtype == BOOL and operand.dtype != BOOL:
            return Range.any(operand.dtype)  # so that a typical size decides no comparison
        is_data = math.isinf(ranges[operand].high - ranges[operand].low)
        is_scale = is_data and operand in uniform and node in smooth and node not in uniform
        match node:
            case Compute(operation="div", operands=(_, divisor)) if is_scale and operand is divisor:
                return _TYPICAL_DIVISOR
            case Compute(operation="mul") if is_scale:
                return _TYPICAL
        return ranges[operand]

    return _ranges(body, facts, typical, dict.fromkeys(matmuls, _TYPICAL))


def _ranges(
    body: Body,
    facts: Predicate,
    taken: OperandRule = lambda node, operand, ranges: ranges[operand],
    given: Mapping[Read, Range] | None = None,
) -> Ranges:
    """Return the range of each node where `facts` holds. Reads that are not `given` may be any."""
    ranges: dict[Node, Range] = {}
    for node in body.nodes:
        match node:
            case Constant(literal=literal):
                ranges[node] = Range.of(literal.value, node.dtype)
            case Coordinate(index=index):
                ranges[node] = Range.of(index.bounds, node.dtype)
            case Read():
                ranges[node] = (given or {}).get(node, Range.any(node.dtype))
            case Choose(guard=guard, inside=inside, outside=outside):
                left = guard.given(facts)
                test = Range(float(left == ALWAYS), float(left != NEVER))
                choices = test, ranges[inside], ranges[outside]
                ranges[node] = result_range("select", choices, node.dtype)
            case Compute(operation=operation, operands=operands):
                values = tuple(taken(node, x, ranges) for x in operands)
                ranges[node] = result_range(operation, values, node.dtype)
    return ranges
