"""Formulas: small trees over the operation table, with numbered variables.

`call("exp", call("div", 0, 1))` is `exp(x0 / x1)`. Unlike the nodes of a loop body, a formula reads
no tensor and compares by value, so it can be part of a monoid and be saved with it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from fusedsl.ir.dtypes import F64, DType
from fusedsl.ir.monoids import Arithmetic
from fusedsl.ir.nodes import Literal


@dataclass(frozen=True)
class Call:
    operation: str
    operands: tuple[Formula, ...]


Formula = Call | Literal | int


def call(operation: str, *operands: Formula) -> Call:
    return Call(operation, operands)


def number(value: float) -> Literal:
    return Literal.of(value, F64)


def evaluate(formula: Formula, do: Arithmetic, variables: Sequence[Any], dtype: DType) -> Any:
    """Compute `formula` with the arithmetic `do`. Its constants take the type `dtype`."""
    match formula:
        case Call(operation, operands):
            return do.compute(operation, *(evaluate(x, do, variables, dtype) for x in operands))
        case Literal():
            return do.constant(formula.value, dtype)
    return variables[formula]


def parts_of(formula: Formula) -> Iterator[Formula]:
    """Yield every part of `formula` after its operands."""
    if isinstance(formula, Call):
        for operand in formula.operands:
            yield from parts_of(operand)
    yield formula


def variables_in(formula: Formula) -> set[int]:
    return {part for part in parts_of(formula) if isinstance(part, int)}


def renumber(formula: Formula, numbers: dict[int, int]) -> Formula:
    if isinstance(formula, Call):
        return call(formula.operation, *(renumber(x, numbers) for x in formula.operands))
    return numbers[formula] if isinstance(formula, int) else formula
