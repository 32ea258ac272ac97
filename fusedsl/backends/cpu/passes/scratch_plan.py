"""Decides which of a kernel's large tiles a CPU keeps in scratch, and in which layouts.

The others are rematerialized, a few vectors at a time, in each nest of loops that uses them. In

    s = contract(q, k); t = 0.125 * s; m = fold max(t); p = exp(t - m); o = contract(p, v)

`q`, `k`, `p` and `v` are packed as operands, `m` is kept as a reduction, and `s` as a matmul that
two nests use. Each of those computes the cheap `t` again.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fusedsl.ir.dtypes import DType
from fusedsl.ir.operations import OPERATIONS
from fusedsl.kernel import nodes
from fusedsl.kernel.accesses import in_context
from fusedsl.kernel.nodes import Compute, Contract, Load, Memory, Statement, Store, Value
from fusedsl.kernel.tiles import in_order, widest_tile

# Both are guesses, in vector operations.
RECOMPUTE_UP_TO = 6  # so many take no longer than a store and a load
LIGHT = 12  # so many can follow a micro-kernel in its loop, and are worth unrolling


class Copy(NamedTuple):
    """A value as it lies in scratch."""

    value: Value
    along: nodes.TileVar | None  # the dimension that is contiguous
    dtype: DType

    @staticmethod
    def plain(value: Value) -> Copy:
        return Copy(value, last_of(value.tile), value.dtype)


User = Copy | Store  # what a nest of loops is made for


def last_of(tile: nodes.Tile) -> nodes.TileVar | None:
    return in_order(tile)[-1] if tile else None


def cost_of(value: Value) -> int:
    return OPERATIONS[value.operation].cost if isinstance(value, Compute) else 0


class ScratchPlan:
    def __init__(self, body: Sequence[Statement]) -> None:
        self.copies: dict[Value, dict[Copy, None]] = defaultdict(dict)
        self.operands: dict[Contract, tuple[Copy, Copy]] = {}  # the splatted one first
        self._depth = {statement: len(context.loops) for statement, context in in_context(body)}
        self._place = {statement: place for place, statement in enumerate(self._depth)}
        self._last_store = {s.buffer: n for s, n in self._place.items() if isinstance(s, Store)}
        self._work: dict[Value, int] = {}  # since the last load or reduction
        self._source: dict[Value, Load | None] = {}  # in memory, if it is made from that alone
        for value in (s for s in self._depth if isinstance(s, Value)):
            self._measure(value)
        self._users: dict[Value, set[User]] = defaultdict(set)  # whose loops would compute it
        for statement in reversed(self._depth):
            self._decide(statement)
        self.followers = dict(self._followers())

    def is_kept(self, value: Value) -> bool:
        return Copy.plain(value) in self.copies[value]

    def is_overwritten(self, load: Load) -> bool:
        """Tell whether a later statement stores to its buffer, so it cannot be loaded again."""
        return self._last_store.get(load.buffer, -1) > self._place[load]

    def _followers(self) -> Iterator[tuple[Value, Copy]]:
        """Pair a costly kept value with the next one, if mere arithmetic leads from it to that.

        In one loop, the divisions of `exp(x) / total` overlap with the exponentials.
        """
        leader: Value | None = None
        reached: set[Value] = set()
        for statement in self._depth:
            if not isinstance(statement, Compute):
                leader = None
                continue
            follows = not reached.isdisjoint(statement.operands)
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
        elif isinstance(value, Load | Contract | nodes.TileReduce):
            self._source[value] = None
        elif alike := [x for x in operands if x.tile == value.tile and x in self._source]:
            sources = [self._source[x] for x in alike]
            self._source[value] = None if None in sources else sources[0]

    def _decide(self, statement: Statement) -> None:
        if isinstance(statement, Store):
            users: set[User] = {statement}
        elif isinstance(statement, Value):
            if self._must_keep(statement):
                self.copies[statement][Copy.plain(statement)] = None
            users = {*self.copies[statement], *self._users[statement]}
            users = {Copy.plain(statement)} if self.is_kept(statement) else users
        else:
            return
        if isinstance(statement, Contract):
            self._pack(statement)
        else:
            for operand in statement.uses():
                self._users[operand] |= users

    def _pack(self, matmul: Contract) -> None:
        along = last_of(matmul.tile)
        scalars, vectors = sorted(matmul.arguments, key=lambda operand: along in operand.tile)
        source = self._source.get(scalars)
        as_it_lies = [v for v in scalars.tile if source and source.offset.coefficient(v) == 1]
        self.operands[matmul] = (
            Copy(scalars, as_it_lies[0] if as_it_lies else last_of(scalars.tile), matmul.dtype),
            Copy(vectors, along, matmul.dtype),
        )
        for operand in self.operands[matmul]:
            self.copies[operand.value][operand] = None

    def _must_keep(self, value: Value) -> bool:
        users = [*self.copies[value], *self._users[value]]
        ends = [user if isinstance(user, Store) else user.value for user in users]
        is_repeated = any(
            self._depth[end] > self._depth[value] or widest_tile(end) > value.tile for end in ends
        )
        match value:
            case Contract():  # a single user can take it straight from the registers
                return len(ends) != 1 or is_repeated
            case nodes.TileReduce():
                return True
            case Load(buffer=buffer) if buffer.memory is Memory.ACCUMULATOR:
                last = max(self._place[end] for end in ends)
                between = list(self._depth)[self._place[value] : last]
                is_stale = any(isinstance(s, Store) and s.buffer is buffer for s in between)
                return is_stale or any(self._depth[end] > self._depth[value] for end in ends)
            case Load() if self.is_overwritten(value):
                return True
        if is_repeated:
            return self._work[value] > 0
        return len(users) > 1 and self._work[value] > RECOMPUTE_UP_TO
