"""XLA:CPU's elementary functions for the interpreter, mended where they break the promise."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from fusedsl.backends import angles
from fusedsl.backends.gpu.floats import bitcast, from_bits, pinned, sign_bit, times_sign
from fusedsl.ir.dtypes import F64, U64


def plain(x: jax.Array) -> jax.Array:
    """Zero for a subnormal, which the C library expects not to flush, and any NaN quiet."""
    return lax.select(abs(x) < jnp.finfo(x.dtype).tiny, from_bits(sign_bit(x), x), pinned(x))


def atan(x: jax.Array) -> jax.Array:
    """Some versions of XLA have one of their own, with no margin to 4 ulp just past 1."""
    return lax.atan2(plain(x), jnp.where(x == x, jnp.ones_like(x), x))  # XLA must not see the 1


def power(x: jax.Array, y: jax.Array) -> jax.Array:
    """XLA must not see a constant operand, since it would turn `x ** 3.0` into multiplications."""
    x, y = plain(x), plain(y)
    # A NaN of the other operand is passed on, but not where it would spoil `1 ** y` or `x ** 0`.
    return lax.pow(lax.select((y == y) | (x == 1), x, y), lax.select((x == x) | (y == 0), y, x))


def sin(x: jax.Array) -> jax.Array:
    return _periodic(lax.sin, x, lambda n, r: times_sign(_sine(n, r), x))


def cos(x: jax.Array) -> jax.Array:
    return _periodic(lax.cos, x, lambda n, r: _sine(n + 1, r))


def tan(x: jax.Array) -> jax.Array:
    def reduced(n: jax.Array, r: jax.Array) -> jax.Array:
        return times_sign(lax.select(n & 1 == 0, lax.tan(r), -1 / lax.tan(r)), x)

    return _periodic(lax.tan, x, reduced)


def _sine(quadrant: jax.Array, r: jax.Array) -> jax.Array:
    value = lax.select(quadrant & 1 == 0, lax.sin(r), lax.cos(r))
    return lax.select(quadrant & 2 == 0, value, -value)


def _periodic(
    function: Callable[..., jax.Array], x: jax.Array, reduced: Callable[..., jax.Array]
) -> jax.Array:
    if x.dtype != F64:
        return function(x)
    words = jnp.stack([lax.full((), word, U64) for word in angles.WORDS])  # Pallas takes no table
    n, r = angles.reduce_large(bitcast(x, U64), lambda at: words[at], lambda n: n.astype(F64))
    return lax.select(lax.is_finite(x) & (abs(x) > angles.LARGE), reduced(n, r), function(x))
