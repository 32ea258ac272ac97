"""The one lowering of every monoid: an accumulator for each serial loop that it runs over."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from fusedsl.ir.dtypes import F32, F64, FLOATS, I32, DType
from fusedsl.ir.index import Index, Var, flatten
from fusedsl.ir.monoids import Monoid, State
from fusedsl.ir.predicate import Predicate
from fusedsl.kernel.builder import Builder
from fusedsl.kernel.loop_tree import Loop, Nest
from fusedsl.kernel.nodes import Buffer, Memory, Tile, TileVar, Value

PERIOD = 32  # terms that an accumulator takes before the next takes it
_EXACT = ("max", "min", "argmax", "argmin")


class _Accumulator(NamedTuple):
    buffers: list[Buffer]  # one for each part of the state
    offsets: list[Index]
    variables: list[Var]  # that index any of them


class Accumulation:
    """Calls `deliver` with the state of each element, once this program has absorbed its share.

    With `widens_sums`, float32 sums are carried from turn to turn in float64. The gradient of a
    softmax is a difference of two such sums, which magnifies every rounding after a dominant term.
    """

    def __init__(
        self,
        builder: Builder,
        nest: Nest,
        monoid: Monoid,
        folds_early: bool,
        widens_sums: bool,
        deliver: Callable[[State], None],
    ) -> None:
        self.builder, self.nest, self.monoid, self.deliver = builder, nest, monoid, deliver
        self._open: list[_Accumulator] = []
        self._widened = {
            part for part in monoid.summed_parts if widens_sums and monoid.identity[part][1] == F32
        }
        in_tile = Tile(v for v in nest.reduced if isinstance(v, TileVar) and v.extent > 1)
        is_looped = any(self.carries(loop) for loop in nest.loops)
        # Folding across lanes is slow, so it waits for the end. Folding whole vectors is not.
        self._late = Tile(v for v in in_tile if is_looped and (v.is_vector or not folds_early))
        self._early = in_tile - self._late

    def carries(self, loop: Loop) -> bool:
        return loop.variable in self.nest.reduced and not loop.is_grid and loop.variable.extent > 1

    def absorb(self, operands: Sequence[Value]) -> None:
        # Lanes whose element does not exist may absorb junk, since they are never stored.
        margins, reduced = self.nest.iteration[1].margins, self.nest.reduced
        counted = Predicate(tuple(m for m in margins if not m.leaves.isdisjoint(reduced)))
        real = self.builder.holds(counted)
        state = self.monoid.absorb(self.builder, tuple(operands), real, self._early)
        if (taken := self._taken()) is None:
            return self._pass_on(state)
        before, state = self._read(self._open[-1]), self._converted(state, F64)
        self._write(self._open[-1], self.monoid.append(self.builder, before, state, taken))

    def _taken(self) -> Value | None:
        """How many operands each lane that is still real has in its accumulator, if all agree."""
        loops = [loop for loop in self.nest.loops if self.carries(loop)]
        if self._early or not loops or self._levels(loops[-1]) > 1:
            return None
        turn, margins = loops[-1].variable, self.nest.iteration[1].margins
        if any(margin.coefficient(turn) > 0 or margin.divides_by(turn) for margin in margins):
            return None  # a lane may be idle first and real later
        return self.builder.index_value(Index.of(turn), I32)

    @contextmanager
    def around(self, loop: Loop) -> Iterator[None]:
        """Start accumulators before `loop`, and pass them on after."""
        with ExitStack() as accumulators:
            for _ in range(self._levels(loop)):
                accumulators.enter_context(self._accumulating(loop))
            yield

    def _levels(self, loop: Loop) -> int:
        """Schedulers split a long loop. One that a user left whole gets the same accuracy here."""
        rounds = any(dtype in FLOATS for _, dtype in self.monoid.identity)
        is_long = rounds and loop.variable.extent > 2 * PERIOD and self.monoid.name not in _EXACT
        is_long = is_long and not self.nest.multiplies_tiles  # each turn has summed many terms
        is_long = is_long and not self._widened
        return math.ceil(math.log(loop.variable.extent, PERIOD)) if is_long else 1

    def end_iteration(self, loop: Loop) -> None:
        """Now and then, empty each accumulator of a long loop into the next."""
        builder, turn = self.builder, Index.of(loop.variable)
        identity = tuple(builder.constant(*part) for part in self.monoid.identity)
        for level in range(1, self._levels(loop)):
            is_due = builder.holds(Predicate.all_of([-((turn + 1) % PERIOD**level)]))
            low, high = self._open[-level], self._open[-level - 1]
            with self._over(low):
                part, total = self._read(low), self._read(high)
                joined = self.monoid.combine(builder, total, part)
                for accumulator, new, old in ((high, joined, total), (low, identity, part)):
                    pairs = zip(new, old, strict=True)
                    self._write(
                        accumulator, tuple(builder.compute("select", is_due, *p) for p in pairs)
                    )

    @contextmanager
    def _accumulating(self, loop: Loop) -> Iterator[None]:
        builder, kept = self.builder, self.nest.kept_from(loop.depth)
        variables = [v for v in self.nest.variables if v in kept or v in self._late]
        accumulator = _Accumulator([], [], variables)
        for part, (_, dtype) in enumerate(self.monoid.identity):
            own = [v for v in variables if not isinstance(v, TileVar) or self._varies(part, v)]
            name, shape = self.nest.body.tensor.name, [variable.extent for variable in own]
            carried = F64 if part in self._widened else dtype
            accumulator.buffers.append(builder.allocate(name, carried, shape, Memory.ACCUMULATOR))
            accumulator.offsets.append(flatten([Index.of(v) for v in own], shape))
        with self._over(accumulator):
            identity = tuple(builder.constant(*part) for part in self.monoid.identity)
            self._write(accumulator, self._converted(identity, F64))
        self._open.append(accumulator)
        yield
        self._open.pop()
        with self._over(accumulator):
            state = self._read(accumulator)
            if self._late and not self._open:
                state = self.monoid.fold(builder, state, self._late)
            self._pass_on(state)

    def _varies(self, part: int, variable: TileVar) -> bool:
        operands, body = self.monoid.operands_behind(part), self.nest.body
        if operands is None or not self.nest.multiplies_tiles:
            return True
        behind = set().union(*(body.variables_behind[body.results[n]] for n in operands))
        point = zip(body.variables, self.nest.iteration[0], strict=True)
        return any(own in behind and variable in index.leaves for own, index in point)

    def _pass_on(self, state: State) -> None:
        if not self._open:
            return self.deliver(self._converted(state, F32))
        accumulator, state = self._open[-1], self._converted(state, F64)
        self._write(accumulator, self.monoid.combine(self.builder, self._read(accumulator), state))

    def _converted(self, state: State, dtype: DType) -> State:
        """Returns `state` with its widened sums in `dtype`."""
        return tuple(
            self.builder.convert(value, dtype) if part in self._widened else value
            for part, value in enumerate(state)
        )

    @contextmanager
    def _over(self, accumulator: _Accumulator) -> Iterator[None]:
        with ExitStack() as loops:
            for variable in accumulator.variables:
                if not isinstance(variable, TileVar):
                    loops.enter_context(self.builder.loop(variable))
            yield

    def _read(self, accumulator: _Accumulator) -> State:
        return tuple(map(self.builder.load, accumulator.buffers, accumulator.offsets))

    def _write(self, accumulator: _Accumulator, state: State) -> None:
        for part in zip(accumulator.buffers, accumulator.offsets, state, strict=True):
            self.builder.store(*part)
