"""Import rules for JAX's default keys. Inside a Fusion, an array of keys is two arrays of words."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from fusedsl.errors import Refusal
from fusedsl.frontend.indexing import column_of
from fusedsl.frontend.movement import Integers, integers, stack
from fusedsl.frontend.rules import RULES, Imported, imports
from fusedsl.ir.dtypes import U32
from fusedsl.ir.fusion import TensorType
from fusedsl.ir.nodes import GlueOp
from fusedsl.ir.tensor import TensorView, define
from fusedsl.ops.creation import constant
from fusedsl.ops.elementwise import apply, convert
from fusedsl.ops.random import MOST_DRAWS, Words, draw, random_bits, threefry
from fusedsl.ops.views import broadcast_to

# These only move keys, so their own rules apply to each word.
_MOVES = """broadcast_in_dim concatenate copy dynamic_slice dynamic_update_slice gather pad pvary
    reshape rev scatter select_n slice split squeeze stack stop_gradient tile transpose unstack
    """.split()  # noqa: SIM905


def is_default_key(dtype: Any) -> bool:
    """Tell whether `dtype` is that of Threefry keys. A user's generator may have the same tag."""
    return str(dtype) == "key<fry>" and dtype == jax.random.key_dtype("threefry2x32")


def import_with_keys(
    primitive: str, operands: Sequence[TensorView], params: Any, types: Sequence[TensorType]
) -> Imported:
    """Import a primitive that has keys among its operands or results."""
    given = [_unstack_words(key_data(x)) if is_default_key(x.dtype) else x for x in operands]
    if primitive in KEY_RULES:
        results = [KEY_RULES[primitive](*given, **params)]
    elif primitive in _MOVES:
        results = _apply_to_each_word(RULES[primitive], given, params)
    else:
        return Refusal("kernels do not apply it to keys", "apply it to jax.random.key_data(keys)")
    if isinstance(results[0], Refusal):
        return results[0]
    typed = zip(results, types, strict=True)
    return [_wrap_keys(x, type_) if isinstance(x, Words) else x for x, type_ in typed]


def _apply_to_each_word(
    rule: Callable[..., Any], operands: Sequence[Any], params: Any
) -> list[Any]:
    high, low = (
        rule(*(x[word] if isinstance(x, Words) else x for x in operands), **params)
        for word in (0, 1)
    )
    if isinstance(high, Refusal):
        return [high]
    return [Words(high, low)] if isinstance(high, TensorView) else list(map(Words, high, low))


def _as_keys(data: jax.Array) -> list[jax.Array]:
    return [jax.random.wrap_key_data(data, impl="threefry2x32")]


def _as_data(keys: jax.Array) -> list[jax.Array]:
    return [jax.random.key_data(keys)]


def _stack_words(words: Words) -> TensorView:
    return stack(*words, axis=words.high.ndim)


def _wrap_keys(words: Words, type_: TensorType) -> TensorView:
    return wrap_key_data(_stack_words(Words(*(broadcast_to(x, type_.shape) for x in words))), type_)


def wrap_key_data(data: TensorView, type_: TensorType) -> TensorView:
    """Return the keys whose words are `data` if `type_` is that of keys, and else `data`."""
    if not is_default_key(type_.dtype):
        return data
    return define(GlueOp((data,), "wrap", _as_keys, (type_,)))[0]


def key_data(x: TensorView) -> TensorView:
    """Return the words of `x`, along a last axis, if it holds keys, and else `x`."""
    if not is_default_key(x.dtype):
        return x
    if isinstance(x.definition, GlueOp) and x.definition.run is _as_keys:
        return x.definition.inputs[0]
    return define(GlueOp((x,), "unwrap", _as_data, (TensorType((*x.shape, 2), U32),)))[0]


def _unstack_words(data: TensorView, *, impl: Any = None) -> Words:
    return Words(column_of(data, 0), column_of(data, 1))


def _seed(seed: TensorView, *, impl: Any) -> Words:
    high = apply("shift_right_logical", seed, 32)
    return Words(convert(high, U32), convert(seed, U32))


def _refusal_to_draw(shape: Integers, streams: int) -> Refusal | None:
    if not jax.threefry_partitionable.value:
        return Refusal("jax_threefry_partitionable is off", "turn it on, as JAX does by default")
    if streams != 1:
        return Refusal("it draws several streams", "draw each from a key of its own")
    if math.prod(shape) >= MOST_DRAWS:
        return Refusal("it draws 2**32 numbers or more", "draw them in parts, from split keys")
    return None


def _split(key: Words, *, shape: Integers) -> Words | Refusal:
    refusal = _refusal_to_draw(shape, 1)
    return draw(key, integers(shape)) if refusal is None else refusal


def _bits(key: Words, *, shape: Integers, bit_width: int, num_streams: int = 1) -> Imported:
    refusal = _refusal_to_draw(shape, num_streams)
    dtype = np.dtype(f"uint{bit_width}")
    return random_bits(key, integers(shape), dtype) if refusal is None else refusal


KEY_RULES: dict[str, Callable[..., Any]] = {
    "random_wrap": _unstack_words,
    "random_unwrap": _stack_words,
    "random_clone": lambda key: key,
    "random_seed": _seed,
    "random_split": _split,
    "random_fold_in": lambda key, data: threefry(key, Words(constant(0, U32), convert(data, U32))),
    "random_bits": _bits,
}


@imports("threefry2x32")
def _threefry(*words: TensorView) -> Imported:
    return list(threefry(Words(*words[:2]), Words(*words[2:])))
