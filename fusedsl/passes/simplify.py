"""Puts a Fusion in the canonical form that later stages rely on.

Equal expressions are one. Nothing empty is computed. Arithmetic and reductions see no axis of
length one, and arithmetic comes before broadcasting, so that a tensor's size tells its cost. Any
views that only rearrange axes become one transpose and then one broadcast.

    exp(broadcast(v[:, None], (m, n))).T / 4     ->     broadcast(exp(v) * 0.25, (n, m))
"""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from fusedsl.analysis.axis_map import long_axes, rearrangement
from fusedsl.ir.control_flow import RegionOp
from fusedsl.ir.edit.cloner import rewrite
from fusedsl.ir.extent import Shape
from fusedsl.ir.folding import exact_reciprocal, fold_constants
from fusedsl.ir.fusion import Expr, Fusion
from fusedsl.ir.matmul import Dot
from fusedsl.ir.monoids import BinaryReduction
from fusedsl.ir.nodes import (
    ElementwiseOp,
    FullOp,
    IotaOp,
    Literal,
    OpaqueOp,
    ReductionOp,
    StrictVisitor,
    ViewOp,
    is_view,
)
from fusedsl.ir.tensor import TensorView, define, literal_of
from fusedsl.ir.views import Broadcast, Concatenate, Reshape, Transpose
from fusedsl.support import limits


class Spread(NamedTuple):
    """A tensor as `core`, which has no unit axis, laid along `axes` and repeated over the rest."""

    core: TensorView
    axes: tuple[int, ...]


def simplify(fusion: Fusion) -> Fusion:
    return rewrite(fusion, _Simplifier().rebuild)


def _pick(shape: Shape, axes: Sequence[int]) -> Shape:
    return tuple(shape[axis] for axis in axes)


