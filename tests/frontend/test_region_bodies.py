"""What the body of a loop may hold, if the loop is to be one kernel."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy import linalg

from fusedsl import explain
from tests.helpers.checking import assert_same_bits, random, small_integers


def count_loop_kernels(report):
    return sum(kernel.scheduler.startswith("loop") for kernel in report.kernels)


def is_whole(cpu, function, *args):
    """Tell whether no loop of `function` is left in what XLA compiles."""
    return "stablehlo.while" not in cpu.fuse(function).lower(*args).as_text()


def gaussian_costs(cov, ys):
    def step(cov, y):
        factor = linalg.cho_factor(cov, lower=True)
        white = linalg.solve_triangular(factor[0], y, lower=True)
        cost = y @ linalg.cho_solve(factor, y) + jnp.log(jnp.diag(factor[0])).sum()
        return cov + jnp.outer(white, white), cost

    return lax.scan(step, cov, ys)[1].sum()


@pytest.mark.parametrize("transform", [lambda f: f, jax.grad], ids=["forward", "backward"])
def test_small_factors_and_their_diagonals(cpu, transform):
    function, args = transform(gaussian_costs), (4 * np.eye(3, dtype="float32"), random((5, 3)))
    assert is_whole(cpu, function, *args)
    cpu.check(function, *args)


@pytest.mark.parametrize("mode", ["drop", "clip"])
@pytest.mark.parametrize("method", ["add", "set", "max", "multiply"])
def test_a_few_updates_that_collide(cpu, method, mode):
    def loop(x, places, rows):
        def step(x, inputs):
            return getattr(x.at[inputs[0]], method)(inputs[1], mode=mode), None

        return lax.scan(step, x, (places, rows))[0]

    places = np.random.default_rng(0).integers(-7, 7, (3, 2, 3), np.int32)
    args = small_integers(5, 7, dtype="int32"), places, small_integers(3, 2, 3, 7, dtype="int32")
    assert is_whole(cpu, loop, *args)
    assert_same_bits(cpu.fuse(loop)(*args), jax.jit(loop)(*args))


def test_updates_that_collide_in_each_system_of_a_batch(cpu):
    def loop(x, places):
        return lax.fori_loop(0, 3, lambda n, x: x.at[places + n].add(x[places]), x)

    places = np.random.default_rng(0).integers(0, 5, (19, 3), np.int32)
    args = small_integers(19, 5, dtype="int32"), places
    assert is_whole(cpu, jax.vmap(loop), *args)
    cpu.check_exact(jax.vmap(loop), *args)


def test_a_linear_solver(cpu):
    def step(_, x):
        return lax.custom_linear_solve(lambda y: 4 * y, x, lambda _, y: y / 4) + 1

    loop = partial(lax.fori_loop, 0, 3, step)
    assert is_whole(cpu, loop, random((5,)))
    cpu.check_exact(loop, random((5,)))


def test_a_branch_that_depends_on_the_platform_stays_with_jax(cpu):
    def step(_, x):
        return lax.platform_dependent(x, cpu=jnp.negative, default=jnp.abs)

    loop = partial(lax.fori_loop, 0, 3, step)
    assert not is_whole(cpu, loop, random((5,)))
    assert_same_bits(cpu.fuse(loop)(random((5,))), -random((5,)))


@pytest.mark.parametrize(
    ("transform", "loops"), [(jax.vmap, 1), (jax.grad, 2)], ids=["vmap", "grad"]
)
def test_an_adaptive_solver_of_diffrax(cpu, transform, loops):
    dx = pytest.importorskip("diffrax")

    def decay(y):
        term, steps = dx.ODETerm(lambda t, y, _: -y * y), dx.PIDController(1e-5, 1e-7)
        times = dx.SaveAt(ts=np.float32([0.5, 1, 3]))
        found = dx.diffeqsolve(
            term, dx.Tsit5(), 0, 3, 0.1, y, saveat=times, stepsize_controller=steps
        )
        return found.ys.sum()

    fused, y = cpu.fuse(transform(decay), strict=False), np.float32([0.5, 1, 2])
    assert count_loop_kernels(explain(fused, y)) >= loops
    shrinking = 1 / (1 + np.outer([0.5, 1, 3], y))
    exact = y * shrinking if transform is jax.vmap else shrinking**2
    np.testing.assert_allclose(fused(y), exact.sum(0), rtol=1e-3)  # the solver's own error
