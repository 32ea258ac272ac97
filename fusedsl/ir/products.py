"""Sums of products, which a machine can do a whole tile at a time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp

from fusedsl.ir import dtypes
from fusedsl.ir.base import Expr
from fusedsl.ir.dtypes import DType
from fusedsl.ir.monoids import Algebra, Monoid, Plain, Sides, State
from fusedsl.ir.nodes import FullOp, ReductionOp, ViewOp
from fusedsl.ir.tensor import TensorView
from fusedsl.ir.views import Broadcast

PRECISIONS = ("default", "high", "highest")  # as in JAX: a GPU may round float32 factors

# A longer sum may be cut among programs, so its order depends on the kernel that it is in.
LONGEST_RECOMPUTED = 4096
_SHORT = 128  # terms, which take less time to redo than their sum takes to store and load
_DWARFING = 6  # times the size of its factors; the widest layers of a network stay below


@dataclass(frozen=True)
class Dot(Monoid):
    """The sum of the products of two operands, each a broadcast of a smaller array."""

    dtype: DType  # of the operands. Products, sums and the result have at least float32.
    precision: str = "highest"

    @property
    def name(self) -> str:
        return "dot"

    @property
    def identity(self) -> list[tuple[Any, DType]]:
        return self._sum.identity

    @property
    def result_dtypes(self) -> list[DType]:
        return self._sum.result_dtypes

    @property
    def operand_dtypes(self) -> list[DType]:
        return [self.dtype, self.dtype]

    @property
    def sides(self) -> Sides:
        return (0,), (1,)

    def fault(self, axes: tuple[int, ...]) -> str | None:
        exists = self.dtype in dtypes.FLOATS and self.precision in PRECISIONS
        return None if exists else f"there is no dot of {self.dtype} at {self.precision} precision"

    def ignores(self, known: Sequence[float | None]) -> bool:
        return 0 in known

    def absorb(self, do: Algebra, operands: State, real: Any, axes: Any) -> State:
        zero = do.constant(0, self.dtype)
        left, right = (do.compute("select", real, operand, zero) for operand in operands)
        return (do.contract(left, right, axes, self.precision),)

    def combine(self, do: Algebra, a: State, b: State) -> State:
        return self._sum.combine(do, a, b)

    def fold(self, do: Algebra, state: State, axes: Any) -> State:
        return self._sum.fold(do, state, axes)

    def finish(self, do: Algebra, state: State) -> State:
        return self._sum.finish(do, state)

    def evaluate(self, operands: Sequence[Any], axes: tuple[int, ...]) -> list[Any]:
        left, right = (operand.astype(self._sum.dtype) for operand in operands)
        return [jnp.sum(left * right, axes)]

    @property
    def _sum(self) -> Plain:
        return Plain("add", dtypes.widened(self.dtype))


def is_worth_recomputing(rows: int, columns: int, terms: int) -> bool:
    """Whether a product of matrices is better made again, tile by tile, than kept in memory.

    Either that is quicker, or it spares an array that dwarfs all others.
    """
    growth = rows * columns / ((rows + columns) * terms or math.inf)
    return terms <= LONGEST_RECOMPUTED and growth >= (1 if terms <= _SHORT else _DWARFING)


def is_recomputed(expr: Expr) -> bool:
    """Whether `expr`, of a simplified Fusion, is such a product."""
    is_product = isinstance(expr, ReductionOp) and isinstance(expr.monoid, Dot)
    return is_product and is_worth_recomputing(*sides_of(expr))


def sides_of(product: Expr) -> tuple[int, int, int]:
    """The rows, columns and terms of each of its matrices."""
    assert isinstance(product, ReductionOp)
    shape, (left, right) = product.inputs[0].sizes, map(varying_axes, product.inputs)
    kept = set(range(len(shape))) - set(product.axes)
    rows, columns, terms = (
        math.prod(shape[axis] for axis in axes)
        for axes in (kept - right, (kept & right) - left, product.axes)
    )
    return rows, columns, terms


def multiply_matrices(product: ReductionOp, operands: Sequence[Any]) -> Any:
    """With JAX's own product: XLA might store the broadcast terms of a multiply and a sum."""
    assert isinstance(product.monoid, Dot)
    every = range(product.inputs[0].ndim)
    left, right = map(varying_axes, product.inputs)
    right |= set(every) - left
    factors = []
    for operand, own in zip(operands, (left, right), strict=True):
        factors += [operand[tuple(slice(None) if a in own else 0 for a in every)], sorted(own)]
    kept = [axis for axis in every if axis not in product.axes]
    dtype, precision = product.output.dtype, product.monoid.precision
    return jnp.einsum(*factors, kept, precision=precision, preferred_element_type=dtype)


def varying_axes(factor: TensorView) -> set[int]:
    match factor.definition:
        case ViewOp(view=Broadcast(axes=axes)):
            return set(axes)
    return set() if isinstance(factor.definition, FullOp) else set(range(factor.ndim))
