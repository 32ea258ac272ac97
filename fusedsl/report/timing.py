"""Each kernel's time, beside that of `jax.jit` for the same operations and that of a plain copy."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from fusedsl.api.fuse import fuse
from fusedsl.backends.xla.evaluate import evaluate
from fusedsl.errors import FusionError
from fusedsl.ir.control_flow import WhileOp, nested_exprs
from fusedsl.report.kernels import Kernel
from fusedsl.tuning import trials

COPIED_BYTES = 256 << 20  # more than the caches hold


@dataclass(frozen=True)
class KernelTime:
    kernel: Kernel
    seconds: float
    jit_seconds: float

    @property
    def bytes_per_second(self) -> float:
        return self.kernel.bytes_moved / self.seconds


@dataclass(frozen=True)
class Timing:
    device: str
    bytes_per_second: float  # that a kernel reads and writes as it copies a large array
    kernels: list[KernelTime]  # one for each of the report's


def time_kernels(kernels: Sequence[Kernel]) -> Timing:
    backend = "cpu" if all(kernel.backend == "cpu" for kernel in kernels) else kernels[0].backend
    device = _device_for(kernels, backend)
    with trials.on_device(device):
        distinct = {kernel._call.run: kernel for kernel in kernels}
        seconds = {launcher: _time_beside_jit(kernel) for launcher, kernel in distinct.items()}
        times = [KernelTime(kernel, *seconds[kernel._call.run]) for kernel in kernels]
        return Timing(device.device_kind, _measure_bandwidth(backend), times)


def _device_for(kernels: Sequence[Kernel], backend: str) -> Any:
    if any(member.backend.interpret for kernel in kernels for member in kernel._call.members):
        raise FusionError("an interpreter's time says nothing about a GPU's: leave out `interpret`")
    try:
        return jax.local_devices(backend="cpu" if backend == "cpu" else "gpu")[0]
    except RuntimeError:
        raise FusionError("these kernels are for a GPU, and this machine has none") from None


def _time_beside_jit(kernel: Kernel) -> tuple[float, float]:
    call = kernel._call
    if any(isinstance(expr, WhileOp) for expr in nested_exprs(kernel.fusion.exprs())):
        return math.nan, math.nan  # made-up arguments might never end it
    with jax.enable_x64(any(x.dtype.itemsize == 8 for x in call.inputs) or jax.enable_x64.value):
        args = trials.make_arguments(call.inputs)
        ours = jax.jit(functools.partial(call.run))
        plain = jax.jit(functools.partial(evaluate, kernel.fusion))
        times = trials.race({"kernel": lambda: ours(*args), "jit": lambda: plain(*args)})
    return times["kernel"], times["jit"]


def _measure_bandwidth(backend: str) -> float:
    x = jax.device_put(np.ones(COPIED_BYTES // 4, np.float32))
    copy = fuse(lambda x: [x + 1], backend=backend, strict=True)
    return 2 * x.nbytes / trials.race({"copy": lambda: copy(x)})["copy"]
