"""`explain`: what a function's fusions compile to, without running anything."""

import inspect
from collections.abc import Callable
from typing import Any

import jax

from fusedsl.arguments import is_array
from fusedsl.dispatch import Fused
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
    if inspect.ismethod(fn) and isinstance(fn.__func__, Fused):
        args, fn = (fn.__self__, *args), fn.__func__
    if isinstance(fn, Fused):
        from fusedsl_primitives import with_donation  # which an unsupported JAX lacks

        traced = fn.trace(*args, **kwargs)
        return Report(name_of(fn), with_donation(getattr(traced, "traced", traced)))  # NNX wraps it
    leaves, structure = jax.tree.flatten((args, kwargs))

    def on_arrays(*arrays: Any) -> list[Any]:
        given = iter(arrays)
        args, kwargs = jax.tree.unflatten(
            structure, [next(given) if is_array(x) else x for x in leaves]
        )
        return list(filter(is_array, jax.tree.leaves(fn(*args, **kwargs))))

    return Report(name_of(fn), jax.make_jaxpr(on_arrays)(*filter(is_array, leaves)))
