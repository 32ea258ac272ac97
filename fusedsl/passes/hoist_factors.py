"""Moves factors out of a sum over data too large for the cache, where that saves a pass over it.

    f = 1 / sum(w);  sum(f * x)     ->     f * sum(x)

The new sum need not wait for the sums that `f` is made from. Nothing more is rearranged: splitting
a sum of differences could cancel, and regrouping a product could overflow.
"""

from collections.abc import Sequence

from fusedsl.ir.fusion import Expr
from fusedsl.ir.nodes import ReductionOp
from fusedsl.ir.tensor import TensorView, operands_of
from fusedsl.ops.elementwise import apply, where
from fusedsl.ops.reductions import reduce
from fusedsl.passes.matching import WIDE_SUMS, leaves_cache, without_axes
from fusedsl.passes.mutator import Mutator

Scaling = tuple[str, *tuple[TensorView, ...]]  # an operation and its operands after the first


class HoistFactors(Mutator):
    def __init__(self, cache_bytes: int) -> None:
        self.cache_bytes = cache_bytes
        self._passes: dict[TensorView, int] = {}  # over large data, before a tensor is known
        # Scaling by a maximum guards a sum against overflow, and has to stay inside it.
        self._from_extremum: set[TensorView] = set()

    def visit_Expr(self, expr: Expr) -> Sequence[TensorView]:
        passes = max((self._passes.get(x, 0) for x in expr.inputs), default=0)
        is_guarded = not self._from_extremum.isdisjoint(expr.inputs)
        if isinstance(expr, ReductionOp) and leaves_cache(expr, self.cache_bytes):
            may_hoist = passes > 0 and expr.monoid in WIDE_SUMS and not is_guarded
            if may_hoist and (total := self._hoist(expr.inputs[0], expr.axes, passes)) is not None:
                self._passes[total] = passes
                return [total]
            passes += 1
            is_guarded |= expr.label in ("max", "min", "rescaled_sum")
        self._passes.update(dict.fromkeys(expr.outputs, passes))
        if is_guarded:
            self._from_extremum.update(expr.outputs)
        return expr.outputs

    def _hoist(self, x: TensorView, axes: tuple[int, ...], passes: int) -> TensorView | None:
        """Return the sum of `x` in a form that takes only so many `passes`, if there is one."""
        scalings: list[Scaling] = []
        while self._passes.get(x, 0) >= passes:
            if (found := _match_scaling(x, axes)) is None:
                return None
            x, scaling = found
            scalings.insert(0, scaling)

        def reduce_and_scale(operation: str, terms: TensorView) -> TensorView:
            value = reduce(operation, terms, axes)
            for name, *operands in scalings:
                value = apply(name, value, *operands)
            return value

        # If a term is infinite or NaN, so is that of an extremum, and those two decide the sum.
        low, high = reduce_and_scale("min", x), reduce_and_scale("max", x)
        # Only the factor may have kept the sum finite. That of shrunken terms cannot overflow.
        total, room = reduce_and_scale("add", x), 2.0 ** (x.size // low.size).bit_length()
        is_finite = apply("is_finite", total)
        total = where(is_finite, total, reduce_and_scale("add", x * (1 / room)) * room)
        return where(apply("is_finite", low) & apply("is_finite", high), total, low + high)


def _match_scaling(x: TensorView, axes: Sequence[int]) -> tuple[TensorView, Scaling] | None:
    """Return y and the scaling, if `x` is `-y`, `y * f` or `y / f` with f constant along `axes`."""
    if operands := operands_of(x, "neg"):
        return operands[0], ("neg",)
    product, quotient = operands_of(x, "mul"), operands_of(x, "div")
    for operation, operands in (("mul", product), ("mul", product[::-1]), ("div", quotient)):
        if operands and (factor := without_axes(operands[1], axes)) is not None:
            return operands[0], (operation, factor)
    return None
