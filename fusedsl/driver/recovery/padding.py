"""Runs one operation on arrays that are padded to whole tiles.

Mosaic GPU declines some shapes. In padded form it declines an operation only for what it is, and
then it declines that operation in every kernel. So the two halves of a gradient agree on whether
a kernel or XLA computes a value, and get the same bits for it.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fusedsl.backends.gpu.pallas import resized
from fusedsl.ir.fusion import Expr, Fusion, FusionGuard, TensorType
from fusedsl.ir.matmul import Dot, is_recomputed, is_worth_recomputing, varying_axes
from fusedsl.ir.nodes import ElementwiseOp, ReductionOp
from fusedsl.ir.tensor import add_input, define, redefine
from fusedsl.ops.views import broadcast_in_dim

Run = Callable[..., list[Any]]
Compile = Callable[[Fusion], Run]

_VECTOR = 1024  # elements
_MATRIX_SIDE = 128


def compile_padded(expr: Expr, name: str, compile_fusion: Compile) -> Run:
    """Compile an elementwise operation or a rematerialized matmul, as a function of operands."""
    if isinstance(expr, ElementwiseOp):
        return _pad_elementwise(expr, name, compile_fusion)
    assert isinstance(expr, ReductionOp)
    return _pad_matmul(expr, name, compile_fusion)


def _pad_elementwise(expr: ElementwiseOp, name: str, compile_fusion: Compile) -> Run:
    shape = (math.ceil(expr.output.size / _VECTOR) * _VECTOR,)
    with FusionGuard(fusion := Fusion(name)):
        inputs = [add_input(fusion, TensorType(shape, x.dtype)) for x in expr.inputs]
        fusion.outputs += redefine(expr, inputs)
    kernel = compile_fusion(fusion)

    def run(*operands: Any) -> list[Any]:
        [result] = kernel(*(resized(x.reshape(-1), shape) for x in operands))
        return [result[: expr.output.size].reshape(expr.output.sizes)]

    return run


def _pad_matmul(expr: ReductionOp, name: str, compile_fusion: Compile) -> Run:
    """Compile a matmul whose operands are made contiguous along K, and padded with zeros."""
    assert isinstance(expr.monoid, Dot) and is_recomputed(expr)
    sizes, (in_left, in_right) = expr.inputs[0].sizes, map(varying_axes, expr.inputs)
    kept = [axis for axis in range(len(sizes)) if axis not in expr.axes]
    batch_axes = [axis for axis in kept if axis in in_left & in_right]
    row_axes = [axis for axis in kept if axis not in in_right]
    column_axes = [axis for axis in kept if axis in in_right - in_left]
    groups = batch_axes, row_axes, column_axes, expr.axes
    batches, rows, columns, terms = (math.prod(sizes[axis] for axis in own) for own in groups)
    batch = (batches,) if batches > 1 else ()
    m, n, k = (math.ceil(x / _MATRIX_SIDE) * _MATRIX_SIDE for x in (rows, columns, terms))
    while not is_worth_recomputing(m, n, k):  # only then is the order of its sum fixed
        m, n = (m + _MATRIX_SIDE, n) if m < n else (m, n + _MATRIX_SIDE)
    kernel = compile_fusion(_build_matmul(name, expr.monoid, batch, m, n, k))

    def as_matrices(x: Any, own: Sequence[int], absent: Sequence[int], length: int) -> Any:
        x = x.transpose(*absent, *batch_axes, *own, *expr.axes)[(0,) * len(absent)]
        return resized(x.reshape(*batch, -1, terms), (*batch, length, k))

    def run(left: Any, right: Any) -> list[Any]:
        left = as_matrices(left, row_axes, column_axes, m)
        [result] = kernel(left, as_matrices(right, column_axes, row_axes, n))
        order = [*batch_axes, *row_axes, *column_axes]
        result = result[..., :rows, :columns].reshape([sizes[axis] for axis in order])
        return [result.transpose(np.argsort(order).tolist())]

    return run


def _build_matmul(name: str, dot: Dot, batch: tuple[int, ...], m: int, n: int, k: int) -> Fusion:
    """Build the Fusion of `left @ right.mT`."""
    shape, rank = (*batch, m, n, k), len(batch)
    with FusionGuard(fusion := Fusion(name)):
        factors = []
        for axis in (rank, rank + 1):
            matrices = add_input(fusion, TensorType((*batch, shape[axis], k), dot.dtype))
            factors.append(broadcast_in_dim(matrices, shape, [*range(rank), axis, rank + 2]))
        fusion.outputs += define(ReductionOp(tuple(factors), dot, (rank + 2,)))
    return fusion
