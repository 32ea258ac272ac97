"""Rewrites that put regions in the form which their plans and their lowering rely on."""

from collections.abc import Sequence
from dataclasses import replace

from fusedsl.ir.control_flow import RegionOp, WhileOp
from fusedsl.ir.edit.cloner import Cloner, rewrite
from fusedsl.ir.fusion import Expr, Fusion, FusionGuard
from fusedsl.ir.tensor import TensorView, define
from fusedsl.ops.elementwise import where
from fusedsl.ops.views import broadcast_in_dim
from fusedsl.passes.algebra import ExpandSmallPowers
from fusedsl.passes.simplify import simplify


def prepare_regions(fusion: Fusion) -> Fusion:
    """Return a simplified Fusion in which no two regions share a body."""
    return simplify(_rewrite_bodies(fusion))


def _rewrite_bodies(fusion: Fusion) -> Fusion:
    def rule(expr: Expr, operands: Sequence[TensorView]) -> Sequence[TensorView]:
        if not isinstance(expr, RegionOp):
            return define(replace(expr, inputs=tuple(operands)))
        bodies = [with_explicit_selects(expr)] if isinstance(expr, WhileOp) else expr.bodies
        bodies = [ExpandSmallPowers()(_rewrite_bodies(body)) for body in bodies]
        return define(expr.with_bodies(bodies, operands))

    return rewrite(fusion, rule)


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
