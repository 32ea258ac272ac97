"""`explain`, which traces a function and reports what its fused parts compile to."""

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax

from fusedsl.api.arguments import is_array
from fusedsl.api.dispatch import Fused
from fusedsl.api.tracing import name_of
from fusedsl.errors import FusionError
from fusedsl_primitives import UNSUPPORTED_JAX

if TYPE_CHECKING:
    from fusedsl.report.report import Report


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> "Report":
    """Report the kernels of `fn(*args, **kwargs)`, and what is left to XLA and why.

    `fn` is a fused function or any JAX function that calls some. Where it takes an array, a
    `jax.ShapeDtypeStruct` will do. Results that `fn` does not use are dropped, as under `jax.jit`.
    """
    if not callable(fn):
        raise FusionError(f"explain takes a function and then its arguments, not {fn!r}")
    if UNSUPPORTED_JAX:
        raise FusionError(f"there are no kernels to explain: {UNSUPPORTED_JAX}")
    from fusedsl.report.report import Report  # which imports the whole compiler

    if inspect.ismethod(fn) and isinstance(fn.__func__, Fused):
        args, fn = (fn.__self__, *args), fn.__func__
    if isinstance(fn, Fused):
        from fusedsl_primitives import with_donation  # which an unsupported JAX lacks

        traced = fn.trace(*args, **kwargs)
        return Report(name_of(fn), with_donation(getattr(traced, "traced", traced)))  # NNX wraps it
    leaves, structure = jax.tree.flatten((args, kwargs))

    def on_arrays(*arrays: Any) -> list[Any]:
        given = iter(arrays)
        traced = [next(given) if is_array(x) else x for x in leaves]
        args, kwargs = jax.tree.unflatten(structure, traced)
        return list(filter(is_array, jax.tree.leaves(fn(*args, **kwargs))))

    return Report(name_of(fn), jax.make_jaxpr(on_arrays)(*filter(is_array, leaves)))
