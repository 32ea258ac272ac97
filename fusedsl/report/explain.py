"""`explain`: what a function's fusions compile to, without running anything."""

from collections.abc import Callable
from typing import Any

import jax

from fusedsl.arguments import separate
from fusedsl.errors import FusionError
from fusedsl.report.report import Report
from fusedsl.tracing import name_of
from fusedsl_primitives import UNSUPPORTED_JAX


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Report the kernels of `fn(*args, **kwargs)`, and what is left to XLA and why.

    `fn` is a fused function or any JAX function that calls some. Where it takes an array, a
    `jax.ShapeDtypeStruct` will do. Results that `fn` does not use are dropped, as under `jax.jit`.
    """
    if not callable(fn):
        raise FusionError(f"explain takes a function and then its arguments, not {fn!r}")
    if UNSUPPORTED_JAX:
        raise FusionError(f"there are no kernels to explain: {UNSUPPORTED_JAX}")
    skeleton, arrays = separate((args, kwargs))

    def on_arrays(*traced: Any) -> list[Any]:
        args, kwargs = skeleton.fill(traced)
        return separate(fn(*args, **kwargs))[1]

    return Report(name_of(fn), jax.make_jaxpr(on_arrays)(*arrays))
