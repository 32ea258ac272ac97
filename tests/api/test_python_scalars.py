"""Python numbers as arguments: traced as under `jax.jit`, unless their values are needed."""

import enum

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState
from jax import lax

from fusedsl import Fusion, FusionError, FusionGuard, explain, fuse, ops
from tests.helpers.replay_compiler import assert_trees_close, normal

X = normal(7, 13)
strictly = fuse(strict=True)

CALLERS = {
    "eager": lambda f, *args: f(X, *args),
    "jit": lambda f, *args: jax.jit(lambda x: f(x, *args))(X),
    "grad": lambda f, *args: jax.value_and_grad(lambda x: f(x, *args).sum())(X),
    "jit of grad": lambda f, *args: jax.jit(jax.grad(lambda x: f(x, *args).sum()))(X),
    "vmap": lambda f, *args: jax.vmap(lambda x: f(x, *args))(X),
}
ARITHMETIC = [
    (lambda x, done: 1 + 0.99 * x * ~done, False),
    (lambda x, train: jnp.where(~train, x, 0.0), True),
    (lambda x, t: x * (1 - t / 100) ** 0.9, 101),
    (lambda x, t: x * jnp.minimum(t**-0.5, t * 4000**-1.5), 0),
    (lambda x, n: x * jnp.where(n > 0, 1 / n, 0.0), 0),
    (lambda x, t: x * t.astype(x.dtype), 3),
    (lambda x, n: x * (n * n), 70_000),
    (lambda x, a: x * (a + a), True),
]


def counted(fn):
    """Returns `fn`, and a list that grows with each of its traces."""
    traces = []

    def function(*args, **kwargs):
        traces.append(None)
        return fn(*args, **kwargs)

    return function, traces


@pytest.mark.parametrize("caller", ["eager", "jit", "grad"])
@pytest.mark.parametrize(("function", "number"), ARITHMETIC)
def test_a_number_gets_jax_arithmetic(function, number, caller):
    call = CALLERS[caller]
    assert_trees_close(call(strictly(function), number), call(jax.jit(function), number))


@pytest.mark.parametrize(("function", "number"), ARITHMETIC)
def test_it_does_so_beside_a_needed_number_and_a_string(function, number):
    def reduced(x, axis, number, name):
        return getattr(function(x, number), name)(axis)

    expected = jax.jit(reduced, static_argnums=(1, 3))(X, 1, number, "sum")
    assert_trees_close(strictly(reduced)(X, 1, number, "sum"), expected)


class Side(enum.IntEnum):
    LEFT = 0
    RIGHT = 1


def checked(x, n):
    if not isinstance(n, int):
        raise TypeError("n must be an int")
    return x * n


@pytest.mark.parametrize("caller", ["eager", "jit of grad", "vmap"])
@pytest.mark.parametrize(
    ("function", "values"),
    [
        (lambda x, axis: x.sum(axis), (0, -1)),
        (lambda x, n: jnp.tile(x, n + 1), (0, 2)),
        (lambda x, flag: x * x if flag else x, (True, False)),
        (lambda x, n: sum(x * i for i in range(n)), (1, 3)),
        (lambda x, n: x[..., :n], (0, 5)),
        (lambda x, n: x * {1: 2.0, 2: 5.0}[n], (1, 2)),
        (lambda x, rate: x * np.exp(rate), (0.5, 1.5)),
        (lambda x, scale: x / float(scale) ** -1, (2.0, -3.0)),
        (lambda x, shape: x * jnp.ones(shape).size, ((2, 3), (0, 1))),
        (lambda x, side: -x if side == Side.LEFT else x, tuple(Side)),
        (lambda x, seed: x * (seed % 7), (2**70, 2**40 + 1)),
        (lambda x, n: lax.scan(lambda c, _: (c * 2, None), x, length=n)[0], (1, 3)),
        (checked, (2, 3)),
    ],
)
def test_a_number_whose_value_is_needed_is_static(function, values, caller):
    fused, call = strictly(function), CALLERS[caller]
    for value in values:
        assert_trees_close(call(fused, value), call(function, value))


