"""Independent kernels in one launch."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from fusedsl import explain, fuse
from fusedsl.backends.cpu.runtime import calls
from tests.helpers.checking import assert_same_bits, op_by_op, random, shaped

pytestmark = pytest.mark.usefixtures("small_machine")

SHAPES = [(64, 48), (131, 29), (64, 48), (2051,), (3, 7, 160), (64, 48)]
LEAVES = [random(shape, seed=n) for n, shape in enumerate(SHAPES)]


def test_leaves_of_any_shape_and_type_share_a_kernel(backend):
    def step(leaves, rate):
        return [(x * x - rate, -x) if n % 2 else x[::-1] + 1 for n, x in enumerate(leaves)]

    leaves = [*LEAVES, random((97, 53), "int32"), random((80, 64), "bfloat16")]
    assert backend.schedulers(step, leaves, np.float32(3)) == ["siblings"]
    backend.check_exact(step, leaves, np.float32(3))


def test_members_that_need_scratch_and_functions(backend):
    def each(leaves):
        return [jax.nn.softmax(jnp.sin(x)) for x in leaves]

    leaves = [random((9, length), seed=length) for length in (777, 300, 1000, 777)]
    assert backend.schedulers(each, leaves) == ["siblings"]
    backend.check(each, leaves)


@pytest.mark.long("compiles an optimizer for many leaves")
def test_an_optimizer_takes_as_few_launches_for_more_leaves(backend):
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(0.1, momentum=0.9))

    def step(params, gradients):
        return optax.apply_updates(params, optimizer.update(gradients, optimizer.init(params))[0])

    backend.check(step, LEAVES, [x + 1 for x in LEAVES])
    # A GPU splits these sums, and each of its launches takes a limited number of arrays.
    assert len(backend.schedulers(step, LEAVES * 5, LEAVES * 5)) <= (
        5 if backend.name == "cpu" else 9
    )


def test_members_with_more_and_fewer_threads(gpu):
    def each(leaves):
        return [x - x.max() for x in leaves]

    leaves = [random((length,), seed=length) for length in (5, 60, 900, 1000, 130)]
    assert gpu.schedulers(each, leaves) == ["siblings"]
    gpu.check_exact(each, leaves)


def test_results_skip_the_cache_if_all_together_overflow_it(cpu, monkeypatch):
    launched, launch = [], calls.launch
    monkeypatch.setattr(calls, "launch", lambda k, *a: launched.append(k) or launch(k, *a))
    for count in (4, 8):  # of 6 KiB each, against 32
        cpu.check_exact(
            lambda xs: [x + 1 for x in xs], [random((768,), seed=n) for n in range(count)]
        )
    assert [kernel.streamed for kernel in launched] == [(), tuple(range(8))]


def test_large_temporaries_are_not_all_made_at_once(cpu, all_in_kernels):
    def each(leaves):
        return [jnp.sort(jnp.exp(x)) for x in leaves]

    report = explain(fuse(each), [shaped((128, 128))] * 6)
    assert [kernel.scheduler for kernel in report.kernels] == ["pointwise"] * 6


def test_in_a_loop_with_donation(backend, loops_in_xla):
    def step(leaves, _):
        return [abs(x) - 1 for x in [*leaves[1:], leaves[0]]], None

    def run(leaves):
        return jax.lax.scan(step, leaves, length=5)[0]

    leaves = [random((64, 48), seed=n) for n in range(5)]
    assert "siblings" in backend.schedulers(run, leaves)
    result = jax.jit(backend.fuse(run), donate_argnums=0)(list(map(jnp.asarray, leaves)))
    assert_same_bits(result, op_by_op(run, leaves))
