"""Fuse a layer norm: see its kernels, check its results, and time it beside jax.jit."""

import statistics
import timeit
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

from fusedsl import explain, fuse


def layer_norm(x: jax.Array, scale: jax.Array, bias: jax.Array) -> jax.Array:
    centered = x - x.mean(-1, keepdims=True)
    return centered * jax.lax.rsqrt(x.var(-1, keepdims=True) + 1e-5) * scale + bias


def with_backward(layer: Callable) -> Callable:
    def step(cotangent: jax.Array, *args: jax.Array) -> Any:
        output, pull_back = jax.vjp(layer, *args)
        return output, pull_back(cotangent)

    return step


def milliseconds(function: Callable, args: tuple) -> float:
    times = timeit.repeat(lambda: jax.block_until_ready(function(*args)), number=1, repeat=11)
    return 1e3 * statistics.median(times)


def compare(title: str, fused: Callable, plain: Callable, *args: jax.Array) -> None:
    print(f"== {title} ==")
    print(explain(fused, *args))

    fused, plain = jax.jit(fused), jax.jit(plain)
    for got, wanted in zip(*(jax.tree.leaves(f(*args)) for f in (fused, plain)), strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-4 * float(abs(wanted).max()))

    fused_ms, plain_ms = milliseconds(fused, args), milliseconds(plain, args)
    print(
        f"Results match. fusedsl {fused_ms:.2f} ms, jax.jit {plain_ms:.2f} ms: "
        f"{plain_ms / fused_ms:.1f} times as fast.\n"
    )


def main() -> None:
    normal = partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    x, cotangent = jax.device_put((normal((8192, 1024)), normal((8192, 1024))))
    args = (x, *jax.device_put((normal(1024), normal(1024))))

    fused = fuse(layer_norm)  # or write @fuse above the definition
    compare("forward", fused, layer_norm, *args)
    compare("with backward", with_backward(fused), with_backward(layer_norm), cotangent, *args)


if __name__ == "__main__":
    main()