def test_the_length_of_a_loop_is_static_where_a_gradient_may_need_it():
    def loop(x, count):
        return lax.fori_loop(0, count + 1, lambda i, x: jnp.sin(x) + i, x)

    function, traces = counted(loop)
    fused = strictly(function)
    assert_trees_close([fused(X, n) for n in (1, 2)], [loop(X, n) for n in (1, 2)])
    assert_trees_close(CALLERS["vmap"](fused, 3), CALLERS["vmap"](loop, 3))
    assert_trees_close(CALLERS["vmap"](fused, 4), CALLERS["vmap"](loop, 4))
    assert len(traces) == 2
    around_jit = lambda f, n: jax.grad(jax.jit(lambda x: f(x, n).sum()))(X)  # noqa: E731
    for call in (CALLERS["grad"], CALLERS["jit of grad"], around_jit):
        assert_trees_close(call(fused, 2), call(loop, 2))


def test_several_needed_numbers_and_a_keyword():
    @strictly
    def function(x, axis, repeats, square=False):
        x = jnp.tile(x, repeats)
        return (x * x if square else x).sum(axis)

    assert function(jnp.full((2, 3), 2.0), 1, 2, square=True).tolist() == [24, 24]


@pytest.mark.parametrize("caller", ["eager", "grad", "vmap"])
def test_a_changing_number_beside_a_needed_one_compiles_nothing(caller):
    function, traces = counted(lambda x, axis, rate, name: x.sum(axis) * rate)
    fused, call = strictly(function), CALLERS[caller]
    call(fused, 0, 0.5, "a")
    first = len(traces)
    for rate in range(5):
        assert_trees_close(call(fused, 0, rate / 1, "a"), call(lambda x: x.sum(0) * rate))  # noqa: B023
    assert len(traces) == first


def test_needed_numbers_that_compare_equal_are_told_apart():
    fused = fuse(lambda x, number: (x, repr(number + 0 * int(number)), type(number).__name__))
    for number in (1, 1.0, True, 0.0, -0.0):
        assert fused(X, number)[1:] == fused.__wrapped__(X, number)[1:]


def test_what_one_call_needed_does_not_change_the_arithmetic_of_another():
    def function(x, done):
        return (x if done else -x) if x.ndim == 1 else x * ~done

    fused = strictly(function)
    assert_trees_close(fused(X[0], False), -X[0])
    assert_trees_close(fused(X, False), X)


def test_a_number_that_only_an_inner_function_needs():
    inner = strictly(lambda x, axis, rate: x.sum(axis) * rate)
    function, traces = counted(lambda x, axis, rate: inner(x, axis, rate) + 1)
    outer = strictly(function)
    assert_trees_close(outer(X, 1, 2.0), X.sum(1) * 2 + 1)
    first = len(traces)
    assert_trees_close(outer(X, 1, 3.0), X.sum(1) * 3 + 1)
    assert len(traces) == first


def test_the_search_changes_an_object_only_once():
    class Meter:
        def __init__(self):
            self.calls, self.sizes = 0, []

        @strictly
        def measure(self, x, size):
            self.calls += 1
            self.sizes.append(size)
            self.last = size
            return x[:size] * self.calls

    meter = Meter()
    assert_trees_close([meter.measure(X, 2), meter.measure(X, 3)], [X[:2], X[:3] * 2])
    assert repr(vars(meter)) == "{'calls': 2, 'sizes': [2, 3], 'last': 3}"


class MistakeError(Exception):
    pass


@pytest.mark.parametrize("numbers", [(), (0.5,), (0, 1)], ids=["none", "traced", "mixed"])
def test_the_users_own_exception_reaches_them_unchanged(numbers):
    def function(x, *numbers):
        if len(numbers) == 2:
            x = x.sum(numbers[1]) / (1 / numbers[0])
        raise MistakeError("mine")

    with pytest.raises(MistakeError) as caught:
        fuse(function)(X, *numbers)
    assert caught.value.args == ("mine",)
    assert not isinstance(caught.value.__context__, Exception)


