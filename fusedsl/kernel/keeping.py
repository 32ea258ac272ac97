"""Which of a kernel's large tiles a CPU keeps in scratch memory.

The others are computed again, a few vectors at a time, in each loop that needs them.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fusedsl.ir.dtypes import DType
from fusedsl.ir.operations import OPERATIONS
from fusedsl.kernel.nodes import (
    Block,
    Compute,
    Contract,
    Fold,
    Load,
    Memory,
    Statement,
    Store,
    Tile,
    TileVar,
    Value,
)
from fusedsl.kernel.tiles import in_order

REPEAT_UP_TO = 6  # operations, which take no longer than a store and a load
LIGHT = 12  # operations, which can share a loop with a product, and are worth unrolling


class Kept(NamedTuple):
    """A value as it lies in scratch."""

    value: Value
    along: TileVar | None  # the dimension that is contiguous
    dtype: DType

    @staticmethod
    def plainly(value: Value) -> Kept:
        return Kept(value, last_of(value.tile), value.dtype)


Sweep = Kept | Store  # what a nest of loops is made for


def last_of(tile: Tile) -> TileVar | None:
    return in_order(tile)[-1] if tile else None


def cost_of(value: Value) -> int:
    return OPERATIONS[value.operation].cost if isinstance(value, Compute) else 0


class Keeping:
    def __init__(self, body: Sequence[Statement]) -> None:
        self.copies: dict[Value, dict[Kept, None]] = defaultdict(dict)
        self.factors: dict[Contract, tuple[Kept, Kept]] = {}  # the one that gives scalars first
        self._depth = dict(_depths(body, 0))
        self._place = {statement: place for place, statement in enumerate(self._depth)}
        self._last_store = {s.buffer: n for s, n in self._place.items() if isinstance(s, Store)}
        self._work: dict[Value, int] = {}  # since the last load or reduction
        self._source: dict[Value, Load | None] = {}  # in memory, if it is made from that alone
        for value in (s for s in self._depth if isinstance(s, Value)):
            self._measure(value)
        self._sweeps: dict[Value, set[Sweep]] = defaultdict(set)  # that would compute each value
        for statement in reversed(self._depth):
            self._decide(statement)
        self.followers = dict(self._followers())

    def is_kept(self, value: Value) -> bool:
        return Kept.plainly(value) in self.copies[value]

    def is_overwritten(self, load: Load) -> bool:
        """Whether a later statement stores to its buffer, so that it cannot be loaded again."""
        return self._last_store.get(load.buffer, -1) > self._place[load]

    def _followers(self) -> Iterator[tuple[Value, Kept]]:
        """Pairs a costly kept value with the next one, if mere arithmetic leads from it to that.

        In one sweep, the divisions of `exp(x) / total` overlap with the exponentials.
        """
        leader: Value | None = None
        reached: set[Value] = set()
        for statement in self._depth:
            if not isinstance(statement, Compute):
                leader = None
                continue
            follows = leader is not None and not reached.isdisjoint(statement.operands)
            if not follows or leader is None or statement.tile != leader.tile:
                is_costly = self.is_kept(statement) and cost_of(statement) > LIGHT
                leader, reached = statement if is_costly else None, {statement}
            elif not self.copies[statement]:
                reached.add(statement)
            else:
                first = next(iter(self.copies[statement]))
                is_near = self._depth[statement] == self._depth[leader]
                if is_near and first.along == last_of(leader.tile):
                    yield leader, first
                leader = None

    def _measure(self, value: Value) -> None:
        operands = value.operands if isinstance(value, Compute) else ()
        self._work[value] = cost_of(value) + max((self._work[x] for x in operands), default=0)
        if isinstance(value, Load) and value.buffer.memory is Memory.GLOBAL:
            self._source[value] = value
        elif isinstance(value, Load | Contract | Fold):
            self._source[value] = None
        elif sources := [
            self._source[x] for x in operands if x.tile == value.tile and x in self._source
        ]:
            self._source[value] = None if None in sources else sources[0]

    def _decide(self, statement: Statement) -> None:
        if isinstance(statement, Store):
            sweeps: set[Sweep] = {statement}
        elif isinstance(statement, Value):
            if self._must_keep(statement):
                self.copies[statement][Kept.plainly(statement)] = None
            sweeps = {*self.copies[statement], *self._sweeps[statement]}
            sweeps = {Kept.plainly(statement)} if self.is_kept(statement) else sweeps
        else:
            return
        if isinstance(statement, Contract):
            self._pack(statement)
        else:
            for operand in statement.uses():
                self._sweeps[operand] |= sweeps

    def _pack(self, product: Contract) -> None:
        along = last_of(product.tile)
        scalars, vectors = sorted(product.arguments, key=lambda factor: along in factor.tile)
        source = self._source.get(scalars)
        as_it_lies = [v for v in scalars.tile if source and source.offset.coefficient(v) == 1]
        self.factors[product] = (
            Kept(scalars, as_it_lies[0] if as_it_lies else last_of(scalars.tile), product.dtype),
            Kept(vectors, along, product.dtype),
        )
        for factor in self.factors[product]:
            self.copies[factor.value][factor] = None

    def _must_keep(self, value: Value) -> bool:
        sweeps = [*self.copies[value], *self._sweeps[value]]
        ends = [sweep if isinstance(sweep, Store) else sweep.value for sweep in sweeps]
        is_repeated = any(
            self._depth[end] > self._depth[value] or _swept_by(end) > value.tile for end in ends
        )
        match value:
            case Contract():  # one sweep can take it straight from the registers
                return len(ends) != 1 or is_repeated
            case Fold():
                return True
            case Load(buffer=buffer) if buffer.memory is Memory.ACCUMULATOR:
                last = max(self._place[end] for end in ends)
                between = list(self._depth)[self._place[value] : last]
                is_stale = any(isinstance(s, Store) and s.buffer is buffer for s in between)
                return is_stale or any(self._depth[end] > self._depth[value] for end in ends)
            case Load() if self.is_overwritten(value):
                return True
        return self._work[value] > (0 if is_repeated else REPEAT_UP_TO) and (
            is_repeated or len(sweeps) > 1
        )


def _swept_by(end: Statement) -> Tile:
    return end.tile | end.axes if isinstance(end, Fold) else end.tile


def _depths(statements: Sequence[Statement], depth: int) -> Iterator[tuple[Statement, int]]:
    for statement in statements:
        yield statement, depth
        if isinstance(statement, Block):
            yield from _depths(statement.body, depth + 1)
