"""From Python functions to jaxprs."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
from jax._src.util import weakref_lru_cache
from jax.extend.core import Jaxpr

from fusedsl_primitives.inlining import inline

Function = TypeVar("Function", bound=Callable[..., Any])

# From JAX 0.11, `inline=True` waits until lowering, which would hide fusions from each other.
_INLINE_WHEN_TRACING = jax.Inline.JAX_EARLY if hasattr(jax, "Inline") else True


def trace(fn: Callable[..., Sequence[Any]], avals: Sequence[Any]) -> tuple[Jaxpr, list[Any]]:
    """`fn` as a jaxpr with plain calls inlined, and what it closes over: its leading inputs."""
    return inline(jax.make_jaxpr(fn)(*avals))


def cached_by_jaxpr(fn: Function) -> Function:
    """Remember results while the first argument lives, separately for each of JAX's settings."""
    return weakref_lru_cache(fn)  # type: ignore[return-value]


def transparent_jit(
    fn: Callable[..., Any], static_argnums: int | tuple[()] = ()
) -> Callable[..., Any]:
    """`jax.jit` for its caches and its fast dispatch. It leaves no call in an outer trace."""
    return jax.jit(fn, static_argnums=static_argnums, inline=_INLINE_WHEN_TRACING)
