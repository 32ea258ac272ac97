"""From Python functions to jaxprs."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Jaxpr

from fusedsl_primitives.inlining import inline

# From JAX 0.11, `inline=True` waits until lowering, which would hide fusions from each other.
_INLINE_WHEN_TRACING = jax.Inline.JAX_EARLY if hasattr(jax, "Inline") else True


def trace(fn: Callable[..., Sequence[Any]], avals: Sequence[Any]) -> tuple[Jaxpr, list[Any]]:
    """`fn` as a jaxpr with plain calls inlined, and what it closes over: its leading inputs."""
    return inline(jax.make_jaxpr(fn)(*avals))


def transparent_jit(fn: Callable[..., Any], static_argnums: int) -> Callable[..., Any]:
    """`jax.jit` for its caches and its fast dispatch. It leaves no call in an outer trace."""
    return jax.jit(fn, static_argnums=static_argnums, inline=_INLINE_WHEN_TRACING)
