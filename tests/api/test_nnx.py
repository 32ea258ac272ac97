"""Flax NNX modules, which hold their state, under `fuse`."""

import flax
import jax
import jax.numpy as jnp
import optax
import pytest

from fusedsl import FusionError, explain, fuse
from tests.helpers.libraries import why_no_nnx
from tests.helpers.replay_compiler import assert_trees_close, normal

if reason := why_no_nnx():
    pytest.skip(reason, allow_module_level=True)

from flax import nnx

X = normal(129, 67)
strictly = fuse(strict=True)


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
@pytest.mark.parametrize(
    "call",
    [lambda layer, x: fuse(lambda layer, x: layer(x))(layer, x), lambda layer, x: fuse(layer)(x)],
    ids=["argument", "model"],
)
def test_what_a_layer_changes_reaches_the_caller(part, call):
    fused, plain, x = getattr(Nnx(), part), getattr(Nnx(), part), normal(129, 71)
    for _ in range(2):
        assert_trees_close(call(fused, x), plain(x))
    assert_trees_close(numbers_in(fused), numbers_in(plain))
    with pytest.raises(flax.errors.TraceContextError):
        fuse(lambda x: fused(x))(x)


def numbers_in(*modules):
    return jax.tree.leaves(nnx.state(modules, nnx.Not(nnx.RngKey)))


def loss_of(model, x, scale):
    return jnp.sin(model(x) * scale).mean()


def step_with(loss):
    def step(model, optimizer, x, scale):
        value, grads = nnx.value_and_grad(loss)(model, x, scale)
        optimizer.update(model, grads)
        return value

    return step


STEPS = {
    "loss": lambda: step_with(strictly(loss_of)),
    "loss in nnx.jit": lambda: nnx.jit(step_with(strictly(loss_of))),
    "step": lambda: strictly(step_with(loss_of)),
    "both": lambda: strictly(step_with(fuse(loss_of))),
    "donated": lambda: fuse(step_with(loss_of), donate_argnums=(0, 1), strict=True),
    "remat inside": lambda: strictly(step_with(nnx.remat(loss_of))),
    "jit inside": lambda: step_with(strictly(nnx.jit(loss_of))),
}


@pytest.mark.sweep("loss", "donated")
@pytest.mark.parametrize("where", STEPS)
def test_the_usual_training_step(where):
    def trained(step):
        model = Nnx()
        optimizer = nnx.Optimizer(model, optax.sgd(0.1, momentum=0.9), wrt=nnx.Param)
        losses = [step(model, optimizer, X, scale) for scale in (1.0, 0.5, 2.0)]
        return losses, numbers_in(model, optimizer)

    assert_trees_close(trained(STEPS[where]()), trained(nnx.jit(step_with(loss_of))))


@pytest.mark.parametrize("transform", [nnx.remat, nnx.jit])
def test_flax_transformations_inside_that_change_nothing(transform):
    model = nnx.Linear(67, 5, rngs=nnx.Rngs(0))
    loss = lambda model, x: transform(lambda m, x: m(x))(model, x).sum()  # noqa: E731
    assert_trees_close(strictly(loss)(model, X), loss(model, X))


class Noisy(nnx.Module):
    def __init__(self, rngs):
        self.rngs = rngs

    def __call__(self, x):
        return x + jax.random.normal(self.rngs(), x.shape)


class NoPytree(Noisy, pytree=False):
    pass


@pytest.mark.parametrize("kind", [Noisy, NoPytree])
def test_modules_that_share_state_go_on_sharing_it(kind):
    def run(wrap):
        rngs = nnx.Rngs(0)
        layers = {"a": kind(rngs), "b": kind(rngs)}
        both = wrap(lambda layers, x: layers["a"](x) - layers["b"](x))
        return [both(layers, X), both(layers, X), rngs.default.count[...]]

    assert_trees_close(run(strictly), run(lambda f: f))


