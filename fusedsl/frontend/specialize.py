"""A Fusion for one call: its extents are integers, and its nodes are those that kernels have."""

from collections.abc import Sequence
from typing import Any

from fusedsl.errors import FusionError
from fusedsl.ir.attributes import with_counterparts
from fusedsl.ir.base import Expr
from fusedsl.ir.binding import bind, known
from fusedsl.ir.copying import Copier
from fusedsl.ir.declarations import alias_fault
from fusedsl.ir.dtypes import U32
from fusedsl.ir.extent import Scalar
from fusedsl.ir.fusion import Fusion, describe
from fusedsl.ir.nodes import ExtentOp, FullOp, IotaOp, Literal, ReductionOp, ViewOp
from fusedsl.ir.signs import Sign, Signs, assumed_signs
from fusedsl.ir.tensor import TensorView
from fusedsl.ir.verifier import fault_of
from fusedsl.ir.views import Broadcast
from fusedsl.ops.creation import check_fits
from fusedsl.ops.threefry import MOST_DRAWS


def specialize(fusion: Fusion, arguments: Sequence[Any]) -> Fusion:
    """`arguments` are shapes, or have one. Tensors keep their names; domains are untransformed.

    What the assumptions decide is simplified here, since JAX's operations cannot carry them.
    """
    specializer = _Specializer(fusion, arguments)
    for tensor in fusion.inputs:
        specializer.copy_input(tensor)
    specializer.assume(fusion.inputs)
    for expr in fusion.exprs():
        try:
            specializer.specialize(expr)
        except FusionError as error:
            raise FusionError(f"{describe(expr.location)}: {expr.label}: {error}") from None
    result = specializer.finish()
    for output, overwritten in result.aliases.items():
        if fault := alias_fault(result.outputs[output], result.inputs[overwritten]):
            raise FusionError(f"{fusion.name}: {fault}")
    return result


class _Specializer(Copier):
    def __init__(self, fusion: Fusion, arguments: Sequence[Any]) -> None:
        super().__init__(fusion)
        self.bound = bind(fusion, arguments)
        self.assumed, self.signs = assumed_signs(fusion.assumptions), Signs()

    def counterpart(self, val: Any) -> Any:
        return known([val], self.bound)[0] if isinstance(val, Scalar) else self.moved[val]

    def assume(self, tensors: Sequence[TensorView]) -> None:
        for tensor in tensors:
            self.signs.assume(self.moved[tensor], self.assumed.get(tensor, Sign.UNKNOWN))

    def specialize(self, old: Expr) -> None:
        expr = with_counterparts(old, self.counterpart)
        if isinstance(expr, ExtentOp):
            check_fits(expr.extent, expr.dtype)
            expr = FullOp((), Literal.of(expr.extent, expr.dtype), expr.shape)
        if fault := fault_of(expr) or _late_fault(expr, old):
            raise FusionError(fault)
        expr = self.signs.simplified(expr)
        self.copy_expr(old, expr)
        self.signs.follow(expr)
        self.assume(old.outputs)


def _late_fault(expr: Expr, old: Expr) -> str | None:
    """What is well formed, but would have been refused had the extents been known."""
    match expr:
        case ViewOp(inputs=(x,), view=Broadcast(shape=shape, axes=axes)):
            for declared, size, axis in zip(old.inputs[0].shape, x.shape, axes, strict=True):
                if declared != 1 and size != shape[axis]:
                    return f"the extents {size} and {shape[axis]} must be equal"
        case ReductionOp(inputs=(x, *_), monoid=monoid, axes=axes) if monoid.needs_an_element:
            if any(x.shape[axis] == 0 for axis in axes):
                return f"an empty axis of {x.signature} has no extremum"
        case IotaOp(shape=(int() as count,), dtype=dtype) if dtype == U32 and count > MOST_DRAWS:
            return f"uint32 counts, and one key gives, {MOST_DRAWS:,} numbers at most"
    return None
