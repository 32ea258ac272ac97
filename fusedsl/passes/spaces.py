"""Tensors as a reduction sees them, through whatever broadcasts, transposes and reshapes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from fusedsl.ir.nodes import ElementwiseOp, ReductionOp, ViewOp
from fusedsl.ir.tensor import TensorView
from fusedsl.ir.views import Broadcast, Reshape, Transpose
from fusedsl.ops.creation import constant
from fusedsl.ops.views import broadcast_in_dim, reshape
from fusedsl.passes.simplify import literal_of

Layout = tuple[tuple[int, ...], ...]  # for each axis of a tensor, the axes of a space that make it
T = TypeVar("T")


def flat(layout: Layout) -> tuple[int, ...]:
    return tuple(axis for group in layout for axis in group)


@dataclass(frozen=True, eq=False)
class Placed:
    tensor: TensorView
    layout: Layout

    def __eq__(self, other: object) -> bool:
        is_same = isinstance(other, Placed) and other.tensor is self.tensor
        return is_same and other.layout == self.layout  # type: ignore[attr-defined]

    def __hash__(self) -> int:
        return hash((self.tensor, self.layout))

    @property
    def axes(self) -> frozenset[int]:
        """Those of the space along which it varies."""
        return frozenset(flat(self.layout))

    @property
    def operation(self) -> str | None:
        expr = self.tensor.definition
        return expr.operation if isinstance(expr, ElementwiseOp) else None


class _TooCoarse(Exception):
    """A reshape splits an axis of the space. The arguments are the axis and the outer extent."""


@dataclass(frozen=True)
class Space:
    """The axes of a reduction's operands, split where a reshape before it had merged them."""

    extents: tuple[int, ...]
    layout: Layout  # of the operands
    reduced: frozenset[int]

    @staticmethod
    def explore(expr: ReductionOp, search: Callable[[Space], T]) -> T:
        """What `search` finds in the coarsest space that lets it see through every reshape."""
        shape = expr.inputs[0].sizes
        space = Space(shape, tuple((axis,) for axis in range(len(shape))), frozenset(expr.axes))
        while True:
            try:
                return search(space)
            except _TooCoarse as error:
                space = space._split(*error.args)

    def _split(self, axis: int, outer: int) -> Space:
        def finer(axes: Iterable[int]) -> tuple[int, ...]:
            return tuple(b for a in axes for b in ((a, a + 1) if a == axis else (a + (a > axis),)))

        halves = outer, self.extents[axis] // outer
        extents = (*self.extents[:axis], *halves, *self.extents[axis + 1 :])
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
        """What lies behind the views that only rearrange axes."""
        while isinstance(expr := tensor.definition, ViewOp):
            source = expr.inputs[0]
            match expr.view:
                case Broadcast(axes=axes):
                    pairs = zip(axes, source.sizes, strict=True)
                    layout = tuple(layout[axis] if extent > 1 else () for axis, extent in pairs)
                case Transpose(permutation=order):
                    layout = tuple(layout[order.index(axis)] for axis in range(source.ndim))
                case Reshape() if (regrouped := self._regrouped(layout, source.sizes)) is not None:
                    layout = regrouped
                case _:
                    break
            tensor = source
        return Placed(tensor, layout if literal_of(tensor) is None else ((),) * tensor.ndim)

    def operand_of(self, expr: ReductionOp, result: Layout) -> Placed | None:
        """Of another reduction with a `result` in this space, if it can run over the same axes."""
        x, reduced = expr.inputs[0], tuple(sorted(self.reduced))
        extents = [x.sizes[axis] for axis in expr.axes]
        if math.prod(extents) != self.terms or not (groups := self._regrouped((reduced,), extents)):
            return None
        inner, outer = iter(groups), iter(result)
        return self.place(x, tuple(next(inner if a in expr.axes else outer) for a in range(x.ndim)))

    def _regrouped(self, layout: Layout, shape: Sequence[int]) -> Layout | None:
        axes, groups = iter(flat(layout)), []
        for extent in shape:
            group = []
            while extent > 1:
                group.append(axis := next(axes))
                if extent % self.extents[axis]:
                    if self.extents[axis] % extent:
                        return None
                    raise _TooCoarse(axis, extent)
                extent //= self.extents[axis]
            groups.append(tuple(group))
        return tuple(groups)

    def operands(self, node: Placed) -> list[Placed]:
        """Of an elementwise operation. Nothing else has any."""
        expr = node.tensor.definition
        inputs = expr.inputs if isinstance(expr, ElementwiseOp) else ()
        return [self.place(x, node.layout) for x in inputs]

    def cone(self, start: Placed, enters: Callable[[Placed], bool]) -> Iterator[Placed]:
        """`start` and the operands of each node that it `enters`, the nearest first."""
        queue, seen = [start], {start}
        for node in queue:
            yield node
            for operand in self.operands(node) if enters(node) else ():
                if operand not in seen:
                    seen.add(operand)
                    queue.append(operand)

    def spread(self, node: Placed, axes: Sequence[int]) -> TensorView:
        """`node` as a new tensor over `axes`, which include its own."""
        own, shape = flat(node.layout), tuple(self.extents[axis] for axis in axes)
        if (literal := literal_of(node.tensor)) is not None:
            return constant(literal.value, literal.dtype, shape)
        split = _reshaped(node.tensor, tuple(self.extents[axis] for axis in own))
        return broadcast_in_dim(split, shape, [axes.index(axis) for axis in own])

    def arrange(self, node: Placed, layout: Layout) -> TensorView:
        shape = tuple(math.prod(self.extents[axis] for axis in group) for group in layout)
        return _reshaped(self.spread(node, flat(layout)), shape)


def over(tensor: TensorView, axes: Sequence[int]) -> Placed:
    return Placed(tensor, tuple((axis,) for axis in axes))


def _reshaped(x: TensorView, shape: tuple[int, ...]) -> TensorView:
    return x if x.shape == shape else reshape(x, shape)
