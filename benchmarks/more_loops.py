"""Loops of other kinds than those of whole_programs.py, each as users write it."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from benchmarks.programs import Program, Recipe
from benchmarks.whole_programs import normal

MORE_LOOPS: dict[str, Recipe] = {}


def program(draw: Callable, *, train: bool = False, wide: bool = False) -> Callable:
    """Register a function. `draw` makes its arguments, which are 64-bit if it is `wide`."""

    def register(function: Callable) -> Callable:
        def make(dtype: str) -> Program:
            return Program(function, tuple(map(jnp.asarray, draw(np.random.default_rng(0)))))

        MORE_LOOPS[function.__name__] = Recipe("more_loops", make, train, needs_x64=wide)
        return function

    return register


def dominant(rng: np.random.Generator, n: int) -> Any:
    """Draw a symmetric matrix whose diagonal outweighs the rest."""
    root = normal(rng, n, n)
    return root @ root.T / n + 2 * np.eye(n)


# In float64


@program(lambda r: (normal(r, 5, 3, scale=4), normal(r, 5, 3, scale=0.2)), train=True, wide=True)
def five_bodies(positions: Array, velocities: Array) -> Any:
    """Symplectic steps of a small system with softened gravity."""

    def step(state: Any, _: Any) -> Any:
        x, v = state
        gaps = x[None] - x[:, None]
        v = v + 1e-3 * (gaps * ((gaps**2).sum(-1, keepdims=True) + 1.0) ** -1.5).sum(1)
        return (x + 1e-3 * v, v), None

    return lax.scan(step, (positions, velocities), length=10_000)[0][0]


@program(lambda r: (r.uniform(-2, 0.5, (300, 1)), r.uniform(-1.2, 1.2, (1, 400))), wide=True)
def mandelbrot(real: Array, imaginary: Array) -> Any:
    """Trip counts differ widely between neighbours, under two levels of `vmap`."""

    def escape(a: Any, b: Any) -> Any:
        step = lambda s: (s[0] ** 2 - s[1] ** 2 + a, 2 * s[0] * s[1] + b, s[2] + 1)
        inside = lambda s: (s[0] ** 2 + s[1] ** 2 < 4) & (s[2] < 60)
        return lax.while_loop(inside, step, (0.0, 0.0, 0))[2]

    return jax.vmap(jax.vmap(escape, (None, 0)), (0, None))(real[:, 0], imaginary[0])


@program(lambda r: (normal(r, 50_000, scale=0.02), [1e-5, 0.1, 0.85]), train=True, wide=True)
def garch_likelihood(returns: Array, weights: Array) -> Any:
    def step(variance: Any, r: Any) -> Any:
        cost = jnp.log(variance) + r**2 / variance
        return weights[0] + weights[1] * r**2 + weights[2] * variance, cost

    return lax.scan(step, returns.var(), returns)[1].mean()


# Triangular nests, which update one row or element a step


@program(lambda r: (dominant(r, 96),))
def elimination_by_rows(a: Array) -> Any:
    """Gaussian elimination with partial pivoting."""
    n = len(a)

    def column(k: Any, a: Any) -> Any:
        best = jnp.argmax(jnp.where(jnp.arange(n) >= k, jnp.abs(a[:, k]), -1))
        a = a.at[k].set(a[best]).at[best].set(a[k])
        row = lambda i, a: a.at[i].add(-a[i, k] / a[k, k] * a[k])
        return lax.fori_loop(k + 1, n, row, a)

    return lax.fori_loop(0, n, column, a)


@program(lambda r: (dominant(r, 80),), wide=True)
def cholesky_by_elements(a: Array) -> Any:
    def row(i: Any, low: Any) -> Any:
        def element(j: Any, low: Any) -> Any:
            rest = a[i, j] - low[i] @ low[j]
            return low.at[i, j].set(lax.cond(i == j, jnp.sqrt, lambda x: x / low[j, j], rest))

        return lax.fori_loop(0, i + 1, element, low)

    return lax.fori_loop(0, len(a), row, jnp.zeros_like(a))


@program(lambda r: (normal(r, 64, 64),))
def gauss_seidel(source: Array) -> Any:
    def cell(i: Any, j: Any, u: Any) -> Any:
        around = u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1]
        return u.at[i, j].set((around + source[i, j]) / 4)

    row = lambda i, u: lax.fori_loop(1, 63, lambda j, u: cell(i, j, u), u)
    return lax.fori_loop(0, 20, lambda _, u: lax.fori_loop(1, 63, row, u), jnp.zeros_like(source))


@program(lambda r: (r.integers(1, 60, 500), r.uniform(0, 1, 500)))
def knapsack(weights: Array, values: Array) -> Any:
    """Dynamic programming, with a shift by data at each step."""

    def take(best: Any, item: Any) -> Any:
        fits = jnp.arange(len(best)) >= item[0]
        return jnp.where(fits, jnp.maximum(best, jnp.roll(best, item[0]) + item[1]), best), None

    return lax.scan(take, jnp.zeros(2000), (weights, values))[0]


@program(lambda r: (normal(r, 24, 24), normal(r, 5000, 24)))
def viterbi(transition: Array, evidence: Array) -> Any:
    """A scan that keeps the best predecessors, and one back that follows them."""

    def forward(score: Any, e: Any) -> Any:
        paths = score[:, None] + transition
        return paths.max(0) + e, paths.argmax(0)

    score, before = lax.scan(forward, evidence[0], evidence[1:])
    return lax.scan(lambda s, row: (row[s], s), score.argmax(), before, reverse=True)[1]


@program(lambda r: (normal(r, 32, 120), normal(r, 32, 120)), train=True)
def time_warping(left: Array, right: Array) -> Any:
    """Soft dynamic time warping of many pairs, and its gradient."""

    def distance(a: Any, b: Any) -> Any:
        def next_row(row: Any, x: Any) -> Any:
            def cell(before: Any, inputs: Any) -> Any:
                diagonal, above, y = inputs
                cost = (x - y) ** 2 - jax.nn.logsumexp(-jnp.stack([before, diagonal, above]))
                return cost, cost

            rest = lax.scan(cell, row[0] + 1, (row[:-1], row[1:], b))[1]
            return jnp.concatenate([row[:1] + 1, rest]), None

        return lax.scan(next_row, jnp.arange(b.size + 1.0), a)[0][-1]

    return jax.vmap(distance)(left, right)


# Simulators and samplers


@program(lambda r: (normal(r, 4, 2), 3))
def cart_poles(policy: Array, seed: Array) -> Any:
    """An environment under `vmap`, with a random policy and a reset in a branch."""
    reset = lambda key: jax.random.uniform(key, (4,), minval=-0.05, maxval=0.05)

    def step(state: Any, key: Any) -> Any:
        acting, resetting = jax.random.split(key)
        force = jnp.array([-10.0, 10.0])[jax.random.categorical(acting, state @ policy)]
        _, speed, angle, spin = state
        push = (force + 0.05 * spin**2 * jnp.sin(angle)) / 1.1
        turn = (9.8 * jnp.sin(angle) - jnp.cos(angle) * push) / (0.67 - jnp.cos(angle) ** 2 / 22)
        state += 0.02 * jnp.array([speed, push - turn * jnp.cos(angle) / 22, spin, turn])
        is_done = (jnp.abs(state[0]) > 2.4) | (jnp.abs(state[2]) > 0.21)
        return lax.cond(is_done, lambda: reset(resetting), lambda: state), ~is_done

    episode = lambda key: lax.scan(step, reset(key), jax.random.split(key, 200))[1].mean()
    return jax.vmap(episode)(jax.random.split(jax.random.key(seed), 1000))


@program(lambda r: (r.uniform(0.1, 0.4, 2), 5), train=True)
def option_price(terms: Array, seed: Array) -> Any:
    """Paths of a stochastic volatility, whose parameters all paths share."""

    def step(state: Any, key: Any) -> Any:
        noise = 0.06 * jax.random.normal(key, (2, 10_000))
        volatility = state[1] * jnp.exp(terms[1] * noise[1])
        return (state[0] * (1 + volatility * noise[0]), volatility), None

    start = jnp.ones(10_000), jnp.full(10_000, terms[0])
    prices = lax.scan(step, start, jax.random.split(jax.random.key(seed), 250))[0][0]
    return jnp.maximum(prices - 1, 0).mean()


@program(lambda r: (normal(r, 256, 8), r.integers(0, 2, 256)))
def logistic_descent(features: Array, labels: Array) -> Any:
    """An optimizer's whole run, with the gradient inside."""
    loss = lambda w: jnp.mean(jnp.logaddexp(0, features @ w) - labels * (features @ w))

    def step(_: Any, state: Any) -> Any:
        momentum = 0.9 * state[1] + jax.grad(loss)(state[0])
        return state[0] - 0.05 * momentum, momentum

    return lax.fori_loop(0, 2000, step, (jnp.zeros(8), jnp.zeros(8)))[0]


