"""The options, methods and habits of `jax.jit`, under `fuse`."""

import collections
import copy
import dataclasses
import functools
import gc
import pickle
import sys
import types
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fusedsl import Fusion, FusionError, FusionGuard, explain, fuse
from tests.helpers.replay_compiler import assert_trees_close, normal

X, W = normal(7, 13), normal(13)
strictly = fuse(strict=True)


def scaled(x, factor, offset=0):
    return x * (factor if isinstance(factor, int) else -1) + offset


@pytest.mark.parametrize(
    "options",
    [
        {"static_argnums": 1},
        {"static_argnames": "factor"},
        {"static_argnames": iter(["factor"]), "static_argnums": range(1, 2)},
    ],
)
def test_a_static_argument_is_a_python_number_again(options):
    fused = fuse(scaled, strict=True, **options)
    assert_trees_close([fused(X, 2), jax.jit(lambda x: fused(x, 3))(X)], [X * 2, X * 3])
    assert_trees_close(fused.lower(X, 2).compile()(X), X * 2)
    assert_trees_close(fused(X, factor=2, offset=1), X * 2 + 1)


def test_a_negative_number_picks_the_argument_that_jit_picks():
    found, expected = (wrap(scaled, static_argnums=-1) for wrap in (fuse, jax.jit))
    assert_trees_close(found(X, 2), expected(X, 2))


def test_jit_checks_its_own_options():
    with pytest.raises(ValueError, match="static_argnums"):
        fuse(scaled, static_argnums=7)
    with pytest.raises(ValueError, match="hashable"):
        fuse(scaled, static_argnums=1)(X, [1])


def test_a_method_is_not_compiled_again_for_what_it_never_reads():
    class Trainer:
        def __init__(self):
            self.losses, self.traces = [], 0

        @functools.partial(fuse, static_argnums=0, strict=True)
        def step(self, x, name):
            self.traces += 1
            return x + 1

    trainer = Trainer()
    for _ in range(5):
        trainer.losses.append(float(trainer.step(W, "train")[0]))
    assert trainer.traces == 1
    assert explain(trainer.step, W, "train").kernels


class Slotted:
    __slots__ = ("value",)


class Named:
    def __hash__(self):
        return 0

    def __eq__(self, other):
        return True

    def read(self):
        return self.value


@dataclasses.dataclass(frozen=True)
class Frozen:
    inner: object


def assign(holder):
    return lambda value: setattr(holder, "value", value)


def stale_candidates():
    """Yields a static argument, how a function reads it, and how it is changed."""
    yield (x := Slotted()), lambda x: x.value, assign(x)
    yield (x := Named()), lambda x: x.value, assign(x)
    yield Frozen(x := Named()), lambda x: x.inner.value, assign(x)
    yield (x := Frozen(0)), lambda x: x._value, functools.partial(object.__setattr__, x, "_value")
    yield (x := Named()).read, lambda x: x(), assign(x)
    yield functools.partial(Named.read, x := Named()), lambda x: x(), assign(x)
    (x := Named()).value = np.zeros(())
    yield x, lambda x: x.value, x.value.fill
    (x := Named()).value = np.zeros(13)
    yield x, lambda x: x.value, x.value.fill
    yield (x := type("Config", (), {})()), lambda x: x.value, assign(type(x))
    yield (x := types.ModuleType("config")), lambda x: x.value, assign(x)
    (x := Named()).value = set()
    yield x, lambda x: max(x.value), x.value.add
    (x := Named()).value = collections.deque(maxlen=1)
    yield x, lambda x: x.value[0], x.value.append


@pytest.mark.parametrize(("argument", "read", "change"), list(stale_candidates()))
def test_an_object_that_is_static_by_default_never_goes_stale(argument, read, change):
    fused = strictly(lambda x, argument: x * read(argument))
    for value in (2.0, 3.0):
        change(value)
        assert_trees_close(fused(W, argument), W * value)


