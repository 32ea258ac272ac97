"""What the body of a loop may hold, if the loop is to be one region."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.scipy import linalg

from fusedsl import Fusion
from fusedsl.frontend.importer import import_alone, regions_in
from fusedsl_primitives.inlining import flatten_to_operands
from tests.helpers.checking import random


def imported_loops(function, *args):
    jaxpr, _ = flatten_to_operands(jax.make_jaxpr(function)(*args))
    return [import_alone(jaxpr.eqns[n]) for n in regions_in(jaxpr)]


def gaussian_costs(cov, ys):
    def step(cov, y):
        factor = linalg.cho_factor(cov, lower=True)
        white = linalg.solve_triangular(factor[0], y, lower=True)
        cost = y @ linalg.cho_solve(factor, y) + jnp.log(jnp.diag(factor[0])).sum()
        return cov + jnp.outer(white, white), cost

    return lax.scan(step, cov, ys)[1].sum()


@pytest.mark.parametrize("transform", [lambda f: f, jax.grad], ids=["forward", "backward"])
def test_small_factors_and_their_diagonals(transform):
    loops = imported_loops(transform(gaussian_costs), jnp.eye(3), random((5, 3)))
    assert loops and all(isinstance(loop, Fusion) for loop in loops), loops


def test_a_branch_that_depends_on_the_platform_is_refused():
    def step(_, x):
        return lax.platform_dependent(x, cpu=jnp.sin, default=jnp.cos)

    [refusal] = imported_loops(lambda x: lax.fori_loop(0, 3, step, x), random((3,)))
    assert not isinstance(refusal, Fusion)
