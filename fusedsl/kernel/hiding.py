"""Which masks on indices keep an iteration from adding anything to its reduction."""

from __future__ import annotations

import math
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any

from fusedsl.access.body import Body, Choose, Compute, Constant, Node, Read
from fusedsl.access.relations import reaches_all
from fusedsl.ir.dtypes import BOOL, FLOATS
from fusedsl.ir.index import Index, Leaf, Var
from fusedsl.ir.nodes import ReductionOp
from fusedsl.ir.predicate import ALWAYS, NEVER, Predicate
from fusedsl.ir.products import Dot
from fusedsl.ir.tensor import TensorView

Known = float | None
Values = Mapping[Node, Known]

# Libraries mask with a number this low, and not with infinity. It hides a tile just as well, if
# each row has a visible element and nothing else can make that as low.
_AS_INFINITY = -1e30
_LEAST_SCALE = 1e-6  # that leaves such a number far beyond any other


def hiding_margins(body: Body) -> list[Index]:
    """Margins outside which an iteration adds nothing to the reduction."""
    tests = {m for node in body.nodes if isinstance(node, Choose) for m in node.guard.margins}
    hiding, rows, fills = [], set[Leaf](), _finite_fills(body)
    kept = {v for axis, v in enumerate(body.variables) if axis not in body.reduced}
    for margin in filter(_is_static, (*tests, *(-1 - test for test in tests))):
        hidden = Predicate.all_of([-1 - margin])
        plain, values = _values(body, hidden, ()), _values(body, hidden, fills)
        filled = {x: known for x, known in values.items() if known not in (None, plain[x])}
        if _is_ignored(body, plain):
            hiding.append(margin)
            rows.update(_subtracted_from_infinity(body, plain))
        elif (
            _is_ignored(body, values)
            and _stays_lowest(body, filled, values)
            and not _is_masked_later(body, filled, margin)
        ):
            hiding.append(margin)
            rows.update(set(_subtracted_from_infinity(body, values)) or kept)
    # A row that is wholly hidden has the fill for its maximum, and then the fill counts.
    return hiding if not rows or reaches_all(Predicate.all_of(hiding), rows) else []


def _is_static(margin: Index) -> bool:
    return all(isinstance(leaf, Var) for leaf in margin.leaves)


def _is_ignored(body: Body, values: Values) -> bool:
    assert body.reduction is not None
    return body.reduction.monoid.ignores([values[x] for x in body.results])


def _finite_fills(body: Body) -> set[Node]:
    """The guards that choose between a very low number and a mere multiple of a product."""
    products, fills = set[Node](), set[Node]()
    for node in body.nodes:
        match node:
            case Read(tensor=tensor) if tensor.size == 1 or _is_product(tensor):
                products.add(node)
            case Constant(literal=literal) if abs(literal.value) < -_AS_INFINITY * _LEAST_SCALE:
                products.add(node)
            case Compute(operation="mul" | "div" | "convert" | "tanh", operands=operands):
                products.update([node] if products.issuperset(operands) else [])
            case (
                Choose(inside=Constant() as fill, outside=x)
                | Choose(inside=x, outside=Constant() as fill)
            ) if all(map(_is_static, node.guard.margins)):
                is_low = -math.inf < fill.literal.value <= _AS_INFINITY
                fills.update(
                    [node] if is_low and x in products and not isinstance(x, Constant) else []
                )
    return fills


def _stays_lowest(body: Body, filled: Values, values: Values) -> bool:
    """Whether a fill is only scaled, and measured from a row's maximum. More may be a second mask.

    `filled` has the values that are known only if the fill is taken for infinite.
    """
    scale, shifts = 1.0, []
    for node in (x for x, known in filled.items() if known and math.isinf(known)):
        match node:
            case Compute(operation="mul" | "div" as operation, operands=(_, factor)):
                size = abs(values[factor] or 0.0)
                scale *= min(1.0, size if operation == "mul" else 1 / size)
            case Compute(operation="add" | "sub" as operation):
                shifts.append(operation)
            case Compute(operation="select") | Choose() if any(x in filled for x in node.sources()):
                return False
    is_exponent = all(values[result] != -math.inf for result in body.results)
    return scale > _LEAST_SCALE and shifts in ([], ["sub"] * is_exponent)


