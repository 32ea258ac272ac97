"""A compiled fusion: a Fusion in which only kernels, XLA's operations and free views are left."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from jax.extend.core import JaxprEqn

from fusedsl.backends.xla.evaluate import evaluate
from fusedsl.errors import FusionError
from fusedsl.frontend.equations import is_fusible_name
from fusedsl.ir.fusion import Fusion, describe
from fusedsl.ir.nodes import OpaqueOp, XlaOp
from fusedsl.program.calls import KernelCall
from fusedsl_primitives import Layout, user_location


@dataclass(frozen=True)
class Fallback:
    op: str
    reason: str
    location: str
    remedy: str

    @classmethod
    def beside_refs(cls, eqn: JaxprEqn) -> "Fallback":
        """Describe an equation of a fused function that runs outside any fusion."""
        reason = "a custom_vjp takes a Ref, so JAX runs its rules and all else that takes one"
        remedy = "let the rule close over the Ref"
        return cls(eqn.primitive.name, reason, describe(user_location(eqn)), remedy)

    def under_strict(self, fusion: str) -> FusionError:
        """Make the error that a strict function raises in place of this fallback."""
        return FusionError(
            f"{self.location}: {fusion} is strict, and {self.op} has no kernel: "
            f"{self.reason}. To change that: {self.remedy}"
        )


@dataclass(eq=False, repr=False)
class ShardedCall(OpaqueOp):
    """Kernels that are generated once XLA has chosen shardings."""

    on_shards: Callable[[Layout], "Program"]
    # Gives `run` and `on_shards` for kernels that write these results over these operands, if safe.
    overwriting: Callable[[tuple[tuple[int, int], ...]], tuple[Any, Callable[[Layout], "Program"]]]

    @property
    def on_one_device(self) -> "Program":
        return self.on_shards(Layout(devices=1))


def kernel_calls_in(call: OpaqueOp) -> list[KernelCall]:
    """List the kernels that `call` runs. Those of a sharded call are as on one device."""
    if isinstance(call, ShardedCall):
        return call.on_one_device.kernel_calls
    return [call] if isinstance(call, KernelCall) else []


class Program:
    def __init__(self, fusion: Fusion) -> None:
        self.fusion = fusion
        self.calls = [expr for expr in fusion.exprs() if isinstance(expr, OpaqueOp)]
        self.xla_calls = [call for call in self.calls if isinstance(call, XlaOp)]
        self.fallbacks = [
            Fallback(call.label, call.reason, describe(call.location), call.refusal.remedy)
            for call in self.xla_calls
        ]

    @property
    def kernel_calls(self) -> list[KernelCall]:
        return [kernel for call in self.calls for kernel in kernel_calls_in(call)]

    @property
    def bytes_moved(self) -> int:
        """Count the bytes, as if XLA fused its elementwise operations and views perfectly."""
        merged = {x for x in self.xla_calls if is_fusible_name(x.label)}
        others = [expr for expr in self.fusion.exprs() if expr not in merged]
        stored = {*self.fusion.outputs, *(t for expr in others for t in expr.inputs)}
        moved = [*{t for call in merged for t in call.inputs if t.definition not in merged}]
        moved += [t for call in merged for t in call.outputs if t in stored]
        left = (call for call in self.xla_calls if call not in merged)
        moved += [t for call in left for t in (*call.inputs, *call.outputs)]
        return sum(t.nbytes for t in moved) + sum(x.report.bytes_moved for x in self.kernel_calls)

    def __call__(self, *args: Any) -> list[Any]:
        return evaluate(self.fusion, *args)
