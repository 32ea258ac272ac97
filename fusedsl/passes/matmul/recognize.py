"""Recognises a matmul that was written as a multiply and a sum, as `ops.matmul` writes it.

    sum(a[:, None, :] * b[None, :, :], axis=2)     ->     dot(a[:, None, :], b[None, :, :], axis=2)

Only a `Dot` is tiled for a matrix unit or a micro-kernel, and may use FMA.
"""

from fusedsl.ir.dtypes import widened
from fusedsl.ir.matmul import Dot, sides_of
from fusedsl.ir.nodes import ReductionOp, ViewOp
from fusedsl.ir.tensor import TensorView, define, operands_of, redefine
from fusedsl.ir.views import Broadcast
from fusedsl.passes.matching import WIDE_SUMS
from fusedsl.passes.mutator import Mutator

SHORTEST_SIDE = 8  # of M, N and K: with a shorter one, too little is reused to pay for tiles


class UseDots(Mutator):
    """Makes a `Dot` of each such matmul. One of 16-bit floats is none: it rounds each product."""

    def visit_ReductionOp(self, expr: ReductionOp) -> TensorView | None:
        wide = tuple(operands_of(expr.inputs[0], "mul"))
        if expr.monoid not in WIDE_SUMS or not wide:
            return None
        if min(sides_of(ReductionOp(wide, Dot(wide[0].dtype), expr.axes))) < SHORTEST_SIDE:
            return None
        narrow = tuple(map(_before_widening, wide))
        operands = narrow if narrow[0].dtype == narrow[1].dtype else wide
        return define(ReductionOp(operands, Dot(operands[0].dtype), expr.axes))[0]


def _before_widening(operand: TensorView) -> TensorView:
    """Return `operand` in the 16-bit type that it was widened from, whose matmuls are faster."""
    match operand.definition:
        case ViewOp(view=Broadcast(), inputs=(core,)) as broadcast:
            for source in operands_of(core, "convert"):
                if source.dtype != core.dtype == widened(source.dtype):
                    return redefine(broadcast, [source])[0]
    return operand
