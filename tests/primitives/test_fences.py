"""Updates that read their own array. Beside a reshape, XLA's CPU compiler gets them wrong."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from fusedsl import fuse
from fusedsl_primitives import fences
from tests.helpers.checking import assert_same_bits, op_by_op, random


def shift(y):
    return y.at[2:].set(y[:-2] * 2)


def shifted(x):
    return shift(x.reshape(-1))


def window(x):
    flat = x.reshape(-1)
    return flat.at[2:10].set(flat[:8] * 2)


def reshaped_after(x):
    return shift(x).reshape(1, *x.shape)


def of_complex(x):
    return shifted(lax.complex(x, -x)).imag


def in_a_loop(x):
    return lax.map(shifted, jnp.stack([x, -x]))


def in_a_loop_of_one_step(x):
    return lax.fori_loop(0, 1, lambda _, y: shift(y), x.reshape(-1))


def after_a_sum_over_a_unit_axis(x):
    return shift(jnp.sort(x, 0)[None].sum(0))


def filled_from_its_own_start(x):
    flat = x.reshape(-1)
    return flat.at[:40].set(x[0, 0] * 2)


def of_no_input(x):
    return shifted(jnp.sort(-jnp.arange(x.size, dtype=x.dtype).reshape(x.shape), 0))


INSIDE = [shifted, window, reshaped_after, of_complex, in_a_loop, in_a_loop_of_one_step]
INSIDE += [after_a_sum_over_a_unit_axis, filled_from_its_own_start, of_no_input]


@pytest.mark.parametrize("backend", ["cpu", "xla"])
@pytest.mark.parametrize("shape", [(41, 2), (12001, 1)])
@pytest.mark.parametrize("fn", INSIDE)
def test_an_update_left_to_xla_reads_the_old_elements(fn, shape, backend):
    x = jnp.asarray(random(shape))
    assert_same_bits(fuse(fn, backend=backend)(x), op_by_op(fn, x))


def test_an_update_after_a_sum_that_xla_makes_a_reshape():
    def function(x):
        return shift(jnp.tanh(x / 50).sum(0))

    x = jnp.arange(82.0).reshape(1, 41, 2)
    np.testing.assert_allclose(fuse(function)(x), op_by_op(function, x), rtol=1e-5)


@pytest.mark.parametrize("steps", [2, 3])
def test_an_update_in_a_loop_that_unrolling_removes(steps):
    def function(a, h):
        def body(_, state):
            return jnp.tanh(state[0]), shift(state[1])

        return lax.fori_loop(0, steps, body, (a, h.reshape(-1)))

    args = jnp.ones((128, 128)), jnp.arange(82.0).reshape(41, 2)
    assert_same_bits(fuse(function)(*args)[1], op_by_op(function, *args)[1])


@pytest.mark.parametrize("strict", [False, True])
def test_an_update_after_a_kernels_result_with_a_unit_axis(strict):
    standardize = fuse(jax.nn.standardize, strict=strict)
    x = jnp.asarray(random((128, 1, 128)))
    assert_same_bits(jax.jit(lambda x: shift(standardize(x)))(x), shift(standardize(x)))


def flatten(x):
    return x.reshape(-1)


# Each takes a decorator for the part that is fused. The rest is the caller's, and plain JAX.
AROUND = {
    "update after": lambda wrap, x: shift(wrap(flatten)(x)),
    "update in a later jit": lambda wrap, x: jax.jit(shift)(wrap(flatten)(x)),
    "update before": lambda wrap, x: wrap(lambda y: y[None])(shift(x + 1)),
    "reshape before": lambda wrap, x: wrap(shift)(flatten(x)),
    "reshape after": lambda wrap, x: wrap(shift)(x + 1)[None],
    "box from the fusion": lambda wrap, x: x.at[1:].set(
        wrap(lambda y: (flatten(y)[:-2] * 2).reshape(-1, 2))(x)
    ),
    "array from the fusion": lambda wrap, x: wrap(flatten)(x).at[2:].set(flatten(x[:-1] * 2)),
    "box from the caller": lambda wrap, x: wrap(lambda y, box: flatten(y).at[2:].set(box))(
        x, flatten(x[:-1] * 2)
    ),
}


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("name", AROUND)
def test_an_update_is_right_across_the_ends_of_a_fusion(name, strict):
    x = jnp.asarray(random((41, 2)))
    fused = jax.jit(lambda x: AROUND[name](fuse(strict=strict), x))
    assert_same_bits(fused(x), op_by_op(lambda x: AROUND[name](lambda f: f, x), x))


def has_fence(fn, platform="cpu"):
    traced = jax.jit(fn).trace(random((41, 2)))
    return "inlineable" in traced.lower(lowering_platforms=(platform,)).as_text()


def test_only_an_update_at_risk_has_a_fence():
    assert has_fence(fuse(shift))
    assert not has_fence(fuse(shift, backend="xla"), "cuda")
    assert not has_fence(fuse(lambda x: flatten(x).at[2:10].set(jnp.arange(8.0))))
    assert not has_fence(fuse(lambda x: x.at[1, 1].set(x[0, 0])))
    assert not has_fence(fuse(lambda x: jnp.zeros(x.shape).at[2:].add(x[:-2])))


def test_the_ends_of_a_fusion_are_fenced_only_beside_an_update_of_their_size():
    assert has_fence(lambda x: shift(fuse(jnp.sin)(x)))
    assert not has_fence(lambda x: fuse(jnp.sin)(x) + 1)
    assert not has_fence(lambda x: (fuse(jnp.sin)(x), shift(x[:20])))


def test_the_ends_are_fenced_if_the_caller_cannot_be_seen(monkeypatch):
    monkeypatch.setattr(fences, "jaxpr_being_lowered", lambda: None)
    assert has_fence(lambda x: fuse(jnp.cos)(x) + 1)


def test_fences_keep_an_update_in_place():
    def step(cache, row):
        return cache.at[3].set(fuse(lambda cache: jnp.tanh(cache[4] + row))(cache))

    cache = jnp.zeros((512, 256))
    compiled = jax.jit(step, donate_argnums=0).lower(cache, cache[0]).compile()
    assert not re.search(r"f32\[512,256\]\S* copy\(", compiled.as_text())
    assert compiled.memory_analysis().temp_size_in_bytes < cache.nbytes / 8
