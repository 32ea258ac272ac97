"""What real programs spend their time in, besides layers. Each is plain JAX, as users write it."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy import linalg, special

from benchmarks.programs import Program, Recipe

WHOLE_PROGRAMS: dict[str, Recipe] = {}
_NARROW = {"float64": np.float32, "int64": np.int32, "complex128": np.complex64}


def program(family: str, draw: Callable, *, train: bool = True) -> Callable[[Callable], Callable]:
    """Register a function. `draw` makes its arguments from a NumPy generator, in fixed types."""

    def register(function: Callable) -> Callable:
        def make(dtype: str) -> Program:
            drawn = map(np.asarray, draw(np.random.default_rng(0)))
            args = tuple(jnp.asarray(x, _NARROW.get(x.dtype.name, x.dtype)) for x in drawn)
            return Program(function, args)

        WHOLE_PROGRAMS[function.__name__] = Recipe(family, make, has_backward=train)
        return function

    return register


def normal(rng: np.random.Generator, *shape: int, scale: float = 1.0) -> Any:
    return scale * rng.standard_normal(shape)


# Loops whose carry is independent along some axis


@program("loops", lambda r: (normal(r, 4096, 2), r.uniform(0.1, 0.5, 4096)))
def oscillator_ensemble(states: Array, damping: Array) -> Any:
    """Runge-Kutta steps, written for one oscillator and batched by `vmap`."""

    def solve(y: Any, c: Any) -> Any:
        slope = lambda y: jnp.array([y[1], -c * y[1] - y[0] - y[0] ** 3])

        def step(y: Any, _: Any) -> Any:
            a = slope(y)
            b = slope(y + 0.005 * a)
            d = slope(y + 0.005 * b)
            e = slope(y + 0.01 * d)
            return y + 0.01 / 6 * (a + 2 * b + 2 * d + e), None

        return lax.scan(step, y, length=500)[0]

    return jax.vmap(solve)(states, damping)


@program(
    "loops",
    lambda r: (
        normal(r, 1024, 512),
        r.uniform(0.01, 0.1, (1024, 512)),
        -r.uniform(0.5, 2, (512, 16)),
        normal(r, 1024, 16),
        normal(r, 1024, 16),
    ),
)
def selective_scan(x: Array, dt: Array, a: Array, b: Array, c: Array) -> Any:
    """A state-space layer. The states of all steps should never be in memory together."""

    def step(h: Any, inputs: Any) -> Any:
        x, dt, b, c = inputs
        h = jnp.exp(dt[:, None] * a) * h + (dt * x)[:, None] * b
        return h, h @ c

    return lax.scan(step, jnp.zeros_like(a), (x, dt, b, c))[1]


@program(
    "loops",
    lambda r: (r.uniform(-1, 0, (8192, 128)), r.uniform(3, 4, (8192, 128)), normal(r, 8192, 128)),
)
def tridiagonal_solves(off: Array, diagonal: Array, right: Array) -> Any:
    """The Thomas algorithm along the contiguous axis: one sweep down and one back."""

    def solve(off: Any, diagonal: Any, right: Any) -> Any:
        def down(previous: Any, row: Any) -> Any:
            pivot = row[1] - row[0] * previous[0]
            reduced = row[0] / pivot, (row[2] - row[0] * previous[1]) / pivot
            return reduced, reduced

        def up(following: Any, row: Any) -> Any:
            return (row[1] - row[0] * following,) * 2

        rows = lax.scan(down, (0.0, 0.0), (off, diagonal, right))[1]
        return lax.scan(up, 0.0, rows, reverse=True)[1]

    return jax.vmap(solve)(off, diagonal, right)


@program("loops", lambda r: (r.uniform(0, 6, 200_000), r.uniform(0, 0.9, 200_000)), train=False)
def kepler_newton(anomaly: Array, eccentricity: Array) -> Any:
    """A `while_loop` under `vmap`: each element stops when it has converged."""

    def solve(m: Any, e: Any) -> Any:
        error = lambda x: x - e * jnp.sin(x) - m
        unfinished = lambda s: (jnp.abs(error(s[0])) > 1e-5) & (s[1] < 50)
        step = lambda s: (s[0] - error(s[0]) / (1 - e * jnp.cos(s[0])), s[1] + 1)
        return lax.while_loop(unfinished, step, (jnp.float32(3), 0))[0]

    return jax.vmap(solve)(anomaly, eccentricity)


@program("loops", lambda r: (r.integers(0, 4, (64, 200)), r.integers(0, 4, (64, 200))), train=False)
def edit_distances(left: Array, right: Array) -> Any:
    """A loop in a loop, on integers."""

    def distance(a: Any, b: Any) -> Any:
        def next_row(row: Any, letter: Any) -> Any:
            def cell(before: Any, inputs: Any) -> Any:
                diagonal, above, other = inputs
                best = jnp.minimum(jnp.minimum(before, above) + 1, diagonal + (letter != other))
                return best, best

            rest = lax.scan(cell, row[0] + 1, (row[:-1], row[1:], b))[1]
            return jnp.concatenate([row[:1] + 1, rest]), None

        return lax.scan(next_row, jnp.arange(b.size + 1), a)[0][-1]

    return jax.vmap(distance)(left, right)


# Loops of small operations


@program("loops", lambda r: (np.cumsum(normal(r, 10_000, 2, scale=0.1), 0), [0.1, 0.5]))
def kalman_likelihood(observations: Array, noise: Array) -> Any:
    """Four states and two observations: tiny products and a Cholesky solve at every step."""
    move, see = jnp.eye(4) + 0.1 * jnp.eye(4, k=2), jnp.eye(2, 4)

    def step(belief: Any, y: Any) -> Any:
        mean, cov = move @ belief[0], move @ belief[1] @ move.T + noise[0] * jnp.eye(4)
        factor = linalg.cho_factor(see @ cov @ see.T + noise[1] * jnp.eye(2), lower=True)
        gain, surprise = linalg.cho_solve(factor, see @ cov).T, y - see @ mean
        cost = (
            surprise @ linalg.cho_solve(factor, surprise) / 2 + jnp.log(jnp.diag(factor[0])).sum()
        )
        return (mean + gain @ surprise, cov - gain @ see @ cov), cost

    return lax.scan(step, (jnp.zeros(4), jnp.eye(4)), observations)[1].mean()


@program("loops", lambda r: (normal(r, 16, 16), normal(r, 20_000, 16)))
def hidden_markov_filter(logits: Array, evidence: Array) -> Any:
    transition = jax.nn.log_softmax(logits)

    def step(belief: Any, e: Any) -> Any:
        joint = special.logsumexp(belief[:, None] + transition, axis=0) + e
        total = special.logsumexp(joint)
        return joint - total, total

    return lax.scan(step, jnp.full(16, -np.log(16), "float32"), evidence)[1].mean()


@program(
    "loops",
    lambda r: (
        normal(r, 1000, 8, 32),
        normal(r, 32, 96, scale=0.15),
        normal(r, 32, 96, scale=0.15),
    ),
)
def small_gru(inputs: Array, w: Array, u: Array) -> Any:
    def step(h: Any, x: Any) -> Any:
        (xr, xz, xn), (hr, hz, hn) = jnp.split(x @ w, 3, -1), jnp.split(h @ u, 3, -1)
        keep = jax.nn.sigmoid(xz + hz)
        h = keep * h + (1 - keep) * jnp.tanh(xn + jax.nn.sigmoid(xr + hr) * hn)
        return h, h

    return lax.scan(step, jnp.zeros((8, 32)), inputs)[1]


@program("loops", lambda r: (normal(r, 5000), r.uniform(0.05, 0.3, 24)))
def scalar_filters(signal: Array, rates: Array) -> Any:
    """A carry of many scalar leaves, with a branch."""

    def step(levels: Any, x: Any) -> Any:
        updated = {}
        for n, (name, level) in enumerate(sorted(levels.items())):
            x = updated[name] = level + rates[n] * jnp.tanh(x - level)
        return updated, lax.cond(x > 0, jnp.log1p, jnp.expm1, x)

    return lax.scan(step, {f"{n:02}": jnp.float32(0) for n in range(24)}, signal)[1]


@program("loops", lambda r: (normal(r, 10), 7), train=False)
def langevin_chain(start: Array, seed: Array) -> Any:
    """One chain, with a key in the carry."""
    force = jax.grad(lambda x: -jnp.sum(jnp.logaddexp(x, -x)) - jnp.sum(jnp.diff(x) ** 2) / 2)

    def step(carry: Any, _: Any) -> Any:
        key, draw = jax.random.split(carry[1])
        x = carry[0] + 0.05 * force(carry[0]) + 0.1**0.5 * jax.random.normal(draw, (10,))
        return (x, key), x

    return lax.scan(step, (start, jax.random.key(seed)), length=20_000)[1]


# Loops over grids


def laplacian(u: Array) -> Any:
    padded = jnp.pad(u, 1)
    return padded[:-2, 1:-1] + padded[2:, 1:-1] + padded[1:-1, :-2] + padded[1:-1, 2:] - 4 * u


@program("loops", lambda r: (normal(r, 180, 190), normal(r, 180, 190), normal(r, 400)))
def leapfrog_in_cache(pressure: Array, flow: Array, source: Array) -> Any:
    """Small fields that are updated in turn, by slices, with a source on one edge."""

    def step(t: Any, fields: Any) -> Any:
        p, x, y = fields
        p = p.at[0].set(source[t])
        x = x.at[1:].add(-0.4 * (p[1:] - p[:-1]))
        y = y.at[:, 1:].add(-0.4 * (p[:, 1:] - p[:, :-1]))
        divergence = x[1:, :-1] - x[:-1, :-1] + y[:-1, 1:] - y[:-1, :-1]
        return p.at[:-1, :-1].add(-0.4 * divergence), x, y

    return lax.fori_loop(0, 400, step, (pressure, flow, flow))[0]


@program("loops", lambda r: (normal(r, 4096, 4096),), train=False)
def heat_in_memory(u: Array) -> Any:
    """Too large for the cache, so several steps should share one pass."""
    return lax.fori_loop(0, 32, lambda _, u: u + 0.2 * laplacian(u), u)


@program("loops", lambda r: (normal(r, 256, 256),))
def conjugate_gradients(right: Array) -> Any:
    """Two sums over the whole grid in every step."""
    operator = lambda u: 0.01 * u - laplacian(u)
    return jax.scipy.sparse.linalg.cg(operator, right, tol=0.0, maxiter=150)[0]


# Scatters, gathers, sorts and scans

NODES, EDGES = 50_000, 600_000


def edges(rng: np.random.Generator) -> Any:
    return rng.integers(0, NODES, EDGES), np.sort(rng.integers(0, NODES, EDGES))


@program("irregular", lambda r: (normal(r, NODES, 32), normal(r, NODES, 2), *edges(r)))
def graph_attention(features: Array, scores: Array, senders: Array, receivers: Array) -> Any:
    """A softmax over each node's edges. No array of edges by features should be stored."""
    logits = jax.nn.leaky_relu(scores[senders, 0] + scores[receivers, 1])
    top = lax.stop_gradient(jax.ops.segment_max(logits, receivers, NODES))
    weights = jnp.exp(logits - top[receivers])
    weights /= jax.ops.segment_sum(weights, receivers, NODES)[receivers]
    return jax.ops.segment_sum(weights[:, None] * features[senders], receivers, NODES)


