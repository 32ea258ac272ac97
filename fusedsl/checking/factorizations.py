"""Error bounds for Cholesky factors and triangular solves, by running them on intervals.

Each step widens an interval by what its operands' errors and its own roundings can do, in any order
of summation. Where a divisor may be zero or a value is not finite, anything is allowed.
"""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from fusedsl.checking.estimates import Estimate, as_f64, within
from fusedsl.checking.host_ops import HostOp
from fusedsl.ir.dtypes import DType

_QUOTIENT_ERROR = 3  # epsilons: a reciprocal, a product, and the reference's own quotient


def cholesky(op: HostOp, operands: Sequence[Estimate]) -> list[Estimate]:
    """Estimate a factor. It is NaN throughout if a pivot is surely not positive."""
    [x], dtype = operands, op.result.dtype
    factor = Estimate(as_f64(x.value).copy(), x.error.copy())  # above the diagonal it stays so
    has_failed = np.zeros((*x.value.shape[:-2], 1, 1), bool)
    may_fail = has_failed.copy()
    for j in range(x.value.shape[-1]):
        row = _transposed(_part(factor, j, slice(j)))
        below = slice(j, None)
        rest = _less_products(_part(factor, below, j), _part(factor, below, slice(j)), row, dtype)
        pivot = _part(rest, 0, 0)
        has_failed |= ~may_fail & (pivot.value + pivot.error < 0)
        may_fail |= ~(pivot.value - pivot.error > 0)
        root = np.sqrt(pivot.value)
        diagonal = Estimate(root, pivot.error / root + _epsilon(dtype) * root)
        _store(_part(factor, below, j), _quotient(rest, diagonal, dtype))
        _store(_part(factor, j, j), diagonal)
    error = np.where(has_failed, 0, np.where(may_fail, np.inf, factor.error))
    return [within(np.where(has_failed, np.nan, factor.value).astype(dtype), error)]


def triangular_solve(op: HostOp, operands: Sequence[Estimate]) -> list[Estimate]:
    params, dtype = op.eqn.params, op.result.dtype
    a, b = (Estimate(as_f64(x.value).copy(), x.error.copy()) for x in operands)
    is_turned = params["transpose_a"] == params["left_side"]
    a = _transposed(a) if is_turned else a
    x = b if params["left_side"] else _transposed(b)  # a view, so `b` becomes the solution
    rows, is_lower = range(a.value.shape[-1]), params["lower"] != is_turned
    for i in rows if is_lower else reversed(rows):
        known, row = slice(i) if is_lower else slice(i + 1, None), _part(x, i, slice(None))
        rest = _less_products(row, _part(a, i, known), _part(x, known, slice(None)), dtype)
        _store(row, rest if params["unit_diagonal"] else _quotient(rest, _part(a, i, i), dtype))
    return [within(b.value.astype(dtype), b.error)]


def _less_products(start: Estimate, left: Estimate, right: Estimate, dtype: DType) -> Estimate:
    """Estimate `start - left @ right`."""
    size = np.abs(left.value) @ np.abs(right.value)
    most = (np.abs(left.value) + left.error) @ (np.abs(right.value) + right.error)
    terms, roundings = np.abs(start.value) + start.error + most, left.value.shape[-1] + 1
    spread = start.error + (most - size) + roundings * _epsilon(dtype) * terms
    return _in_range(start.value - left.value @ right.value, spread, terms, dtype)


def _quotient(top: Estimate, bottom: Estimate, dtype: DType) -> Estimate:
    value, least = top.value / bottom.value, np.maximum(np.abs(bottom.value) - bottom.error, 0)
    spread = (top.error + np.abs(value) * bottom.error) / least
    most = np.abs(value) + spread
    extreme = np.maximum(most, 4 * np.maximum(np.abs(bottom.value), 1 / least))  # of a reciprocal
    return _in_range(value, spread + _QUOTIENT_ERROR * _epsilon(dtype) * most, extreme, dtype)


def _in_range(value: np.ndarray, error: np.ndarray, largest: np.ndarray, dtype: DType) -> Estimate:
    """Allow for a few terms that are flushed, and for anything if `largest` may overflow."""
    limits = jnp.finfo(dtype)
    is_safe = largest < float(limits.max) / 2
    return Estimate(value, np.where(is_safe, error + 16 * float(limits.tiny), np.inf))


def _epsilon(dtype: DType) -> float:
    return float(jnp.finfo(dtype).eps)


def _part(x: Estimate, rows: int | slice, columns: int | slice) -> Estimate:
    """Return a view of a box of each matrix. A single row or column keeps its axis."""
    box = (slice(at, at + 1) if isinstance(at, int) else at for at in (rows, columns))
    index = (..., *box)
    return Estimate(x.value[index], x.error[index])


def _transposed(x: Estimate) -> Estimate:
    return Estimate(x.value.swapaxes(-1, -2), x.error.swapaxes(-1, -2))


def _store(view: Estimate, new: Estimate) -> None:
    view.value[...], view.error[...] = new
