"""An optimized Fusion as plain JAX operations, with the nodes that only passes make."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from fusedsl.frontend.evaluate import evaluate
from fusedsl.ir.base import Expr
from fusedsl.ir.cloner import rewrite
from fusedsl.ir.fusion import Fusion
from fusedsl.ir.monoids import Plain, Position, Welford
from fusedsl.ir.nodes import OpaqueOp, OverwriteOp, ReductionOp, ViewOp
from fusedsl.ir.tensor import TensorView, define, redefine
from fusedsl.ir.views import Broadcast, DynamicSlice, Gather, Update
from fusedsl.ops.views import reshape
from fusedsl_primitives import as_whole_array, fence


def unfused(fusion: Fusion) -> Callable[..., list[Any]]:
    plain = rewrite(fusion, _plain)
    return lambda *args: evaluate(plain, args)


def run_by_xla(fusion: Fusion) -> Callable[..., list[Any]]:
    """Like `unfused`, for results that must be right where XLA has a known fault."""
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
    return define(OpaqueOp((x,), "fence", None, guard, (x.type,)))[0]


def _plain(expr: Expr, operands: Sequence[TensorView]) -> Sequence[TensorView]:
    match expr:
        case OverwriteOp(view=view):
            return define(ViewOp(tuple(operands), view))
        case ReductionOp(monoid=monoid) if not isinstance(monoid, Plain | Position | Welford):
            run = functools.partial(monoid.evaluate_spread, operands[0].sizes, expr.axes)
            narrow = tuple(map(_before_broadcast, operands))
            return define(OpaqueOp(narrow, expr.label, None, run, tuple(expr.result_types())))
    return redefine(expr, operands)


def _before_broadcast(x: TensorView) -> TensorView:
    """The terms of a matrix product are far too many to store."""
    match x.definition:
        case ViewOp(inputs=(core,), view=Broadcast(axes=axes)) if list(axes) == sorted(axes):
            extents = dict(zip(axes, core.sizes, strict=True))
            return reshape(core, [extents.get(axis, 1) for axis in range(x.ndim)])
    return x