def test_an_error_in_one_call_leaves_the_next_alone():
    def function(x, axis):
        assert x.ndim == 2
        return x.sum(axis)

    fused = strictly(function)
    with pytest.raises(AssertionError):
        fused(X[0], 0)
    assert_trees_close(fused(X, 0), X.sum(0))


def test_an_error_at_run_time_is_not_met_twice():
    calls = []

    def fail(x):
        calls.append(None)
        raise MistakeError

    fused = fuse(lambda x, rate: jax.pure_callback(fail, x, x * rate))
    with pytest.raises(Exception, match="MistakeError"):
        jax.block_until_ready(fused(X, 2.0))
    assert len(calls) == 1


def test_a_train_state_is_traced_once_or_twice():
    def step(state):
        grads = jax.grad(lambda p: (jax.nn.softmax(p["w"]) ** 2).sum())(state.params)
        return state.apply_gradients(grads=grads)

    function, traces = counted(step)
    fused = strictly(function)
    state = expected = TrainState.create(apply_fn=None, params={"w": X}, tx=optax.sgd(0.1))
    for _ in range(6):
        state, expected = fused(state), step(expected)
    assert len(traces) <= 2
    assert_trees_close(state.params, expected.params)


def test_numbers_come_back_as_arrays_where_jit_would_take_the_call():
    function = lambda x, rate: (x, rate, 3, True)  # noqa: E731
    for call in (CALLERS["eager"], CALLERS["jit"]):
        found, expected = call(strictly(function), 0.5), call(jax.jit(function), 0.5)
        assert list(map(jax.typeof, found)) == list(map(jax.typeof, expected))
        assert all(isinstance(x, jax.Array) for x in found)


class Block(eqx.Module):
    weight: jax.Array
    dropout: eqx.nn.Dropout
    scale: float = 2.0

    def __call__(self, x, key):
        return self.dropout(x * self.weight, key=key) * self.scale


def apply_blocks(blocks, x):
    for n, block in enumerate(blocks):
        x = block(x, jax.random.key(n))
    return x


def test_the_flags_of_an_equinox_model_cost_few_traces_and_leave_other_numbers_traced():
    function, traces = counted(lambda blocks, x, rate: apply_blocks(blocks, x) * rate)
    fused, blocks = strictly(function), [Block(X[0], eqx.nn.Dropout(0.25))] * 12
    assert_trees_close(fused(blocks, X, 2.0), apply_blocks(blocks, X) * 2)
    assert (first := len(traces)) < 12
    assert_trees_close(fused(blocks, X, 3.0), apply_blocks(blocks, X) * 3)
    assert len(traces) == first
    blocks = eqx.nn.inference_mode(blocks)
    assert_trees_close(fused(blocks, X, 1.0), apply_blocks(blocks, X))


def test_equinox_does_not_take_a_field_for_a_weight():
    def loss(model, x):
        weights = jax.tree.leaves(eqx.filter(model, eqx.is_array))
        return model(x, jax.random.key(0)).sum() + sum((w**2).sum() for w in weights)

    def step(model, x):
        value, grads = eqx.filter_value_and_grad(loss)(model, x)
        return eqx.apply_updates(model, jax.tree.map(lambda g: -0.1 * g, grads)), value

    fused = strictly(step)
    model = expected = Block(X[0], eqx.nn.Dropout(0.25))
    for _ in range(2):
        (model, value), (expected, wanted) = fused(model, X), step(expected, X)
    assert_trees_close([model.weight, value], [expected.weight, wanted])
    assert [repr(x) for x in jax.tree.leaves(model)[1:]] == ["0.25", "False", "2.0"]


