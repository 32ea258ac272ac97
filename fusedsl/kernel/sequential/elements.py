"""Computes elements of a body's tensors from what is stored, in that body or around it."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from fusedsl.analysis import body as bodies
from fusedsl.analysis.inlining import Inliner
from fusedsl.ir.fusion import Expr, postorder
from fusedsl.ir.index import Coordinates, Index, Leaf, Predicate
from fusedsl.ir.tensor import TensorView
from fusedsl.ir.views import Update
from fusedsl.kernel.nodes import Value
from fusedsl.kernel.sequential.arrays import Array
from fusedsl.kernel.sequential.program import LoopProgram


class Operand(NamedTuple):
    """An input of a body that is read where the region's operand lies, through all its views."""

    scope: Scope
    tensor: TensorView
    row: Coordinates = ()  # of a stack


@dataclass(eq=False)
class Scope:
    stored: Set[TensorView]
    homes: dict[TensorView, Array | Operand] = field(default_factory=dict)


class Elements:
    """Serves one loop nest, since the values that it remembers end with the nest's loops."""

    def __init__(self, program: LoopProgram, scope: Scope) -> None:
        self.program, self.scope, self.builder = program, scope, program.builder
        self._inliner = Inliner(scope.stored, sys.maxsize)  # the plan has bounded the code
        self._values: dict[bodies.Node, Value] = {}
        self._outer: dict[Scope, Elements] = {}

    def element(self, tensor: TensorView, at: Coordinates, anew: bool = False) -> Value:
        """Return elements of a tensor. Those of a stored one are computed only if asked `anew`."""
        return self._value(self._inliner.element(tensor, at, inline=anew))

    def corner(self, update: Expr, view: Update, at: Coordinates) -> Coordinates:
        """Return where the box of an update starts, for its element `at`."""
        starts = view.corner(at, update.inputs[1].sizes, self._inliner.operands_of(update))
        return self._indices(starts)

    def reads(
        self, tensor: TensorView, at: Coordinates, anew: bool = False
    ) -> Iterator[tuple[Array, Coordinates]]:
        """Yield what `element` would load, without emitting anything."""
        for node in postorder([self._inliner.element(tensor, at, inline=anew)], _sources):
            match self.scope.homes[node.tensor] if isinstance(node, bodies.Read) else None:
                case Operand(scope, operand, row):
                    yield from self._in(scope).reads(operand, (*row, *map(_detached, node.indices)))
                case Array() as array:
                    yield array, tuple(node.indices)

    def _in(self, scope: Scope) -> Elements:
        if scope not in self._outer:
            self._outer[scope] = Elements(self.program, scope)
        return self._outer[scope]

    def _value(self, wanted: bodies.Node) -> Value:
        for node in postorder([wanted], _sources, self._values):
            self._values[node] = self._emit(node)
        return self._values[wanted]

    def _indices(self, indices: Sequence[Index]) -> Coordinates:
        """Put the kernel's values in place of the nodes that indices come from."""
        at: dict[Leaf, Index] = {
            leaf: self.builder.as_index(self._value(leaf.source), leaf.extent)
            for index in indices
            for leaf in index.data
            if isinstance(leaf.source, bodies.Node)
        }
        return tuple(index.substitute(at) for index in indices) if at else tuple(indices)

    def _emit(self, node: bodies.Node) -> Value:
        builder, values, at = self.builder, self._values, self._indices(node.indices)
        match node:
            case bodies.Constant(literal=literal):
                return builder.literal(literal)
            case bodies.Coordinate():
                return builder.index_value(at[0], node.dtype)
            case bodies.Compute(operation=operation, operands=operands):
                return builder.compute(operation, *(values[x] for x in operands), dtype=node.dtype)
            case bodies.Choose(inside=inside, outside=outside):
                mask = builder.holds(Predicate.all_of(at))
                return builder.compute("select", mask, values[inside], values[outside])
            case bodies.Read(tensor=tensor):
                home = self.scope.homes[tensor]
                if isinstance(home, Array):
                    return self.program.load(home, at)
                return self._in(home.scope).element(home.tensor, (*home.row, *at))
        raise NotImplementedError(type(node))


def _detached(index: Index) -> Index:
    """Cut an index off from the nodes that it comes from, which mean nothing in another scope."""
    return index.substitute({leaf: Index.of(replace(leaf, source=None)) for leaf in index.data})


def _sources(node: bodies.Node) -> list[bodies.Node]:
    return [source for source in node.sources() if isinstance(source, bodies.Node)]
