"""Elementwise operations, with jax.numpy's names, broadcasting and type promotion."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import jax.numpy as jnp
import numpy as np

from fusedsl.errors import FusionError
from fusedsl.ir.dtypes import BOOL, COMPLEX, FLOATS, I32, PART_OF, DType
from fusedsl.ir.extent import ARITHMETIC, Scalar, Shape
from fusedsl.ir.fusion import active_fusion
from fusedsl.ir.nodes import ElementwiseOp
from fusedsl.ir.operations import OPERATIONS
from fusedsl.ir.tensor import TensorView, define
from fusedsl.ops.checks import as_dtype, as_tensor
from fusedsl.ops.creation import check_fits, constant, is_number
from fusedsl.ops.parts import Parts, joined, parts
from fusedsl.ops.views import broadcast_to, common_shape

# How rows of the operation table act on complex operands, which a rule gets and may give as Parts.
COMPLEX_RULES: dict[str, Callable[..., Any]] = {}


def apply(operation: str, *operands: Any, dtype: DType | None = None) -> TensorView:
    """A row of the operation table, with no promotion. Numbers take the last tensor's type."""
    row = OPERATIONS[operation]
    model = next(x for x in reversed(operands) if isinstance(x, TensorView))
    is_complex = model.dtype in COMPLEX and operation in COMPLEX_RULES
    if model.dtype not in row.accepts and not is_complex:
        raise FusionError(f"{operation} does not take {model.dtype}")
    tensors = [x if isinstance(x, TensorView) else number_as(x, model.dtype) for x in operands]
    shape = common_shape(operation, tensors)
    tensors = [broadcast_to(x, shape) for x in tensors]
    if is_complex:
        made = COMPLEX_RULES[operation](*(parts(x) if x.dtype in COMPLEX else x for x in tensors))
        return joined(*made) if isinstance(made, Parts) else made
    result = {"same": model.dtype, "bool": BOOL, "given": dtype}[row.result]
    return define(ElementwiseOp(tuple(tensors), operation, result))[0]


def convert(x: TensorView, dtype: DType) -> TensorView:
    if x.dtype == dtype:
        return x
    if dtype in COMPLEX:
        both = parts(x) if x.dtype in COMPLEX else (x, constant(0, x.dtype, x.shape))
        return joined(*(convert(part, PART_OF[dtype]) for part in both))
    if x.dtype in COMPLEX:
        return apply("ne", x, 0) if dtype == BOOL else convert(parts(x).real, dtype)
    return apply("convert", x, dtype=dtype)


def number_as(number: Any, dtype: DType, shape: Shape = ()) -> TensorView:
    """A tensor that is filled with a Python number or a Scalar."""
    if isinstance(number, Scalar):
        active_fusion().check_owns(number, "a scalar")
    if not _is_computed(number):
        return constant(number, dtype, shape)
    return broadcast_to(convert(_computed(number), dtype), shape)


def _is_computed(number: Any) -> bool:
    """Whether kernels compute it. It may then be traced, and have a gradient."""
    if not isinstance(number, Scalar):
        return False
    operands = number.formula or ()
    return number.source is not None or number.kind is complex or any(map(_is_computed, operands))


def _computed(scalar: Scalar) -> TensorView:
    if scalar.formula is None:
        return cast(TensorView, scalar.source)
    symbol, *operands = scalar.formula
    function = {"min": minimum, "max": maximum}.get(symbol, ARITHMETIC[symbol])
    return function(*(number_as(operand, as_dtype(scalar.kind)) for operand in operands))


def astype(x: TensorView, dtype: Any) -> TensorView:
    return convert(as_tensor(x, "astype"), as_dtype(dtype))


def inexact(dtype: DType) -> DType:
    if dtype in FLOATS + COMPLEX:
        return dtype
    return as_dtype("float64" if dtype.itemsize == 8 else "float32")


def result_type(name: str, operands: Sequence[Any]) -> DType:
    """As in JAX, Python numbers adapt to the tensors beside them. So do Scalars."""
    kinds = [
        x.kind() if isinstance(x, Scalar) else x if is_number(x) else as_tensor(x, name).dtype
        for x in operands
    ]
    return as_dtype(jnp.result_type(*kinds))


def promote(name: str, operands: Sequence[Any], to_float: bool = False) -> list[TensorView]:
    """Tensors of one type."""
    dtype = result_type(name, operands)
    dtype = inexact(dtype) if to_float else dtype
    for operand in operands:
        check_fits(operand, dtype)
    return [number_as(x, dtype) if is_number(x) else convert(x, dtype) for x in operands]


def _promoting(
    operation: str, *, to_float: bool = False, on_bool: str | None = None
) -> Callable[..., TensorView]:
    def function(*operands: Any) -> TensorView:
        if len(operands) != (arity := OPERATIONS[operation].arity):
            raise FusionError(f"{operation} takes {arity} operands, not {len(operands)}")
        tensors = promote(operation, operands, to_float)
        return apply(on_bool if on_bool and tensors[0].dtype == BOOL else operation, *tensors)

    function.__name__ = function.__qualname__ = operation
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
erfc = _promoting("erfc", to_float=True)
erfinv = _promoting("erf_inv", to_float=True)
cbrt = _promoting("cbrt", to_float=True)
exp2 = _promoting("exp2", to_float=True)
tan = _promoting("tan", to_float=True)
sinh = _promoting("sinh", to_float=True)
cosh = _promoting("cosh", to_float=True)
arcsin = _promoting("asin", to_float=True)
arccos = _promoting("acos", to_float=True)
arctan = _promoting("atan", to_float=True)
arctan2 = _promoting("atan2", to_float=True)
arcsinh = _promoting("asinh", to_float=True)
arccosh = _promoting("acosh", to_float=True)
arctanh = _promoting("atanh", to_float=True)
nextafter = _promoting("nextafter", to_float=True)


def absolute(x: Any) -> TensorView:
    (x,) = promote("abs", [x])
    return apply("abs", x) if x.dtype in OPERATIONS["abs"].accepts + COMPLEX else x


def where(condition: Any, x: Any, y: Any) -> TensorView:
    (condition,) = promote("where", [condition])
    return apply("select", convert(condition, BOOL), *promote("where", [x, y]))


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
    if isinstance(y, int | np.integer) and isinstance(x, TensorView | Scalar):
        (x,) = promote("power", [x])
        if y < 0 and x.dtype not in FLOATS + COMPLEX:
            raise FusionError(f"{x.signature} cannot be raised to the negative power {y}")
        return integer_power(convert(x, I32) if x.dtype == BOOL else x, int(y))
    return apply("pow", *promote("power", [x, y]))
