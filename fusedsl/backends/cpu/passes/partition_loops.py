"""Cuts loops and the grid where masks change, so that the interior runs with none.

    for i < 7:                              for j < 6:
      v = x[16*i + t0] if 16*i + t0 < 100     v = x[16*j + t0]
                                      ->    v = x[t0 + 96] if t0 < 4

This is index-set splitting. A variable of the grid is cut by `IfInRange`.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import pairwise
from typing import Any

from fusedsl.backends.cpu.passes.microkernel import has_large_tiles
from fusedsl.ir.index import NEVER, FloorDiv, Index, Var
from fusedsl.kernel import nodes
from fusedsl.kernel.builder import Builder
from fusedsl.kernel.nodes import ForLoop, Kernel, Load, Statement, Store, Value
from fusedsl.machine.facts import Target

# Code grows with each cut, so loops that do under this share of the work stay whole. A guess.
LEAST_SHARE = 1 / 12


def partition_loops(kernel: Kernel, target: Target) -> Kernel:
    if kernel.is_sequential or has_large_tiles(kernel) or not any(_constraints(kernel.body)):
        return kernel
    rewriter = _Partitioner()
    rewriter.grid(kernel.grid, kernel.body, 1.0)
    return replace(kernel, body=rewriter.builder.finish())


def _constraints(statements: Sequence[Statement]) -> Iterator[Index]:
    for statement in nodes.walk(statements):
        if isinstance(statement, Load | Store | nodes.Mask):
            yield from statement.predicate.constraints
        if isinstance(statement, Load | Store):
            yield from _wraps(statement.offset)


def _wraps(offset: Index) -> Iterator[Index]:
    """Yield a constraint for each place where `offset` wraps around, if it has at most two."""
    for atom, _ in offset.terms:
        if isinstance(atom, FloorDiv) and atom.bounds[1] - atom.bounds[0] <= 2:
            low, high = atom.bounds
            yield from (atom.numerator - n * atom.divisor for n in range(low + 1, high + 1))


def _pieces(variable: Var, constraints: set[Index]) -> list[range]:
    """Cut a range into long pieces in which no constraint changes its outcome, and the rest."""
    cuts = {0, variable.extent}
    for constraint in constraints:
        step = constraint.coefficient(variable)
        if step and not constraint.divides_by(variable):
            for rest in (constraint - Index.of(variable) * step).bounds:
                cuts.add(-(rest // step) if step > 0 else rest // -step + 1)
    inside = sorted(cut for cut in cuts if 0 <= cut <= variable.extent)
    pieces = [range(*ends) for ends in pairwise(inside)]
    long_enough = min(variable.extent * LEAST_SHARE, max(map(len, pieces)) / 4)
    joined = pieces[:1]
    for previous, piece in pairwise(pieces):
        if max(len(previous), len(piece)) < long_enough:
            joined[-1] = range(joined[-1].start, piece.stop)
        else:
            joined.append(piece)
    return joined


class _Partitioner:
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
            with self.builder.if_in_range(inside, Index.of(variable) - piece.start):
                self.grid(variables[1:], body, share * len(piece) / variable.extent)

    def _cut(self, variable: Var, body: Sequence[Statement], share: float) -> list[range]:
        if share < LEAST_SHARE:
            return [range(variable.extent)]
        inner = {s.variable for s in nodes.walk(body) if isinstance(s, ForLoop)} | {variable}
        outer = {v: i for v, i in self.at.items() if isinstance(v, Var) and v not in inner}
        return _pieces(variable, {c.substitute(outer) for c in set(_constraints(body))})

    def _loop(self, loop: ForLoop, share: float) -> None:
        for piece in self._cut(loop.variable, loop.body, share):
            inside = self.builder.variable("j", len(piece))
            self.at[loop.variable] = Index.of(inside) + piece.start
            limit = loop.limit.substitute(self.at)
            if limit == NEVER:
                continue
            with ExitStack() as blocks:
                if len(piece) == 1:  # no loop is left to enforce the limit
                    for constraint in limit.constraints:
                        room = self.builder.variable("room", constraint.bounds[1] + 1)
                        blocks.enter_context(self.builder.if_in_range(room, constraint))
                blocks.enter_context(self.builder.loop(inside, limit))
                self._statements(loop.body, share * len(piece) / loop.variable.extent)

    def _statements(self, statements: Sequence[Statement], share: float) -> None:
        for statement in statements:
            for leaf in nodes.dynamic_in(statement.indices):
                self.at[leaf] = self.builder.as_index(self.new[leaf.source], leaf.extent)
            match statement:
                case ForLoop():
                    self._loop(statement, share)
                case nodes.Allocate(buffer=old):
                    self.new[old] = self.builder.clone_buffer(old)
                case Store(buffer=buffer, offset=offset, predicate=predicate, value=value):
                    buffer, offset = self.new.get(buffer, buffer), offset.substitute(self.at)
                    mask = predicate.substitute(self.at)
                    self.builder.store(buffer, offset, self.new[value], mask)
                case nodes.Prefetch(offset=offset):
                    self.builder.prefetch(replace(statement, offset=offset.substitute(self.at)))
                case Value():
                    self.new[statement] = self.builder.clone_value(statement, self.new, self.at)
                case _:
                    raise NotImplementedError(type(statement))
