"""Taking a factor out of a sum saves a pass over large data, and must not change the answer."""

import jax.numpy as jnp
import numpy as np
import pytest

from tests.helpers.checking import random, shaped

SHAPE = (4001, 37)
X, Y = np.abs(random(SHAPE)) + np.float32(0.5), np.abs(random(SHAPE, seed=1))

pytestmark = pytest.mark.usefixtures("small_machine")

SCALED = {
    "product": lambda x, y: (x * y * x.mean(0)).sum(0),
    "quotient": lambda x, y: (x * y / x.mean(0)).sum(0),
    "negated": lambda x, y: (-(x * y / y.mean(0))).sum(0),
}


@pytest.mark.sweep("cpu-*")
@pytest.mark.parametrize("fn", SCALED.values(), ids=SCALED)
def test_a_sum_does_not_wait_for_its_factor(backend, fn):
    report = backend.explain(fn, shaped(SHAPE), shaped(SHAPE))
    assert report.bytes_moved < 1.1 * report.minimum_bytes, report
    backend.check(fn, X, Y)


def test_a_divisor_that_varies_stays_inside(cpu):
    cpu.check(lambda x, y: (y.mean(0) / x).sum(0), X, Y)


def test_a_factor_that_varies_along_the_sum_stays_inside(cpu):
    cpu.check(lambda x, y: (y * x.mean(0) * x.mean(1, keepdims=True)).sum(0), X, Y)


def test_a_subtracted_mean_stays_inside(cpu):
    def covariance(x, y):
        return ((x - x.mean(0)) * (y - y.mean(0))).sum(0)

    cpu.check(covariance, X + np.float32(1e4), X + Y + np.float32(1e4))


def test_terms_that_cancel_stay_in_one_sum(cpu):
    def residual(x, y):
        return (y - x * jnp.round(y.mean(0) / x.mean(0))).sum(0)

    x = X + np.float32(1e4)
    cpu.check(residual, x, 2 * x + Y)


def test_scaling_by_a_maximum_stays_inside(cpu):
    cpu.check(lambda x: (x / x.max(0)).sum(0), X * np.float32(1e37))


@pytest.mark.parametrize("size", [1e-25, 1e20])
def test_weights_that_keep_a_sum_in_range_stay_inside(cpu, size):
    def weighted_mean(weights, y):
        return (weights / weights.sum(0) * y).sum(0)

    cpu.check(weighted_mean, X * np.float32(size), Y * np.float32(size))


def test_a_zero_divisor_gives_what_it_gives_element_by_element(cpu):
    """Infinities of both signs add up to NaN."""
    cpu.check(lambda x, y: (y / x.sum(0)).sum(0), np.zeros_like(X), random(SHAPE))


def test_sums_of_halves_are_left_alone(cpu):
    def weighted(x, y):
        return (y * x.mean(0)).sum(0)

    cpu.check(weighted, (X / 64).astype(np.float16), (Y * 64).astype(np.float16))


def test_a_sum_that_only_its_factor_keeps_finite(backend):
    def weighted(x, y):
        return jnp.sum(y * (1 / jnp.sum(x * x)))

    x = random((40_000,))
    args = x, np.abs(x) * np.float32(1e37)
    assert backend.explain(weighted, *args).bytes_moved < 1.1 * 2 * x.nbytes
    backend.check(weighted, *args)
