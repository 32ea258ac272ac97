"""The elementwise operations that a GPU has natively, on values in a Pallas kernel.

Both GPU back ends use this table, and expand any other operation by kernel/math.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive

from fusedsl.backends.gpu import arithmetic, interpreted
from fusedsl.ir.dtypes import F32, F64, FLOATS, DType, widened
from fusedsl.kernel.math.exact import long_remainder
from fusedsl.kernel.math.expansions import expand
from fusedsl.kernel.math.lanes import Feature, Lanes
from fusedsl_primitives import plain_settings

Rule = Callable[[Sequence[jax.Array], DType, bool], jax.Array]  # the flag is for the interpreter
Function = Callable[..., jax.Array]

# The functions that Pallas takes from NVIDIA's libdevice, and that are accurate enough there.
LIBDEVICE = ["rsqrt", "cbrt", "exp", "exp2", "expm1", "log", "log1p", "sin", "cos", "tan", "atan2"]
LIBDEVICE += ["sinh", "cosh", "tanh", "asin", "acos", "atan", "asinh", "acosh", "atanh"]

# One PTX instruction. It has no lowering: each back end replaces it with its own inline assembly.
ptx_p = Primitive("ptx")
ptx_p.def_abstract_eval(lambda first, *_, text, constraints: first)
_REGISTERS = {F32: "f", F64: "d"}


def ptx(instruction: str, *operands: jax.Array) -> jax.Array:
    """Apply an instruction such as "div.rn" to floats of one shape and type."""
    dtype, count = operands[0].dtype, len(operands) + 1
    registers = ", ".join(f"${number}" for number in range(count))
    text = f"{instruction}.f{8 * dtype.itemsize} {registers};"
    return ptx_p.bind(*operands, text=text, constraints="=" + ",".join(_REGISTERS[dtype] * count))


def apply(
    operation: str, operands: Sequence[jax.Array], dtype: DType, interpret: bool
) -> jax.Array:
    """Trace `operation` on operands of one shape. `dtype` is the result's."""
    operands = [arithmetic.stage(x) for x in operands]
    if operation in RULES:
        return RULES[operation](operands, dtype, interpret)
    return expand(operation, [_Tile(x, interpret) for x in operands]).raw


@functools.lru_cache(maxsize=4096)
def trace_for_device(
    operation: str, operands: tuple[DType, ...], result: DType, shape: tuple[int, ...]
) -> Any:
    """Return a rule's closed jaxpr, in which a back end has to replace each `ptx_p`.

    The types alone decide whether it is traced with 64 bits, so the caller's mode cannot matter.
    """
    types = [jax.ShapeDtypeStruct(shape, dtype) for dtype in operands]
    needs_x64 = any(dtype.itemsize == 8 for dtype in (*operands, result))
    with jax.enable_x64(needs_x64), plain_settings(needs_x64):
        return jax.make_jaxpr(lambda *xs: apply(operation, xs, result, interpret=False))(*types)


@dataclass(frozen=True)
class _Tile(Lanes):
    """A Pallas value as an expansion sees it."""

    interpret: bool

    def constant(self, value: float) -> jax.Array:
        return lax.full_like(self.raw, value)

    def apply(self, operation: str, operands: Sequence[jax.Array], dtype: DType) -> jax.Array:
        return apply(operation, operands, dtype, self.interpret)

    def has(self, feature: Feature) -> bool:
        return not self.interpret and feature in ("exact_fma", "subnormals")

    def look_up(self, name: str, table: Sequence[int]) -> Lanes:
        entries = jnp.stack([lax.full((), x, self.dtype) for x in table])  # Pallas takes no table
        return self.wrap(entries[self.raw])

    def count_down(self, step: Callable[..., tuple[Lanes, Lanes]], state: Lanes) -> Lanes:
        def on_arrays(carries: list[jax.Array]) -> list[jax.Array]:
            return [x.raw for x in step(*map(self.wrap, carries))]

        carries = lax.while_loop(lambda xs: xs[0].max() > 0, on_arrays, [self.raw, state.raw])
        return self.wrap(carries[1])


