"""Custom rules, weak types and errors under differentiation: all are as under `jax.jit`."""

import itertools
import warnings

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.experimental import hijax
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

from fusedsl import FusionError, FusionWarning, explain, fuse
from fusedsl_primitives import differentiation
from tests.helpers.planted_faults import fresh, plant
from tests.helpers.replay_compiler import assert_trees_close, normal

X, T, W = normal(3, 19), normal(3, 19, seed=1), normal(19)
strict = fuse(strict=True)


def tanh_with(rule):
    function = jax.custom_jvp(jnp.tanh)
    function.defjvp(lambda xs, ts: (function(*xs), rule(*xs, *ts)))
    return function


def primitive_with(rule):
    primitive = Primitive("own_tanh")
    primitive.def_abstract_eval(lambda x: x)
    mlir.register_lowering(primitive, mlir.lower_fun(jnp.tanh, multiple_results=False))
    ad.primitive_jvps[primitive] = lambda xs, ts: (primitive.bind(*xs), rule(*xs, *ts))
    return primitive.bind


def gradient(fn):
    return jax.grad(lambda x: jnp.sin(fn(x)).sum())


def looped(step):
    return lambda x: lax.scan(lambda y, _: (step(y), None), x, length=2)[0]


RULES = {
    "ignoring": lambda x, t: jnp.cos(x),
    "nan": lambda x, t: jnp.full_like(x, jnp.nan),
    "affine": lambda x, t: t * x + W,
}
PLACES = {"alone": lambda f: f, "loop": looped, "checkpoint": jax.checkpoint}
USES = {
    "jvp": lambda f: jax.jvp(f, (X,), (T,)),
    "jvp_of_jvp": lambda f: jax.jvp(lambda x: jax.jvp(f, (x,), (T,)), (X,), (T,)),
    "linearize": lambda f: jax.linearize(f, X)[1](T),
    "grad": lambda f: gradient(f)(X),
    "grad_of_checkpoint": lambda f: gradient(jax.checkpoint(f))(X),
}


def assert_as_under_jit(use, fn, wrap=strict):
    assert_trees_close(jax.jit(lambda: use(wrap(fn)))(), jax.jit(lambda: use(jax.jit(fn)))())


@pytest.mark.sweep("*-alone-grad", "nan-loop-*")
@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("rule", RULES)
def test_a_jvp_rule_that_is_not_linear(rule, place, use):
    odd = tanh_with(RULES[rule])
    assert_as_under_jit(USES[use], PLACES[place](lambda x: odd(x * W) * x))


@pytest.mark.parametrize(("make", "wrap"), [(tanh_with, strict), (primitive_with, fuse)])
def test_a_tangent_that_reads_only_primals_comes_out(make, wrap):
    odd = make(RULES["ignoring"])
    assert_trees_close(jax.jvp(wrap(lambda x: odd(x)), (X,), (T,)), (jnp.tanh(X), jnp.cos(X)))


@pytest.mark.parametrize("place", ["alone", "loop"])
def test_a_tangent_of_zeros_does_not_reach_a_backward_rule(place):
    constant = tanh_with(lambda x, t: jnp.zeros_like(x))
    doubled = jax.custom_vjp(jnp.sin)
    doubled.defvjp(lambda x: (jnp.sin(x), None), lambda _, g: (2 * g,))
    assert_as_under_jit(USES["grad"], PLACES[place](lambda x: doubled(constant(x)) * x))


@pytest.mark.skipif(not hasattr(jax.custom_vjp, "defvjp_with_logs"), reason="new in JAX 0.12")
@pytest.mark.parametrize("place", [*PLACES, "vmap"])
def test_what_a_backward_rule_logs_comes_out(place):
    logged = jax.custom_vjp(lambda x: jnp.sin(x))
    logged.defvjp_with_logs(
        lambda x: (jnp.sin(x), x),
        lambda x, g: ((g * jnp.cos(x),), {"seen": {"g": g, "norm": (g * g).sum()}}),
    )
    fn = PLACES.get(place, jax.vmap)(lambda x: logged(x * W) * x)

    def use(f):
        cotangents, logs = jax.vjp(f, X)[1].with_logs(T)
        assert set(logs["seen"]) == {"g", "norm"}
        return cotangents, logs, gradient(f)(X)

    assert_as_under_jit(use, fn)


class OnlyReverse(getattr(hijax, "HiPrim", None) or hijax.VJPHiPrimitive):
    def __init__(self, aval):
        self.in_avals, self.out_aval, self.params = (aval,), aval, {}
        super().__init__()

    def expand(self, x):
        return jnp.tanh(x)

    def vjp_fwd(self, nonzero, x):
        return self(x), x

    def vjp_bwd_retval(self, x, g):
        return (5 * x * g,)