class _Simplifier(StrictVisitor):
    """A handler gets an expression on the new operands, and the shape of its results."""

    def __init__(self) -> None:
        self._made: dict[Hashable, tuple[TensorView, ...]] = {}

    def rebuild(self, old: Expr, inputs: Sequence[TensorView]) -> Sequence[TensorView]:
        expr = replace(old, inputs=tuple(inputs))
        if isinstance(expr, OpaqueOp):
            return define(expr)
        if isinstance(expr, RegionOp):
            return define(expr.with_bodies(list(map(simplify, expr.bodies)), inputs))
        if old.output.size == 0:
            return list(map(self._unless_empty, old.outputs))
        operands = tuple(map(self._unless_empty, inputs))
        return self.visit(replace(expr, inputs=operands), old.output.shape)

    def _unless_empty(self, x: TensorView) -> TensorView:
        """Replace an empty tensor by a constant: it has no address, even for a masked lane."""
        return x if x.size else self._full(Literal.of(0, x.dtype), x.shape)

    def visit_FullOp(self, expr: Expr, shape: Shape) -> Sequence[TensorView]:
        return self._make(expr)

    visit_OverwriteOp = visit_FullOp

    def visit_IotaOp(self, expr: IotaOp, shape: Shape) -> Sequence[TensorView]:
        if shape[expr.axis] == 1:
            return [self._full(Literal.of(0, expr.dtype), shape)]
        line = self._make(IotaOp((), (shape[expr.axis],), 0, expr.dtype))[0]
        return [self._broadcast(Spread(line, (expr.axis,)), shape)]

    def visit_ElementwiseOp(self, expr: ElementwiseOp, shape: Shape) -> Sequence[TensorView]:
        return [self._elementwise(expr)]

    def visit_ViewOp(self, expr: ViewOp, shape: Shape) -> Sequence[TensorView]:
        return [self._view(expr, shape)]

    def _make(self, expr: Expr) -> tuple[TensorView, ...]:
        key = (type(expr), *(t.position for t in expr.inputs), *expr.attributes().values())
        if key not in self._made:
            self._made[key] = define(expr)
        return self._made[key]

    def _full(self, literal: Literal, shape: Shape) -> TensorView:
        return self._make(FullOp((), literal, shape))[0]

    def _reshape(self, x: TensorView, shape: Shape) -> TensorView:
        if is_view(x.definition, Reshape):
            x = x.definition.inputs[0]
        return x if x.shape == shape else self._make(ViewOp((x,), Reshape(shape)))[0]

    def _as_spread(self, x: TensorView) -> Spread:
        match x.definition:
            case FullOp(literal=literal):
                return Spread(self._full(literal, ()), ())
            case ViewOp(inputs=(core,), view=Broadcast(axes=axes)):
                return Spread(core, axes)
        axes = long_axes(x.shape)
        return Spread(self._reshape(x, _pick(x.shape, axes)), axes)

    def _broadcast(self, spread: Spread, shape: Shape) -> TensorView:
        if (literal := literal_of(spread.core)) is not None:
            return self._full(literal, shape)
        if spread.core.shape == shape:
            return spread.core
        return self._make(ViewOp((spread.core,), Broadcast(shape, spread.axes)))[0]

    def _narrow(self, x: TensorView, axes: Sequence[int]) -> TensorView:
        """Return `x` on only `axes`. It must not vary along any other."""
        core, own = self._as_spread(x)
        return self._broadcast(Spread(core, tuple(map(axes.index, own))), _pick(x.shape, axes))

    def _elementwise(self, expr: ElementwiseOp) -> TensorView:
        shape, literals = expr.inputs[0].shape, [literal_of(x) for x in expr.inputs]
        full = partial(self._full, shape=shape)
        folded = fold_constants(expr.operation, expr.inputs, literals, expr.dtype, full)
        if folded is not None:
            return folded
        if expr.operation == "div" and (inverse := exact_reciprocal(literals[1])) is not None:
            expr = ElementwiseOp((expr.inputs[0], self._full(inverse, shape)), "mul", expr.dtype)
        axes = tuple(sorted({axis for x in expr.inputs for axis in self._as_spread(x).axes}))
        operands = tuple(self._narrow(x, axes) for x in expr.inputs)
        return self._broadcast(Spread(self._make(replace(expr, inputs=operands))[0], axes), shape)

    def _view(self, expr: ViewOp, shape: Shape) -> TensorView:
        x = expr.inputs[0]
        if len(expr.inputs) == 1 and (literal := literal_of(x)) is not None:
            return self._full(literal, shape)
        if isinstance(expr.view, Concatenate) and len(expr.inputs) > limits.CONCATENATED_PARTS:
            return self._view(self._in_groups(expr), shape)
        if (moved := rearrangement(expr.view, tuple(t.sizes for t in expr.inputs))) is None:
            is_reshape = isinstance(expr.view, Reshape)
            return self._reshape(x, shape) if is_reshape else self._make(expr)[0]
        if shape == x.shape and all(old == new for old, new in moved.items()):
            return x
        core, own = self._as_spread(x)
        order = tuple(sorted(range(len(own)), key=lambda axis: moved[own[axis]]))
        if order != tuple(range(len(own))):
            core = self._make(ViewOp((core,), Transpose(order)))[0]
        return self._broadcast(Spread(core, tuple(sorted(moved[axis] for axis in own))), shape)

    def _in_groups(self, joined: ViewOp) -> ViewOp:
        """Return a concatenation of shorter ones, between which a kernel can end."""
        parts, most = joined.inputs, limits.CONCATENATED_PARTS
        groups = (replace(joined, inputs=parts[n : n + most]) for n in range(0, len(parts), most))
        return replace(joined, inputs=tuple(self._make(group)[0] for group in groups))

    def visit_ReductionOp(self, expr: ReductionOp, shape: Shape) -> Sequence[TensorView]:
        x, monoid = expr.inputs[0], expr.monoid
        if isinstance(monoid, BinaryReduction):
            if x.size == 0:
                return [self._full(Literal.of(monoid.identity[0][0], x.dtype), shape)]
            if all(x.shape[axis] == 1 for axis in expr.axes):
                return [self._view(ViewOp((x,), Reshape(shape)), shape)]
        if isinstance(monoid, Dot) and all(x.shape[axis] == 1 for axis in expr.axes):
            return [self._view(ViewOp((self._one_term(expr),), Reshape(shape)), shape)]
        long = long_axes(x.shape)
        if isinstance(monoid, Dot):  # As with `ones @ v`, the result may not vary along M or N.
            varying = {axis for operand in expr.inputs for axis in self._as_spread(operand).axes}
            long = tuple(axis for axis in long if axis in varying or axis in expr.axes)
        axes = tuple(long.index(axis) for axis in expr.axes if axis in long)
        operands = tuple(self._narrow(operand, long) for operand in expr.inputs)
        results = self._make(replace(expr, inputs=operands, axes=axes))
        kept = [axis for axis in range(x.ndim) if axis not in expr.axes]
        places = tuple(place for place, axis in enumerate(kept) if axis in long)
        return [self._broadcast(Spread(result, places), shape) for result in results]

    def _one_term(self, dot: ReductionOp) -> TensorView:
        """Return a matmul whose K is 1, as it may be on a shard, as a plain multiply."""
        [dtype] = dot.monoid.result_dtypes
        operands = (
            x if x.dtype == dtype else self._elementwise(ElementwiseOp((x,), "convert", dtype))
            for x in dot.inputs
        )
        return self._elementwise(ElementwiseOp(tuple(operands), "mul", dtype))
