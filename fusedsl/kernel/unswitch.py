"""Cuts loops where their predicates change, so that whole tiles run with no predicate."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import pairwise
from typing import Any

from fusedsl.ir.index import Data, FloorDiv, Index, Var
from fusedsl.ir.predicate import NEVER
from fusedsl.kernel.builder import Builder
from fusedsl.kernel.nodes import (
    Allocate,
    ForLoop,
    Holds,
    Kernel,
    Load,
    Prefetch,
    Statement,
    Store,
    Value,
    walk,
)

# Code grows with each cut, so loops that do less than this share of the work stay whole.
LEAST_SHARE = 1 / 12


def unswitch(kernel: Kernel) -> Kernel:
    if not any(_margins(kernel.body)):
        return kernel
    rewriter = _Rewriter()
    rewriter.grid(kernel.grid, kernel.body, 1.0)
    return replace(kernel, body=rewriter.builder.finish())


def _margins(statements: Sequence[Statement]) -> Iterator[Index]:
    for statement in walk(statements):
        if isinstance(statement, Load | Store | Holds):
            yield from statement.predicate.margins
        if isinstance(statement, Load | Store):
            yield from _wraps(statement.offset)


def _wraps(offset: Index) -> Iterator[Index]:
    """Where an index wraps around, if it does so only once or twice."""
    for atom, _ in offset.terms:
        if isinstance(atom, FloorDiv) and atom.bounds[1] - atom.bounds[0] <= 2:
            low, high = atom.bounds
            yield from (atom.numerator - turn * atom.divisor for turn in range(low + 1, high + 1))


def _pieces(variable: Var, margins: set[Index]) -> list[range]:
    """Ranges of `variable`: long ones in which no margin changes its outcome, and the rest."""
    cuts = {0, variable.extent}
    for margin in margins:
        step = margin.coefficient(variable)
        if step and not margin.divides_by(variable):
            for rest in (margin - Index.of(variable) * step).bounds:
                cuts.add(-(rest // step) if step > 0 else rest // -step + 1)
    pieces = [
        range(*ends) for ends in pairwise(sorted(c for c in cuts if 0 <= c <= variable.extent))
    ]
    long_enough = min(variable.extent * LEAST_SHARE, max(map(len, pieces)) / 4)
    joined = pieces[:1]
    for previous, piece in pairwise(pieces):
        if max(len(previous), len(piece)) < long_enough:
            joined[-1] = range(joined[-1].start, piece.stop)
        else:
            joined.append(piece)
    return joined


class _Rewriter:
    def __init__(self) -> None:
        self.builder = Builder()
        self.at: dict[Any, Index] = {}  # the old variables, in terms of the new
        self.new: dict[Any, Any] = {}  # the old values and buffers, likewise

    def grid(self, variables: Sequence[Var], body: Sequence[Statement], share: float) -> None:
        if not variables:
            return self._statements(body, share)
        variable, pieces = variables[0], self._cut(variables[0], body, share)
        if len(pieces) == 1:
            self.at.pop(variable, None)
            return self.grid(variables[1:], body, share)
        for piece in pieces:
            inside = self.builder.variable("p", len(piece))
            self.at[variable] = Index.of(inside) + piece.start
            with self.builder.case(inside, Index.of(variable) - piece.start):
                self.grid(variables[1:], body, share * len(piece) / variable.extent)

    def _cut(self, variable: Var, body: Sequence[Statement], share: float) -> list[range]:
        if share < LEAST_SHARE:
            return [range(variable.extent)]
        inner = {s.variable for s in walk(body) if isinstance(s, ForLoop)} | {variable}
        outer = {v: i for v, i in self.at.items() if isinstance(v, Var) and v not in inner}
        return _pieces(variable, {margin.substitute(outer) for margin in set(_margins(body))})

    def _loop(self, loop: ForLoop, share: float) -> None:
        for piece in self._cut(loop.variable, loop.body, share):
            inside = self.builder.variable("j", len(piece))
            self.at[loop.variable] = Index.of(inside) + piece.start
            limit = loop.limit.substitute(self.at)
            if limit == NEVER:
                continue
            with ExitStack() as blocks:
                for margin in limit.margins if len(piece) == 1 else ():  # no loop is left to end
                    room = self.builder.variable("room", margin.bounds[1] + 1)
                    blocks.enter_context(self.builder.case(room, margin))
                blocks.enter_context(self.builder.loop(inside, limit))
                self._statements(loop.body, share * len(piece) / loop.variable.extent)

    def _statements(self, statements: Sequence[Statement], share: float) -> None:
        for statement in statements:
            for leaf in (leaf for index in statement.indices for leaf in index.leaves):
                if isinstance(leaf, Data):
                    self.at[leaf] = self.builder.as_index(self.new[leaf.source], leaf.extent)
            match statement:
                case ForLoop():
                    self._loop(statement, share)
                case Allocate(buffer=old):
                    self.new[old] = self.builder.allocate(
                        old.name, old.dtype, old.shape, old.memory
                    )
                case Store(buffer=buffer, offset=offset, predicate=predicate, value=value):
                    buffer, offset = self.new.get(buffer, buffer), offset.substitute(self.at)
                    self.builder.store(
                        buffer, offset, self.new[value], predicate.substitute(self.at)
                    )
                case Prefetch(offset=offset):
                    self.builder.prefetch(replace(statement, offset=offset.substitute(self.at)))
                case Value():
                    self.new[statement] = self.builder.again(statement, self.new, self.at)
                case _:
                    raise NotImplementedError(type(statement))
