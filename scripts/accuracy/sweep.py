"""Running functions through `fuse`, and finding their worst errors. It needs 64-bit types on."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from fusedsl import fuse
from fusedsl.backends.cpu.host import host
from fusedsl.backends.gpu.cards import has_triton
from fusedsl.ir.dtypes import BF16, F16, F32, F64, FLOATS, DType
from scripts.accuracy.arguments import few_arguments, many_arguments, near
from scripts.accuracy.functions import FUNCTIONS, Function
from scripts.accuracy.screening import hardest_arguments

_CHUNK = 1 << 16


class Worst(NamedTuple):
    error: float  # in ulp
    function: str
    dtype: str
    backend: str
    arguments: tuple[float, ...]
    result: float
    allowed: float

    @property
    def is_miss(self) -> bool:
        return not self.error <= self.allowed

    def __str__(self) -> str:
        call = f"{self.function}({', '.join(map(repr, self.arguments))}) = {self.result!r}"
        return f"{self.backend}, {self.dtype}: {call} is {self.error:.3g} ulp off"


def sweep(names: Sequence[str], older: str | None) -> list[Worst]:
    """Return the worst errors for an older processor, or for this one and the GPU back ends."""
    if older:
        os.environ["FUSEDSL_CPU"] = older
    jax.config.update("jax_enable_x64", True)
    found = []
    for dtype in FLOATS:
        print(f"{dtype} on {host().cpu_name}", file=sys.stderr)
        for arity in sorted({FUNCTIONS[name].arity for name in names}):
            functions = [FUNCTIONS[name] for name in names if FUNCTIONS[name].arity == arity]
            found += _sweep_alike(functions, dtype, with_gpu=not older)
    cpu = f"cpu ({host().cpu_name})"
    return [worst._replace(backend=cpu) if worst.backend == "cpu" else worst for worst in found]


def _sweep_alike(functions: Sequence[Function], dtype: DType, with_gpu: bool) -> list[Worst]:
    arity = functions[0].arity
    arguments = [many_arguments(dtype, arity)]
    if (dtype, arity) == (F32, 1):
        arguments += [hardest_arguments(f)[None] for f in functions if f.is_elementary]
    backends = ["cpu", "triton"] if with_gpu and has_triton() else ["cpu"]
    found = worst_errors(functions, np.hstack(arguments), backends)
    if dtype == F64:  # no wider kernel can search for it, so look closer where it is worst
        for worst in [worst for worst in found if worst.allowed]:
            function = FUNCTIONS[worst.function]
            found += worst_errors([function], near(worst.arguments), [worst.backend])
    if with_gpu and (taken := [f for f in functions if mosaic_takes(f, dtype)]):
        found += worst_errors(taken, few_arguments(dtype, arity), ["mosaic"])  # it is slow
    return found


def mosaic_takes(function: Function, dtype: DType) -> bool:
    """Tell whether Mosaic GPU runs the function itself, and does not hand it to Triton."""
    result = jax.eval_shape(function.jax, *[jax.ShapeDtypeStruct((), dtype)] * function.arity)
    return {dtype, result.dtype} <= {BF16, F16, F32} and function.name != "rem"


def worst_errors(
    functions: Sequence[Function], arguments: np.ndarray, backends: Sequence[str]
) -> list[Worst]:
    """Return each function's worst on each back end. `arguments` has a row for each parameter."""
    kernels = [_fused(functions, backend) for backend in backends]
    found: dict[tuple[str, str], Worst] = {}
    for chunk in _chunks(arguments):
        by_function = zip(*(kernel(*chunk) for kernel in kernels), strict=True)
        for function, results in zip(functions, by_function, strict=True):
            for worst in _worst_of(function, chunk, dict(zip(backends, results, strict=True))):
                key = worst.function, worst.backend
                found[key] = max(found.get(key, worst), worst, key=lambda each: each.error)
    return list(found.values())


def _chunks(arguments: np.ndarray) -> Iterator[list[np.ndarray]]:
    """Yield chunks of one length, so that they share their kernels. The last wraps around."""
    for start in range(0, arguments.shape[1], _CHUNK):
        yield list(arguments.take(np.arange(start, start + _CHUNK), 1, mode="wrap"))


def _fused(functions: Sequence[Function], backend: str) -> Callable[..., list[np.ndarray]]:
    """Compile for a GPU if the back end can use one, and otherwise for its interpreter."""
    capability = float(getattr(jax.devices()[0], "compute_capability", 0))
    interpret = {"cpu": False, "triton": not capability, "mosaic": capability < 9}[backend]
    device = jax.devices("cpu" if backend == "cpu" else None)[0]

    def elementary(*xs: jax.Array) -> list[jax.Array]:
        return [function.jax(*xs) for function in functions]

    fused = jax.jit(fuse(elementary, backend=backend, interpret=interpret, strict=True))
    return lambda *xs: list(map(np.asarray, fused(*jax.device_put(xs, device))))


def _worst_of(
    function: Function, arguments: Sequence[np.ndarray], results: dict[str, np.ndarray]
) -> Iterator[Worst]:
    dtype = arguments[0].dtype
    rows = function.errors(arguments, list(results.values()))
    for (backend, result), errors in zip(results.items(), rows, strict=True):
        at = errors.argmax()
        call = tuple(float(x[at]) for x in arguments), float(result[at])
        allowed = function.allowed_error(dtype)
        yield Worst(float(errors[at]), function.name, dtype.name, backend, *call, allowed)
