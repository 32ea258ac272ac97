"""Reductions, with jax.numpy's names, arguments and result types."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from fusedsl.errors import FusionError
from fusedsl.ir.dtypes import BOOL, COMPLEX, FLOATS, UNSIGNED, widened
from fusedsl.ir.extent import Extent, combine, may_equal, product
from fusedsl.ir.monoids import Grouped, Monoid, Plain, Position, Welford
from fusedsl.ir.nodes import ReductionOp
from fusedsl.ir.tensor import TensorView, define
from fusedsl.ops.checks import Axes, as_axes, as_axis, as_dtype, as_extent, as_tensor
from fusedsl.ops.creation import iota
from fusedsl.ops.elementwise import apply, convert, inexact
from fusedsl.ops.parts import joined, parts
from fusedsl.ops.views import expand_dims, reshape


def reduce(operation: str, x: TensorView, axis: Axes, keepdims: bool = False) -> TensorView:
    """Combine with an associative row of the operation table, in the type of `x`."""
    if x.dtype in COMPLEX:
        if operation != "add":
            raise FusionError(f"{Plain(operation, x.dtype).name} does not take {x.dtype}")
        return joined(*(reduce(operation, part, axis, keepdims) for part in parts(x)))
    return _reduced(Plain(operation, x.dtype), [x], axis, keepdims)[0]


def _reduced(
    monoid: Monoid, operands: Sequence[TensorView], axis: Axes, keepdims: bool
) -> list[TensorView]:
    axes = tuple(sorted(as_axes(axis, operands[0].ndim)))
    results = define(ReductionOp(tuple(operands), monoid, axes))
    return [expand_dims(result, axes) if keepdims else result for result in results]


def _summable(x: TensorView) -> TensorView:
    """Booleans and narrow integers become the default integer type."""
    wide = as_dtype("uint64" if x.dtype in UNSIGNED else "int64")
    return x if x.dtype in FLOATS + COMPLEX else convert(x, wide)


def _wide(x: TensorView) -> TensorView:
    return convert(x, widened(inexact(x.dtype)))


def _count(x: TensorView, axis: Axes) -> Extent:
    return product(x.shape[place] for place in as_axes(axis, x.ndim))


def _not_empty(name: str, x: TensorView, axis: Axes) -> TensorView:
    if _count(as_tensor(x, name), axis) == 0:
        raise FusionError(f"{name} over an empty axis of {x.signature} has no value")
    return x


def _real(name: str, x: TensorView) -> TensorView:
    if as_tensor(x, name).dtype in COMPLEX:
        raise FusionError(f"{name} does not take {x.dtype}")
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
    total = reduce("add", _wide(as_tensor(x, "mean")), axis, keepdims)
    return _per(total, _count(x, axis), x)


def _per(total: TensorView, count: Any, x: TensorView) -> TensorView:
    return convert(apply("div", total, count), inexact(x.dtype))


def var(x: TensorView, axis: Axes = None, *, ddof: int = 0, keepdims: bool = False) -> TensorView:
    if as_tensor(x, "var").dtype in COMPLEX:
        return apply("add", *(var(part, axis, ddof=ddof, keepdims=keepdims) for part in parts(x)))
    wide = _wide(x)
    deviation = wide - mean(wide, axis, keepdims=True)
    squares = reduce("add", deviation * deviation, axis, keepdims)
    if ddof == 0:
        return _per(squares, _count(x, axis), x)
    freedom = combine("max", _count(x, axis) - as_extent(ddof), 0)
    return _per(apply("mul", squares, combine("min", freedom, 1)), freedom, x)  # NaN without any


def _position(operation: str, x: TensorView, axis: int | None, keepdims: bool) -> TensorView:
    name, dtype = f"arg{operation}", as_dtype(int)
    x = _not_empty(name, _real(name, x), axis)
    line = reshape(x, -1) if axis is None else x
    along = as_axis(0 if axis is None else axis, line.ndim)
    operands = [line, iota(line.shape, along, dtype)]
    (found,) = _reduced(Position(operation, x.dtype, dtype), operands, along, False)
    return expand_dims(found, as_axes(axis, x.ndim)) if keepdims else found


def argmax(x: TensorView, axis: int | None = None, *, keepdims: bool = False) -> TensorView:
    return _position("max", x, axis, keepdims)


def argmin(x: TensorView, axis: int | None = None, *, keepdims: bool = False) -> TensorView:
    return _position("min", x, axis, keepdims)


class _Member(NamedTuple):
    """One reduction of a group: monoids over one operand, and what becomes of their results."""

    monoids: list[Monoid]
    operand: TensorView
    finish: Callable[..., Any] = lambda result: result


def _plain(operation: str, prepare: Callable[..., Any], x: TensorView, axis: Axes) -> _Member:
    operand = prepare(_not_empty(operation, x, axis) if operation in ("max", "min") else x)
    return _Member([Plain(operation, operand.dtype)], operand)


def _mean(x: TensorView, axis: Axes) -> _Member:
    wide = _wide(x)
    return _Member([Plain("add", wide.dtype)], wide, lambda total: _per(total, _count(x, axis), x))


def _moments(x: TensorView, axis: Axes) -> _Member:
    monoids, wide, per_element = _mean(x, axis)
    return _Member([*monoids, Welford(wide.dtype)], wide, lambda *sums: (*map(per_element, sums),))


_MEMBERS: dict[str, Callable[[TensorView, Axes], _Member]] = {
    "sum": partial(_plain, "add", _summable),
    "prod": partial(_plain, "mul", _summable),
    "max": partial(_plain, "max", lambda x: x),
    "min": partial(_plain, "min", lambda x: x),
    "any": partial(_plain, "or", partial(convert, dtype=BOOL)),
    "all": partial(_plain, "and", partial(convert, dtype=BOOL)),
    "mean": _mean,
    "welford": _moments,
}


def grouped(
    reductions: Sequence[tuple[str, TensorView]], axis: Axes = None, *, keepdims: bool = False
) -> tuple[Any, ...]:
    """Reductions of tensors of one shape, as one expression: `[("sum", x), ("max", y)]`."""
    members = [_member(pair, axis) for pair in (reductions if _is_list(reductions) else [None])]
    shape = members[0].operand.shape
    for other in (member.operand for member in members):
        if other.ndim != len(shape) or not all(map(may_equal, other.shape, shape)):
            raise FusionError(f"grouped: the shapes {list(shape)} and {list(other.shape)} differ")
    monoid = Grouped(tuple(monoid for member in members for monoid in member.monoids))
    operands = [member.operand for member in members for _ in member.monoids]
    results = iter(_reduced(monoid, operands, axis, keepdims))
    return tuple(member.finish(*(next(results) for _ in member.monoids)) for member in members)


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) > 0


def _member(pair: Any, axis: Axes) -> _Member:
    match pair:
        case (str() as name, x) if name in _MEMBERS:
            return _MEMBERS[name](_real(name, x), axis)
    raise FusionError(f"grouped takes a list of (name, tensor), with names in {list(_MEMBERS)}")


def welford(
    x: TensorView, axis: Axes = None, *, keepdims: bool = False
) -> tuple[TensorView, TensorView]:
    """The mean and the variance, as one reduction."""
    return grouped([("welford", x)], axis, keepdims=keepdims)[0]
