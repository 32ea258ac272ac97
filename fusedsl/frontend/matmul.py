"""The import rule for `dot_general`.

It broadcasts both operands to one shape, and sums their products:

    a[M, K] @ b[K, N]  ->  sum(broadcast(a)[M, N, K] * broadcast(b.T)[M, N, K], axis=K)
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from fusedsl.errors import Refusal
from fusedsl.frontend.rules import Imported, imports
from fusedsl.ir.dtypes import BF16, BOOL, F16, F32, FLOATS, DType, widened
from fusedsl.ir.matmul import PRECISIONS, Dot
from fusedsl.ir.nodes import ReductionOp
from fusedsl.ir.tensor import TensorView, define, operands_of
from fusedsl.ops.elementwise import convert
from fusedsl.ops.reductions import reduce
from fusedsl.ops.views import broadcast_in_dim

# The algorithms that round the operands to 16 bits and sum in float32, as kernels do.
_ALGORITHMS = {lax.DotAlgorithmPreset.BF16_BF16_F32: BF16, lax.DotAlgorithmPreset.F16_F16_F32: F16}


class Matrices(NamedTuple):
    """The sizes of a `dot_general`, as a batch of M x K by K x N matmuls."""

    batch: int
    m: int
    n: int
    k: int

    @staticmethod
    def of(left: Sequence[int], right: Sequence[int], dimension_numbers: Any) -> "Matrices":
        (contracted, other_contracted), (batch, other_batch) = dimension_numbers
        rows = _free_axes(len(left), contracted, batch)
        columns = _free_axes(len(right), other_contracted, other_batch)
        groups = (left, batch), (left, rows), (right, columns), (left, contracted)
        return Matrices(*(math.prod(shape[axis] for axis in axes) for shape, axes in groups))

    @property
    def reuses_both(self) -> bool:
        """Tell whether both operands are reused. If not, this is a memory-bound reduction."""
        return self.batch > 0 and min(self.m, self.n, self.k) > 1


def _free_axes(ndim: int, contracted: Sequence[int], batch: Sequence[int]) -> list[int]:
    return [axis for axis in range(ndim) if axis not in (*contracted, *batch)]


@imports("dot_general")
def _dot_general(
    left: TensorView,
    right: TensorView,
    *,
    dimension_numbers: Any,
    precision: Any,
    preferred_element_type: Any,
) -> Imported:
    if precision in _ALGORITHMS:
        if preferred_element_type not in (F32, _ALGORITHMS[precision]):
            return Refusal(
                f"it asks for the algorithm {precision} and another type of result",
                "ask for float32, and cast the result",
            )
        left, right = (convert(x, _ALGORITHMS[precision]) for x in (left, right))
        precision = lax.Precision.HIGHEST
    levels = precision if isinstance(precision, tuple) else (precision or lax.Precision.DEFAULT,)
    if not all(isinstance(level, lax.Precision) for level in levels):
        return Refusal(f"it asks for the algorithm {precision}", "give a lax.Precision instead")
    if preferred_element_type is None and left.dtype != right.dtype:
        return Refusal(
            "its factors differ in type, and it names none for the result",
            "give preferred_element_type",
        )
    dtype = left.dtype if preferred_element_type is None else np.dtype(preferred_element_type)
    # JAX converts operands of different types to the result's. XLA never narrows equal ones.
    is_narrower = left.dtype == right.dtype and _float_rank(dtype) < _float_rank(left.dtype)
    precision = max((level.name.lower() for level in levels), key=PRECISIONS.index)
    computed_type = left.dtype if is_narrower else dtype
    return convert(_matmul(left, right, dimension_numbers, precision, computed_type), dtype)


def _float_rank(dtype: DType) -> tuple[int, int]:
    """Rank types as XLA does: floats by range and then by precision, all above the integers."""
    return (jnp.finfo(dtype).maxexp, jnp.finfo(dtype).nmant) if dtype in FLOATS else (0, 0)


def _matmul(
    left: TensorView, right: TensorView, dimension_numbers: Any, precision: str, dtype: DType
) -> TensorView:
    left, right = _undo_widening(left, right.dtype), _undo_widening(right, left.dtype)
    is_exact = left.dtype == right.dtype and widened(left.dtype) == widened(dtype)
    operand_type = left.dtype if is_exact and dtype in (left.dtype, widened(dtype)) else dtype
    left, right = convert(left, operand_type), convert(right, operand_type)
    a, b, axes = _broadcast_operands(left, right, dimension_numbers)
    if dtype in FLOATS and Matrices.of(left.sizes, right.sizes, dimension_numbers).reuses_both:
        return convert(define(ReductionOp((a, b), Dot(operand_type, precision), axes))[0], dtype)
    if dtype == BOOL:
        return reduce("or", a & b, axes)
    products = convert(a, widened(dtype)) * convert(b, widened(dtype))
    return convert(reduce("add", products, axes), dtype)


def _undo_widening(x: TensorView, dtype: DType) -> TensorView:
    """Return `x` as it was before it was widened from `dtype`, in which matmuls are faster."""
    sources = operands_of(x, "convert") if x.dtype == widened(dtype) else ()
    return next((source for source in sources if source.dtype == dtype), x)


def _broadcast_operands(
    left: TensorView, right: TensorView, dimension_numbers: Any
) -> tuple[TensorView, TensorView, tuple[int, ...]]:
    """Broadcast both operands to (batch, M, N, K), and return them and the axes of K."""
    (contracted, other_contracted), (batch, other_batch) = dimension_numbers
    rows = _free_axes(left.ndim, contracted, batch)
    columns = _free_axes(right.ndim, other_contracted, other_batch)
    kept = [left.shape[a] for a in (*batch, *rows)] + [right.shape[a] for a in columns]
    shape = (*kept, *(left.shape[a] for a in contracted))
    own = [*batch, *rows, *[None] * len(columns), *contracted]
    other = [*other_batch, *[None] * len(rows), *columns, *other_contracted]
    a = broadcast_in_dim(left, shape, [own.index(axis) for axis in range(left.ndim)])
    b = broadcast_in_dim(right, shape, [other.index(axis) for axis in range(right.ndim)])
    return a, b, tuple(range(len(kept), len(shape)))
