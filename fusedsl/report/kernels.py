"""A kernel as a report shows it, and the helpers that all parts of a report share."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from fusedsl.ir.edit.cloner import Cloner
from fusedsl.ir.fusion import Fusion, FusionGuard, Location, describe, located_at
from fusedsl.ir.tensor import TensorView, add_input, stored_as
from fusedsl.kernel import nodes
from fusedsl.kernel.nodes import Buffer, walk
from fusedsl.kernel.printer import format_kernel
from fusedsl.kernel.tiles import shape_of, size_of
from fusedsl.ops.views import reshape
from fusedsl.program.program import CompiledKernel, KernelCall, Program, kernel_calls_in
from fusedsl.schedule.planning import ExtractedSegment
from fusedsl.schedule.steps import text_of

T = TypeVar("T")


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
        """List the lines of the user's source that it comes from, each as "file:line"."""
        return list(map(describe, locations_of(self._call)))

    @property
    def in_place(self) -> int:
        """Count the results that it writes over its operands."""
        return len(self._call.taken_over)

    @property
    def updates(self) -> str:
        """Put `in_place` into words, or return "" if it is zero."""
        return f"updates {plural(self.in_place, 'array')} in place" if self.in_place else ""

    @property
    def tiling(self) -> str:
        kernels = [member.lowered.kernel for member in self._call.members]
        if phases := [phase for kernel in kernels for phase in _all_phases(kernel)]:
            most = max(phase.programs for phase in phases)
            return f"{plural(len(phases), 'phase')} of up to {plural(most, 'program')}"
        programs = sum(kernel.programs for kernel in kernels)
        tiles = (x.tile for kernel in kernels for x in walk(kernel.body))
        largest = max(tiles, key=size_of, default=nodes.Tile())
        tile = "x".join(map(str, shape_of(largest))) or "1"
        return f"{plural(programs, 'program')}, tiles of {tile}"

    @property
    def fusion(self) -> Fusion:
        """Return what it computes, after the passes."""
        return splice([member.part for member in self._call.members], {})[0].fusion

    @property
    def schedule(self) -> str:
        return self._join_texts(lambda member: text_of(member.steps))

    @property
    def ir(self) -> str:
        """Print its loops over tiles, as its emitter gets them."""
        return self._join_texts(lambda member: format_kernel(member.kernel))

    @property
    def source(self) -> str:
        """Print its LLVM IR, or the operations that Pallas is given."""
        return self._join_texts(lambda x: x.backend.source(x.kernel, x.report.name))

    def _join_texts(self, text: Callable[[CompiledKernel], str]) -> str:
        """Join the texts of the kernels that share this launch."""
        return "\n\n".join(map(text, self._call.members))


def _all_phases(kernel: nodes.Kernel) -> list[nodes.Kernel]:
    """List the phases of a driver, with those of an inner driver in its place."""
    return [x for phase in nodes.phases_of(kernel) for x in _all_phases(phase) or [phase]]


def group_by(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    found = defaultdict(list)
    for item in items:
        found[key(item)].append(item)
    return list(found.values())


def plural(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def locations_of(call: KernelCall) -> list[Location]:
    exprs = (expr for member in call.members for expr in member.part.fusion.exprs())
    return sort_locations(expr.location for expr in exprs)


def sort_locations(locations: Iterable[Location]) -> list[Location]:
    return [*sorted({location for location in locations if location is not None})]


def results_by_buffer(member: CompiledKernel) -> dict[Buffer, TensorView]:
    """Map each output buffer to the result of `member.part` that it holds, whole or in partials."""
    own = dict(zip(member.fusion.outputs, member.part.fusion.outputs, strict=True))
    results = {buffer: own[x] for x, buffer in member.lowered.results.items()}
    for expr, partials in member.lowered.unfinished.items():
        results |= dict.fromkeys(partials, next(own[x] for x in expr.outputs if x in own))
    return results


def kernels_of(program: Program) -> list[Kernel]:
    """List the kernels. An argument or result adds to the minimum of the first to touch it."""
    uncounted = set(map(stored_as, [*program.fusion.inputs, *program.fusion.outputs]))
    kernels = []
    for call in program.calls:
        ends = uncounted.intersection(map(stored_as, (*call.inputs, *call.outputs)))
        uncounted -= ends
        minimum = sum(tensor.nbytes for tensor in ends)
        for each in kernel_calls_in(call):
            report, share = each.report, min(minimum, each.report.bytes_moved)
            minimum -= share
            facts = report.name, report.scheduler, report.backend, report.bytes_moved
            kernels.append(Kernel(*facts, share, report.note, each))
    return kernels


def splice(
    parts: Sequence[ExtractedSegment], links: Mapping[TensorView, TensorView]
) -> tuple[ExtractedSegment, set[TensorView]]:
    """Join segments into one, and also return the stages that came from the last of them.

    `links` maps some inputs of a segment to the outputs of the one before that they stand for.
    """
    cloner = Cloner(parts[0].fusion.name, [])
    fusion, stages, own = cloner.fusion, [], []
    for part in parts:
        earlier, cloner.moved = cloner.moved, {}
        with FusionGuard(fusion), located_at(None):
            for x in part.fusion.inputs:
                if x in links and earlier:
                    cloner.moved[x] = reshape(earlier[links[x]], x.shape)
                else:
                    cloner.moved[x] = add_input(fusion, x.type)
        fusion.outputs += cloner.clones_of(part.fusion.outputs)
        stages += (own := [cloner.moved[stage] for stage in part.stages])
    return ExtractedSegment(fusion, stages), set(own)