@program("irregular", lambda r: (normal(r, 100_000, 64), r.integers(0, 100_000, (8192, 32))))
def embedding_bag(table: Array, ids: Array) -> Any:
    return table[ids].mean(1)


@program("irregular", lambda r: (r.uniform(0, 255, (1_000_000, 2)), r.uniform(0, 1, 1_000_000)))
def particle_deposit(positions: Array, charges: Array) -> Any:
    """Each particle is shared among the four corners of its cell."""
    cell = jnp.floor(positions).astype(int)
    within, grid = positions - cell, jnp.zeros((256, 256))
    for corner in np.ndindex(2, 2):
        share = jnp.where(np.array(corner, bool), within, 1 - within).prod(-1)
        grid = grid.at[cell[:, 0] + corner[0], cell[:, 1] + corner[1]].add(share * charges)
    return grid


@program("irregular", lambda r: (normal(r, 32_768, 64),))
def expert_routing(logits: Array) -> Any:
    weights, experts = lax.top_k(jax.nn.softmax(logits), 4)
    load = jnp.zeros(64).at[experts].add(weights)
    return weights / weights.sum(-1, keepdims=True), load


@program("irregular", lambda r: (normal(r, 1024, 16), normal(r, 20_000, 16)), train=False)
def nearest_eight(queries: Array, points: Array) -> Any:
    """The matrix of distances should never be stored."""
    return -lax.top_k(2 * queries @ points.T - (points**2).sum(-1), 8)[0]


