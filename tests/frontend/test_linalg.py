"""Cholesky factors and triangular solves of small matrices, and the oracle's bounds on them."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy import linalg

from fusedsl import explain, fuse
from fusedsl.checking.estimates import difference
from fusedsl.checking.reference import estimate_results
from fusedsl_primitives.inlining import flatten_to_operands
from tests.helpers.checking import op_by_op, random, shaped
from tests.helpers.data_movement import check_left_to_xla, each

FLAGS = ("left_side", "lower", "transpose_a", "unit_diagonal")
# With one order of operations or another, every step on these is exact.
INDEFINITE = np.float32([[[4, 2], [2, 1]], [[0, 0], [0, 1]], [[-1, 1], [1, 9]], [[4, 2], [2, 5]]])
SINGULAR = np.float32([[0, 0, 0, 1, 2, 0, 1, 1, 4], [1, 0, 0, 0, 0, 0, 2, 0, 4]]).reshape(2, 3, 3)


def definite(*shape, dtype="float32"):
    root = random((*shape, shape[-1]), dtype)
    return root @ root.swapaxes(-1, -2) + 2 * shape[-1] * np.eye(shape[-1], dtype=dtype)


def dominant(*shape):
    return random((*shape, shape[-1])) / 4 + 2 * np.eye(shape[-1], dtype="float32")


def allowed(function, *args):
    jaxpr, consts = flatten_to_operands(jax.make_jaxpr(function)(*args))
    [result] = estimate_results(jaxpr, [*consts, *args])
    return result


@each("shape", [(1,), (2,), (37, 3), (3, 1, 5), (19, 8), (0, 4), (3, 0)], [(37, 3)])
def test_a_factor(backend, shape):
    backend.check(jnp.linalg.cholesky, definite(*shape))


def test_float64(cpu, x64):
    def solve(a, b):
        return linalg.cho_solve(linalg.cho_factor(a), b)

    cpu.check(solve, definite(5, dtype="float64"), random((5, 3), "float64"))


def test_a_factor_reads_only_the_lower_triangle(cpu):
    x = np.where(np.tri(4, dtype=bool), definite(7, 4), np.float32(np.nan))
    cpu.check(partial(lax.linalg.cholesky, symmetrize_input=False), x)


@pytest.mark.parametrize("values", list(itertools.product([False, True], repeat=4)), ids=str)
def test_a_solve_with_each_flag(cpu, values):
    flags = dict(zip(FLAGS, values, strict=True))
    solve = partial(lax.linalg.triangular_solve, **flags)
    read = np.tri(3, k=-flags["unit_diagonal"], dtype=bool)
    a = np.where(read if flags["lower"] else read.T, dominant(7, 3), np.float32(np.nan))
    b = random((7, 3, 5) if flags["left_side"] else (7, 5, 3))
    cpu.check(solve, a, b)
    assert difference(cpu.fuse(solve)(a, b), expected := allowed(solve, a, b)) is None
    assert np.all(expected.error < 2e-5)


@each("shape", [(1, 1), (8, 1), (4, 131), (2, 0), (0, 2), (3, 1, 8, 8)], [(3, 4, 5)])
def test_a_solve_of_each_shape(backend, shape):
    solve = partial(lax.linalg.triangular_solve, left_side=True)
    backend.check(solve, dominant(*shape[:-1]), random(shape))


def test_only_the_factor_of_an_indefinite_matrix_is_nan(backend):
    backend.check_exact(jnp.linalg.cholesky, INDEFINITE)


def test_a_matrix_with_a_nan_has_no_factor(cpu):
    x = definite(3)
    x[2, 2] = np.nan
    assert np.isnan(cpu.fuse(jnp.linalg.cholesky)(x)[np.tri(3, dtype=bool)]).all()


def test_a_singular_solve_has_the_infinities_and_nans_of_jax(cpu):
    b = np.tile(np.float32([[1, 0, -2], [1, 0, 4], [2, 1, 8]]), (2, 1, 1))
    cpu.check(partial(lax.linalg.triangular_solve, left_side=True, lower=True), SINGULAR, b)


def test_the_gradient_of_a_solve_by_a_factor(cpu):
    def cost(a, b):
        return jnp.sum(b * linalg.cho_solve(linalg.cho_factor(a, lower=True), b))

    cpu.check(jax.grad(cost, (0, 1)), definite(3), random((3, 2)))


def test_a_large_matrix_is_left_to_xla(cpu):
    check_left_to_xla(cpu, "up to 8 rows", jnp.linalg.cholesky, definite(9))


def test_a_batch_gets_a_kernel_and_a_lone_matrix_does_not():
    factor = fuse(jnp.linalg.cholesky, backend="cpu")
    assert not explain(factor, shaped((4096, 4, 4))).fallbacks
    assert not explain(factor, shaped((4, 4))).kernels


def test_the_oracle_allows_the_roundings_of_a_factor_and_little_more(cpu):
    x = definite(19, 8)
    expected = allowed(jnp.linalg.cholesky, x)
    for factor in (op_by_op(jnp.linalg.cholesky, x), cpu.fuse(jnp.linalg.cholesky)(x)):
        assert difference(factor, expected) is None
    assert np.all(expected.error < 2e-5)


def test_the_oracle_knows_which_factors_surely_fail():
    expected = allowed(jnp.linalg.cholesky, INDEFINITE)
    assert expected.unknown.any((1, 2)).tolist() == [True, True, False, False]
    assert np.isnan(expected.value[2, 1]).all()
