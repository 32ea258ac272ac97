"""Horizontal fusion: several independent kernels as one, which has the programs of all."""

from collections.abc import Sequence

from fusedsl.backends.cpu.codegen import emitter
from fusedsl.backends.cpu.codegen.code import Definitions
from fusedsl.backends.cpu.host import Host
from fusedsl.backends.cpu.runtime.calls import NativeKernel
from fusedsl.backends.cpu.runtime.objects import frame_limit
from fusedsl.kernel.nodes import Kernel

# Its function, its programs, and where its inputs and its outputs start and how many there are.
_MEMBER = "{ptr, i64, i64, i64, i64, i64}"


def emit_together(members: Sequence[Kernel], name: str, cpu: Host) -> NativeKernel:
    """Emit one kernel, whose inputs are those of each member in turn, as are its outputs."""
    shared: Definitions = {}
    distinct = enumerate(dict.fromkeys(members))
    native = {kernel: emitter.emit(kernel, f"member{n}", cpu, shared) for n, kernel in distinct}
    operands = sum(len(kernel.inputs) for kernel in members)
    rows, streamed, read, written = [], list[int](), 0, 0
    for kernel in members:
        inputs, outputs = len(kernel.inputs), len(kernel.outputs)
        numbers = (kernel.programs, read, inputs, operands + written, outputs)
        fields = ", ".join(f"i64 {number}" for number in numbers)
        rows.append(f"{_MEMBER} {{ptr @{native[kernel].name}.program, {fields}}}")
        streamed += (written + result for result in native[kernel].streamed)
        read, written = read + inputs, written + outputs
    table = f"@members = private constant [{len(rows)} x {_MEMBER}] [{', '.join(rows)}]"
    widest = max(len(kernel.inputs) + len(kernel.outputs) for kernel in members)
    parts = [*shared.values(), *(one.ir for one in native.values()), table, _program(widest, cpu)]
    programs = sum(kernel.programs for kernel in members)
    scratch_bytes = max(one.scratch_bytes for one in native.values())
    return NativeKernel(name, "\n".join(parts), programs, scratch_bytes, tuple(streamed))


def _program(most_buffers: int, cpu: Host) -> str:
    """Write the function that finds a program's member, gathers its buffers and calls it."""
    names = ("function", "programs", "read", "inputs", "written", "outputs")
    fields = "\n  ".join(f"%{x} = extractvalue {_MEMBER} %member, {n}" for n, x in enumerate(names))
    return f"""
define internal void @program({emitter.PARAMETERS}) {frame_limit(cpu)} {{
entry:
  %own = alloca [{most_buffers} x ptr]
  br label %find
find:
  %at = phi ptr [@members, %entry], [%at.next, %find]
  %rest = phi i64 [%id, %entry], [%rest.next, %find]
  %member = load {_MEMBER}, ptr %at
  {fields}
  %at.next = getelementptr {_MEMBER}, ptr %at, i64 1
  %rest.next = sub i64 %rest, %programs
  %found = icmp ult i64 %rest, %programs
  br i1 %found, label %run, label %find
run:
  call void @gather(ptr %own, i64 0, ptr %buffers, i64 %read, i64 %inputs)
  call void @gather(ptr %own, i64 %inputs, ptr %buffers, i64 %written, i64 %outputs)
  call void %function(ptr %own, ptr %scratch, i64 %rest)
  ret void
}}
define internal void @gather(ptr %own, i64 %place, ptr %all, i64 %first, i64 %count) {{
  %to = getelementptr ptr, ptr %own, i64 %place
  %from = getelementptr ptr, ptr %all, i64 %first
  %bytes = mul i64 %count, 8
  call void @llvm.memcpy(ptr %to, ptr %from, i64 %bytes, i1 false)
  ret void
}}
"""
