"""Each way in which a producer and a consumer meet: how many kernels, loads and operations.

The producer is a `tanh`, so counting those tells how often its elements are made.
"""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from fusedsl.backends.cpu.strides import contiguous_lanes
from fusedsl.ir.index import ALWAYS, FloorDiv
from fusedsl.kernel import nodes
from fusedsl.kernel.nodes import Memory
from fusedsl.kernel.tiles import vector_of
from tests.helpers.checking import counted_kernels, random, shaped
from tests.helpers.counting import accesses, computed, hottest_loop, loaded, stored
from tests.helpers.kernels import emitted_kernels

X = shaped((512, 1024))
SLACK = 1.1  # for idle lanes

# A consumer, and the share of the producer's elements that it needs.
CONSUMERS = {
    "identical": (lambda y: y + 1, 1),
    "shifted": (lambda y: y[1:, 3:] + 1, 1),
    "transposed": (lambda y: y.T + 1, 1),
    "strided": (lambda y: y[::2, 1::4] + 1, 1 / 8),
    "modulo": (lambda y: y[:, (jnp.arange(1024) + 256) % 1024] + 1, 1),
    "read flat": (lambda y: y.reshape(-1) + 1, 1),
    "part of it, read flat": (lambda y: y[:, :512].reshape(-1) + 1, 1 / 2),
    "less than is computed": (lambda y: y[:64, 256:512] + 1, 1 / 32),
}


@pytest.mark.parametrize(("consumer", "share"), CONSUMERS.values(), ids=CONSUMERS)
def test_a_producer_runs_inside_its_consumer(backend, consumer, share):
    (kernel,) = kernels = emitted_kernels(backend, lambda x: consumer(jnp.tanh(x)), X)
    assert len(kernel.outputs) == 1
    for count in computed(kernels, "tanh"), loaded(kernels), stored(kernels):
        assert count == pytest.approx(share * X.size, rel=SLACK - 1)


def test_a_producer_that_writes_only_part(cpu):
    def fn(x):
        return x.at[128:256].set(jnp.tanh(x[:128])) * 2

    (_,) = kernels = emitted_kernels(cpu, fn, X)
    assert computed(kernels, "tanh") == X.size / 4
    assert loaded(kernels) == stored(kernels) == X.size


@pytest.mark.parametrize("axis", [0, 1])
def test_an_epilogue_runs_once_for_each_result_of_a_reduction(backend, axis):
    x = shaped((64, 1 << 16) if axis == 0 else (1 << 16, 64))
    (_,) = kernels = emitted_kernels(backend, lambda x: jnp.tanh(x.sum(axis) + 1), x)
    assert computed(kernels, "tanh") == stored(kernels) == 1 << 16
    assert loaded(kernels) == x.size


@pytest.mark.parametrize("axis", [0, 1, None])
def test_a_producer_streams_into_a_reduction(backend, axis):
    kernels = emitted_kernels(backend, lambda x: jnp.tanh(x[:, ::-1]).sum(axis), X)
    assert X.size <= computed(kernels, "tanh") <= SLACK * X.size
    assert stored(kernels) + stored(kernels, Memory.STAGED) <= X.size / 16


@pytest.mark.parametrize("axis", [0, 1])
def test_an_accumulator_is_initialised_outside_the_loop_that_carries_it(cpu, axis):
    kernels = emitted_kernels(cpu, lambda x: x.sum(axis), X)[:1]
    stores = accesses(kernels, nodes.Store, Memory.ACCUMULATOR)
    starts = [v for v in stores if isinstance(v.statement.value, nodes.Constant)]
    updates = [v for v in stores if v not in starts]
    assert starts and updates
    for update in updates:
        # A loop carries the sum if the element that it updates does not move with it.
        inner = [loop for loop in update.loops if all(loop not in v.loops for v in starts)]
        assert any(loop.variable not in update.statement.offset.leaves for loop in inner)


def test_a_consumer_of_another_iterations_reduction_waits_for_it(backend, small_machine):
    def fn(x):
        return x - x.sum(1)[::-1, None]

    x = random((531, 67), "int32")
    assert len(counted_kernels(backend.explain(fn, x))) == 2
    backend.check_exact(fn, x)


def test_a_costly_producer_is_not_repeated_for_each_copy(backend):
    kernels = emitted_kernels(backend, lambda x, y: x + jnp.tanh(y), X, shaped((1024,)))
    assert computed(kernels, "tanh") <= X.size / 16


def rope_like(x):
    left, right = jnp.split(x.reshape(512, 8, 128), 2, axis=-1)
    return jnp.concatenate([left - right, left + right], -1).transpose(1, 0, 2)


def max_pool(x):
    return lax.reduce_window(x, -jnp.inf, lax.max, (3, 3), (1, 1), "SAME")


INTERIORS = {
    "slice": lambda x: x[1:-1, 3:-2] + 1,
    "pad": lambda x: jnp.pad(x, 3) + 1,
    "concatenate": lambda x: jnp.concatenate([x[:, :301] * 2, x], 1),
    "roll": lambda x: jnp.roll(x, (1, 5), (0, 1)) + x,
    "modulo": lambda x: x[:, (jnp.arange(1024) + 5) % 1024] + 1,
    "tile": lambda x: jnp.tile(x[:, :256], (1, 4)) + x,
    "a slice, read flat": lambda x: x[:, :1000].reshape(-1) + 1,
    "split heads": rope_like,
    "update": lambda x: x.at[1:-1, 1:-1].add(x[2:, 2:]),
    "dynamic slice": lambda x: lax.dynamic_slice(x, x[0, :2].astype(int), (400, 999)) + 1,
    "gather of rows": lambda x: x[x[:, 0].astype(int)] + 1,
    "window": max_pool,
    "gradient of a stencil": jax.grad(lambda x: jnp.square(x[1:, 1:] - x[:-1, :-1]).sum()),
}


@pytest.mark.parametrize("fn", INTERIORS.values(), ids=INTERIORS)
def test_an_interior_is_plain_vector_code(cpu, fn):
    kernel = max(emitted_kernels(cpu, fn, X), key=lambda kernel: stored([kernel]))
    vectors = [s for s in hottest_loop(kernel) if vector_of(s.tile)]
    assert any(isinstance(statement, nodes.Store) for statement in vectors)
    for statement in vectors:
        assert not isinstance(statement, nodes.Mask)
        if isinstance(statement, nodes.Load | nodes.Store):
            assert statement.predicate == ALWAYS
            assert contiguous_lanes(statement.offset, statement.tile), statement.offset
            divisions = [a for a in statement.offset.atoms() if isinstance(a, FloorDiv)]
            assert all(statement.tile.isdisjoint(a.numerator.leaves) for a in divisions)
