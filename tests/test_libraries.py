"""Flax linen, Equinox and Optax code under one `fuse`."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest

from fusedsl import explain, fuse
from replaying import assert_trees_close, normal

X, KEY = normal(129, 67), jax.random.key(0)


class Linen(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.BatchNorm(use_running_average=False)(nn.Dense(71, use_bias=False)(x))
        return nn.LayerNorm()(nn.Dropout(0.25, deterministic=False)(nn.gelu(x)))


@pytest.mark.long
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
