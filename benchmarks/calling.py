"""What an eager call costs, beside a jitted one: `python -m benchmarks.calling`."""

import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fusedsl import fuse

CALLS, ROUNDS = 500, 40


def cases() -> dict[str, tuple[Callable[..., Any], tuple[Any, ...]]]:
    """Make functions that compute next to nothing, with their arguments."""
    x, leaves = jnp.ones(8), {str(n): jnp.full(8, n / 2) for n in range(100)}
    scale_all = lambda tree, rate: jax.tree.map(lambda leaf: leaf * rate, tree)  # noqa: E731
    return {
        "An array": (lambda x: x + 1, (x,)),
        "An array and a float": (lambda x, rate: x * rate, (x, 0.5)),
        "100 leaves in": (lambda tree: tree["0"] + tree["99"], (leaves,)),
        "100 leaves and a float in, 100 out": (scale_all, (leaves, 0.5)),
    }


def seconds_per_call(function: Callable[..., Any], args: tuple[Any, ...]) -> float:
    start = time.perf_counter()
    for _ in range(CALLS):
        result = function(*args)
    jax.block_until_ready(result)
    return (time.perf_counter() - start) / CALLS


def main() -> None:
    print("| Arguments | `jax.jit` | `fuse` | Ratio |\n| --- | --- | --- | --- |")
    for name, (function, args) in cases().items():
        pair = jax.jit(function), fuse(function)
        jax.tree.map(np.testing.assert_array_equal, *(each(*args) for each in pair))
        rounds = [[seconds_per_call(each, args) for each in pair] for _ in range(ROUNDS)]
        plain, fused = np.median(rounds, 0) * 1e6
        print(f"| {name} | {plain:.1f} µs | {fused:.1f} µs | {fused / plain:.2f} |")


if __name__ == "__main__":
    main()
