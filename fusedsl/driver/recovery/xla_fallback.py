"""What runs in place of a part of a Fusion that met an internal error, or that was declined.

That is XLA, except where the two halves of a gradient both compute some value. They compare it for
equality, as in the gradient of `max`, and XLA rounds differently from the other half's kernels.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import lax

from fusedsl.backends.gpu.pallas import resized
from fusedsl.backends.xla.evaluate import run_by_xla
from fusedsl.compiler import make_kernels
from fusedsl.errors import DeclinedError, Refusal
from fusedsl.ir.dtypes import FLOATS
from fusedsl.ir.edit.cloner import extract, rewrite
from fusedsl.ir.fusion import Expr, Fusion, FusionGuard, TensorType
from fusedsl.ir.matmul import Dot, is_recomputed, is_worth_recomputing, varying_axes
from fusedsl.ir.nodes import ElementwiseOp, FullOp, GlueOp, OpaqueOp, ReductionOp, is_view
from fusedsl.ir.tensor import TensorView, add_input, before_broadcasts, define, redefine
from fusedsl.ir.views import Broadcast
from fusedsl.ops.views import broadcast_in_dim
from fusedsl.program.job import Job
from fusedsl.program.program import Program, XlaFallback
from fusedsl_primitives import fence

Run = Callable[..., list[Any]]
Compile = Callable[[Fusion], Run]

_VECTOR = 1024  # elements
_MATRIX_SIDE = 128
_EXACT = frozenset({"abs", "bitcast", "max", "min", "neg", "select"})  # operations on floats


def fallback_for(fusion: Fusion, refusal: Refusal, is_declined: bool, job: Job) -> XlaFallback:
    """Return what runs `fusion` after an internal error, or after the back end has declined it."""
    if not job.needs_bitwise_match or (is_declined and not any(map(_rounds, fusion.exprs()))):
        return XlaFallback(fusion, refusal, run_by_xla(fusion))
    reason = f"{refusal.reason}. For a gradient's sake, it runs as one kernel an operation"
    reason += " that rounds" if is_declined else ""
    run = _compile_one_by_one(fusion, is_declined, job)
    return XlaFallback(fusion, Refusal(reason, refusal.remedy), run)


def _compile_one_by_one(fusion: Fusion, only_rounding: bool, job: Job) -> Program:
    """Compile each operation as a kernel of its own.

    An operation that fails even alone fails in the other half too, so XLA may have it.
    One that is declined alone may be so for its shape, so it is tried again with padding.
    With `only_rounding`, XLA gets the exact operations, and may merge them.
    """
    name = f"{fusion.name}_alone"
    unguarded = Job(job.name, job.backend, builds_at_once=True)

    def compile_alone(alone: Fusion) -> Program:
        return Program(make_kernels(alone, unguarded))

    def call_alone(expr: Expr, operands: Sequence[TensorView]) -> Sequence[TensorView]:
        # The broadcasts of a matmul are far too large to store.
        if isinstance(expr, OpaqueOp | FullOp) or is_view(expr, Broadcast):
            return redefine(expr, operands)
        sources = (map(before_broadcasts, tensors) for tensors in (expr.inputs, operands))
        pairs = zip(*sources, strict=True)
        stored = {old: new for old, new in pairs if not isinstance(old.definition, FullOp)}
        alone, types = extract(name, list(stored), expr.outputs), tuple(expr.result_types())
        inputs: Sequence[TensorView] = list(stored.values())
        try:
            run = run_by_xla(alone) if only_rounding and not _rounds(expr) else compile_alone(alone)
        except Exception as error:
            run = run_by_xla(alone)
            if isinstance(error, DeclinedError) and _can_be_padded(expr):
                try:
                    run, inputs = compile_padded(expr, name, compile_alone), operands
                except DeclinedError:
                    run = _with_fence(run)
        return define(GlueOp(tuple(inputs), expr.label, run, types))

    return Program(rewrite(fusion, call_alone))


def _rounds(expr: Expr) -> bool:
    """Tell whether XLA might give `expr` other bits than a kernel does."""
    is_arithmetic = isinstance(expr, ElementwiseOp | ReductionOp) and expr.label not in _EXACT
    return is_arithmetic and any(result.dtype in FLOATS for result in expr.outputs)


def _can_be_padded(expr: Expr) -> bool:
    """Tell whether `expr` can be padded. A backward pass rematerializes only such operations."""
    return is_recomputed(expr) or (isinstance(expr, ElementwiseOp) and _rounds(expr))


def _with_fence(run: Run) -> Run:
    """Keep XLA from merging `run` with its readers, which would change how it is rounded."""
    return lambda *operands: fence(*lax.optimization_barrier(run(*operands)))


def compile_padded(expr: Expr, name: str, compile_fusion: Compile) -> Run:
    """Compile an elementwise operation or a rematerialized matmul, as a function of operands.

    Mosaic GPU declines some shapes. In padded form it declines an operation only for what it is,
    and then it declines that operation in every kernel. So the two halves of a gradient agree on
    whether a kernel or XLA computes a value, and get the same bits for it.
    """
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
