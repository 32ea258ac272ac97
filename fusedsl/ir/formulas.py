"""Arithmetic as data: small hashable trees over the operation table, with numbered variables."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from fusedsl.ir.dtypes import F64, DType
from fusedsl.ir.nodes import Literal


@dataclass(frozen=True)
class Call:
    operation: str
    operands: tuple[Formula, ...]


Formula = Call | Literal | int


class Arithmetic(Protocol):
    def constant(self, value: Any, dtype: DType) -> Any: ...
    def compute(self, operation: str, *operands: Any) -> Any: ...


def call(operation: str, *operands: Formula) -> Call:
    return Call(operation, operands)


def number(value: float) -> Literal:
    return Literal.of(value, F64)


def evaluate(formula: Formula, do: Arithmetic, variables: Sequence[Any], dtype: DType) -> Any:
    """Its numbers take the type `dtype`."""
    match formula:
        case Call(operation, operands):
            return do.compute(operation, *(evaluate(x, do, variables, dtype) for x in operands))
        case Literal():
            return do.constant(formula.value, dtype)
    return variables[formula]


def parts_of(formula: Formula) -> Iterator[Formula]:
    yield formula
    for operand in formula.operands if isinstance(formula, Call) else ():
        yield from parts_of(operand)


def variables_in(formula: Formula) -> set[int]:
    return {part for part in parts_of(formula) if isinstance(part, int)}


def renumbered(formula: Formula, numbers: dict[int, int]) -> Formula:
    if isinstance(formula, Call):
        return call(formula.operation, *(renumbered(x, numbers) for x in formula.operands))
    return numbers[formula] if isinstance(formula, int) else formula
