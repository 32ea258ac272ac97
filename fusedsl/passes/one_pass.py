"""Rewrites that let reductions over data too large for the cache share one pass over it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from fusedsl.ir.base import Expr
from fusedsl.ir.dtypes import F32, F64
from fusedsl.ir.folding import exact_reciprocal
from fusedsl.ir.fusion import Fusion
from fusedsl.ir.monoids import Plain, Welford
from fusedsl.ir.mutator import Mutator
from fusedsl.ir.nodes import ElementwiseOp, Literal, ReductionOp, ViewOp
from fusedsl.ir.tensor import TensorView, define
from fusedsl.ir.views import Broadcast
from fusedsl.ops.elementwise import apply, where
from fusedsl.ops.reductions import reduce
from fusedsl.ops.views import broadcast_in_dim
from fusedsl.passes.simplify import literal_of


def leaves_cache(expr: ReductionOp, cache_bytes: int) -> bool:
    """Whether the first element has left the cache by the time that the last one is absorbed."""
    x = expr.inputs[0]
    return math.prod(x.sizes[min(expr.axes, default=x.ndim) :]) * x.dtype.itemsize > cache_bytes


def _is_sum(expr: Expr | None) -> bool:
    """Not of a half type, whose roundings are too coarse to move."""
    return isinstance(expr, ReductionOp) and expr.monoid in (Plain("add", F32), Plain("add", F64))


def _operands(tensor: TensorView, operation: str) -> Sequence[TensorView]:
    expr = tensor.definition
    return expr.inputs if isinstance(expr, ElementwiseOp) and expr.operation == operation else ()


def _invariant(tensor: TensorView, axes: Sequence[int]) -> TensorView | None:
    """`tensor` without `axes`, if it is a broadcast along all of them."""
    match tensor.definition:
        case ViewOp(inputs=(core,), view=Broadcast(axes=own)) if set(own).isdisjoint(axes):
            kept = [axis for axis in range(tensor.ndim) if axis not in axes]
            shape = tuple(tensor.shape[axis] for axis in kept)
            return broadcast_in_dim(core, shape, [kept.index(axis) for axis in own])
    return None


def use_welford(fusion: Fusion, cache_bytes: int) -> Fusion:
    """A sum of squared deviations from the mean need not wait for the mean."""
    return _UseWelford(cache_bytes)(fusion)


@dataclass
class _UseWelford(Mutator):
    cache_bytes: int

    def visit_ReductionOp(self, expr: ReductionOp) -> TensorView | None:
        is_long_sum = _is_sum(expr) and leaves_cache(expr, self.cache_bytes)
        if not is_long_sum or (found := _deviating(expr.inputs[0], expr.axes)) is None:
            return None
        x, mean = found
        squares = define(ReductionOp((x,), Welford(x.dtype), expr.axes))[0]
        # The user's mean may overflow, and every deviation with it. Welford's does not.
        return where(apply("is_finite", mean), squares, squares + apply("abs", mean))


def _deviating(squares: TensorView, axes: tuple[int, ...]) -> tuple[TensorView, TensorView] | None:
    """Return x and its mean, if `squares` is `(x - mean(x, axes)) ** 2`."""
    factors = _operands(squares, "mul")
    if not factors or factors[0] is not factors[1] or not (sides := _operands(factors[0], "sub")):
        return None
    for x, centre in (sides, sides[::-1]):
        mean = _invariant(centre, axes)
        if mean is not None and _is_mean_of(x, mean, axes):
            return x, mean
    return None


def _is_mean_of(x: TensorView, mean: TensorView, axes: tuple[int, ...]) -> bool:
    count = Literal.of(x.size // mean.size, x.dtype)
    for operation, constant in (("div", count), ("mul", exact_reciprocal(count))):
        if (operands := _operands(mean, operation)) and constant is not None:
            total = operands[0].definition
            if isinstance(total, ReductionOp) and _is_sum(total) and total.axes == axes:
                return total.inputs[0] is x and literal_of(operands[1]) == constant
    return False


def hoist_factors(fusion: Fusion, cache_bytes: int) -> Fusion:
    """`sum(f * x)` is `f * sum(x)`, which need not wait for the sums that `f` is made from.

    Nothing more is rearranged: splitting a sum of differences could cancel, and regrouping a
    product could overflow.
    """
    return _Hoisting(cache_bytes)(fusion)


Scaling = tuple[str, *tuple[TensorView, ...]]  # an operation and its operands after the first


class _Hoisting(Mutator):
    def __init__(self, cache_bytes: int) -> None:
        self.cache_bytes = cache_bytes
        self._passes: dict[TensorView, int] = {}  # over large data, before a tensor is known
        # Scaling by a maximum guards a sum against overflow, and has to stay inside it.
        self._from_extremum: set[TensorView] = set()

    def visit_Expr(self, expr: Expr) -> Sequence[TensorView]:
        inputs = expr.inputs
        is_large = isinstance(expr, ReductionOp) and leaves_cache(expr, self.cache_bytes)
        passes = max((self._passes.get(x, 0) for x in inputs), default=0)
        is_guarded = not self._from_extremum.isdisjoint(inputs)
        hoisted = None
        if (
            isinstance(expr, ReductionOp)
            and is_large
            and passes
            and _is_sum(expr)
            and not is_guarded
        ):
            hoisted = self._hoisted(inputs[0], expr.axes, passes)
        results = expr.outputs if hoisted is None else [hoisted]
        self._passes.update(dict.fromkeys(results, passes + (is_large and hoisted is None)))
        if is_guarded or (is_large and expr.label in ("max", "min", "rescaled_sum")):
            self._from_extremum.update(results)
        return results

    def _hoisted(self, x: TensorView, axes: tuple[int, ...], passes: int) -> TensorView | None:
        scalings: list[Scaling] = []
        while self._passes.get(x, 0) >= passes:
            if (step := _unscaled(x, axes)) is None:
                return None
            x = step[0]
            scalings.insert(0, step[1])

        def scaled(operation: str, terms: TensorView = x) -> TensorView:
            value = reduce(operation, terms, axes)
            for name, *operands in scalings:
                value = apply(name, value, *operands)
            return value

        # If a term is infinite or NaN, so is that of an extremum, and those two decide the sum.
        low, high = scaled("min"), scaled("max")
        # Only the factor may have kept the sum finite. That of shrunken terms cannot overflow.
        total, room = scaled("add"), 2.0 ** (x.size // low.size).bit_length()
        total = where(apply("is_finite", total), total, scaled("add", x * (1 / room)) * room)
        return where(apply("is_finite", low) & apply("is_finite", high), total, low + high)


def _unscaled(x: TensorView, axes: Sequence[int]) -> tuple[TensorView, Scaling] | None:
    if operands := _operands(x, "neg"):
        return operands[0], ("neg",)
    for operation, order in (("mul", 1), ("mul", -1), ("div", 1)):
        operands = _operands(x, operation)[::order]
        if operands and (factor := _invariant(operands[1], axes)) is not None:
            return operands[0], (operation, factor)
    return None
