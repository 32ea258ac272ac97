"""Value ranges: interval arithmetic that knows about rounding, overflow, infinities and NaN.

    tanh(x)          any float32                ->  [-1, 1] or NaN
    exp(x + y)       x is -inf, y any float32   ->  0 or NaN
    x * y            x is 0, y is -inf          ->  only NaN
    x + x            an int8 in [1, 100]        ->  any int8, since it may wrap around

A range holds every value that the operation can give. It does not tell the two zeros apart, and
it takes arithmetic to keep subnormals, which is one of the results that docs/numerics.md allows.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from fusedsl.ir import dtypes
from fusedsl.ir.dtypes import BOOL, FLOATS, INTEGERS, DType
from fusedsl.ir.operations import OPERATIONS

_EXACT_INTEGERS = 2**53  # a range's ends are float64, which rounds integers from here on
_SLACK = 8  # ulp by which the range of an elementary function is widened; kernels err by 4


class Range(NamedTuple):
    """The numbers from `low` to `high`, and perhaps NaN. With `low > high` it is only NaN."""

    low: float
    high: float
    may_be_nan: bool = False

    @staticmethod
    def any(dtype: DType) -> Range:
        return Range(float(dtypes.lowest(dtype)), float(dtypes.highest(dtype)), dtype in FLOATS)

    @staticmethod
    def of(values: Any, dtype: DType) -> Range:
        """Return the least range that holds one or more numbers, once they are cast to `dtype`."""
        values = np.asarray(values, np.float64)
        if dtype in INTEGERS:
            whole, values = Range.any(dtype), np.trunc(values)
            fits = (whole.low <= values) & (values <= whole.high) & (abs(values) < _EXACT_INTEGERS)
            return _hull(values) if fits.all() else whole
        with np.errstate(all="ignore"):
            return _hull(values.astype(dtype).astype(np.float64))

    def is_only(self, number: float) -> bool:
        """Tell whether `number` is in the range, and no other number is. NaN may be."""
        return bool(self.low == self.high == number)

    def is_at_most(self, number: float) -> bool:
        """Tell whether the range has numbers, and none above `number`. NaN may be in it."""
        return self.low <= self.high <= number


def _hull(values: np.ndarray) -> Range:
    numbers = values[~np.isnan(values)]
    low, high = numbers.min(initial=np.inf), numbers.max(initial=-np.inf)
    return Range(float(low), float(high), numbers.size < values.size)


# Each of these operations is monotonic in each operand, between any two of -inf, -1, 0, 1 and inf.
# So it takes its extremes, and makes its NaNs, at those points or at the ends of a range.
_EXACT = {"select", "max", "min", "sign", "lt", "le", "gt", "ge", "is_finite"}  # never rounded
_ARITHMETIC = {"convert", "neg", "abs", "add", "sub", "mul"}
_ON_FLOATS = {"div", "sqrt", "floor", "ceil"}
_ELEMENTARY = {"exp", "exp2", "expm1", "log", "log2", "log1p", "pow", "rsqrt"}
_ELEMENTARY |= {"logistic", "tanh", "asinh", "atan", "erf"}
_ON_BOOLS = {"not": np.logical_not, "and": np.logical_and, "or": np.logical_or}
_BOUNDS = {"sin": 1.0, "cos": 1.0, "atan2": math.pi}  # of functions that are not monotonic


@functools.lru_cache(maxsize=4096)
def result_range(operation: str, operands: tuple[Range, ...], dtype: DType) -> Range:
    """Return the range of an elementwise operation whose result has the type `dtype`."""
    if operation == "eq":
        both = (result_range(comparison, operands, BOOL) for comparison in ("le", "ge"))
        return result_range("and", tuple(both), BOOL)
    if operation == "ne":
        return result_range("not", (result_range("eq", operands, BOOL),), BOOL)
    if operation in _BOUNDS:
        return _with_slack(Range(-_BOUNDS[operation], _BOUNDS[operation], True), dtype)
    if operation in _ON_BOOLS and dtype == BOOL:
        return _hull(_at_landmarks(_ON_BOOLS[operation], operands))
    function = OPERATIONS[operation].numpy
    if operation in _EXACT:
        return _hull(_at_landmarks(function, operands))
    if operation == "exp2":  # JAX rounds its operand once more, in `exp(log(2) * x)`
        operands = (_with_slack(operands[0], dtype),)
    if operation in _ELEMENTARY and not (operation == "pow" and _has_odd_powers(*operands)):
        return _with_slack(_hull(_at_landmarks(function, operands)), dtype)
    if operation in _ARITHMETIC or (operation in _ON_FLOATS and dtype in FLOATS):
        return Range.of(_at_landmarks(function, operands), dtype)
    return Range.any(dtype)


def _has_odd_powers(base: Range, exponent: Range) -> bool:
    """Tell whether `pow` may flip its sign between landmarks, as `-0.0 ** -3` does to -inf."""
    return base.low < 0 or (base.low == 0 and exponent.low < exponent.high < -1)


def _at_landmarks(function: Callable[..., Any], operands: tuple[Range, ...]) -> np.ndarray:
    """Apply `function` to all combinations of the points at which it may be extreme or NaN."""
    points = [
        [x for x in (low, -1.0, -0.0, 0.0, 1.0, high) if low <= x <= high] + [np.nan] * may_be_nan
        for low, high, may_be_nan in operands
    ]
    with np.errstate(all="ignore"):
        return np.asarray(function(*np.meshgrid(*points)), np.float64)


def _with_slack(exact: Range, dtype: DType) -> Range:
    """Widen a range by the error of an elementary function, which may also flush a subnormal."""
    if exact.low > exact.high:
        return exact
    limits, ends = jnp.finfo(dtype), np.array([exact.low, exact.high])
    error = _SLACK * float(limits.eps)
    flushed = np.where(abs(ends) * (1 - error) < float(limits.tiny), 0.0, ends)
    with np.errstate(over="ignore"):
        widened = Range.of([ends * (1 + error), ends * (1 - error), flushed], dtype)
    return widened._replace(may_be_nan=exact.may_be_nan)


class RangeArithmetic(NamedTuple):
    """Evaluates a formula of ir/online.py on ranges, in one float type."""

    dtype: DType

    def constant(self, value: Any, dtype: DType) -> Range:
        return Range.of(value, dtype)

    def compute(self, operation: str, *operands: Range) -> Range:
        return result_range(operation, operands, self.dtype)
