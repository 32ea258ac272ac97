"""A matmul is a reduction: the sum over K of the products of two operands.

    x @ y   is   dot(broadcast(x: [M, K] to [M, N, K]), broadcast(y: [K, N] to [M, N, K]), axes=K)

M is the kept axes along which only the left operand varies, and N those of only the right one.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from fusedsl.ir import dtypes
from fusedsl.ir.dtypes import DType
from fusedsl.ir.fusion import Expr
from fusedsl.ir.monoids import Algebra, BinaryReduction, Monoid, SharedState, Sides, State
from fusedsl.ir.nodes import FullOp, ReductionOp
from fusedsl.ir.tensor import TensorView, unbroadcast
from fusedsl.ir.value_ranges import Range

PRECISIONS = ("default", "high", "highest")  # as in JAX: a GPU may round float32 operands

# A longer K may be split among programs (split-K), so its order of summation depends on the kernel.
LONGEST_RECOMPUTED = 4096
_SHORT_K = 128  # up to which an element takes less time to recompute than to store and load
_LEAST_GROWTH = 6  # of the result over its operands; the widest layers of a network stay below


@dataclass(frozen=True)
class Dot(SharedState):
    """The sum of the products of two operands, each a broadcast of a smaller array."""

    dtype: DType  # of the operands. Products, sums and the result have at least float32.
    precision: str = "highest"

    name = "dot"

    @property
    def inner(self) -> Monoid:  # type: ignore[override]
        return BinaryReduction("add", dtypes.widened(self.dtype))

    @property
    def operand_dtypes(self) -> list[DType]:
        return [self.dtype, self.dtype]

    @property
    def sides(self) -> Sides:
        return (0,), (1,)

    def faults(self, axes: tuple[int, ...]) -> Iterator[str]:
        if self.dtype not in dtypes.FLOATS or self.precision not in PRECISIONS:
            yield f"there is no dot of {self.dtype} at {self.precision} precision"

    def ignores(self, operands: Sequence[Range], reached: float = -math.inf) -> bool:
        return any(operand.is_only(0) for operand in operands)

    def absorb(self, do: Algebra, operands: State, real: Any, axes: Any) -> State:
        zero = do.constant(0, self.dtype)
        left, right = (do.compute("select", real, operand, zero) for operand in operands)
        return (do.contract(left, right, axes, self.precision),)


def is_matmul(expr: Expr | None) -> bool:
    return isinstance(expr, ReductionOp) and isinstance(expr.monoid, Dot)


def is_worth_recomputing(m: int, n: int, k: int) -> bool:
    """Tell whether a matmul is better rematerialized, tile by tile, than kept in memory.

    Either that is quicker, or it spares an array that dwarfs all others.
    """
    growth = m * n / ((m + n) * k or math.inf)
    return k <= LONGEST_RECOMPUTED and growth >= (1 if k <= _SHORT_K else _LEAST_GROWTH)


def is_recomputed(expr: Expr) -> bool:
    """Tell whether `expr`, of a simplified Fusion, is a matmul that is worth recomputing."""
    return is_matmul(expr) and is_worth_recomputing(*sides_of(expr))


def sides_of(matmul: Expr) -> tuple[int, int, int]:
    """Return M, N and K. Batch axes count in none of them."""
    assert isinstance(matmul, ReductionOp)
    shape, (left, right) = matmul.inputs[0].sizes, map(varying_axes, matmul.inputs)
    kept = set(range(len(shape))) - set(matmul.axes)
    groups = kept - right, (kept & right) - left, matmul.axes
    m, n, k = (math.prod(shape[axis] for axis in axes) for axes in groups)
    return m, n, k


def varying_axes(operand: TensorView) -> set[int]:
    """Return the axes along which an operand of a matmul is not broadcast."""
    return set() if isinstance(operand.definition, FullOp) else set(unbroadcast(operand)[1])
