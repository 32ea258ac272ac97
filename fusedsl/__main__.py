"""`python -m fusedsl`: the versions, the devices, and whether a kernel runs on each back end."""

import platform
import sys
import warnings
from typing import Any

import jax
import numpy as np

from fusedsl import fuse
from fusedsl.backends.cpu.host import host
from fusedsl.backends.registry import choose_backend
from fusedsl.errors import Refusal
from fusedsl.support import cache, faults, switches
from fusedsl.support.options import Options
from fusedsl_primitives import find_card

BACKENDS = ("cpu", "triton", "mosaic")


def main() -> int:
    print(f"Python {platform.python_version()} on {platform.system()} {platform.machine()}")
    print(faults.installed_versions())
    print(f"Cache: {cache.root() or 'off'}")
    cpu = host()
    print(f"Processor: {cpu.cpu_name}, {cpu.cores} cores, {8 * cpu.vector_bytes}-bit vectors")
    print(f"Devices: {', '.join(f'{x} ({x.device_kind})' for x in jax.devices())}")
    if switches.is_on(switches.DISABLE):
        print(f"{switches.DISABLE} has turned all fusion off, so no kernel is checked.")
        return 0
    failures, has_gpu = 0, jax.default_backend() == "gpu"
    for backend in BACKENDS:
        device = jax.devices("gpu" if has_gpu and backend != "cpu" else "cpu")[0]
        interpret = backend != "cpu" and not has_gpu
        options = Options(backend, interpret=interpret)
        chosen = choose_backend(options, device.platform, find_card([device]))
        if isinstance(chosen, Refusal):
            print(f"{backend:>7}: leaves all to XLA: {chosen.reason}")
            continue
        fault = _check_softmax(backend, device, interpret)
        where = "only in the interpreter, for there is no GPU" if interpret else f"on {device}"
        where += f" ({chosen.note})" if chosen.note else ""
        print(f"{backend:>7}: {f'FAILS {where}: {fault}' if fault else f'works {where}'}")
        failures += bool(fault)
    return failures


def _check_softmax(backend: str, device: Any, interpret: bool) -> str | None:
    """Run a softmax on a back end, and return what went wrong, if anything."""
    x = np.random.default_rng(0).standard_normal((8, 128), np.float32)
    exact = np.exp(x, dtype=np.float64)
    softmax = fuse(jax.nn.softmax, backend=backend, strict=True, interpret=interpret)
    try:
        with jax.default_device(device), warnings.catch_warnings(action="ignore"):
            result = np.asarray(softmax(x))
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    is_right = np.allclose(result, exact / exact.sum(1, keepdims=True), rtol=1e-5, atol=0)
    return None if is_right else "a softmax is wrong"


if __name__ == "__main__":
    sys.exit(main())
