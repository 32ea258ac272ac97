"""Import rules for the factors and solutions of small matrices, written out a line at a time.

    triangular_solve([[a, 0], [b, c]], [x, y])  ->  [x / a, (y - b * (x / a)) / c]

Inside a loop each element of a line is then a scalar, or a lane of a batch.
"""

from collections.abc import Sequence

import numpy as np

from fusedsl.errors import Refusal
from fusedsl.frontend.rules import Imported, imports
from fusedsl.ir.dtypes import F32, F64
from fusedsl.ir.tensor import TensorView
from fusedsl.ir.views import Concatenate, Slice
from fusedsl.ops.elementwise import apply, where
from fusedsl.ops.views import flip, transpose, view

LARGEST_ORDER = 8  # the code of a loop grows with its cube


@imports("cholesky")
def _cholesky(x: TensorView) -> Imported:
    """Factor as LAPACK does: above the diagonal `x` stays, and a failure makes all NaN."""
    if (refusal := _why_not_written_out(x)) is not None:
        return refusal
    if x.size == 0:
        return x
    order = x.sizes[-1]
    columns: list[TensorView] = []
    for j in range(order):
        rest = _box(x, range(j, order), range(j, j + 1))
        for column in columns:
            rest -= _rows(column, j, order) * _rows(column, j, j + 1)
        diagonal = apply("sqrt", _rows(rest, 0, 1))
        above = _box(x, range(j), range(j, j + 1))
        columns.append(_join([above, diagonal, _rows(rest, 1, order - j) / diagonal], -2))
    # A pivot that is not positive makes each later one NaN or -inf, so the last tells of them all.
    return where(diagonal > 0, _join(columns, -1), np.nan)


@imports("triangular_solve")
def _triangular_solve(
    a: TensorView,
    b: TensorView,
    *,
    left_side: bool,
    lower: bool,
    transpose_a: bool,
    conjugate_a: bool,  # which leaves a real matrix as it is
    unit_diagonal: bool,
) -> Imported:
    if (refusal := _why_not_written_out(a)) is not None:
        return refusal
    if b.size == 0:
        return b
    if transpose_a == left_side:  # x @ a = b is a.T @ x.T = b.T
        a, lower = _transposed(a), not lower
    b = b if left_side else _transposed(b)
    if lower:
        x = _substitute(a, b, unit_diagonal)
    else:
        x = flip(_substitute(flip(a, (-2, -1)), flip(b, -2), unit_diagonal), -2)
    return x if left_side else _transposed(x)


def _substitute(a: TensorView, b: TensorView, unit_diagonal: bool) -> TensorView:
    """Solve `a @ x = b` from the first row down. Nothing above the diagonal is read."""
    rows: list[TensorView] = []
    for i in range(a.sizes[-1]):
        *factors, diagonal = (_box(a, range(i, i + 1), range(j, j + 1)) for j in range(i + 1))
        rest = _rows(b, i, i + 1)
        for factor, row in zip(factors, rows, strict=True):
            rest -= factor * row
        rows.append(rest if unit_diagonal else rest / diagonal)
    return _join(rows, -2)


def _why_not_written_out(matrices: TensorView) -> Refusal | None:
    if matrices.dtype not in (F32, F64):
        return Refusal(f"kernels do not factor or solve in {matrices.dtype}", "use float32")
    if matrices.sizes[-1] > LARGEST_ORDER:
        return Refusal(f"kernels take matrices of up to {LARGEST_ORDER} rows")
    return None


def _box(x: TensorView, rows: range, columns: range) -> TensorView:
    starts = (*(0,) * (x.ndim - 2), rows.start, columns.start)
    return view(Slice(starts, (*x.shape[:-2], rows.stop, columns.stop), (1,) * x.ndim), x)


def _rows(x: TensorView, start: int, stop: int) -> TensorView:
    return _box(x, range(start, stop), range(x.sizes[-1]))


def _join(parts: Sequence[TensorView], axis: int) -> TensorView:
    first, *others = (part for part in parts if part.size)
    return view(Concatenate(first.ndim + axis), first, *others) if others else first


def _transposed(x: TensorView) -> TensorView:
    return transpose(x, (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2))
