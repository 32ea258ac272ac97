"""Runs an optimized Fusion as plain JAX operations, even the nodes that only passes make."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from fusedsl.backends.xla.evaluate import evaluate
from fusedsl.ir.edit.cloner import rewrite
from fusedsl.ir.fusion import Expr, Fusion
from fusedsl.ir.jax_algebra import reduce_arrays
from fusedsl.ir.monoids import ArgExtremum, BinaryReduction, Welford
from fusedsl.ir.nodes import GlueOp, OverwriteOp, ReductionOp, ViewOp
from fusedsl.ir.tensor import TensorView, define, redefine
from fusedsl.ir.views import Broadcast, DynamicSlice, Gather, Update
from fusedsl.ops.views import reshape
from fusedsl_primitives import as_whole_array, fence


def unfused(fusion: Fusion) -> Callable[..., list[Any]]:
    plain = rewrite(fusion, _plain)
    return lambda *args: evaluate(plain, args)


def run_by_xla(fusion: Fusion) -> Callable[..., list[Any]]:
    """Return what `unfused` does, with fences at the operations that XLA is known to get wrong."""
    return unfused(rewrite(fusion, lambda expr, operands: redefine(expr, guarded(expr, operands))))


def guarded(expr: Expr, operands: Sequence[TensorView]) -> Sequence[TensorView]:
    """Return the operands behind the fences and barriers that `binder_for` gives an equation."""
    match expr:
        case OverwriteOp(view=Update()) | ViewOp(view=Update()):
            return [operands[0], *map(fenced, operands[1:])]
        case ViewOp(view=DynamicSlice() | Gather()):
            return [_behind(lambda x: [as_whole_array(x)], operands[0]), *operands[1:]]
    return operands


def fenced(x: TensorView) -> TensorView:
    """Return `x` as an array that XLA stores before anything reads it."""
    return _behind(fence, x)


def _behind(guard: Callable[..., list[Any]], x: TensorView) -> TensorView:
    return define(GlueOp((x,), "fence", guard, (x.type,)))[0]


def _plain(expr: Expr, operands: Sequence[TensorView]) -> Sequence[TensorView]:
    """Hide in a call each reduction that `evaluate` does not take as it is."""
    simple = BinaryReduction | ArgExtremum | Welford
    if not isinstance(expr, ReductionOp) or isinstance(expr.monoid, simple):
        return redefine(expr, operands)
    run = functools.partial(reduce_arrays, expr.monoid, operands[0].sizes, expr.axes)
    narrow = tuple(map(_before_broadcast, operands))
    return define(GlueOp(narrow, expr.label, run, tuple(expr.result_types())))


def _before_broadcast(x: TensorView) -> TensorView:
    """Undo a broadcast of a matmul's operand, since its M by N by K terms are too many to store."""
    match x.definition:
        case ViewOp(inputs=(core,), view=Broadcast(axes=axes)) if list(axes) == sorted(axes):
            extents = dict(zip(axes, core.sizes, strict=True))
            return reshape(core, [extents.get(axis, 1) for axis in range(x.ndim)])
    return x
