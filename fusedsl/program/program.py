"""A compiled fusion: calls of kernels in place of segments, beside XLA's operations and views."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from jax.extend.core import Jaxpr, JaxprEqn

from fusedsl.backends.base import Backend, Launcher
from fusedsl.backends.xla.evaluate import evaluate
from fusedsl.errors import FusionError, Refusal
from fusedsl.frontend.equations import is_fusible_name
from fusedsl.ir.edit.cloner import Cloner
from fusedsl.ir.fusion import (
    Expr,
    Fusion,
    FusionGuard,
    ScheduleStep,
    TensorType,
    describe,
    located_at,
)
from fusedsl.ir.monoids import CombinePartials
from fusedsl.ir.nodes import OpaqueOp, ReductionOp, XlaOp
from fusedsl.ir.tensor import TensorView, define
from fusedsl.kernel.lowering.lower import Lowered
from fusedsl.kernel.nodes import Buffer, Kernel
from fusedsl.loops.groups import Group, waiting_for
from fusedsl.loops.plan import describe_loops
from fusedsl.machine.facts import Target
from fusedsl.passes.online.rewrite import why_waiting
from fusedsl.schedule.planning import ExtractedSegment, Plan
from fusedsl.schedule.schedulers.matmul import has_matmul
from fusedsl.schedule.segmenting import Parts
from fusedsl.segment.segment import Segment
from fusedsl_primitives import Layout, user_location

T = TypeVar("T")


@dataclass(frozen=True)
class KernelReport:
    name: str
    scheduler: str
    backend: str
    bytes_moved: int
    note: str = ""  # why it is on another back end than was asked for, or takes another pass

    @staticmethod
    def of(
        name: str, segment: Segment, plan: Plan, lowered: Lowered, backend: Backend
    ) -> KernelReport:
        partials = (buffer for buffers in lowered.unfinished.values() for buffer in buffers)
        moved = segment.bytes_moved + sum(buffer.nbytes for buffer in partials)
        waits = why_waiting(stage.reduction for stage in segment.stages)
        notes = filter(None, [backend.note, _why_read_again(segment, backend.target), *waits])
        return KernelReport(name, plan.scheduler, backend.name, moved, "; ".join(notes))

    @staticmethod
    def of_loops(
        name: str, group: Group, kernel: Kernel, backend: Backend, how: str
    ) -> KernelReport:
        note = "; ".join(
            filter(None, [backend.note, describe_loops(group.fusion, group.plan), how])
        )
        return KernelReport(name, group.plan.strategy.value, backend.name, kernel.nbytes, note)


def _why_read_again(segment: Segment, target: Target) -> str:
    is_reread = segment.revisited and segment.revisited >= segment.reduced
    room = max(target.fast_memory, target.shared_room(target.largest_tile))
    if not is_reread or has_matmul(segment) or segment.bytes_behind_result <= room:
        return ""
    return (
        f"the {segment.bytes_behind_result:,} bytes behind each result outgrow the cache, "
        "so they are read again after the reduction"
    )


class CompiledKernel(NamedTuple):
    """A kernel, at each stage on its way."""

    report: KernelReport
    part: ExtractedSegment  # the segment on its own, with the source lines of one call
    steps: Sequence[ScheduleStep]
    fusion: Fusion  # the equal segment that was lowered, which may be another call's
    lowered: Lowered
    kernel: Kernel  # as emitted
    backend: Backend
    launcher: Launcher

    def own(self, expr: Expr) -> Expr:
        """Return the counterpart in `part` of an expression of `fusion`."""
        return self.part.fusion.exprs()[self.fusion.exprs().index(expr)]

    def call(self, operands: Sequence[TensorView]) -> Sequence[TensorView]:
        """Define its call in the active Fusion, and the last step of each split reduction."""
        lowered, report = self.lowered, self.report
        types = tuple(TensorType(buffer.shape, buffer.dtype) for buffer in lowered.kernel.outputs)
        updated = tuple(pair[::-1] for pair in lowered.kernel.alias_numbers.items())
        opaque = tuple(operands), report.name, self.launcher, types
        call = KernelCall(*opaque, report, (self,), taken_over=updated)
        tensors = dict(zip(lowered.kernel.outputs, define(call), strict=True))
        results = {tensor: tensors[buffer] for tensor, buffer in lowered.results.items()}
        for expr, buffers in lowered.unfinished.items():
            partials = tuple(tensors[buffer] for buffer in buffers)
            programs = tuple(range(partials[0].ndim - expr.output.ndim))
            with located_at(self.own(expr).location):
                finished = define(ReductionOp(partials, CombinePartials(expr.monoid), programs))
            results.update(zip(expr.outputs, finished, strict=True))
        return [results[tensor] for tensor in self.fusion.outputs]


class XlaFallback(NamedTuple):
    """What runs a Fusion whose kernels could not be made."""

    fusion: Fusion
    refusal: Refusal
    run: Callable[..., list[Any]]

    def call(self, operands: Sequence[TensorView]) -> Sequence[TensorView]:
        """Define its call in the active Fusion."""
        outputs = self.fusion.outputs
        label = ", ".join(dict.fromkeys(x.definition.label for x in outputs if x.definition))
        types = tuple(x.type for x in outputs)
        return define(XlaOp(tuple(operands), label, self.run, types, self.refusal))


@dataclass(eq=False, repr=False)
class KernelCall(OpaqueOp):
    report: KernelReport
    members: tuple[CompiledKernel, ...]  # several after horizontal fusion

    def by_member(
        self, operands: Iterable[T], results: Iterable[T]
    ) -> Iterator[tuple[CompiledKernel, list[T], dict[Buffer, T]]]:
        """Yield each member with its operands, and with its results by their buffers."""
        given, made = iter(operands), iter(results)
        for member in self.members:
            own = [next(given) for _ in member.fusion.inputs]
            yield member, own, {buffer: next(made) for buffer in member.lowered.kernel.outputs}


def replace_with_calls(
    fusion: Fusion, parts: Parts, kernels: Mapping[Segment, Any]
) -> tuple[Fusion, bool]:
    """Copy a Fusion with `kernel.call(...)` for each of these segments.

    Also tell whether it is finished: whether only calls and free views are left in it.
    """
    cloner, is_finished = Cloner(fusion.name, fusion.inputs), not fusion.schedule
    for part in parts:
        if isinstance(part, OpaqueOp):
            cloner.copy([part])
        elif (kernel := kernels.get(part)) is None:
            cloner.clones_of(part.outputs)
            is_finished = False
        else:
            operands, last = cloner.clones_of(part.inputs), part.stages[-1].tensor.definition
            with FusionGuard(cloner.fusion), located_at(last.location if last else None):
                cloner.moved.update(zip(part.outputs, kernel.call(operands), strict=True))
            is_finished &= not (isinstance(kernel, CompiledKernel) and kernel.lowered.unfinished)
    cloner.fusion.aliases = dict(fusion.aliases)
    return cloner.finish(fusion.outputs), is_finished


def replace_group(fusion: Fusion, group: Group, kernel: CompiledKernel) -> Fusion:
    """Copy a Fusion with `kernel.call(...)` for a group of its loops."""
    cloner, late = Cloner(fusion.name, fusion.inputs), waiting_for(group.members, fusion)
    exprs = [expr for expr in fusion.exprs() if expr not in group.members]
    cloner.copy(expr for expr in exprs if expr not in late)
    location = next(expr.location for expr in fusion.exprs() if expr in group.members)
    with FusionGuard(cloner.fusion), located_at(location):
        results = kernel.call([cloner.moved[tensor] for tensor in group.inputs])
    cloner.moved.update(zip(group.outputs, results, strict=True))
    cloner.copy(expr for expr in exprs if expr in late)
    cloner.fusion.aliases = dict(fusion.aliases)
    return cloner.finish(fusion.outputs)


@dataclass(frozen=True)
class Fallback:
    op: str
    reason: str
    location: str
    remedy: str

    @classmethod
    def beside_refs(cls, eqn: JaxprEqn) -> Fallback:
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

    on_shards: Callable[[Layout], Program]
    # Gives `run` and `on_shards` for kernels that write these results over these operands, if safe.
    overwriting: Callable[[tuple[tuple[int, int], ...]], tuple[Any, Callable[[Layout], Program]]]

    @property
    def on_one_device(self) -> Program:
        return self.on_shards(Layout(devices=1))


def kernel_calls_in(call: OpaqueOp) -> list[KernelCall]:
    """List the kernels that `call` runs. Those of a sharded call are as on one device."""
    if isinstance(call, ShardedCall):
        return call.on_one_device.kernel_calls
    return [call] if isinstance(call, KernelCall) else []


class Program:
    def __init__(self, fusion: Fusion, whole_bodies: Set[Jaxpr] = frozenset()) -> None:
        self.fusion = fusion
        self.whole_bodies = whole_bodies  # of the loops and branches that are inside its kernels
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
