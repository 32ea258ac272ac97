"""Constant folding, for graphs, loop bodies and kernels alike. It never changes a bit."""

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from fusedsl.ir.dtypes import BOOL, F64, FLOATS, HALVES, DType
from fusedsl.ir.nodes import Literal
from fusedsl.ir.operations import OPERATIONS

T = TypeVar("T")

# The operations that NumPy computes exactly as a kernel does.
_EXACT = {"add", "sub", "mul", "neg", "eq", "ne", "lt", "le", "gt", "ge"}
_EXACT_ON_FLOATS = _EXACT | {"div"}
_EXACT_ON_BITS = _EXACT | {"not", "and", "or", "xor", "max", "min"}
_NEUTRAL = {"mul": 1, "max": -np.inf, "min": np.inf, "or": 0, "xor": 0}  # on either side


def fold_constants(
    operation: str,
    operands: Sequence[T],
    literals: Sequence[Literal | None],
    dtype: DType,
    make_constant: Callable[[Literal], T],
) -> T | None:
    """Return the operand or the constant that an operation equals, or None if it must be computed.

    `literals` has the value of each operand that is a constant. `x * 1` gives `x`, `2 + 3` gives
    `make_constant(5)`, and `x + 0.0` gives None, since it turns -0.0 into 0.0.
    """
    if (position := unchanged_operand(operation, literals)) is not None:
        return operands[position]
    known = [literal for literal in literals if literal is not None]
    result = fold(operation, known, dtype) if len(known) == len(literals) else None
    return None if result is None else make_constant(result)


def fold(operation: str, operands: Sequence[Literal], dtype: DType) -> Literal | None:
    """Compute an operation on constants. Return None if NumPy and a kernel could differ."""
    source = operands[0].dtype
    if operation == "convert":
        saturates = source in FLOATS and dtype not in (*FLOATS, BOOL)
        rounds_twice = dtype in HALVES and source.itemsize == F64.itemsize
        return None if saturates or rounds_twice else Literal.of(operands[0].array, dtype)
    if operation not in (_EXACT_ON_FLOATS if source in FLOATS else _EXACT_ON_BITS):
        return None
    with np.errstate(all="ignore"):
        return Literal.of(OPERATIONS[operation].numpy(*(x.array for x in operands)), dtype)


def exact_reciprocal(divisor: Literal | None) -> Literal | None:
    """Return `1 / divisor` for a power of two, if both are far from every type's subnormals."""
    if divisor is None or divisor.dtype not in FLOATS:
        return None
    fraction, exponent = math.frexp(divisor.value)
    is_exact = abs(fraction) == 0.5 and abs(exponent) < 14
    return Literal.of(1 / divisor.value, divisor.dtype) if is_exact else None


def unchanged_operand(operation: str, operands: Sequence[Literal | None]) -> int | None:
    """Return the position of an operand that the result equals, whatever the unknown ones are."""
    if operation == "select":
        return None if operands[0] is None else 1 if operands[0].value else 2
    if len(operands) != 2:
        return None
    for position, literal in enumerate(operands):
        if literal is not None and _is_neutral(operation, literal, is_right=position == 1):
            return 1 - position
        if literal is not None and literal.dtype == BOOL and operation in ("and", "or"):
            return position  # not neutral, so it decides
    return None


def _is_neutral(operation: str, literal: Literal, is_right: bool) -> bool:
    value, is_float = literal.value, literal.dtype in FLOATS
    match operation:
        case "div":
            return value == 1 and is_right
        case "add":  # -0.0 + 0.0 is 0.0
            return value == 0 and (not is_float or bool(np.signbit(value)))
        case "sub":
            return value == 0 and is_right and not np.signbit(value)
        case "and":
            return value is True
    return value == _NEUTRAL.get(operation)
