"""The table of elementwise operations. What a back end lacks, it expands by kernel/math.

An operation means what its `jax` function means, special values included, and is total: no
operand makes it trap. Kernels rely on that, since masked lanes hold undefined values.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax import lax

from fusedsl.ir.dtypes import ALL, BITS, FLOATS, INTEGERS, NUMBERS, SIGNED, DType, widened


@dataclass(frozen=True)
class Operation:
    """An elementwise operation: its types, its meaning and its cost."""

    name: str
    arity: int
    accepts: tuple[DType, ...]  # all operands have one of these types, bar select's condition
    jax: Callable[..., Any]  # takes the result's type last when `result` is "given"
    cost: int = 1  # about how many float32 vector instructions it takes; a division counts as 8
    result: Literal["same", "bool", "given"] = "same"
    numpy: Any = None  # the same on NumPy's arrays, where folding or value ranges need it


_round_even = partial(lax.round, rounding_method=lax.RoundingMethod.TO_NEAREST_EVEN)
_round_away = partial(lax.round, rounding_method=lax.RoundingMethod.AWAY_FROM_ZERO)


def _log2(x: Any) -> Any:
    """Round a 16-bit result once, also where JAX divides one logarithm by another."""
    return jnp.log2(x.astype(widened(x.dtype))).astype(x.dtype)


OPERATIONS = {
    operation.name: operation
    for operation in [
        Operation("convert", 1, ALL, lax.convert_element_type, result="given", numpy=np.positive),
        Operation("bitcast", 1, NUMBERS, lax.bitcast_convert_type, 0, "given"),  # of equal width
        Operation("select", 3, ALL, lax.select, numpy=np.where),
        Operation("neg", 1, NUMBERS, lax.neg, numpy=np.negative),
        Operation("abs", 1, SIGNED + FLOATS, lax.abs, numpy=np.abs),
        Operation("sign", 1, NUMBERS, lax.sign, 3, numpy=np.sign),
        Operation("add", 2, NUMBERS, lax.add, numpy=np.add),
        Operation("sub", 2, NUMBERS, lax.sub, numpy=np.subtract),
        Operation("mul", 2, NUMBERS, lax.mul, numpy=np.multiply),
        Operation("mulhi", 2, INTEGERS, lax.mulhi, 6),
        Operation("div", 2, NUMBERS, lax.div, 8, numpy=np.divide),
        Operation("rem", 2, NUMBERS, lax.rem, 20),
        Operation("max", 2, ALL, lax.max, 2, numpy=np.maximum),
        Operation("min", 2, ALL, lax.min, 2, numpy=np.minimum),
        Operation("eq", 2, ALL, lax.eq, result="bool", numpy=np.equal),
        Operation("ne", 2, ALL, lax.ne, result="bool", numpy=np.not_equal),
        Operation("lt", 2, ALL, lax.lt, result="bool", numpy=np.less),
        Operation("le", 2, ALL, lax.le, result="bool", numpy=np.less_equal),
        Operation("gt", 2, ALL, lax.gt, result="bool", numpy=np.greater),
        Operation("ge", 2, ALL, lax.ge, result="bool", numpy=np.greater_equal),
        Operation("not", 1, BITS, lax.bitwise_not, numpy=np.invert),
        Operation("and", 2, BITS, lax.bitwise_and, numpy=np.bitwise_and),
        Operation("or", 2, BITS, lax.bitwise_or, numpy=np.bitwise_or),
        Operation("xor", 2, BITS, lax.bitwise_xor, numpy=np.bitwise_xor),
        Operation("shift_left", 2, INTEGERS, lax.shift_left),
        Operation("shift_right_logical", 2, INTEGERS, lax.shift_right_logical),
        Operation("shift_right_arithmetic", 2, INTEGERS, lax.shift_right_arithmetic),
        Operation("population_count", 1, INTEGERS, lax.population_count, 6),
        Operation("clz", 1, INTEGERS, lax.clz, 6),
        Operation("is_finite", 1, FLOATS, lax.is_finite, 2, "bool", numpy=np.isfinite),
        Operation("floor", 1, FLOATS, lax.floor, numpy=np.floor),
        Operation("ceil", 1, FLOATS, lax.ceil, numpy=np.ceil),
        Operation("round_even", 1, FLOATS, _round_even),
        Operation("round_away", 1, FLOATS, _round_away, 4),
        Operation("nextafter", 2, FLOATS, lax.nextafter, 14),
        Operation("sqrt", 1, FLOATS, lax.sqrt, 10, numpy=np.sqrt),
        Operation("rsqrt", 1, FLOATS, lax.rsqrt, 18, numpy=lambda x: 1 / np.sqrt(x)),
        Operation("cbrt", 1, FLOATS, lax.cbrt, 60),
        Operation("exp", 1, FLOATS, lax.exp, 14, numpy=np.exp),
        Operation("exp2", 1, FLOATS, lax.exp2, 14, numpy=np.exp2),
        Operation("expm1", 1, FLOATS, lax.expm1, 20, numpy=np.expm1),
        Operation("log", 1, FLOATS, lax.log, 24, numpy=np.log),
        Operation("log2", 1, FLOATS, _log2, 24, numpy=np.log2),
        Operation("log1p", 1, FLOATS, lax.log1p, 32, numpy=np.log1p),
        Operation("pow", 2, FLOATS, lax.pow, 170, numpy=np.power),
        Operation("logistic", 1, FLOATS, lax.logistic, 24, numpy=lambda x: 1 / (1 + np.exp(-x))),
        Operation("tanh", 1, FLOATS, lax.tanh, 24, numpy=np.tanh),
        Operation("sinh", 1, FLOATS, lax.sinh, 40),
        Operation("cosh", 1, FLOATS, lax.cosh, 30),
        Operation("asinh", 1, FLOATS, lax.asinh, 60, numpy=np.arcsinh),
        Operation("acosh", 1, FLOATS, lax.acosh, 60),
        Operation("atanh", 1, FLOATS, lax.atanh, 50),
        Operation("sin", 1, FLOATS, lax.sin, 30),
        Operation("cos", 1, FLOATS, lax.cos, 30),
        Operation("tan", 1, FLOATS, lax.tan, 40),
        Operation("asin", 1, FLOATS, lax.asin, 30),
        Operation("acos", 1, FLOATS, lax.acos, 34),
        Operation("atan", 1, FLOATS, lax.atan, 30, numpy=np.arctan),
        Operation("atan2", 2, FLOATS, lax.atan2, 40),
        Operation("erf", 1, FLOATS, lax.erf, 30, numpy=np.vectorize(math.erf)),
        Operation("erfc", 1, FLOATS, lax.erfc, 50),
        Operation("erf_inv", 1, FLOATS, lax.erf_inv, 60),
    ]
}
