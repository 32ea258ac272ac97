"""Compiles a kernel's LLVM IR for this machine and calls it from JAX, through XLA's FFI."""

import functools
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType

import jax
import numpy as np

from fusedsl.backends.cpu.exclusive import exclusive
from fusedsl.backends.cpu.host import host
from fusedsl.backends.cpu.runtime import ffi, linking
from fusedsl.backends.cpu.runtime.handler import Plan, ScratchHome, dispatcher_ir, handler_ir
from fusedsl.backends.cpu.runtime.objects import Object, from_source
from fusedsl.backends.cpu.scratch import aligned
from fusedsl.errors import FusionError, InternalError, Refusal

# For each worker. A kernel's own frame comes on top, and `objects.py` bounds that.
STACK_SCRATCH_BYTES = 64 << 10  # a guess: an eighth of a small thread's stack
HEAP_SCRATCH_BYTES = 4 << 20  # a guess at what XLA's memory analysis may as well miss
MOST_SCRATCH_BYTES = 1 << 40  # so that XLA's sums of sizes cannot overflow


@dataclass(frozen=True)
class NativeKernel:
    """LLVM IR that defines `void @program(ptr %buffers, ptr %scratch, i64 %id)`.

    The function runs once for each id below `programs`, on several threads. `%buffers` holds the
    data pointers of the operands and then the results. `%scratch` is `scratch_bytes` of
    uninitialised, 64-byte-aligned memory that no other running program shares.

    A driver also defines `@lead`, which takes a crew in place of the id and shares its phases.
    """

    name: str
    ir: str
    programs: int
    scratch_bytes: int
    streamed: tuple[int, ...]  # the results that are written with aligned non-temporal stores
    crew: int = 1  # the most threads that its phases can occupy


def launch(
    kernel: NativeKernel,
    operands: Sequence[jax.Array],
    results: Sequence[jax.ShapeDtypeStruct],
    aliases: Mapping[int, int] = MappingProxyType({}),
) -> list[jax.Array]:
    """Call `kernel`. `aliases` maps an operand to the result that takes over its buffer."""
    if not all(0 <= result < len(results) for result in kernel.streamed):
        raise InternalError(f"{kernel.name} streams {kernel.streamed} of {len(results)} results")
    plan = _plan(kernel)
    outputs = list(results)
    if plan.scratch_home is ScratchHome.LAST_RESULT:
        outputs.append(jax.ShapeDtypeStruct((plan.workers, plan.scratch_bytes), np.uint8))
    call = jax.ffi.ffi_call(_register(kernel), outputs, input_output_aliases=dict(aliases))
    sizes = np.array([output.size * output.dtype.itemsize for output in outputs], np.int64)
    return list(call(*operands, result_bytes=sizes))[: len(results)]


@functools.cache
def why_unusable() -> Refusal | None:
    """Say why XLA cannot call kernels, which can only be so with a header that is not checked."""
    installed, declared = ffi.header_version(), ffi.declared_version()
    # With another major version, even the records of the handshake may have moved.
    is_compatible = installed is None or installed[0] == declared[0]
    if installed == declared or (is_compatible and _accepts_handlers()):
        return None
    theirs = "an unknown version" if installed is None else "version {}.{}".format(*installed)
    return Refusal(
        f"this jaxlib has {theirs} of XLA's foreign function interface, and does not serve "
        f"version {declared[0]}.{declared[1]}, which fusedsl's CPU kernels use",
        "upgrade fusedsl, or install an older jaxlib",
    )


def _accepts_handlers() -> bool:
    jax.devices("cpu")  # until its client exists, XLA only queues a handler, and fails later
    empty = "define internal void @program(ptr %buffers, ptr %scratch, i64 %id) { ret void }"
    try:
        _register(NativeKernel("fusedsl_handshake", empty, 1, 0, ()))
    except jax.errors.JaxRuntimeError:
        return False
    return True


def target_name(kernel: NativeKernel) -> str:
    """Return the name under which `kernel` appears in HLO and in profiles."""
    compiled = f"{host().cpu_name} {sorted(host().features)} {source_of(kernel)}"
    return f"{kernel.name}_{hashlib.sha256(compiled.encode()).hexdigest()[:16]}"


def _plan(kernel: NativeKernel) -> Plan:
    scratch_bytes = aligned(kernel.scratch_bytes)
    if scratch_bytes > MOST_SCRATCH_BYTES:
        raise FusionError(
            f"{kernel.name} stages {scratch_bytes:,} bytes for each thread, and the limit is "
            f"{MOST_SCRATCH_BYTES:,}: split its loops by smaller factors"
        )
    if scratch_bytes <= STACK_SCRATCH_BYTES:
        home = ScratchHome.STACK
    elif scratch_bytes <= HEAP_SCRATCH_BYTES:
        home = ScratchHome.HEAP
    else:
        home = ScratchHome.LAST_RESULT
    workers = max(1, min(kernel.programs, host().cores))
    return Plan(kernel.programs, workers, scratch_bytes, home, kernel.crew, kernel.streamed)


def source_of(kernel: NativeKernel) -> str:
    """Return the whole module: the kernel and its handler."""
    return kernel.ir + handler_ir(_plan(kernel))


def _register(kernel: NativeKernel) -> str:
    """Make `kernel` known to XLA, compiling it unless the same code is loaded already."""
    if (target := target_name(kernel)) not in linking.TARGETS:
        with exclusive():
            code = from_source(kernel.name, source_of(kernel), host())
            linking.register(target, code, _dispatcher())
    return target


@functools.cache
def _dispatcher() -> Object:
    return from_source("fusedsl_dispatcher", dispatcher_ir(host()), host())