def _is_masked_later(body: Body, filled: Values, margin: Index) -> bool:
    """Tells whether data that varies along a row selects weights. It may mask the maximum too.

    A factor is harmless. Where the maximum is the fill, the visible weights overflow, and whatever
    they are multiplied by, the row's result is infinite or NaN with or without the hidden tiles.
    """
    rows = set(_subtracted_from_infinity(body, filled))
    along = set(margin.leaves) - rows
    varying: set[Node] = set()
    for node in body.nodes:
        is_source = isinstance(node, Read) or (isinstance(node, Choose) and node not in filled)
        if (is_source and not along.isdisjoint(body.variables_behind[node])) or (
            node not in filled and not varying.isdisjoint(node.sources())
        ):
            varying.add(node)
    return bool(rows) and any(
        known == 0 and (isinstance(node, Choose) or not varying.isdisjoint(node.sources()))
        for node, known in filled.items()
        if not (isinstance(node, Compute) and node.operation in ("mul", "div"))
    )


def _is_product(tensor: TensorView) -> bool:
    return isinstance(expr := tensor.definition, ReductionOp) and isinstance(expr.monoid, Dot)


def _subtracted_from_infinity(body: Body, values: Values) -> Iterator[Var]:
    for node in body.nodes:
        if isinstance(node, Compute) and node.operation == "sub" and values.get(node) == -math.inf:
            yield from body.variables_behind[node.operands[1]]


def _values(body: Body, facts: Predicate, fills: Container[Node]) -> Values:
    """What each node is where `facts` holds, if every value that is read there is finite."""
    values: dict[Node, Known] = {}
    for node in body.nodes:
        match node:
            case Constant(literal=literal):
                values[node] = float(literal.value)
            case Choose(guard=guard, inside=inside, outside=outside):
                test = {ALWAYS: 1.0, NEVER: 0.0}.get(guard.given(facts))
                values[node] = _result("select", [test, values[inside], values[outside]])
                if node in fills and values[node] is not None:
                    values[node] = -math.inf
            case Compute(operation=operation, operands=operands):
                is_plain = node.dtype in (BOOL, *FLOATS) or operation == "select"
                values[node] = (
                    _result(operation, [values[x] for x in operands]) if is_plain else None
                )
            case _:
                values[node] = None
    return values


def _result(operation: str, operands: Sequence[Any]) -> Known:
    """Only zeros, ones and infinities are carried through arithmetic, so nothing rounds."""
    term: list[Any] = [operation, *operands]
    match term:
        case "select", test, yes, no:
            return yes if test or yes == no else no if test == 0 else None
        case "convert", float(x) if x == 0 or math.isinf(x):
            return x or 0.0
        case "neg", float(x):
            return -x
        case "not", float(x):
            return float(not x)
        case ("mul" | "and", 0, _) | ("mul" | "and", _, 0) | ("div", 0, _):
            return 0.0
        case ("or", 1, _) | ("or", _, 1):
            return 1.0
        case "add" | "sub" | "or", 0, 0:
            return 0.0
        case "add" | "sub", float(x), y if math.isinf(x) and (y is None or math.isfinite(y)):
            return x
        case "add", y, float(x) if math.isinf(x) and (y is None or math.isfinite(y)):
            return x
        case "mul" | "div", float(x), float(y) if math.isinf(x) and 0 < abs(y) < math.inf:
            return x * math.copysign(1, y)
        case "exp" | "exp2" | "logistic", float(x) if x == -math.inf:
            return 0.0
    return None
