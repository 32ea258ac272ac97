"""Time compilation: of each kernel, of a deep model against jax.jit, and of the import."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp

from benchmarks import workloads
from benchmarks.ready import TOKENS, WIDTH, block_of, transformer
from benchmarks.workloads import WORKLOADS, with_backward
from fusedsl import explain, fuse

LAYERS = 60
_IMPORT = "import jax.numpy, time; t = time.time(); import fusedsl; print(time.time() - t)"


def _shaped(shape: tuple[int, ...], dtype: Any = "float32", *_: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, dtype)


def _seconds_to_compile(function: Callable, *args: Any) -> float:
    """From tracing to XLA's executable."""
    start = time.perf_counter()
    jax.jit(function).lower(*args).compile()
    return time.perf_counter() - start


def seconds_per_kernel() -> list[float]:
    """Each workload's whole compilation, shared among its kernels."""
    _seconds_to_compile(fuse(jnp.tanh, strict=True), _shaped((9,)))  # loads LLVM
    shares = []
    for workload in WORKLOADS.values():
        with mock.patch.object(workloads, "normal", _shaped):
            args = workload.make_args("float32")
        fused = fuse(workload.function, strict=True)
        steps: list[tuple[Any, Any]] = [(fused, args)]
        if workload.train is not None:
            steps.append((with_backward(fused), (jax.eval_shape(workload.function, *args), *args)))
        for step, given in steps:
            seconds, count = _seconds_to_compile(step, *given), len(explain(step, *given).kernels)
            shares += [seconds / count] * count
    return shares


def seconds_for_model(wrap: Callable[[Callable], Callable], layers: int, width: int) -> float:
    block = block_of(_shaped, width)
    step = jax.value_and_grad(wrap(lambda *args: transformer(*args)))
    return _seconds_to_compile(step, [block] * layers, _shaped((*TOKENS, width)))


def seconds_to_import() -> float:
    runs = (subprocess.check_output([sys.executable, "-c", _IMPORT]) for _ in range(5))
    return statistics.median(map(float, runs))


def main() -> None:
    os.environ["FUSEDSL_CACHE"] = "off"
    shares = seconds_per_kernel()
    print(f"median of {len(shares)} kernels: {1e3 * statistics.median(shares):.0f} ms")
    # At different widths, so that the deep model finds none of its kernels made already.
    shallow = seconds_for_model(fuse, LAYERS // 10, 2 * WIDTH)
    deep, plain = (seconds_for_model(wrap, LAYERS, WIDTH) for wrap in (fuse, lambda f: f))
    print(f"{LAYERS} layers with backward: {deep:.1f} s, {deep / plain:.2f} times jax.jit's")
    print(f"{LAYERS // 10} layers: {shallow:.1f} s, so ten times the graph: {deep / shallow:.1f}x")
    print(f"import, after JAX's: {1e3 * seconds_to_import():.0f} ms")


if __name__ == "__main__":
    main()