@program(lambda r: (r.uniform(-1, 1, 24), normal(r, 24, 3, scale=0.3)), train=True)
def kinematic_chain(angles: Array, offsets: Array) -> Any:
    """No loop of JAX's at all: many small products in a row."""
    pose = jnp.eye(4)
    for angle, offset in zip(angles, offsets, strict=True):
        c, s = jnp.cos(angle), jnp.sin(angle)
        turn = jnp.array([[0, 0, 1], [c, -s, 0], [s, c, 0]])
        pose = pose @ jnp.eye(4).at[:3, :3].set(turn).at[:3, 3].set(offset)
    return pose[:3, 3]


# Adaptive solvers from Diffrax


def solve_van_der_pol(start: Any, damping: Any) -> Any:
    import diffrax  # only these rows need it

    field = diffrax.ODETerm(lambda t, y, c: jnp.array([y[1], c * (1 - y[0] ** 2) * y[1] - y[0]]))
    return diffrax.diffeqsolve(
        *(field, diffrax.Tsit5(), 0.0, 20.0, 0.1, start, damping),
        saveat=diffrax.SaveAt(ts=jnp.linspace(0, 20, 50)),
        stepsize_controller=diffrax.PIDController(rtol=1e-8, atol=1e-8),
    ).ys


@program(lambda r: ([2.0, 0.0], 1.5), wide=True)
def adaptive_solver(start: Array, damping: Array) -> Any:
    return solve_van_der_pol(start, damping)


@program(lambda r: (normal(r, 256, 2), r.uniform(0.5, 2, 256)), wide=True)
def adaptive_ensemble(starts: Array, dampings: Array) -> Any:
    return jax.vmap(solve_van_der_pol)(starts, dampings)
