"""Turns what a Python function builds into the body of a loop or a branch.

The function builds in the active Fusion, so it can read whatever is around it. Its statements are
then cut out, and what they read from outside becomes the body's first inputs.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from typing import Any, NamedTuple

from fusedsl.errors import FusionError
from fusedsl.ir.control_flow import Subgraph
from fusedsl.ir.edit.attributes import read_by, substitute, vals_in, with_counterparts
from fusedsl.ir.extent import Scalar, derived, formulas_behind
from fusedsl.ir.fusion import (
    Expr,
    Fusion,
    FusionGuard,
    TensorType,
    active_fusion,
    exprs_behind,
    located_at,
)
from fusedsl.ir.nodes import PartOp
from fusedsl.ir.tensor import TensorView, add_input, define, redefine
from fusedsl.ops.checks import as_dtype
from fusedsl.ops.creation import constant

Tensors = Sequence[TensorView]

_DECLARED = ("inputs", "outputs", "aliases", "assumptions", "schedule")


class Closure(NamedTuple):
    """Bodies with the same inputs: these scalars, then these tensors, then the parameters."""

    subgraphs: tuple[Subgraph, ...]
    scalars: Sequence[Scalar]  # those that no input's shape gives
    tensors: Tensors

    def operands(self) -> list[TensorView]:
        """Define what the bodies close over. Their draft must have ended."""
        numbers = [constant(scalar, as_dtype(scalar.kind)) for scalar in self.scalars]
        return [*numbers, *map(_outside, self.tensors)]


def _outside(tensor: TensorView) -> TensorView:
    """Return `tensor`, or take a part of a complex input again, if the draft took it."""
    expr = tensor.definition
    return redefine(expr, expr.inputs)[0] if expr and tensor not in tensor.fusion else tensor


class Draft:
    """The statements that have been added to a Fusion for a body."""

    def __init__(self, fusion: Fusion) -> None:
        self._fusion, self._start = fusion, fusion.container.end
        self._parameters: list[TensorView] = []

    def parameter(self, type_: TensorType) -> TensorView:
        """Return what stands for the body's next input."""
        self._parameters.append(TensorView(self._fusion, type_))
        return self._parameters[-1]

    def cut(self, results: dict[str, Tensors]) -> Closure:
        """Make a body of each name, which gives those results."""
        inside = {x for x in self._statements() if isinstance(x, TensorView) and _can_move(x)}
        exprs = {name: _exprs_within(inside, own) for name, own in results.items()}
        read = [x for own in exprs.values() for expr in own for x in read_by(expr)]
        read += [x for own in results.values() for x in own]
        tensors = [x for x in dict.fromkeys(read) if isinstance(x, TensorView) and x not in inside]
        inputs = [*tensors, *self._parameters]
        scalars = _not_in_shapes([x for x in read if isinstance(x, Scalar)], inputs)
        bodies = (_Body(name, scalars, inputs).finish(exprs[name], results[name]) for name in exprs)
        return Closure(tuple(map(Subgraph, bodies)), scalars, tensors)

    def discard(self, operation: str) -> None:
        """Take the tensors and expressions out of the Fusion. Scalars never depend on a step."""
        for statement in self._statements():
            statement.enclosed_by = operation
            self._fusion.container.remove(statement)

    def _statements(self) -> list[TensorView | Expr]:
        recent = self._fusion.container.since(self._start)
        return [x for x in recent if isinstance(x, TensorView | Expr)]


@contextmanager
def drafting(operation: str) -> Iterator[Draft]:
    """Collect what is built inside. Afterwards, the active Fusion has none of it."""
    fusion = active_fusion()
    declared = {name: copy(getattr(fusion, name)) for name in _DECLARED}
    counts = {kind.prefix: fusion.container.counts[kind.prefix] for kind in (TensorView, Expr)}
    draft = Draft(fusion)
    try:
        yield draft
    finally:
        draft.discard(operation)
        for prefix, count in counts.items():
            fusion.container.counts[prefix] = count
        changed = [name for name, old in declared.items() if len(getattr(fusion, name)) != len(old)]
        vars(fusion).update({name: declared[name] for name in changed})
        if "schedule" in changed:
            fusion.set_schedule(fusion.schedule)
    if changed:
        raise FusionError(
            f"{operation}: a body cannot add to the Fusion's {changed[0]}: do that outside it"
        )


def _can_move(tensor: TensorView) -> bool:
    """Tell whether a body can compute `tensor`. It takes a complex input only as its parts."""
    return not isinstance(tensor.definition, PartOp)


def _exprs_within(inside: set[TensorView], results: Tensors) -> list[Expr]:
    made = [tensor.definition for tensor in inside if tensor.definition]
    outside = {operand for expr in made for operand in expr.inputs} - inside
    return exprs_behind([x.definition for x in results if x in inside and x.definition], outside)


def _extents_of(tensors: Tensors) -> dict[Any, None]:
    return dict.fromkeys(vals_in(tuple(tensor.shape for tensor in tensors)))


def _not_in_shapes(needed: Sequence[Scalar], inputs: Tensors) -> list[Scalar]:
    """Return the extents and arguments behind `needed` that the inputs' shapes do not give."""
    seen, roots = _extents_of(inputs), []
    for scalar in needed:
        behind = formulas_behind(scalar, seen)
        roots += [x for x in behind if x.formula is None]
        seen |= dict.fromkeys(behind)
    return roots


class _Body:
    """Copies expressions into a Fusion of their own, whose extents are bound by its inputs."""

    def __init__(self, name: str, scalars: Sequence[Scalar], inputs: Tensors) -> None:
        self._fusion = fusion = Fusion(name)
        self._moved: dict[Any, Any] = {extent: Scalar(fusion) for extent in _extents_of(inputs)}
        for scalar in scalars:
            source = add_input(fusion, TensorType((), as_dtype(scalar.kind)))
            self._moved[scalar] = Scalar(fusion, None, scalar.kind, source)
        for tensor in inputs:
            self._moved[tensor] = add_input(fusion, substitute(tensor.type, self._counterpart))

    def finish(self, exprs: Sequence[Expr], results: Tensors) -> Fusion:
        with FusionGuard(self._fusion):
            for expr in exprs:
                with located_at(expr.location):
                    made = define(with_counterparts(expr, self._counterpart))
                self._moved.update(zip(expr.outputs, made, strict=True))
        self._fusion.outputs = [self._moved[tensor] for tensor in results]
        return self._fusion

    def _counterpart(self, val: Any) -> Any:
        for scalar in formulas_behind(val, self._moved) if isinstance(val, Scalar) else ():
            formula = substitute(scalar.formula, self._moved.__getitem__)
            self._moved[scalar] = derived(self._fusion, formula, scalar.kind)
        return self._moved[val]
