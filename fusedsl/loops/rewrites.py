"""Rewrites that put regions in the form which their plans and their lowering rely on."""

from collections.abc import Sequence
from dataclasses import replace

from fusedsl.ir.control_flow import RegionOp, WhileOp
from fusedsl.ir.edit.cloner import Cloner, rewrite
from fusedsl.ir.fusion import Expr, Fusion, FusionGuard
from fusedsl.ir.matmul import is_matmul
from fusedsl.ir.nodes import ReductionOp, ViewOp
from fusedsl.ir.tensor import TensorView, define
from fusedsl.ir.views import Transpose
from fusedsl.ops.elementwise import where
from fusedsl.ops.views import broadcast_in_dim, transpose
from fusedsl.passes.algebra import ExpandSmallPowers
from fusedsl.passes.mutator import Mutator
from fusedsl.passes.simplify import simplify


def prepare_regions(fusion: Fusion) -> Fusion:
    """Return a simplified Fusion in which no two regions share a body."""
    return simplify(_rewrite_bodies(fusion))


def _rewrite_bodies(fusion: Fusion) -> Fusion:
    def rule(expr: Expr, operands: Sequence[TensorView]) -> Sequence[TensorView]:
        if not isinstance(expr, RegionOp):
            return define(replace(expr, inputs=tuple(operands)))
        bodies = [with_explicit_selects(expr)] if isinstance(expr, WhileOp) else expr.bodies
        bodies = [_SwapOperands()(ExpandSmallPowers()(_rewrite_bodies(x))) for x in bodies]
        return define(expr.with_bodies(bodies, operands))

    return rewrite(fusion, rule)


class _SwapOperands(Mutator):
    """Makes a matmul in the layout of its reader, as for the gradient of a weight.

    (a @ b).T     ->     b.T @ a.T
    """

    def visit_ViewOp(self, expr: ViewOp) -> TensorView | None:
        dot = expr.inputs[0].definition
        if not (
            isinstance(expr.view, Transpose) and isinstance(dot, ReductionOp) and is_matmul(dot)
        ):
            return None
        if len(self.original.inputs[0].uses) > 1 or dot.output in set(dot.fusion.outputs):
            return None
        kept = [axis for axis in range(dot.inputs[0].ndim) if axis not in dot.axes]
        order = [*(kept[axis] for axis in expr.view.permutation), *dot.axes]
        operands, summed = (transpose(x, order) for x in dot.inputs), range(len(kept), len(order))
        return define(ReductionOp(tuple(operands), dot.monoid, tuple(summed)))[0]


def with_explicit_selects(loop: WhileOp) -> Fusion:
    """Return the body of a while loop, so that it itself keeps the parts that have finished.

    x < limit, x * 2     ->     x < limit, where(x < limit, x * 2, x)
    """
    if not loop.test.ndim:
        return loop.body
    cloner = Cloner(loop.body.name, loop.body.inputs)
    test, *stepped = cloner.clones_of(loop.body.outputs)
    pairs = zip(stepped, cloner.fusion.inputs[loop.carried], strict=True)
    with FusionGuard(cloner.fusion):
        along = range(test.ndim)
        kept = [where(broadcast_in_dim(test, old.shape, along), new, old) for new, old in pairs]
    cloner.fusion.outputs = [test, *kept]
    return cloner.fusion
