"""Where lowering keeps the values that one nest makes and another reads."""

import jax
import numpy as np
import pytest

from fusedsl.kernel.nodes import Allocate, Load
from tests.helpers.checking import assert_same_bits, op_by_op, random
from tests.helpers.kernels import emitted_kernels, lowered_kernels, statements


def leapfrog(p, x, y):
    """All three fields are results, and the first needs the new neighbours of the other two."""
    x = x.at[1:].add(-0.4 * (p[1:] - p[:-1]))
    y = y.at[:, 1:].add(-0.4 * (p[:, 1:] - p[:, :-1]))
    divergence = x[1:, :-1] - x[:-1, :-1] + y[:-1, 1:] - y[:-1, :-1]
    return p.at[:-1, :-1].add(-0.4 * divergence), x, y


@pytest.mark.parametrize("donated", [(), (0, 1, 2)])
@pytest.mark.parametrize(("shape", "is_staged"), [((37, 19), True), ((131, 97), False)])
def test_a_large_result_is_read_back_and_not_copied(cpu, shape, is_staged, donated):
    fields = [random(shape, seed=seed) for seed in range(3)]
    [kernel] = emitted_kernels(cpu, leapfrog, *fields)
    assert bool(statements(kernel, Allocate)) == is_staged
    step = jax.jit(cpu.fuse(leapfrog), donate_argnums=donated)
    expected = op_by_op(leapfrog, *fields)
    assert_same_bits(step(*(jax.device_put(np.array(x)) for x in fields)), expected)


def test_indices_from_data_are_numbered_in_order(cpu):
    """If their hashes decided it, each process would write other code and miss the disk cache."""

    def box(x, *starts):
        return jax.lax.dynamic_slice(x.reshape((4,) * 5), starts, (2,) * 5) * 2

    [kernel] = lowered_kernels(cpu.fuse(box), random((4**5,)), *np.zeros(5, "int32"))
    [offset] = {load.offset for load in statements(kernel, Load) if load.uses()}
    assert [stride for _, stride in offset.terms[:5]] == [256, 64, 16, 4, 1]
