"""A complex tensor as two real ones, which is how every operation computes on it."""

from typing import NamedTuple

from fusedsl.ir.nodes import ComplexOp, PartOp
from fusedsl.ir.tensor import TensorView, define


class Parts(NamedTuple):
    real: TensorView
    imag: TensorView


def parts(z: TensorView) -> Parts:
    if isinstance(z.definition, ComplexOp):
        return Parts(*z.definition.inputs)
    return Parts(*(define(PartOp((z,), part))[0] for part in Parts._fields))


def joined(real: TensorView, imag: TensorView) -> TensorView:
    """The two have one shape and type."""
    return define(ComplexOp((real, imag)))[0]
