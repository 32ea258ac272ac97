"""The elementary functions of float32 and float64 that Pallas lacks, or computes too coarsely."""

import math

import jax
import jax.numpy as jnp
from jax import lax

from fusedsl.backends import polynomials
from fusedsl.backends.gpu import interpreted
from fusedsl.backends.gpu.floats import (
    bits_of,
    divide,
    from_bits,
    multiply_add,
    sqrt,
    times_sign,
)
from fusedsl.backends.gpu.series import (
    at_most,
    expm1_near_zero,
    nearest_exponent,
    polynomial,
    power_of_two,
)
from fusedsl.backends.polynomials import LOG_2, LOG_2_PIECES
from fusedsl.ir.dtypes import F32, F64

_ERFC_VANISHES = {F32: 9.36, F64: 26.61}  # where the power of two in erfc becomes 0


def logistic(x: jax.Array, interpret: bool) -> jax.Array:
    exp = interpreted.exp if interpret else lax.exp
    return _reciprocal(1 + exp(-x), interpret)


def log2(x: jax.Array, interpret: bool) -> jax.Array:
    """Exact at powers of two, where programs take its floor or ceiling."""
    info = jnp.finfo(x.dtype)
    is_subnormal = x < float(info.tiny)
    x = lax.select(is_subnormal, x * 2.0**info.nmant, x)
    whole = (bits_of(x) - bits_of(jnp.full_like(x, 0.75))) >> info.nmant
    whole = jnp.where((x > 0) & (x < math.inf), whole, 0)
    significand = from_bits(bits_of(x) - (whole << info.nmant), x)
    exponent = lax.select(is_subnormal, whole - info.nmant, whole).astype(x.dtype)
    return multiply_add(lax.log(significand), 1 / LOG_2, exponent, interpret)


def erf(x: jax.Array, interpret: bool) -> jax.Array:
    if x.dtype == F64:
        near_zero = x * polynomial(polynomials.ERF, x * x, interpret)
        return lax.select(abs(x) < 1, near_zero, times_sign(1 - erfc(abs(x), interpret), x))
    size = at_most(abs(x), 4.0)
    exponent = size * polynomial(polynomials.ERF_EXPONENT, size, interpret)
    n = nearest_exponent(exponent)
    rest = expm1_near_zero(multiply_add(n, -LOG_2, exponent, interpret), interpret)
    power = power_of_two(n)
    return times_sign(multiply_add(-power, rest, 1 - power, interpret), x)


def erfc(x: jax.Array, interpret: bool) -> jax.Array:
    size = at_most(abs(x), _ERFC_VANISHES[x.dtype])
    t = _reciprocal(1 + size, interpret)
    correction = polynomial(polynomials.ERFC, t, interpret)
    n = nearest_exponent(correction - size * size)
    # The exponential would magnify a rounding of the square, so its head is reduced exactly.
    head = from_bits(bits_of(size) & -(1 << (jnp.finfo(x.dtype).nmant // 2 + 1)), x)
    high, low = LOG_2_PIECES[x.dtype]
    exact = n * -high - head * head
    r = (exact + correction) + ((head - size) * (head + size) - n * low)
    tail = multiply_add(t, expm1_near_zero(r, interpret), t, interpret) * power_of_two(n)
    return lax.select(x < 0, 2 - tail, tail)


def erf_inv(x: jax.Array, interpret: bool) -> jax.Array:
    w = -lax.log((1 - x) * (1 + x))
    central = polynomial(polynomials.ERF_INV, w, interpret)
    tail = polynomial(polynomials.ERF_INV_TAIL, sqrt(w, interpret), interpret)
    return x * lax.select(w < 5, central, lax.select(w == math.inf, w, tail))


def _reciprocal(x: jax.Array, interpret: bool) -> jax.Array:
    return divide(jnp.ones_like(x), x, interpret)
