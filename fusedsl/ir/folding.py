"""Operations on constants, for those that numpy computes exactly as a kernel would."""

import math
from collections.abc import Sequence

import numpy as np

from fusedsl.ir.dtypes import BOOL, F64, FLOATS, HALVES, DType
from fusedsl.ir.nodes import Literal

_EXACT = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "neg": np.negative,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "not": np.invert,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}
_EXACT_ON_FLOATS = _EXACT | {"div": np.divide}
_EXACT_ON_BITS = _EXACT | {"max": np.maximum, "min": np.minimum}


def fold(operation: str, operands: Sequence[Literal], dtype: DType) -> Literal | None:
    """The result, or None where only a kernel can tell."""
    source = operands[0].dtype
    if operation == "convert":
        saturates = source in FLOATS and dtype not in (*FLOATS, BOOL)
        rounds_twice = dtype in HALVES and source.itemsize == F64.itemsize
        return None if saturates or rounds_twice else Literal.of(operands[0].array, dtype)
    function = (_EXACT_ON_FLOATS if source in FLOATS else _EXACT_ON_BITS).get(operation)
    if function is None:
        return None
    with np.errstate(all="ignore"):
        return Literal.of(function(*(operand.array for operand in operands)), dtype)


def exact_reciprocal(divisor: Literal | None) -> Literal | None:
    """Of a power of two, if both are far from the subnormals of every type."""
    if divisor is None or divisor.dtype not in FLOATS:
        return None
    fraction, exponent = math.frexp(divisor.value)
    is_exact = abs(fraction) == 0.5 and abs(exponent) < 14
    return Literal.of(1 / divisor.value, divisor.dtype) if is_exact else None


def unchanged_operand(operation: str, operands: Sequence[Literal | None]) -> int | None:
    """Which operand the result equals, bit for bit, given those that are constants."""
    if operation == "select":
        return None if operands[0] is None else 1 if operands[0].value else 2
    if len(operands) != 2:
        return None
    for place, literal in enumerate(operands):
        if literal is not None and _is_neutral(operation, literal, is_right=place == 1):
            return 1 - place
        if literal is not None and literal.dtype == BOOL and operation in ("and", "or"):
            return place  # not neutral, so it decides
    return None


def _is_neutral(operation: str, literal: Literal, is_right: bool) -> bool:
    value, is_float = literal.value, literal.dtype in FLOATS
    match operation:
        case "mul":
            return value == 1
        case "div":
            return value == 1 and is_right
        case "add":  # -0.0 + 0.0 is 0.0
            return value == 0 and (not is_float or bool(np.signbit(value)))
        case "sub":
            return value == 0 and is_right and not np.signbit(value)
        case "max":
            return value == -np.inf
        case "min":
            return value == np.inf
        case "and":
            return value is True
        case "or" | "xor":
            return value == 0
    return False
