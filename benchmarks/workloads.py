"""The reference workloads: ordinary jax.numpy code that `@fuse` has to make fast, unchanged.

Each is written as a model author would write it. `forward` and `train` are the numbers of kernels
allowed for the function and for `with_backward(function)`, XLA's own included. A kernel that moves
under 5% of the largest one's bytes (a combining step, a table) is not counted, nor is XLA's copy
of a result that is returned twice.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Workload:
    family: str
    function: Callable
    make_args: Callable[..., tuple]  # (dtype) -> arguments
    forward: int
    train: int | None  # None: not differentiated


def normal(shape: Shape, dtype: DTypeLike, seed: int = 0, scale: float = 1.0) -> Array:
    values = np.random.default_rng(seed).standard_normal(shape, np.float32) * np.float32(scale)
    return jnp.asarray(values, dtype)


def normals(*shapes: Shape, scale: float = 1.0) -> Callable[[DTypeLike], tuple[Array, ...]]:
    return lambda dtype: tuple(normal(s, dtype, i, scale) for i, s in enumerate(shapes))


def labels(count: int, classes: int) -> Array:
    return jnp.asarray(np.random.default_rng(9).integers(0, classes, count), jnp.int32)


def with_backward(function: Callable) -> Callable:
    """(cotangent, *args) -> (output, gradients of the floating-point arguments)."""

    def step(cotangent: Any, *args: Array) -> tuple[Any, tuple[Array, ...]]:
        floats = [i for i, a in enumerate(args) if jnp.issubdtype(a.dtype, jnp.floating)]

        def of_floats(*values: Array) -> Any:
            given = dict(zip(floats, values, strict=True))
            return function(*(given.get(i, a) for i, a in enumerate(args)))

        out, pull_back = jax.vjp(of_floats, *(args[i] for i in floats))
        return out, pull_back(cotangent)

    return step


# Layers


def bias_gelu(x: Array, bias: Array) -> Array:
    return jax.nn.gelu(x + bias)


def swiglu(packed: Array) -> Array:
    gate, up = jnp.split(packed, 2, axis=-1)
    return jax.nn.silu(gate) * up


def softmax(x: Array) -> Array:
    return jax.nn.softmax(x.astype(jnp.float32), axis=-1).astype(x.dtype)


def standardize(x: Array, axes: int | tuple[int, ...]) -> Array:
    h = x.astype(jnp.float32)
    return (h - h.mean(axes, keepdims=True)) * jax.lax.rsqrt(h.var(axes, keepdims=True) + 1e-5)


def layer_norm(x: Array, scale: Array, bias: Array) -> Array:
    return (standardize(x, -1) * scale + bias).astype(x.dtype)


def residual_rms_norm(x: Array, residual: Array, scale: Array) -> tuple[Array, Array]:
    total = x + residual
    h = total.astype(jnp.float32)
    normed = h * jax.lax.rsqrt(jnp.mean(h * h, -1, keepdims=True) + 1e-6)
    return (normed * scale).astype(x.dtype), total


def batch_norm_relu(x: Array, scale: Array, bias: Array) -> Array:
    return jax.nn.relu(standardize(x, (0, 1, 2)) * scale + bias).astype(x.dtype)


def cross_entropy(logits: Array, targets: Array) -> Array:
    log_probs = jax.nn.log_softmax(logits.astype(jnp.float32))
    return -jnp.take_along_axis(log_probs, targets[:, None], axis=-1).mean()


def column_moments(x: Array) -> tuple[Array, Array]:
    h = x.astype(jnp.float32)
    return h.mean(0), h.var(0)


def adamw(param: Array, grad: Array, m: Array, v: Array) -> tuple[Array, Array, Array]:
    grad = grad / jnp.maximum(1.0, jnp.sqrt(jnp.sum(jnp.square(grad.astype(jnp.float32)))))
    m = 0.9 * m + 0.1 * grad
    v = 0.999 * jnp.abs(v) + 0.001 * grad * grad
    return param - 1e-3 * (m / (jnp.sqrt(v) + 1e-8) + 0.01 * param), m, v


# Index-heavy layers and stencils


def dropout_residual_layer_norm(
    x: Array, residual: Array, scale: Array, bias: Array, key: Array
) -> Array:
    keep = jax.random.bernoulli(key, 0.9, x.shape)
    return layer_norm(jnp.where(keep, x / 0.9, 0) + residual, scale, bias)


def group_norm_silu(x: Array, scale: Array, bias: Array) -> Array:
    n, h, w, c = x.shape
    normed = standardize(x.reshape(n, h, w, 32, c // 32), (1, 2, 4)).reshape(x.shape)
    return jax.nn.silu(normed * scale + bias).astype(x.dtype)


def rope(x: Array) -> Array:
    _, length, _, width = x.shape
    angle = jnp.arange(length)[:, None] * 10000.0 ** (-jnp.arange(0, width, 2) / width)
    cos, sin = jnp.cos(angle)[:, None], jnp.sin(angle)[:, None]
    a, b = jnp.split(x, 2, axis=-1)
    turned = jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)
    return turned.transpose(0, 2, 1, 3).astype(x.dtype)


def transpose_add(x: Array, y: Array) -> Array:
    return jax.nn.relu(x.T + y)


def box3(x: Array) -> Array:
    rows = x[:-2] + x[1:-1] + x[2:]
    return rows[:, :-2] + rows[:, 1:-1] + rows[:, 2:]


def harris(image: Array) -> Array:
    dx = (image[1:-1, 2:] - image[1:-1, :-2]) / 2
    dy = (image[2:, 1:-1] - image[:-2, 1:-1]) / 2
    xx, yy, xy = box3(dx * dx), box3(dy * dy), box3(dx * dy)
    return xx * yy - xy * xy - 0.04 * (xx + yy) ** 2


def diffuse(u: Array) -> Array:
    """Four explicit steps of the heat equation with a fixed border."""
    for _ in range(4):
        around = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
        u = u.at[1:-1, 1:-1].set(0.6 * u[1:-1, 1:-1] + 0.1 * around)
    return u


# Contractions


def dense_gelu(x: Array, weight: Array, bias: Array) -> Array:
    return jax.nn.gelu(x @ weight + bias)


def causal_attention(q: Array, k: Array, v: Array) -> Array:
    scores = jnp.einsum("bhqd,bhkd->bhqk", q, k).astype(jnp.float32) * q.shape[-1] ** -0.5
    visible = jnp.tril(jnp.ones(scores.shape[-2:], bool))
    weights = jax.nn.softmax(jnp.where(visible, scores, -jnp.inf))
    return jnp.einsum("bhqk,bhkd->bhqd", weights.astype(v.dtype), v)


def linear_cross_entropy(hidden: Array, embedding: Array, targets: Array) -> Array:
    return cross_entropy(hidden @ embedding.T, targets)


ROWS, ROW, SQUARE = (8192, 1024), (1024,), (4096, 4096)
IMAGES, CHANNELS, HEADS = (32, 32, 32, 256), (256,), (1, 4, 4096, 64)

WORKLOADS = {
    w.function.__name__: w
    for w in [
        Workload("layers", bias_gelu, normals((8192, 2048), (2048,)), 1, 2),
        Workload("layers", softmax, normals(SQUARE), 1, 2),
        Workload("layers", layer_norm, normals(ROWS, ROW, ROW), 1, 2),
        Workload("layers", residual_rms_norm, normals(ROWS, ROWS, ROW), 1, 2),
        Workload("layers", batch_norm_relu, normals(IMAGES, CHANNELS, CHANNELS), 2, 4),
        Workload(
            "layers",
            cross_entropy,
            lambda d: (normal((1024, 32768), d), labels(1024, 32768)),
            1,
            2,
        ),
        Workload("layers", column_moments, normals(ROWS), 1, 3),
        Workload("layers", adamw, normals(ROWS, ROWS, ROWS, ROWS), 2, None),
        Workload("indexing", swiglu, normals((4096, 4096)), 1, 2),
        Workload(
            "indexing",
            dropout_residual_layer_norm,
            lambda d: (*normals(ROWS, ROWS, ROW, ROW)(d), jax.random.key(0)),
            1,
            2,
        ),
        Workload("indexing", group_norm_silu, normals(IMAGES, CHANNELS, CHANNELS), 2, 4),
        Workload("indexing", rope, normals((4, 1024, 16, 128)), 1, 2),
        Workload("indexing", transpose_add, normals(SQUARE, SQUARE), 1, 2),
        Workload("indexing", harris, normals(SQUARE), 1, 3),
        Workload("indexing", diffuse, normals(SQUARE), 1, 2),
        Workload(
            "contractions", dense_gelu, normals((4096, 512), (512, 2048), (2048,), scale=0.2), 2, 6
        ),
        Workload("contractions", causal_attention, normals(HEADS, HEADS, HEADS), 1, 4),
        Workload(
            "contractions",
            linear_cross_entropy,
            lambda d: (*normals((2048, 256), (32768, 256), scale=0.2)(d), labels(2048, 32768)),
            2,
            4,
        ),
    ]
}
