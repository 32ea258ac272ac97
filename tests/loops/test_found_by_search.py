"""Loops that random programs have shown to be compiled wrongly."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.helpers.checking import random

STARTS = np.array([5, 900, -3, 70, 2**31 - 1, 511], np.int32)


@pytest.mark.parametrize("shape", [(1000,), (1000, 3), (1000, 12)])
def test_a_box_along_an_independent_axis_is_written_by_the_programs_that_have_it(cpu, shape):
    def step(x, start):
        box = jnp.full((20, *shape[1:]), start, x.dtype)
        kick = lax.dynamic_update_slice_in_dim(jnp.zeros_like(x), box, start, 0)
        return x - jnp.flip(x, range(1, x.ndim)) // 3 + kick, None

    cpu.check_exact(lambda x: lax.scan(step, x, np.tile(STARTS, 50))[0], random(shape, "int32"))


def test_a_body_looks_up_rows_of_a_matrix_from_outside_at_indices_that_it_computes(cpu):
    def walk(x, table):
        def step(x, _):
            return x + table[jnp.argmax(x, 0) % 9].T, None

        return lax.scan(step, x, length=3)[0]

    cpu.check_exact(walk, random((20, 7)), random((9, 20)))


def test_boxes_of_two_steps_may_overlap_in_a_result(cpu):
    def step(carry):
        x, start = carry
        return lax.dynamic_update_slice(x, jnp.full(32, start), (start,)), start + 7

    x = random((20_000,), "int32")
    cpu.check_exact(lambda x, start: lax.while_loop(lambda c: c[1] < 99, step, (x, start)), x, 3)
