"""`fuse` as a decorator: its arguments, its caching and its errors."""

import dataclasses
import functools
import inspect
import subprocess
import sys
import traceback

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fusedsl import Fusion, FusionError, FusionGuard, fuse
from tests.helpers.replay_compiler import assert_trees_close, normal

X, W = normal(7, 13), normal(13)
strictly = fuse(strict=True)


def next_line():
    return f"{__file__}:{inspect.currentframe().f_back.f_lineno + 1}"


def innermost_line(error):
    """The last line of a traceback, bar those of the JAX function that refused."""
    frames = traceback.extract_tb(error.__traceback__)
    frame = [f for f in frames if not f.filename.startswith(jax.__path__[0])][-1]
    return f"{frame.filename}:{frame.lineno}"


def test_with_and_without_parentheses():
    def double(x):
        """Twice x."""
        return x * 2

    for fused in (fuse(double), fuse()(double), fuse(strict=True)(double)):
        assert_trees_close(fused(X), X * 2)
        assert (fused.__name__, fused.__doc__) == ("double", "Twice x.")
        assert inspect.signature(fused) == inspect.signature(double)


def test_backend_xla():
    assert_trees_close(fuse(jnp.tanh, backend="xla")(X), jnp.tanh(X))


def test_pytrees_keywords_and_static_leaves():
    def apply(params, x, *, activation, power=1, axis=None):
        y = getattr(jnp, activation)(x * params["scale"]) ** power
        return {"sum": y.sum(axis) if params["reduce"] else y, "label": activation, "none": None}

    args = {"scale": np.asarray(W), "reduce": True}, X
    result = strictly(apply)(*args, activation="tanh", power=2, axis=0)
    assert (result["label"], result["none"]) == ("tanh", None)
    assert_trees_close(result["sum"], apply(*args, activation="tanh", power=2, axis=0)["sum"])


def test_methods_partials_and_callable_objects():
    class Layer:
        def __init__(self, weight):
            self.weight = weight

        @strictly
        def scale(self, x):
            return x * self.weight

        def __call__(self, x):
            return x + self.weight

    assert_trees_close([Layer(W).scale(X), Layer(-W).scale(X)], [X * W, X * -W])
    assert_trees_close(strictly(Layer(W))(X), X + W)
    assert_trees_close(strictly(functools.partial(jnp.multiply, W))(X), W * X)
    assert_trees_close(jax.grad(lambda w: Layer(w).scale(X).sum())(W), X.sum(0))


def test_results_that_need_no_computation():
    same, again, constant = strictly(lambda x: (x, x, jnp.float32(2)))(X)
    assert_trees_close([same, again, constant], [X, X, jnp.float32(2)])
    assert strictly(lambda x: x.shape)(X) == X.shape
    assert strictly(lambda: {1, 2})() == {1, 2}


def test_it_traces_once_for_each_shape_and_static_value():
    traces = []

    @fuse(strict=True, static_argnames="factor")
    def scale(x, factor):
        traces.append(factor)
        return x * factor

    for x, factor in [(X, 1), (X, 2), (W, 1)] * 2:
        assert_trees_close(scale(x, factor), x * factor)
    jax.jit(lambda x: scale(x, 1))(X)
    assert traces == [1, 2, 1]


class Counter:
    total = 0


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Tally:
    total: jax.Array
    label: str = dataclasses.field(default="", metadata={"static": True})


@pytest.mark.parametrize(
    ("state", "attribute", "value"),
    [(Counter(), "total", None), (Tally(W), "total", None), (Tally(W), "label", "new")],
    ids=["plain", "pytree", "static field"],
)
def test_changing_an_object_raises_and_names_the_path(state, attribute, value):
    def change(x, states):
        setattr(states["a"][0], attribute, value or x + 1)

    message = rf"changes one of its arguments in place, at states\['a'\]\[0\]\.{attribute}"
    with pytest.raises(FusionError, match=message) as caught:
        line = next_line()
        fuse(change)(W, {"a": [state]})
    assert str(caught.value).startswith(line)


def test_a_changed_object_or_its_new_value_may_be_returned():
    def step(state, part):
        state.total += 1
        return {"whole": state, "value": state.total, "other": state.total * 2}[part]

    assert_trees_close(fuse(step)(Tally(W), "whole"), Tally(W + 1))
    assert_trees_close(fuse(step)(Tally(W), "value"), W + 1)
    with pytest.raises(FusionError, match="changes one of its arguments"):
        fuse(step)(Tally(W), "other")


def test_arrays_hidden_in_a_result_raise():
    @dataclasses.dataclass
    class Box:
        value: jax.Array

    with pytest.raises(FusionError, match="not a pytree"):
        fuse(lambda x: Box(x + 1))(X)


