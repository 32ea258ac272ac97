"""Several reads of one producer: it is recomputed, staged in cache, or cut off."""

import jax.numpy as jnp
import pytest

from fusedsl.kernel.nodes import Memory
from tests.helpers.checking import random, shaped
from tests.helpers.counting import computed, loaded, stored
from tests.helpers.data_movement import check_with_gradients, each, whole_numbers
from tests.helpers.kernels import emitted_kernels

X = shaped((1024, 2048))


def five_points(u):
    return u[1:-1, 1:-1] * 3 + u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]


STEPS = {
    "shrinking": five_points,
    "fixed border": lambda u: u.at[1:-1, 1:-1].set(five_points(u)),
    "zero border": lambda u: five_points(jnp.pad(u, 1)),
    "periodic": lambda u: u * 3 + sum(jnp.roll(u, i, axis) for i in (1, -1) for axis in (0, 1)),
}


def chain(step, depth):
    def fn(u):
        for _ in range(depth):
            u = STEPS[step](u)
        return u

    return fn


def test_a_cheap_producer_is_recomputed(backend):
    (_,) = kernels = emitted_kernels(backend, lambda x: five_points(-x), X)
    assert computed(kernels, "neg") == pytest.approx(5 * X.size, rel=0.1)
    assert stored(kernels, Memory.STAGED) == 0


def test_a_costly_producer_is_staged_in_cache(cpu):
    (_,) = kernels = emitted_kernels(cpu, lambda x: five_points(jnp.tanh(x)), X)
    for count in computed(kernels, "tanh"), stored(kernels, Memory.STAGED), loaded(kernels):
        assert X.size <= count <= 1.3 * X.size


def test_a_small_producer_leaves_work_for_every_processor(cpu):
    def fn(u, x):
        return five_points(jnp.tanh(jnp.tanh(u))) * x

    kernels = emitted_kernels(cpu, fn, shaped((66, 130)), shaped((512, 64, 128)))
    assert max(kernel.programs for kernel in kernels) >= 2


def test_a_costly_producer_is_cut_off_where_there_is_no_scratch(triton):
    kernels = emitted_kernels(triton, lambda x: five_points(jnp.tanh(jnp.tanh(jnp.tanh(x)))), X)
    assert len(kernels) == 2 and computed(kernels, "tanh") == 3 * X.size


def test_a_costly_producer_is_cut_off_if_its_readers_are_far_apart(cpu):
    def fn(x):
        y = jnp.tanh(jnp.tanh(jnp.tanh(x)))
        return y + y[::-1, ::-1] + y.reshape(2048, 1024).T

    kernels = emitted_kernels(cpu, fn, X)
    assert len(kernels) == 2 and computed(kernels, "tanh") == 3 * X.size


@pytest.mark.parametrize("step", ["shrinking", "fixed border"])
def test_a_long_chain_passes_over_memory_once_or_twice(cpu, step):
    report = cpu.explain(chain(step, 16), X)
    assert len(report.kernels) <= 2 and report.bytes_moved <= 2 * report.minimum_bytes, report


@pytest.mark.parametrize("step", ["shrinking", "periodic"])
def test_work_grows_with_depth_and_not_exponentially(backend, step):
    """With all recomputed, twice the depth would take about eight times the work, or more."""
    work = [computed(emitted_kernels(backend, chain(step, depth), X), "mul") for depth in (6, 12)]
    assert 0 < work[1] <= 2.5 * work[0]


def test_sixteen_steps(backend):
    backend.check_exact(chain("fixed border", 16), random((131, 259), "int32"))


@pytest.mark.parametrize("step", STEPS)
def test_windows_in_many_blocks(cpu, small_machine, step):
    cpu.check_exact(chain(step, 4), random((67, 1031), "int32"))


@pytest.mark.sweep("cpu-*")
@each("step", ["fixed border"], ["shrinking"])
def test_gradients_of_a_chain(backend, small_machine, step):
    check_with_gradients(backend, chain(step, 3), whole_numbers((37, 131)))


def test_a_pyramid_of_strided_stencils(cpu):
    def fn(u):
        coarse = five_points(five_points(u))[::2, ::2]
        return five_points(five_points(coarse).repeat(2, 0).repeat(2, 1))

    cpu.check_exact(fn, random((259, 1031), "int32"))
