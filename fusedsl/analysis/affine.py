"""Reads arithmetic on iotas as indices and guards, so that loops can be cut where it changes.

iota_i * 2 + 1     ->   the index  2*i + 1
iota_j <= iota_i   ->   the guard  i - j >= 0
"""

from collections.abc import Sequence

from fusedsl.analysis.body import Choose, Constant, Coordinate, Node
from fusedsl.ir import dtypes
from fusedsl.ir.dtypes import BOOL, INTEGERS, DType
from fusedsl.ir.index import Index, Predicate
from fusedsl.support import limits

LARGEST = 2**31  # so that no sum of indices can overflow a kernel's own arithmetic


def _if_it_fits(index: Index, dtype: DType) -> Index | None:
    """Return `index`, or None if computing it in `dtype` could wrap around."""
    low, high = index.bounds
    least, most = max(dtypes.lowest(dtype), -LARGEST), min(dtypes.highest(dtype), LARGEST)
    return index if least <= low and high <= most else None


def _indices_of(nodes: Sequence[Node]) -> list[Index] | None:
    indices = []
    for node in nodes:
        if node.dtype not in INTEGERS or not isinstance(node, Constant | Coordinate):
            return None
        index = node.index if isinstance(node, Coordinate) else Index.of(node.literal.value)
        if _if_it_fits(index, node.dtype) is None:
            return None
        indices.append(index)
    return indices


def as_affine(operation: str, operands: Sequence[Node], dtype: DType) -> Index | None:
    """Return the index that an integer operation on indices computes, if there is one."""
    if dtype not in INTEGERS:
        return None
    match operation, _indices_of(operands):
        case "convert", [a]:
            result = a
        case "neg", [a]:
            result = -a
        case "add" | "sub", [a, b]:
            result = a + b if operation == "add" else a - b
        case "mul", [a, b] if not (a.terms and b.terms):
            result = a * b.constant if a.terms else b * a.constant
        case "div" | "rem", [a, b] if a.bounds[0] >= 0 and not b.terms and b.constant > 0:
            result = a // b.constant if operation == "div" else a % b.constant
        case "max" | "min", [a, b] if (a - b).bounds[0] >= 0 or (a - b).bounds[1] <= 0:
            result = a if ((a - b).bounds[0] >= 0) == (operation == "max") else b
        case _:
            return None
    return _if_it_fits(result, dtype) if result.length <= limits.INDEX_TERMS else None


def guard_of(node: Node) -> Predicate | None:
    match node:
        case Choose(guard=guard, inside=Constant(literal=yes), outside=Constant(literal=no)):
            if node.dtype == BOOL and yes.value != no.value:
                return guard if yes.value else _opposite(guard)
    return None


def _opposite(guard: Predicate) -> Predicate | None:
    return Predicate.all_of([-1 - guard.constraints[0]]) if len(guard.constraints) == 1 else None


def as_guard(operation: str, operands: Sequence[Node]) -> Predicate | None:
    """Return where an operation gives true or 1, if indices decide that and it is else zero."""
    guards = [guard_of(operand) for operand in operands]
    match operation, guards:
        case "and", [Predicate() as first, Predicate() as second]:
            return first & second.given(first)
        case "not", [Predicate() as guard]:
            return _opposite(guard)
    match operation, _indices_of(operands):
        case "lt" | "le" | "gt" | "ge" | "eq", [a, b]:
            constraints = {"lt": [b - a - 1], "le": [b - a], "gt": [a - b - 1], "ge": [a - b]}
            return Predicate.all_of(constraints.get(operation, [a - b, b - a]))
        case "ne", [a, b] if (a - b).bounds[0] >= 0:
            return Predicate.all_of([a - b - 1])
        case "sign", [a] if a.bounds[0] >= 0:  # `jnp.floor_divide` has one
            return Predicate.all_of([a - 1])
    return None
