"""Polynomials and the pieces of an exponential, from which elementary functions are built."""

import jax
import jax.numpy as jnp
from jax import lax

from fusedsl.backends import polynomials
from fusedsl.backends.gpu.floats import bits_of, from_bits, multiply_add
from fusedsl.backends.polynomials import LOG_2, Polynomial
from fusedsl.ir.dtypes import DType


def polynomial(table: dict[DType, Polynomial], x: jax.Array, interpret: bool) -> jax.Array:
    center, coefficients = table[x.dtype]
    distance = x - center if center else x
    total = jnp.full_like(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = multiply_add(total, distance, coefficient, interpret)
    return total


def at_most(x: jax.Array, bound: float) -> jax.Array:
    """Keeps a NaN."""
    return jnp.where(x > bound, bound, x)


def nearest_exponent(x: jax.Array) -> jax.Array:
    """The n for which exp(x) is closest to 2^n."""
    return lax.floor(x * (1 / LOG_2) + 0.5)


def power_of_two(n: jax.Array) -> jax.Array:
    """2^n for the exponent of a normal number, and 0 for the one below."""
    info = jnp.finfo(n.dtype)
    return from_bits(bits_of(n + (2.0**info.nmant + info.maxexp - 1)) << info.nmant, n)


def expm1_near_zero(r: jax.Array, interpret: bool) -> jax.Array:
    return multiply_add(r * r, polynomial(polynomials.EXPM1, r, interpret), r, interpret)
