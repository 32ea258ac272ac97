"""Reduces one axis of a block. Pallas has only sum, max and min, and its extrema drop NaN."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from fusedsl.backends.gpu.arithmetic import bitcast, bits_of
from fusedsl.backends.gpu.elementwise import apply
from fusedsl.ir.dtypes import BOOL, F32, FLOATS, I32, I64

FOLDS: dict[str, Any] = {"add": lax.reduce_sum, "max": lax.reduce_max, "min": lax.reduce_min}
ON_BOOL = {"or": "max", "and": "min", "max": "max", "min": "min"}  # the same, on integers


def fold_axis(operation: str, block: jax.Array, axis: int, interpret: bool) -> jax.Array:
    if block.dtype == BOOL:
        on_integers = ON_BOOL.get(operation, operation)
        return fold_axis(on_integers, block.astype(I32), axis, interpret) != 0
    if operation in ("max", "min") and block.dtype in FLOATS:
        return _float_extremum(operation, block, axis)
    # A device sums as a tree, but XLA:CPU, under the interpreter, in a line.
    if operation in FOLDS and not (operation == "add" and interpret):
        return FOLDS[operation](block, (axis,))
    while block.shape[axis] > 1:
        halves = lax.split(block, [block.shape[axis] // 2] * 2, axis)
        block = apply(operation, halves, block.dtype, interpret)
    # Triton cannot reshape to a scalar, so the axis of length one is dropped by reducing its bits.
    return bitcast(lax.reduce_max(bits_of(block), (axis,)), block.dtype)


def _float_extremum(operation: str, block: jax.Array, axis: int) -> jax.Array:
    """Reduce integers that are ordered as the floats are, with NaN at the winning end."""
    limits = jnp.iinfo(I32 if block.dtype == F32 else I64)

    def mirrored(bits: jax.Array) -> Any:
        return jnp.where(bits < 0, bits ^ limits.max, bits)

    nan = limits.max if operation == "max" else limits.min
    keys = jnp.where(block != block, nan, mirrored(bitcast(block, limits.dtype)))
    return bitcast(mirrored(FOLDS[operation](keys, (axis,))), block.dtype)
