"""The elementary functions of float32 and float64 that Pallas lacks, or computes too coarsely."""

import math

import jax
import jax.numpy as jnp
from jax import lax

from fusedsl.backends import polynomials
from fusedsl.backends.polynomials import LOG_2, LOG_2_PIECES, Polynomial
from fusedsl.backends.triton.floats import (
    bits_of,
    divide,
    from_bits,
    multiply_add,
    pinned,
    sqrt,
    times_sign,
)
from fusedsl.ir.dtypes import F32, F64, DType

_ERFC_VANISHES = {F32: 9.36, F64: 26.61}  # where the power of two in erfc becomes 0


def logistic(x: jax.Array, interpret: bool) -> jax.Array:
    return _reciprocal(1 + lax.exp(-x), interpret)


def erf(x: jax.Array, interpret: bool) -> jax.Array:
    if x.dtype == F64:
        near_zero = x * _polynomial(polynomials.ERF, x * x, interpret)
        return lax.select(abs(x) < 1, near_zero, times_sign(1 - erfc(abs(x), interpret), x))
    size = _at_most(abs(x), 4.0)
    exponent = size * _polynomial(polynomials.ERF_EXPONENT, size, interpret)
    n = _nearest_exponent(exponent)
    rest = _expm1_near_zero(multiply_add(n, -LOG_2, exponent, interpret), interpret)
    power = _power_of_two(n)
    return times_sign(multiply_add(-power, rest, 1 - power, interpret), x)


def erfc(x: jax.Array, interpret: bool) -> jax.Array:
    size = _at_most(abs(x), _ERFC_VANISHES[x.dtype])
    t = _reciprocal(1 + size, interpret)
    correction = _polynomial(polynomials.ERFC, t, interpret)
    n = _nearest_exponent(correction - size * size)
    # The exponential would magnify a rounding of the square, so its head is reduced exactly.
    head = from_bits(bits_of(size) & -(1 << (jnp.finfo(x.dtype).nmant // 2 + 1)), x)
    high, low = LOG_2_PIECES[x.dtype]
    exact = n * -high - head * head
    r = (exact + correction) + ((head - size) * (head + size) - n * low)
    tail = multiply_add(t, _expm1_near_zero(r, interpret), t, interpret) * _power_of_two(n)
    return lax.select(x < 0, 2 - tail, tail)


def erf_inv(x: jax.Array, interpret: bool) -> jax.Array:
    w = -lax.log((1 - x) * (1 + x))
    central = _polynomial(polynomials.ERF_INV, w, interpret)
    tail = _polynomial(polynomials.ERF_INV_TAIL, sqrt(w, interpret), interpret)
    return x * lax.select(w < 5, central, lax.select(w == math.inf, w, tail))


def _polynomial(table: dict[DType, Polynomial], x: jax.Array, interpret: bool) -> jax.Array:
    center, coefficients = table[x.dtype]
    distance = x - center if center else x
    total = jnp.full_like(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = multiply_add(total, distance, coefficient, interpret)
    return total


def _reciprocal(x: jax.Array, interpret: bool) -> jax.Array:
    result = divide(jnp.ones_like(x), x, interpret)
    return pinned(result) if interpret else result


def _at_most(x: jax.Array, bound: float) -> jax.Array:
    return jnp.where(x > bound, bound, x)


def _nearest_exponent(x: jax.Array) -> jax.Array:
    """The n for which exp(x) is closest to 2^n."""
    return lax.floor(x * (1 / LOG_2) + 0.5)


def _power_of_two(n: jax.Array) -> jax.Array:
    """2^n for the exponent of a normal number, and 0 for the one below."""
    info = jnp.finfo(n.dtype)
    return from_bits(bits_of(n + (2.0**info.nmant + info.maxexp - 1)) << info.nmant, n)


def _expm1_near_zero(r: jax.Array, interpret: bool) -> jax.Array:
    return multiply_add(r * r, _polynomial(polynomials.EXPM1, r, interpret), r, interpret)
