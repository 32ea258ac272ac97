"""Import rules for cumulative reductions, and for those that find a position."""

from functools import partial

import numpy as np

from fusedsl.frontend.movement import Integers
from fusedsl.frontend.rules import RULES
from fusedsl.ir.dtypes import DType
from fusedsl.ir.monoids import Position
from fusedsl.ir.nodes import ReductionOp
from fusedsl.ir.tensor import TensorView, define
from fusedsl.ops.creation import constant, iota
from fusedsl.ops.scans import scan
from fusedsl.ops.views import flip


def _cumulative(operation: str, x: TensorView, *, axis: int, reverse: bool) -> TensorView:
    return flip(scan(operation, flip(x, axis), axis), axis) if reverse else scan(operation, x, axis)


def position_of(operation: str, x: TensorView, *, axes: Integers, index_dtype: DType) -> TensorView:
    axis, dtype = int(axes[0]), np.dtype(index_dtype)
    if x.shape[axis] == 1:
        return constant(0, dtype, x.shape[:axis] + x.shape[axis + 1 :])
    operands = (x, iota(x.shape, axis, dtype))
    return define(ReductionOp(operands, Position(operation, x.dtype, dtype), (axis,)))[0]


_CUMULATIVE = {"sum": "add", "prod": "mul", "max": "max", "min": "min"}
RULES.update({f"cum{name}": partial(_cumulative, op) for name, op in _CUMULATIVE.items()})
RULES.update({f"arg{op}": partial(position_of, op) for op in ("max", "min")})
