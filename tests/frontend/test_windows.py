"""Pooling and small depthwise convolutions, forward and backward."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from benchmarks.workloads import with_backward
from tests.helpers.checking import counted_kernels, random, shaped
from tests.helpers.data_movement import check_left_to_xla, check_with_gradients, each, whole_numbers

pytestmark = pytest.mark.usefixtures("small_machine")

TIED = whole_numbers((13, 37), most=3)
SPECIAL = np.random.default_rng(0).choice(np.float32([np.nan, -np.inf, np.inf, 1, 2]), TIED.shape)
POOLS = {"sum": (0.0, lax.add), "max": (-np.inf, lax.max), "min": (np.inf, lax.min)}
# Sizes, strides, padding, and the dilations of the array and of the window.
WINDOWS = {
    "apart": ((2, 2), (2, 2), "VALID"),
    "overlapping": ((3, 2), (2, 1), "SAME"),
    "with gaps": ((1, 2), (3, 4), [(0, 0), (1, 1)]),
    "wholly in the padding": ((2, 1), (1, 2), [(3, 2), (0, 1)]),
    "dilated": ((2, 2), (1, 2), [(1, 0), (2, 2)], (2, 1), (1, 3)),
    "cropping": ((2, 2), (1, 1), [(-1, 1), (2, -3)]),
    "large": ((9, 11), (2, 3), "SAME"),
    "larger than the array": ((15, 1), (1, 1), "VALID"),
}


def pool(kind, window, x):
    return lax.reduce_window(x, *POOLS[kind], *WINDOWS[window])


@pytest.mark.sweep("cpu-overlapping", "cpu-wholly in the padding", "cpu-cropping", "*-dilated")
@each("window", WINDOWS, ["dilated", "large"])
def test_pooling(backend, window):
    def fn(x):
        return [pool(kind, window, x) for kind in POOLS]

    backend.check_exact(fn, np.where(TIED == 1, SPECIAL, whole_numbers(TIED.shape)))


@each("window", ["overlapping", "dilated"], [])
def test_gradient_of_a_sum(backend, window):
    check_with_gradients(backend, partial(pool, "sum", window), TIED)


@pytest.mark.long("a sweep over many operations")
@each("window", ["overlapping", "with gaps", "wholly in the padding"], ["apart"])
def test_gradient_of_an_extremum_among_ties_and_special_values(backend, window):
    def fn(x, y):
        return pool("max", window, x), pool("min", window, y)

    x = np.concatenate([TIED, SPECIAL])
    check_with_gradients(backend, fn, x, x)


@each("window", ["overlapping", "with gaps", "dilated"], [])
def test_tangent_of_an_extremum(backend, window):
    def fn(x, tangent):
        return jax.jvp(partial(pool, "max", window), (x,), (tangent,))

    # XLA walks a padded window in an order of its own, which shows at ties: see the next test.
    x = random(TIED.shape) if window == "overlapping" else np.concatenate([TIED, SPECIAL])
    backend.check_exact(fn, x, whole_numbers(x.shape))


def test_among_ties_a_tangent_is_the_transpose_of_the_gradient(cpu):
    fn, places = partial(pool, "max", "overlapping"), np.arange(TIED.size, dtype=np.float32)
    results, pull = jax.vjp(fn, TIED)
    [shares] = jax.vmap(pull)(np.eye(results.size, dtype=np.float32).reshape(-1, *results.shape))
    winners = shares.reshape(results.size, -1) @ places
    _, tangent = jax.jvp(cpu.fuse(fn), (TIED,), (places.reshape(TIED.shape),))
    np.testing.assert_array_equal(tangent.ravel(), winners)


def test_a_sum_of_negative_zeros(backend):
    def fn(x):
        return [pool("sum", window, x) for window in ("apart", "overlapping", "large")]

    backend.check_exact(fn, np.full(TIED.shape, -0.0, np.float32))


def test_other_associative_operations(backend):
    def fn(x):
        pairs = [(1, lax.mul), (0, lax.bitwise_xor), (-1, lax.bitwise_and), (5, lax.max)]
        return [lax.reduce_window(x, *pair, *WINDOWS["overlapping"]) for pair in pairs]

    backend.check_exact(fn, random(TIED.shape, "int32"))


def test_halves_are_summed_in_float32(backend):
    backend.check(partial(pool, "sum", "overlapping"), random(TIED.shape, "bfloat16"))


def convolution(layout=("NHWC", "HWIO", "NHWC"), strides=(1, 1), padding="SAME", **options):
    options = {"feature_group_count": 6, "dimension_numbers": layout} | options
    return lambda x, kernel: lax.conv_general_dilated(x, kernel, strides, padding, **options)


IMAGES, PLANES = (2, 9, 11, 6), (2, 6, 9, 11)
CONVOLUTIONS = {
    "plain": (convolution(), IMAGES, (3, 2, 1, 6)),
    "strided": (convolution(strides=(2, 3), padding="VALID"), IMAGES, (2, 2, 1, 6)),
    "dilated": (
        convolution(padding=[(2, -1), (0, 3)], lhs_dilation=(1, 2), rhs_dilation=(3, 1)),
        IMAGES,
        (2, 2, 1, 6),
    ),
    "channels first": (convolution(("NCHW", "OIHW", "NHWC")), PLANES, (6, 1, 1, 3)),
    "multiplier": (convolution(), IMAGES, (1, 2, 1, 12)),
    "pairs of channels": (convolution(feature_group_count=3), IMAGES, (2, 1, 2, 6)),
    "causal": (convolution(("NWC", "WIO", "NWC"), (1,), [(3, 0)]), (2, 71, 6), (4, 1, 6)),
}


@pytest.mark.sweep("cpu-strided")
@each("name", CONVOLUTIONS, ["causal"])
def test_depthwise_convolution(backend, name):
    fn, image, kernel = CONVOLUTIONS[name]
    check_with_gradients(backend, fn, whole_numbers(image), whole_numbers(kernel))


def test_a_convolution_of_halves(backend):
    fn, *shapes = CONVOLUTIONS["plain"]
    backend.check(fn, *(random(shape, "bfloat16") for shape in shapes))


def test_a_convolution_fuses_with_its_neighbours(cpu):
    def fn(x, kernel):
        return jnp.maximum(convolution(feature_group_count=32)(x * 2, kernel), 0)

    args = shaped((8, 28, 28, 32)), shaped((3, 3, 1, 32))
    assert len(cpu.schedulers(fn, *args)) == 1
    assert len(counted_kernels(cpu.explain(with_backward(fn), args[0], *args))) <= 3


def large_gradient(x):
    return jax.grad(lambda x: pool("max", "large", x).sum())(x)


def dense_convolution(x):
    return lax.conv(x[:12, :36].reshape(1, 6, 8, 9), x[:6, :24].reshape(6, 6, 2, 2), (1, 1), "SAME")


def own_function(x):
    return lax.reduce_window(x, 0.0, lambda a, b: jnp.abs(a) + jnp.abs(b), *WINDOWS["apart"])


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (large_gradient, "more than 64 elements"),
        (dense_convolution, "it is a contraction"),
        (own_function, "function of the user's"),
    ],
)
def test_what_stays_with_xla_says_why(cpu, fn, reason):
    check_left_to_xla(cpu, reason, fn, TIED)
