"""Elementwise operations, with jax.numpy's names, broadcasting and type promotion."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from fusedsl.errors import FusionError
from fusedsl.ir.dtypes import BOOL, FLOATS, I32, DType
from fusedsl.ir.extent import Scalar
from fusedsl.ir.nodes import ElementwiseOp
from fusedsl.ir.operations import OPERATIONS
from fusedsl.ir.tensor import TensorView, define
from fusedsl.ops.checks import as_dtype, as_tensor
from fusedsl.ops.creation import check_fits, constant, is_number
from fusedsl.ops.views import broadcast_to, common_shape


def apply(operation: str, *operands: Any, dtype: DType | None = None) -> TensorView:
    """A row of the operation table, with no promotion. Numbers take the last tensor's type."""
    row = OPERATIONS[operation]
    model = next(x for x in reversed(operands) if isinstance(x, TensorView))
    if model.dtype not in row.accepts:
        raise FusionError(f"{operation} does not take {model.dtype}")
    tensors = [x if isinstance(x, TensorView) else constant(x, model.dtype) for x in operands]
    shape = common_shape(operation, tensors)
    result = {"same": model.dtype, "bool": BOOL, "given": dtype}[row.result]
    return define(ElementwiseOp(tuple(broadcast_to(x, shape) for x in tensors), operation, result))[
        0
    ]


def convert(x: TensorView, dtype: DType) -> TensorView:
    return x if x.dtype == dtype else apply("convert", x, dtype=dtype)


def astype(x: TensorView, dtype: Any) -> TensorView:
    return convert(as_tensor(x, "astype"), as_dtype(dtype))


def inexact(dtype: DType) -> DType:
    return dtype if dtype in FLOATS else as_dtype("float64" if dtype.itemsize == 8 else "float32")


def promote(name: str, operands: Sequence[Any], to_float: bool = False) -> list[TensorView]:
    """Tensors of one type. As in JAX, Python numbers adapt to the tensors beside them."""
    kinds = [
        0 if isinstance(x, Scalar) else x if is_number(x) else as_tensor(x, name).dtype
        for x in operands
    ]
    dtype = as_dtype(jnp.result_type(*kinds))
    dtype = inexact(dtype) if to_float else dtype
    for operand in operands:
        check_fits(operand, dtype)
    return [constant(x, dtype) if is_number(x) else convert(x, dtype) for x in operands]


def _promoting(
    operation: str, *, to_float: bool = False, on_bool: str | None = None
) -> Callable[..., TensorView]:
    def function(*operands: Any) -> TensorView:
        if len(operands) != (arity := OPERATIONS[operation].arity):
            raise FusionError(f"{operation} takes {arity} operands, not {len(operands)}")
        tensors = promote(operation, operands, to_float)
        return apply(on_bool if on_bool and tensors[0].dtype == BOOL else operation, *tensors)

    return function


add = _promoting("add", on_bool="or")
subtract = _promoting("sub")
multiply = _promoting("mul", on_bool="and")
divide = _promoting("div", to_float=True)
negative = _promoting("neg")
sign = _promoting("sign")
maximum = _promoting("max")
minimum = _promoting("min")
equal = _promoting("eq")
not_equal = _promoting("ne")
less = _promoting("lt")
less_equal = _promoting("le")
greater = _promoting("gt")
greater_equal = _promoting("ge")
invert = _promoting("not")
bitwise_and = _promoting("and")
bitwise_or = _promoting("or")
bitwise_xor = _promoting("xor")
sqrt = _promoting("sqrt", to_float=True)
rsqrt = _promoting("rsqrt", to_float=True)
exp = _promoting("exp", to_float=True)
expm1 = _promoting("expm1", to_float=True)
log = _promoting("log", to_float=True)
log1p = _promoting("log1p", to_float=True)
sigmoid = _promoting("logistic", to_float=True)
tanh = _promoting("tanh", to_float=True)
sin = _promoting("sin", to_float=True)
cos = _promoting("cos", to_float=True)
erf = _promoting("erf", to_float=True)


def absolute(x: TensorView) -> TensorView:
    return apply("abs", x) if as_tensor(x, "abs").dtype in OPERATIONS["abs"].accepts else x


def where(condition: TensorView, x: Any, y: Any) -> TensorView:
    return apply("select", convert(as_tensor(condition, "where"), BOOL), *promote("where", [x, y]))


def integer_power(x: TensorView, exponent: int) -> TensorView:
    """By repeated squaring, with the roundings of JAX's own."""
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
    """As in JAX, a constant integer exponent takes no part in promotion."""
    if isinstance(y, int | np.integer) and isinstance(x, TensorView):
        if y < 0 and x.dtype not in FLOATS:
            raise FusionError(f"{x.signature} cannot be raised to the negative power {y}")
        return integer_power(convert(x, I32) if x.dtype == BOOL else x, int(y))
    return apply("pow", *promote("power", [x, y]))
