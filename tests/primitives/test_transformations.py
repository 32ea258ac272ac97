"""Fused functions under JAX's transformations: generated kernels against op-by-op JAX."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.experimental.jet import jet

from fusedsl import explain, fuse
from fusedsl_primitives import fused_calls
from tests.helpers.replay_compiler import assert_trees_close, normal

X, SCALE, BIAS, BATCH = normal(5, 19), normal(19), normal(19, seed=1), normal(3, 5, 19)
EVERY = (0, 1, 2)


def norm_gelu(x, scale, bias):
    normed = (x - x.mean(-1, keepdims=True)) * lax.rsqrt(x.var(-1, keepdims=True) + 1e-5)
    return jax.nn.gelu(normed * scale + bias)


def gradient(fn, argnums=0):
    return jax.grad(lambda *args: jnp.sin(fn(*args)).mean(), argnums)


def in_scan(f):
    return lambda scale: lax.scan(lambda c, x: (f(c + x, scale, BIAS), None), X, BATCH)[0]


def in_cond(f):
    return lambda x: lax.cond(x.max() > 0, f, lambda x, *_: x, x, SCALE, BIAS)


def in_shard_map(f):
    mesh = jax.sharding.Mesh(jax.devices()[:1], "rows")
    specs = (jax.P("rows"), jax.P(), jax.P())
    return jax.shard_map(f, mesh=mesh, in_specs=specs, out_specs=jax.P("rows"))


USES = {
    "call": lambda f: f(X, SCALE, BIAS),
    "grad": lambda f: gradient(f, EVERY)(X, SCALE, BIAS),
    "grad_of_one_argument": lambda f: gradient(f, 1)(X, SCALE, BIAS),
    "grad_of_grad": lambda f: gradient(gradient(f))(X, SCALE, BIAS),
    "jvp": lambda f: jax.jvp(f, (X, SCALE, BIAS), (BATCH[0], BIAS, SCALE)),
    "vjp": lambda f: jax.vjp(f, X, SCALE, BIAS)[1](BATCH[0]),
    "linearize": lambda f: jax.linearize(f, X, SCALE, BIAS)[1](BATCH[0], BIAS, SCALE),
    "hessian": lambda f: jax.hessian(lambda scale: f(X, scale, BIAS).mean())(SCALE),
    "vmap": lambda f: jax.vmap(f, (0, None, None))(BATCH, SCALE, BIAS),
    "vmap_of_inner_axes": lambda f: jax.vmap(f, (1, 1, None), 2)(BATCH, X.T, BIAS),
    "vmap_of_grad": lambda f: jax.vmap(gradient(f, EVERY), (0, None, None))(BATCH, SCALE, BIAS),
    "grad_of_vmap": lambda f: gradient(jax.vmap(f, (0, None, None)), EVERY)(BATCH, SCALE, BIAS),
    "grad_of_checkpoint": lambda f: gradient(jax.checkpoint(f), EVERY)(X, SCALE, BIAS),
    "grad_of_scan": lambda f: gradient(in_scan(f))(SCALE),
    "grad_of_cond": lambda f: gradient(in_cond(f))(X),
    "fori_loop": lambda f: lax.fori_loop(0, 2, lambda _, x: f(x, SCALE, BIAS), X),
    "shard_map": lambda f: in_shard_map(f)(X, SCALE, BIAS),
}


def op_by_op(use, fn):
    with jax.disable_jit():
        return use(fn)


@pytest.mark.sweep("grad", "jvp", "vmap_of_grad", "grad_of_scan")
@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_transformations_give_the_plain_result(use):
    fused = fuse(norm_gelu, strict=True)
    assert_trees_close(jax.jit(lambda: use(fused))(), op_by_op(use, norm_gelu))


@pytest.mark.parametrize("name", ["call", "grad", "jvp", "vmap"])
def test_transformations_without_jit(name):
    use = USES[name]
    assert_trees_close(use(fuse(norm_gelu, strict=True)), op_by_op(use, norm_gelu))


def test_disable_jit_and_eval_shape():
    fused = fuse(norm_gelu, strict=True)
    assert_trees_close(op_by_op(USES["call"], fused), op_by_op(USES["call"], norm_gelu))
    assert jax.eval_shape(fused, X, SCALE, BIAS) == jax.ShapeDtypeStruct(X.shape, X.dtype)


def test_python_sees_values_while_jit_is_disabled():
    with jax.disable_jit():
        assert_trees_close(fuse(lambda x: x[x > 0] if x.any() else x)(X), X[X > 0])


def test_debug_nans_names_the_operation():
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="encountered in log"):
        fuse(lambda x: jax.lax.log(x) + 1, strict=True)(X)


def test_taylor_series():
    def smooth(x):
        return jnp.exp(jnp.sin(x))

    assert_trees_close(*(jet(f, (X,), ((X, -X, X),)) for f in (fuse(smooth), smooth)))


def test_equal_equations_share_a_derivative_but_not_their_constants_or_scopes():
    def scaled(x, y):
        with jax.named_scope("first"):
            a = jnp.sin(x * 2.0) * lax.stop_gradient(y)
        with jax.named_scope("second"):
            return (jnp.sin(a * 3.0) * y).sum()

    fused, plain = (jax.jit(jax.grad(f, (0, 1))) for f in (fuse(scaled, strict=True), scaled))
    assert_trees_close(fused(X, -X), plain(X, -X))
    backward = fused_calls(fused.trace(X, X).jaxpr)[-1].eqn.params["jaxpr"]
    scopes = [str(e.source_info.name_stack) for e in backward.eqns if e.primitive is lax.cos_p]
    assert [("first" in s, "second" in s) for s in scopes] == [(True, False), (False, True)]


def test_float64():
    with jax.enable_x64():
        args = [jnp.asarray(a, jnp.float64) for a in (X, SCALE, BIAS)]
        result = gradient(fuse(norm_gelu, strict=True))(*args)
        assert result.dtype == jnp.float64
        assert jnp.allclose(result, gradient(norm_gelu)(*args), rtol=1e-10, atol=1e-13)


def test_donation():
    step = jax.jit(fuse(norm_gelu, strict=True), donate_argnums=0)
    assert_trees_close(step(X.copy(), SCALE, BIAS), op_by_op(USES["call"], norm_gelu))


# Rules that are wrong on purpose show that they are the ones in use.
odd_jvp, odd_vjp = jax.custom_jvp(jnp.sin), jax.custom_vjp(jnp.sin)
odd_jvp.defjvp(lambda xs, ts: (odd_jvp(xs[0]), 3 * odd_jvp(xs[0]) * ts[0]))
odd_vjp.defvjp(lambda x: (odd_vjp(x), x), lambda x, ct: (2 * odd_vjp(x) * ct,))

INNER = {
    "custom_jvp": odd_jvp,
    "custom_vjp": odd_vjp,
    "softmax": jax.nn.softmax,
    "checkpoint": jax.checkpoint(jnp.tanh),
    "jit": jax.jit(jnp.tanh),
    "grad": jax.grad(lambda x: jnp.tanh(x).sum()),
}


@pytest.mark.sweep("custom_*")
@pytest.mark.parametrize("inner", INNER.values(), ids=INNER)
def test_calls_inside_are_fused_through_and_keep_their_rules(inner):
    def outer(x):
        return inner(x * SCALE) ** 2

    def use(f):
        return f(X), gradient(f)(X), gradient(gradient(f))(X)

    fused = fuse(outer, strict=True)
    assert_trees_close(jax.jit(lambda: use(fused))(), op_by_op(use, outer))
    assert len(explain(fused, X).kernels) == 1


def test_nested_fuse_is_one_fusion():
    inner = fuse(norm_gelu, strict=True)
    outer = fuse(lambda x: inner(x, SCALE, BIAS) * 2, strict=True)
    assert len(explain(outer, X).fusions) == 1
    expected = op_by_op(lambda f: gradient(f)(X), lambda x: norm_gelu(x, SCALE, BIAS) * 2)
    assert_trees_close(gradient(outer)(X), expected)


def test_gradient_of_a_closed_over_tracer():
    def loss(scale, wrap):
        return wrap(lambda x: norm_gelu(x, scale, BIAS))(X).mean()

    expected = jax.grad(loss)(SCALE, lambda f: f)
    assert_trees_close(jax.grad(loss)(SCALE, fuse(strict=True)), expected)


def test_control_flow_keys_and_effects_inside():
    log = []

    def busy(x, key):
        jax.debug.callback(lambda: log.append("first"), ordered=True)
        x = lax.scan(lambda carry, row: (jnp.tanh(carry + row), carry), SCALE, x)[1]
        x = lax.cond(x.max() > 0, jnp.sin, jnp.cos, x) * jax.random.uniform(key, x.shape)
        jax.debug.callback(lambda _: log.append("second"), x, ordered=True)
        return jnp.sort(x) * SCALE

    result = jax.jit(gradient(fuse(busy)))(X, jax.random.key(3))
    jax.effects_barrier()
    assert log == ["first", "second"]
    assert_trees_close(result, gradient(busy)(X, jax.random.key(3)))
