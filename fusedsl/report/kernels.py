"""A kernel as a report shows it."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from fusedsl.ir.fusion import Fusion, Location, describe
from fusedsl.kernel.nodes import walk
from fusedsl.kernel.printer import format_kernel
from fusedsl.kernel.tiles import shape_of, size_of
from fusedsl.program import Generated, KernelCall, Program, ShardedCall
from fusedsl.report.splicing import spliced
from fusedsl.segment.roots import stored_as
from fusedsl_primitives import Layout


@dataclass(frozen=True)
class Kernel:
    name: str  # as in the HLO and in profiles
    scheduler: str
    backend: str
    bytes_moved: int
    minimum_bytes: int  # its share of its fusion's: arguments that it reads first, and results
    note: str  # why it is on another back end than was asked for, or takes another pass
    _call: KernelCall = field(repr=False, compare=False)

    @property
    def lines(self) -> list[str]:
        """Of the user's source, each as "file:line"."""
        return list(map(describe, locations_of(self._call)))

    @property
    def in_place(self) -> int:
        """How many of its results it writes over its operands."""
        return len(self._call.taken_over)

    @property
    def updates(self) -> str:
        """What `in_place` says, in words. Empty if it is zero."""
        count = self.in_place
        return f"updates {count} array{'s' * (count != 1)} in place" if count else ""

    @property
    def tiling(self) -> str:
        kernels = [member.lowered.kernel for member in self._call.members]
        programs = sum(kernel.programs for kernel in kernels)
        largest = max((x.tile for kernel in kernels for x in walk(kernel.body)), key=size_of)
        tile = "x".join(map(str, shape_of(largest))) or "1"
        return f"{programs:,} program{'s' * (programs != 1)}, tiles of {tile}"

    @property
    def fusion(self) -> Fusion:
        """What it computes, after the passes."""
        return spliced([member.part for member in self._call.members], {}).part.fusion

    @property
    def schedule(self) -> str:
        return self._of_each(lambda member: "\n".join(map(str, member.steps)))

    @property
    def ir(self) -> str:
        """Its loops over tiles, as its emitter gets them."""
        return self._of_each(lambda member: format_kernel(member.kernel))

    @property
    def source(self) -> str:
        """LLVM IR, or the operations that Pallas is given."""
        return self._of_each(lambda x: x.backend.source(x.kernel, x.report.name))

    def _of_each(self, text: Callable[[Generated], str]) -> str:
        """Siblings that share a launch follow each other."""
        return "\n\n".join(map(text, self._call.members))


def locations_of(call: KernelCall) -> list[Location]:
    exprs = (expr for member in call.members for expr in member.part.fusion.exprs())
    return in_order(expr.location for expr in exprs)


def in_order(locations: Iterable[Location]) -> list[Location]:
    return [*sorted({location for location in locations if location is not None})]


def kernels_of(program: Program) -> list[Kernel]:
    """Each argument and result counts towards the minimum of the first call that touches it."""
    uncounted = set(map(stored_as, [*program.fusion.inputs, *program.fusion.outputs]))
    kernels = []
    for call in program.calls:
        ends = uncounted.intersection(map(stored_as, (*call.inputs, *call.outputs)))
        uncounted -= ends
        minimum = sum(tensor.nbytes for tensor in ends)
        if isinstance(call, ShardedCall):
            own = call.on_shards(Layout(devices=1)).kernel_calls
        else:
            own = [call] if isinstance(call, KernelCall) else []
        for each in own:
            report, share = each.report, min(minimum, each.report.bytes_moved)
            minimum -= share
            facts = report.name, report.scheduler, report.backend, report.bytes_moved
            kernels.append(Kernel(*facts, share, report.note, each))
    return kernels
