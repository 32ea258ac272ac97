"""A value range holds whatever JAX computes from operands in the operands' ranges."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fusedsl.ir.dtypes import BF16, BOOL, F16, F32, FLOATS, I8, I32, I64, U8
from fusedsl.ir.operations import OPERATIONS
from fusedsl.ir.value_ranges import Range, result_range

SIZES = [0, 1e-30, 1e-3, 0.5, 1, 1.5, 3, 50, 89, 127, 255, 6e4, 2**31 - 1, 1e30, 3e38, np.inf]


def samples(dtype):
    """Return numbers in rising order, and then NaN if the type has it."""
    numbers = np.array([*(-float(size) for size in reversed(SIZES)), *SIZES, np.nan])
    whole = Range.any(dtype)
    if dtype not in FLOATS:
        numbers = np.unique(np.trunc(numbers[(whole.low <= numbers) & (numbers <= whole.high)]))
    with np.errstate(over="ignore"):
        return numbers.astype(dtype)


def check(name, dtype, result_dtype, rng):
    """Compute on all combinations of samples, and compare random boxes of those with the rule."""
    row = OPERATIONS[name]
    types = [BOOL, dtype, dtype] if name == "select" else [dtype] * row.arity
    axes = list(map(samples, types))
    given = [result_dtype] if row.result == "given" else []
    results = jax.jit(lambda *x: row.jax(*x, *given))(*np.meshgrid(*axes, indexing="ij"))
    results = np.asarray(results).astype(float)
    for _ in range(40):
        picks = []
        for axis in axes:
            first, last = sorted(rng.integers(len(axis), size=2))
            picks.append(np.arange(first, (first if rng.random() < 0.3 else last) + 1))
        ranges = tuple(Range.of(x[at], x.dtype) for x, at in zip(axes, picks, strict=True))
        found, values = result_range(name, ranges, result_dtype), results[np.ix_(*picks)]
        is_inside = (found.low <= values) & (values <= found.high)
        assert (is_inside | (np.isnan(values) & found.may_be_nan)).all(), (name, ranges, found)


def has_rule(name, dtype, result_dtype):
    one = (Range.of(1, dtype),) * OPERATIONS[name].arity
    return result_range(name, one, result_dtype) != Range.any(result_dtype)


@pytest.mark.parametrize("dtype", [F32, BF16, I8, BOOL], ids=str)
def test_each_rule_holds_what_jax_computes(dtype):
    rng, checked = np.random.default_rng(0), 0
    for name, row in OPERATIONS.items():
        results = {"same": [dtype], "bool": [BOOL], "given": [BOOL, U8, I32, F16, F32]}[row.result]
        for result_dtype in results:
            if dtype in row.accepts and has_rule(name, dtype, result_dtype):
                check(name, dtype, result_dtype, rng)
                checked += 1
    assert checked > 10


ANY, ZERO, HIDDEN = Range.any(F32), Range(0, 0), Range(-math.inf, -math.inf)


@pytest.mark.parametrize(
    ("name", "operands", "dtype", "expected"),
    [
        ("mul", (ZERO, ANY), F32, Range(0, 0, True)),
        ("mul", (ZERO, HIDDEN), F32, Range(math.inf, -math.inf, True)),
        ("add", (HIDDEN, ANY), F32, Range(-math.inf, -math.inf, True)),
        ("exp", (Range(-math.inf, -1e24),), F32, ZERO),
        ("min", (Range(-30, math.inf), Range(30, 30)), F32, Range(-30, 30)),
        ("convert", (Range(-1e30, -1e30),), F16, HIDDEN),
        ("add", (Range(1, 50), Range(1, 50)), I8, Range(2, 100)),
        ("add", (Range(1, 100), Range(1, 100)), I8, Range(-128, 127)),
        ("add", (Range(2.0**53, 2.0**53), Range(1, 1)), I64, Range.any(I64)),
        ("ne", (ANY, ANY), BOOL, Range(0, 1)),
    ],
)
def test_what_a_rule_knows(name, operands, dtype, expected):
    assert result_range(name, operands, dtype) == expected


@pytest.mark.parametrize(("name", "bound"), [("tanh", 1), ("atan", jnp.pi / 2), ("sin", 1)])
def test_a_bounded_function_bounds_anything(name, bound):
    assert result_range(name, (ANY,), F32)[:2] == pytest.approx((-bound, bound), rel=1e-5)


def test_a_zero_to_an_odd_power_inside_the_range_may_be_minus_infinity():
    assert jnp.power(jnp.float32(-0.0), jnp.float32(-3)) == -math.inf
    assert result_range("pow", (Range(0, 1), Range(-4, -2)), F32).low == -math.inf
    assert result_range("pow", (ZERO, Range(2, 4)), F32) == ZERO


def test_a_result_within_the_error_of_the_subnormals_may_be_flushed():
    least_normal = Range.of(np.finfo(F32).tiny, F32)
    assert result_range("tanh", (least_normal,), F32).low == 0
