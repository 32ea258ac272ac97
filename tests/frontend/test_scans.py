"""Cumulative reductions, and those that find a position."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.helpers.checking import assert_same_bits, random
from tests.helpers.data_movement import check_with_gradients, each, whole_numbers

pytestmark = pytest.mark.usefixtures("small_machine")

# With numpy's equivalents: one operation at a time, JAX compiles hundreds for a long scan.
SCANS = {
    "sum": (lax.cumsum, np.add),
    "prod": (lax.cumprod, np.multiply),
    "max": (lax.cummax, np.maximum),
    "min": (lax.cummin, np.minimum),
}


@each(
    "case",
    [
        ("sum", (5, 1), 1, False),
        ("sum", (5, 0), 1, False),
        ("sum", (5, 16), 1, True),
        ("sum", (67, 19), 0, False),
        ("sum", (20_011,), 0, False),
        ("prod", (5, 17), 1, False),
        ("max", (3, 9, 5), 1, True),
        ("min", (3, 259), 1, True),
    ],
    [("sum", (3, 259), 1, True), ("max", (67, 19), 0, False)],
)
def test_integers(backend, case):
    kind, shape, axis, reverse = case
    (scan, ufunc), x = SCANS[kind], random(shape, "int32") | 1
    turn = (lambda y: np.flip(y, axis)) if reverse else (lambda y: y)
    expected = turn(ufunc.accumulate(turn(x), axis, np.int32))
    assert_same_bits(backend.fuse(lambda x: scan(x, axis, reverse))(x), expected)


@each("kind", SCANS, [])
def test_special_values_spread_only_forwards(backend, kind):
    x = np.ones((5, 37), np.float32)
    x[0, 20], x[1, 3], x[1, 18], x[2, 17], x[2, 30], x[3] = np.nan, np.inf, -np.inf, 0, np.inf, -0.0
    backend.check_exact(lambda x: SCANS[kind][0](x, 1), x)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_long_sum_keeps_the_promise(cpu, dtype):
    cpu.check(jnp.cumsum, np.abs(random((50_257,), dtype)))


def test_gradient_of_a_sum(backend):
    check_with_gradients(backend, lambda x: jnp.cumsum(x * 2, 1), whole_numbers((5, 37)))


def test_gradient_of_a_product(cpu):
    check_with_gradients(cpu, lambda x: jnp.cumprod(x, 1), whole_numbers((5, 7), most=2))


@pytest.mark.sweep("cpu-*")
@pytest.mark.parametrize(
    ("shape", "axis", "dtype"),
    [
        ((67, 131), 1, "bfloat16"),
        ((67, 131), 0, "int8"),
        ((5, 19, 3), 1, "bool"),
        ((5, 1), 1, "float32"),
        ((4099, 19), 0, "float32"),
        ((131, 257), None, "uint32"),
    ],
    ids=str,
)
def test_the_first_of_several_winners(backend, shape, axis, dtype):
    x = (whole_numbers(shape, most=2 if dtype == "bool" else 40) - 1).astype(dtype)
    backend.check_exact(lambda x: (x.argmax(axis), x.argmin(axis)), x)


def test_positions_count_along_the_view(backend):
    def fn(x):
        return x[:, ::-1].argmax(1), jnp.pad(x, 3).argmin(1), x.T.argmax()

    backend.check_exact(fn, whole_numbers((19, 131), most=9))


def test_the_two_zeros_tie(backend):
    x = np.where(random((19, 131), "bool"), np.float32(0), np.float32(-0.0))
    backend.check_exact(lambda x: (x.argmax(1), x.argmin(1)), x)
