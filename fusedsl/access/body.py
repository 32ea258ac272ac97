"""What one iteration of a tensor's loop nest computes, with its producers inlined.

This is map fusion of a producer into its consumer: the consumer's access is composed with the
producer's, through every view, until it reaches a tensor that is held in memory.
"""

from __future__ import annotations

import math
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, cast

from fusedsl.ir import dtypes
from fusedsl.ir.dtypes import DType
from fusedsl.ir.folding import fold, unchanged_operand
from fusedsl.ir.index import Coordinates, Data, Index, Var, flatten
from fusedsl.ir.nodes import ElementwiseOp, FullOp, IotaOp, Literal, ReductionOp, ViewOp
from fusedsl.ir.operations import OPERATIONS
from fusedsl.ir.predicate import ALWAYS, NEVER, Predicate
from fusedsl.ir.tensor import TensorView
from fusedsl.ir.views import Piece


@dataclass(frozen=True, eq=False)
class Node:
    dtype: DType

    @property
    def indices(self) -> Sequence[Index]:
        return ()

    def sources(self) -> Iterator[Node]:
        """The nodes that this one needs."""
        for index in self.indices:
            yield from (leaf.source for leaf in index.leaves if isinstance(leaf, Data))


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
    """Under a `Choose` that rejects it, the coordinates may lie outside the tensor."""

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
        return self.guard.margins

    def sources(self) -> Iterator[Node]:
        yield from (self.inside, self.outside, *super().sources())


@dataclass(frozen=True, eq=False)
class Body:
    tensor: TensorView  # of several results of a reduction, the first
    variables: tuple[Var, ...]  # one for each logical axis
    reduced: tuple[int, ...]  # which of them
    nodes: tuple[Node, ...]  # sources first
    results: tuple[Node, ...]  # the element, or what the reduction absorbs

    @property
    def reduction(self) -> ReductionOp | None:
        expr = self.tensor.definition
        return expr if isinstance(expr, ReductionOp) else None

    @property
    def tensors(self) -> tuple[TensorView, ...]:
        return self.reduction.outputs if self.reduction else (self.tensor,)

    @cached_property
    def reads(self) -> list[Read]:
        return [node for node in self.nodes if isinstance(node, Read)]

    @cached_property
    def written(self) -> Index:
        """The offset of the element that an iteration contributes to."""
        kept = [Index.of(v) for axis, v in enumerate(self.variables) if axis not in self.reduced]
        return flatten(kept, self.tensor.sizes)

    @cached_property
    def iterations(self) -> int:
        return math.prod(variable.extent for variable in self.variables)

    @cached_property
    def operations(self) -> int:
        """In one iteration."""
        costs = (OPERATIONS[n.operation].cost for n in self.nodes if isinstance(n, Compute))
        return sum(costs) + bool(self.reduced)


def expand(tensor: TensorView, held: Container[TensorView]) -> Body:
    """The body of `tensor`, which reads the tensors in `held` and recomputes all others."""
    expr, expansion = tensor.definition, _Expansion(held)
    shape = expr.inputs[0].sizes if isinstance(expr, ReductionOp) else tensor.sizes
    variables = tuple(Var(f"{tensor.name}_{axis}", n) for axis, n in enumerate(shape))
    at = tuple(map(Index.of, variables))
    if isinstance(expr, ReductionOp):
        reduced, results = expr.axes, tuple(expansion.element(x, at) for x in expr.inputs)
    else:
        reduced, results = (), (expansion.element(tensor, at, inline=True),)
    return Body(tensor, variables, reduced, _needed(expansion.nodes.values(), results), results)


def _needed(nodes: Iterable[Node], results: Sequence[Node]) -> tuple[Node, ...]:
    live, kept = set(results), []
    for node in reversed(list(nodes)):
        if node in live:
            live.update(node.sources())
            kept.append(node)
    return tuple(reversed(kept))


class _Element(NamedTuple):
    tensor: TensorView
    at: Coordinates


@dataclass(frozen=True)
class _ViewOperands:
    expansion: _Expansion
    tensors: Sequence[TensorView]

    @property
    def shapes(self) -> Sequence[tuple[int, ...]]:
        return [tensor.sizes for tensor in self.tensors]

    def lookup(self, operand: int, coordinates: Coordinates, extent: int) -> Index:
        return self.expansion.as_index(
            self.expansion.element(self.tensors[operand], coordinates), extent
        )


