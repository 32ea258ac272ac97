"""Recognises a matmul that was written as a multiply and a sum, as `ops.matmul` writes it.

    sum(a[:, None, :] * b[None, :, :], axis=2)     ->     dot(a[:, None, :], b[None, :, :], axis=2)

Only a `Dot` is tiled for a matrix unit or a micro-kernel, and may use FMA.
"""

from collections.abc import Sequence

from fusedsl.ir.dtypes import F32, F64, widened
from fusedsl.ir.edit.cloner import rewrite
from fusedsl.ir.fusion import Expr, Fusion
from fusedsl.ir.matmul import Dot, sides_of
from fusedsl.ir.monoids import BinaryReduction, Unrolled
from fusedsl.ir.nodes import ReductionOp, ViewOp
from fusedsl.ir.tensor import TensorView, define, redefine
from fusedsl.ir.views import Broadcast
from fusedsl.passes.matching import operands_of

SHORTEST_SIDE = 8  # of M, N and K: with a shorter one, too little is reused to pay for tiles


def use_dots(fusion: Fusion) -> Fusion:
    """Return a simplified Fusion with a `Dot` for each such matmul."""
    return rewrite(fusion, _rebuild) if any(map(_as_dot, fusion.exprs())) else fusion


def _rebuild(expr: Expr, inputs: Sequence[TensorView]) -> Sequence[TensorView]:
    if not (dot := _as_dot(expr)):
        return redefine(expr, inputs)
    wide = tuple(operands_of(inputs[0], "mul"))
    narrow = tuple(map(_before_widening, wide))
    operands = narrow if narrow[0].dtype == narrow[1].dtype else wide
    return define(ReductionOp(operands, Dot(operands[0].dtype), dot.axes))


def _as_dot(expr: Expr) -> ReductionOp | None:
    """Return the matmul that `expr` is. One of 16-bit floats is none: it rounds each product."""
    match expr:
        case ReductionOp(monoid=Unrolled()):
            return None
        case ReductionOp(monoid=BinaryReduction(operation="add"), inputs=(terms,), axes=axes):
            if terms.dtype in (F32, F64) and (operands := operands_of(terms, "mul")):
                dot = ReductionOp(tuple(operands), Dot(terms.dtype), axes)
                return dot if min(sides_of(dot)) >= SHORTEST_SIDE else None
    return None


def _before_widening(operand: TensorView) -> TensorView:
    """Return `operand` in the 16-bit type that it was widened from, whose matmuls are faster."""
    match operand.definition:
        case ViewOp(view=Broadcast(), inputs=(core,)) as broadcast:
            for source in operands_of(core, "convert"):
                if source.dtype != core.dtype == widened(source.dtype):
                    return redefine(broadcast, [source])[0]
    return operand
