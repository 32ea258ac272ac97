"""The fusion primitive, with a compiler that replays what it is given."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify, io_callback
from jax.extend.core import check_jaxpr

from fusedsl_primitives import (
    caller_location,
    flatten,
    fused_calls,
    jaxpr_to_compile,
    open_jaxpr,
    user_location,
)
from tests.helpers.replay_compiler import (
    Replayer,
    as_fusion,
    assert_trees_close,
    fusions_by_name,
    normal,
)

X, W, XS = normal(3, 5), normal(5), normal(2, 3, 5)


def layer(x, w):
    centred = x - x.mean(-1, keepdims=True)
    return jnp.tanh(centred * lax.rsqrt(x.var(-1, keepdims=True) + 1e-5) * w)


def gradient(fn, argnums=0):
    return jax.grad(lambda *args: jnp.sin(fn(*args)).sum(), argnums)


def assert_same_when_fused(fn, use):
    assert_trees_close(jax.jit(lambda: use(as_fusion(fn)))(), jax.jit(lambda: use(fn))())


def operations(jaxpr):
    return [eqn.primitive.name for eqn in jaxpr.eqns]


def lowered(fn, use):
    """What the compiler is given while `use(fused fn)` is lowered: name -> jaxpr."""
    compiler = Replayer(fn.__name__)
    jax.jit(lambda: use(as_fusion(fn, compiler))).lower()
    return {name: jaxpr for name, jaxpr, _ in compiler.runs}


# Rules that are wrong on purpose show that they are the ones in use.
@jax.custom_jvp
def odd_jvp(x):
    return jnp.sin(x) / jnp.abs(x).sum()


odd_jvp.defjvp(lambda xs, ts: (odd_jvp(xs[0]), 3 * odd_jvp(xs[0]) * ts[0]))


@jax.custom_vjp
def odd_vjp(x):
    return jnp.sin(x)


odd_vjp.defvjp(lambda x: (odd_vjp(x), x), lambda x, ct: (2 * odd_vjp(x) * ct,))


@jax.custom_jvp
def applied_to_tangent(x):
    return 2 * x


applied_to_tangent.defjvp(lambda xs, ts: (applied_to_tangent(xs[0]), applied_to_tangent(ts[0])))


def scanned(x):
    return lax.scan(lambda carry, row: (jnp.sin(carry * row), carry), W, x)[1]


def branched(x):
    return lax.cond(x[0, 0] > 0, jnp.sin, jnp.exp, x)


def dropped(x):
    return jnp.where(jax.random.bernoulli(jax.random.key(1), 0.5, x.shape), x, 0)


def searched(x):
    return x * jnp.searchsorted(jnp.arange(-2.0, 2.0), x)


def through_complex(x):
    return jnp.abs(jnp.fft.fft(x))


@pytest.mark.sweep("odd_jvp", "odd_vjp", "scanned")
@pytest.mark.parametrize(
    "inner",
    [
        odd_jvp,
        odd_vjp,
        applied_to_tangent,
        jax.nn.softmax,
        jax.checkpoint(jnp.tanh),
        scanned,
        branched,
        dropped,
        searched,
        through_complex,
        jnp.sort,
    ],
    ids=lambda inner: inner.__name__,
)
def test_what_is_inside_keeps_its_derivatives(inner):
    def use(f):
        return f(X), gradient(f)(X), gradient(gradient(f))(X), jax.vmap(gradient(f))(XS)

    assert_same_when_fused(lambda x: inner(x * W / 4) ** 2, use)


def test_eager_calls_and_disable_jit():
    expected = layer(X, W), gradient(layer)(X, W)
    fused = as_fusion(layer)
    assert_trees_close((fused(X, W), gradient(fused)(X, W)), expected)
    with jax.disable_jit():
        assert_trees_close(fused(X, W), expected[0])


def test_forward_mode_through_a_while_loop():
    def looped(x):
        return lax.while_loop(lambda y: y.sum() < 50, lambda y: y * y + 1, jnp.abs(x))

    assert_same_when_fused(looped, lambda f: jax.jvp(f, (X,), (X,)))


def test_integer_key_and_float0_values():
    def mixed(x, rows, key):
        picked = x[rows] * jax.random.uniform(key, (2, 5))
        return picked, picked.argmax(), jax.random.fold_in(key, 1), jnp.ones(2)

    def use(f):
        def loss(x, rows):
            picked, top, key, ones = f(x, rows, jax.random.key(0))
            return (picked**2).sum() + ones.sum(), (top, jax.random.key_data(key))

        differentiate = jax.grad(loss, (0, 1), has_aux=True, allow_int=True)
        (dx, drows), aux = differentiate(X, jnp.array([2, 0]))
        assert drows.dtype == jax.float0
        return dx, aux

    assert_same_when_fused(mixed, use)


def test_float0_passes_through():
    _, nothing = as_fusion(lambda x, z: (x + 1, z))(X, np.zeros(3, jax.float0))
    assert nothing.dtype == jax.float0


def test_a_jvp_rule_may_be_one_fusion():
    def rule(x, t):
        return jnp.sin(x), 3 * jnp.exp(x) * t

    def use(rule):
        f = jax.custom_jvp(jnp.sin)
        f.defjvp(lambda xs, ts: rule(*xs, *ts))
        return gradient(f)(X), gradient(gradient(f))(X)

    assert_same_when_fused(rule, use)


def test_linear_transpose():
    assert_same_when_fused(lambda x: (x * W).sum(0), lambda f: jax.linear_transpose(f, X)(W))


def test_collective_over_a_mapped_axis():
    def shared(x, w):
        return x / lax.psum(x * x, "i"), lax.psum(w, "i") * lax.axis_index("i")

    assert_same_when_fused(shared, lambda f: jax.vmap(f, (0, None), axis_name="i")(X, W))
    assert_same_when_fused(
        lambda w: w * lax.axis_index("i"),
        lambda f: jax.vmap(lambda _: f(W), axis_name="i")(X),
    )


def test_shard_map():
    mesh = jax.sharding.Mesh(jax.devices(), "i")
    shard = jax.shard_map(mesh=mesh, in_specs=(jax.P("i"), jax.P()), out_specs=jax.P("i"))
    x = normal(2 * mesh.size, 5)
    assert_same_when_fused(layer, lambda f: gradient(shard(f), (0, 1))(x, W))


def test_a_ref_made_inside():
    def through_ref(x):
        ref = jax.new_ref(x)
        ref[0] = ref[1] * ref[2]
        return ref[...]

    assert_same_when_fused(through_ref, lambda f: (f(X), gradient(f)(X)))


def test_refs_are_read_and_written():
    total, scale = jax.new_ref(jnp.zeros(5)), jax.new_ref(W)

    def accumulate(x):
        total[...] += x.sum(0)
        return x * scale[...]

    assert_trees_close(jax.jit(as_fusion(accumulate))(X), X * W)
    assert_trees_close(total[...], X.sum(0))


@pytest.mark.parametrize(
    "use",
    [
        lambda f: f(X),
        lambda f: jax.jit(lambda x: (f(x), x)[1])(X),
        lambda f: jax.jit(gradient(f))(X),
        lambda f: jax.jit(lambda x: jax.jvp(f, (x,), (x,)))(X),
        lambda f: jax.jit(jax.vmap(f))(XS),
    ],
    ids=["eager", "unused", "grad", "jvp", "vmap"],
)
def test_effects_keep_their_order_and_count(use):
    log = []

    def noisy(x):
        jax.debug.callback(lambda: log.append("first"), ordered=True)
        y = jnp.exp(x)
        jax.debug.callback(lambda _: log.append("second"), y, ordered=True)
        return y * y

    def events(f):
        log.clear()
        jax.block_until_ready(use(f))
        jax.effects_barrier()
        return list(log)

    assert events(as_fusion(noisy)) == events(jax.jit(noisy)) != []


def test_effects_in_a_backward_rule_and_without_results():
    log = []
    watched = jax.custom_vjp(lambda x: x)
    watched.defvjp(lambda x: (x, None), lambda _, ct: (jax.debug.callback(log.append, 1) or ct,))
    jax.jit(gradient(as_fusion(lambda x: watched(x) * x)))(X)
    jax.effects_barrier()
    jax.jit(as_fusion(lambda: io_callback(log.append, None, 2)))()
    jax.effects_barrier()
    assert log == [1, 2]


def test_checkify_sees_inside():
    def checked(x):
        checkify.check(x.min() > 0, "not positive")
        return jnp.log(x)

    run = jax.jit(checkify.checkify(as_fusion(checked)))
    assert "not positive" in run(X)[0].get()
    assert run(jnp.exp(X))[0].get() is None


def test_derived_fusions_say_what_they_are():
    assert set(lowered(layer, lambda f: f(X, W))) == {"layer"}
    assert set(lowered(layer, lambda f: gradient(f)(X, W))) == {"layer_forward", "layer_backward"}
    assert set(lowered(layer, lambda f: jax.vmap(f, (0, None))(XS, W))) == {"layer_batched"}
    assert "layer_tangent" in lowered(layer, lambda f: jax.jvp(f, (X, W), (X, W)))


def test_the_compiler_sees_no_calls_constants_or_dead_code():
    def nested(x):
        jnp.cos(x)
        inner = as_fusion(jax.jit(lambda y: y * np.arange(5, dtype=np.float32)))
        return jax.checkpoint(lambda y: odd_vjp(jax.nn.relu(inner(y))))(x)

    assert operations(lowered(nested, lambda f: f(X))["nested"])[-3:] == ["mul", "max", "sin"]
    calls = {"jit", "fusion", "remat2", "custom_jvp_call", "custom_vjp_call"}
    for jaxpr in lowered(nested, lambda f: gradient(f)(X)).values():
        check_jaxpr(jaxpr)
        assert not jaxpr.constvars
        assert not {*calls, "cos"} & set(operations(jaxpr))


def test_flatten_keeps_inputs_and_pairs_constants():
    table = np.arange(5, dtype=np.float32)
    flat, consts = flatten(jax.make_jaxpr(lambda x, _: jax.jit(lambda y: y * table)(x))(W, X))
    assert (len(flat.constvars), len(flat.invars), operations(flat)) == (1, 2, ["mul"])
    assert_trees_close(jax.core.eval_jaxpr(flat, consts, W, X), [W * table])


def test_unused_outputs_and_their_inputs_are_dropped():
    def pair(x, w):
        return jnp.sin(x), jnp.exp(w)

    eqn = fusions_by_name(lambda x, w: as_fusion(pair)(x, w)[0], X, W)["pair"]
    assert operations(eqn.params["jaxpr"]) == ["sin"]
    assert len(eqn.invars) == 1
    assert not fusions_by_name(lambda x, w: (as_fusion(pair)(x, w), x)[1], X, W)


def test_fusions_are_found_at_any_depth():
    f = as_fusion(jnp.sin)

    def program(x):
        x = lax.scan(lambda carry, _: (f(carry), None), jax.jit(f)(x), length=2)[0]
        x = lax.while_loop(lambda y: y[0] > 9, f, jax.checkpoint(f)(x))
        return as_fusion(lambda y: lax.cond(y[0] > 0, f, jnp.cos, y))(x)

    assert len(fused_calls(jax.make_jaxpr(program)(W))) == 7  # each branch is one too


def test_a_repeated_layer_is_differentiated_and_lowered_once():
    compiler = Replayer("layer")
    traced = jax.make_jaxpr(as_fusion(layer, compiler))(X, W)

    def stack(x, w):
        for _ in range(4):
            (x,) = jax.core.eval_jaxpr(*open_jaxpr(traced), x, w)
        return x

    jax.jit(gradient(stack, (0, 1))).lower(X, W)
    assert sorted(name for name, _, _ in compiler.runs) == ["layer_backward", "layer_forward"]


def test_each_platform_is_compiled_for():
    compiler = Replayer("layer")
    platforms = ["cpu", "cuda", "tpu"]
    exported = jax.export.export(jax.jit(as_fusion(layer, compiler)), platforms=platforms)(X, W)
    assert sorted(platform for _, _, platform in compiler.runs) == platforms
    assert_trees_close(exported.call(X, W), layer(X, W))


def located(x):
    with jax.named_scope("block"):
        spread = x.var(-1, keepdims=True)
        weights = jax.nn.softmax(x / spread)
    return jnp.sin(weights)


@pytest.mark.parametrize(
    "transform",
    [lambda f: f, gradient, lambda f: jax.vmap(gradient(gradient(f)))],
    ids=["plain", "grad", "composed"],
)
def test_equations_keep_their_line_and_scope(transform):
    jax.make_jaxpr(lambda x: jax.nn.softmax(x / x.var(-1, keepdims=True)))(X)  # fills JAX's caches
    first = inspect.getsourcelines(located)[1]
    for fusion in (x.eqn for x in fused_calls(jax.make_jaxpr(transform(as_fusion(located)))(X))):
        for eqn in jaxpr_to_compile(fusion.params["jaxpr"], fusion.params["compiler"])[0].eqns:
            name, (file, line) = eqn.primitive.name, user_location(eqn)
            lines = {"square": [2], "exp": [3], "sin": [4], "cos": [4], "reduce_sum": [2, 3]}
            if name in lines:
                assert file == __file__
                assert line - first in lines[name]
                assert ("block" in str(eqn.source_info.name_stack)) == (line - first < 4)


def test_caller_location():
    assert caller_location() == (__file__, inspect.currentframe().f_lineno)