class _Expansion:
    def __init__(self, held: Container[TensorView]) -> None:
        self.held = held
        self.nodes: dict[tuple[Any, ...], Node] = {}  # by content, sources first
        self._elements: dict[_Element, Node] = {}
        self._data: dict[Node, Data] = {}

    def element(self, tensor: TensorView, at: Coordinates, inline: bool = False) -> Node:
        """Without recursion, since a chain of operations may be thousands long."""
        wanted = _Element(tensor, at)
        stack: list[tuple[_Element, list[Piece] | None]] = [(wanted, None)]
        while stack:
            element, pieces = stack.pop()
            expr = element.tensor.definition
            if element in self._elements:
                continue
            if element.tensor in self.held and not (inline and element is wanted):
                self._elements[element] = self._node(Read, element.tensor.dtype, *element)
            elif pieces is None:
                assert expr is not None
                pieces = self._pieces(element)
                stack.append((element, pieces))
                stack += [
                    (_Element(expr.inputs[p.operand], p.coordinates), None) for p in pieces[::-1]
                ]
            else:
                self._elements[element] = self._assemble(element, pieces)
        return self._elements[wanted]

    def _pieces(self, element: _Element) -> list[Piece]:
        """The elements of its operands that `element` is made of."""
        expr = element.tensor.definition
        assert expr is not None
        if not isinstance(expr, ViewOp):
            return [Piece(operand, element.at) for operand in range(len(expr.inputs))]
        *guarded, last = expr.view.pieces(element.at, _ViewOperands(self, expr.inputs))
        possible: list[Piece] = []
        for piece in guarded:
            if piece.guard == ALWAYS:
                return [*possible, piece]
            if piece.guard != NEVER:
                possible.append(piece)
        return [*possible, last]

    def _assemble(self, element: _Element, pieces: list[Piece]) -> Node:
        expr, dtype = element.tensor.definition, element.tensor.dtype
        assert expr is not None
        operands = [self._elements[_Element(expr.inputs[p.operand], p.coordinates)] for p in pieces]
        match expr:
            case FullOp(literal=literal):
                return self._node(Constant, dtype, literal)
            case IotaOp(axis=axis) if not element.at[axis].terms:
                return self._constant(element.at[axis].constant, dtype)
            case IotaOp(axis=axis):
                return self._node(Coordinate, dtype, element.at[axis])
            case ElementwiseOp(operation=operation):
                return self._compute(operation, operands, dtype)
        chosen = operands[-1]
        for piece, operand in zip(pieces[-2::-1], operands[-2::-1], strict=True):
            if operand is not chosen:
                chosen = self._node(Choose, dtype, piece.guard, operand, chosen)
        return chosen

    def as_index(self, node: Node, extent: int) -> Index:
        if isinstance(node, Constant):
            return Index.of(min(max(node.literal.value, 0), extent - 1))
        if extent == 1:
            return Index()
        limits = {"max": 0, "min": min(extent - 1, cast(int, dtypes.highest(node.dtype)))}
        for operation, limit in limits.items():
            node = self._compute(operation, [node, self._constant(limit, node.dtype)], node.dtype)
        data = Data(f"d{len(self._data)}", limits["min"] + 1, node)
        return Index.of(self._data.setdefault(node, data))

    def _constant(self, value: int, dtype: DType) -> Node:
        return self._node(Constant, dtype, Literal.of(value, dtype))

    def _compute(self, operation: str, operands: Sequence[Node], dtype: DType) -> Node:
        literals = [x.literal if isinstance(x, Constant) else None for x in operands]
        if (place := unchanged_operand(operation, literals)) is not None:
            return operands[place]
        known = [literal for literal in literals if literal is not None]
        if len(known) == len(literals) and (result := fold(operation, known, dtype)):
            return self._node(Constant, dtype, result)
        return self._node(Compute, dtype, operation, tuple(operands))

    def _node(self, kind: type[Node], *content: Any) -> Node:
        key = (kind, *content)
        if key not in self.nodes:
            self.nodes[key] = kind(*content)
        return self.nodes[key]