def test_a_number_that_outlives_the_trace_is_static():
    create = strictly(
        lambda w, rate: TrainState.create(apply_fn=0, params={"w": w}, tx=optax.sgd(rate))
    )
    for rate in (0.5, 0.25):
        stepped = create(X, rate).apply_gradients(grads={"w": X})
        assert_trees_close(stepped.params["w"], X * (1 - rate))
    assert strictly(lambda eps: eqx.nn.LayerNorm(3, eps=eps))(0.5).eps == 0.5
    layers = fuse(lambda p: [eqx.nn.Dropout(p), jax.nn.relu])(0.5)
    assert type(layers[0].p) is float

    seen = []
    fuse(lambda x, step: jax.debug.callback(lambda _: seen.append(step), x))(X, 7)
    jax.effects_barrier()
    assert repr(seen) == "[7]"


@pytest.mark.parametrize("caller", ["eager", "grad", "jit of grad"])
def test_a_custom_rule_may_close_over_a_number(caller):
    def reversed_gradient(x, scale):
        identity = jax.custom_vjp(lambda x: x)
        identity.defvjp(lambda x: (x, None), lambda _, g: (-scale * g,))
        return jnp.sin(identity(x))

    call = CALLERS[caller]
    assert_trees_close(call(strictly(reversed_gradient), 2.0), call(reversed_gradient, 2.0))


@jax.tree_util.register_pytree_node_class
class Normal:
    def __init__(self, scale):
        self.scale, self.variance = scale, scale**2

    def tree_flatten(self):
        return (self.scale,), None

    @classmethod
    def tree_unflatten(cls, _, children):
        return cls(*children)


@pytest.mark.parametrize("caller", CALLERS)
def test_a_class_that_computes_with_a_number_as_it_is_rebuilt(caller):
    function, call = lambda x, normal: x * normal.variance, CALLERS[caller]
    assert_trees_close(call(strictly(function), Normal(2.0)), call(function, Normal(2.0)))


@pytest.mark.parametrize("options", [{}, {"static_argnames": "mode"}])
def test_a_number_is_static_only_in_the_mode_that_needs_it(options):
    function, traces = counted(lambda x, n, mode: x[:n] if mode == "cut" else x * n)
    fused = fuse(function, **options)
    fused(X, 2, mode="cut"), fused(X, 2, mode="scale")
    traces.clear()
    assert_trees_close(fused(X, 3, mode="scale"), X * 3)
    assert not traces


def in_a_loop(x, power):
    return lax.fori_loop(0, 2, lambda _, x: jnp.sin(x) ** power, x)


def in_a_branch(x, power):
    return lax.cond(x[0, 0] > 0, lambda: x**power, lambda: -x)


@pytest.mark.parametrize(
    "function",
    [lambda x, power: x**power, in_a_loop, in_a_branch, jax.checkpoint(lambda x, n: x**n)],
    ids=["plain", "loop", "branch", "checkpoint"],
)
def test_under_an_outer_trace_an_exponent_is_a_constant(function):
    def operations(step):
        return "".join(kernel.fusion.to_text() for kernel in explain(step, X).kernels)

    fused = strictly(function)
    step = jax.value_and_grad(lambda x: fused(x, 3).sum())
    assert "**" not in operations(step)
    assert "**" in operations(lambda x: fused(x, jnp.int32(3)))
    assert_trees_close(jax.jit(step)(X), jax.value_and_grad(lambda x: function(x, 3).sum())(X))


def test_under_an_outer_trace_no_kernel_reads_a_number_and_eagerly_one_does():
    fused = strictly(lambda x, eps: x * lax.rsqrt(x * x + eps))
    [constant] = explain(lambda x: fused(x, 1e-6), X).kernels
    [traced] = explain(fused, X, 1e-6).kernels
    assert (len(constant.fusion.inputs), len(traced.fusion.inputs)) == (1, 2)


def test_the_scalars_of_a_fusion_are_static_and_checked():
    with FusionGuard(Fusion()) as ramp:
        count, slope = ramp.scalar(int, "count"), ramp.scalar(float, "slope")
        ramp.assume_positive(slope)
        ramp.output(ops.arange(count) * slope)
    fused = strictly(ramp)
    assert fused(3, slope=0.5).tolist() == [0, 0.5, 1]
    with pytest.raises(FusionError, match="slope"):
        fused(3, slope=-0.5)
