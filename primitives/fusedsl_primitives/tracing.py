"""From Python functions to jaxprs."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
from jax._src import core
from jax._src.api_util import fun_signature, resolve_argnums
from jax._src.interpreters import batching
from jax._src.interpreters import partial_eval as pe
from jax._src.util import weakref_lru_cache
from jax.extend.core import Jaxpr

from fusedsl_primitives.inlining import inline

Function = TypeVar("Function", bound=Callable[..., Any])

# From JAX 0.11, `inline=True` waits until lowering, which would hide fusions from each other.
_INLINE_WHEN_TRACING = jax.Inline.JAX_EARLY if hasattr(jax, "Inline") else True


def trace(fn: Callable[..., Sequence[Any]], avals: Sequence[Any]) -> tuple[Jaxpr, list[Any]]:
    """Return `fn` as a jaxpr with plain calls inlined, and the constants that lead its inputs."""
    return inline(jax.make_jaxpr(fn)(*avals))


def cached_by_jaxpr(fn: Function) -> Function:
    """Remember results while the first argument lives, separately for each of JAX's settings."""
    return weakref_lru_cache(fn)  # type: ignore[return-value]


def transparent_jit(fn: Callable[..., Any], jit: Any = jax.jit, **options: Any) -> Any:
    """Apply `jit` for its caches and fast dispatch, but leave no call in an outer trace."""
    return jit(fn, **options | {"inline": _INLINE_WHEN_TRACING})


def static_arguments(fn: Callable[..., Any], numbers: Any, names: Any) -> frozenset[int | str]:
    """Return the numbers and the names of the arguments that `jax.jit` would take as static."""
    *_, numbers, names = resolve_argnums(fn, fun_signature(fn), None, None, numbers, names)
    return frozenset([*numbers, *names])


def is_transformed() -> bool:
    """Tell whether what runs now is under a transformation of JAX's other than `vmap`."""
    trace = core.trace_ctx.trace
    while isinstance(trace, batching.BatchTrace):
        trace = trace.parent_trace
    return trace is not core.eval_trace


def is_staging() -> bool:
    """Tell whether what runs now goes into a jaxpr, as under `jit` but not under a bare `grad`."""
    trace = core.trace_ctx.trace
    while trace is not None and not isinstance(trace, pe.DynamicJaxprTrace):
        trace = getattr(trace, "parent_trace", None)
    return trace is not None
