"""The forms of attention that several test files build on."""

import math

import jax
import jax.numpy as jnp
import numpy as np


def with_cotangent(function, args):
    return jax.eval_shape(function, *args), *args


def attend(q, k, v, weigh):
    return weigh(q @ k.mT / math.sqrt(q.shape[-1])) @ v


def masked(visible, fill=-jnp.inf):
    def weigh(scores):
        i, j = (jnp.arange(n) for n in scores.shape[-2:])
        return jax.nn.softmax(jnp.where(visible(i[:, None], j), scores, fill))

    return lambda q, k, v: attend(q, k, v, weigh)


def softmax_where(visible, scores):
    return jax.nn.softmax(jnp.where(visible, scores, -jnp.inf))


def by_heads(n, m):
    return [(2, n, 16), (2, m, 16), (2, m, 24)]


def with_a_dominant_key(strength, shape, dtype="float32", seed=0):
    """Draws a cotangent, queries, keys and values. All queries prefer the first key."""
    q, k, v, cotangent = np.random.default_rng(seed).standard_normal((4, *shape))
    q[..., 0], k[..., 0], k[..., 0, 0] = strength, 0, strength
    return [jnp.asarray(x, dtype) for x in (cotangent, q, k, v)]
