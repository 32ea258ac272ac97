"""Specializing a Fusion for one call: extents become integers, and scalars become constants."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from fusedsl.errors import FusionError
from fusedsl.ir.control_flow import RegionOp
from fusedsl.ir.declarations import alias_fault
from fusedsl.ir.dtypes import ALL, BOOL, F64, FLOATS, NUMBERS, U32
from fusedsl.ir.edit.attributes import with_counterparts
from fusedsl.ir.edit.cloner import Copier
from fusedsl.ir.extent import KINDS, Scalar, kind_of, value_of
from fusedsl.ir.fusion import Assumption, Expr, Fusion, describe
from fusedsl.ir.nodes import ElementwiseOp, ExtentOp, FullOp, IotaOp, Literal, ReductionOp, ViewOp
from fusedsl.ir.tensor import TensorView
from fusedsl.ir.value_ranges import Range, result_range
from fusedsl.ir.verifier import fault_of
from fusedsl.ir.views import Broadcast, Copy
from fusedsl.ops.creation import check_fits
from fusedsl.ops.random import MOST_DRAWS

Bound = dict[Scalar, Any]

_TESTS: dict[str, Any] = {
    "positive": lambda value: value > 0,
    "non_negative": lambda value: value >= 0,
    "equal": operator.eq,
}


def bind(fusion: Fusion, arguments: Sequence[Any]) -> Bound:
    """Return the value of each scalar at a call, and check the shapes and the assumptions.

    An argument is a shape, or has one. A scalar is bound only if it is a Python number.
    """
    if len(arguments) != len(fusion.inputs):
        count = len(fusion.inputs)
        raise FusionError(f"{fusion.name} takes {count} arguments, not {len(arguments)}")
    shapes = [tuple(x) if isinstance(x, tuple | list) else np.shape(x) for x in arguments]
    given = dict(zip(fusion.inputs, arguments, strict=True))
    bound: Bound = {}
    for scalar in fusion.container.of(Scalar):
        if scalar.source is not None and kind_of(given[scalar.source]) in KINDS:
            bound[scalar] = _number(fusion, scalar, given[scalar.source])
    for tensor, shape in zip(fusion.inputs, shapes, strict=True):
        if len(shape) != tensor.ndim:
            raise FusionError(f"{tensor.signature} of {fusion.name} cannot have the shape {shape}")
        for extent, size in zip(tensor.shape, shape, strict=True):
            if isinstance(extent, Scalar) and extent.formula is None and extent.source is None:
                bound.setdefault(extent, size)
    for number, (tensor, shape) in enumerate(zip(fusion.inputs, shapes, strict=True)):
        if (expected := known(tensor.shape, bound)) != shape:
            raise FusionError(
                f"argument {number} of {fusion.name} has shape {shape}, not {expected}"
            )
    for assumption in fusion.assumptions:
        _check(fusion, assumption, bound)
    return bound


def _check(fusion: Fusion, assumption: Assumption, bound: Bound) -> None:
    """Check an assumption. One about an array or a traced scalar is taken on trust."""
    try:
        values = [value_of(value, bound) for value in assumption.values]
    except (KeyError, ArithmeticError):
        return
    if None not in map(kind_of, values) and not _TESTS[assumption.kind](*values):
        found = " and ".join(map(str, values))
        raise FusionError(f"{fusion.name} assumes that {assumption}, but got {found}")


def _number(fusion: Fusion, scalar: Scalar, value: Any) -> Any:
    if KINDS.index(kind_of(value)) > KINDS.index(scalar.kind):  # type: ignore[arg-type]
        raise FusionError(f"{scalar} of {fusion.name} is {value!r}, not {scalar.kind.__name__}")
    return scalar.kind(value)


def known(numbers: Sequence[Any], bound: Bound) -> tuple[Any, ...]:
    try:
        return tuple(value_of(number, bound) for number in numbers)
    except KeyError as error:
        scalar = error.args[0]
        cure = "pass it as a Python int" if scalar.source is not None else "no input has it"
        raise FusionError(f"the extent {scalar} is not known at the call: {cure}") from None
    except ZeroDivisionError:
        raise FusionError(f"at these shapes, {list(numbers)} divides by zero") from None
    except OverflowError:
        raise FusionError(f"at these arguments, {list(numbers)} overflows") from None


def specialize(fusion: Fusion, arguments: Sequence[Any]) -> Fusion:
    """Return `fusion` for these arrays or shapes, with its tensors' names and no schedule.

    What the assumptions decide is simplified here, since JAX's operations cannot carry them.
    """
    specializer = _Specializer(fusion, arguments)
    for tensor in fusion.inputs:
        specializer.copy_input(tensor)
    specializer.assume(fusion.inputs)
    for expr in fusion.exprs():
        try:
            specializer.specialize(expr)
        except FusionError as error:
            raise FusionError(f"{describe(expr.location)}: {expr.label}: {error}") from None
    result = specializer.finish()
    for output, overwritten in result.aliases.items():
        if fault := alias_fault(result.outputs[output], result.inputs[overwritten]):
            raise FusionError(f"{fusion.name}: {fault}")
    return result


class _Specializer(Copier):
    def __init__(self, fusion: Fusion, arguments: Sequence[Any]) -> None:
        super().__init__(fusion)
        self.bound = bind(fusion, arguments)
        self.ranges = _AssumedRanges(fusion.assumptions)

    def counterpart(self, val: Any) -> Any:
        return known([val], self.bound)[0] if isinstance(val, Scalar) else self.moved[val]

    def assume(self, tensors: Sequence[TensorView]) -> None:
        for tensor in tensors:
            self.ranges.follow(tensor, self.moved[tensor])

    def specialize(self, old: Expr) -> None:
        expr = with_counterparts(old, self.counterpart)
        if isinstance(expr, ExtentOp):
            check_fits(expr.extent, expr.dtype)
            expr = FullOp((), Literal.of(expr.extent, expr.dtype), expr.shape)
        if isinstance(expr, RegionOp):
            bodies = [specialize(body, expr.given_arguments()) for body in expr.bodies]
            expr = expr.with_bodies(bodies, expr.inputs)
        if fault := fault_of(expr) or _late_fault(expr, old):
            raise FusionError(fault)
        expr = self.ranges.simplify(expr)
        self.copy_expr(old, expr)
        self.assume(old.outputs)


def _late_fault(expr: Expr, old: Expr) -> str | None:
    """Return why `expr` would have been refused, had its extents been known when it was built."""
    match expr:
        case ViewOp(inputs=(x,), view=Broadcast(shape=shape, axes=axes)):
            for declared, size, axis in zip(old.inputs[0].shape, x.shape, axes, strict=True):
                if declared != 1 and size != shape[axis]:
                    return f"the extents {size} and {shape[axis]} must be equal"
        case ReductionOp(inputs=(x, *_), monoid=monoid, axes=axes) if monoid.needs_an_element:
            if any(x.shape[axis] == 0 for axis in axes):
                return f"an empty axis of {x.signature} has no extremum"
        case IotaOp(shape=(int() as count,), dtype=dtype) if dtype == U32 and count > MOST_DRAWS:
            return f"uint32 counts, and one key gives, {MOST_DRAWS:,} numbers at most"
    return None


class _AssumedRanges:
    """Follows assumptions through a copy of a Fusion, one expression at a time.

    assume_non_negative(x);  abs(x + 1), x < 0   ->   x + 1, False
    """

    def __init__(self, assumptions: Iterable[Assumption]) -> None:
        self._least: dict[TensorView, float] = {}  # of the original's tensors
        self._ranges: dict[TensorView, Range] = {}  # of the copy's
        self._from_assumed: set[TensorView] = set()  # only these may lose the sign of a zero
        for kind, (value, *_) in assumptions:
            tensor = value.source if isinstance(value, Scalar) else value
            if kind != "equal" and isinstance(tensor, TensorView) and tensor.dtype in NUMBERS:
                step = jnp.finfo(tensor.dtype).smallest_subnormal if tensor.dtype in FLOATS else 1
                least = float(step) if kind == "positive" else 0.0
                self._least[tensor] = max(least, self._least.get(tensor, 0.0))

    def follow(self, original: TensorView, copy: TensorView) -> None:
        """Find the range of `copy`, from its operands and from what is assumed of `original`."""
        if not self._least:
            return
        operands = copy.definition.inputs if copy.definition else ()
        ranges = tuple(self._ranges[x] for x in operands)
        match copy.definition:
            case FullOp(literal=literal):
                found = Range.of(literal.value, copy.dtype)
            case ElementwiseOp(operation=operation):
                found = result_range(operation, ranges, copy.dtype)
            case ViewOp():  # its indices count too, which only widens the range
                lows, highs, nans = zip(*ranges, strict=True)
                found = Range(min(lows), max(highs), any(nans))
            case _:
                found = Range.any(copy.dtype if copy.dtype in ALL else F64)
        if original in self._least:
            found = Range(self._least[original], Range.any(copy.dtype).high)
        if original in self._least or not self._from_assumed.isdisjoint(operands):
            self._from_assumed.add(copy)
        self._ranges[copy] = found

    def simplify(self, expr: Expr) -> Expr:
        """Return `expr`, or a simpler expression with its result. Neither is in a Fusion yet."""
        if not isinstance(expr, ElementwiseOp) or self._from_assumed.isdisjoint(expr.inputs):
            return expr
        ranges = tuple(self._ranges[x] for x in expr.inputs)
        if any(x.may_be_nan for x in ranges):
            return expr
        result = result_range(expr.operation, ranges, expr.dtype)
        has_zero = any(x.is_only(0) for x in ranges)
        is_sign_test = expr.operation == "sign" or (expr.dtype == BOOL and has_zero)
        match expr.operation, ranges:
            case "abs", [x] if x.low >= 0:
                return ViewOp(expr.inputs, Copy())
            case "max" | "min", [a, b] if a.low >= 0 >= b.high or b.low >= 0 >= a.high:
                smaller, larger = expr.inputs[::-1] if a.low >= 0 >= b.high else expr.inputs
                return ViewOp((larger if expr.operation == "max" else smaller,), Copy())
            case _ if result.low == result.high and is_sign_test:
                return FullOp((), Literal.of(result.low, expr.dtype), expr.inputs[0].shape)
        return expr
