"""The kinds of expression, and their visitors. Variety lives in operations, views and monoids."""

from __future__ import annotations

from dataclasses import dataclass, field
from types import UnionType
from typing import Any, TypeGuard

import numpy as np

from fusedsl.errors import FusionError, Refusal
from fusedsl.ir.dtypes import COMPLEX_OF, PART_OF, DType
from fusedsl.ir.extent import Scalar, Shape
from fusedsl.ir.fusion import Expr, TensorType
from fusedsl.ir.monoids import Monoid
from fusedsl.ir.views import Update, View

_SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "pow": "**", "and": "&", "or": "|"}
_SYMBOLS |= {"xor": "^", "eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_INFIX = {name: f"{{}} {symbol} {{}}" for name, symbol in _SYMBOLS.items()}
_INFIX |= {"neg": "-{}", "not": "~{}", "select": "{1} if {0} else {2}"}


@dataclass(frozen=True)
class Literal:
    """One number, compared by its bits: NaN equals itself, and the two zeros differ."""

    bits: bytes
    dtype: DType

    @staticmethod
    def of(value: Any, dtype: DType) -> Literal:
        with np.errstate(over="ignore"):
            return Literal(np.asarray(value).astype(dtype).tobytes(), dtype)

    @property
    def array(self) -> np.ndarray:
        return np.frombuffer(self.bits, self.dtype).reshape(())

    @property
    def value(self) -> Any:
        """Return it as a Python number."""
        return self.array.item()

    def __str__(self) -> str:
        return str(self.array)


@dataclass(eq=False, repr=False)
class FullOp(Expr):
    literal: Literal
    shape: Shape

    label = "full"
    detail = "{literal}"

    def result_types(self) -> list[TensorType]:
        return [TensorType(self.shape, self.literal.dtype)]


@dataclass(eq=False, repr=False)
class ExtentOp(Expr):
    """A tensor filled with a scalar, which is a constant by the time that anything is compiled."""

    extent: Scalar | int | float
    shape: Shape
    dtype: DType

    label = "full"
    detail = "{extent}"

    def result_types(self) -> list[TensorType]:
        return [TensorType(self.shape, self.dtype)]


@dataclass(eq=False, repr=False)
class IotaOp(Expr):
    """A tensor that holds each element's coordinate along `axis`."""

    shape: Shape
    axis: int
    dtype: DType

    label = "iota"
    detail = "axis={axis}"

    def result_types(self) -> list[TensorType]:
        return [TensorType(self.shape, self.dtype)]


@dataclass(eq=False, repr=False)
class ElementwiseOp(Expr):
    """A row of the operation table, on operands of one shape."""

    operation: str
    dtype: DType

    @property
    def label(self) -> str:
        return self.operation

    def result_types(self) -> list[TensorType]:
        return [TensorType(self.inputs[0].shape, self.dtype)]

    def formula(self) -> str:
        form = _INFIX.get(self.operation)
        return form.format(*self.inputs) if form else super().formula()


@dataclass(eq=False, repr=False)
class ComplexOp(Expr):
    """Joins real and imaginary parts. The language computes on parts, so only outputs need it."""

    label = "complex"

    def result_types(self) -> list[TensorType]:
        return [TensorType(self.inputs[0].shape, COMPLEX_OF[self.inputs[0].dtype])]


@dataclass(eq=False, repr=False)
class PartOp(Expr):
    """The real or the imaginary part of a complex input."""

    part: str  # "real" or "imag"

    @property
    def label(self) -> str:
        return self.part

    def result_types(self) -> list[TensorType]:
        return [TensorType(self.inputs[0].shape, PART_OF[self.inputs[0].dtype])]


@dataclass(eq=False, repr=False)
class ViewOp(Expr):
    """Each element is an element of an operand, found by an index map."""

    view: View

    @property
    def label(self) -> str:
        return type(self.view).__name__.lower()

    def result_types(self) -> list[TensorType]:
        shape = self.view.result_shape([operand.shape for operand in self.inputs])
        return [TensorType(shape, self.inputs[0].dtype)]

    def details(self) -> list[str]:
        return [f"{name}={value}" for name, value in vars(self.view).items() if name != "shape"]


@dataclass(eq=False, repr=False)
class OverwriteOp(Expr):
    """An `Update` done in place: its nest runs over the update, and the array lends its memory."""

    view: Update

    label = "overwrite"

    def result_types(self) -> list[TensorType]:
        return [self.inputs[0].type]


@dataclass(eq=False, repr=False)
class ReductionOp(Expr):
    """Combines operands of one shape over `axes`, which the results lack."""

    monoid: Monoid
    axes: tuple[int, ...]
    # For the report: why a sum is no online reduction. It is not compared or saved.
    why_not_online: str | None = field(default=None, compare=False, kw_only=True)

    detail = "axes={axes}"

    @property
    def label(self) -> str:
        return self.monoid.name

    def result_types(self) -> list[TensorType]:
        shape = tuple(n for axis, n in enumerate(self.inputs[0].shape) if axis not in self.axes)
        return [TensorType(shape, dtype) for dtype in self.monoid.result_dtypes]


@dataclass(eq=False, repr=False)
class OpaqueOp(Expr):
    """A call that passes cannot look into. Its operands and results lie in memory."""

    primitive: str
    run: Any  # from JAX values to a list of JAX values
    types: tuple[TensorType, ...]
    # By positions: the results that are always made in the buffer of an operand, each with that.
    taken_over: tuple[tuple[int, int], ...] = field(default=(), kw_only=True)

    @property
    def label(self) -> str:
        return self.primitive

    @property
    def reason(self) -> str | None:
        """Return why XLA computes it, or None if it is no fallback."""
        return None

    def result_types(self) -> list[TensorType]:
        return list(self.types)


@dataclass(eq=False, repr=False)
class XlaOp(OpaqueOp):
    """A computation that XLA runs in place of a kernel. `explain` lists it as a fallback."""

    refusal: Refusal

    @property
    def reason(self) -> str:
        return self.refusal.reason


@dataclass(eq=False, repr=False)
class ControlFlowOp(OpaqueOp):
    """A loop, a branch or a call. XLA steers it, and each of its bodies is a fusion of its own."""


@dataclass(eq=False, repr=False)
class GlueOp(OpaqueOp):
    """A step that no kernel could do, such as a fence, a collective, a constant or a retyping."""


def is_view(expr: Expr | None, kind: type | UnionType) -> TypeGuard[ViewOp]:
    """Return whether `expr` is a view of this kind, such as a `Broadcast`."""
    return isinstance(expr, ViewOp) and isinstance(expr.view, kind)


class Visitor:
    """Calls `visit_<Class>`, for a node's class or the nearest base that has one, or ignores it."""

    def visit(self, node: Any, *arguments: Any) -> Any:
        for kind in type(node).__mro__:
            if handler := getattr(self, f"visit_{kind.__name__}", None):
                return handler(node, *arguments)
        return self.unhandled(node)

    def unhandled(self, node: Any) -> Any:
        return None


class StrictVisitor(Visitor):
    """A Visitor that must have a handler for every node that it meets."""

    def unhandled(self, node: Any) -> Any:
        raise FusionError(f"{type(self).__name__} has no visit_{type(node).__name__} for {node}")
