"""Which axis of an operand each axis of a result comes from.

Nothing here asks which view it has. It puts a variable on each axis of the result, has
`View.pieces` say which elements of the operands lie there, and reads the answer off the indices:

    x: (6, 8)            result at     reads x at        axis_map
    x.T                  [a, b]        [b, a]            {0: 1, 1: 0}
    x.reshape(6, 2, 4)   [a, b, c]     [a, 4 * b + c]    {0: 0}
    x[1:]                [a, b]        [a + 1, b]        {1: 1}
    x.reshape(48)        [a]           [a // 8, a % 8]   {}, until `a` is split at 8 into sub-axes
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import cast

from fusedsl.ir.edit.attributes import substitute
from fusedsl.ir.extent import Scalar, Shape, may_equal
from fusedsl.ir.fusion import Expr
from fusedsl.ir.index import ALWAYS, Coordinates, DynamicIndex, FloorDiv, Index, Leaf, Var
from fusedsl.ir.nodes import ElementwiseOp, ReductionOp, ViewOp
from fusedsl.ir.views import Operands, Piece, View

AxisMap = dict[int, int]  # from axes of an operand to axes of the result
Sizes = tuple[int, ...]


def axis_map(expr: Expr) -> list[AxisMap]:
    """Return, for each operand, the axes that reach the results whole and in their own order.

    Slicing an operand along such an axis, and every other operand that has it, slices the results.
    A view says nothing of axes of length one.
    """
    match expr:
        case ElementwiseOp():
            return [{axis: axis for axis in range(expr.output.ndim)}] * len(expr.inputs)
        case ReductionOp(axes=axes):
            kept = [axis for axis in range(expr.inputs[0].ndim) if axis not in axes]
            return [{axis: position for position, axis in enumerate(kept)}] * len(expr.inputs)
        case ViewOp(view=view):
            return _view_axis_map(view, tuple(operand.shape for operand in expr.inputs))
    return [{}] * len(expr.inputs)


def _view_axis_map(view: View, shapes: tuple[Shape, ...]) -> list[AxisMap]:
    maps: list[AxisMap] = [{} for _ in shapes]
    if 0 in (result := view.result_shape(shapes)):
        return maps
    view, sizes, extents = substitute((view, shapes, result), _stand_in)
    at = _any_element(extents)
    axis_at = {index: axis for axis, index in enumerate(at) if index.terms}
    altered: set[Leaf] = set()  # the variables that something shifts, scales, cuts short or tests
    for piece in _reads(view, sizes, at):
        altered |= piece.guard.leaves
        # Not strict: a reshape of unknown extents says nothing of the axes after its last match.
        pairs = zip(piece.coordinates, shapes[piece.operand], strict=False)
        for axis, (index, extent) in enumerate(pairs):
            if index in axis_at and may_equal(extent, result[axis_at[index]]):
                maps[piece.operand][axis] = axis_at[index]
            else:
                altered |= index.leaves
    return [{a: b for a, b in axes.items() if altered.isdisjoint(at[b].leaves)} for axes in maps]


@lru_cache(maxsize=1024)  # a model repeats its views, and the simplifier runs several times
def rearrangement(view: View, shapes: tuple[Sizes, ...]) -> AxisMap | None:
    """Return the axis map of a view that only reorders and repeats its operand, or else None."""
    axes = _view_axis_map(view, shapes)[0]
    if len(axes) < len(long_axes(shapes[0])):
        return None
    at = _any_element(cast(Sizes, view.result_shape(shapes)))
    return None if sole_source(view, shapes, at) is None else axes


def sole_source(view: View, shapes: tuple[Sizes, ...], at: Coordinates) -> Coordinates | None:
    """Return where `view` reads its first operand, or None if it may read anything else."""
    first = _reads(view, shapes, at)[0]
    return first.coordinates if first.operand == 0 and first.guard == ALWAYS else None


def long_axes(shape: Shape) -> tuple[int, ...]:
    """Return the axes whose length is not one."""
    return tuple(axis for axis, extent in enumerate(shape) if extent != 1)


def sub_axes_in(index: Index, extent: int) -> list[Var] | None:
    """Return the variables, outermost first, if `index` counts through `range(extent)` with them.

    With `b < 2` and `c < 4`, that is `[b, c]` for `4 * b + c` and the extent 8.
    """
    sub_axes, count = [], 1
    for atom, stride in sorted(index.terms, key=lambda term: term[1]):
        if not isinstance(atom, Var) or stride != count:
            return None
        sub_axes.append(atom)
        count *= atom.extent
    return sub_axes[::-1] if count == extent and index.constant == 0 else None


def splits_at(index: Index, boundaries: Sequence[int]) -> Iterator[tuple[Var, int]]:
    """Yield each variable that reaches a boundary in a number of steps that divides its extent.

    With it comes that number, which is the extent of its inner sub-axis once it is split there.
    """
    for atom, stride in index.terms:
        if isinstance(atom, Var):
            for boundary in boundaries:
                steps, rest = divmod(boundary, abs(stride))
                if not rest and 1 < steps < atom.extent and atom.extent % steps == 0:
                    yield atom, steps


def splits_for_divisions(index: Index) -> Iterator[tuple[Var, int]]:
    """Yield the splits that would rid `index` of a division: `a // 8` is an outer sub-axis."""
    for atom in index.atoms():
        if isinstance(atom, FloorDiv):
            yield from splits_at(atom.numerator, [atom.divisor])


def _any_element(shape: Sizes) -> Coordinates:
    return tuple(Index.of(Var(f"axis{axis}", extent)) for axis, extent in enumerate(shape))


def _stand_in(unknown: Scalar) -> int:
    """Return a size for an extent that only a call will tell: long, and like no other's."""
    return 2**20 + unknown.position


def _reads(view: View, shapes: tuple[Sizes, ...], at: Coordinates) -> list[Piece]:
    """Return the pieces that make the element `at`, and then the indices that they look up."""
    lookups: list[Piece] = []

    def lookup(operand: int, coordinates: Coordinates, extent: int) -> Index:
        lookups.append(Piece(operand, coordinates))
        return Index.of(DynamicIndex(f"data{len(lookups)}", extent, None))

    return [*view.pieces(at, Operands(shapes, lookup)), *lookups]
