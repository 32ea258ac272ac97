"""Reductions, with jax.numpy's names, arguments and result types."""

from fusedsl.errors import FusionError
from fusedsl.ir.dtypes import BOOL, FLOATS, UNSIGNED, widened
from fusedsl.ir.extent import product
from fusedsl.ir.monoids import Plain
from fusedsl.ir.nodes import ReductionOp
from fusedsl.ir.tensor import TensorView, define
from fusedsl.ops.checks import Axes, as_axes, as_dtype, as_tensor
from fusedsl.ops.elementwise import apply, convert, inexact
from fusedsl.ops.views import expand_dims


def reduce(operation: str, x: TensorView, axis: Axes, keepdims: bool = False) -> TensorView:
    """Combine with an associative row of the operation table, in the type of `x`."""
    axes = tuple(sorted(as_axes(axis, x.ndim)))
    result = define(ReductionOp((x,), Plain(operation, x.dtype), axes))[0]
    return expand_dims(result, axes) if keepdims else result


def _summable(x: TensorView) -> TensorView:
    """Booleans and narrow integers become the default integer type."""
    wide = as_dtype("uint64" if x.dtype in UNSIGNED else "int64")
    return x if x.dtype in FLOATS else convert(x, wide)


def _not_empty(name: str, x: TensorView, axis: Axes) -> TensorView:
    if 0 in [x.shape[place] for place in as_axes(axis, as_tensor(x, name).ndim)]:
        raise FusionError(f"{name} over an empty axis of {x.signature} has no value")
    return x


def sum_(x: TensorView, axis: Axes = None, *, keepdims: bool = False) -> TensorView:
    return reduce("add", _summable(as_tensor(x, "sum")), axis, keepdims)


def prod(x: TensorView, axis: Axes = None, *, keepdims: bool = False) -> TensorView:
    return reduce("mul", _summable(as_tensor(x, "prod")), axis, keepdims)


def max_(x: TensorView, axis: Axes = None, *, keepdims: bool = False) -> TensorView:
    return reduce("max", _not_empty("max", x, axis), axis, keepdims)


def min_(x: TensorView, axis: Axes = None, *, keepdims: bool = False) -> TensorView:
    return reduce("min", _not_empty("min", x, axis), axis, keepdims)


def any_(x: TensorView, axis: Axes = None, *, keepdims: bool = False) -> TensorView:
    return reduce("or", convert(as_tensor(x, "any"), BOOL), axis, keepdims)


def all_(x: TensorView, axis: Axes = None, *, keepdims: bool = False) -> TensorView:
    return reduce("and", convert(as_tensor(x, "all"), BOOL), axis, keepdims)


def mean(x: TensorView, axis: Axes = None, *, keepdims: bool = False) -> TensorView:
    dtype = inexact(as_tensor(x, "mean").dtype)
    count = product(x.shape[place] for place in as_axes(axis, x.ndim))
    total = reduce("add", convert(x, widened(dtype)), axis, keepdims)
    return convert(apply("div", total, count), dtype)


def var(x: TensorView, axis: Axes = None, *, keepdims: bool = False) -> TensorView:
    dtype = inexact(as_tensor(x, "var").dtype)
    wide = convert(x, widened(dtype))
    deviation = apply("sub", wide, mean(wide, axis, keepdims=True))
    return convert(mean(apply("mul", deviation, deviation), axis, keepdims=keepdims), dtype)
