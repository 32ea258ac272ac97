"""Loops and branches. Each holds its bodies as Fusions of their own, with explicit carries.

    h, ys = scan(w, h0, xs, body)          body(w, h, x) gives (next h, y)
    x = while(tolerance, x0, body)         body(tolerance, x) gives (whether to go on, next x)
    y = switch(index, x, branches)         each branch(x) gives y

A body reads nothing but its own inputs. So its symbolic extents are its own too: each is bound by
the shape of an operand, or by an operand that is filled with a scalar.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from fusedsl.errors import FusionError
from fusedsl.ir.extent import Extent, Scalar, Shape, combine, formulas_behind
from fusedsl.ir.fusion import Expr, Fusion, TensorType
from fusedsl.ir.identity import structure
from fusedsl.ir.nodes import ExtentOp
from fusedsl.ir.tensor import TensorView, literal_of, scalar_inputs
from fusedsl.support import limits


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

    @property
    def given_types(self) -> list[TensorType]:
        """Return the types that it gives to the inputs of a body."""
        return [operand.type for operand in self.inputs]

    def given_arguments(self) -> list[Any]:
        """Return a shape for each input of a body, or else the number that the input must hold."""
        given = self.given_types
        operands = self.inputs[len(self.inputs) - len(given) :]
        return list(map(_number_or_shape, operands, (type_.shape for type_ in given)))

    def types_outside(self, results: Sequence[TensorView]) -> list[TensorType]:
        """Return the types of results of its first body, in the extents of the Fusion around it."""
        extents = [n for x in results for n in x.shape if isinstance(n, Scalar)]
        outer = _translate(extents, self.bodies[0], self.given_arguments()) if extents else {}
        return [TensorType(tuple(outer.get(n, n) for n in x.shape), x.dtype) for x in results]


def _number_or_shape(operand: TensorView, shape: Shape) -> Any:
    if operand.ndim == 0 and isinstance(operand.definition, ExtentOp):
        return operand.definition.extent
    return literal.value if operand.ndim == 0 and (literal := literal_of(operand)) else shape


def _translate(extents: Sequence[Scalar], body: Fusion, arguments: Sequence[Any]) -> dict[Any, Any]:
    """Map the extents of a body, and the scalars behind them, to numbers or scalars outside it."""
    outer: dict[Any, Any] = {}
    numbers = scalar_inputs(body)
    for tensor, given in reversed(list(zip(body.inputs, arguments, strict=True))):
        if isinstance(given, tuple):
            outer.update(
                x for x in zip(tensor.shape, given, strict=True) if isinstance(x[0], Scalar)
            )
        elif tensor in numbers:
            outer[numbers[tensor]] = given
    for scalar in (x for extent in extents for x in formulas_behind(extent, outer)):
        outer[scalar] = _compute(scalar, outer)
    return outer


def _compute(scalar: Scalar, outer: dict[Any, Any]) -> Any:
    if scalar.formula is None:
        raise FusionError(f"no operand gives the extent {scalar} of a body")
    symbol, *operands = (outer[x] if isinstance(x, Scalar) else x for x in scalar.formula)
    try:
        value = operands[0] if symbol == "constant" else combine(symbol, *operands)
    except ArithmeticError:
        raise FusionError(f"the extent {scalar} of a body has no value") from None
    if isinstance(value, int):
        limits.check_limit(value.bit_length(), limits.SCALAR_BITS, f"bits in {scalar.name}")
    return value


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

    @property
    def given_types(self) -> list[TensorType]:
        whole, stacks = self.inputs[: self.carried.stop], self.inputs[self.carried.stop :]
        return [*(x.type for x in whole), *(TensorType(x.shape[1:], x.dtype) for x in stacks)]

    def result_types(self) -> list[TensorType]:
        rows = self.types_outside(self.body.outputs[self.num_carries :])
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

    @property
    def given_types(self) -> list[TensorType]:
        return [operand.type for operand in self.inputs[1:]]

    def result_types(self) -> list[TensorType]:
        return self.types_outside(self.bodies[0].outputs)


def nested_exprs(exprs: Sequence[Expr]) -> Iterator[Expr]:
    """Yield `exprs`, each followed by the expressions in its bodies, at any depth."""
    for expr in exprs:
        yield expr
        if isinstance(expr, RegionOp):
            for body in expr.bodies:
                yield from nested_exprs(body.exprs())
