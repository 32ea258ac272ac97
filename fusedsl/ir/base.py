"""Statements: values, and the expressions that define tensors."""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from fusedsl.ir.fusion import Fusion, Location

if TYPE_CHECKING:
    from fusedsl.ir.extent import Shape
    from fusedsl.ir.tensor import TensorView


class Statement:
    prefix: ClassVar[str]  # of the names of this kind
    fusion: Fusion
    name: str
    position: int  # in its container

    def join(self, fusion: Fusion) -> None:
        self.fusion = fusion
        fusion.container.add(self)

    @property
    def signature(self) -> str:
        """How a message names it."""
        return self.name

    def forget_schedule(self) -> None:
        """Axes and their transforms are made from a schedule, and go with it."""
        self.fusion.container.remove(self)

    def __repr__(self) -> str:
        return self.name


class Val(Statement):
    """A tensor, an axis or a scalar."""


class TensorType(NamedTuple):
    shape: Shape
    dtype: Any  # a numpy dtype, or any of JAX's own in a tensor that only XLA touches


@dataclass(eq=False, repr=False)
class Expr(Statement):
    """Defines tensors from tensors. A subclass adds its attributes as hashable fields."""

    prefix = "e"
    inputs: tuple[TensorView, ...]
    outputs: tuple[TensorView, ...] = field(init=False)
    location: Location = field(init=False)

    @property
    def output(self) -> TensorView:
        return self.outputs[0]

    @property
    def label(self) -> str:
        """What a user would call the operation."""
        raise NotImplementedError

    def forget_schedule(self) -> None:
        pass

    def result_types(self) -> list[TensorType]:
        raise NotImplementedError

    def attributes(self) -> dict[str, Any]:
        return {f.name: getattr(self, f.name) for f in fields(self)[len(fields(Expr)) :]}

    def details(self) -> list[str]:
        """The attributes that a reader needs beside the label and the result's type."""
        return []

    def formula(self) -> str:
        arguments = [tensor.name for tensor in self.inputs] + self.details()
        return f"{self.label}({', '.join(arguments)})"

    def __str__(self) -> str:
        return f"{', '.join(tensor.signature for tensor in self.outputs)} = {self.formula()}"
