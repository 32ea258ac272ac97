"""Loops and branches. Each holds its bodies as Fusions of their own, with explicit carries.

    h, ys = scan(w, h0, xs, body)          body(w, h, x) gives (next h, y)
    x = while(tolerance, x0, body)         body(tolerance, x) gives (whether to go on, next x)
    y = switch(index, x, branches)         each branch(x) gives y

A body reads nothing but its own inputs.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from fusedsl.ir.extent import Extent
from fusedsl.ir.fusion import Expr, Fusion, TensorType
from fusedsl.ir.identity import structure
from fusedsl.ir.tensor import TensorView


class Subgraph:
    """A Fusion inside an expression. It never changes, and equals any that computes the same."""

    def __init__(self, fusion: Fusion) -> None:
        self.fusion = fusion

    @cached_property
    def _structure(self) -> Hashable:
        return structure(self.fusion)

    @cached_property
    def _hash(self) -> int:
        return hash(self._structure)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Subgraph) and self._structure == other._structure

    def __repr__(self) -> str:  # a fingerprint is made of this
        return f"Subgraph{self._structure!r}"


@dataclass(eq=False, repr=False)
class RegionOp(Expr):
    """A loop or a branch that the compiler can look into."""

    subgraphs: tuple[Subgraph, ...]

    @property
    def bodies(self) -> list[Fusion]:
        return [subgraph.fusion for subgraph in self.subgraphs]

    def with_bodies(self, bodies: Sequence[Fusion], inputs: Sequence[TensorView]) -> Self:
        """Return the same operation with other bodies and operands. It is in no Fusion yet."""
        return replace(self, inputs=tuple(inputs), subgraphs=tuple(map(Subgraph, bodies)))


@dataclass(eq=False, repr=False)
class LoopOp(RegionOp):
    """Its operands, like its body's inputs, start with the invariants and then the carries."""

    num_invariants: int
    num_carries: int

    detail = "invariants={num_invariants}, carries={num_carries}"

    @property
    def body(self) -> Fusion:
        return self.subgraphs[0].fusion

    @property
    def carried(self) -> slice:
        """Return the positions of the carries among its operands, and among the body's inputs."""
        return slice(self.num_invariants, self.num_invariants + self.num_carries)

    @property
    def next_carries(self) -> Sequence[TensorView]:
        """Return the outputs of the body that the next step starts from."""
        raise NotImplementedError


@dataclass(eq=False, repr=False)
class ScanOp(LoopOp):
    """Takes `length` steps. The remaining operands and results are stacks, with a row a step.

    With `reverse`, the steps take and fill the rows from the last to the first.
    """

    length: Extent
    reverse: bool

    label = "scan"
    detail = LoopOp.detail + ", length={length}, reverse={reverse}"

    @property
    def next_carries(self) -> Sequence[TensorView]:
        return self.body.outputs[: self.num_carries]

    def result_types(self) -> list[TensorType]:
        rows = self.body.outputs[self.num_carries :]
        stacks = [TensorType((self.length, *row.shape), row.dtype) for row in rows]
        return [*(carry.type for carry in self.inputs[self.carried]), *stacks]


@dataclass(eq=False, repr=False)
class WhileOp(LoopOp):
    """Steps while the body's first output, a test of the carries that it was given, holds.

    The test may have axes, as under `vmap`. They lead the axes of every carry, and a part of the
    carries whose test has failed stays as it is while the others go on.
    """

    label = "while"

    @property
    def test(self) -> TensorView:
        return self.body.outputs[0]

    @property
    def next_carries(self) -> Sequence[TensorView]:
        return self.body.outputs[1:]

    def result_types(self) -> list[TensorType]:
        return [carry.type for carry in self.inputs[self.carried]]


@dataclass(eq=False, repr=False)
class SwitchOp(RegionOp):
    """Runs one body on all operands but the first. That is its number, an int32, and is clamped."""

    label = "switch"

    def result_types(self) -> list[TensorType]:
        return [result.type for result in self.bodies[0].outputs]


def nested_exprs(exprs: Sequence[Expr]) -> Iterator[Expr]:
    """Yield `exprs`, each followed by the expressions in its bodies, at any depth."""
    for expr in exprs:
        yield expr
        if isinstance(expr, RegionOp):
            for body in expr.bodies:
                yield from nested_exprs(body.exprs())
