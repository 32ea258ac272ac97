"""The table of elementwise operations for both GPU back ends, on values in a Pallas kernel."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax

from fusedsl.backends.gpu import arithmetic, elementary, floats, interpreted, mended
from fusedsl.ir.dtypes import FLOATS, DType, widened
from fusedsl_primitives import plain_settings

Rule = Callable[[Sequence[jax.Array], DType, bool], jax.Array]
Function = Callable[..., jax.Array]


def apply(
    operation: str, operands: Sequence[jax.Array], dtype: DType, interpret: bool
) -> jax.Array:
    """Trace `operation` on operands of one shape. `dtype` is the result's."""
    return RULES[operation]([floats.staged(x) for x in operands], dtype, interpret)


@functools.lru_cache(maxsize=4096)
def trace_for_device(
    operation: str, operands: tuple[DType, ...], result: DType, shape: tuple[int, ...]
) -> Any:
    """Returns a rule's closed jaxpr, in which a back end has to replace each `ptx_p`.

    The types alone decide whether it is traced with 64 bits, so the caller's mode cannot matter.
    """
    types = [jax.ShapeDtypeStruct(shape, dtype) for dtype in operands]
    needs_x64 = any(dtype.itemsize == 8 for dtype in (*operands, result))
    with jax.enable_x64(needs_x64), plain_settings(needs_x64):
        return jax.make_jaxpr(lambda *xs: apply(operation, xs, result, interpret=False))(*types)


def _direct(function: Function) -> Rule:
    """A function that works on every type as it is."""
    return lambda operands, dtype, interpret: function(*operands)


def _exact(function: Function) -> Rule:
    """A function that halves compute in float32, and whose result needs no rounding."""
    return lambda operands, dtype, interpret: function(*_widen(operands)).astype(dtype)


def _rounded(function: Function) -> Rule:
    """A function that halves compute in float32 and round."""
    return _either(function, function)


def _either(on_device: Function, in_interpreter: Function) -> Rule:
    return _rounded_by_mode(
        lambda *xs, interpret: (in_interpreter if interpret else on_device)(*xs)
    )


def _on_plain_operands(function: Function) -> Rule:
    """A function that XLA:CPU gets wrong for subnormals or signalling NaNs."""
    return _either(function, lambda *xs: function(*map(mended.plain, xs)))


def _rounded_by_mode(function: Function) -> Rule:
    """A rounded function that is told whether it is being interpreted."""

    def rule(operands: Sequence[jax.Array], dtype: DType, interpret: bool) -> jax.Array:
        result = function(*_widen(operands), interpret=interpret).astype(dtype)
        return floats.pinned(result) if interpret and dtype in FLOATS else result

    return rule


def _widen(operands: Sequence[jax.Array]) -> list[jax.Array]:
    return [x.astype(widened(x.dtype)) for x in operands]


RULES: dict[str, Rule] = {
    "convert": lambda xs, dtype, interpret: arithmetic.convert(xs[0], dtype, interpret),
    "bitcast": lambda xs, dtype, interpret: floats.bitcast(xs[0], dtype),
    "select": _direct(lax.select),
    "neg": _direct(arithmetic.negate),
    "abs": _direct(arithmetic.absolute),
    "sign": _exact(arithmetic.sign),
    "add": _either(lax.add, interpreted.add),
    "sub": _either(lax.sub, interpreted.sub),
    "mul": _either(lax.mul, interpreted.mul),
    "mulhi": _direct(arithmetic.multiply_high),
    "div": _rounded_by_mode(arithmetic.divide),
    "rem": _exact(arithmetic.remainder),
    "max": _exact(arithmetic.maximum),
    "min": _exact(arithmetic.minimum),
    "eq": _exact(lax.eq),
    "ne": _exact(lax.ne),
    "lt": _exact(lax.lt),
    "le": _exact(lax.le),
    "gt": _exact(lax.gt),
    "ge": _exact(lax.ge),
    "not": _direct(arithmetic.invert),
    "and": _direct(lax.bitwise_and),
    "or": _direct(lax.bitwise_or),
    "xor": _direct(lax.bitwise_xor),
    "shift_left": _direct(arithmetic.shift_left),
    "shift_right_logical": _direct(arithmetic.shift_right_logical),
    "shift_right_arithmetic": _direct(arithmetic.shift_right_arithmetic),
    "population_count": _direct(arithmetic.population_count),
    "clz": _direct(arithmetic.count_leading_zeros),
    "is_finite": _exact(arithmetic.is_finite),
    "floor": _exact(lax.floor),
    "ceil": _exact(lax.ceil),
    "round_even": _exact(arithmetic.round_even),
    "round_away": _exact(arithmetic.round_away),
    "nextafter": _direct(arithmetic.next_after),
    "sqrt": _rounded_by_mode(floats.sqrt),
    "rsqrt": _on_plain_operands(lax.rsqrt),
    "cbrt": _on_plain_operands(lax.cbrt),
    "exp": _either(lax.exp, interpreted.exp),
    "exp2": _either(lax.exp2, interpreted.exp2),
    "expm1": _either(lax.expm1, interpreted.expm1),
    "log": _on_plain_operands(lax.log),
    "log2": _rounded_by_mode(elementary.log2),
    "log1p": _either(lax.log1p, interpreted.log1p),
    "pow": _either(lax.pow, mended.power),
    "logistic": _rounded_by_mode(elementary.logistic),
    "tanh": _either(lax.tanh, interpreted.tanh),
    "sinh": _either(lax.sinh, interpreted.sinh),
    "cosh": _either(lax.cosh, interpreted.cosh),
    "asinh": _rounded(lax.asinh),
    "acosh": _rounded(lax.acosh),
    "atanh": _either(lax.atanh, interpreted.atanh),
    "sin": _either(lax.sin, mended.sin),
    "cos": _either(lax.cos, mended.cos),
    "tan": _either(lax.tan, mended.tan),
    "asin": _either(lax.asin, interpreted.asin),
    "acos": _rounded(lax.acos),
    "atan": _either(lax.atan, mended.atan),
    "atan2": _on_plain_operands(lax.atan2),
    "erf": _rounded_by_mode(elementary.erf),
    "erfc": _rounded_by_mode(elementary.erfc),
    "erf_inv": _rounded_by_mode(elementary.erf_inv),
}
