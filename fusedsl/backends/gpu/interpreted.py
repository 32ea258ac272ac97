"""The interpreter's stand-ins for the device's sums and elementary functions.

Left alone it would use XLA:CPU's functions, which are more than 4 ulp off in some version of JAX.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from fusedsl.backends import polynomials
from fusedsl.backends.gpu.floats import bitcast, multiply_add, pinned, times_sign
from fusedsl.backends.gpu.series import (
    at_most,
    expm1_near_zero,
    nearest_exponent,
    polynomial,
    power_of_two,
)
from fusedsl.backends.polynomials import LOG_2, LOG_2_PIECES
from fusedsl.ir.dtypes import FLOATS, SIGNED, DType


def add(x: jax.Array, y: jax.Array) -> jax.Array:
    return lax.add(*_entangled(x, y))


def sub(x: jax.Array, y: jax.Array) -> jax.Array:
    return lax.sub(*_entangled(x, y))


def mul(x: jax.Array, y: jax.Array) -> jax.Array:
    """Multiplies integers as unsigned ones, since XLA holds that no square wraps below zero."""
    if x.dtype not in SIGNED:
        return lax.mul(x, y)
    unsigned = jnp.dtype(f"u{x.dtype}")
    return bitcast(lax.mul(bitcast(x, unsigned), bitcast(y, unsigned)), x.dtype)


def _entangled(x: jax.Array, y: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Neither is a constant to XLA, which drops the addition of a zero whatever its sign."""
    if x.dtype not in FLOATS:
        return x, y
    return lax.select(y == y, x, y), lax.select(x == x, y, x)


def contract(factors: Sequence[jax.Array], summed: Sequence[int], dtype: DType) -> jax.Array:
    """Term by term. XLA:CPU's order depends on the tile's shape, which differs between kernels.

    Two sums take turns, since one chain of roundings would be less exact than XLA:CPU's.
    """
    left, right = (
        jnp.moveaxis(x, axis, 0).astype(dtype) for x, axis in zip(factors, summed, strict=True)
    )

    def add_term(k: jax.Array, sums: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        return sums[1], multiply_add(left[k][:, None], right[k], sums[0], interpret=True)

    zeros = jnp.zeros((left.shape[1], right.shape[1]), dtype)
    return lax.add(*lax.fori_loop(0, len(left), add_term, (zeros, zeros)))


def exp(x: jax.Array) -> jax.Array:
    n, rest = _reduce(x)
    return _scale(1 + rest, n)


def exp2(x: jax.Array) -> jax.Array:
    x = _clamp(x, 1.0)
    n = lax.floor(x + 0.5)
    return _scale(1 + expm1_near_zero(pinned((x - n) * LOG_2), interpret=True), n)


def expm1(x: jax.Array) -> jax.Array:
    n, rest = _reduce(x)
    power = power_of_two(n)
    moderate = jnp.where(n == 0, times_sign(abs(rest), x), power * rest + (power - 1))
    return lax.select(abs(n) < 64, moderate, _scale(1 + rest, n) - 1)


def tanh(x: jax.Array) -> jax.Array:
    u = pinned(expm1(2 * at_most(abs(x), 20.0)))
    return times_sign(u / (u + 2), x)


def sinh(x: jax.Array) -> jax.Array:
    size = abs(x)
    near_zero = size + size * (size * size * polynomial(polynomials.SINH, x * x, interpret=True))
    half = _half_exp(size)
    return times_sign(lax.select(size < 1, near_zero, half - 0.25 / half), x)


def cosh(x: jax.Array) -> jax.Array:
    half = _half_exp(abs(x))
    return half + 0.25 / half


def log1p(x: jax.Array) -> jax.Array:
    u = pinned(1 + x)
    lost = (x - (u - 1)) / u  # NaN where the logarithm is infinite
    return lax.select(u == 1, x, lax.log(u) + jnp.where(lost > -1, lost, 0.0))


def atanh(x: jax.Array) -> jax.Array:
    size = abs(x)
    return times_sign(0.5 * log1p(2 * size / (1 - size)), x)


def asin(x: jax.Array) -> jax.Array:
    return lax.select(abs(x) < math.sqrt(jnp.finfo(x.dtype).eps), x, lax.asin(x))


def _half_exp(x: jax.Array) -> jax.Array:
    n, rest = _reduce(x)
    return _scale(1 + rest, n - 1)


def _clamp(x: jax.Array, doubling: float) -> jax.Array:
    """Limit `x` to where the result has long been 0 or infinite, but n is still small."""
    limit = 1.5 * jnp.finfo(x.dtype).maxexp * doubling
    return lax.clamp(jnp.full_like(x, -limit), x, jnp.full_like(x, limit))


def _reduce(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """exp(x) = 2^n (1 + rest)"""
    x = _clamp(x, LOG_2)
    n = nearest_exponent(x)
    high, low = LOG_2_PIECES[x.dtype]
    return n, expm1_near_zero((x - n * high) - n * low, interpret=True)


def _scale(x: jax.Array, n: jax.Array) -> jax.Array:
    """x * 2^n, also where 2^n is not representable."""
    half = lax.floor(n * 0.5)
    return x * power_of_two(half) * power_of_two(n - half)
