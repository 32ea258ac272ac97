"""`jax.checkpoint` around and inside a fused function: the user's choice of what to save wins."""

import jax
import jax.numpy as jnp
import pytest
from jax.ad_checkpoint import checkpoint_name

from fusedsl import fuse
from tests.helpers.replay_compiler import assert_trees_close, normal

X, W, V = normal(129, 67), normal(67, 71) / 8, normal(71, 73) / 8
POLICIES = jax.checkpoint_policies


def block(x, w, v):
    hidden = checkpoint_name(jnp.tanh(x @ w), "hidden")
    return jax.nn.softmax(jnp.sin(hidden @ v))


def saved_shapes(fn):
    """Of what the backward pass is handed, beyond the arguments."""
    leaves = jax.tree.leaves(jax.eval_shape(lambda *args: jax.vjp(fn, *args)[1], X, W, V))
    return sorted(x.shape for x in leaves if x.shape not in (X.shape, W.shape, V.shape))


def gradient(fn):
    return jax.jit(jax.grad(lambda *args: (fn(*args) ** 2).sum(), (0, 1, 2)))


@pytest.mark.parametrize("where", ["outside", "inside"])
@pytest.mark.parametrize(
    ("policy", "shapes"),
    [
        (None, []),
        (POLICIES.save_only_these_names("hidden"), [(129, 71)]),
        (POLICIES.dots_saveable, [(129, 71), (129, 73)]),
    ],
    ids=["nothing", "names", "dots"],
)
def test_a_policy_decides_what_is_saved(policy, shapes, where):
    def checkpointed(fn):
        return jax.checkpoint(fn, policy=policy)

    fused = checkpointed(fuse(block)) if where == "outside" else fuse(checkpointed(block))
    assert saved_shapes(fused) == saved_shapes(checkpointed(block)) == shapes
    assert_trees_close(gradient(fused)(X, W, V), gradient(block)(X, W, V))
    assert "fusedsl_" in gradient(fused).lower(X, W, V).as_text()


def test_a_name_is_saved_although_it_is_cheap_to_recompute():
    def cheap(x, w, v):
        return jnp.sin(checkpoint_name(jnp.exp(x[:, :65]), "kept"))

    assert saved_shapes(fuse(cheap)) == [(129, 65)]
    assert saved_shapes(fuse(lambda x, w, v: jnp.sin(jnp.exp(x[:, :65])))) == []


@pytest.mark.parametrize("fused_whole", [False, True])
def test_xla_does_not_merge_what_a_checkpoint_recomputes(fused_whole):
    def step(fn):
        return jax.value_and_grad(lambda *args: (fn(*args) ** 2).sum(), (0, 1, 2))

    inner = jax.checkpoint(block)
    fused = fuse(step(inner)) if fused_whole else step(fuse(inner))
    ours, jaxs = (jax.jit(fn).lower(X, W, V) for fn in (fused, step(inner)))
    assert ours.as_text().count("dot_general") == jaxs.as_text().count("dot_general") == 8
    assert ours.compile().as_text().count(" dot(") >= jaxs.compile().as_text().count(" dot(")


def test_a_jvp_rule_that_is_one_fusion():
    def with_rule(rule):
        f = jax.custom_jvp(jnp.sin)
        f.defjvp(lambda xs, ts: rule(*xs, *ts))
        return jax.grad(lambda x: (jax.checkpoint(f)(x) ** 2).sum())

    def rule(x, t):
        return jnp.sin(x), 3 * jnp.exp(x) * t

    assert_trees_close(with_rule(fuse(rule, strict=True))(X), with_rule(rule)(X))


def in_a_loop(step):
    return lambda x: jax.lax.scan(lambda y, _: (step(y), None), x, length=2)[0]


@pytest.mark.parametrize("around", [lambda step: step, in_a_loop], ids=["alone", "in_a_loop"])
def test_effects_in_a_checkpoint_repeat_as_often_as_in_jax(around):
    log = []

    @jax.checkpoint
    def step(x):
        jax.debug.callback(lambda total: log.append(round(float(total), 3)), x.sum(), ordered=True)
        return jnp.tanh(x)

    def events(f):
        log.clear()
        jax.jit(lambda x: jax.jvp(f, (x,), (x,)))(V[0])
        jax.jit(jax.value_and_grad(lambda x: f(x).sum()))(V[0])
        jax.effects_barrier()
        return list(log)

    assert events(fuse(around(step), strict=True)) == events(around(step)) != []


@pytest.mark.parametrize("depth", [1, 2])
def test_a_checkpoint_outside_recomputes_from_the_result_of_one_inside(depth):
    def nested(x, w, v):
        inner = jnp.sin
        for _ in range(depth):
            inner = jax.checkpoint(lambda y, inner=inner: jnp.tanh(inner(y)))
        return jnp.sin(inner(x)) @ w @ v

    fused, plain = (jax.checkpoint(f) for f in (fuse(nested, strict=True), nested))
    assert_trees_close(gradient(fused)(X, W, V), gradient(plain)(X, W, V))


def test_transposing_a_checkpoint_with_a_result_that_is_not_linear():
    def linear(x):
        doubled, scale = jax.checkpoint(lambda x, v: (2 * x, jnp.tanh(v)))(x, V)
        return doubled * scale

    pulled = (jax.linear_transpose(f, V)(V) for f in (fuse(linear, strict=True), linear))
    assert_trees_close(*pulled)
