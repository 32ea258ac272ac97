"""Import rules for elementwise primitives and reductions."""

from functools import partial
from typing import Any

import numpy as np
from jax import lax

from fusedsl.errors import Refusal
from fusedsl.frontend.rules import RULES, Imported, imports
from fusedsl.ir.dtypes import BOOL, DType, widened
from fusedsl.ir.operations import OPERATIONS
from fusedsl.ir.tensor import TensorView
from fusedsl.ops.creation import iota
from fusedsl.ops.elementwise import apply, convert, integer_power, where
from fusedsl.ops.reductions import reduce


def _elementwise(operation: str, *operands: TensorView, out_dtype: DType | None = None) -> Imported:
    if out_dtype is not None:
        operands = tuple(convert(x, np.dtype(out_dtype)) for x in operands)
    return apply(operation, *operands)


def _reduction(operation: str, x: TensorView, *, axes: tuple[int, ...]) -> TensorView:
    return reduce(operation, x, axes)


_REDUCTIONS = {"sum": "add", "prod": "mul"} | {n: n for n in ("max", "min", "and", "or", "xor")}

# Most operations are named after their primitives. The rules below replace or add to these.
RULES.update({name: partial(_elementwise, name) for name in OPERATIONS})
RULES.update({f"reduce_{name}": partial(_reduction, op) for name, op in _REDUCTIONS.items()})
RULES.update(
    add_any=lambda x, y: x + y,
    clamp=lambda low, x, high: apply("min", apply("max", x, low), high),
    square=lambda x: apply("mul", x, x),
    one_minus_square=lambda x: apply("mul", apply("add", 1, x), apply("sub", 1, x)),
    integer_pow=lambda x, *, y: integer_power(x, y),
    pow=lambda x, y: apply("pow", x, convert(y, x.dtype)),
    fmuladd=lambda x, y, z: x * y + z,  # it permits fusing, and does not demand it
)


@imports("copy", "stop_gradient", "name", "pvary", "stage")
def _identity(*operands: TensorView, name: str = "", axes: Any = ()) -> Imported:
    return operands


@imports("convert_element_type")
def _convert(x: TensorView, *, new_dtype: DType) -> TensorView:
    return convert(x, np.dtype(new_dtype))


@imports("bitcast_convert_type")
def _bitcast(x: TensorView, *, new_dtype: DType) -> Imported:
    if np.dtype(new_dtype).itemsize != x.dtype.itemsize:
        return Refusal("it changes the width of an element", "use shifts and casts of integers")
    return apply("bitcast", x, dtype=np.dtype(new_dtype))


@imports("select_n")
def _select(which: TensorView, *cases: TensorView) -> TensorView:
    chosen = cases[0]
    for number, case in enumerate(cases[1:], 1):
        chosen = where(which if which.dtype == BOOL else apply("ge", which, number), case, chosen)
    return chosen


@imports("round")
def _round(x: TensorView, *, rounding_method: lax.RoundingMethod) -> TensorView:
    to_even = rounding_method == lax.RoundingMethod.TO_NEAREST_EVEN
    return apply("round_even" if to_even else "round_away", x)


@imports("polynomial")
def _polynomial(x: TensorView, *coefficients: TensorView) -> TensorView:
    wide = widened(x.dtype)
    total = convert(coefficients[-1], wide)
    for coefficient in reversed(coefficients[:-1]):
        total = total * convert(x, wide) + convert(coefficient, wide)
    return convert(total, x.dtype)


@imports("iota")
def _iota(*, dtype: DType, shape: tuple[int, ...], dimension: int) -> TensorView:
    return iota(tuple(map(int, shape)), dimension, np.dtype(dtype))