def test_a_numpy_array_that_jax_holds_an_old_copy_of_is_refused():
    (holder := Named()).value = np.ones(13)
    elsewhere = jax.jit(lambda x: x * holder.value)
    elsewhere(W)
    holder.value += 1
    with pytest.raises(FusionError, match=r"holder\.value was changed in place"):
        strictly(lambda x, holder: x * holder.value)(W, holder)


def test_equal_frozen_objects_share_a_trace():
    fused = strictly(lambda x, config: x * config.inner[0])
    fused(W, Frozen((2.0, "a")))
    with jax.no_tracing():
        again = fused(W, Frozen((2.0, "a")))
    assert_trees_close(again, W * 2)


def test_a_function_may_edit_its_own_copy_of_a_dict_or_a_list():
    def loss(batch, parts):
        labels = batch.pop("labels")
        batch["x"] = batch["x"] / 2
        parts.append(batch["x"] * labels)
        return sum(parts).sum()

    batch, parts = {"x": W, "labels": W}, [W]
    assert_trees_close(strictly(loss)(batch, parts), (W + W * W / 2).sum())
    assert (list(batch), batch["x"] is W, len(parts)) == (["x", "labels"], True, 1)


@pytest.mark.parametrize("args", [(), ("sum",), ("sum", 0)], ids=["arrays", "string", "number"])
def test_the_methods_of_a_jitted_function(args):
    traces = []

    def function(x, rate, *args):
        traces.append(None)
        y = getattr(x * rate, args[0])(*args[1:]) if args else x * rate
        return {"y": y, "args": args}

    fused, expected = strictly(function), function(X, 3.0, *args)
    shapes = fused.eval_shape(jax.ShapeDtypeStruct(X.shape, X.dtype), 2.0, *args)
    assert (shapes["y"].shape, shapes["args"]) == (expected["y"].shape, args)
    assert "fusion" in str(fused.trace(X, 2.0, *args).jaxpr)
    compiled = fused.lower(X, 2.0, *args).compile()
    assert "fusedsl_" in compiled.as_text()
    found = compiled(X, 3.0, *args)
    assert_trees_close(found["y"], expected["y"])
    assert found["args"] == args
    if args:
        with pytest.raises(TypeError):
            compiled(X, 3.0, "max", *args[1:])
    fused(X, 2.0, *args)
    traces.clear()
    fused.clear_cache()
    fused(X, 2.0, *args)
    assert traces


def test_a_compiled_function_takes_its_own_results_and_only_the_values_it_was_made_for():
    fused = strictly(lambda state, axis, mode: (state[0] + 1, state[1].cumsum(axis)))
    compiled = fused.lower((0, X), 1, "a").compile()
    step, y = compiled(compiled((0, X), 1, "a"), 1, "a")
    assert_trees_close([step, y], [jnp.asarray(2), X.cumsum(1).cumsum(1)])
    with pytest.raises(TypeError, match="compiled for 1, and got 0"):
        compiled((0, X), 0, "a")


def test_clearing_the_cache_frees_static_arguments():
    fused, holder = fuse(lambda x, holder, axis: x.sum(axis)), Counter()
    fused(X, holder, 0)
    alive = weakref.ref(holder)
    del holder
    fused.clear_cache()
    jax.clear_caches()
    gc.collect()
    assert alive() is None


class Counter:
    pass


def test_names_pick_the_arguments_of_a_callable_pytree():
    model = jax.tree_util.Partial(lambda w, x, flag: w * x if flag is True else -x, W)
    fused = fuse(model, static_argnames="flag", donate_argnames="x", strict=True)
    assert_trees_close(fused(x := X + 0, True), X * W)
    assert x.is_deleted()


def test_the_stages_of_a_plain_call_are_jaxs_own():
    fused = fuse(lambda x, rate: x * rate)
    assert isinstance(fused.lower(X, 2.0).compile(), jax.stages.Compiled)
    assert_trees_close(jax.export.export(fused)(X, 2.0).call(X, 3.0), X * 3)


