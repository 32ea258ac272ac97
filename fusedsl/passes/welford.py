"""Computes a variance by Welford's algorithm, where its data is too large for the cache.

    sum((x - sum(x) / n) ** 2)     ->     welford(x)

The new reduction does not wait for the mean, so the two share one pass over `x`.
"""

from dataclasses import dataclass

from fusedsl.ir.folding import exact_reciprocal
from fusedsl.ir.monoids import Welford
from fusedsl.ir.nodes import Literal, ReductionOp
from fusedsl.ir.tensor import TensorView, define, literal_of, operands_of
from fusedsl.ops.elementwise import apply, where
from fusedsl.passes.matching import WIDE_SUMS, leaves_cache, without_axes
from fusedsl.passes.mutator import Mutator


@dataclass
class UseWelford(Mutator):
    cache_bytes: int

    def visit_ReductionOp(self, expr: ReductionOp) -> TensorView | None:
        is_long_sum = expr.monoid in WIDE_SUMS and leaves_cache(expr, self.cache_bytes)
        if not is_long_sum or (found := _match_deviations(expr)) is None:
            return None
        x, mean = found
        squares = define(ReductionOp((x,), Welford(x.dtype), expr.axes))[0]
        # The user's mean may overflow, and every deviation with it. Welford's does not.
        return where(apply("is_finite", mean), squares, squares + apply("abs", mean))


def _match_deviations(total: ReductionOp) -> tuple[TensorView, TensorView] | None:
    """Return x and its mean, if `total` sums `(x - mean(x)) ** 2`."""
    match operands_of(total.inputs[0], "mul"):
        case (deviation, again) if deviation is again and (sides := operands_of(deviation, "sub")):
            for x, centre in (sides, reversed(sides)):
                mean = without_axes(centre, total.axes)
                if mean is not None and _is_mean_of(x, mean, total.axes):
                    return x, mean
    return None


def _is_mean_of(x: TensorView, mean: TensorView, axes: tuple[int, ...]) -> bool:
    count = Literal.of(x.size // mean.size, x.dtype)
    for operation, constant in (("div", count), ("mul", exact_reciprocal(count))):
        if (operands := operands_of(mean, operation)) and constant is not None:
            total = operands[0].definition
            if isinstance(total, ReductionOp) and total.monoid in WIDE_SUMS and total.axes == axes:
                return total.inputs[0] is x and literal_of(operands[1]) == constant
    return False
