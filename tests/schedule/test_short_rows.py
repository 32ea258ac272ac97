"""Arrays whose last axis is tiny, for which a CPU lays its vectors along another."""

import jax.numpy as jnp
import numpy as np
import pytest

from tests.helpers.checking import random

# A function of x, and the shape of a row of x.
CASES = {
    "pixels": (lambda x: x * x[0] + x[1], (3,)),
    "lengths": (lambda x: (x * x).sum(-1), (3,)),
    "centred": (lambda x: x - x.max(-1, keepdims=True), (13,)),
    "a whole vector": (lambda x: x - x.max(-1, keepdims=True), (16,)),
    "column sums": (lambda x: x.sum(0), (5,)),
    "rows and columns": (lambda x: (x - x.min(-1, keepdims=True)).max(0), (7,)),
    "reversed": (lambda x: x[:, ::-1] + x, (3,)),
    "cross product": (lambda x: jnp.cross(x, x[::-1]), (3,)),
    "small matrices": (lambda x: x.mT + x.max(-1, keepdims=True), (3, 3)),
}


@pytest.mark.sweep("*-int8", "pixels-*")
@pytest.mark.parametrize("dtype", ["int8", "int32", "bfloat16"])
@pytest.mark.parametrize("name", CASES)
def test_each_lane_takes_a_row(cpu, small_machine, name, dtype):
    function, row = CASES[name]
    x = np.round(2 * random((4099, *row))).astype(jnp.dtype(dtype))
    assert "short_rows" in cpu.schedulers(function, x)
    cpu.check_exact(function, x)