def test_a_transformation_does_not_inherit_the_methods():
    step = jax.jit(jax.grad(strictly(lambda x: (x * x).sum())))
    assert_trees_close(step.lower(X).compile()(X), 2 * X)


@pytest.mark.parametrize("options", [{"donate_argnums": 1}, {"donate_argnames": "state"}])
@pytest.mark.parametrize("extra", [{}, {"name": "a"}])
def test_a_donated_argument_is_given_up(options, extra):
    fused = fuse(lambda x, state: state["w"] + x, strict=True, **options)
    x, w = W + 0, W + 0
    assert_trees_close(fused(x, {"w": w} | extra), 2 * W)
    assert w.is_deleted() and not x.is_deleted()


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Model:
    weight: jax.Array
    power: int

    def __call__(self, x, axis):
        assert type(self.power) is int
        return (x * self.weight**self.power).cumsum(axis)


def test_the_options_of_a_fused_model_count_its_callers_arguments():
    model, here = Model(W, 2), jax.sharding.SingleDeviceSharding(jax.devices()[0])
    for shardings in (here, [here]):
        fused = fuse(model, static_argnums=1, donate_argnums=0, in_shardings=shardings)
        assert_trees_close(fused(x := X + 0, 0), model(X, 0))
        assert x.is_deleted()
        assert_trees_close(fused.lower(X, 1).compile()(X + 0), model(X, 1))


@pytest.mark.parametrize("is_scheduled", [False, True])
def test_a_fusion_takes_jits_options(is_scheduled):
    with FusionGuard(Fusion()) as fusion:
        fusion.output(out := fusion.input((13,), "float32") + 1)
    if is_scheduled:
        out.split(0, 4)
    fused = fuse(fusion, donate_argnums=0, strict=True)
    assert "fusedsl_" in fused.lower(W).as_text()
    assert_trees_close(fused(x := W + 0), W + 1)
    assert x.is_deleted()


def test_keep_unused_and_compiler_options_reach_jit():
    options = {"keep_unused": True, "compiler_options": {"no_such_option": 1}}
    lowered = fuse(lambda x, unused: x + 1, **options).lower(W, X)
    assert "7x13" in lowered.as_text()
    with pytest.raises(Exception, match="no_such_option"):
        lowered.compile()


@pytest.mark.parametrize("strict", [False, True])
def test_with_jit_disabled_the_function_sees_values(strict):
    seen = []
    fused = fuse(lambda x, name: seen.append((x, name)) or x + 1, strict=strict)
    with jax.disable_jit():
        for _ in range(2):
            assert_trees_close(fused(W, "a"), W + 1)
    assert [(x is W, name) for x, name in seen] == [(True, "a")] * 2


@strictly
def decorated(x):
    return x + 1


def test_a_fused_function_can_be_pickled_and_copied():
    assert pickle.loads(pickle.dumps(decorated)) is decorated is copy.deepcopy(decorated)
    restored = pickle.loads(pickle.dumps(fuse(scaled, static_argnums=1)))
    assert_trees_close(restored(W, 2), W * 2)


def backends(fn, x=X):
    return [kernel.backend for kernel in explain(fn, x).kernels]


def test_an_inner_strict_holds_under_an_outer_fuse():
    inner = strictly(lambda x: x + 1)
    for outer in (fuse, fuse(backend="xla")):
        fused = outer(lambda x: jnp.linalg.cholesky(inner(x)))
        report = explain(fused, jnp.eye(9))
        assert len(report.kernels) == 1 and report.fallbacks
        assert_trees_close(fused(jnp.eye(9)), jnp.linalg.cholesky(jnp.eye(9) + 1))
        with pytest.raises(FusionError, match="cholesky"):
            outer(lambda x: strictly(jnp.linalg.cholesky)(x) + 1)(jnp.eye(9))


