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
    """Like `unfused`, with what `binder_for` does for equations to keep XLA's known faults out."""
    return unfused(rewrite(fusion, _guarded))


def _guarded(expr: Expr, operands: Sequence[TensorView]) -> Sequence[TensorView]:
    match expr:
        case OverwriteOp(view=Update()) | ViewOp(view=Update()):
            operands = [operands[0], *_passed_through(fence, operands[1:])]
        case ViewOp(view=DynamicSlice() | Gather()):
            whole = _passed_through(lambda x: [as_whole_array(x)], operands[:1])
            operands = [*whole, *operands[1:]]
    return redefine(expr, operands)


def _passed_through(
    identity: Callable[..., list[Any]], tensors: Sequence[TensorView]
) -> Sequence[TensorView]:
    return define(OpaqueOp(tuple(tensors), "fence", None, identity, tuple(x.type for x in tensors)))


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
