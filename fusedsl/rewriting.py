"""What it takes to write a pass."""

from fusedsl.ir.edit.mutator import Mutator, StrictMutator, StrictVisitor, Visitor
from fusedsl.ir.fusion import Expr
from fusedsl.ir.nodes import ElementwiseOp, FullOp, IotaOp, OpaqueOp, ReductionOp, ViewOp
from fusedsl.ir.verifier import verify

__all__ = [
    "ElementwiseOp",
    "Expr",
    "FullOp",
    "IotaOp",
    "Mutator",
    "OpaqueOp",
    "ReductionOp",
    "StrictMutator",
    "StrictVisitor",
    "ViewOp",
    "Visitor",
    "verify",
]
