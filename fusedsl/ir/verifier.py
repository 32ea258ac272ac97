"""Checks that a Fusion is well formed."""

from fusedsl.ir.base import Expr
from fusedsl.ir.nodes import ViewOp
from fusedsl.ir.views import Broadcast


def fault_of(expr: Expr, old: Expr) -> str | None:
    if isinstance(expr, ViewOp) and isinstance(expr.view, Broadcast):
        for declared, size, axis in zip(old.inputs[0].shape, expr.inputs[0].shape, expr.view.axes):
            if declared != 1 and size != expr.view.shape[axis]:
                return f"the extents {size} and {expr.view.shape[axis]} must be equal"
    return None