@program("irregular", lambda r: (r.uniform(0, 1, (514, 514)),), train=False)
def median_filter(image: Array) -> Any:
    shifted = [image[i : i + 512, j : j + 512] for i, j in np.ndindex(3, 3)]
    return jnp.median(jnp.stack(shifted, -1), -1)


@program("irregular", lambda r: (normal(r, 8, 50_257, scale=3),), train=False)
def nucleus_threshold(logits: Array) -> Any:
    """A long sort and a running sum, as in sampling from a language model."""
    ordered = -jnp.sort(-jax.nn.softmax(logits))
    return jnp.where(jnp.cumsum(ordered, -1) < 0.9, ordered, 0).sum(-1)


@program(
    "irregular", lambda r: (r.uniform(0, 0.1, (16_384, 192)), r.uniform(0, 1, (16_384, 192, 3)))
)
def volume_rendering(density: Array, colour: Array) -> Any:
    light = jnp.exp(density - jnp.cumsum(density, -1))
    return ((light * -jnp.expm1(-density))[..., None] * colour).sum(1)


# Complex numbers, special functions and small matrices


@program("irregular", lambda r: (normal(r, 2**21) + 1j * normal(r, 2**21), normal(r, 2**21)))
def nonlinear_phase(wave: Array, potential: Array) -> Any:
    turned = wave * jnp.exp(-0.01j * (potential + jnp.abs(wave) ** 2))
    return turned / jnp.linalg.norm(turned)


