"""Every element type through whole kernels: loads, arithmetic, each reduction, stores."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from checking import is_float, random
from fusedsl.ir import dtypes

NAMES = [dtype.name for dtype in dtypes.ALL]
each_dtype = pytest.mark.parametrize("dtype", NAMES)
pytestmark = pytest.mark.usefixtures("x64")


@each_dtype
def test_elementwise_work_with_broadcasts_and_a_transpose(backend, dtype):
    def mixed(x, row, column, across):
        return jnp.where(x < row, x * column + row, jnp.maximum(across.T, x)), x == column

    shapes = [(19, 67), (67,), (19, 1), (67, 19)]
    backend.check_exact(mixed, *(random(shape, dtype, seed) for seed, shape in enumerate(shapes)))


@each_dtype
def test_conversion_to_every_other_type(backend, dtype):
    x = random((67,), dtype)
    x = x * x.dtype.type(200) if is_float(dtype) else x
    backend.check_exact(lambda x: [lax.convert_element_type(x, name) for name in NAMES], x)


def summable(shape, dtype):
    """Values whose sums and products are exact in any order, and not all zero."""
    if dtype == "bool":
        return np.random.default_rng(0).random(shape) < 1 - 1 / max(shape)
    if is_float(dtype):
        return np.sign(random(shape)).astype(jnp.dtype(dtype))
    return random(shape, dtype) | 1


@pytest.mark.parametrize(
    ("shape", "axis"), [((3, 4099), 1), ((1031, 19), 0)], ids=["row", "column"]
)
@each_dtype
def test_each_reduction(backend, small_machine, dtype, shape, axis):
    """Across the grid too, so that the partial results of each type pass through memory."""
    reductions = [lax.reduce_max, lax.reduce_min]
    if dtype != "bool":
        reductions += [lax.reduce_sum, lax.reduce_prod]
    if not is_float(dtype):
        reductions += [lax.reduce_and, lax.reduce_or, lax.reduce_xor]

    def reduce(x, y):
        extrema = x.max(axis), x.min(axis)
        return extrema, [reduction(y, (axis,)) for reduction in reductions]

    backend.check_exact(reduce, random(shape, dtype), summable(shape, dtype))


@each_dtype
def test_extrema_of_the_extreme_values(backend, dtype):
    """A masked lane or a wrong identity would win here."""
    known = jnp.dtype(dtype)
    x = np.array([[dtypes.lowest(known)] * 19, [dtypes.highest(known)] * 19], known)
    backend.check_exact(lambda x: (x.max(1), x.min(1)), x)


@each_dtype
def test_values_kept_between_the_passes_over_a_row(backend, dtype):
    backend.check_exact(lambda x: x == x.max(1, keepdims=True), random((7, 131), dtype))


@pytest.mark.parametrize("dtype", [dtype.name for dtype in dtypes.FLOATS])
def test_float_sums_means_and_variances(backend, small_machine, dtype):
    x = np.abs(random((1031, 19), dtype))
    backend.check(lambda x: (x.sum(0), x.mean(1), x.var(0)), x)