@pytest.mark.parametrize("place", ["alone", "loop"])
def test_a_primitive_with_rules_for_reverse_mode_alone(place):
    assert_as_under_jit(USES["grad"], PLACES[place](lambda x: OnlyReverse(jax.typeof(x))(x) * x))


def of_mixed_types(a, b):
    return jnp.sin(a), -lax.add(a, lax.stop_gradient(b)), a, a * 2, 3 * lax.stop_gradient(b)


TYPED_USES = {
    "call": lambda f, a, b, t: f(a, b),
    "jvp": lambda f, a, b, t: jax.jvp(f, (a, b), (t, t)),
    "linearize": lambda f, a, b, t: jax.linearize(f, a, b)[1](t, t),
    "vjp": lambda f, a, b, t: jax.vjp(f, a, b)[1]((t,) * 5),
    "vjp_of_one": lambda f, a, b, t: jax.vjp(lambda *xs: f(*xs)[3], a, b)[1](t),
    "vmap": lambda f, a, b, t: jax.vmap(f, (0, None))(lax.broadcast(a, (3,)), b),
}


@pytest.mark.parametrize("use", TYPED_USES.values(), ids=TYPED_USES)
def test_weak_types_are_those_that_jit_gives(use):
    def types(f, *args):
        return jax.make_jaxpr(lambda *args: use(f, *args))(*args).out_avals

    fused, jitted = strict(of_mixed_types), jax.jit(of_mixed_types)
    for args in itertools.product([jnp.asarray(1.0), jnp.float32(1)], repeat=3):
        assert types(fused, *args) == types(jitted, *args), args


def test_an_eager_cotangent_has_the_type_that_jit_gives():
    ours, jaxs = (jax.vjp(w(jnp.sin), 1.0)[1](jnp.float32(1))[0] for w in (strict, jax.jit))
    assert jax.typeof(ours) == jax.typeof(jaxs)


def forward_only(x):
    """Its rule makes the result and the tangent in one sort, which no linearization can part."""
    function = jax.custom_jvp(lambda x: jnp.sort(x))
    function.defjvp(lambda xs, ts: tuple(lax.sort((*xs, *ts), num_keys=1)))
    return function(x * W) * x


def test_a_rule_for_forward_mode_alone_is_no_internal_error():
    assert_as_under_jit(USES["jvp"], forward_only, fuse)
    for wrap in (jax.jit, fuse, strict):
        with pytest.raises(ValueError, match="Linearization failed"):
            gradient(wrap(forward_only))(X)


@pytest.mark.parametrize("use", ["jvp", "grad"])
@pytest.mark.parametrize("kind", ["jvp", "forward"])
@pytest.mark.parametrize("wrap", [fuse, strict], ids=["lenient", "strict"])
def test_an_error_in_the_users_rule_reaches_the_user(wrap, kind, use):
    def fail(*_):
        raise LookupError("the user's")

    backward = jax.custom_vjp(jnp.sin)
    backward.defvjp(fail, fail)
    faulty = tanh_with(fail) if kind == "jvp" else backward
    with pytest.raises(LookupError, match="the user's") as caught:
        USES[use](wrap(looped(lambda x: faulty(x) * x)))
    assert type(caught.value) is LookupError


def layer(x):
    scaled = jax.custom_vjp(lambda x: x * W)
    scaled.defvjp(lambda x: (x * W, None), lambda _, g: (g * W,))
    return jax.nn.softmax(scaled(x)) * jax.jit(lambda x: x + W)(x)


@pytest.mark.parametrize("step", ["jvp_by_equation", "open_custom_jvps", "split"])
def test_an_internal_error_while_differentiating_is_reported(cpu, monkeypatch, step):
    plant(monkeypatch, differentiation, step)
    fused = gradient(fuse(fresh(layer)))
    with pytest.warns(FusionWarning, match="internal error in layer.*planted") as caught:
        assert_trees_close(fused(X), gradient(layer)(X))
    assert len(caught) == 1
    with warnings.catch_warnings(action="ignore"):
        assert explain(fused, X).fusions == ["layer_forward", "layer_backward"]
    with pytest.raises(FusionError, match="layer is strict, and fusedsl met an internal error"):
        gradient(strict(fresh(layer)))(X)


def test_an_internal_error_in_partial_evaluation_is_reported(cpu, monkeypatch):
    def use(wrap):
        function = jax.custom_jvp(jnp.sin)
        rule = wrap(lambda x, t: (jnp.sin(x), jnp.exp(x) * t * W))
        function.defjvp(lambda xs, ts: rule(*xs, *ts))
        return gradient(function)(X)

    plant(monkeypatch, differentiation, "split")
    with pytest.warns(FusionWarning, match="planted"):
        assert_trees_close(use(fuse), use(jax.jit))
