"""Rewrites that let reductions over data too large for the cache share one pass over it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from fusedsl.ir.base import Expr
from fusedsl.ir.dtypes import F32, F64
from fusedsl.ir.fusion import Fusion
from fusedsl.ir.monoids import Plain, Welford
from fusedsl.ir.mutator import rewrite
from fusedsl.ir.nodes import ElementwiseOp, Literal, ReductionOp, ViewOp
from fusedsl.ir.tensor import TensorView, define, redefine
from fusedsl.ir.views import Broadcast
from fusedsl.ops.elementwise import apply
from fusedsl.ops.reductions import reduce
from fusedsl.ops.views import broadcast_in_dim
from fusedsl.passes.simplify import literal_of

MOST_TERMS = 8


def _leaves_cache(expr: ReductionOp, cache_bytes: int) -> bool:
    """Whether the first element has left the cache by the time that the last one is absorbed."""
    x = expr.inputs[0]
    return math.prod(x.sizes[min(expr.axes) :]) * x.dtype.itemsize > cache_bytes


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

    def rule(expr: Expr, inputs: Sequence[TensorView]) -> Sequence[TensorView]:
        if isinstance(expr, ReductionOp) and _is_sum(expr) and _leaves_cache(expr, cache_bytes):
            x = _deviating(inputs[0], expr.axes)
            if x is not None:
                return define(ReductionOp((x,), Welford(x.dtype), expr.axes))
        return redefine(expr, inputs)

    return rewrite(fusion, rule)


def _deviating(squares: TensorView, axes: tuple[int, ...]) -> TensorView | None:
    """x, if `squares` is `(x - mean(x, axes)) ** 2`."""
    factors = _operands(squares, "mul")
    if not factors or factors[0] is not factors[1] or not (sides := _operands(factors[0], "sub")):
        return None
    for x, centre in (sides, sides[::-1]):
        mean = _invariant(centre, axes)
        if mean is not None and (quotient := _operands(mean, "div")):
            total, count = quotient[0].definition, Literal.of(x.size // mean.size, x.dtype)
            is_total = isinstance(total, ReductionOp) and _is_sum(total) and total.axes == axes
            if is_total and total.inputs[0] is x and literal_of(quotient[1]) == count:  # type: ignore[union-attr]
                return x
    return None


class _Term(NamedTuple):
    """The sum of `summand`, with each (operation, operands) of `scalings` applied in turn."""

    summand: TensorView
    scalings: tuple[tuple[str, tuple[TensorView, ...]], ...] = ()

    def scaled(self, operation: str, *operands: TensorView) -> "_Term":
        return _Term(self.summand, (*self.scalings, (operation, operands)))


def hoist_factors(fusion: Fusion, cache_bytes: int) -> Fusion:
    """`sum(f * x)` is `f * sum(x)`, which need not wait for the sums that `f` is made from."""
    return rewrite(fusion, _Hoisting(cache_bytes).rebuild)


class _Hoisting:
    def __init__(self, cache_bytes: int) -> None:
        self.cache_bytes = cache_bytes
        self._passes: dict[TensorView, int] = {}  # over large data, before a tensor is known
        # Scaling by a maximum guards a sum against overflow, and has to stay inside it.
        self._from_extremum: set[TensorView] = set()

    def rebuild(self, expr: Expr, inputs: Sequence[TensorView]) -> Sequence[TensorView]:
        is_large = isinstance(expr, ReductionOp) and _leaves_cache(expr, self.cache_bytes)
        passes = max((self._passes.get(x, 0) for x in inputs), default=0)
        terms = None
        if isinstance(expr, ReductionOp) and is_large and passes and _is_sum(expr):
            terms = self._terms(inputs[0], expr.axes, passes, MOST_TERMS)
        if terms and isinstance(expr, ReductionOp):
            results: Sequence[TensorView] = [self._total(terms, expr.axes)]
        else:
            results, passes = redefine(expr, inputs), passes + is_large
        self._passes.update(dict.fromkeys(results, passes))
        if (expr.label in ("max", "min") and is_large) or not self._from_extremum.isdisjoint(
            inputs
        ):
            self._from_extremum.update(results)
        return results

    def _terms(
        self, x: TensorView, axes: Sequence[int], passes: int, depth: int
    ) -> list[_Term] | None:
        """`x` as terms whose summands are known in fewer than `passes` passes, if it can be.

        A late value may only scale. One that is added, as a mean is subtracted, prevents
        cancellation and must stay where it is.
        """
        if self._passes.get(x, 0) < passes:
            return [_Term(x)]
        expr = x.definition
        if not isinstance(expr, ElementwiseOp) or not depth or x in self._from_extremum:
            return None

        def terms_of(operand: TensorView) -> list[_Term] | None:
            return self._terms(operand, axes, passes, depth - 1)

        match expr.operation, expr.inputs:
            case "neg", (a,) if terms := terms_of(a):
                return [term.scaled("neg") for term in terms]
            case "add" | "sub", (a, b) if (left := terms_of(a)) and (right := terms_of(b)):
                if any(_invariant(term.summand, axes) is not None for term in left + right):
                    return None
                return left + [t.scaled("neg") if expr.operation == "sub" else t for t in right]
            case "mul" | "div", (a, b):
                for varying, factor in [(a, b), (b, a)][: 2 if expr.operation == "mul" else 1]:
                    if (small := _invariant(factor, axes)) is not None and (
                        terms := terms_of(varying)
                    ):
                        return [term.scaled(expr.operation, small) for term in terms]
                    if self._passes.get(factor, 0) < passes and (terms := terms_of(varying)):
                        return [
                            t._replace(summand=apply(expr.operation, t.summand, factor))
                            for t in terms
                        ]
        return None

    @staticmethod
    def _total(terms: Sequence[_Term], axes: tuple[int, ...]) -> TensorView:
        total = None
        for term in terms:
            value = reduce("add", term.summand, axes)
            for operation, operands in term.scalings:
                value = apply(operation, value, *operands)
            total = value if total is None else total + value
        assert total is not None
        return total
