"""Compiles LLVM IR to object code for a processor, and keeps that on disk for the next process."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

from fusedsl.backends.cpu.exclusive import llvm
from fusedsl.backends.cpu.host import Host, detected_features
from fusedsl.errors import FusionError, InternalError
from fusedsl.support.cache import Store, key_of, release

STORE = Store("kernels", most_bytes=256 << 20)

# Of one function, with its spilled vectors. Threads have as little as 512 KiB of stack on macOS.
MOST_FRAME_BYTES = 256 << 10
_TOO_DEEP = "fusedsl frame too large"


def frame_limit(cpu: Host) -> str:
    """Return the attributes of a function whose frame may be large.

    Only the register allocator knows that size, and llvmlite does not tell it. But on x86 LLVM
    calls a chosen function before it takes a frame of a chosen size, so the object has that name.
    """
    probe = f'"probe-stack"="{_TOO_DEEP}" "stack-probe-size"="{MOST_FRAME_BYTES}"'
    return probe if cpu.is_x86 else ""


class Object(NamedTuple):
    """Object code, which is compiled or read only if it has to be linked."""

    name: str
    key: str  # in `STORE`
    code: Callable[[], bytes]


def from_source(name: str, source: str, cpu: Host) -> Object:
    return Object(name, _key_for(source, cpu), lambda: object_code(name, source, cpu))


def from_store(name: str, key: str) -> Object | None:
    code = STORE.read(key)
    return None if code is None else Object(name, key, lambda: code)


def object_code(name: str, source: str, cpu: Host) -> bytes:
    key = _key_for(source, cpu)
    if (code := STORE.read(key)) is None:
        machine = _target_machine(cpu)
        with _optimized(name, source, machine) as module:
            code = machine.emit_object(module)
        STORE.write(key, code)
    if _TOO_DEEP.encode() in code:
        raise FusionError(
            f"{name} keeps so many values at once that it needs {MOST_FRAME_BYTES >> 10} KiB or "
            "more of a thread's stack: unroll it less, or fuse less into it"
        )
    return code


def assembly_of(name: str, source: str, cpu: Host) -> str:
    machine = _target_machine(cpu)
    with _optimized(name, source, machine) as module:
        return machine.emit_assembly(module)


def _key_for(source: str, cpu: Host) -> str:
    versions = release("llvmlite"), llvm.llvm_version_info
    return key_of(versions, cpu.triple, cpu.cpu_name, _flags(cpu), source)


@contextmanager
def _optimized(name: str, source: str, machine: llvm.TargetMachine) -> Iterator[llvm.ModuleRef]:
    """Parse and optimize `source`. Free the module before its context, or it is freed twice."""
    # The parser takes the alignment of loads and stores from the layout, so that comes first.
    header = f'target datalayout = "{machine.target_data}" target triple = "{machine.triple}" '
    with llvm.create_context() as context, ExitStack() as modules:
        try:
            module = modules.enter_context(llvm.parse_assembly(header + source, context))
            module.verify()
        except RuntimeError as error:
            raise InternalError(f"{name} is not valid LLVM IR: {error}") from None
        _optimize(module, machine)
        yield module


def _optimize(module: llvm.ModuleRef, machine: llvm.TargetMachine) -> None:
    # Kernels arrive vectorized and unrolled: these passes would only cost time.
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_vectorization = tuning.slp_vectorization = False
    tuning.loop_interleaving = tuning.loop_unrolling = False
    builder = llvm.create_pass_builder(machine, tuning)
    passes = builder.getModulePassManager()
    passes.run(module, builder)
    # llvmlite 0.50 never frees a pass manager, because another base class hides this method.
    with suppress(AttributeError):
        llvm.NewPassManager._dispose(passes)
        passes.detach()


@functools.cache
def _flags(cpu: Host) -> str:
    # Absent features are named too: a virtual machine may hide some that the CPU's name implies.
    same_family = cpu.is_x86 == llvm.get_process_triple().startswith("x86_64")
    absent = detected_features().keys() - cpu.features if same_family else ()
    flags = [f"-{name}" for name in sorted(absent)] + [f"+{name}" for name in sorted(cpu.features)]
    return ",".join([*flags, "-prefer-256-bit"] if cpu.is_x86 else flags)


@functools.cache
def _target_machine(cpu: Host) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    # LLVM 22 looks for a CRC along every path through a loop's integer arithmetic. With random
    # bits in the loop, those are too many for it ever to finish.
    llvm.set_option("fusedsl", "-disable-loop-idiom-hashrecognize")
    # The small code model reaches constants without spending a register on each address.
    return llvm.Target.from_triple(cpu.triple).create_target_machine(
        cpu.cpu_name, _flags(cpu), reloc="pic", codemodel="small"
    )