@program(
    "irregular",
    lambda r: (normal(r, 2000, 500), normal(r, 500, scale=0.3), r.poisson(3, (2000, 500))),
)
def count_likelihood(log_mean: Array, log_size: Array, counts: Array) -> Any:
    """A negative binomial model: log-gamma forward and digamma backward."""
    size, total = jnp.exp(log_size), jnp.logaddexp(log_mean, log_size)
    ways = special.gammaln(counts + size) - special.gammaln(size) - special.gammaln(counts + 1.0)
    return (ways + size * (log_size - total) + counts * (log_mean - total)).sum(-1)


@program(
    "irregular", lambda r: (normal(r, 50_000, 4, 4, scale=0.3), normal(r, 50_000, 4)), train=False
)
def small_systems(roots: Array, x: Array) -> Any:
    """One chain, since two batched LAPACK calls at once can deadlock jaxlib on two cores."""

    def whiten_and_solve(root: Any, x: Any) -> Any:
        factor = jnp.linalg.cholesky(root @ root.T + jnp.eye(4))
        white = linalg.solve_triangular(factor, x, lower=True)
        return jnp.linalg.solve(jnp.outer(white, white) + jnp.eye(4), x)

    return jax.vmap(whiten_and_solve)(roots, x)


# Matrix products and convolutions


def gated_mlp(x: Array, gate: Array, up: Array, down: Array) -> Any:
    return x + (jax.nn.silu(x @ gate) * (x @ up)) @ down


def mlp_args(
    rng: np.random.Generator, rows: int, width: int, hidden: int, dtype: Any = np.float32
) -> Any:
    shapes = [(rows, width), (width, hidden), (width, hidden), (hidden, width)]
    return [normal(rng, *shape, scale=width**-0.5).astype(dtype) for shape in shapes]


@program("products", lambda r: mlp_args(r, 1024, 576, 1536))
def mlp_float32(*args: Array) -> Any:
    return gated_mlp(*args)