def test_new_variables_flags_and_identities_reach_the_caller():
    @strictly
    def forward(model, x, axis, name):
        model.eval()
        model.seen = nnx.Intermediate(model(x).sum(axis))
        return model, name

    returned, name = forward(model := Nnx(), X, 0, "a")
    assert returned is model and name == "a" and model.dropout.deterministic
    assert_trees_close(model.seen[...], model(X).sum(0))


def test_the_methods_of_a_function_that_changes_a_module():
    fused, model, plain = strictly(loss_of), Nnx(), Nnx()
    assert fused.eval_shape(model, X, 1.0).shape == ()
    assert explain(fused, model, X, 1.0).kernels
    assert_trees_close(fused.lower(model, X, 1.0).compile()(model, X, 2.0), loss_of(plain, X, 2.0))
    fused.clear_cache()
    assert_trees_close(fused(model, X, 1.0), loss_of(plain, X, 1.0))
    assert_trees_close(numbers_in(model), numbers_in(plain))


def test_a_functional_step_leaves_the_state_that_it_is_given():
    graph, state = nnx.split(Nnx())

    @strictly
    def forward(state, x):
        model = nnx.merge(graph, state)
        return model(x), nnx.state(model)

    alone = strictly(lambda state, x: nnx.merge(graph, state)(x))
    first = forward(state, X)[0]
    assert_trees_close([alone(state, X), alone(state, X), forward(state, X)[0]], [first] * 3)


class Tied(nnx.Module):
    def __init__(self):
        self.first, self.second = (nnx.Linear(67, 67, rngs=nnx.Rngs(n)) for n in (0, 1))
        self.second.kernel = self.first.kernel

    def __call__(self, x):
        return self.second(jnp.tanh(self.first(x)))


def test_tied_weights_stay_tied():
    def trained(wrap):
        model = wrap(lambda: Tied())()
        assert model.first.kernel is model.second.kernel
        grads = wrap(nnx.grad(loss_of))(model, X, 1.0)
        optimizer = nnx.Optimizer(model, optax.sgd(0.1, momentum=0.9), wrt=nnx.Param)
        wrap(step_with(loss_of))(model, optimizer, X, 1.0)
        return jax.tree.leaves(grads), numbers_in(model)

    assert_trees_close(trained(fuse), trained(nnx.jit))


def test_a_variable_that_is_changed_and_returned():
    @strictly
    def count(variable):
        variable[...] += 1
        return variable

    variable = nnx.Variable(jnp.array(0))
    assert count(count(variable)) is variable and variable[...] == 2


def test_an_error_beside_a_variable_that_holds_a_python_number():
    def count(variable):
        variable.set_value(variable.get_value() + 1)
        return jnp.zeros(variable.get_value())

    with pytest.raises(TypeError, match="concrete"):
        fuse(count, donate_argnums=0)(nnx.Variable(0))


def test_a_donated_module_survives_a_call_that_does_not_change_it():
    model = nnx.Linear(67, 67, rngs=nnx.Rngs(0))
    fused = fuse(lambda model, x: model(x)[0], donate_argnums=0, strict=True)
    assert_trees_close([fused(model, X), fused(model, X)], [model(X)[0]] * 2)


def test_flaxs_own_form_of_shardings():
    here = jax.sharding.SingleDeviceSharding(jax.devices()[0])
    fused = fuse(loss_of, in_shardings=(nnx.StateSharding({...: here}), here, None))
    assert_trees_close(fused(Nnx(), X, 1.0), loss_of(Nnx(), X, 1.0))


def test_with_shardings_in_the_shape_of_a_model_its_changes_must_be_returned():
    model, here = Nnx(), jax.sharding.SingleDeviceSharding(jax.devices()[0])
    fused = fuse(in_shardings=(jax.tree.map(lambda _: here, model), here))
    _, changed = fused(lambda model, x: (model(x), model))(model, X)
    assert changed.dropout.rngs.count[...] == 1
    with pytest.raises(FusionError, match=r"in place, at model\.norm\.var"):
        fused(lambda model, x: model(x))(model, X)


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
