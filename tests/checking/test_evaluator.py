"""The oracle of the tests: it has the bits of `jax.disable_jit`, and float64 throughout."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from benchmarks.workloads import with_backward
from fusedsl.checking.evaluator import Evaluator
from tests.helpers.checking import assert_same_bits, in_float64, op_by_op, random
from tests.helpers.hard_cases import CASES

X = random((7, 33))
SPECIAL = np.array([0, -0.0, 1e-40, -1e-38, 3e38, np.inf, -np.inf, np.nan, 0.1, -7], np.float32)


def eagerly(fn, *args):
    with jax.disable_jit():
        return fn(*map(jax.device_put, args))


@pytest.mark.parametrize(("fn", "args"), CASES)
def test_it_has_the_bits_of_eager_jax_in_the_hard_cases(fn, args):
    assert_same_bits(op_by_op(fn, *args), eagerly(fn, *args))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_it_has_the_bits_of_eager_jax_in_a_gradient(dtype):
    step = with_backward(lambda x: jax.nn.gelu(jax.nn.standardize(x)) / 3)
    args = random(X.shape, dtype, seed=1), X.astype(dtype)
    assert_same_bits(op_by_op(step, *args), eagerly(step, *args))


def test_it_has_the_bits_of_eager_jax_for_special_values():
    def combine(x, y):
        return x * y - x * y, x / y, jnp.maximum(x, y), x < y, jnp.log(x), x.astype(jnp.int8)

    args = SPECIAL[:, None], SPECIAL[None]
    assert_same_bits(op_by_op(combine, *args), eagerly(combine, *args))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "int8", "uint32"])
def test_its_arithmetic_in_numpy_has_the_bits_of_eager_jax(dtype):
    def combine(x, y):
        picked = jnp.maximum(x, y), jnp.minimum(x, y), jnp.where(x >= y, abs(x), -y)
        return x + y, x - y, x * y, x != y, x.astype(jnp.int16), x.astype(jnp.float32), *picked

    with np.errstate(all="ignore"):
        values = np.append(SPECIAL[[1, *range(4, 10)]], [*X[0], *(100 * X[1])]).astype(dtype)
    args = values[:, None], values[None]
    assert_same_bits(op_by_op(combine, *args), eagerly(combine, *args))


def scan(x, reverse=False):
    return lax.scan(lambda total, row: (total * 2 + row * x[0], total), x[1], x, reverse=reverse)


def halve_until_small(x):
    return lax.while_loop(lambda y: y.max() > x[0] * x[0] / 9, lambda y: y * x[1], abs(x) + 1)


CONTROL_FLOW = {
    "scan": scan,
    "reversed scan": lambda x: scan(x, reverse=True),
    "scan of no steps": lambda x: lax.scan(lambda c, row: (c + row, c), x[0], x[:0]),
    "gradient of a scan": jax.grad(lambda x: scan(x)[1][3, 4]),
    "while": lambda x: halve_until_small(x[0].at[1].set(0.5)),
    "batched while": jax.vmap(lambda row: halve_until_small(row.at[1].set(0.5))),
    "switch in a scan": lambda x: lax.map(
        lambda row: lax.switch(row.argmax() % 4, [abs, jnp.negative, jnp.floor], row), x
    ),
}


@pytest.mark.parametrize("name", CONTROL_FLOW)
def test_it_runs_loops_and_branches(name):
    fn, whole = CONTROL_FLOW[name], np.round(X * 4) + 0.5  # no operation on these rounds
    jaxpr, expected = jax.make_jaxpr(fn)(whole), jax.tree.leaves(jax.jit(fn)(whole))
    assert_same_bits(Evaluator().run(jaxpr, [whole]), expected)
    for wide, narrow in zip(Evaluator(in_float64=True).run(jaxpr, [whole]), expected, strict=True):
        np.testing.assert_array_equal(wide, narrow)


def test_float64_reaches_into_loops_and_past_casts():
    def creep(x):
        step = lambda y: (y[0] + 1, y[1].astype(jnp.bfloat16).astype(x.dtype) + 2.0**-40)  # noqa: E731
        return lax.while_loop(lambda y: y[0] < x * 4, step, (0, x))[1]

    assert in_float64(creep, np.ones((), np.float32)) == [1 + 4 * 2.0**-40]


WILD = np.array([-9, -1, 0, 2, 5, 6, 7, 2**31 - 1], np.int32)
ACCESSES = {
    "slice": lambda x, i, _: lax.dynamic_slice(x, (i, i // 2), (3, 30)),
    "update": lambda x, i, _: lax.dynamic_update_slice(x, -x[:3, 5:], (i, i // 2)),
    "column": lambda x, i, mode: x.at[:, 5 * i].get(mode=mode),
    "elements": lambda x, i, mode: x.at[jnp.array([[i], [1]]), jnp.arange(3) * i].get(mode=mode),
    "set": lambda x, i, mode: x.at[i, 2:].set(x[0, :-2], mode=mode),
    "add": lambda x, i, mode: x.at[:, i].add(x[:, 0], mode=mode),
    "max": lambda x, i, mode: x.at[i].max(x[0, ::-1], mode=mode),
    "collisions": lambda x, i, mode: x.at[jnp.array([i, 2, 6])].mul(x[:3], mode=mode),
    "argmax": lambda x, *_: (x.argmax(0), x.argmin(1)),
}


@pytest.mark.parametrize("name", ACCESSES)
@pytest.mark.parametrize(("mode", "axis"), [("clip", None), ("drop", 1)])
def test_what_it_does_in_numpy_has_the_bits_of_eager_jax(name, mode, axis):
    fn = jax.vmap(lambda x, i: ACCESSES[name](x, i, mode), (axis, 0))
    shape = (7, 33) if axis is None else (7, len(WILD), 33)
    x = np.random.default_rng(0).choice(SPECIAL[[0, 1, 4, 5, 6, 7, 8, 9]], shape)
    assert_same_bits(op_by_op(fn, x, WILD), eagerly(fn, x, WILD))


def test_a_matmul_in_float64_has_the_axes_of_jaxs():
    def product(x, y):
        return lax.dot_general(x, y, (((3, 0), (1, 2)), ((2,), (3,))))

    args = np.round(random((2, 3, 4, 5))), np.round(random((6, 5, 2, 4)))
    np.testing.assert_array_equal(*in_float64(product, *args), product(*args))