def _direct(function: Function) -> Rule:
    """Make the rule of a function that works on every type as it is."""
    return lambda operands, dtype, interpret: function(*operands)


def _exact(function: Function) -> Rule:
    """Make the rule of a function that 16-bit floats compute in float32, with no rounding."""
    return lambda operands, dtype, interpret: function(*_widen(operands)).astype(dtype)


def _rounded(on_device: Function, in_interpreter: Function) -> Rule:
    """Make the rule of a function that 16-bit floats compute in float32, and round."""

    def rule(operands: Sequence[jax.Array], dtype: DType, interpret: bool) -> jax.Array:
        result = (in_interpreter if interpret else on_device)(*_widen(operands)).astype(dtype)
        return arithmetic.block_xla_rewrites(result) if interpret and dtype in FLOATS else result

    return rule


def _widen(operands: Sequence[jax.Array]) -> list[jax.Array]:
    return [x.astype(widened(x.dtype)) for x in operands]


def _from_libdevice(name: str) -> Rule:
    def in_interpreter(*operands: jax.Array) -> jax.Array:
        if interpreted.is_accurate_in_xla(name, operands[0].dtype):
            return getattr(lax, name)(*map(interpreted.for_libm, operands))
        return expand(name, [_Tile(x, interpret=True) for x in operands]).raw

    return _rounded(getattr(lax, name), in_interpreter)


def _divide(operands: Sequence[jax.Array], dtype: DType, interpret: bool) -> jax.Array:
    if dtype not in FLOATS:
        return arithmetic.integer_divide(*operands)
    return _rounded(partial(ptx, "div.rn"), interpreted.divide)(operands, dtype, interpret)


def _remainder(operands: Sequence[jax.Array], dtype: DType, interpret: bool) -> jax.Array:
    if dtype not in FLOATS:
        return arithmetic.integer_remainder(*operands)
    # A tile cannot branch around the long division, so the shortcut before it would only add work.
    return long_remainder(*(_Tile(x, interpret) for x in _widen(operands))).raw.astype(dtype)


def _fma(operands: Sequence[jax.Array], dtype: DType, interpret: bool) -> jax.Array:
    x, y, z = operands
    return x * y + z if interpret else ptx("fma.rn", x, y, z)


RULES: dict[str, Rule] = {
    "convert": lambda xs, dtype, interpret: arithmetic.convert(xs[0], dtype, interpret),
    "bitcast": lambda xs, dtype, interpret: arithmetic.bitcast(xs[0], dtype),
    "select": _direct(lax.select),
    "neg": _direct(arithmetic.negate),
    "abs": _direct(arithmetic.absolute),
    "sign": _exact(arithmetic.sign),
    "add": _rounded(lax.add, partial(interpreted.hiding_constants, lax.add)),
    "sub": _rounded(lax.sub, partial(interpreted.hiding_constants, lax.sub)),
    "mul": _rounded(lax.mul, interpreted.mul),
    "mulhi": _direct(arithmetic.multiply_high),
    "div": _divide,  # Pallas's own is approximate
    "rem": _remainder,
    "max": _exact(arithmetic.maximum),
    "min": _exact(arithmetic.minimum),
    **{name: _exact(getattr(lax, name)) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    "not": _direct(arithmetic.invert),
    "and": _direct(lax.bitwise_and),
    "or": _direct(lax.bitwise_or),
    "xor": _direct(lax.bitwise_xor),
    "shift_left": _direct(partial(arithmetic.shift_in_zeros, lax.shift_left)),
    "shift_right_logical": _direct(partial(arithmetic.shift_in_zeros, lax.shift_right_logical)),
    "shift_right_arithmetic": _direct(arithmetic.shift_right_arithmetic),
    "is_finite": _exact(lambda x: abs(x) < math.inf),
    "floor": _exact(lax.floor),
    "ceil": _exact(lax.ceil),
    "sqrt": _rounded(partial(ptx, "sqrt.rn"), lax.sqrt),  # libdevice's is approximate
    **{name: _from_libdevice(name) for name in LIBDEVICE},
    # Only expansions emit these.
    "fma": _fma,
    "general_pow": _rounded(lax.pow, interpreted.power),
}
