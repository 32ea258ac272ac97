"""The back ends, behind one interface."""

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass

import jax

from fusedsl.errors import FusionError
from fusedsl.kernel.nodes import Kernel
from fusedsl.kernel.prefetch import prefetch_inputs
from fusedsl.kernel.proofs import prove
from fusedsl.kernel.streaming import stream_stores
from fusedsl.kernel.unswitch import unswitch
from fusedsl.options import Options
from fusedsl.schedule.target import GPU, Target, cpu_target

Launcher = Callable[..., list[jax.Array]]  # from a kernel's inputs to its outputs

_DEFAULTS = {"cpu": "cpu", "cuda": "triton", "gpu": "triton"}  # by platform


@dataclass(frozen=True)
class Backend:
    name: str
    target: Target
    interpret: bool = False

    def taking(self, kernel: Kernel, name: str) -> tuple["Backend", str]:
        """The back end that will emit `kernel`, and why, if it is not this one."""
        return self, ""

    def legalize(self, kernel: Kernel) -> Kernel:
        if self.name != "cpu":  # on a GPU, masks cost next to nothing and warps hide latency
            return kernel
        kernel = unswitch(kernel)
        kernel = stream_stores(kernel, self.target)
        return prefetch_inputs(kernel, self.target)

    def emit(self, kernel: Kernel, name: str) -> Launcher:
        """Each back end is imported when first used: LLVM and Pallas are both slow to load."""
        if os.environ.get("FUSEDSL_PROVE"):
            prove(kernel, name)
        if self.name == "triton":
            from fusedsl.backends.triton import emitter as triton

            return functools.partial(triton.launch, kernel, name, self.interpret)
        from fusedsl.backends.cpu import emitter, host, runtime

        native = emitter.emit(kernel, name, host.host())
        results = [jax.ShapeDtypeStruct(buffer.shape, buffer.dtype) for buffer in kernel.outputs]
        return lambda *operands: runtime.launch(native, operands, results, kernel.alias_numbers)


def choose_backend(options: Options, platform: str) -> Backend | None:
    """None leaves everything to XLA."""
    default = "triton" if options.interpret else _DEFAULTS.get(platform, "xla")
    name = options.backend or default
    if name == "xla":
        return None
    if not options.interpret and name != _DEFAULTS.get(platform):
        advice = "; interpret=True runs it anywhere" if name != "cpu" else ""
        raise FusionError(f"backend={name!r} cannot compile for the platform {platform!r}{advice}")
    if name == "triton":
        return Backend(name, GPU, options.interpret)
    from fusedsl.backends.cpu.host import host

    return Backend(name, cpu_target(host().cores, host().vector_bytes, host().l2_bytes))
