"""Tensors, how an expression comes to define them, and what they are made from."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

from fusedsl.errors import FusionError
from fusedsl.ir.domain import IterDomain, TensorDomain
from fusedsl.ir.extent import Scalar, Shape
from fusedsl.ir.fusion import Expr, Fusion, TensorType, Val, active_fusion, current_location
from fusedsl.ir.nodes import (
    ElementwiseOp,
    FullOp,
    Literal,
    OpaqueOp,
    OverwriteOp,
    ReductionOp,
    ViewOp,
    is_view,
)
from fusedsl.ir.views import Broadcast, Reshape
from fusedsl.support import limits


class TensorView(Val):
    """An array in a Fusion: an input, or the result of `definition`."""

    prefix = "T"
    __array_ufunc__ = None  # so that numpy leaves `array + tensor` to the tensor
    __iter__ = None  # indexing would never run out of a symbolic axis

    def __init__(self, fusion: Fusion, type_: TensorType, definition: Expr | None = None) -> None:
        self.shape, self.dtype = type_
        self.definition = definition
        self.join(fusion)

    @cached_property
    def domain(self) -> TensorDomain:
        """Return the axes that computing it runs over. The results of a reduction share theirs."""
        expr = self.definition
        if not isinstance(expr, ReductionOp):
            written = expr.inputs[1] if isinstance(expr, OverwriteOp) else self
            return TensorDomain.of(self.fusion, written.shape)
        if self is not expr.output:
            return expr.output.domain
        axes = enumerate(expr.inputs[0].shape)
        return TensorDomain([IterDomain(self.fusion, n, axis in expr.axes) for axis, n in axes])

    def forget_schedule(self) -> None:
        vars(self).pop("domain", None)

    @property
    def uses(self) -> list[Expr]:
        """Return the expressions that read it, whether or not an output needs them."""
        return [e for e in self.fusion.container.of(Expr) if any(x is self for x in e.inputs)]

    @property
    def type(self) -> TensorType:
        return TensorType(self.shape, self.dtype)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def sizes(self) -> tuple[int, ...]:
        """Return the shape, in a Fusion whose shapes are all known."""
        return cast(tuple[int, ...], self.shape)

    @property
    def strides(self) -> Shape:
        """Return the strides in elements. Arrays lie in memory row by row, with no gaps."""
        return tuple(math.prod(self.shape[axis + 1 :]) for axis in range(self.ndim))

    @property
    def size(self) -> int:
        return math.prod(self.sizes)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def signature(self) -> str:
        return f"{self.name}: {self.dtype}{list(self.shape)}"

    def __bool__(self) -> bool:
        raise FusionError(
            f"{self.signature} has no value while the Fusion is built, so Python cannot branch "
            "on it: use ops.where or ops.cond"
        )

    if TYPE_CHECKING:  # api/methods.py attaches these, from ops/ and schedule/methods.py

        def __add__(self, other: Any) -> TensorView: ...
        def __sub__(self, other: Any) -> TensorView: ...
        def __mul__(self, other: Any) -> TensorView: ...
        def __truediv__(self, other: Any) -> TensorView: ...
        def __rmul__(self, other: Any) -> TensorView: ...
        def __rsub__(self, other: Any) -> TensorView: ...
        def __rtruediv__(self, other: Any) -> TensorView: ...
        def __neg__(self) -> TensorView: ...
        def __invert__(self) -> TensorView: ...
        def __and__(self, other: Any) -> TensorView: ...
        def __or__(self, other: Any) -> TensorView: ...
        def __xor__(self, other: Any) -> TensorView: ...
        def __lt__(self, other: Any) -> TensorView: ...
        def __le__(self, other: Any) -> TensorView: ...
        def __gt__(self, other: Any) -> TensorView: ...
        def __ge__(self, other: Any) -> TensorView: ...
        def split(self, axis: int, factor: int, inner: bool = True) -> TensorView: ...
        def merge(self, axis: int) -> TensorView: ...
        def swizzle(self, axis: int, kind: str = "cyclic") -> TensorView: ...
        def reorder(self, order: Any) -> TensorView: ...
        def parallelize(self, axis: int, kind: str) -> TensorView: ...
        def stage(self) -> TensorView: ...
        def compute_at(self, consumer: Any, depth: int) -> TensorView: ...
        def compute_with(self, other: Any, depth: int) -> TensorView: ...
        def spread_transforms(self) -> TensorView: ...
        def cache_after(self) -> Any: ...
        def cache_before(self) -> Any: ...
        def rfactor(self, axes: int | Sequence[int]) -> Any: ...


def add_input(fusion: Fusion, type_: TensorType) -> TensorView:
    fusion.inputs.append(TensorView(fusion, type_))
    return fusion.inputs[-1]


def check_shape(shape: Shape) -> None:
    """Refuse a shape past the limits. An empty tensor's other axes count too, for its strides."""
    limits.check_limit(len(shape), limits.RANK, "axes in a tensor")
    elements = math.prod([extent for extent in shape if type(extent) is int and extent])
    if elements > limits.ELEMENTS:
        raise limits.LimitError(f"the shape {list(shape)} is past the limit of 2**60 elements")


def define(expr: Expr) -> tuple[TensorView, ...]:
    """Add `expr` to the active Fusion, and give its results."""
    fusion = active_fusion()
    for operand in expr.inputs:
        fusion.check_owns(operand, expr.label)
    types = expr.result_types()
    if not isinstance(expr, OpaqueOp):
        for checked in expr.inputs[:1] if isinstance(expr, ReductionOp) else types:
            check_shape(checked.shape)
    expr.location = current_location()
    expr.join(fusion)
    expr.outputs = tuple(TensorView(fusion, type_, expr) for type_ in types)
    return expr.outputs


def redefine(expr: Expr, inputs: Sequence[TensorView]) -> tuple[TensorView, ...]:
    """Add the same operation on other operands to the active Fusion, and return its results."""
    return define(replace(expr, inputs=tuple(inputs)))


def stored_as(tensor: TensorView) -> TensorView:
    """Return the earliest tensor that has the same bytes in the same order."""
    while is_view(x := tensor.definition, Reshape | Broadcast) and x.inputs[0].size == tensor.size:
        tensor = x.inputs[0]
    return tensor


def literal_of(tensor: TensorView) -> Literal | None:
    """Return the number that fills `tensor` if a `FullOp` makes it, and else None."""
    return tensor.definition.literal if isinstance(tensor.definition, FullOp) else None


def operands_of(tensor: TensorView, operation: str) -> Sequence[TensorView]:
    """Return the operands of `tensor` if that elementwise operation makes it, and else none."""
    expr = tensor.definition
    return expr.inputs if isinstance(expr, ElementwiseOp) and expr.operation == operation else ()


def unbroadcast(tensor: TensorView) -> tuple[TensorView, tuple[int, ...]]:
    """Return what `tensor` is a broadcast of, or else itself, and the axes that this lies along."""
    match tensor.definition:
        case ViewOp(inputs=(core,), view=Broadcast(axes=axes)):
            return core, axes
    return tensor, tuple(range(tensor.ndim))


def before_broadcasts(tensor: TensorView) -> TensorView:
    """Return what a chain of broadcasts makes `tensor` from, or `tensor` if none makes it."""
    while is_view(tensor.definition, Broadcast):
        [tensor] = tensor.definition.inputs
    return tensor


def scalar_inputs(fusion: Fusion) -> dict[TensorView, Scalar]:
    """Map each input that holds a scalar argument to that Scalar."""
    return {s.source: s for s in fusion.container.of(Scalar) if s.source is not None}
