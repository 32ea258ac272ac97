"""A schedule is a list of steps on tensors' loops. Steps name tensors, and so are plain data."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import astuple, dataclass
from typing import NamedTuple

from fusedsl.ir.domain import ParallelType
from fusedsl.ir.fusion import Fusion
from fusedsl.ir.nodes import ReductionOp
from fusedsl.ir.tensor import TensorView


class Place(NamedTuple):
    """A nest whose first `depth` loops are those of `beside`."""

    beside: TensorView
    depth: int
    # False: they are loops of its own too. True: its own lie inside them, and run over just the
    # window that its readers need in one iteration.
    is_windowed: bool = False


@dataclass
class Nests:
    """A Fusion under a schedule. A tensor with no nest is recomputed wherever it is read."""

    tensors: dict[str, TensorView]
    places: dict[TensorView, Place | None]


@dataclass(frozen=True)
class Step:
    tensor: str

    def apply(self, tensor: TensorView, nests: Nests) -> None:
        raise NotImplementedError

    def __str__(self) -> str:
        words = "".join(f"_{c.lower()}" if c.isupper() else c for c in type(self).__name__)[1:]
        arguments = (
            repr(x.value) if isinstance(x, ParallelType) else str(x) for x in astuple(self)[1:]
        )
        return f"{self.tensor}.{words}({', '.join(arguments)})"


@dataclass(frozen=True)
class Stage(Step):
    """Give the tensor a nest of its own, as outputs and reductions always have."""

    def apply(self, tensor: TensorView, nests: Nests) -> None:
        nests.places.setdefault(tensor, None)


@dataclass(frozen=True)
class Split(Step):
    axis: int
    factor: int

    def apply(self, tensor: TensorView, nests: Nests) -> None:
        tensor.domain.split(self.axis, self.factor)


@dataclass(frozen=True)
class Merge(Step):
    """Of `axis` and the one after it."""

    axis: int

    def apply(self, tensor: TensorView, nests: Nests) -> None:
        tensor.domain.merge(self.axis)


@dataclass(frozen=True)
class Reorder(Step):
    order: tuple[int, ...]

    def apply(self, tensor: TensorView, nests: Nests) -> None:
        tensor.domain.leaf = [tensor.domain.leaf[axis] for axis in self.order]


@dataclass(frozen=True)
class Parallelize(Step):
    axis: int
    parallel_type: ParallelType

    def apply(self, tensor: TensorView, nests: Nests) -> None:
        tensor.domain.leaf[self.axis].parallel_type = self.parallel_type


@dataclass(frozen=True)
class ComputeWith(Step):
    other: str
    depth: int

    def apply(self, tensor: TensorView, nests: Nests) -> None:
        nests.places[tensor] = Place(nests.tensors[self.other], self.depth)


@dataclass(frozen=True)
class ComputeAt(Step):
    other: str
    depth: int

    def apply(self, tensor: TensorView, nests: Nests) -> None:
        nests.places[tensor] = Place(nests.tensors[self.other], self.depth, is_windowed=True)


def apply_steps(steps: Sequence[Step], fusion: Fusion) -> Nests:
    """Transform the domains of `fusion`, in place."""
    exprs = fusion.exprs()
    always = [expr.output for expr in exprs if isinstance(expr, ReductionOp)]
    always += [t.definition.output for t in fusion.outputs if t.definition is not None]
    nests = Nests({t.name: t for expr in exprs for t in expr.outputs}, dict.fromkeys(always))
    for step in steps:
        step.apply(nests.tensors[step.tensor], nests)
    return nests