@pytest.mark.parametrize(
    ("args", "options", "message"),
    [
        ((), {"backend": "gpu"}, "backend must be None or one of"),
        ((jnp.sin,), {"strict": "yes"}, "strict must be True or False"),
        ((jnp.sin,), {"stict": True}, "no option 'stict'; it has backend, strict"),
        (("cpu",), {}, "takes a function or a Fusion, not 'cpu'"),
        ((None,), {}, "takes a function or a Fusion, not None"),
    ],
)
def test_a_wrong_option_is_reported_at_the_users_line(args, options, message):
    with pytest.raises(FusionError, match=message) as caught:
        line = next_line()
        fuse(*args, **options)
    assert str(caught.value).startswith(line)


def test_an_unhashable_static_leaf_is_named():
    fused = fuse(lambda x, config: x)
    with pytest.raises(FusionError, match=r"unhashable set as config\['a'\]") as caught:
        line = next_line()
        fused(X, config={"a": {1}})
    assert str(caught.value).startswith(line)


def test_a_shape_mismatch_is_raised_from_the_users_line():
    line = next_line()
    fused = fuse(lambda x: x + x.T)
    with pytest.raises(TypeError, match="incompatible shapes") as caught:
        fused(X)
    assert innermost_line(caught.value) == line


def test_python_control_flow_names_the_function_and_the_argument():
    def clipped(x, limit):
        return x if limit[0] > 0 else -x

    with pytest.raises(jax.errors.TracerBoolConversionError) as caught:
        fuse(clipped)(X, W)
    first = clipped.__code__.co_firstlineno
    assert f"clipped at {__file__}:{first}" in str(caught.value)
    assert "argument limit" in str(caught.value)
    assert innermost_line(caught.value) == f"{__file__}:{first + 1}"


@pytest.mark.parametrize(
    "transform",
    [lambda f: f, jax.jit, lambda f: jax.jit(jax.grad(lambda x: f(x).sum()))],
    ids=["eager", "jit", "grad"],
)
def test_strict_raises_fusion_error(transform):
    with pytest.raises(FusionError, match="cholesky"):
        transform(strictly(jnp.linalg.cholesky))(jnp.eye(9))


def test_arrays_alone_are_traced_once_however_they_are_passed():
    traces = []

    @strictly
    def double(x):
        traces.append(x.shape)
        return x * 2, "label"

    for x in (X, X, np.asarray(X)):
        assert double(x)[1] == "label"
    jax.jit(lambda x: double(x)[0])(X)
    assert traces == [X.shape]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda n: (W, {"name": str(n)}), r"value of config\['name'\].*static_argnums"),
        (lambda n: (np.ones(n + 1), {}), "shape of x"),
        (lambda n: (W, {f"key{n}": None}), "structure of config"),
    ],
    ids=["value", "shape", "structure"],
)
def test_many_recompilations_get_one_warning_that_names_the_argument(arguments, message):
    fused = fuse(lambda x, config: x)
    with pytest.warns(UserWarning, match=message) as caught:
        for n in range(25):
            line = next_line()
            fused(*arguments(n))
    assert [f"{warning.filename}:{warning.lineno}" for warning in caught] == [line]


@pytest.mark.filterwarnings("error")
def test_repeated_calls_get_no_warning():
    fused = fuse(lambda x, rate: x * rate)
    for n in range(25):
        assert fused(W, n / 1)[0] == W[0] * n


class Plain:
    """No pytree, so it is static, and its hash never changes."""

    def __init__(self):
        self.layers, self.is_training, self.owner = [{"w": W}], True, self

    @strictly
    def __call__(self, x):
        return x * self.layers[0]["w"] + self.is_training

    @strictly
    def remember(self, x):
        self.layers[0]["w"] = x.mean(0)


def test_attributes_of_a_plain_object_do_not_go_stale():
    model = Plain()
    assert_trees_close(model(X), X * W + 1)
    model.layers[0]["w"] = 2 * W
    assert_trees_close(model(X), X * 2 * W + 1)
    model.is_training = False
    assert_trees_close(model(X), X * 2 * W)

    def loss(w):
        model.layers[0]["w"] = w
        return model(X).sum()

    assert_trees_close([jax.grad(loss)(w) for w in (W, -W)], [X.sum(0)] * 2)
    with pytest.raises(FusionError, match="changes one of its arguments"):
        Plain().remember(X)


def test_the_warning_names_an_attribute_that_keeps_changing():
    model, fused = Plain(), fuse(lambda model, x: x)
    with pytest.warns(UserWarning, match=r"value of model\.step keeps changing"):
        for model.step in range(10):
            fused(model, W)


def test_passes_are_refused_beside_a_schedule_by_hand():
    fusion = Fusion()
    with FusionGuard(fusion):
        fusion.output(out := fusion.input((8,), "float32") + 1)
    out.split(0, 4)
    with pytest.raises(FusionError, match="apply the passes first"):
        fuse(fusion, passes=[lambda fusion: fusion])


def test_importing_leaves_the_slow_libraries_for_later():
    slow = {"islpy", "llvmlite", "networkx", "rich", "sympy"}
    code = "import sys, jax; old = set(sys.modules); import fusedsl; print(*set(sys.modules) - old)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "fusedsl.api.fuse" in loaded and slow.isdisjoint(loaded)
