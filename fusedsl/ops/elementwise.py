"""Elementwise operations, with jax.numpy's names, broadcasting and type promotion."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import jax.numpy as jnp
import numpy as np

from fusedsl.errors import FusionError
from fusedsl.ir.dtypes import BOOL, COMPLEX, FLOATS, I32, PART_OF, DType
from fusedsl.ir.extent import ARITHMETIC, Scalar, Shape, formulas_behind
from fusedsl.ir.fusion import active_fusion
from fusedsl.ir.nodes import ElementwiseOp
from fusedsl.ir.operations import OPERATIONS
from fusedsl.ir.tensor import TensorView, define
from fusedsl.ops.checks import as_dtype, as_tensor
from fusedsl.ops.creation import check_fits, constant, is_number
from fusedsl.ops.views import Parts, broadcast_to, common_shape, from_parts, parts

# How rows of the operation table act on complex operands; see ops/complex_numbers.py.
COMPLEX_RULES: dict[str, Callable[..., Any]] = {}


def apply(operation: str, *operands: Any, dtype: DType | None = None) -> TensorView:
    """Apply a row of the operation table, unpromoted. Numbers take the last tensor's type."""
    row = OPERATIONS[operation]
    model = next(x for x in reversed(operands) if isinstance(x, TensorView))
    is_complex = model.dtype in COMPLEX and operation in COMPLEX_RULES
    if model.dtype not in row.accepts and not is_complex:
        raise FusionError(f"{operation} does not take {model.dtype}")
    tensors = [x if isinstance(x, TensorView) else number_as(x, model.dtype) for x in operands]
    shape = common_shape(operation, tensors)
    tensors = [broadcast_to(x, shape) for x in tensors]
    if is_complex:
        value = COMPLEX_RULES[operation](*(parts(x) if x.dtype in COMPLEX else x for x in tensors))
        return from_parts(*value) if isinstance(value, Parts) else value
    result = {"same": model.dtype, "bool": BOOL, "given": dtype}[row.result]
    return define(ElementwiseOp(tuple(tensors), operation, result))[0]


def convert(x: TensorView, dtype: DType) -> TensorView:
    if x.dtype == dtype:
        return x
    if dtype in COMPLEX:
        both = parts(x) if x.dtype in COMPLEX else (x, constant(0, x.dtype, x.shape))
        return from_parts(*(convert(part, PART_OF[dtype]) for part in both))
    if x.dtype in COMPLEX:
        return apply("ne", x, 0) if dtype == BOOL else convert(parts(x).real, dtype)
    return apply("convert", x, dtype=dtype)


def number_as(number: Any, dtype: DType, shape: Shape = ()) -> TensorView:
    """Return a tensor that is filled with a Python number or a Scalar."""
    if isinstance(number, Scalar):
        active_fusion().check_owns(number, "a scalar")
        # Kernels compute what depends on an argument, which may be traced and have a gradient.
        if any(x.source is not None or x.kind is complex for x in formulas_behind(number, ())):
            return broadcast_to(convert(_scalar_as_tensor(number), dtype), shape)
    return constant(number, dtype, shape)


def _scalar_as_tensor(scalar: Scalar) -> TensorView:
    if scalar.formula is None:
        return cast(TensorView, scalar.source)
    symbol, *operands = scalar.formula
    function = {"min": minimum, "max": maximum}.get(symbol, ARITHMETIC[symbol])
    return function(*(number_as(operand, as_dtype(scalar.kind)) for operand in operands))


def astype(x: TensorView, dtype: Any) -> TensorView:
    return convert(as_tensor(x, "astype"), as_dtype(dtype))


def inexact_type(dtype: DType) -> DType:
    if dtype in FLOATS + COMPLEX:
        return dtype
    return as_dtype("float64" if dtype.itemsize == 8 else "float32")


def result_type(name: str, operands: Sequence[Any]) -> DType:
    """Return the promoted type. As in JAX, Python numbers are weakly typed, and so are Scalars."""
    numbers_or_tensors = [x.kind() if isinstance(x, Scalar) else x for x in operands]
    kinds = [x if is_number(x) else as_tensor(x, name).dtype for x in numbers_or_tensors]
    return as_dtype(jnp.result_type(*kinds))


def promote(name: str, operands: Sequence[Any], to_float: bool = False) -> list[TensorView]:
    """Convert the operands of the function `name` to tensors of their promoted type."""
    dtype = result_type(name, operands)
    dtype = inexact_type(dtype) if to_float else dtype
    for operand in operands:
        check_fits(operand, dtype)
    return [number_as(x, dtype) if is_number(x) else convert(x, dtype) for x in operands]


def promoting_function(
    operation: str, *, to_float: bool = False, on_bool: str | None = None
) -> Callable[..., TensorView]:
    """Make the jax.numpy function for a row of the table. Booleans use the row `on_bool`."""

    def function(*operands: Any) -> TensorView:
        if len(operands) != (arity := OPERATIONS[operation].arity):
            raise FusionError(f"{operation} takes {arity} operands, not {len(operands)}")
        tensors = promote(operation, operands, to_float)
        return apply(on_bool if on_bool and tensors[0].dtype == BOOL else operation, *tensors)

    function.__name__ = function.__qualname__ = operation
    return function


maximum = promoting_function("max")
minimum = promoting_function("min")
arctan2 = promoting_function("atan2", to_float=True)


def absolute(x: Any) -> TensorView:
    (x,) = promote("abs", [x])
    return apply("abs", x) if x.dtype in OPERATIONS["abs"].accepts + COMPLEX else x


def where(condition: Any, x: Any, y: Any) -> TensorView:
    (condition,) = promote("where", [condition])
    return apply("select", convert(condition, BOOL), *promote("where", [x, y]))


def integer_power(x: TensorView, exponent: int) -> TensorView:
    """Raise `x` to a power by repeated squaring, which rounds as `lax.integer_pow` does."""
    if exponent < 0:
        return apply("div", 1, integer_power(x, -exponent))
    result = None
    while exponent:
        if exponent & 1:
            result = x if result is None else apply("mul", result, x)
        if exponent := exponent >> 1:
            x = apply("mul", x, x)
    return constant(1, x.dtype, x.shape) if result is None else result


def power(x: Any, y: Any) -> TensorView:
    """Return `x ** y`. As in JAX, a constant integer exponent takes no part in promotion."""
    if isinstance(y, int | np.integer) and isinstance(x, TensorView | Scalar):
        (x,) = promote("power", [x])
        if y < 0 and x.dtype not in FLOATS + COMPLEX:
            raise FusionError(f"{x.signature} cannot be raised to the negative power {y}")
        return integer_power(convert(x, I32) if x.dtype == BOOL else x, int(y))
    return apply("pow", *promote("power", [x, y]))
