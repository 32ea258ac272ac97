"""A Fusion for one call: its extents are integers, and its nodes are those that kernels have."""

from collections.abc import Sequence
from typing import Any

from fusedsl.errors import FusionError
from fusedsl.ir.attributes import with_counterparts
from fusedsl.ir.base import Expr
from fusedsl.ir.binding import bind, known
from fusedsl.ir.copying import Copier
from fusedsl.ir.extent import Scalar
from fusedsl.ir.fusion import Fusion, describe
from fusedsl.ir.nodes import ExtentOp, FullOp, Literal
from fusedsl.ir.verifier import fault_of


def specialize(fusion: Fusion, arguments: Sequence[Any]) -> Fusion:
    """`arguments` are shapes, or have one. Tensors keep their names; domains are untransformed."""
    specializer = _Specializer(fusion, arguments)
    for tensor in fusion.inputs:
        specializer.copy_input(tensor)
    for expr in fusion.exprs():
        try:
            specializer.copy_expr(expr, specializer.bound_expr(expr))
        except FusionError as error:
            raise FusionError(f"{describe(expr.location)}: {expr.label}: {error}") from None
    return specializer.finish()


class _Specializer(Copier):
    def __init__(self, fusion: Fusion, arguments: Sequence[Any]) -> None:
        super().__init__(fusion)
        self.bound = bind(fusion, arguments)

    def counterpart(self, val: Any) -> Any:
        return known([val], self.bound)[0] if isinstance(val, Scalar) else self.moved[val]

    def bound_expr(self, old: Expr) -> Expr:
        expr = with_counterparts(old, self.counterpart)
        if isinstance(expr, ExtentOp):
            expr = FullOp((), Literal.of(expr.extent, expr.dtype), expr.shape)
        if fault := fault_of(expr, old):
            raise FusionError(fault)
        return expr
