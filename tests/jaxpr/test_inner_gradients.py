"""A gradient inside a fused function saves as little as one outside, and gives the same values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from fusedsl import fuse
from fusedsl.api.hooks import KernelCompiler
from fusedsl_primitives import fused_calls
from tests.helpers.checking import assert_same_bits, random, shaped
from tests.helpers.replay_compiler import assert_trees_close

TABLE = np.linspace(0, 1, 131, dtype=np.float32)


def smooth(x):
    """Its slope is near one, so that repeating it neither hides an error nor grows one."""
    return 0.875 * x + jax.nn.gelu(x + 1) * jnp.tanh(x) / 8


def repeated(step, times=7):
    return lambda x, w: lax.fori_loop(0, times, lambda _, x: step(x, w), x)


def recurrent(x, w, reverse=False):
    def step(h, row):
        h = jnp.exp(-(row[:, None] ** 2) * w**2) * h + row[:, None] * w
        return h, jnp.tanh(h).sum(0)

    return lax.scan(step, jnp.zeros_like(w), x[:9, :67], reverse=reverse)[1]


def branching(x, w):
    branches = [lambda x, w: smooth(smooth(x)), lambda x, w: jnp.sin(x * w), lambda x, w: x]
    return lax.switch((x[0, 0] > 0) + (w[0, 0] > 0).astype(int), branches, x, w)


PROGRAMS = {
    "a loop": repeated(lambda x, w: smooth(x * w)),
    "one step": repeated(lambda x, w: smooth(x * w), 1),
    "a recurrence": recurrent,
    "in reverse": lambda x, w: recurrent(x, w, reverse=True),
    "nested loops": repeated(repeated(lambda x, w: smooth(x + w), 3), 2),
    "branches": branching,
    "branches in a loop": repeated(branching, 3),
    "a maximum": repeated(lambda x, w: (y := smooth(x * w)) - y.max(-1, keepdims=True), 3),
    "constants": repeated(jax.jit(lambda x, w: smooth(x + w * TABLE)), 3),
}


def gradient_of(program, wrap=lambda f: f):
    return jax.value_and_grad(wrap(lambda x, w: jnp.cos(program(x, w) / 8).sum()), (0, 1))


def temporary_bytes(function, *args):
    return jax.jit(function).lower(*args).compile().memory_analysis().temp_size_in_bytes


@pytest.mark.sweep("a loop", "branches", "a maximum")
@pytest.mark.parametrize("name", PROGRAMS)
def test_as_right_and_as_small_as_outside(cpu, name):
    program, x, w = PROGRAMS[name], random((67, 131)), np.tanh(random((67, 131), seed=1))
    inside = cpu.fuse(gradient_of(program))
    for signs in [(1, 1), (1, -1), (-1, -1)] if "branches" in name else [(1, 1)]:
        args = [a * np.sign(a[0, 0]) * sign for a, sign in zip((x, w), signs, strict=True)]
        assert_trees_close(inside(*args), gradient_of(program)(*args))
    outside = gradient_of(program, cpu.fuse)
    assert temporary_bytes(inside, x, w) <= 1.25 * temporary_bytes(outside, x, w)


@pytest.mark.sweep("float32-*", "bfloat16-a loop")
@pytest.mark.parametrize("name", ["a loop", "nested loops", "branches in a loop"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_what_is_recomputed_has_the_bits_that_jax_would_save(cpu, monkeypatch, name, dtype):
    x, w = (random((37, 131), dtype, seed) for seed in range(2))

    def gradients():
        return cpu.fuse(gradient_of(PROGRAMS[name]))(x, w)[1]

    ours = gradients()
    monkeypatch.setattr(KernelCompiler, "save_less", lambda self, flat: flat)
    assert_same_bits(ours, gradients())


AROUND = {
    "vmap": lambda f: jax.vmap(gradient_of(f)),
    "second derivative": lambda f: gradient_of(lambda x, w: gradient_of(f)(x, w)[1][0] * 64),
    "two cotangents": lambda f: (
        lambda x, w: (lambda y, pull: (y, pull(y), pull(y * y)))(*jax.vjp(f, x, w))
    ),
    "checkpoint": lambda f: gradient_of(repeated(jax.checkpoint(f), 2)),
}


@pytest.mark.sweep("cpu-a loop-vmap", "cpu-a loop-checkpoint", "cpu-branches-second derivative")
@pytest.mark.parametrize("around", AROUND)
@pytest.mark.parametrize("name", ["a loop", "branches", "nested loops"])
def test_under_other_transformations(backend, around, name):
    function = AROUND[around](PROGRAMS[name])
    x, w = (random((3, 5, 13), seed=seed) / 4 for seed in range(2))
    args = (x, w) if around == "vmap" else (x[0], w[0])
    assert_trees_close(backend.fuse(function)(*args), function(*args))


def test_in_a_64_bit_part_of_a_program(cpu):
    function, x = gradient_of(PROGRAMS["branches in a loop"]), random((5, 13), "float64")
    with jax.enable_x64():
        assert_trees_close(cpu.fuse(function)(x, -x), function(x, -x))


def test_what_a_custom_rule_recomputes_is_not_saved(cpu):
    @jax.custom_vjp
    def layer(x, w):
        return jnp.tanh(x @ w) @ w.T

    layer.defvjp(
        lambda *args: (layer(*args), args), lambda args, g: jax.vjp(layer.fun, *args)[1](g)
    )
    x, w = shaped((128, 64)), shaped((64, 1024))
    inside = fuse(gradient_of(repeated(lambda x, w: smooth(layer(x, w)), 16)))
    assert temporary_bytes(inside, x, w) < 8 * 128 * 1024 * 4  # half of all hidden layers


def test_attention_in_a_scan_over_layers_keeps_linear_memory():
    def layers(x, weights):
        def layer(x, w):
            q = (x @ w).reshape(1, len(x), 1, -1)
            mixed = jax.nn.dot_product_attention(q, q * 2, x.reshape(q.shape), is_causal=True)
            return x + mixed.reshape(x.shape), None

        return lax.scan(layer, x, weights)[0]

    x, weights = random((1031, 16)), random((3, 16, 16)) / 8
    inside = fuse(gradient_of(layers))
    assert temporary_bytes(inside, x, weights) < len(x) ** 2 * 2  # half of one layer's scores
    results = (jax.tree.leaves(f(x, weights)) for f in (inside, gradient_of(layers)))
    for ours, jaxs in zip(*results, strict=True):
        assert abs(ours - jaxs).max() <= 1e-5 * abs(jaxs).max()


def body_of(function, *args):
    """Return the text of the body of the one loop in `function`, as it is compiled."""
    _, body = fused_calls(jax.make_jaxpr(fuse(function))(*args))
    return str(body.eqn.params["jaxpr"])


def test_a_mask_moves_into_a_loop_unless_a_product_reads_it():
    def masked(x):
        lower = jnp.tri(257, dtype=bool)
        return lax.fori_loop(0, 3, lambda _, x: lax.select(lower, x.T, x + 1), x)

    x = random((257, 257))
    assert_same_bits(fuse(masked)(x), masked(x))

    def spread(x):
        lower = jnp.tri(257)
        return lax.fori_loop(0, 3, lambda _, x: lower @ x, x)

    assert "iota" not in body_of(spread, shaped((257, 64)))
    assert "iota" in body_of(masked, shaped((257, 257)))


def test_the_logits_of_a_large_vocabulary_leave_no_parts_of_its_table(cpu):
    def loss(x, table, labels):
        scores = jax.nn.log_softmax(x @ table.T)
        return -jnp.take_along_axis(scores, labels[:, None], -1).mean()

    args = shaped((2048, 256)), shaped((32768, 256)), shaped((2048,), "int32")
    inside = cpu.fuse(jax.value_and_grad(loss, (0, 1)))
    assert temporary_bytes(inside, *args) < 32768 * 256 * 4
