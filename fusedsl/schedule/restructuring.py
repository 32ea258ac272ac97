"""Puts into the graph the tensors that caches and `rfactor` add.

With j split into (j0, j1), `rfactor` on j0 turns `y[i] = sum_j x[i, j]` into
`partial[i, j1] = sum_j0 x[i, j0, j1]` and `y[i] = sum_j1 partial[i, j1]`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fusedsl.ir.domain import TensorDomain
from fusedsl.ir.dtypes import BOOL, DType
from fusedsl.ir.edit.cloner import Cloner
from fusedsl.ir.extent import Shape
from fusedsl.ir.fusion import Expr, Fusion
from fusedsl.ir.index import Coordinates
from fusedsl.ir.monoids import Algebra, CombinePartials, State
from fusedsl.ir.nodes import ReductionOp
from fusedsl.ir.tensor import TensorView, define, redefine
from fusedsl.ir.views import Copy, Operands, Piece, View
from fusedsl.ops.creation import constant
from fusedsl.ops.views import view
from fusedsl.schedule.nests import Nests


@dataclass(frozen=True)
class _ByLoops(View):
    """A reduction's operand, with its reduced loops as the last axes. A scalar fills the rest."""

    domain: TensorDomain

    def result_shape(self, shapes: Sequence[Shape]) -> Shape:
        kept = [axis for axis in self.domain.logical if not axis.is_reduction]
        reduced = [axis for axis in self.domain.leaf if axis.is_reduction]
        return tuple(axis.extent for axis in kept + reduced)

    def pieces(self, at: Coordinates, operands: Operands) -> list[Piece]:
        count = sum(not axis.is_reduction for axis in self.domain.logical)
        point, real = self.domain.reduced_point(at[:count], at[count:])
        return [Piece(0, point, real), Piece(1, ())]


@dataclass(frozen=True)
class _PartialReduction(CombinePartials):
    """The reduction `inner`, which returns its state. The last operand masks the elements."""

    @property
    def result_dtypes(self) -> list[DType]:
        return [dtype for _, dtype in self.identity]

    def absorb(self, do: Algebra, operands: State, real: Any, axes: Any) -> State:
        return self.inner.absorb(do, operands[:-1], do.compute("and", real, operands[-1]), axes)

    def finish(self, do: Algebra, state: State) -> State:
        return state


def insert_derived_tensors(fusion: Fusion, nests: Nests) -> tuple[Fusion, Nests]:
    """Return a copy of `fusion` that has the derived tensors of `nests`, and its nests."""
    placeholders = {(d.role, d.source): tensor for tensor, d in nests.derived.items()}
    real: dict[TensorView, TensorView] = {}

    def operand(old: TensorView, new: TensorView) -> TensorView:
        cache = placeholders.get(("after", old))
        if cache is not None and cache not in real:
            real[cache] = view(Copy(), new)
        return new if cache is None else real[cache]

    def rule(expr: Expr, inputs: Sequence[TensorView]) -> Sequence[TensorView]:
        inputs = [operand(old, new) for old, new in zip(expr.inputs, inputs, strict=True)]
        if (cache := placeholders.get(("before", expr.output))) is not None:
            real[cache] = redefine(expr, inputs)[0]
            return [view(Copy(), real[cache])]
        if (partial := placeholders.get(("partial", expr.output))) is None:
            return redefine(expr, inputs)
        loops = nests.derived[partial].reduction
        assert isinstance(expr, ReductionOp) and loops is not None
        counts = constant(True, BOOL, inputs[0].shape)
        operands = tuple(view(_ByLoops(loops), x, constant(0, x.dtype)) for x in [*inputs, counts])
        first = _reduced_axes(partial.domain)
        states = define(ReductionOp(operands, _PartialReduction(expr.monoid), first))
        real[partial] = states[0]
        rest = _reduced_axes(expr.output.domain)
        return define(ReductionOp(states, CombinePartials(expr.monoid), rest))

    cloner = Cloner(fusion.name, fusion.inputs, rule)
    new = cloner.finish(fusion.outputs)
    new.aliases = dict(fusion.aliases)
    return new, move_nests(nests, cloner.moved | real)


def _reduced_axes(domain: TensorDomain) -> tuple[int, ...]:
    return tuple(place for place, axis in enumerate(domain.logical) if axis.is_reduction)


def move_nests(nests: Nests, moved: dict[TensorView, TensorView]) -> Nests:
    """Give the clones in `moved` the names, loops and places of their originals."""
    new = Nests({}, {})
    for old, clone in moved.items():
        clone.name = old.name
        if old in nests.places and clone.definition is not None:
            place, clone.domain = nests.places[old], old.domain
            new.places[clone] = None
            if place is not None and place.beside in moved:
                new.places[clone] = place._replace(beside=moved[place.beside])
            if old in nests.by_hand:
                new.by_hand.add(clone)
    return new
