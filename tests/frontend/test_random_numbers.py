"""`jax.random` inside kernels, with JAX's own bits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import random as jr

from benchmarks.workloads import with_backward
from fusedsl import explain
from tests.helpers.checking import assert_keeps_promise, assert_same_bits, random, shaped
from tests.helpers.data_movement import check_left_to_xla, check_with_gradients, each, whole_numbers
from tests.helpers.processes import finish, start

SHAPE = (7, 37)


DRAWS = {
    "bits": lambda key: jr.bits(key, SHAPE),
    "narrow bits": lambda key: (jr.bits(key, SHAPE, "uint8"), jr.bits(key, SHAPE, "uint16")),
    "one number, and none": lambda key: (jr.uniform(key), jr.uniform(key, (0, 3))),
    "uniform": lambda key: jr.uniform(key, SHAPE, minval=-2.0, maxval=6.0),
    "uniform halves": lambda key: jr.uniform(key, SHAPE, jnp.bfloat16),
    "bernoulli": lambda key: jr.bernoulli(key, jnp.arange(37) / 64, SHAPE),
    "through views": lambda key: jr.bits(key, SHAPE).T[::-2, 1:].reshape(-1),
    "split": lambda key: jr.key_data(jr.split(key, (3, 5))[::-1, 2]),
    "fold_in": lambda key: jr.key_data(jr.fold_in(key, 2**32 - 5)),
}


@pytest.mark.sweep("cpu-bits", "cpu-through views", "cpu-split", "*-uniform")
@each("draw", DRAWS, ["uniform", "split"])
def test_typed_keys(backend, draw):
    backend.check_exact(DRAWS[draw], jr.key(2**31 - 7))


def test_raw_keys(backend):
    def fn(key):
        kept, used = jr.split(key)
        return kept, jr.uniform(used, SHAPE)

    backend.check_exact(fn, jr.PRNGKey(3))


def test_typed_keys_as_results(backend):
    keys = backend.fuse(lambda key: jr.split(key, 3))(jr.key(4))
    assert keys.dtype == jr.key(0).dtype
    assert_same_bits(jr.key_data(keys), jr.key_data(jr.split(jr.key(4), 3)))


@each("dtype", ["int8", "int32", "uint32", "int64"], ["int64"])
def test_keys_from_seeds(backend, x64, dtype):
    backend.check_exact(lambda seeds: jr.key_data(jax.vmap(jr.key)(seeds)), random((19,), dtype))


@pytest.mark.sweep("cpu")
def test_64_bits(backend, x64):
    backend.check_exact(lambda key: jr.uniform(key, SHAPE, jnp.float64), jr.key(5))


@pytest.mark.sweep("cpu-(0, None)")
@each("axes", [(0, None), (None, 0)], [(0, 0)])
def test_under_vmap(backend, axes):
    def fn(key, step):
        return jr.bits(jr.fold_in(key, step), (37,))

    key = jr.key(6) if axes[0] is None else jr.split(jr.key(6), 5)
    step = np.int32(9) if axes[1] is None else np.arange(5, dtype=np.int32)
    backend.check_exact(jax.vmap(fn, axes, out_axes=1), key, step)


def test_keys_move_like_other_elements(backend):
    def fn(keys, at):
        chosen = jnp.where(at > 1, jnp.take(keys, at), keys[at[0]])
        return jr.key_data(
            jnp.concatenate([chosen, jnp.tile(keys, 2), keys.at[at[1]].set(keys[0])])
        )

    backend.check_exact(fn, jr.split(jr.key(7), 5), np.int32([4, 1, 9, -2]))


def test_normal(backend):
    """Against float64 of the same uniform numbers: in the tails, XLA's versions disagree."""

    def from_uniform(u):
        return np.float32(np.sqrt(2)) * jax.lax.erf_inv(u)

    key, shape = jr.key(8), (131, 257)
    u = jr.uniform(key, shape, minval=np.nextafter(np.float32(-1), np.float32(0)))
    assert_keeps_promise(backend.fuse(lambda key: jr.normal(key, shape))(key), from_uniform, u)


def dropout(x, key):
    return jnp.where(jr.bernoulli(key, 0.5, x.shape), x * 2, 0)


def test_dropout_and_its_gradient_use_one_mask(backend, small_machine):
    check_with_gradients(backend, dropout, whole_numbers((67, 131)), jr.key(9))


def test_dropout_stores_no_bits(backend):
    x, key = shaped((1024, 1024)), jr.key(0)
    report = backend.explain(dropout, x, key)
    assert len(report.kernels) == 1 and report.bytes_moved == report.minimum_bytes, report
    # Four arrays of floats, and at most a byte of mask that is written and read.
    report = explain(with_backward(backend.fuse(dropout)), x, x, key)
    assert report.bytes_moved <= (4 * 4 + 2) * x.size + 64, report


def test_other_generators_stay_with_xla(cpu):
    check_left_to_xla(cpu, "key<rbg>", DRAWS["bits"], jr.key(0, impl="rbg"))


def test_the_older_layout_of_bits_stays_with_xla(cpu):
    with jax.threefry_partitionable(False):
        check_left_to_xla(cpu, "partitionable is off", DRAWS["bits"], jr.key(0))


RANDOM_CHOICES = """
import jax, numpy as np
from fusedsl import fuse

def choose(key, columns):
    return jax.random.bits(key, (40, columns)).argmax(1)

for columns in (128, 256, 512, 1024):  # LLVM suspects a CRC in loops of 8, 16, 24, ... turns
    key = jax.random.key(columns)
    chosen = fuse(lambda key: choose(key, columns), strict=True)(key)
    np.testing.assert_array_equal(chosen, choose(key, columns))
print("all are right")
"""


def test_a_loop_that_reduces_random_bits_compiles():
    """It has its own process, since nothing can interrupt LLVM."""
    assert "all are right" in finish(start("-c", RANDOM_CHOICES, FUSEDSL_CACHE="off"))[0]
