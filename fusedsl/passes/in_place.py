"""Turns the update of a small part of an array in memory into a write of just that part."""

from collections.abc import Sequence

from fusedsl.ir.base import Expr
from fusedsl.ir.fusion import Fusion
from fusedsl.ir.mutator import rewrite
from fusedsl.ir.nodes import OpaqueOp, OverwriteOp, ViewOp
from fusedsl.ir.tensor import TensorView, define, redefine
from fusedsl.ir.views import Update

# If the array is needed afterwards, XLA copies it first. Beyond this share, one pass is cheaper.
LARGEST_SHARE = 1 / 2


def update_in_place(fusion: Fusion) -> Fusion:
    """Only where both the array and the result have to be in memory anyway."""
    exprs = fusion.exprs()
    operands = [x for expr in exprs if isinstance(expr, OpaqueOp) for x in expr.inputs]
    needed = {*fusion.outputs, *operands}
    for expr in reversed(exprs):
        if _is_small_update(expr) and expr.output in needed:
            needed.add(expr.inputs[0])

    def rule(expr: Expr, inputs: Sequence[TensorView]) -> Sequence[TensorView]:
        if isinstance(expr, ViewOp) and isinstance(expr.view, Update) and _is_small_update(expr):
            source = inputs[0].definition
            if expr.output in needed and isinstance(source, OpaqueOp | OverwriteOp | None):
                return define(OverwriteOp(tuple(inputs), expr.view))
        return redefine(expr, inputs)

    return rewrite(fusion, rule) if any(map(_is_small_update, exprs)) else fusion


def _is_small_update(expr: Expr) -> bool:
    is_update = isinstance(expr, ViewOp) and isinstance(expr.view, Update)
    return is_update and expr.inputs[1].size <= expr.output.size * LARGEST_SHARE
