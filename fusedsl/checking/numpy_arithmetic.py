"""The commonest elementwise operations in NumPy, which takes far less time for a call than XLA."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fusedsl.checking.estimates import as_f64, flush_limit
from fusedsl.ir.dtypes import BOOL, FLOATS, HALVES, DType

_OPERATIONS: dict[str, Callable[..., Any]] = {
    "abs": np.abs,
    "add": np.add,
    "add_any": np.add,
    "and": np.bitwise_and,
    "eq": np.equal,
    "ge": np.greater_equal,
    "gt": np.greater,
    "le": np.less_equal,
    "lt": np.less,
    "max": np.maximum,
    "min": np.minimum,
    "mul": np.multiply,
    "ne": np.not_equal,
    "neg": np.negative,
    "not": np.invert,
    "or": np.bitwise_or,
    "sub": np.subtract,
    "xor": np.bitwise_xor,
}


@np.errstate(all="ignore")
def compute(name: str, operands: Sequence[Any], dtype: DType) -> np.ndarray | None:
    """Return the result of a primitive in this type, or None unless it surely has XLA's bits."""
    if name == "select_n" and operands[0].dtype == BOOL and len(operands) == 3:
        result = np.where(operands[0], operands[2], operands[1])
    elif name == "convert_element_type" and operands[0].dtype not in FLOATS and dtype not in HALVES:
        result = operands[0].astype(dtype)
    elif name in _OPERATIONS and not (name in ("max", "min") and _zeros_meet(*operands)):
        result = _OPERATIONS[name](*operands)
    else:
        return None
    result = np.asarray(result)
    is_same = result.dtype == dtype and not any(map(may_be_flushed, [*operands, result]))
    return result if is_same else None


def _zeros_meet(x: Any, y: Any) -> bool:
    """Tell whether zeros of both signs meet, between which NumPy does not choose as XLA does."""
    return x.dtype in FLOATS and bool(np.any((x == y) & (np.signbit(x) != np.signbit(y))))


def may_be_flushed(x: Any) -> bool:
    """Tell whether an array has a number that XLA may take for zero, or give as zero."""
    if x.dtype not in FLOATS:
        return False
    size = np.abs(as_f64(x))
    return bool(np.any((size > 0) & (size <= flush_limit(x.dtype))))
