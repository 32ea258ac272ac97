"""Turns the update of a small part of an array in memory into a write of just that part.

update(cache, row, (step, 0)), a new array     ->     overwrite(cache, row, (step, 0))
"""

from dataclasses import dataclass

from fusedsl.ir.fusion import Expr, Fusion
from fusedsl.ir.nodes import OpaqueOp, OverwriteOp, ViewOp, is_view
from fusedsl.ir.tensor import TensorView, define
from fusedsl.ir.views import Update
from fusedsl.passes.mutator import Mutator

# If the array is needed afterwards, XLA copies it first. Beyond this share, one pass is cheaper.
LARGEST_SHARE = 1 / 2


def update_in_place(fusion: Fusion) -> Fusion:
    """Rewrite the updates of which both the array and the result have to be in memory anyway."""
    exprs = fusion.exprs()
    operands = [x for expr in exprs if isinstance(expr, OpaqueOp) for x in expr.inputs]
    needed = {*fusion.outputs, *operands}
    for expr in reversed(exprs):
        if is_small_update(expr) and expr.output in needed:
            needed.add(expr.inputs[0])

    updates = {x for x in needed if x.definition and is_small_update(x.definition)}
    return _UpdateInPlace(updates)(fusion) if updates else fusion


@dataclass
class _UpdateInPlace(Mutator):
    updates: set[TensorView]  # as they were before the pass

    def visit_ViewOp(self, expr: ViewOp) -> TensorView | None:
        is_in_memory = isinstance(expr.inputs[0].definition, OpaqueOp | OverwriteOp | None)
        if isinstance(expr.view, Update) and is_in_memory and self.original.output in self.updates:
            return define(OverwriteOp(expr.inputs, expr.view))[0]
        return None


def is_small_update(expr: Expr) -> bool:
    return is_view(expr, Update) and expr.inputs[1].size <= expr.output.size * LARGEST_SHARE
