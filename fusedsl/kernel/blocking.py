"""Cuts the large tiles of a contraction into loops over vectors, for a CPU.

Tiles lie in scratch memory as panels a few vectors wide. A product is made a few rows of a panel at
a time, in registers. Copying a factor into panels is also when its arithmetic is done.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from fusedsl.ir.dtypes import DType
from fusedsl.ir.index import Data, Index, flatten
from fusedsl.ir.monoids import Plain
from fusedsl.kernel import nodes
from fusedsl.kernel.builder import Builder
from fusedsl.kernel.keeping import Keeping, Kept, cost_of, last_of
from fusedsl.kernel.nodes import (
    Buffer,
    Contract,
    Fold,
    Kernel,
    Load,
    Memory,
    Statement,
    Store,
    Tile,
    TileVar,
    Value,
    tile_of,
    vector_of,
    walk,
)
from fusedsl.kernel.tiles import in_order, row_major, size_of
from fusedsl.schedule.target import Target

MOST_COPIES = 256  # of a statement, for a tile that is simply unrolled
LIGHT, HEAVY = 12, 40  # operations, which are worth unrolling many times, and not at all
MOST_ROWS = 12

Box = dict[TileVar, tuple[Index, int]]  # a start and a length along each dimension of a large tile
Point = dict[TileVar, Index]  # in a large tile, for each element of a small one


class _Home(NamedTuple):
    """Where a large tile lies in private memory."""

    buffer: Buffer
    start: Index
    tile: Tile
    along: TileVar | None


def has_large_tiles(kernel: Kernel) -> bool:
    return any(
        isinstance(s, Contract) or (size_of(s.tile) > MOST_COPIES and not vector_of(s.tile))
        for s in walk(kernel.body)
    )


def cut_into_vectors(kernel: Kernel, target: Target) -> Kernel:
    cutter = _Cutter(kernel, target)
    cutter.block(kernel.body)
    return replace(kernel, body=cutter.builder.finish())


class _Cutter:
    def __init__(self, kernel: Kernel, target: Target) -> None:
        self.builder, self.keeping, self.lanes = Builder(), Keeping(kernel.body), target.lanes
        statements = list(walk(kernel.body))
        widest = max((s.dtype.itemsize for s in statements if isinstance(s, Contract)), default=4)
        self.registers = target.registers * 4 // widest  # in elements
        self.panel = max(self.registers // 8, self.lanes)
        self.tiles = {s.buffer: s.tile for s in statements if isinstance(s, Store)}
        self.buffers: dict[Buffer, Buffer] = {}
        self.homes: dict[Kept, _Home] = {}

    def block(self, statements: Sequence[Statement]) -> None:
        for statement in statements:
            match statement:
                case nodes.ForLoop(variable=variable, limit=limit, body=body):
                    with self.builder.loop(variable, limit):
                        self.block(body)
                case nodes.Allocate(buffer=old):
                    tile = self.tiles[old]
                    shape = (old.size // size_of(tile), self._room(tile, last_of(tile)))
                    memory = Memory.PANELS if old.memory is Memory.STAGED else old.memory
                    self.buffers[old] = self.builder.allocate(old.name, old.dtype, shape, memory)
                case Store():
                    self._store(statement)
                case Value():
                    copies = self.keeping.copies[statement]
                    for kept in sorted(copies, key=lambda k: k != Kept.plainly(statement)):
                        self._keep(kept)

    def _room(self, tile: Tile, along: TileVar | None) -> int:
        if along is None or along.extent <= self.panel:
            return size_of(tile)
        return size_of(tile - {along}) * (along.extent + -along.extent % self.panel)

    def _offset(self, home: _Home, at: Point) -> Index:
        if home.along is None:
            return home.start
        width, rows = min(home.along.extent, self.panel), in_order(home.tile - {home.along})
        place = [at[home.along] // width, *(at[v] for v in rows), at[home.along] % width]
        return home.start + flatten(place, [1, *(v.extent for v in rows), width])

    def _home_of(self, access: Load | Store) -> _Home:
        buffer, tile = self.buffers[access.buffer], access.tile
        number = (access.offset - row_major(tile)) // size_of(tile)
        return _Home(buffer, number * buffer.shape[1], tile, last_of(tile))

    def _keep(self, kept: Kept) -> None:
        value, along, dtype = kept
        if kept in self.homes:
            return
        is_staged = isinstance(value, Load) and value.buffer.memory is Memory.STAGED
        if isinstance(value, Load) and is_staged and kept == Kept.plainly(value):
            self.homes[kept] = self._home_of(value)
            return
        buffer = self.builder.allocate(
            "tile", dtype, [self._room(value.tile, along)], Memory.PANELS
        )
        home = _Home(buffer, Index(), value.tile, along)
        if isinstance(value, Fold) and kept == Kept.plainly(value):
            self._fold(value, home)
        else:
            for at, result in self._sweep(value, value.tile, along):
                self.builder.store(
                    buffer, self._offset(home, at), self.builder.convert(result, dtype)
                )
        self.homes[kept] = home

    def _store(self, store: Store) -> None:
        tile, builder = store.tile, self.builder
        if store.buffer in self.buffers:
            home = self._home_of(store)
            for at, result in self._sweep(store.value, tile, home.along):
                builder.store(home.buffer, self._offset(home, at), result)
            return
        for at, result in self._sweep(store.value, tile, last_of(tile), store):
            builder.store(
                store.buffer, store.offset.substitute(at), result, store.predicate.substitute(at)
            )

    def _cone(self, value: Value) -> list[Value]:
        """What a sweep computes or loads for `value`, operands first."""
        found: dict[Value, None] = {}
        pending = [(value, False)]
        while pending:
            current, is_ready = pending.pop()
            is_leaf = Kept.plainly(current) in self.homes or isinstance(current, Contract)
            if is_ready or is_leaf:
                found[current] = None
            elif current not in found:
                pending += [(current, True), *((x, False) for x in current.uses())]
        return list(found)

    def _work(self, cone: Sequence[Value]) -> int:
        return sum(cost_of(value) for value in cone if Kept.plainly(value) not in self.homes)

    def _is_turned(self, statement: Statement, along: TileVar | None) -> bool:
        """Whether memory runs along the other dimension, so that squares must be transposed."""
        if along not in statement.tile or len(statement.tile) < 2:
            return False
        if self._is_in_memory(statement):
            assert isinstance(statement, Load | Store)
            return any(statement.offset.coefficient(v) == 1 for v in statement.tile - {along})
        is_read = isinstance(statement, Value) and Kept.plainly(statement) in self.homes
        return (is_read or isinstance(statement, Load | Contract)) and along != last_of(
            statement.tile
        )

    def _is_in_memory(self, statement: Statement) -> bool:
        if isinstance(statement, Load) and Kept.plainly(statement) in self.homes:
            return False
        return isinstance(statement, Load | Store) and statement.buffer.memory is Memory.GLOBAL

    def _prepared(self, value: Value, along: TileVar | None, may_multiply: bool) -> list[Value]:
        """The cone of `value`, after keeping what would not suit one loop with the rest."""
        cone = self._cone(value)
        is_light = self._work(cone) <= LIGHT
        turned = [x for x in cone if self._is_turned(x, along)]
        products = [
            x for x in cone if isinstance(x, Contract) and Kept.plainly(x) not in self.homes
        ]
        if may_multiply and is_light and not turned:
            products = products[1:]
        for part in [*products, *(x for x in turned if not is_light and x is not value)]:
            self._keep(Kept.plainly(part))
        return self._cone(value)

    def _sweep(
        self, value: Value, tile: Tile, along: TileVar | None, store: Store | None = None
    ) -> Iterator[tuple[Point, Value]]:
        """Opens loops over `tile`, and gives the vectors of `value` in their bodies."""
        turns = store is not None and self._is_turned(store, along)
        if turns and self._work(self._cone(value)) > LIGHT:
            self._keep(Kept.plainly(value))
        cone = self._prepared(value, along, may_multiply=not turns)
        whole: Box = {v: (Index(), v.extent) for v in in_order(tile)}
        product = next(
            (x for x in cone if isinstance(x, Contract) and Kept.plainly(x) not in self.homes), None
        )
        for box in self._boxes(whole, self._cuts(cone, tile, along, store, product is not None)):
            at = self._point(box, along)
            known: dict[Value, Value] = (
                {} if product is None else {product: self._multiply(product, at)}
            )
            yield at, self._evaluate(cone, at, known)[value]

    def _cuts(
        self,
        cone: Sequence[Value],
        tile: Tile,
        along: TileVar | None,
        store: Store | None,
        multiplies: bool,
    ) -> list[tuple[TileVar, int]]:
        """The loops of a sweep, outermost first, each as a dimension and a step along it."""
        if along is None:
            return []
        others, panels = in_order(tile - {along}), [(along, self.panel)]
        statements: list[Statement] = [*cone, *([store] if store else [])]
        if multiplies:
            width = max(min(along.extent, self.panel), self.lanes)
            rows = min((self.registers - width - 2 * self.lanes) // width, MOST_ROWS)
            return panels + [(v, max(rows, 1)) for v in others]
        if any(self._is_turned(s, along) for s in statements):
            squares = [(along, self.lanes), *((v, self.lanes) for v in others)]
            return panels + squares
        rows_ = [(v, 1) for v in others]
        vectors = [(along, self.lanes)] if self._work(cone) > HEAVY else []
        is_streamed = any(self._is_in_memory(s) and s.tile == tile for s in statements)
        return (rows_ + panels if is_streamed else panels + rows_) + vectors

    def _boxes(self, box: Box, cuts: Sequence[tuple[TileVar, int]]) -> Iterator[Box]:
        if not cuts:
            yield box
            return
        (variable, step), inner = cuts[0], cuts[1:]
        start, length = box[variable]
        count, rest = divmod(length, step)
        if count:
            turn = self.builder.variable("b", count)
            with self.builder.loop(turn):
                yield from self._boxes(
                    box | {variable: (start + Index.of(turn) * step, step)}, inner
                )
        if rest:
            yield from self._boxes(box | {variable: (start + count * step, rest)}, inner)

    def _point(self, box: Box, along: TileVar | None) -> Point:
        at = {}
        for variable, (start, length) in box.items():
            if variable == along:
                lanes = min(length, self.lanes)
                vectors = Index.of(TileVar.at(1, length // lanes)) * lanes
                at[variable] = start + vectors + Index.of(TileVar.at(0, lanes, is_vector=True))
            else:
                at[variable] = start + Index.of(TileVar.at(2 + variable.position, length))
        return at

    def _accumulator(self, tile: Tile, start: object, dtype: DType) -> tuple[Buffer, Index]:
        buffer = self.builder.allocate("sum", dtype, [size_of(tile)], Memory.ACCUMULATOR)
        self.builder.store(buffer, row_major(tile), self.builder.constant(start, dtype))
        return buffer, row_major(tile)

    def _multiply(self, product: Contract, at: Point) -> Value:
        builder, axis = self.builder, product.axis
        homes = [self.homes[factor] for factor in self.keeping.factors[product]]
        total, place = self._accumulator(tile_of(at.values()), 0, product.dtype)
        panels = [(axis, self.panel)] if homes[0].along == axis else []
        for box in self._boxes({axis: (Index(), axis.extent)}, [*panels, (axis, 1)]):
            left, right = (self._read(home, at | {axis: box[axis][0]}) for home in homes)
            builder.store(
                total, place, builder.multiply_add(left, right, builder.load(total, place))
            )
        return builder.load(total, place)

    def _fold(self, fold: Fold, home: _Home) -> None:
        builder, operation, along = self.builder, fold.operation, last_of(fold.tile | fold.axes)
        assert along is not None
        cone = self._prepared(fold.operand, along, may_multiply=False)
        whole: Box = {v: (Index(), v.extent) for v in in_order(fold.tile | fold.axes)}
        copies = max(1, min(8, 2 * HEAVY // max(self._work(cone), 1)))
        copies = 1 << int(math.log2(copies))
        if along in fold.axes:
            outer = [(v, 1) for v in fold.tile]
            inner = [
                *((v, 1) for v in fold.axes - {along}),
                (along, self.panel),
                (along, copies * self.lanes),
            ]
        else:
            outer, inner = (
                [(along, self.panel), (along, self.lanes)],
                [(v, copies) for v in fold.axes],
            )
        lanes = Tile(
            v for v in [TileVar.at(0, min(along.extent, self.lanes), True)] if v.extent > 1
        )
        for box in self._boxes(whole, outer):
            total, place = self._accumulator(
                lanes, Plain(operation, fold.dtype).identity[0][0], fold.dtype
            )
            for part in self._boxes(box, inner):
                at = self._point(part, along)
                unrolled = tile_of(at.values()) - lanes
                value = builder.fold(
                    operation, self._evaluate(cone, at, {})[fold.operand], unrolled
                )
                builder.store(
                    total, place, builder.compute(operation, builder.load(total, place), value)
                )
            result = builder.fold(
                operation, builder.load(total, place), lanes if along in fold.axes else Tile()
            )
            at = self._point({v: box[v] for v in fold.tile}, along)
            builder.store(home.buffer, self._offset(home, at), result)

    def _read(self, home: _Home, at: Point) -> Value:
        return self.builder.load(home.buffer, self._offset(home, at), written_at=self.builder.level)

    def _evaluate(
        self, cone: Sequence[Value], at: Point, known: dict[Value, Value]
    ) -> dict[Value, Value]:
        builder, new, where = self.builder, dict(known), dict[Any, Index](at)
        for value in (value for value in cone if value not in known):
            if (home := self.homes.get(Kept.plainly(value))) is not None:
                new[value] = self._read(home, at)
                continue
            for leaf in (x for index in value.indices for x in index.leaves if isinstance(x, Data)):
                where[leaf] = self._as_index(new[leaf.source], leaf.extent)
            if isinstance(value, Load) and value.buffer in self.buffers:
                new[value] = self._read(self._home_of(value), at)
            else:
                new[value] = builder.again(value, new, where)
        return new

    def _as_index(self, value: Value, extent: int) -> Index:
        """Clamped again if it has been through scratch, where the proofs lose sight of it."""
        for operation, limit in (
            (("max", 0), ("min", extent - 1)) if isinstance(value, Load) else ()
        ):
            value = self.builder.compute(
                operation, value, self.builder.constant(limit, value.dtype)
            )
        return self.builder.as_index(value, extent)
