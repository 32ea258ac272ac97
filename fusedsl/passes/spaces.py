"""Tensors as a reduction sees them, through the views that only rearrange elements.

    sum(exp(x.reshape(6, 32) - m[:, None]), axis=1), with x of the shape (6, 4, 8)

has a space of the extents (6, 4, 8), whose last two axes are reduced. In it the operand has the
layout ((0,), (1, 2)), x has ((0,), (1,), (2,)), and m has ((0,),): it varies along no reduced axis.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeVar

from fusedsl.analysis.axis_map import Sizes, sole_source, splits_for_divisions, sub_axes_in
from fusedsl.ir.index import Var, position_in
from fusedsl.ir.nodes import ElementwiseOp, ReductionOp, ViewOp
from fusedsl.ir.tensor import TensorView, literal_of
from fusedsl.ir.views import Reshape, View
from fusedsl.ops.creation import constant
from fusedsl.ops.views import broadcast_in_dim, reshape

Layout = tuple[tuple[int, ...], ...]  # for each axis of a tensor, the axes of a space that make it
T = TypeVar("T")


def flat(layout: Layout) -> tuple[int, ...]:
    return tuple(axis for group in layout for axis in group)


@dataclass(frozen=True, eq=False)
class Placed:
    """A tensor, with the axes of a space that make each of its own."""

    tensor: TensorView
    layout: Layout

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Placed):
            return False
        return other.tensor is self.tensor and other.layout == self.layout  # tensors overload `==`

    def __hash__(self) -> int:
        return hash((self.tensor, self.layout))

    @property
    def axes(self) -> frozenset[int]:
        """The axes of the space along which it varies."""
        return frozenset(flat(self.layout))

    @property
    def operation(self) -> str | None:
        expr = self.tensor.definition
        return expr.operation if isinstance(expr, ElementwiseOp) else None

    @property
    def label(self) -> str | None:
        return self.tensor.definition.label if self.tensor.definition else None

    @property
    def value(self) -> float | None:
        """Its value, if it is a constant."""
        return None if (literal := literal_of(self.tensor)) is None else literal.value


class _TooCoarse(Exception):
    """A reshape splits an axis of the space. The arguments are the axis and the inner extent."""


@dataclass(frozen=True)
class Space:
    """The axes of a reduction's operands, split where a reshape before it had merged them."""

    extents: tuple[int, ...]
    layout: Layout  # of the operands
    reduced: frozenset[int]

    @staticmethod
    def explore(expr: ReductionOp, search: Callable[[Space], T]) -> T:
        """Return what `search` finds in the coarsest space that sees through every reshape."""
        shape = expr.inputs[0].sizes
        space = Space(shape, tuple((axis,) for axis in range(len(shape))), frozenset(expr.axes))
        while True:
            try:
                return search(space)
            except _TooCoarse as error:
                space = space._split(*error.args)

    def _split(self, axis: int, inner: int) -> Space:
        renumbered: list[tuple[int, ...]] = [(new,) for new in range(len(self.extents) + 1)]
        renumbered[axis : axis + 2] = [(axis, axis + 1)]

        def finer(axes: Iterable[int]) -> tuple[int, ...]:
            return flat(tuple(renumbered[old] for old in axes))

        parts = self.extents[axis] // inner, inner
        extents = (*self.extents[:axis], *parts, *self.extents[axis + 1 :])
        return Space(extents, tuple(map(finer, self.layout)), frozenset(finer(self.reduced)))

    @property
    def all_axes(self) -> range:
        return range(len(self.extents))

    @property
    def terms(self) -> int:
        return math.prod(self.extents[axis] for axis in self.reduced)

    def kept(self, axes: Iterable[int]) -> list[int]:
        return sorted(set(axes) - self.reduced)

    def varies(self, node: Placed) -> bool:
        return not self.reduced.isdisjoint(node.axes)

    def place(self, tensor: TensorView, layout: Layout) -> Placed:
        """Return what lies behind the views that only rearrange the elements of `tensor`."""
        while isinstance(expr := tensor.definition, ViewOp):
            shapes = tuple(operand.sizes for operand in expr.inputs)
            behind = _layout_behind(expr.view, shapes, layout, self.extents)
            if behind is None:
                break
            tensor, layout = expr.inputs[0], behind
        return Placed(tensor, layout if literal_of(tensor) is None else ((),) * tensor.ndim)

    def operand_of(self, expr: ReductionOp, result: Layout) -> Placed | None:
        """Place the operand of another reduction, if that can run over the same reduced axes."""
        x, extents = expr.inputs[0], tuple(expr.inputs[0].sizes[axis] for axis in expr.axes)
        if math.prod(extents) != self.terms:
            return None
        merged, reduced = Reshape((self.terms,)), tuple(sorted(self.reduced))
        if not (groups := _layout_behind(merged, (extents,), (reduced,), self.extents)):
            return None
        inner, outer = iter(groups), iter(result)
        return self.place(x, tuple(next(inner if a in expr.axes else outer) for a in range(x.ndim)))

    def operands(self, node: Placed) -> list[Placed]:
        """Return the operands of an elementwise operation, and none for any other."""
        expr = node.tensor.definition
        inputs = expr.inputs if isinstance(expr, ElementwiseOp) else ()
        return [self.place(x, node.layout) for x in inputs]

    def cone(self, start: Placed, enters: Callable[[Placed], bool]) -> Iterator[Placed]:
        """Yield `start` and the operands of each node that it `enters`, the nearest first."""
        queue, seen = [start], {start}
        for node in queue:
            yield node
            for operand in self.operands(node) if enters(node) else ():
                if operand not in seen:
                    seen.add(operand)
                    queue.append(operand)

    def spread(self, node: Placed, axes: Sequence[int]) -> TensorView:
        """Return `node` as a new tensor over `axes`, which include its own."""
        own, shape = flat(node.layout), tuple(self.extents[axis] for axis in axes)
        if node.value is not None:
            return constant(node.value, node.tensor.dtype, shape)
        split = _with_shape(node.tensor, tuple(self.extents[axis] for axis in own))
        return broadcast_in_dim(split, shape, [axes.index(axis) for axis in own])

    def arrange(self, node: Placed, layout: Layout) -> TensorView:
        """Return `node` as a new tensor that has `layout`."""
        shape = tuple(math.prod(self.extents[axis] for axis in group) for group in layout)
        return _with_shape(self.spread(node, flat(layout)), shape)


@lru_cache(maxsize=1024)  # a search comes back to the same few views many times
def _layout_behind(
    view: View, shapes: tuple[Sizes, ...], layout: Layout, extents: Sizes
) -> Layout | None:
    """Return the layout of the operand of `view`, if whole axes of the space make its own."""
    variables = [Var(f"axis{axis}", extent) for axis, extent in enumerate(extents)]
    at = tuple(position_in([variables[axis] for axis in group]) for group in layout)
    if (source := sole_source(view, shapes, at)) is None:
        return None
    groups = []
    for index, extent in zip(source, shapes[0], strict=True):
        for variable, inner in splits_for_divisions(index):
            raise _TooCoarse(variables.index(variable), inner)
        if (sub_axes := sub_axes_in(index, extent)) is None:
            return None
        groups.append(tuple(map(variables.index, sub_axes)))
    return tuple(groups)


def over(tensor: TensorView, axes: Sequence[int]) -> Placed:
    return Placed(tensor, tuple((axis,) for axis in axes))


def _with_shape(x: TensorView, shape: tuple[int, ...]) -> TensorView:
    return x if x.shape == shape else reshape(x, shape)
