"""The interpreter's stand-ins for the device's arithmetic.

The interpreter runs under XLA:CPU, which rewrites arithmetic, and some of whose elementary
functions are more than 4 ulp off in some version of JAX. Those are expanded by kernel/math.
"""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from fusedsl.backends.gpu.arithmetic import bitcast
from fusedsl.ir.dtypes import F64, FLOATS, SIGNED, DType

_ACCURATE = ("rsqrt", "cbrt", "log", "asinh", "acosh", "acos", "atan2")
_ACCURATE_IN_FLOAT32 = ("sin", "cos", "tan")  # glibc loses 17 bits at some large float64 angles


def is_accurate_in_xla(name: str, dtype: DType) -> bool:
    """Tell whether XLA:CPU's elementary function keeps the promise."""
    return name in _ACCURATE or (name in _ACCURATE_IN_FLOAT32 and dtype != F64)


def for_libm(x: jax.Array) -> jax.Array:
    """Flush a subnormal, which the C library expects to compute with, and make any NaN quiet."""
    return lax.select(abs(x) >= jnp.finfo(x.dtype).tiny, x, x * 0.0)


def power(x: jax.Array, y: jax.Array) -> jax.Array:
    """Return x ** y, hiding any constant operand, for which XLA would choose another formula."""
    x, y = for_libm(x), for_libm(y)
    # A NaN of the other operand is passed on, but not where it would spoil `1 ** y` or `x ** 0`.
    return lax.pow(lax.select((y == y) | (x == 1), x, y), lax.select((x == x) | (y == 0), y, x))


def divide(x: jax.Array, y: jax.Array) -> jax.Array:
    return x / jnp.where(x == x, y, math.nan)  # a divisor that depends on x has no reciprocal


def hiding_constants(function: Callable[..., jax.Array], x: jax.Array, y: jax.Array) -> jax.Array:
    """Make each operand depend on the other, since XLA drops the addition of either zero."""
    if x.dtype not in FLOATS:
        return function(x, y)
    return function(lax.select(y == y, x, y), lax.select(x == x, y, x))


def mul(x: jax.Array, y: jax.Array) -> jax.Array:
    """Multiply integers as unsigned ones, since XLA holds that no square wraps below zero."""
    if x.dtype not in SIGNED:
        return lax.mul(x, y)
    unsigned = jnp.dtype(f"u{x.dtype}")
    return bitcast(lax.mul(bitcast(x, unsigned), bitcast(y, unsigned)), x.dtype)


def contract(factors: Sequence[jax.Array], summed: Sequence[int], dtype: DType) -> jax.Array:
    """Return a matmul summed term by term, since XLA:CPU's order depends on the tile's shape.

    Two sums take turns, since one chain of roundings would be less exact than XLA:CPU's.
    """
    left, right = (
        jnp.moveaxis(x, axis, 0).astype(dtype) for x, axis in zip(factors, summed, strict=True)
    )

    def add_term(k: jax.Array, sums: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        return sums[1], left[k][:, None] * right[k] + sums[0]

    zeros = jnp.zeros((left.shape[1], right.shape[1]), dtype)
    return lax.add(*lax.fori_loop(0, len(left), add_term, (zeros, zeros)))
