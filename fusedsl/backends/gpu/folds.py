"""Folding one axis of a block. Pallas has only sum, max and min, and its extrema drop NaN."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fusedsl.backends.gpu.elementwise import apply
from fusedsl.backends.gpu.floats import bitcast
from fusedsl.ir.dtypes import BOOL, F32, FLOATS, I32, I64

_EXTREMA = {"max": lax.reduce_max, "min": lax.reduce_min}
ON_BOOL = {"or": "max", "and": "min", "max": "max", "min": "min"}  # the same fold, of integers


def fold_axis(operation: str, block: jax.Array, axis: int, interpret: bool) -> jax.Array:
    if block.dtype == BOOL:
        as_numbers = fold_axis(
            ON_BOOL.get(operation, operation), block.astype(I32), axis, interpret
        )
        return as_numbers != 0
    if operation == "add" and not interpret:  # a device sums as a tree, and XLA:CPU in a line
        return lax.reduce_sum(block, (axis,))
    if operation in _EXTREMA and block.dtype in FLOATS:
        return _float_extremum(operation, block, axis)
    if operation in _EXTREMA:
        return _EXTREMA[operation](block, (axis,))
    while block.shape[axis] > 1:
        halves = lax.split(block, [block.shape[axis] // 2] * 2, axis)
        block = apply(operation, halves, block.dtype, interpret)
    return _without_unit(block, axis)


def _without_unit(block: jax.Array, axis: int) -> jax.Array:
    """Triton cannot reshape to a scalar."""
    bits = bitcast(block, np.dtype(f"int{8 * block.dtype.itemsize}"))
    return bitcast(lax.reduce_max(bits, (axis,)), block.dtype)


def _float_extremum(operation: str, block: jax.Array, axis: int) -> jax.Array:
    """On integers that are ordered as the floats are, with NaN at the winning end."""
    integer = I32 if block.dtype == F32 else I64
    limits = jnp.iinfo(integer)

    def mirrored(bits: jax.Array) -> Any:
        return jnp.where(bits < 0, bits ^ limits.max, bits)

    nan = limits.max if operation == "max" else limits.min
    keys = jnp.where(block != block, nan, mirrored(bitcast(block, integer)))
    winner = _EXTREMA[operation](keys, (axis,))
    return bitcast(mirrored(winner), block.dtype)
