"""A reaction-diffusion simulation inside `scan`, timed under jax.jit and with one `fuse`."""

import statistics
import timeit
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fusedsl import explain, fuse

FEED, KILL = 0.037, 0.06


def laplacian(u: Array) -> Array:
    """Nine points, on a torus."""
    padded = jnp.pad(u, 1, mode="wrap")
    sides = padded[:-2, 1:-1] + padded[2:, 1:-1] + padded[1:-1, :-2] + padded[1:-1, 2:]
    corners = padded[:-2, :-2] + padded[:-2, 2:] + padded[2:, :-2] + padded[2:, 2:]
    return 0.2 * sides + 0.05 * corners - u


def simulate(u: Array, v: Array, steps: int = 50) -> tuple[tuple[Array, Array], Array]:
    """The Gray-Scott model. Gives both concentrations, and the mean of `v` after each step."""

    def step(state: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], Array]:
        u, v = state
        reaction = u * v * v
        u = u + laplacian(u) - reaction + FEED * (1 - u)
        v = v + 0.5 * laplacian(v) + reaction - (FEED + KILL) * v
        return (u, v), v.mean()

    return jax.lax.scan(step, (u, v), length=steps)


def initial_state(size: int, dtype: str = "float32") -> tuple[Array, Array]:
    seeds = np.kron(np.random.default_rng(0).random((size // 8,) * 2) < 0.1, np.ones((8, 8)))
    return jnp.asarray(1 - 0.5 * seeds, dtype), jnp.asarray(0.25 * seeds, dtype)


def milliseconds(function: Callable, args: tuple) -> float:
    times = timeit.repeat(lambda: jax.block_until_ready(function(*args)), number=1, repeat=7)
    return 1e3 * statistics.median(times)


def main(size: int = 1024) -> None:
    state = initial_state(size)
    plain, fused = jax.jit(simulate), fuse(simulate)
    print(explain(fused, *state))
    for got, wanted in zip(*(jax.tree.leaves(f(*state)) for f in (fused, plain)), strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-4)

    fused_ms, plain_ms = milliseconds(fused, state), milliseconds(plain, state)
    print(
        f"Results match. fusedsl {fused_ms:.1f} ms, jax.jit {plain_ms:.1f} ms: "
        f"{plain_ms / fused_ms:.1f} times as fast."
    )


if __name__ == "__main__":
    main()