def test_an_inner_back_end_holds_and_the_outer_one_fills_in():
    on_gpu = fuse(strict=True, interpret=True)
    [gpu] = backends(on_gpu(jnp.sin))
    assert backends(strictly(lambda x: on_gpu(jnp.sin)(x + 1) * 2)) == ["cpu", "cpu", gpu]
    assert backends(fuse(lambda x: strictly(jnp.sin)(x), interpret=True)) == [gpu]
    assert backends(strictly(lambda x: fuse(jnp.sin, backend="xla")(x))) == []


@pytest.mark.parametrize("inner", [fuse, strictly])
@pytest.mark.parametrize("outer", [fuse, strictly])
def test_an_inner_function_shares_the_outer_ones_kernels(inner, outer):
    assert len(backends(outer(lambda x: inner(jnp.sin)(x + 1) * 2), normal(129, 131))) == 1


def test_an_inner_strict_does_not_hold_for_the_same_lines_outside_it():
    report = explain(fuse(lambda x: strictly(decorated.__wrapped__)(x) + jnp.sort(x) @ x.T @ x), X)
    assert report.kernels and {"sort", "dot_general"} <= {x.op for x in report.fallbacks}


@pytest.mark.parametrize("around", [lambda f: f, lambda f: jax.checkpoint(in_a_scan(f))])
def test_an_inner_strict_holds_for_products_loops_and_gradients(around):
    inner = strictly(around(lambda x: jnp.tanh(x @ x.T) @ x))
    step = jax.grad(fuse(lambda x: jnp.sort(inner(x)).max()))
    assert "dot_general" not in [x.op for x in explain(step, X).fallbacks]
    with pytest.raises(FusionError, match="is strict, and sort has no kernel"):
        fuse(lambda x: strictly(around(jnp.sort))(x) + 1)(X)


@pytest.mark.parametrize("stage", ["compiler.optimize", "compiler.lower", "compiler.import_jaxpr"])
def test_an_inner_strict_lets_no_internal_error_pass(stage, monkeypatch):
    def fail(*args):
        raise RuntimeError("planted")

    monkeypatch.setattr(f"fusedsl.{stage}", fail)
    with pytest.raises(FusionError, match=r"strict.*planted"):
        fuse(lambda x: decorated(x) * 3)(normal(len(stage), 23))


def in_a_scan(f):
    return lambda x: jax.lax.scan(lambda c, _: (f(c), None), x, length=3)[0]


@pytest.mark.parametrize("around", [lambda f: f, in_a_scan, jax.checkpoint, jax.vmap])
@pytest.mark.parametrize(
    "transform",
    [jax.grad, lambda f: jax.vmap(jax.grad(f)), lambda f: jax.grad(lambda x: jax.grad(f)(x).max())],
    ids=["grad", "vmap", "second"],
)
def test_an_inner_strict_holds_under_transformations(around, transform):
    def loss(wrap):
        return lambda x: (around(wrap(lambda x: jnp.tanh(x) * x))(x * 2) ** 2).sum()

    step = transform(fuse(loss(strictly)))
    assert_trees_close(step(X), transform(loss(lambda f: f))(X))
    report = explain(step, X)
    assert report.kernels and "tanh" not in [x.op for x in report.fallbacks]


def test_nesting_goes_as_deep_as_jits_and_no_further_than_the_limit():
    def nested(wrap, depth):
        f = jnp.sin
        for _ in range(depth):
            f = wrap(lambda x, inner=f: inner(x) + 1)
        return f

    def runs(wrap, depth):
        try:
            return bool(nested(wrap, depth)(jnp.zeros(())) == depth)
        except RecursionError:
            return False

    limit = sys.getrecursionlimit()
    deepest = next(depth for depth in range(200, 0, -10) if runs(jax.jit, depth))
    assert runs(fuse, deepest)
    endless = fuse(lambda x: endless(x))
    with pytest.raises(RecursionError):
        endless(W)
    assert sys.getrecursionlimit() == limit
