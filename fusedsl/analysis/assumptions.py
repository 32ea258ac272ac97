"""Simplifies what the user's assumptions about signs decide.

assume_non_negative(x);  abs(x + 1), x < 0   ->   x + 1, False
"""

from collections.abc import Iterable

import jax.numpy as jnp

from fusedsl.ir.dtypes import ALL, BOOL, F64, FLOATS, NUMBERS
from fusedsl.ir.extent import Scalar
from fusedsl.ir.fusion import Assumption, Expr
from fusedsl.ir.nodes import ElementwiseOp, FullOp, Literal, ViewOp
from fusedsl.ir.tensor import TensorView
from fusedsl.ir.value_ranges import Range, result_range
from fusedsl.ir.views import Copy


class AssumedRanges:
    """Follows assumptions through a copy of a Fusion, one expression at a time."""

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
