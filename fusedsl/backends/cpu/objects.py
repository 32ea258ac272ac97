"""From LLVM IR to object code for a processor, which is kept on disk for the next process."""

import functools
import hashlib

import llvmlite
import llvmlite.binding as llvm

from fusedsl.backends.cpu.host import Host, detected_features
from fusedsl.cache import Store, key_of
from fusedsl.errors import FusionError

STORE = Store("kernels", "bin", most_bytes=256 << 20)
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def object_code(name: str, source: str, cpu: Host) -> bytes:
    """An entry is a checksum of its key and its code, and then that code."""
    versions = llvmlite.__version__, llvm.llvm_version_info
    key = key_of(versions, cpu.triple, cpu.cpu_name, _flags(cpu), source)
    entry = STORE.read(key) or b""
    checksum, code = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
    if checksum != _checksum(key, code):
        machine = _target_machine(cpu)
        code = machine.emit_object(_optimized(name, source, machine))
        STORE.write(key, _checksum(key, code) + code)
    return code


def assembly_of(name: str, source: str, cpu: Host) -> str:
    machine = _target_machine(cpu)
    return machine.emit_assembly(_optimized(name, source, machine))


def _checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def _optimized(name: str, source: str, machine: llvm.TargetMachine) -> llvm.ModuleRef:
    # The parser takes the alignment of loads and stores from the layout, so that comes first.
    header = f'target datalayout = "{machine.target_data}" target triple = "{machine.triple}" '
    try:
        module = llvm.parse_assembly(header + source, llvm.create_context())
        module.verify()
    except RuntimeError as error:
        raise FusionError(f"{name} is not valid LLVM IR: {error}") from None
    # Kernels arrive vectorized and unrolled: these passes would only cost time.
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_vectorization = tuning.slp_vectorization = False
    tuning.loop_interleaving = tuning.loop_unrolling = False
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    return module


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
    # The small code model reaches constants without spending a register on each address.
    return llvm.Target.from_triple(cpu.triple).create_target_machine(
        cpu.cpu_name, _flags(cpu), reloc="pic", codemodel="small"
    )
