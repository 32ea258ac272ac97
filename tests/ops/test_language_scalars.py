"""Scalars, assumptions and random numbers in Fusions that are built by hand."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fusedsl import Fusion, FusionError, FusionGuard, explain, fuse, ops
from fusedsl.frontend.specialize import specialize
from tests.helpers.built_fusions import built, labels
from tests.helpers.checking import assert_same_bits, op_by_op, random

X = random((5, 19))


def scaled(np_, x, gain, count, is_negated):
    steps = np_.arange(count) * (gain / 4) + count % 3
    return np_.where(is_negated, -x, x) * (2 * gain), steps, x[:count]


def with_scalars():
    with FusionGuard(Fusion("scaled")) as fusion:
        x = fusion.input((None, None), "bfloat16")
        scalars = fusion.scalar(float, "gain"), fusion.scalar(int, "count"), fusion.scalar(bool)
        fusion.output(*scaled(ops, x, *scalars))
    return fusion


def test_scalars_mix_with_tensors_as_python_numbers_do():
    fused, x = fuse(with_scalars(), strict=True), X.astype(jnp.bfloat16)
    expected = op_by_op(scaled, jnp, x, 1.5, 4, True)
    assert_same_bits(fused(x, 1.5, 4, True), expected)
    assert_same_bits(fused(x, True, count=4, gain=1.5), expected)
    assert_same_bits(fused(x, 2, 0, False), op_by_op(scaled, jnp, x, 2.0, 0, False))


def test_a_scalar_may_be_traced_and_has_a_gradient():
    fused, x = fuse(with_scalars(), strict=True), X.astype(jnp.bfloat16)
    gradient = jax.jit(jax.grad(lambda gain, flag: fused(x, gain, 7, flag)[1].sum()))
    assert gradient(3.0, True) == sum(range(7)) / 4


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((1.0, jnp.int32(2), True), {}, "the extent count is not known at the call: pass it as"),
        ((1.0, 2.5, True), {}, "argument 2 of scaled is float"),
        ((1.0, 2**40, True), {}, "does not fit in int32"),
        ((1.0, -2, True), {}, "has a negative extent"),
        ((1.0, 2, 1), {}, "argument 3 of scaled is int"),
        ((X, 2, True), {}, "argument 1 of scaled is float32[5, 19]"),
        ((2, True), {"scale": 1.0}, "has no scalar input named 'scale'"),
        ((1.0, 2, True), {"gain": 1.0}, "takes 4 arguments, not 5"),
    ],
)
def test_wrong_scalars(args, kwargs, message):
    with pytest.raises(FusionError, match=re.escape(message)):
        fuse(with_scalars())(X.astype(jnp.bfloat16), *args, **kwargs)


def test_sizes_strides_and_shared_constants():
    with FusionGuard(Fusion()) as fusion:
        x = fusion.input((None, 3, None), "float32")
        numbers = [*x.shape, *x.strides, x.size, x.shape[0] - fusion.one, fusion.zero]
        fusion.output(ops.stack([ops.full((), n) for n in numbers]))
        fusion.output(ops.where(fusion.true, x.shape[0] > 4, fusion.false))
    assert fusion.one is fusion.one and fusion.one is not fusion.true
    numbers, is_long = fuse(fusion, strict=True)(random((5, 3, 7)))
    assert numbers.tolist() == [5, 3, 7, 21, 7, 1, 105, 4, 0] and is_long


def test_axes_that_are_declared_equal():
    with FusionGuard(Fusion()) as fusion:
        x, y, z = (fusion.input((None,), "float32") for _ in range(3))
        fusion.assume_equal(x.shape[0], y.shape[0])
        fusion.assume_equal(z.shape[0], y.shape[0])
        fusion.output(x + z)
    assert labels(fusion) == ["add"]  # with no broadcast to check one against the other
    assert_same_bits(fuse(fusion, strict=True)(X[0], X[1], X[2]), X[0] + X[2])
    with pytest.raises(FusionError, match="assumes that n0 == n1, but got 19 and 18"):
        fuse(fusion)(X[0], X[1, 1:], X[2])


def by_sign(np_, x, n):
    return np_.abs(x.T), np_.maximum(0, x), np_.minimum(x, 0), x > 0, np_.sign(x), n < 0, 7 // n


@pytest.mark.parametrize(
    ("assume", "left"),
    [
        (None, {"abs", "max", "min", "gt", "sign", "lt"}),
        (Fusion.assume_non_negative, {"gt", "sign"}),
        (Fusion.assume_positive, set()),
    ],
)
def test_assumed_signs_simplify(assume, left):
    with FusionGuard(Fusion()) as fusion:
        x, n = fusion.input((None, None), "float32"), fusion.scalar(int)
        fusion.output(*by_sign(ops, x, n)[:-1], 7 // ops.full((), n))
    if assume:
        assume(fusion, x)
        assume(fusion, n)
    decided = set(labels(specialize(fusion, [X, 2])))
    decided -= {"sign"} if assume is Fusion.assume_positive else set()  # the 7 has one
    assert decided & {"abs", "max", "min", "gt", "sign", "lt"} == left
    assert_same_bits(
        fuse(fusion, strict=True)(abs(X), 2), op_by_op(by_sign, jnp, abs(X), jnp.int32(2))
    )


def test_an_assumption_can_spare_reading_an_input():
    def traffic(is_assumed):
        fusion = built(lambda np_, x, y: np_.where(x >= 0, y, 0) * 2, X, X)
        if is_assumed:
            fusion.assume_non_negative(fusion.inputs[0])
        return explain(fuse(fusion, strict=True), X, X).bytes_moved

    assert (traffic(False), traffic(True)) == (3 * X.nbytes, 2 * X.nbytes)


def test_a_sign_that_may_be_lost_is_not_relied_on():
    fusion = built(lambda _, x, n: (x.astype("float16") > 0, n + n > 0), X, X.astype(np.int8))
    for tensor in fusion.inputs:
        fusion.assume_positive(tensor)
    results = fuse(fusion, strict=True)(np.full_like(X, 1e-30), np.full(X.shape, 100, np.int8))
    assert not np.any(results)


def test_a_sign_may_be_lost_between_floats_of_one_width():
    tiny = np.full(X.shape, 1e-30, jnp.bfloat16)
    fusion = built(lambda _, x: x.astype("float16") > 0, tiny)
    fusion.assume_positive(fusion.inputs[0])
    assert not np.any(fuse(fusion, strict=True)(tiny))


def test_assumptions_are_checked_where_values_are_known():
    fusion = built(lambda _, x: x.sum(), X, symbolic=True)
    fusion.assume_positive(fusion.inputs[0].shape[0] - 1)
    with pytest.raises(FusionError, match=re.escape("assumes that (n0 - 1) > 0, but got 0")):
        fuse(fusion)(X[:1])
    with pytest.raises(FusionError, match="takes one real tensor or scalar"):
        fusion.assume_positive(fusion.true)
    with pytest.raises(FusionError, match="two extents that can be equal"):
        fusion.assume_equal(2, 3)
    with pytest.raises(FusionError, match="belongs to another Fusion"):
        Fusion().assume_positive(fusion.inputs[0])


def draws(np_, key, x):
    other = np_.random.fold_in(key, 3)
    uniform = [np_.random.uniform(key, x.shape, t, -2, 3) for t in (float, "float16", "bfloat16")]
    bits = [np_.random.bits(other, (3,), dtype) for dtype in ("uint8", "uint32")]
    masks = np_.random.bernoulli(other, 0.3, x.shape), np_.random.bernoulli(key, x)
    return *uniform, *bits, *masks, np_.random.uniform(key)


@pytest.mark.long("a sweep over many operations")
def test_random_numbers_are_those_of_jax():
    key = jax.random.key(7)
    words = jax.random.key_data(key)
    fused = fuse(built(draws, words, X), strict=True)
    assert_same_bits(fused(key, X), op_by_op(lambda key, x: draws(jax, key, x), key, X))


@pytest.mark.sweep("cpu")
def test_normal_numbers_of_any_shape(backend):
    with FusionGuard(Fusion()) as fusion:
        key, count = fusion.input((2,), "uint32"), fusion.scalar(int)
        fusion.output(ops.random.normal(key, (count, 3)))
    for key, count in [(jax.random.PRNGKey(1), 37), (jax.random.key(2), 1)]:
        expected = jax.random.normal(key, (count, 3))
        np.testing.assert_array_max_ulp(backend.fuse(fusion)(key, count), expected, 4)


def test_a_fusion_in_float64_needs_x64():
    with jax.enable_x64():
        fusion = built(lambda _, x: x.astype("float64").sum().astype("float32"), X)
    with pytest.raises(FusionError, match="computes in float64, which needs jax_enable_x64"):
        fuse(fusion)(X)


def test_a_long_chain_of_extents_mixes_with_a_tensor():
    with FusionGuard(Fusion()) as fusion:
        x = fusion.input((None,), "float32")
        n = x.shape[0]
        for _ in range(1500):  # deeper than Python recurses, with two paths through each link
            n = (n + n) // 2
        fusion.output(x * n)
    assert fuse(fusion, strict=True)(np.ones(3, np.float32)).tolist() == [3, 3, 3]
