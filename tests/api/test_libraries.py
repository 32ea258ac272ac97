"""Flax linen, Equinox, Lineax and Optax code under one `fuse`."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import lineax
import optax
import pytest
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

from fusedsl import explain, fuse
from tests.helpers.replay_compiler import assert_trees_close, normal

X, KEY = normal(129, 67), jax.random.key(0)


class Linen(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.BatchNorm(use_running_average=False)(nn.Dense(71, use_bias=False)(x))
        return nn.LayerNorm()(nn.Dropout(0.25, deterministic=False)(nn.gelu(x)))


@pytest.mark.long("compiles a whole model")
def test_a_linen_training_step_with_optax():
    model, optimizer = (
        Linen(),
        optax.chain(optax.clip_by_global_norm(1), optax.adamw(1e-3, eps=1e-3)),
    )

    def step(variables, state, key):
        def loss(params):
            given = variables | {"params": params}
            y, changed = model.apply(given, X, rngs={"dropout": key}, mutable="batch_stats")
            return jnp.sin(y).mean(), changed

        grads, changed = jax.grad(loss, has_aux=True)(variables["params"])
        updates, state = optimizer.update(grads, state, variables["params"])
        return changed | {"params": optax.apply_updates(variables["params"], updates)}, state

    def train(step):
        variables = model.init(KEY, X)
        state = optimizer.init(variables["params"])
        for key in jax.random.split(KEY, 3):
            variables, state = step(variables, state, key)
        assert step is plain or explain(step, variables, state, key).kernels
        return variables, state

    plain = jax.jit(step)
    assert_trees_close(train(fuse(step)), train(plain))


def test_equal_linen_modules_share_a_trace():
    variables = nn.Dense(5).init(KEY, X)
    fused = fuse(lambda model, variables, x: model.apply(variables, x), strict=True)
    first = fused(nn.Dense(5), variables, X)
    with jax.no_tracing():
        second = fused(nn.Dense(5), variables, X)
    assert_trees_close([first, second], [nn.Dense(5).apply(variables, X)] * 2)


def test_equinox_modules_and_methods():
    class Model(eqx.Module):
        mlp: eqx.nn.MLP

        def plain(self, x):
            return jnp.sin(jax.vmap(self.mlp)(x)).mean()

        fused = fuse(plain)

    model = Model(eqx.nn.MLP(67, 5, 71, 2, activation=jax.nn.gelu, key=KEY))
    expected = eqx.filter_value_and_grad(Model.plain)(model, X)
    assert_trees_close(eqx.filter_jit(eqx.filter_value_and_grad(Model.fused))(model, X), expected)
    assert_trees_close([model.fused(X), fuse(model.plain)(X)], [expected[0]] * 2)
    assert explain(model.fused, X).kernels


def test_the_state_of_an_equinox_layer():
    linear = eqx.nn.Linear(67, 5, key=KEY)
    model, state = eqx.nn.make_with_state(eqx.nn.SpectralNorm)(linear, "weight", key=KEY)
    apply = lambda model, state: model(X[0], state)  # noqa: E731
    found, expected = (wrap(apply)(model, state) for wrap in (fuse, eqx.filter_jit))
    assert_trees_close(jax.tree.leaves(found), jax.tree.leaves(expected))


def lowered_as(function):
    primitive = Primitive("library_routine")
    primitive.def_abstract_eval(lambda x, **_: x)
    mlir.register_lowering(primitive, mlir.lower_fun(function, multiple_results=False))
    return primitive


def test_a_primitive_that_is_lowered_as_jax_code_is_seen_through_and_keeps_its_rules():
    primitive = lowered_as(lambda x, axis: jax.nn.softmax(x, axis))
    ad.defjvp(primitive, lambda tangent, x, axis: 7 * tangent)
    loss = fuse(lambda x: (primitive.bind(x + 1, axis=0) ** 2).sum(), strict=True)
    y = jax.nn.softmax(X, 0)
    assert_trees_close(jax.value_and_grad(loss)(X), ((y**2).sum(), 14 * y))


def test_a_native_lowering_for_the_platform_is_kept():
    primitive = lowered_as(lambda x: x)
    mlir.register_lowering(primitive, lambda ctx, x: [x], platform="cpu")
    assert [x.op for x in explain(fuse(primitive.bind), X).fallbacks] == ["library_routine"]


def test_an_error_in_such_a_lowering_is_the_librarys_own():
    with pytest.raises(ZeroDivisionError):
        fuse(lowered_as(lambda x: 1 / 0).bind)(X)


def test_conjugate_gradients_of_lineax():
    def solve(b):
        laplacian = lambda u: 5 * u - sum(jnp.roll(u, n, axis) for n in (1, -1) for axis in (0, 1))  # noqa: E731
        tag = lineax.positive_semidefinite_tag
        operator = lineax.FunctionLinearOperator(laplacian, jax.eval_shape(lambda: b), tag)
        return lineax.linear_solve(operator, b, lineax.CG(rtol=1e-6, atol=1e-6)).value

    step = lambda f: jax.value_and_grad(lambda b: jnp.sin(f(b)).mean())  # noqa: E731
    assert_trees_close(fuse(solve)(X), solve(X))
    assert_trees_close(step(fuse(solve))(X), step(solve)(X))
    report = explain(fuse(solve), X)
    assert any(kernel.scheduler.startswith("loop_in") for kernel in report.kernels)
    assert "linear_solve" not in [x.op for x in report.fallbacks]


def test_equinoxs_checks_still_raise():
    fused = fuse(lambda x: eqx.error_if(x, (x > 100).any(), "too large") * 2)
    assert_trees_close(fused(X), X * 2)
    with pytest.raises(Exception, match="too large"):
        jax.block_until_ready(fused(X + 200))


def test_gamma_variates():
    draw = lambda key, shape: jax.random.gamma(key, jnp.abs(shape) + 0.5)  # noqa: E731
    report = explain(fuse(draw), KEY, X)
    assert report.kernels and "random_gamma" not in [x.op for x in report.fallbacks]
    assert_trees_close(fuse(draw)(KEY, X), draw(KEY, X))
