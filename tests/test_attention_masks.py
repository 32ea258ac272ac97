"""Masks in attention: hidden tiles are skipped, and hidden rows end as in JAX."""

import math
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from attending import attend, by_heads, masked, softmax_where, with_cotangent
from benchmarks.workloads import with_backward
from checking import assert_keeps_promise, random, shaped
from fusedsl import explain
from fusedsl.backends.registry import Backend
from fusedsl.kernel.nodes import Compute, ForLoop, walk

pytestmark = pytest.mark.usefixtures("exact_products")


def from_library(attention):
    return lambda *qkv: attention(*(x[None].swapaxes(1, 2) for x in qkv))


def flax_causal(q, k, v):
    return nn.dot_product_attention(q, k, v, mask=nn.make_causal_mask(q[..., 0, 0]))


# Each with the share of its scores that is visible.
MASKED = {
    "causal": (masked(lambda i, j: j <= i), 1 / 2),
    "anticausal": (masked(lambda i, j: ~(j < i)), 1 / 2),
    "window": (masked(lambda i, j: (j <= i) & (i - j < 256)), 1 / 16),
    "blocks": (masked(lambda i, j: i // 512 == j // 512), 1 / 8),
    "jax.nn": (from_library(partial(jax.nn.dot_product_attention, is_causal=True)), 1 / 2),
    "flax": (from_library(flax_causal), 1 / 2),
}


def share_of_turns(kernel):
    """Of the loops that have a limit, over all programs."""

    def count(statements, at):
        taken = total = 0
        for loop in (s for s in statements if isinstance(s, ForLoop)):
            points = [at | {loop.variable: turn} for turn in range(loop.variable.extent)]
            if margins := loop.limit.margins:
                taken += sum(all(m.evaluate(point) >= 0 for m in margins) for point in points)
                total += len(points)
            else:
                taken, total = np.sum([(taken, total), *(count(loop.body, p) for p in points)], 0)
        return taken, total

    programs = np.ndindex(*(variable.extent for variable in kernel.grid))
    counts = [count(kernel.body, dict(zip(kernel.grid, p, strict=True))) for p in programs]
    taken, total = np.sum(counts, 0)
    return taken / total if total else None


def is_exponential(statement):
    return isinstance(statement, Compute) and statement.operation == "exp"


def weighs_scores(kernel):
    return any(map(is_exponential, walk(kernel.body)))


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", MASKED)
def test_hidden_tiles_are_skipped(backend, monkeypatch, name):
    function, share = MASKED[name]
    kernels, legalize = [], Backend.legalize
    monkeypatch.setattr(Backend, "legalize", lambda b, k: kernels.append(k) or legalize(b, k))
    args = [shaped((4, 4096, 64))] * 3
    explain(with_backward(backend.fuse(function)), *with_cotangent(function, args))
    shares = [share_of_turns(kernel) for kernel in kernels if weighs_scores(kernel)]
    assert len(shares) > 1 and None not in shares
    assert max(shares) < share + 0.04
    loops = [s for kernel in kernels for s in walk(kernel.body) if isinstance(s, ForLoop)]
    assert all(loop.limit.margins for loop in loops if any(map(is_exponential, loop.body)))


def assert_hides_as_jax_does(backend, function):
    args = [random(shape, seed=n) for n, shape in enumerate([(2, 131, 24), *by_heads(131, 157)])]
    ours = jax.jit(with_backward(backend.fuse(function)))(*args)
    assert_keeps_promise(ours, with_backward(function), *args, scale=1.0)
    return ours[0]


@pytest.mark.long
def test_rows_that_are_wholly_hidden_give_nan_as_in_jax(backend, small_machine):
    function = masked(lambda i, j: j < i - 70)
    result = assert_hides_as_jax_does(backend, function)
    assert np.isnan(result[:, :71]).all()


@pytest.mark.long
def test_a_finite_mask_leaves_hidden_rows_their_mean(backend, small_machine):
    """Whether data hides them, or indices."""
    low = -1e30

    def selected(q, k, v):
        return attend(q, k, v, lambda s: jax.nn.softmax(causal(jnp.where(q[..., :1] > 0, s, low))))

    def added(q, k, v):
        padding = jnp.where(abs(k[:, None, :, 0]) + jnp.arange(157) < 50, low, 0)
        return attend(q, k, v, lambda s: jax.nn.softmax(causal(s) + padding))

    assert_hides_as_jax_does(backend, selected)
    assert_hides_as_jax_does(backend, added)
    by_indices = masked(lambda i, j: j < i - 70, low)
    assert_hides_as_jax_does(backend, by_indices)


def causal(scores):
    return jnp.where(jnp.tri(131, 157, dtype=bool), scores, -1e30)


def unpadded(k):
    """A mask from data, which hides all that a causal one leaves of the early rows."""
    return abs(k[:, None, :, 0]) + jnp.arange(157) > 50


def by_hand(scores, visible):
    largest = jnp.where(visible, scores, -jnp.inf).max(-1, keepdims=True)
    weights = jnp.where(visible, jnp.exp(scores - jax.lax.stop_gradient(largest)), 0)
    return weights / weights.sum(-1, keepdims=True)


SECOND_MASKS = {
    "from data": lambda s, visible: softmax_where(visible, s),
    "from indices": lambda s, _: softmax_where(abs(jnp.arange(157) - 20) > 30, s),
    "of the weights": by_hand,
    "none, but scaled away": lambda s, _: jax.nn.softmax(math.prod([1e-5] * 6, start=s)),
}


@pytest.mark.long
@pytest.mark.parametrize("name", SECOND_MASKS)
def test_a_finite_fill_counts_where_it_is_not_the_lowest(cpu, small_machine, name):
    def function(q, k, v):
        return attend(q, k, v, lambda scores: SECOND_MASKS[name](causal(scores), unpadded(k)))

    assert_hides_as_jax_does(cpu, function)


def test_a_mask_that_multiplies_the_weights_gives_jaxs_nans(cpu, small_machine):
    """In the early rows the maximum is the fill, so the weights that the mask hides overflow."""

    def total(q, k):
        scores = causal(q @ k.mT / 4)
        largest = jnp.where(unpadded(k), scores, -jnp.inf).max(-1, keepdims=True)
        return (jnp.exp(scores - largest) * unpadded(k)).sum(-1)

    args = [random(shape, seed=n) for n, shape in enumerate(by_heads(131, 157)[:2])]
    expected = jax.jit(total)(*args)
    assert np.isnan(expected[:, :40]).all()
    np.testing.assert_allclose(cpu.fuse(total)(*args), expected, rtol=1e-5)


def test_a_finite_fill_can_be_the_maximum(cpu, small_machine):
    def largest(q, k):
        return jnp.where(unpadded(k), causal(q @ k.mT), -jnp.inf).max(-1)

    cpu.check_exact(largest, *(np.round(random(shape)) for shape in by_heads(131, 157)[:2]))
