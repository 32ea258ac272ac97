"""JAX's settings around a fused function, the rules within it, and odd places to call one from."""

import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.layout import Format, Layout

from fusedsl import FusionError, explain
from tests.helpers.checking import assert_same_bits, op_by_op, random
from tests.helpers.data_movement import whole_numbers

X = whole_numbers((5, 37), most=9)


def partly_wide(x):
    with jax.enable_x64():
        wide = x.astype(np.float64) * (1 + 2.0**-40)
        return (wide - x).astype(x.dtype), wide.max(1), jnp.arange(5) * 2**40


@pytest.mark.parametrize("strict", [True, False])
def test_64_bits_for_a_few_lines(backend, strict):
    x = whole_numbers((100, 100))
    assert_same_bits(backend.fuse(partly_wide, strict)(x), op_by_op(partly_wide, x))


def test_promotions_that_the_user_forbids_stay_open_to_kernels(backend):
    x = whole_numbers((32, 32), most=9)
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        backend.check_exact(lambda x: ((x @ x).max(1), x.argmax(0)), x)


INLINED_ARRAYS = """
import jax, jax.numpy as jnp, numpy as np
from fusedsl import fuse

rng = np.random.default_rng(0)
weights, scales = rng.random((128, 128), np.float32), 1 + rng.random((128, 1), np.float32)

def loss(q, k, v):
    e = jnp.exp(q @ k.T) * weights
    return (((e / e.sum(1, keepdims=True) * scales) @ v) ** 2).sum()

args = rng.random((3, 128, 8), np.float32)
ours, jaxs = (jax.jit(jax.grad(f))(*args) for f in (fuse(loss, strict=True), loss))
np.testing.assert_allclose(ours, jaxs, atol=1e-4)
"""


def test_arrays_that_jax_keeps_as_literals(monkeypatch):
    """JAX reads the setting when it is imported."""
    monkeypatch.setenv("JAX_USE_SIMPLIFIED_JAXPR_CONSTANTS", "1")
    subprocess.run([sys.executable, "-c", INLINED_ARRAYS], check=True)


def test_arguments_and_results_in_column_order(cpu):
    def fn(x):
        return x.at[1].set(x[2] + jnp.arange(37))

    columns = Format(Layout((1, 0)), jnp.asarray(X).sharding)
    fused = jax.jit(cpu.fuse(fn), in_shardings=columns, out_shardings=columns, donate_argnums=0)
    assert_same_bits(fused(jax.device_put(X, columns)), op_by_op(fn, X))


def test_a_token_as_an_argument(cpu):
    fused = cpu.fuse(lambda x, token: (x * 2, lax.after_all(token)), strict=False)
    assert_same_bits(jax.jit(lambda x: fused(x, lax.create_token())[0])(X), X * 2)


COMBINERS = {
    "reduce": lambda f, x: lax.reduce(x, 0.0, f, (1,)),
    "window": lambda f, x: lax.reduce_window(x, 0.0, f, (2, 2), (1, 1), "VALID"),
    "scatter": lambda f, x: x.at[jnp.array([1, 1, 2])].apply(lambda a: f(a, a)),
}


@pytest.mark.parametrize("apply", COMBINERS.values(), ids=COMBINERS)
def test_as_the_function_that_an_operation_applies(cpu, apply):
    """A kernel there would abort the process."""

    def fn(a, b):
        return abs(a) + abs(b)

    x = jnp.asarray(X)
    assert_same_bits(apply(cpu.fuse(fn, strict=False), x), apply(fn, x))
    with pytest.raises(FusionError, match="inside a reduction or a scatter"):
        apply(cpu.fuse(fn), x)


@jax.custom_jvp
def squared_on_host(x):
    return x * x


@squared_on_host.defjvp
def _(primals, tangents):
    types = (jax.typeof(primals[0]),) * 2
    return jax.pure_callback(lambda x, t: (x * x, 2 * x * t), types, *primals, *tangents)


@jax.custom_batching.custom_vmap
def doubled(x):
    return x * 2


doubled.def_vmap(lambda _, is_batched, x: (x * 2, is_batched[0]))


@pytest.mark.parametrize("inner", [squared_on_host, doubled], ids=["callback", "custom_vmap"])
def test_a_rule_for_forward_mode_alone(cpu, inner):
    def fn(x):
        return inner(x + 1) * x

    assert_same_bits(jax.jvp(cpu.fuse(fn, strict=False), (X,), (X,)), jax.jvp(fn, (X,), (X,)))


def noted(ref, x):
    ref[...] += x
    return x


def with_vjp(forward=lambda x: x, backward=lambda g: g):
    tap = jax.custom_vjp(lambda x: x)
    tap.defvjp(lambda x: (forward(x), None), lambda _, g: (backward(g),))
    return tap


def with_jvp(ref):
    tap = jax.custom_jvp(lambda x: x)
    tap.defjvp(lambda primals, tangents: (noted(ref, *primals), *tangents))
    return tap


def with_ref_argument(ref):
    tap = jax.custom_vjp(lambda ref, x: x)
    tap.defvjp(lambda ref, x: (x, ref), lambda ref, g: (None, noted(ref, g)))
    return partial(tap, ref)


TAPS = {
    "forward": lambda ref: with_vjp(forward=partial(noted, ref)),
    "backward": lambda ref: with_vjp(backward=partial(noted, ref)),
    "its own": lambda ref: with_vjp(backward=lambda g: jax.new_ref(g * 2)[...]),
    "tangent": with_jvp,
    "argument": with_ref_argument,
}


@pytest.mark.parametrize("make_tap", TAPS.values(), ids=TAPS)
def test_a_rule_that_uses_a_ref(cpu, make_tap):
    def run(wrap):
        ref = jax.new_ref(jnp.zeros_like(X))
        tap = make_tap(ref)
        gradient = jax.grad(wrap(lambda x: (tap(x * 2) * x).sum()))
        return gradient(X), ref[...]

    strict = make_tap is not with_ref_argument  # that rule runs outside any fusion
    assert_same_bits(run(partial(cpu.fuse, strict=strict)), run(jax.jit))


def test_what_surrounds_a_rule_with_a_ref_is_fused(cpu):
    tap = with_ref_argument(jax.new_ref(jnp.zeros_like(X)))
    fused = cpu.fuse(lambda x: (tap(jnp.exp(x)) * x).sum(), strict=False)
    report = explain(fused, random((129, 131)))
    assert len(report.kernels) == 2
    assert [fallback.op for fallback in report.fallbacks] == ["custom_vjp_call"]
