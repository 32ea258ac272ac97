"""What assumptions about signs let a Fusion leave out."""

from collections.abc import Iterable
from enum import IntEnum

from fusedsl.ir.base import Expr
from fusedsl.ir.dtypes import BOOL, FLOATS
from fusedsl.ir.extent import Scalar
from fusedsl.ir.fusion import Assumption
from fusedsl.ir.nodes import ElementwiseOp, FullOp, Literal, ViewOp
from fusedsl.ir.tensor import TensorView
from fusedsl.ir.views import Copy


class Sign(IntEnum):
    """Each implies those before it. A value with a known sign is not NaN."""

    UNKNOWN = 0
    NON_NEGATIVE = 1
    POSITIVE = 2


# For `operation(x, 0)`: the sign that x needs, and the result, or the operand that it equals.
_AGAINST_ZERO: dict[str, tuple[Sign, bool | str]] = {
    "ge": (Sign.NON_NEGATIVE, True),
    "lt": (Sign.NON_NEGATIVE, False),
    "max": (Sign.NON_NEGATIVE, "x"),
    "min": (Sign.NON_NEGATIVE, "zero"),
    "gt": (Sign.POSITIVE, True),
    "le": (Sign.POSITIVE, False),
    "ne": (Sign.POSITIVE, True),
    "eq": (Sign.POSITIVE, False),
}
_MIRRORED = {"lt": "gt", "gt": "lt", "le": "ge", "ge": "le"}


def assumed_signs(assumptions: Iterable[Assumption]) -> dict[TensorView, Sign]:
    signs: dict[TensorView, Sign] = {}
    for kind, (value, *_) in assumptions:
        tensor = value.source if isinstance(value, Scalar) else value
        if kind != "equal" and isinstance(tensor, TensorView):
            signs[tensor] = max(Sign[kind.upper()], signs.get(tensor, Sign.UNKNOWN))
    return signs


class Signs:
    """Told of each expression in turn, it follows assumptions to what is made from them."""

    def __init__(self) -> None:
        self._signs: dict[TensorView, Sign] = {}
        self._zeros: set[TensorView] = set()

    def assume(self, tensor: TensorView, sign: Sign) -> None:
        self._signs[tensor] = max(sign, self._of(tensor))

    def _of(self, tensor: TensorView) -> Sign:
        return self._signs.get(tensor, Sign.UNKNOWN)

    def follow(self, expr: Expr) -> None:
        signs = [self._of(operand) for operand in expr.inputs]
        match expr:
            case FullOp(literal=literal) if literal.value == 0:
                self._zeros.add(expr.output)
            case ViewOp() if self._zeros.issuperset(expr.inputs):
                self._zeros.add(expr.output)
            case ViewOp() | ElementwiseOp(operation="max" | "min" | "sqrt"):
                self.assume(expr.output, min(signs))
            case ElementwiseOp(operation="add", dtype=dtype) if dtype in FLOATS and min(signs):
                self.assume(expr.output, max(signs))
            case ElementwiseOp(operation="convert", dtype=dtype) if dtype in FLOATS:
                may_vanish = expr.inputs[0].dtype.itemsize > dtype.itemsize
                self.assume(expr.output, min(signs[0], Sign(2 - may_vanish)))

    def simplified(self, expr: Expr) -> Expr:
        """An expression with the same result, which is in no Fusion yet either."""
        match expr:
            case ElementwiseOp(operation="abs", inputs=(x,)) if self._of(x):
                return ViewOp((x,), Copy())
            case ElementwiseOp(operation="sign", inputs=(x,)) if self._of(x) is Sign.POSITIVE:
                return FullOp((), Literal.of(1, x.dtype), x.shape)
            case ElementwiseOp(operation=operation, inputs=(x, zero)):
                if x in self._zeros:
                    operation, x, zero = _MIRRORED.get(operation, operation), zero, x
                if zero in self._zeros and operation in _AGAINST_ZERO:
                    needed, result = _AGAINST_ZERO[operation]
                    if self._of(x) >= needed and isinstance(result, bool):
                        return FullOp((), Literal.of(result, BOOL), x.shape)
                    if self._of(x) >= needed:
                        return ViewOp((x if result == "x" else zero,), Copy())
        return expr
