"""Which axes of a computation must be cut into shards alike. Each such set is a factor."""

from collections.abc import Iterator

from networkx.utils import UnionFind

from fusedsl.ir.base import Expr
from fusedsl.ir.fusion import Fusion
from fusedsl.ir.monoids import Plain
from fusedsl.ir.nodes import ElementwiseOp, FullOp, IotaOp, ReductionOp, ViewOp
from fusedsl.ir.products import Dot
from fusedsl.ir.tensor import TensorView
from fusedsl.ir.views import (
    Broadcast,
    Concatenate,
    DynamicSlice,
    Flip,
    Gather,
    Pad,
    Reshape,
    Slice,
    Transpose,
    Update,
    View,
)
from fusedsl_primitives import Factors

# For each operand: from those of its axes that pass through unchanged to the result's axes.
Passing = list[dict[int, int]]

_WHOLE = "whole"  # the set of all axes that cannot be cut


def factors_of(fusion: Fusion) -> dict[TensorView, Factors]:
    """A factor that would cut one tensor along two axes stays whole."""
    alike = UnionFind()
    tensors = [*fusion.inputs, *(t for expr in fusion.exprs() for t in expr.outputs)]
    for expr in fusion.exprs():
        for first, second in _ties(expr):
            alike.union(first, second)
    for tensor in tensors:
        roots = [alike[_key(tensor, axis)] for axis in range(tensor.ndim)]
        alike.union(_WHOLE, *(root for root in roots if roots.count(root) > 1))
    numbers: dict[object, int] = {}

    def factor(tensor: TensorView, axis: int) -> int | None:
        root = alike[_key(tensor, axis)]
        return None if root == alike[_WHOLE] else numbers.setdefault(root, len(numbers))

    return {t: tuple(factor(t, axis) for axis in range(t.ndim)) for t in tensors}


def works_on_any_shards(expr: Expr) -> bool:
    """Whether no axis has to stay whole for the sake of `expr`."""
    return all(_WHOLE not in tie for tie in _ties(expr))


def _key(tensor: TensorView, axis: int) -> tuple[int, int]:
    return tensor.position, axis


def _ties(expr: Expr) -> Iterator[tuple[object, object]]:
    """Pairs of axes that are cut alike. An axis of length one is never cut, and ties nothing."""
    passing = _passing(expr)
    for operand, axes in zip(expr.inputs, passing, strict=True):
        for axis in _long_axes(operand):
            if axis in axes:
                yield from ((_key(operand, axis), _key(t, axes[axis])) for t in expr.outputs)
            elif isinstance(expr, ReductionOp) and isinstance(expr.monoid, Plain | Dot):
                yield _key(operand, axis), _key(expr.inputs[0], axis)
            else:
                yield _key(operand, axis), _WHOLE
    if isinstance(expr, FullOp | IotaOp) or isinstance(getattr(expr, "view", None), Broadcast):
        return  # any shard of their new axes is as easy to make as the whole
    reached = {axis for axes in passing for axis in axes.values()}
    for tensor in expr.outputs:
        yield from ((_key(tensor, a), _WHOLE) for a in _long_axes(tensor) if a not in reached)


def _long_axes(tensor: TensorView) -> list[int]:
    return [axis for axis, extent in enumerate(tensor.shape) if extent != 1]


def _passing(expr: Expr) -> Passing:
    match expr:
        case ElementwiseOp():
            return [_all_but(expr.output, ())] * len(expr.inputs)
        case ReductionOp(axes=axes):
            kept = _all_but(expr.inputs[0], axes)
            return [{axis: place for place, axis in enumerate(kept)}] * len(expr.inputs)
        case ViewOp(view=view):
            return _passing_view(view, expr.inputs, expr.output)
    return [{}] * len(expr.inputs)


def _passing_view(view: View, operands: tuple[TensorView, ...], result: TensorView) -> Passing:
    x = operands[0]
    old, new = _long_axes(x), _long_axes(result)
    match view:
        case Broadcast(axes=axes):
            return [dict(enumerate(axes))]
        case Transpose(permutation=permutation):
            return [{axis: place for place, axis in enumerate(permutation)}]
        case Reshape() if [x.shape[a] for a in old] == [result.shape[a] for a in new]:
            return [dict(zip(old, new, strict=True))]
        case Slice():
            return [{a: a for a in range(x.ndim) if x.shape[a] == result.shape[a]}]
        case Flip(axes=axes):
            return [_all_but(x, axes)]
        case Pad(widths=widths):
            return [{axis: axis for axis, width in enumerate(widths) if not any(width)}, {}]
        case Concatenate(axis=axis):
            return [_all_but(x, (axis,))] * len(operands)
        case DynamicSlice(batch_axes=batch) | Update(batch_axes=batch):
            arrays = len(operands) - x.ndim
            box = operands[1] if isinstance(view, Update) else result
            spanned = {a: a for a in range(x.ndim) if x.shape[a] == box.shape[a]}
            return [spanned] * arrays + [dict(enumerate(batch))] * x.ndim
        case Gather(dimensions=numbers):
            batch = tuple(_all_but(result, numbers.offset_dims))
            pairs = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims)  # noqa: B905
            return [{axis: batch[place] for axis, place in pairs}, dict(enumerate(batch))]
    return [{}] * len(operands)


def _all_but(tensor: TensorView, axes: tuple[int, ...]) -> dict[int, int]:
    return {axis: axis for axis in range(tensor.ndim) if axis not in axes}
