"""The schedulers compete by their estimated times."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.workloads import with_backward
from fusedsl.schedule import schedulers
from fusedsl.schedule.sizing import cut_into_programs
from fusedsl.schedule.tiling import Tiling
from tests.helpers.checking import random, shaped


def whole_numbers(shape, seed=0):
    """Their sums are exact in any order."""
    return np.round(2 * random(shape, seed=seed))


def rotate(rotations, tensors):
    return rotations @ tensors @ rotations.mT


# A function, the shapes of its arguments, and the scheduler of its first kernel.
MATMULS = {
    "a chain of 3 by 3": (rotate, [(4099, 3, 3)] * 2, "short_rows"),
    "a covariance": (lambda x, y: x.T @ y, [(4099, 3)] * 2, "short_rows"),
    "long K": (lambda x, y: x @ y.mT, [(131, 3, 250)] * 2, "inner_reduction"),
    "the batch last": (
        lambda x, y: jnp.einsum("ijn,jkn->ikn", x, y),
        [(3, 3, 4099)] * 2,
        "outer_reduction",
    ),
    "whole vectors": (jnp.matmul, [(67, 32, 32)] * 2, "contraction"),
    "rematerialized": (jnp.matmul, [(4099, 4, 2), (4099, 2, 4)], "contraction"),
}


@pytest.mark.parametrize(("fn", "shapes", "scheduler"), MATMULS.values(), ids=MATMULS)
def test_matmuls_that_leave_lanes_idle_go_to_another_scheduler(cpu, fn, shapes, scheduler):
    assert cpu.schedulers(fn, *map(shaped, shapes))[0] == scheduler
    cpu.check_exact(fn, *(whole_numbers(shape, seed) for seed, shape in enumerate(shapes)))


def test_the_gradient_of_small_matmuls(cpu):
    args = [whole_numbers((1031, 3, 3), seed) for seed in range(3)]
    results = jax.jit(with_backward(cpu.fuse(rotate)))(*args)
    jax.tree.map(np.testing.assert_array_equal, results, with_backward(rotate)(*args))


def test_windows_that_are_a_few_lanes_wide_lose_to_whole_rows(cpu):
    def steps(state, damping):
        for _ in range(4):
            x, v = state[:, 0], state[:, 1]
            state = state + jnp.stack([v, -damping * v - x - x**3], 1)
        return state

    assert "stencil" not in cpu.schedulers(steps, shaped((4096, 2)), shaped((4096,)))


def test_a_users_scheduler_in_front_wins_however_slow(cpu, monkeypatch):
    def scalars(segment, target):
        tiles = {stage: {} for stage in segment.stages}
        return Tiling("scalars", tiles, cut_into_programs(segment, target, {}, {}))

    monkeypatch.setattr(schedulers, "SCHEDULERS", {"scalars": scalars, **schedulers.SCHEDULERS})
    assert cpu.schedulers(lambda x: jnp.cos(x), shaped((1033, 69))) == ["scalars"]


def test_a_chain_of_matrix_vector_products_is_cut_rather_than_gathered(cpu, small_machine):
    def mlp(x, up, down):
        return jnp.maximum(x @ up, 0) @ down

    args = whole_numbers((1, 67)), whole_numbers((67, 523), 1), whole_numbers((523, 67), 2)
    assert set(cpu.schedulers(mlp, *args)) == {"outer_reduction"}
    cpu.check_exact(mlp, *args)


@pytest.mark.parametrize("shape", [(1024, 64), (1031, 67), (3, 523, 19)])
def test_a_light_sum_reads_distant_rows_together(cpu, small_machine, shape):
    x, vector = whole_numbers(shape), whole_numbers(shape[-1:], 1)
    [kernel] = cpu.explain(jnp.matmul, x, vector).kernels
    assert "float32[4, 16]" in kernel.ir and "float32[4] = " in kernel.ir  # four results at once
    cpu.check_exact(jnp.matmul, x, vector)
