"""Strength reduction: a power with a small constant exponent becomes products and a square root.

    pow(x, 3.0)  ->  x * x * x          pow(x, -0.5)  ->  1 / sqrt(x), mended at -0.0 and -inf

An exponent may be a constant in a forward kernel and an operand in the backward one, and the power
must have the same bits in both. So the general `pow` of every back end uses the same table when it
meets one of these exponents at run time, and this pass only makes that choice early.

XLA's other rewrites break the numerical promise. `exp(a) * exp(b)`, `log(exp(x))`, `sqrt(x * x)`
and `(a / b) / c` overflow elsewhere than their replacements, and `x / 3` rounds otherwise than
`x * (1 / 3)`. Nor is `2.0 ** x` made `exp2(x)`, which is inexact at whole numbers if XLA runs it.
"""

import math
from collections.abc import Callable
from typing import Any

from fusedsl.ir.dtypes import widened
from fusedsl.ir.nodes import ElementwiseOp
from fusedsl.ir.tensor import TensorView, literal_of
from fusedsl.ops.creation import constant
from fusedsl.ops.elementwise import apply, convert
from fusedsl.passes.mutator import Mutator

SMALL_EXPONENTS = tuple(halves / 2 for halves in range(-6, 9))  # -3, -2.5, ..., 4


def small_powers(x: Any, compute: Callable[..., Any]) -> dict[float, Any]:
    """Return `x` to each of the `SMALL_EXPONENTS`, as `compute(operation, *operands)` emits it.

    Each is within 4 ulp. Negative powers invert first, since `x * x` may flush to zero while its
    reciprocal is still finite.
    """
    # Unlike sqrt, pow takes -0.0 to 0.0 and -inf to inf.
    root = compute("select", compute("eq", x, -math.inf), math.inf, abs(compute("sqrt", x)))
    square, inverse, inverse_root = x * x, 1.0 / x, 1.0 / root
    return {
        -3: inverse * inverse * inverse,
        -2.5: inverse * inverse / root,
        -2: inverse * inverse,
        -1.5: abs(inverse) * inverse_root,
        -1: inverse,
        -0.5: inverse_root,
        0: 1.0,
        0.5: root,
        1: x,
        1.5: abs(x) * root,
        2: square,
        2.5: square * root,
        3: square * x,
        3.5: square * abs(x) * root,
        4: square * square,
    }


class ExpandSmallPowers(Mutator):
    """Writes out each power that has a small constant exponent."""

    def visit_ElementwiseOp(self, expr: ElementwiseOp) -> TensorView | None:
        exponent = literal_of(self.original.inputs[1]) if expr.operation == "pow" else None
        if exponent is None or exponent.value not in SMALL_EXPONENTS:
            return None
        x = expr.inputs[0]
        wide = convert(x, widened(x.dtype))  # a 16-bit power is rounded once, at the end
        power = small_powers(wide, apply)[exponent.value]
        return convert(power, x.dtype) if exponent.value else constant(power, x.dtype, x.shape)
