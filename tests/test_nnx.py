"""Flax NNX modules, which hold their state, under `fuse`."""

import flax
import jax.numpy as jnp
import pytest

from fusedsl import FusionError, explain, fuse
from libraries import why_no_nnx
from replaying import assert_trees_close, normal

if reason := why_no_nnx():
    pytest.skip(reason, allow_module_level=True)

from flax import nnx

X = normal(129, 67)


class Nnx(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.linear = nnx.Linear(67, 71, rngs=rngs)
        self.norm = nnx.BatchNorm(71, rngs=rngs)
        self.dropout = nnx.Dropout(0.25, rngs=rngs)

    def __call__(self, x):
        return self.dropout(nnx.gelu(self.norm(self.linear(x))))


def test_an_nnx_module_that_changes_nothing():
    def loss(model, x):
        return jnp.sin(model(x)).mean()

    model = Nnx()
    model.eval()
    assert_trees_close(nnx.grad(fuse(loss))(model, X), nnx.grad(loss)(model, X))
    assert explain(fuse(loss), model, X).kernels


@pytest.mark.parametrize(
    "wrap", [fuse, lambda model: fuse(model.__call__)], ids=["object", "method"]
)
def test_a_fused_module_sees_its_weights_change(wrap):
    model = Nnx()
    model.eval()
    fused = wrap(model)
    assert_trees_close(fused(X), model(X))
    model.linear.kernel[...] *= 2
    assert_trees_close(fused(X), model(X))


@pytest.mark.parametrize("part", ["norm", "dropout"])
def test_nnx_state_is_never_lost_silently(part):
    layer, x = getattr(Nnx(), part), normal(129, 71)
    with pytest.raises(FusionError, match=r"nnx\.update"):
        fuse(lambda layer, x: layer(x))(layer, x)
    with pytest.raises(FusionError, match=r"nnx\.update"):
        fuse(layer)(x)
    with pytest.raises(flax.errors.TraceContextError):
        fuse(lambda x: layer(x))(x)


def by_module(model, x):
    y, changed = fuse(lambda model, x: (model(x), model))(model, x)
    return y, nnx.state(changed)


def by_parts(model, x):
    def forward(parts, x):
        model = nnx.merge(*parts)
        return model(x), nnx.state(model)

    return fuse(forward)(nnx.split(model), x)


@pytest.mark.parametrize("forward", [by_module, by_parts])
def test_nnx_state_that_is_returned_is_carried_out(forward):
    fused, plain = Nnx(), Nnx()
    for _ in range(2):
        y, state = forward(fused, X)
        nnx.update(fused, state)
        assert_trees_close(y, plain(X))
    assert_trees_close(nnx.state(fused, nnx.BatchStat), nnx.state(plain, nnx.BatchStat))
