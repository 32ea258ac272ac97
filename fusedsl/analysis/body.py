"""What one iteration of a tensor's loop nest reads, computes and writes.

A `Body` is a small graph of scalar nodes, with no view left in it. That of `pad(x, 1) * 2` is

    Compute("mul", Choose(1 <= i < n + 1, Read(x, [i - 1]), Constant(0)), Constant(2))
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from fusedsl.ir.dtypes import DType
from fusedsl.ir.index import Coordinates, Index, Predicate, Var, flatten
from fusedsl.ir.nodes import Literal, OverwriteOp, ReductionOp
from fusedsl.ir.operations import OPERATIONS
from fusedsl.ir.tensor import TensorView
from fusedsl.support import limits


@dataclass(frozen=True, eq=False)
class Node:
    dtype: DType

    @property
    def indices(self) -> Sequence[Index]:
        return ()

    def sources(self) -> Iterator[Node]:
        """Return the nodes that this one needs."""
        return (leaf.source for index in self.indices for leaf in index.data)


@dataclass(frozen=True, eq=False)
class Constant(Node):
    literal: Literal


@dataclass(frozen=True, eq=False)
class Coordinate(Node):
    index: Index

    @property
    def indices(self) -> Sequence[Index]:
        return (self.index,)


@dataclass(frozen=True, eq=False)
class Read(Node):
    """An element of a tensor. Where a `Choose` rejects it, the coordinates may lie outside."""

    tensor: TensorView
    coordinates: Coordinates

    @property
    def indices(self) -> Sequence[Index]:
        return self.coordinates

    @cached_property
    def offset(self) -> Index:
        return flatten(self.coordinates, self.tensor.sizes)


@dataclass(frozen=True, eq=False)
class Compute(Node):
    operation: str
    operands: tuple[Node, ...]

    def sources(self) -> Iterator[Node]:
        return iter(self.operands)


@dataclass(frozen=True, eq=False)
class Choose(Node):
    guard: Predicate
    inside: Node
    outside: Node

    @property
    def indices(self) -> Sequence[Index]:
        return self.guard.constraints

    def sources(self) -> Iterator[Node]:
        yield from (self.inside, self.outside, *super().sources())


@dataclass(frozen=True, eq=False)
class Body:
    tensor: TensorView  # of several results of a reduction, the first
    variables: tuple[Var, ...]  # one for each logical axis
    reduced: tuple[int, ...]  # the positions of the variables that are reduced
    nodes: tuple[Node, ...]  # sources first
    results: tuple[Node, ...]  # the element, or what the reduction absorbs
    element: Coordinates  # that an iteration writes, or contributes to
    inlined: frozenset[TensorView]  # the tensors that it recomputes elements of

    @cached_property
    def reduction(self) -> ReductionOp | None:
        expr = self.tensor.definition
        return expr if isinstance(expr, ReductionOp) else None

    @cached_property
    def tensors(self) -> tuple[TensorView, ...]:
        return self.reduction.outputs if self.reduction else (self.tensor,)

    @cached_property
    def reads(self) -> list[Read]:
        return [node for node in self.nodes if isinstance(node, Read)]

    @cached_property
    def variables_behind(self) -> dict[Node, frozenset[Var]]:
        """The variables that each node may vary with."""
        behind: dict[Node, frozenset[Var]] = {}
        for node in self.nodes:
            own = frozenset(x for i in node.indices for x in i.leaves if isinstance(x, Var))
            behind[node] = own.union(*(behind[source] for source in node.sources()))
        return behind

    def reads_of(self, tensor: TensorView) -> list[Read]:
        return [read for read in self.reads if read.tensor is tensor]

    def needs(self, producer: Body) -> bool:
        """Return whether this nest reads any result of `producer`."""
        return any(self.reads_of(tensor) for tensor in producer.tensors)

    @cached_property
    def overwritten(self) -> TensorView | None:
        """The tensor whose memory the result takes over."""
        expr = self.tensor.definition
        return expr.inputs[0] if isinstance(expr, OverwriteOp) else None

    @cached_property
    def written(self) -> Index:
        return flatten(self.element, self.tensor.sizes)

    @cached_property
    def outline(self) -> Hashable:
        """A key that is equal for nests that differ only in arithmetic and in tensors' names."""

        def text(index: Index) -> Hashable:
            data = ((leaf.name, leaf.extent) for leaf in index.data)
            return str(index).replace(f"{self.tensor.name}_", "v"), *data

        indices = [*self.element, *(index for node in self.nodes for index in node.indices)]
        types = [tensor.type for tensor in (*self.tensors, *(read.tensor for read in self.reads))]
        loops = (*(variable.extent for variable in self.variables), self.reduced)
        monoid = self.reduction and self.reduction.monoid
        return loops, monoid, self.operations, tuple(types), tuple(map(text, indices))

    @cached_property
    def iterations(self) -> int:
        return math.prod(variable.extent for variable in self.variables)

    @cached_property
    def length(self) -> int:
        """The size of its code, as the limit on a kernel's operations counts it."""
        return sum(limits.GUARD_OPERATIONS if isinstance(n, Choose) else 1 for n in self.nodes)

    @cached_property
    def is_tangled(self) -> bool:
        return any(i.is_tangled for read in self.reads for i in read.coordinates)

    @cached_property
    def operations(self) -> int:
        """The cost of the arithmetic of one iteration."""
        costs = (OPERATIONS[n.operation].cost for n in self.nodes if isinstance(n, Compute))
        return sum(costs) + bool(self.reduced)
