"""The numbers that `jax.random` draws from its default keys, bit for bit.

A key is an input of type uint32[2]. At the call, it may be a `jax.random.key`.
"""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from fusedsl.errors import FusionError
from fusedsl.ir.dtypes import FLOATS, U8, U32, UNSIGNED, DType
from fusedsl.ir.extent import product
from fusedsl.ir.nodes import Literal
from fusedsl.ir.tensor import TensorView
from fusedsl.ops.checks import as_dtype, as_shape, as_tensor, operation
from fusedsl.ops.creation import constant
from fusedsl.ops.elementwise import apply, convert, promote
from fusedsl.ops.indexing import index, stack
from fusedsl.ops.ranges import full
from fusedsl.ops.threefry import MOST_DRAWS, Words, random_bits, threefry

__all__ = ["bernoulli", "bits", "fold_in", "normal", "uniform"]


def _words(key: TensorView) -> Words:
    if as_tensor(key, "random").type != ((2,), U32):
        raise FusionError(f'a key is fusion.input((2,), "uint32"), not {key.signature}')
    return Words(index(key, 0), index(key, 1))


def _one_of(dtypes: tuple[DType, ...], given: Any) -> DType:
    if (dtype := as_dtype(given)) not in dtypes:
        raise FusionError(f"dtype must be one of {', '.join(map(str, dtypes))}, not {dtype}")
    return dtype


@operation
def fold_in(key: TensorView, data: Any) -> TensorView:
    """A new key, for each value of the integer `data`."""
    return stack(threefry(_words(key), Words(constant(0, U32), full((), data, U32))))


@operation
def bits(key: TensorView, shape: Any = (), dtype: Any = "uint64") -> TensorView:
    shape = as_shape(shape)
    if isinstance(count := product(shape), int) and count > MOST_DRAWS:
        raise FusionError(f"one key gives {MOST_DRAWS:,} numbers at most, not {count:,}")
    return random_bits(_words(key), shape, _one_of(UNSIGNED, dtype))


@operation
def uniform(
    key: TensorView, shape: Any = (), dtype: Any = float, minval: Any = 0.0, maxval: Any = 1.0
) -> TensorView:
    """Random bits fill the fraction of a number between 1 and 2."""
    dtype = _one_of(FLOATS, dtype)
    word, fraction = np.dtype(f"uint{8 * dtype.itemsize}"), jnp.finfo(dtype).nmant
    drawn = bits(key, shape, U8 if fraction < 8 else word)
    low_bits = apply(
        "shift_right_logical", convert(drawn, word), 8 * drawn.dtype.itemsize - fraction
    )
    one = Literal.of(1, dtype).array.view(word)
    unit = apply("bitcast", apply("or", low_bits, one), dtype=dtype) - 1
    low, high = (full(getattr(x, "shape", ()), x, dtype) for x in (minval, maxval))
    return full(shape, apply("max", low, unit * (high - low) + low))


@operation
def normal(key: TensorView, shape: Any = (), dtype: Any = float) -> TensorView:
    dtype = _one_of(FLOATS, dtype)
    above_minus_one = float(jnp.finfo(dtype).epsneg) - 1
    return apply("erf_inv", uniform(key, shape, dtype, above_minus_one, 1.0)) * math.sqrt(2)


@operation
def bernoulli(key: TensorView, p: Any = 0.5, shape: Any = None) -> TensorView:
    (p,) = promote("bernoulli", [p])
    shape = p.shape if shape is None else shape
    return uniform(key, shape, p.dtype) < full(shape, p)
