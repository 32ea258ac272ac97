"""What it takes to write a pass."""

from fusedsl.ir.control_flow import RegionOp, ScanOp, SwitchOp, WhileOp
from fusedsl.ir.fusion import Expr
from fusedsl.ir.nodes import (
    ElementwiseOp,
    FullOp,
    IotaOp,
    OpaqueOp,
    ReductionOp,
    StrictVisitor,
    ViewOp,
    Visitor,
)
from fusedsl.ir.verifier import verify
from fusedsl.passes.mutator import Mutator, StrictMutator

__all__ = [
    "ElementwiseOp",
    "Expr",
    "FullOp",
    "IotaOp",
    "Mutator",
    "OpaqueOp",
    "ReductionOp",
    "RegionOp",
    "ScanOp",
    "StrictMutator",
    "StrictVisitor",
    "SwitchOp",
    "ViewOp",
    "Visitor",
    "WhileOp",
    "verify",
]
