"""Programs of any length: chains, wide ones, and diamonds whose paths double at each step.

Each takes a count and gives a function and its arguments. The function makes about that many
operations, and its values stay finite.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tests.helpers.checking import random

PROGRAMS = {}


def program(make):
    PROGRAMS[make.__name__] = make
    return make


def chain(name, operations, step, shape=(96, 128), dtype="float32"):
    """`step` makes that many `operations`."""

    def make(count):
        def run(x):
            for number in range(count // operations):
                x = step(x, number)
            return x

        run.__name__ = name
        return run, [random(shape, dtype)]

    PROGRAMS[name] = make


def shuffled(x, number):
    """No two of these cancel, so the index of an element gains divisions at each."""
    rows = (6, 10, 15, 14, 21, 35)[number % 6]
    return x.reshape(rows, -1).T


def smoothed(x, _):
    padded = lax.pad(x, 0.0, [(1, 1, 0), (0, 0, 0)])
    return (padded[:-2] + padded[2:]) * 0.5


def mixed(x, number):
    y = jnp.tanh(x - x.max(number % 2, keepdims=True))
    return jnp.roll(y, 1, 1) + x[::-1] * 0.5


def looked_up(x, _):
    return x.at[x & 1023].get(mode="promise_in_bounds", wrap_negative_indices=False)


chain("arithmetic", 2, lambda x, n: x * 0.999 + 0.001 * (n % 7))
chain("functions", 2, lambda x, n: jnp.tanh(x) * 1.25)
chain("scalars", 2, lambda x, n: x * 0.999 + 0.001, shape=())
chain("transposes", 2, lambda x, n: x.T[::-1])
chain("shuffles", 2, shuffled, shape=(210 * 40,))
chain("shifts", 2, lambda x, n: lax.pad(x[1:], 1.0, [(n % 2, 1 - n % 2, 0), (0, 0, 0)]))
chain("rolls", 3, lambda x, n: jnp.concatenate([x[5:], x[:5]]))
chain("reductions", 4, lambda x, n: x - x.max(1, keepdims=True) * 0.5)
chain("crossed_reductions", 4, lambda x, n: x - x.max(n % 2, keepdims=True) * 0.5)
chain("softmaxes", 10, lambda x, n: jax.nn.softmax(x * 4))
chain("stencils", 5, smoothed)
chain("mixed", 10, mixed)
chain("lookups", 3, looked_up, shape=(8192,), dtype="int32")
chain("updates", 3, lambda x, n: lax.dynamic_update_slice(x, x[:1] * 0.5, (n % 96, 0)))
chain("diamonds", 3, lambda x, n: jnp.maximum(x * 0.5, -x))
chain("mirrored_diamonds", 3, lambda x, n: (x + (x.T if n % 2 else x[::-1])) * 0.5, (96, 96))
chain("doubled_views", 2, lambda x, n: jnp.concatenate([x, x])[7:103])


@program
def indices(count):
    def indices(x):
        i = lax.iota(np.int32, x.size)
        for number in range(count // 3):
            i = lax.rem(i * 5 + number, x.size - number % 3)
        return x + i

    return indices, [random((8192,), "int32")]


def after_a_product(count, q, k):
    scores = q @ k.T
    for _ in range(count // 2):
        scores = jnp.tanh(scores) * 1.25
    return scores


@program
def long_scores(count):
    def attend(q, k, v):
        return jax.nn.softmax(after_a_product(count, q, k)) @ v

    return attend, [abs(random((512, 16), seed=n)) for n in range(3)]


@program
def long_picks(count):
    def pick(q, k, labels):
        return jnp.take_along_axis(after_a_product(count, q, k), labels[:, None], 1)

    labels = np.arange(512, dtype="int32") % 7
    return pick, [abs(random((512, 16))), abs(random((512, 16), seed=1)), labels]


@program
def many_arguments(count):
    return lambda *xs: sum(xs[1:], xs[0]), [random((8192,), seed=n) for n in range(count)]


@program
def many_results(count):
    return lambda x: [x * float(n) for n in range(count)], [random((8192,))]


@program
def many_sums(count):
    return lambda *xs: [x.max() for x in xs], [random((8192,), seed=n) for n in range(count)]


@program
def many_parts(count):
    return lambda *xs: lax.concatenate(xs, 0) * 2, [random((9,), seed=n) for n in range(count)]


@program
def many_slices(count):
    return lambda x: sum(x[n] for n in range(count // 3)), [random((count, 128))]
