"""A compiled fusion: a Fusion in which only kernels, XLA's operations and free views are left."""

from dataclasses import dataclass
from typing import Any

from fusedsl.frontend.evaluate import evaluate
from fusedsl.ir.fusion import Fusion, describe
from fusedsl.ir.nodes import OpaqueOp


@dataclass(frozen=True)
class KernelReport:
    name: str
    scheduler: str
    backend: str
    bytes_moved: int


@dataclass(frozen=True)
class Fallback:
    op: str
    reason: str
    location: str


@dataclass(eq=False, repr=False)
class KernelCall(OpaqueOp):
    report: KernelReport


class Program:
    def __init__(self, fusion: Fusion) -> None:
        self.fusion = fusion
        calls = [expr for expr in fusion.exprs() if isinstance(expr, OpaqueOp)]
        left = [call for call in calls if not isinstance(call, KernelCall)]
        self.kernels = [call.report for call in calls if isinstance(call, KernelCall)]
        self.fallbacks = [Fallback(x.label, x.reason, describe(x.location)) for x in left]
        self.bytes_moved = sum(kernel.bytes_moved for kernel in self.kernels)
        self.bytes_moved += sum(t.nbytes for call in left for t in (*call.inputs, *call.outputs))

    def __call__(self, *args: Any) -> list[Any]:
        return evaluate(self.fusion, args)
