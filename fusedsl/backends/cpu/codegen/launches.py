"""Translates each `Launch` of a driver, by gathering the phase's addresses and calling it."""

from collections.abc import Mapping

from fusedsl.backends.cpu.codegen.code import memory_type
from fusedsl.backends.cpu.codegen.indices import Indices
from fusedsl.backends.cpu.runtime.calls import NativeKernel
from fusedsl.backends.cpu.runtime.crew import launch_ir
from fusedsl.backends.cpu.scratch import ALIGNMENT, aligned
from fusedsl.kernel.nodes import Buffer, Choice, Kernel, Launch, Place, launches_of


class Launches:
    def __init__(self, indices: Indices, pointers: Mapping[Buffer, str], cores: int) -> None:
        self.indices, self.code, self.pointers, self.cores = indices, indices.code, pointers, cores
        self.phases: dict[Kernel, NativeKernel] = {}
        self._tables: dict[Launch, str] = {}

    @property
    def scratch_bytes(self) -> int:
        """Return what the phases need, after the driver's own scratch."""
        sizes = (aligned(x.scratch_bytes) * self._workers(x) for x in self.phases.values())
        return max(sizes, default=0)

    @property
    def crew(self) -> int:
        """Count the threads that the widest phase can occupy, at any depth."""
        widths = (max(x.crew, min(x.programs, self.cores)) for x in self.phases.values())
        return max(widths, default=1)

    def _workers(self, phase: NativeKernel) -> int:
        return self.cores if phase.programs > 1 else 1  # any of the crew may claim a program

    def reserve(self, launch: Launch) -> None:
        """Make room on the stack for a phase's addresses."""
        nbytes = aligned(8 * len(launch.places))  # helpers read it, so it shares no line
        self._tables[launch] = self.code.assign(f"alloca [{nbytes} x i8], align {ALIGNMENT}")

    def emit(self, launch: Launch, scratch: str) -> None:
        code, table, phase = self.code, self._tables[launch], self.phases[launch.kernel]
        for number, place in enumerate(launch.places):
            entry = code.assign(f"getelementptr ptr, ptr {table}, i64 {number}")
            code.emit(f"store ptr {self._pointer(place)}, ptr {entry}")
        program, arguments = f"@{phase.name}.program", f"ptr {table}, ptr {scratch}"
        if launches_of(launch.kernel):
            return code.emit(f"call void @{phase.name}.lead({arguments}, ptr %crew)")
        if phase.programs == 1:
            return code.emit(f"call void {program}({arguments}, i64 0)")
        code.definitions["launch"] = launch_ir()
        sizes = f"i64 {aligned(phase.scratch_bytes)}, i64 {phase.programs}"
        code.emit(f"call void @launch(ptr %crew, ptr {program}, {arguments}, {sizes})")

    def _pointer(self, place: Place) -> str:
        assign = self.code.assign
        if not isinstance(place, Choice):
            base, offset = self.pointers[place.buffer], self.indices.scalar(place.offset)
            element = memory_type(place.buffer.dtype)
            return assign(f"getelementptr {element}, ptr {base}, i64 {offset}")
        which = self.indices.scalar(place.which)
        chosen, *others = map(self._pointer, place.options)
        for number, other in enumerate(others, 1):
            is_this = assign(f"icmp eq i64 {which}, {number}")
            chosen = assign(f"select i1 {is_this}, ptr {other}, ptr {chosen}")
        return chosen