@program("products", lambda r: mlp_args(r, 1024, 576, 1536, jnp.bfloat16))
def mlp_bfloat16(*args: Array) -> Any:
    return gated_mlp(*args)


@program("products", lambda r: mlp_args(r, 1, 2048, 8192, jnp.bfloat16), train=False)
def mlp_one_token(*args: Array) -> Any:
    """Bound by reading the weights once."""
    return gated_mlp(*args)


@program(
    "products",
    lambda r: (normal(r, 4, 4096), r.integers(-127, 128, (4096, 4096), np.int8), normal(r, 4096)),
    train=False,
)
def quantized_projection(x: Array, codes: Array, scales: Array) -> Any:
    """The widened weights should never be stored."""
    return x @ (codes * scales)


@program(
    "products",
    lambda r: (normal(r, 200_000, 24), normal(r, 24, 32, scale=0.2), normal(r, 32, 4, scale=0.2)),
)
def narrow_network(x: Array, first: Array, second: Array) -> Any:
    """Many rows and tiny matrices, as in neural fields: the hidden layer can stay in registers."""
    return jnp.tanh(x @ first) @ second


@program(
    "products",
    lambda r: (normal(r, 16, 32, 32, 64), normal(r, 3, 3, 64, 64, scale=0.04), normal(r, 64)),
)
def residual_convolution(images: Array, taps: Array, bias: Array) -> Any:
    layout = ("NHWC", "HWIO", "NHWC")
    mixed = lax.conv_general_dilated(images, taps, (1, 1), "SAME", dimension_numbers=layout)
    return images + jax.nn.silu(mixed + bias)


# Where it is hard to choose between a kernel and XLA


@program("choices", lambda r: (r.uniform(0.5, 2, 2_000_000),), train=False)
def constant_powers(x: Array) -> Any:
    """Multiplications and roots are much quicker than a general `pow`."""
    return 1 + x**2.0 + x**0.5 + x**-1.0 + x**3.0


@program("choices", lambda r: (r.uniform(-17, 17, (600_000, 3)),), train=False)
def periodic_distances(offsets: Array) -> Any:
    """XLA takes a float remainder by a scalar call for each lane."""
    return jnp.sum((jnp.mod(offsets + 8.8, 17.6) - 8.8) ** 2, -1)


@program("choices", lambda r: (normal(r, 300, 8192),), train=False)
def scan_with_outputs(rows: Array) -> Any:
    return lax.scan(lambda c, x: (0.9 * jnp.tanh(c) + x,) * 2, rows[0], rows)[1]


@program("choices", lambda r: (normal(r, 1, 576), normal(r, 49_152, 576)), train=False)
def one_token_head(x: Array, table: Array) -> Any:
    """A matrix times a vector, which is bound by memory and not by arithmetic."""
    return x @ table.T


@program("choices", lambda r: tuple(normal(r, 2, 100_000, 3, 3)), train=False)
def rotated_tensors(rotations: Array, tensors: Array) -> Any:
    return rotations @ tensors @ rotations.mT


@program("choices", lambda r: (normal(r, 200_000, 2), normal(r, 200_000, 7, 2)), train=False)
def weighted_stages(y: Array, stages: Array) -> Any:
    return jax.vmap(lambda y, k: y + jnp.tensordot(jnp.arange(7.0), k, 1))(y, stages)


@program("choices", lambda r: (normal(r, 1024, 1024),), train=False)
def stencil_beside_a_dot(u: Array) -> Any:
    applied = 4.1 * u - sum(jnp.roll(u, step, axis) for step in (1, -1) for axis in (0, 1))
    return u - applied / jnp.vdot(u, applied)


@program(
    "choices",
    lambda r: [
        normal(r, *shape, scale=0.1).astype(jnp.bfloat16)
        for shape in [(8192, 128), (128, 512), (512, 128)]
    ],
)
def narrow_bfloat16_network(x: Array, up: Array, down: Array) -> Any:
    """From jax 0.12 on XLA uses bfloat16 instructions, and a kernel does not."""
    return jnp.mean((jax.nn.relu(x @ up) @ down).astype("float32") ** 2)
