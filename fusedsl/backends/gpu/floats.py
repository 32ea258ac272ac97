"""Floating-point building blocks that are exact both on the device and in the interpreter."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fusedsl.backends.gpu.ptx import ptx
from fusedsl.ir.dtypes import DType


def staged(x: jax.Array) -> jax.Array:
    """`x` as the result of an operation: several of Pallas's rules fail on a scalar literal."""
    return x if x.shape else lax.select(True, x, x)


def bitcast(x: jax.Array, dtype: DType) -> jax.Array:
    return lax.bitcast_convert_type(staged(x), dtype)


def bits_of(x: jax.Array) -> jax.Array:
    return bitcast(x, np.dtype(f"int{8 * x.dtype.itemsize}"))


def from_bits(bits: jax.Array, like: jax.Array) -> jax.Array:
    return bitcast(bits, like.dtype)


def sign_bit(x: jax.Array) -> jax.Array:
    bits = bits_of(x)
    return bits & np.iinfo(bits.dtype).min


def negate(x: jax.Array) -> jax.Array:
    """Pallas computes 0 - x, which loses the sign of a zero."""
    bits = bits_of(x)
    return from_bits(bits ^ np.iinfo(bits.dtype).min, x)


def magnitude(x: jax.Array) -> jax.Array:
    """The device's own instruction leaves the sign of a NaN unspecified."""
    bits = bits_of(x)
    return from_bits(bits & np.iinfo(bits.dtype).max, x)


def times_sign(x: jax.Array, source: jax.Array) -> jax.Array:
    """`x`, negated where `source` has its sign bit set."""
    return from_bits(bits_of(x) ^ sign_bit(source), x)


def pinned(x: jax.Array) -> jax.Array:
    """`x`, by a detour that XLA cannot see through.

    The interpreter runs under XLA:CPU, which would otherwise fuse products into sums, regroup
    constants, and drop a rounding to a narrower type that is widened again.
    """
    bits = bits_of(x)
    return from_bits(lax.select(x == x, bits, bits | (1 << (jnp.finfo(x.dtype).nmant - 1))), x)


def divide(x: jax.Array, y: jax.Array, interpret: bool) -> jax.Array:
    if interpret:  # a divisor that depends on x cannot be turned into a reciprocal
        return x / jnp.where(x == x, y, math.nan)
    return ptx("div.rn", x, y)  # Pallas's own is approximate


def sqrt(x: jax.Array, interpret: bool) -> jax.Array:
    return lax.sqrt(x) if interpret else ptx("sqrt.rn", x)  # libdevice's is approximate


def multiply_add(
    x: jax.Array, y: jax.Array | float, z: jax.Array | float, interpret: bool
) -> jax.Array:
    """x * y + z, in one instruction on the device."""
    if interpret:
        return x * y + z
    return ptx("fma.rn", x, *(jnp.full_like(x, v) if isinstance(v, float) else v for v in (y, z)))
