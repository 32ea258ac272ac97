"""Reduces for several results at once, whose accumulators stay in registers.

A few terms are combined pairwise. More take loops of at most `BLOCK` iterations, each with its own
accumulator, so the error grows with the logarithm of their number. A matmul's terms are FMAs.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from fusedsl.ir.index import Coordinates, Index
from fusedsl.ir.matmul import Dot
from fusedsl.ir.monoids import Monoid, State, fold_in_halves
from fusedsl.kernel.builder import Builder
from fusedsl.kernel.lowering.accumulation import BLOCK
from fusedsl.kernel.nodes import Memory, Tile
from fusedsl.kernel.sequential.spans import Span, are_real
from fusedsl.kernel.tiles import row_major, size_of
from fusedsl.loops.plan import SHORT_SUM

_IN_FLIGHT = 4  # terms in an iteration, so that no addition waits for the one before


class _Steps(NamedTuple):
    """Some of the steps along a reduced axis."""

    first: Index
    number: int


class Reduction:
    def __init__(
        self,
        builder: Builder,
        monoid: Monoid,
        spans: Sequence[Span],
        operands_at: Callable[[Coordinates, Coordinates], State],
        most_terms: int,
    ) -> None:
        """`spans` are the reduced axes. `operands_at` takes a result's coordinates and a term's."""
        self.builder, self.monoid, self.spans, self.operands_at = (
            builder,
            monoid,
            spans,
            operands_at,
        )
        self.most_terms = most_terms  # that are written out, for all the results together
        self.identity = tuple(builder.constant(*part) for part in monoid.identity)

    def results(self, points: Sequence[Coordinates], tile: Tile) -> list[State]:
        """Return the results at each of `points`, which vary along `tile`."""
        across = Tile().union(*(span.tile for span in self.spans))
        everything = [_Steps(Index(), span.steps) for span in self.spans]
        states = self._reduce(points, tile | across, everything, None)
        if across:
            states = [self.monoid.fold(self.builder, state, across) for state in states]
        return [self.monoid.finish(self.builder, state) for state in states]

    def _reduce(
        self,
        points: Sequence[Coordinates],
        tile: Tile,
        steps: Sequence[_Steps],
        before: Sequence[State] | None,
    ) -> list[State]:
        terms = math.prod(own.number for own in steps)
        is_short = terms <= SHORT_SUM and not isinstance(self.monoid, Dot)
        if is_short or terms <= 1 or terms * len(points) * _copies(tile) <= self.most_terms:
            starts: Sequence[State | None] = before or [None] * len(points)
            return [
                self._unrolled(at, steps, start) for at, start in zip(points, starts, strict=True)
            ]
        axis = next(axis for axis, own in enumerate(steps) if own.number > 1)
        first, number = steps[axis]
        size = max(
            1, min(_IN_FLIGHT, self.most_terms) // (terms // number * len(points) * _copies(tile))
        )
        longest = 8 * BLOCK if isinstance(self.monoid, Dot) and len(points) > 1 else BLOCK
        while number // size > longest:
            size *= BLOCK

        def over(part: _Steps, start: Sequence[State] | None) -> list[State]:
            return self._reduce(points, tile, [*steps[:axis], part, *steps[axis + 1 :]], start)

        states = self._loop(
            number // size,
            len(points),
            tile,
            lambda i, so_far: over(_Steps(first + i * size, size), so_far),
        )
        if rest := number % size:
            states = over(_Steps(first + (number - rest), rest), states)
        return states if before is None else list(map(self._combine, before, states))

    def _loop(
        self,
        iterations: int,
        count: int,
        tile: Tile,
        step: Callable[[Index, Sequence[State]], Sequence[State]],
    ) -> list[State]:
        """Carry `count` states through a loop, from the identity."""
        builder, offset = self.builder, row_major(tile)
        allocate = partial(
            builder.allocate, "total", shape=[size_of(tile)], memory=Memory.ACCUMULATOR
        )
        buffers = [[allocate(part.dtype) for part in self.identity] for _ in range(count)]

        def write(states: Sequence[State]) -> None:
            for own, state in zip(buffers, states, strict=True):
                for buffer, value in zip(own, state, strict=True):
                    builder.store(buffer, offset, value)

        def read() -> list[State]:
            return [tuple(builder.load(buffer, offset) for buffer in own) for own in buffers]

        write([self.identity] * count)
        with builder.loop(variable := builder.variable("k", iterations)):
            write(step(Index.of(variable), read()))
        return read()

    def _unrolled(self, point: Coordinates, steps: Sequence[_Steps], before: State | None) -> State:
        pairs = zip(self.spans, steps, strict=True)
        along = ([span.at(first + n) for n in range(number)] for span, (first, number) in pairs)
        terms = [
            (self.operands_at(point, at), self.builder.holds(are_real(self.spans, at)))
            for at in itertools.product(*along)
        ]
        if isinstance(self.monoid, Dot) or not terms:
            return self._multiply_add(terms, before or self.identity)
        states = [self.monoid.absorb(self.builder, *term, Tile()) for term in terms]
        total = fold_in_halves(self._combine, states)
        return total if before is None else self._combine(before, total)

    def _multiply_add(self, terms: Sequence[State], state: State) -> State:
        builder, zero = self.builder, self.identity[0]
        for operands, real in terms:
            widened = (builder.convert(x, zero.dtype) for x in operands)
            left, right = (builder.compute("select", real, x, zero) for x in widened)
            state = (builder.multiply_add(left, right, state[0]),)
        return state

    def _combine(self, first: State, second: State) -> State:
        return self.monoid.combine(self.builder, first, second)


def _copies(tile: Tile) -> int:
    return math.prod(variable.extent for variable in tile if not variable.is_vector)
