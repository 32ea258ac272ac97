"""Finds arrays of pairs, such as `x[:, None] - y`, which dwarf all that they are computed from."""

from collections.abc import Iterable

from fusedsl.ir.base import Expr
from fusedsl.ir.nodes import ElementwiseOp, FullOp, IotaOp, ViewOp
from fusedsl.ir.products import is_recomputed
from fusedsl.ir.tensor import TensorView
from fusedsl.ir.views import Broadcast, Reshape, Transpose

LEAST_PAIRS = 2**12  # elements
LEAST_GROWTH = 4  # times the size of the largest source
MOST_FEATURES = 128  # terms that are summed for each pair, in all of its nested sums together


def is_in_step(expr: Expr | None) -> bool:
    """Tells whether each element of the result needs just one element of each operand."""
    if isinstance(expr, ViewOp):
        return isinstance(expr.view, Broadcast | Reshape | Transpose)
    return isinstance(expr, ElementwiseOp)


class Sources:
    """Knows for each tensor the size of the largest array from which it can be made again."""

    def __init__(self, exprs: Iterable[Expr]) -> None:
        self._largest: dict[TensorView, int] = {}
        for expr in exprs:
            if is_in_step(expr) or is_recomputed(expr) or isinstance(expr, FullOp | IotaOp):
                self._largest[expr.output] = max(map(self._size_behind, expr.inputs), default=0)

    def are_dwarfed_by(self, tensor: TensorView) -> bool:
        """Tells whether the sources of `tensor` are small beside it."""
        return tensor.size >= max(LEAST_GROWTH * self._size_behind(tensor), LEAST_PAIRS)

    def _size_behind(self, tensor: TensorView) -> int:
        return self._largest.get(tensor, tensor.size)
