"""Reductions and matmul, with jax.numpy's names, arguments and result types."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from fusedsl.errors import FusionError
from fusedsl.ir.dtypes import BOOL, COMPLEX, FLOATS, UNSIGNED, DType, widened
from fusedsl.ir.extent import Extent, combine, may_equal, may_match
from fusedsl.ir.monoids import ArgExtremum, BinaryReduction, Grouped, Monoid, Welford
from fusedsl.ir.nodes import ReductionOp
from fusedsl.ir.tensor import TensorView, define
from fusedsl.ops.checks import Axes, as_axes, as_axis, as_dtype, as_extent, as_tensor
from fusedsl.ops.creation import iota
from fusedsl.ops.elementwise import apply, convert, inexact_type, result_type
from fusedsl.ops.views import broadcast_in_dim, expand_dims, from_parts, parts, reshape

# The reductions of jax.numpy that apply one row of the operation table.
_ROWS = {"sum": "add", "prod": "mul", "max": "max", "min": "min", "any": "or", "all": "and"}


def reduce(operation: str, x: TensorView, axis: Axes, keepdims: bool = False) -> TensorView:
    """Reduce with an associative row of the operation table, in the type of `x`."""
    if x.dtype in COMPLEX:
        if operation != "add":
            raise FusionError(f"{BinaryReduction(operation, x.dtype).name} does not take {x.dtype}")
        return from_parts(*(reduce(operation, part, axis, keepdims) for part in parts(x)))
    return _reduce_by_monoid(BinaryReduction(operation, x.dtype), [x], axis, keepdims)[0]


def _reduce_by_monoid(
    monoid: Monoid, operands: Sequence[TensorView], axis: Axes, keepdims: bool
) -> list[TensorView]:
    axes = tuple(sorted(as_axes(axis, operands[0].ndim)))
    results = define(ReductionOp(tuple(operands), monoid, axes))
    return [expand_dims(result, axes) if keepdims else result for result in results]


def binary_reduction(name: str) -> Callable[..., TensorView]:
    """Make the jax.numpy function for one of `_ROWS`."""

    def function(x: TensorView, axis: Axes = None, *, keepdims: bool = False) -> TensorView:
        return reduce(_ROWS[name], _operand_for(name, as_tensor(x, name), axis), axis, keepdims)

    function.__name__ = function.__qualname__ = name
    return function


def _operand_for(name: str, x: TensorView, axis: Axes) -> TensorView:
    """Check and convert `x` as jax.numpy does before the reduction `name`."""
    if name in ("max", "min"):
        return _require_elements(name, x, axis)
    if name in ("any", "all"):
        return convert(x, BOOL)
    default_integer = as_dtype("uint64" if x.dtype in UNSIGNED else "int64")
    return x if x.dtype in FLOATS + COMPLEX else convert(x, default_integer)


def _as_wide_float(x: TensorView) -> TensorView:
    return convert(x, widened(inexact_type(x.dtype)))


def _count(x: TensorView, axis: Axes) -> Extent:
    return math.prod(x.shape[a] for a in as_axes(axis, x.ndim))


def _require_elements(name: str, x: TensorView, axis: Axes) -> TensorView:
    if _count(as_tensor(x, name), axis) == 0:
        raise FusionError(f"{name} over an empty axis of {x.signature} has no value")
    return x


def _require_real(name: str, x: TensorView) -> TensorView:
    if as_tensor(x, name).dtype in COMPLEX:
        raise FusionError(f"{name} does not take {x.dtype}")
    return x


def mean(x: TensorView, axis: Axes = None, *, keepdims: bool = False) -> TensorView:
    total = reduce("add", _as_wide_float(as_tensor(x, "mean")), axis, keepdims)
    return _divide(total, _count(x, axis), x)


def _divide(total: TensorView, count: Any, x: TensorView) -> TensorView:
    return convert(apply("div", total, count), inexact_type(x.dtype))


def var(x: TensorView, axis: Axes = None, *, ddof: int = 0, keepdims: bool = False) -> TensorView:
    if as_tensor(x, "var").dtype in COMPLEX:
        return apply("add", *(var(part, axis, ddof=ddof, keepdims=keepdims) for part in parts(x)))
    wide = _as_wide_float(x)
    deviation = wide - mean(wide, axis, keepdims=True)
    squares = reduce("add", deviation * deviation, axis, keepdims)
    if ddof == 0:
        return _divide(squares, _count(x, axis), x)
    freedom = combine("max", _count(x, axis) - as_extent(ddof), 0)
    # With no degree of freedom this is 0 / 0, which is NaN as in JAX.
    return _divide(apply("mul", squares, combine("min", freedom, 1)), freedom, x)


def arg_extremum(operation: str, x: TensorView, axis: int, dtype: DType) -> TensorView:
    """Return the position of the first "max" or "min" along `axis`."""
    operands = [x, iota(x.shape, axis, dtype)]
    return _reduce_by_monoid(ArgExtremum(operation, x.dtype, dtype), operands, axis, False)[0]


def arg_reduction(operation: str) -> Callable[..., TensorView]:
    """Make `argmax` or `argmin` of jax.numpy."""
    name = f"arg{operation}"

    def function(x: TensorView, axis: int | None = None, *, keepdims: bool = False) -> TensorView:
        x = _require_elements(name, _require_real(name, x), axis)
        line, along = (reshape(x, -1), 0) if axis is None else (x, as_axis(axis, x.ndim))
        found = arg_extremum(operation, line, along, as_dtype(int))
        return expand_dims(found, as_axes(axis, x.ndim)) if keepdims else found

    function.__name__ = function.__qualname__ = name
    return function


class _Member(NamedTuple):
    """One reduction of a group: monoids over one operand, and what becomes of their results."""

    monoids: list[Monoid]
    operand: TensorView
    finish: Callable[..., Any] = lambda result: result


def _member(name: str, x: TensorView, axis: Axes) -> _Member:
    if name in _ROWS:
        operand = _operand_for(name, x, axis)
        return _Member([BinaryReduction(_ROWS[name], operand.dtype)], operand)

    def average(total: TensorView) -> TensorView:
        return _divide(total, _count(x, axis), x)

    wide = _as_wide_float(x)
    total = BinaryReduction("add", wide.dtype)
    if name == "mean":
        return _Member([total], wide, average)
    return _Member([total, Welford(wide.dtype)], wide, lambda *sums: tuple(map(average, sums)))


def grouped(
    reductions: Sequence[tuple[str, TensorView]], axis: Axes = None, *, keepdims: bool = False
) -> tuple[Any, ...]:
    """Reduce several tensors of one shape in one expression: `[("sum", x), ("max", y)]`."""
    names = [*_ROWS, "mean", "welford"]
    is_list = isinstance(reductions, list | tuple) and len(reductions) > 0
    if not (is_list and all(_is_pair(x) and x[0] in names for x in reductions)):
        raise FusionError(f"grouped takes a list of (name, tensor), with names in {names}")
    members = [_member(name, _require_real(name, x), axis) for name, x in reductions]
    shape = members[0].operand.shape
    for other in (member.operand for member in members):
        if not may_match(other.shape, shape):
            raise FusionError(f"grouped: the shapes {list(shape)} and {list(other.shape)} differ")
    monoid = Grouped(tuple(monoid for member in members for monoid in member.monoids))
    operands = [member.operand for member in members for _ in member.monoids]
    results = iter(_reduce_by_monoid(monoid, operands, axis, keepdims))
    return tuple(member.finish(*(next(results) for _ in member.monoids)) for member in members)


def _is_pair(given: Any) -> bool:
    return isinstance(given, Sequence) and len(given) == 2 and isinstance(given[0], str)


def welford(
    x: TensorView, axis: Axes = None, *, keepdims: bool = False
) -> tuple[TensorView, TensorView]:
    """Return the mean and the variance, computed by one reduction."""
    return grouped([("welford", x)], axis, keepdims=keepdims)[0]


def matmul(a: TensorView, b: TensorView, *, preferred_element_type: Any = None) -> TensorView:
    """Multiply and sum in the result's type, or in float32 if that type has 16 bits."""
    a, b = as_tensor(a, "matmul"), as_tensor(b, "matmul")
    summed = max(b.ndim - 2, 0)
    if not (a.ndim and b.ndim and may_equal(a.shape[-1], b.shape[summed])):
        raise FusionError(f"matmul: {a.signature} cannot be multiplied by {b.signature}")
    dtype = result_type("matmul", [a, b])
    dtype = dtype if preferred_element_type is None else as_dtype(preferred_element_type)
    if isinstance(a.shape[-1], int):  # so that a length of 1 is checked, and not stretched
        b = _with_extent(b, summed, a.shape[-1])
    else:
        a = _with_extent(a, a.ndim - 1, b.shape[summed])
    left, right = (convert(convert(x, dtype), widened(dtype)) for x in (a, b))
    if b.ndim > 1:
        left = expand_dims(left, -1)
        right = expand_dims(right, -3) if a.ndim > 1 else right
    total = reduce("or" if dtype == BOOL else "add", left * right, -2 if b.ndim > 1 else -1)
    return convert(total, dtype)


def _with_extent(x: TensorView, axis: int, extent: Any) -> TensorView:
    return broadcast_in_dim(x, (*x.shape[:axis], extent, *x.shape[axis + 1 :]), range(x.ndim))
