"""Which turns of a loop over tiles can matter, where a mask on indices hides whole tiles.

A hidden tile is not read, so a NaN or an infinity in it does not spread.
"""

from __future__ import annotations

import math
from collections.abc import Container, Iterator, Sequence
from typing import Any

from fusedsl.access.body import Body, Choose, Compute, Constant, Node, Read
from fusedsl.access.relations import holds, reaches_all
from fusedsl.ir.dtypes import BOOL, FLOATS
from fusedsl.ir.index import FloorDiv, Index, Leaf, Var
from fusedsl.ir.nodes import ReductionOp
from fusedsl.ir.predicate import ALWAYS, NEVER, Predicate
from fusedsl.ir.products import Dot
from fusedsl.ir.tensor import TensorView
from fusedsl.kernel.loop_tree import Loop, Nest

Known = float | None

# Libraries mask with a number this low, and not with infinity. It hides a tile just as well, if
# each row has a visible element and nothing else can make that as low.
AS_INFINITY = -1e30
_LEAST_SCALE = 1e-6  # that leaves such a number far beyond any other


def turns_that_matter(loop: Loop, outputs: Container[TensorView]) -> Predicate:
    """Each margin is linear in the loop's variable, and has only outer loops' beside it."""
    common: set[Index] | None = None
    for nest in loop.nests:
        around = nest.loops[: loop.depth + 1]
        if any(
            x.variable in nest.reduced and not x.is_grid and x.variable.extent > 1 for x in around
        ):
            own = {_for_some_element(margin, nest, loop) for margin in _hiding(nest.body)}
            common = {m for m in own if m is not None and (common is None or m in common)}
        elif (
            any(t in outputs for t in nest.body.tensors) or (nest.storage_depth or 0) <= loop.depth
        ):
            return ALWAYS
    return Predicate.all_of(common or ())


def _hiding(body: Body) -> list[Index]:
    """Margins outside which an iteration adds nothing to the reduction."""
    assert body.reduction is not None
    tests = {m for node in body.nodes if isinstance(node, Choose) for m in node.guard.margins}
    hiding, rows, fills = [], set[Leaf](), _finite_fills(body)
    for margin in (*tests, *(-1 - test for test in tests)):
        hidden = Predicate.all_of([-1 - margin])
        if _is_shifted(body, values := _values(body, hidden, fills)):
            values = _values(body, hidden, ())
        is_static = all(isinstance(leaf, Var) for leaf in margin.leaves)
        if is_static and body.reduction.monoid.ignores([values[x] for x in body.results]):
            hiding.append(margin)
            rows.update(_subtracted_from_infinity(body, values))
    if fills and not rows:
        rows = {v for axis, v in enumerate(body.variables) if axis not in body.reduced}
    # A row that is wholly hidden has the fill for its maximum, and then the fill counts.
    return hiding if not rows or reaches_all(Predicate.all_of(hiding), rows) else []


def _finite_fills(body: Body) -> set[Node]:
    """The guards that choose between a very low number and a mere multiple of a product."""
    products, fills = set[Node](), set[Node]()
    for node in body.nodes:
        match node:
            case Read(tensor=tensor) if tensor.size == 1 or _is_product(tensor):
                products.add(node)
            case Constant(literal=literal) if abs(literal.value) < -AS_INFINITY * _LEAST_SCALE:
                products.add(node)
            case Compute(operation="mul" | "div" | "convert" | "tanh", operands=operands):
                products.update([node] if products.issuperset(operands) else [])
            case (
                Choose(inside=Constant() as fill, outside=x)
                | Choose(inside=x, outside=Constant() as fill)
            ):
                is_low = -math.inf < fill.literal.value <= AS_INFINITY
                fills.update(
                    [node] if is_low and x in products and not isinstance(x, Constant) else []
                )
    return fills


def _is_shifted(body: Body, values: dict[Node, Known]) -> bool:
    """Whether more than a row's maximum is added to a fill. That may be a second mask."""
    sums = (x for x in body.nodes if isinstance(x, Compute) and x.operation in ("add", "sub"))
    shifts = [x.operation for x in sums if values[x] == -math.inf]
    is_exponent = all(values[result] != -math.inf for result in body.results)
    return shifts not in ([], ["sub"] * is_exponent)


def _is_product(tensor: TensorView) -> bool:
    return isinstance(expr := tensor.definition, ReductionOp) and isinstance(expr.monoid, Dot)


def _subtracted_from_infinity(body: Body, values: dict[Node, Known]) -> Iterator[Var]:
    for node in body.nodes:
        if isinstance(node, Compute) and node.operation == "sub" and values[node] == -math.inf:
            yield from body.variables_behind[node.operands[1]]


def _values(body: Body, facts: Predicate, fills: Container[Node]) -> dict[Node, Known]:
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
        case "mul" | "div", float(x), float(y) if (
            math.isinf(x) and _LEAST_SCALE < abs(y) < 1 / _LEAST_SCALE
        ):
            return x * math.copysign(1, y)
        case "exp" | "exp2" | "logistic", float(x) if x == -math.inf:
            return 0.0
    return None


def _for_some_element(margin: Index, nest: Nest, loop: Loop) -> Index | None:
    """A margin of the loops that holds wherever `margin` does for any element of a turn."""
    placed = best = nest.in_loops(margin)[0]
    for variable in nest.variables[loop.depth + 1 :]:
        origin = dict.fromkeys(best.leaves, 0)
        last = variable.extent - 1
        rises = best.evaluate(origin | {variable: last}) >= best.evaluate(origin)
        best = best.substitute({variable: Index.of(last if rises else 0)})
    linear = _linear_in(best, loop.variable)
    if linear is None or not holds(Predicate((linear,)), Predicate((placed,))):
        return None
    return linear


def _linear_in(margin: Index, variable: Var) -> Index | None:
    """An equivalent margin that does not divide `variable`."""
    inside = [
        (a, c)
        for a, c in margin.terms
        if isinstance(a, FloorDiv) and variable in a.numerator.leaves
    ]
    if not inside:
        return margin if margin.coefficient(variable) else None
    (atom, sign), rest = inside[0], margin - Index(tuple(inside[:1]))
    if abs(sign) != 1 or variable in rest.leaves:
        return None
    scaled = rest * atom.divisor + atom.numerator * sign + (atom.divisor - 1 if sign < 0 else 0)
    return _linear_in(scaled, variable)
