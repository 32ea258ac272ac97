"""`python -m fusedsl`: the versions, the devices, and whether a kernel runs on each back end."""

import importlib.metadata
import platform
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from fusedsl import cache, fuse, switches
from fusedsl.backends.cpu.host import host
from fusedsl.backends.registry import Backend, choose_backend
from fusedsl.errors import Refusal
from fusedsl.options import Options
from fusedsl_primitives import find_card

PACKAGES = ("fusedsl", "jax", "jaxlib", "llvmlite", "islpy")


def main() -> int:
    print(f"Python {platform.python_version()} on {platform.system()} {platform.machine()}")
    found = (x for name in PACKAGES for x in importlib.metadata.distributions(name=name))
    print(", ".join(dict.fromkeys(f"{x.name} {x.version}" for x in found)))
    print(f"Cache: {cache.root() or 'off'}")
    print(
        f"Processor: {host().cpu_name}, {host().cores} cores, {8 * host().vector_bytes}-bit vectors"
    )
    print(f"Devices: {', '.join(f'{x} ({x.device_kind})' for x in jax.devices())}")
    if switches.is_on(switches.DISABLE):
        print(f"{switches.DISABLE} has turned all fusion off, so no kernel is checked.")
        return 0
    failures = 0
    for backend, device, interpret in _back_ends():
        chosen = _chosen(backend, device, interpret)
        if isinstance(chosen, Refusal):
            print(f"{backend:>7}: leaves all to XLA: {chosen.reason}")
            continue
        fault = _fault(backend, device, interpret)
        where = "only in the interpreter, for there is no GPU" if interpret else f"on {device}"
        where += f" ({chosen.note})" if chosen.note else ""
        print(f"{backend:>7}: {f'FAILS {where}: {fault}' if fault else f'works {where}'}")
        failures += bool(fault)
    return failures


def _back_ends() -> Iterator[tuple[str, Any, bool]]:
    yield "cpu", (cpu := jax.devices("cpu")[0]), False
    has_gpu = jax.default_backend() == "gpu"
    for backend in ("triton", "mosaic"):
        yield backend, jax.devices()[0] if has_gpu else cpu, not has_gpu


def _chosen(backend: str, device: Any, interpret: bool) -> Backend | Refusal:
    return choose_backend(
        Options(backend, interpret=interpret), device.platform, find_card([device])
    )


def _fault(backend: str, device: Any, interpret: bool) -> str | None:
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
