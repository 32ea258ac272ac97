"""The reference that random programs and FUSEDSL_CHECK rely on: what it allows, and what not."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from fusedsl.checking.estimates import Estimate, difference
from fusedsl.checking.reference import estimate_results
from fusedsl_primitives.inlining import flatten_to_operands
from tests.helpers.checking import op_by_op, random

X = random((7, 33))
ONLY_BATCH = (((), ()), ((0,), (0,)))


def allowed(function, *args, **options):
    jaxpr, consts = flatten_to_operands(jax.make_jaxpr(function)(*args))
    [result] = estimate_results(jaxpr, [*consts, *args], **options)
    return result


def moved(values, ulps):
    return (np.asarray(values).view(np.int32) + ulps).view(np.float32)


@pytest.mark.parametrize(
    ("function", "fine", "too_far"),
    [
        (lambda x: jnp.flip(x * x + x / 3, 1).max(0), 0, 1),
        (jnp.exp, 3, 16),
        (lambda x: jnp.abs(x).sum(1), 8, 64),
        (lambda x: jnp.abs(x) @ jnp.abs(x).T, 8, 64),
        (lambda x: jnp.matmul(x < 9, jnp.abs(x).T, preferred_element_type="float32"), 8, 64),
        (lambda x: jax.nn.softmax(x).T[::2], 8, 128),
    ],
)
def test_it_allows_the_promised_error_and_little_more(function, fine, too_far):
    expected, jaxs = allowed(function, X), op_by_op(function, X)
    assert difference(moved(jaxs, fine), expected) is None
    assert f"{jaxs.size} of {jaxs.size} elements" in difference(moved(jaxs, too_far), expected)


def test_special_values_are_exact_even_after_a_sum():
    x = np.array([[np.inf, 1], [np.inf, -np.inf], [0, -0.0]], np.float32)
    expected = allowed(lambda x: -jnp.sum(x, 1), x)
    assert difference(np.array([-np.inf, np.nan, -0.0], np.float32), expected) is None
    assert "3 of 3" in difference(np.array([np.inf, np.inf, 0], np.float32), expected)


@pytest.mark.parametrize("times", [jnp.multiply, lambda a, b: lax.dot_general(a, b, ONLY_BATCH)])
def test_a_product_with_zero_has_an_open_sign_only_if_its_other_factor_has(times):
    x = np.array([[1, -1], [1, 1]], np.float32)
    expected = allowed(lambda x, y: times(x.sum(1), y), x, np.zeros(2, np.float32))
    assert difference(np.array([-0.0, 0], np.float32), expected) is None
    assert "2 of 2" in difference(np.array([1e-30, -0.0], np.float32), expected)


@pytest.mark.parametrize(("pick", "sign"), [(lax.max, 1), (lax.min, -1)])
def test_a_large_pool_keeps_its_nans_and_the_signs_of_its_zeros(pick, sign):
    """XLA gives it to a library that loses both."""
    rows = [[-0.0, 0.0, -1], [-1, 0.0, -0.0], [-0.0, -0.0, -1], [np.nan, 1, 2], [1, 2, np.nan]]
    x = np.tile(sign * np.array(rows, np.float32).T, (500, 1, 1))
    right = np.tile(sign * np.array([0.0, 0.0, -0.0, np.nan, np.nan], np.float32), (500, 1, 1))
    window = (1, 3, 1)
    expected = allowed(
        lambda x: lax.reduce_window(x, -sign * np.inf, pick, window, window, "VALID"), x
    )
    assert difference(right, expected) is None
    assert "1500 of 2500" in difference(-right, expected)


@pytest.mark.parametrize(
    "decide",
    [
        lambda s: s > 1,
        lambda s: s == 1,
        lambda s: jnp.floor(s).astype(int),
        lambda s: jnp.argmax(jnp.stack([s, jnp.ones(2)]), 0),
        lambda s: 1 / (s - 1),
    ],
)
def test_only_what_a_rounding_could_turn_is_left_open(decide):
    x = np.array([[0.1] * 10, [0.15] * 10], np.float32)
    assert allowed(lambda x: decide(x.sum(1)), x).unknown.tolist() == [True, False]


def test_a_sum_that_overflows_in_some_orders_is_open():
    x = np.array([[3e38, 3e38, -3e38], [1, 2, 3]], np.float32)
    assert allowed(lambda x: x.sum(1), x).unknown.tolist() == [True, False]


def test_xla_may_skip_a_rounding():
    def residue(x):
        return x * x - x * x

    assert allowed(residue, X).is_exact
    contracted = (X.astype(np.float64) ** 2 - X * X).astype(np.float32)
    assert difference(contracted, allowed(residue, X, left_to_xla=range(3))) is None


def running_sum(x):
    return lax.scan(lambda total, row: (total + row,) * 2, jnp.zeros(33), abs(x))[1]


def test_an_error_is_carried_through_a_scan_that_xla_runs():
    expected, jaxs = allowed(running_sum, X, left_to_xla=range(3)), op_by_op(running_sum, X)
    assert difference(moved(jaxs, 1), expected) is None
    assert f"{X.size} of {X.size} elements" in difference(moved(jaxs, 64), expected)


def test_the_bodies_of_loops_in_kernels_are_exact_at_any_depth():
    def nested(x):
        branch = lambda i, x: lax.cond(i % 2, running_sum, jax.nn.relu, x.at[i].add(x[0]))  # noqa: E731
        return lax.while_loop(lambda x: x.max() < 1e4, lambda x: lax.fori_loop(0, 3, branch, x), x)

    assert allowed(nested, X).is_exact


@pytest.mark.parametrize(
    ("step", "is_regrouped"),
    [
        (lambda total, row: (total + row.sum(), row), True),
        (lambda total, row: (total - row @ row + row[0], row), True),
        (lambda total, row: (total + row.sum(), total), False),
        (lambda total, row: (total + row.sum(), 2 * total), False),
        (lambda total, row: (total + row.max(), row), False),
    ],
)
def test_only_a_carry_that_just_accumulates_sums_may_be_regrouped(step, is_regrouped):
    """Each step's term is lost beside the first carry, but all of them together are not."""
    first, rows = np.float32(2**24), np.full((40, 2), 0.125, np.float32)
    both = allowed(lambda x: jnp.append(*lax.scan(step, first, x)), rows)
    expected = Estimate(both.value[0], both.error[0])
    assert (difference(first + 10, expected) is None) == is_regrouped
    assert difference(first + 1000, expected)


def test_a_scatter_that_adds_is_exact_unless_its_updates_collide():
    def add_rows(x, at):
        return x.at[at].add(x[:2])

    assert allowed(add_rows, X, np.array([3, 4], np.int32)).is_exact
    assert not allowed(add_rows, X, np.array([3, 3], np.int32)).is_exact


@pytest.mark.parametrize(
    "choose",
    [
        lambda s: lax.cond(s > 1, jnp.sin, jnp.cos, s),
        lambda s: lax.while_loop(lambda s: s > 1, lambda s: s / 4, s),
    ],
)
def test_a_branch_is_taken_unless_a_rounding_could_turn_it(choose):
    near, far = (np.full(10, term, np.float32) for term in (0.1, 0.15))
    assert allowed(lambda x: choose(x.sum()), near) is None
    expected = allowed(lambda x: choose(x.sum()), far)
    assert difference(op_by_op(choose, far.sum()), expected) is None
    assert difference(far.sum(), expected)


def test_another_type_or_shape_is_a_difference():
    assert difference(X[0], allowed(jnp.abs, X)) == "it is float32[33], not float32[7, 33]"
