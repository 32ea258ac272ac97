"""A compiled fusion: a Fusion in which only kernels, XLA's operations and free views are left."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from jax import lax
from jax.extend.core import JaxprEqn

from fusedsl.backends.registry import Backend, Launcher
from fusedsl.errors import FusionError
from fusedsl.frontend.evaluate import evaluate
from fusedsl.ir.base import Expr
from fusedsl.ir.fusion import Fusion, describe
from fusedsl.ir.nodes import OpaqueOp
from fusedsl.kernel.lower import Lowered
from fusedsl.kernel.nodes import Buffer, Kernel
from fusedsl.schedule.planning import Part
from fusedsl.schedule.steps import Step
from fusedsl.segment.placement import FOLDED, ONE_LOOP
from fusedsl_primitives import Layout, user_location

T = TypeVar("T")


@dataclass(frozen=True)
class KernelReport:
    name: str
    scheduler: str
    backend: str
    bytes_moved: int
    note: str = ""  # why it is on another back end than was asked for, or takes another pass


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


class Generated(NamedTuple):
    """A kernel, at each stage on its way."""

    report: KernelReport
    part: Part  # the segment on its own, with the source lines of one call
    steps: Sequence[Step]
    fusion: Fusion  # the equal segment that was lowered, which may be another call's
    lowered: Lowered
    kernel: Kernel  # as emitted
    backend: Backend
    launcher: Launcher

    def own(self, expr: Expr) -> Expr:
        """The counterpart in `part` of an expression of `fusion`."""
        return self.part.fusion.exprs()[self.fusion.exprs().index(expr)]


@dataclass(eq=False, repr=False)
class KernelCall(OpaqueOp):
    report: KernelReport
    members: tuple[Generated, ...]  # several if siblings share the launch

    def by_member(
        self, operands: Iterable[T], results: Iterable[T]
    ) -> Iterator[tuple[Generated, list[T], dict[Buffer, T]]]:
        """Each, with its share of the call's operands, and of its results by their buffers."""
        given, made = iter(operands), iter(results)
        for member in self.members:
            own = [next(given) for _ in member.fusion.inputs]
            yield member, own, {buffer: next(made) for buffer in member.lowered.kernel.outputs}


@dataclass(eq=False, repr=False)
class ShardedCall(OpaqueOp):
    """Kernels that are generated once XLA has chosen shardings."""

    on_shards: Callable[[Layout], "Program"]
    # Gives `run` and `on_shards` for kernels that write these results over these operands, if safe.
    overwriting: Callable[[tuple[tuple[int, int], ...]], tuple[Any, Callable[[Layout], "Program"]]]


class Program:
    def __init__(self, fusion: Fusion) -> None:
        self.fusion = fusion
        self.calls = [expr for expr in fusion.exprs() if isinstance(expr, OpaqueOp)]
        self.fallbacks = [
            Fallback(call.label, refusal.reason, describe(call.location), refusal.remedy)
            for call in self.calls
            if (refusal := call.refusal) is not None
        ]

    @property
    def kernel_calls(self) -> list[KernelCall]:
        """Those of a sharded call as they would be on one device."""
        found = []
        for call in self.calls:
            if isinstance(call, KernelCall):
                found.append(call)
            elif isinstance(call, ShardedCall):
                found += call.on_shards(Layout(devices=1)).kernel_calls
        return found

    @property
    def bytes_moved(self) -> int:
        """What XLA merges counts as one loop, and each of its other operations as one."""
        merged = {call for call in self.calls if call.refusal in (ONE_LOOP, FOLDED)}
        others = [expr for expr in self.fusion.exprs() if expr not in merged]
        stored = {*self.fusion.outputs, *(t for expr in others for t in expr.inputs)}
        moved = [*{t for call in merged for t in call.inputs if t.definition not in merged}]
        moved += [t for call in merged for t in call.outputs if t in stored]
        left = (call for call in self.calls if call.refusal is not None and call not in merged)
        moved += [t for call in left for t in (*call.inputs, *call.outputs)]
        return sum(t.nbytes for t in moved) + sum(x.report.bytes_moved for x in self.kernel_calls)

    @property
    def launchers(self) -> list[KernelCall]:
        """One call of each distinct kernel."""
        return list({x.run: x for x in self.calls if isinstance(x, KernelCall)}.values())

    def __call__(self, *args: Any) -> list[Any]:
        return evaluate(self.fusion, args)


def shielded(call: Callable[..., list[Any]]) -> Callable[..., list[Any]]:
    """Keep a call with several results from becoming the root of a loop's body.

    XLA takes the operands of that root for the next carry. A carry that the call reads then looks
    unchanging, and its first value is used for ever.
    """

    def run(*operands: Any) -> list[Any]:
        *others, last = call(*operands)
        return [*others, lax.optimization_barrier(last) if others else last]

    return run
