"""Simpler forms, on JAX's public interface, of what `fuse` needs even to be a plain `jax.jit`."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax


def caller_location() -> tuple[str, int] | None:
    return None


def hide_from_tracebacks(path: str) -> None:
    """Leave the frames in, since only a private function can hide them."""


@contextmanager
def plain_settings(x64: bool) -> Iterator[None]:
    """Let jax.numpy refuse no promotion. `x64` turns 64-bit types on."""
    with (
        jax.enable_x64(x64 or jax.enable_x64.value),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
    ):
        yield


def transparent_jit(fn: Callable[..., Any], jit: Any = jax.jit, **options: Any) -> Any:
    return jit(fn, **options)


def static_arguments(fn: Callable[..., Any], numbers: Any, names: Any) -> frozenset[int | str]:
    given = {*(numbers or ()), *(names or ())}
    pairs = enumerate(inspect.signature(fn).parameters if given else ())
    return frozenset(given.union(*(pair for pair in pairs if not given.isdisjoint(pair))))


def is_transformed() -> bool:
    return False


def is_staging() -> bool:
    return False


def with_short_traceback(fn: Any) -> Any:
    return fn
