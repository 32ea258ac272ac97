"""Which axes of a computation must be cut into shards alike. Each such set is a factor.

In `y = flip(x, 1) + v[:, None]`, the rows of `x` and `y` and the one axis of `v` are the factor 0.
A flipped column may lie on another device, so the columns stay whole: `x` and `y` get `(0, None)`.
"""

from collections.abc import Hashable, Iterator

from networkx.utils import UnionFind

from fusedsl.analysis.axis_map import axis_map, long_axes
from fusedsl.ir.fusion import Expr, Fusion
from fusedsl.ir.matmul import Dot
from fusedsl.ir.monoids import BinaryReduction
from fusedsl.ir.nodes import FullOp, IotaOp, ReductionOp, ViewOp
from fusedsl.ir.tensor import TensorView
from fusedsl.ir.views import Broadcast
from fusedsl_primitives import Factors

_WHOLE = "whole"  # the set of all axes that cannot be cut


def factors_of(fusion: Fusion) -> dict[TensorView, Factors]:
    """Return each tensor's factors. One that would cut a tensor along two axes stays whole."""
    alike = UnionFind()
    tensors = [*fusion.inputs, *(t for expr in fusion.exprs() for t in expr.outputs)]
    for expr in fusion.exprs():
        for first, second in _ties(expr):
            alike.union(first, second)
    for tensor in tensors:
        roots = [alike[_key(tensor, axis)] for axis in range(tensor.ndim)]
        alike.union(_WHOLE, *(root for root in roots if roots.count(root) > 1))
    numbers: dict[Hashable, int] = {}

    def factor(tensor: TensorView, axis: int) -> int | None:
        root = alike[_key(tensor, axis)]
        return None if root == alike[_WHOLE] else numbers.setdefault(root, len(numbers))

    return {t: tuple(factor(t, axis) for axis in range(t.ndim)) for t in tensors}


def works_on_any_shards(expr: Expr) -> bool:
    """Return whether no axis has to stay whole for the sake of `expr`."""
    return all(_WHOLE not in tie for tie in _ties(expr))


def _key(tensor: TensorView, axis: int) -> tuple[int, int]:
    return tensor.position, axis


def _ties(expr: Expr) -> Iterator[tuple[Hashable, Hashable]]:
    """Yield pairs of axes that are cut alike. A unit axis is never cut, and ties nothing."""
    maps = axis_map(expr)
    for operand, axes in zip(expr.inputs, maps, strict=True):
        for axis in long_axes(operand.shape):
            if axis in axes:
                yield from ((_key(operand, axis), _key(t, axes[axis])) for t in expr.outputs)
            elif isinstance(expr, ReductionOp) and isinstance(expr.monoid, BinaryReduction | Dot):
                yield _key(operand, axis), _key(expr.inputs[0], axis)  # a collective ends it
            else:
                yield _key(operand, axis), _WHOLE
    match expr:
        case FullOp() | IotaOp() | ViewOp(view=Broadcast()):
            return  # any shard of their new axes is as easy to make as the whole
    reached = {axis for axes in maps for axis in axes.values()}
    for tensor in expr.outputs:
        yield from ((_key(tensor, a), _WHOLE) for a in long_axes(tensor.shape) if a not in reached)
