"""Faults that random programs found in Mosaic GPU, each in its general kind."""

import jax.numpy as jnp
import numpy as np
from jax import lax

from tests.helpers.checking import random


def test_values_that_are_each_used_twice_compile_in_linear_time(gpu):
    def doubled_often(x):
        for _ in range(60):
            x = x * (x + 1)
        return x

    x = random((5,), "int32")
    np.testing.assert_array_equal(gpu.fuse(doubled_often)(x), doubled_often(x))


def test_an_update_that_starts_at_a_reduction_is_proved(gpu):
    def update(x, y):
        return lax.dynamic_update_slice(x, jnp.full(7, x.min()), [jnp.argmin(y)])

    gpu.check_exact(update, random((15,)), random((15,), seed=1))
