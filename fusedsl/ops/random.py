"""The numbers that `jax.random` draws from its default keys, bit for bit.

A key is an input of type uint32[2]. At the call, it may be a `jax.random.key`.
"""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from fusedsl.errors import FusionError
from fusedsl.ir.dtypes import FLOATS, U8, U32, U64, UNSIGNED, DType
from fusedsl.ir.extent import Shape
from fusedsl.ir.nodes import Literal
from fusedsl.ir.tensor import TensorView
from fusedsl.ops.checks import as_dtype, as_shape, as_tensor, operation
from fusedsl.ops.creation import constant, iota
from fusedsl.ops.elementwise import apply, convert, promote
from fusedsl.ops.indexing import index, stack
from fusedsl.ops.ranges import full
from fusedsl.ops.views import broadcast_in_dim, reshape

# From Salmon et al., "Parallel random numbers: as easy as 1, 2, 3".
_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = 0x1BD11BDA
MOST_DRAWS = 2**32  # from one key, since positions are counted in one word
__all__ = ["bernoulli", "bits", "fold_in", "normal", "uniform"]


class Words(NamedTuple):
    """A key or a counter of 64 bits, as two tensors of uint32."""

    high: TensorView
    low: TensorView


def threefry(key: Words, counter: Words) -> Words:
    schedule = [key.high, key.low, apply("xor", key.high ^ key.low, _PARITY)]
    a, b = counter.high + schedule[0], counter.low + schedule[1]
    for group in range(1, 6):
        for bits in _ROTATIONS[(group - 1) % 2]:
            a = a + b
            b = a ^ (apply("shift_left", b, bits) | apply("shift_right_logical", b, 32 - bits))
        a, b = a + schedule[group % 3], b + (schedule[(group + 1) % 3] + group)
    return Words(a, b)


def draw(key: Words, shape: Shape) -> Words:
    """Hash each row-major position in `shape` with each key. Positions must fit in 32 bits."""
    whole, batch = (*key.high.shape, *shape), range(key.high.ndim)
    position = reshape(iota((math.prod(shape),), 0, U32), shape)
    spread = Words(*(broadcast_in_dim(word, whole, batch) for word in key))
    return threefry(spread, Words(constant(0, U32), position))


def random_bits(key: Words, shape: Shape, dtype: DType) -> TensorView:
    high, low = draw(key, shape)
    if dtype == U64:
        return apply("or", apply("shift_left", convert(high, U64), 32), convert(low, U64))
    return convert(high ^ low, dtype)


def _key_words(key: TensorView) -> Words:
    if as_tensor(key, "random").type != ((2,), U32):
        raise FusionError(f'a key is fusion.input((2,), "uint32"), not {key.signature}')
    return Words(index(key, 0), index(key, 1))


@operation
def fold_in(key: TensorView, data: Any) -> TensorView:
    """Derive a new key from `key` and the integer `data`."""
    return stack(threefry(_key_words(key), Words(constant(0, U32), full((), data, U32))))


@operation
def bits(key: TensorView, shape: Any = (), dtype: Any = "uint64") -> TensorView:
    shape = as_shape(shape)
    if isinstance(count := math.prod(shape), int) and count > MOST_DRAWS:
        raise FusionError(f"one key gives {MOST_DRAWS:,} numbers at most, not {count:,}")
    return random_bits(_key_words(key), shape, as_dtype(dtype, UNSIGNED))


@operation
def uniform(
    key: TensorView, shape: Any = (), dtype: Any = float, minval: Any = 0.0, maxval: Any = 1.0
) -> TensorView:
    """Draw from [minval, maxval). Random bits fill the mantissa of a number between 1 and 2."""
    dtype = as_dtype(dtype, FLOATS)
    word, mantissa = np.dtype(f"uint{8 * dtype.itemsize}"), jnp.finfo(dtype).nmant
    drawn = bits(key, shape, U8 if mantissa < 8 else word)
    excess = 8 * drawn.dtype.itemsize - mantissa
    low_bits = apply("shift_right_logical", convert(drawn, word), excess)
    one = Literal.of(1, dtype).array.view(word)
    unit = apply("bitcast", apply("or", low_bits, one), dtype=dtype) - 1
    low, high = (full(getattr(x, "shape", ()), x, dtype) for x in (minval, maxval))
    return full(shape, apply("max", low, unit * (high - low) + low))


@operation
def normal(key: TensorView, shape: Any = (), dtype: Any = float) -> TensorView:
    dtype = as_dtype(dtype, FLOATS)
    above_minus_one = float(jnp.finfo(dtype).epsneg) - 1
    return apply("erf_inv", uniform(key, shape, dtype, above_minus_one, 1.0)) * math.sqrt(2)


@operation
def bernoulli(key: TensorView, p: Any = 0.5, shape: Any = None) -> TensorView:
    (p,) = promote("bernoulli", [p])
    shape = p.shape if shape is None else shape
    return uniform(key, shape, p.dtype) < full(shape, p)
