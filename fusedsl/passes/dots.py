"""Matrix products that were written as a multiply and a sum, as `ops.matmul` writes them."""

from collections.abc import Sequence

from fusedsl.ir.base import Expr
from fusedsl.ir.cloner import rewrite
from fusedsl.ir.dtypes import F32, F64, widened
from fusedsl.ir.fusion import Fusion
from fusedsl.ir.monoids import Plain, Unrolled
from fusedsl.ir.nodes import ElementwiseOp, ReductionOp, ViewOp
from fusedsl.ir.products import Dot, sides_of
from fusedsl.ir.tensor import TensorView, define, redefine
from fusedsl.ir.views import Broadcast

SHORTEST_SIDE = 8  # with a shorter one, too little is reused to pay for tiles


def use_dots(fusion: Fusion) -> Fusion:
    """`fusion` is simplified."""
    return rewrite(fusion, _rebuilt) if any(map(_as_dot, fusion.exprs())) else fusion


def _rebuilt(expr: Expr, operands: Sequence[TensorView]) -> Sequence[TensorView]:
    if not (dot := _as_dot(expr)):
        return redefine(expr, operands)
    assert operands[0].definition is not None
    factors = operands[0].definition.inputs
    left, right = narrow = tuple(map(_before_widening, factors))
    factors = narrow if left.dtype == right.dtype else factors
    return define(ReductionOp(factors, Dot(factors[0].dtype), dot.axes))


def _as_dot(expr: Expr) -> ReductionOp | None:
    """Not of halves, whose products are rounded before they are summed."""
    match expr:
        case ReductionOp(monoid=Unrolled()):
            return None
        case ReductionOp(monoid=Plain(operation="add"), inputs=(terms,), axes=axes):
            product = terms.definition
            if terms.dtype in (F32, F64) and product and product.label == "mul":
                dot = ReductionOp(product.inputs, Dot(terms.dtype), axes)
                return dot if min(sides_of(dot)) >= SHORTEST_SIDE else None
    return None


def _before_widening(factor: TensorView) -> TensorView:
    """A machine has faster products of halves."""
    match factor.definition:
        case ViewOp(view=Broadcast(), inputs=(core,)) as spread:
            match core.definition:
                case ElementwiseOp(operation="convert", inputs=(half,)):
                    if half.dtype != core.dtype == widened(half.dtype):
                        return redefine(spread, [half])[0]
    return factor
