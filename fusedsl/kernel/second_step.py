"""Finishing reductions across the grid. A kernel boundary is how programs wait for each other."""

from collections.abc import Mapping, Sequence

from fusedsl.ir.base import TensorType
from fusedsl.ir.fusion import Fusion, FusionGuard, located_at
from fusedsl.ir.monoids import Resumed
from fusedsl.ir.nodes import ReductionOp
from fusedsl.ir.tensor import add_input, define
from fusedsl.kernel.nodes import Buffer


def second_step(name: str, unfinished: Mapping[ReductionOp, Sequence[Buffer]]) -> Fusion:
    """From the states that each program left, to the reductions' results."""
    fusion = Fusion(name)
    for expr, buffers in unfinished.items():
        states = tuple(add_input(fusion, TensorType(b.shape, b.dtype)) for b in buffers)
        programs = tuple(range(states[0].ndim - expr.output.ndim))
        with FusionGuard(fusion), located_at(expr.location):
            fusion.outputs += define(ReductionOp(states, Resumed(expr.monoid), programs))
    return fusion
