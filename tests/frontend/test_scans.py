"""Cumulative reductions, and those that find a position."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from fusedsl import explain, fuse
from fusedsl.checking.estimates import difference
from fusedsl.checking.reference import estimate_results, flatten_through_fusions
from tests.helpers.checking import FEW_ULP, assert_same_bits, random, shaped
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


# One block, many systems, and few long ones, which a CPU cuts into blocks.
LONG_CASES = [((5, 7), 1, False), ((67, 19), 0, True), ((3, 9, 5), 1, False), ((2, 301), 1, True)]
LONG_CASES += [((20_011,), 0, False), ((9, 20_011), 1, False)]


def accumulate(combine, x, axis, reverse):
    turned = (axis,) if reverse else ()
    return np.flip(combine.accumulate(np.flip(x, turned).astype(np.longdouble), axis), turned)


def assert_within_few_ulp(actual, exact, scale=0.0):
    assert np.all(
        abs(actual - exact) <= FEW_ULP * np.finfo(actual.dtype).eps * (abs(exact) + scale)
    )


def pull_back(function, x, cotangent):
    return np.asarray(jax.jit(lambda x, ct: jax.vjp(function, x)[1](ct)[0])(x, cotangent))


@each("case", LONG_CASES, LONG_CASES[1:4:2])
def test_log_sum_exp(backend, case):
    shape, axis, reverse = case
    x, scan = random(shape), partial(lax.cumlogsumexp, axis=axis, reverse=reverse)
    exact = accumulate(np.logaddexp, x, axis, reverse)
    assert_within_few_ulp(np.asarray(backend.fuse(scan)(x)), exact, scale=1)


def test_log_sum_exp_of_a_slow_rise_in_float64(cpu, x64):
    x = np.linspace(0, 3, 9 * 5003).reshape(-1, 9)
    exact = accumulate(np.logaddexp, x, 0, False)
    assert_within_few_ulp(np.asarray(cpu.fuse(lax.cumlogsumexp)(x)), exact)


@pytest.mark.parametrize("length", [0, 1, 5, 37, 301])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_log_sum_exp_of_special_values(cpu, length, dtype):
    x = np.full((6, 301), -np.inf, np.float32)
    x[0, 3], x[1, 2], x[1, 4], x[2, 1], x[2, 30], x[3, 0] = np.nan, np.inf, np.inf, 3e38, -3e38, 2
    x[4, :2] = 0, -40  # the sum is tiny, and must not be lost against 1
    x = x[:, :length].astype(jnp.dtype(dtype))
    actual = np.asarray(cpu.fuse(partial(lax.cumlogsumexp, axis=1))(x), np.float64)
    with np.errstate(invalid="ignore"):
        exact = np.logaddexp.accumulate(x.astype(np.float64), 1)
    np.testing.assert_allclose(actual, exact, rtol=FEW_ULP * float(jnp.finfo(dtype).eps))


@each("case", LONG_CASES, LONG_CASES[1:4:2])
def test_gradient_of_a_long_product(backend, case):
    """The factors are 1 or -1, so that all the error is that of long sums."""
    shape, axis, reverse = case
    x, weights = np.where(random(shape, "bool"), 1, -1).astype(np.float32), abs(random(shape))
    y = accumulate(np.multiply, x, axis, reverse).astype(np.float32)
    scan = backend.fuse(partial(lax.cumprod, axis=axis, reverse=reverse))
    exact = x * accumulate(np.add, weights, axis, not reverse)
    assert_within_few_ulp(pull_back(scan, x, weights * y), exact)


@each("case", LONG_CASES, LONG_CASES[1:2])
def test_gradient_of_log_sum_exp(backend, case):
    shape, axis, reverse = case
    x, weights = random(shape), abs(random(shape, seed=1))
    y = accumulate(np.logaddexp, x, axis, reverse)
    exact = np.exp(x.astype(np.float64)) * accumulate(
        np.add, weights / np.exp(y), axis, not reverse
    )
    scan = backend.fuse(partial(lax.cumlogsumexp, axis=axis, reverse=reverse))
    # As in JAX's rule, the rounding of each result goes through `exp`.
    assert_within_few_ulp(pull_back(scan, x, weights), exact, scale=exact * abs(y).max())


def test_gradient_of_a_product_with_zeros_and_a_first_infinity(cpu):
    x = whole_numbers((9, 11), most=2)
    x[1, 0], x[2, 4], x[3, 2], x[3, 7], x[4, 0] = 0, 0, 0, 0, np.inf
    check_with_gradients(cpu, lambda x: jnp.cumprod(x, 1), x)


def test_gradient_of_log_sum_exp_with_masked_terms(cpu):
    x, scan = random((9, 11)), partial(lax.cumlogsumexp, axis=1)
    x[:, ::3] = -np.inf
    ours, jaxs = (pull_back(f, x, np.ones_like(x)) for f in (cpu.fuse(scan), scan))
    np.testing.assert_allclose(ours, jaxs, rtol=1e-5, equal_nan=False)


@pytest.mark.parametrize("scan", [lax.cumprod, lax.cumlogsumexp])
@pytest.mark.parametrize("options", [{"strict": True}, {"backend": "xla"}], ids=str)
def test_second_derivatives_under_vmap(x64, scan, options):
    def total(x):
        return jnp.sin(scan(x, reverse=True)).sum()

    x = random((9,), "float64")
    ours, jaxs = (jax.jit(jax.hessian(f))(x) for f in (fuse(total, **options), total))
    np.testing.assert_allclose(ours, jaxs, rtol=1e-11, atol=1e-14)


def test_a_gradient_is_a_few_kernels_at_any_length(cpu):
    gradient = jax.grad(lambda x: cpu.fuse(lax.cumlogsumexp)(x).sum())
    assert len(explain(gradient, shaped((2**20,))).kernels) <= 12


@pytest.mark.parametrize("scan", [lax.cumprod, lax.cumlogsumexp])
def test_the_oracle_bounds_a_scan_and_its_gradient(cpu, scan):
    x = 1 + random((19, 5)) / 4
    derived = jax.grad(lambda x: cpu.fuse(scan)(x).sum())
    jaxpr, consts = flatten_through_fusions(jax.make_jaxpr(derived)(x))
    [expected] = estimate_results(jaxpr, [*consts, x])
    assert difference(derived(x), expected) is None
    assert np.all(expected.error < 1e-3 * expected.value)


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
