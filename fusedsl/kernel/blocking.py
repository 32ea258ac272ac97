"""Cuts the large tiles of a contraction into loops over vectors, for a CPU.

Each store, and each tile that is kept, gets a nest of loops: a sweep. A product is made a few rows
of a panel at a time, in registers. A factor's arithmetic is done as it is copied into panels.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from fusedsl.ir.dtypes import F32, F64, DType
from fusedsl.ir.index import Data, Index
from fusedsl.ir.monoids import Plain
from fusedsl.kernel.builder import Builder
from fusedsl.kernel.keeping import LIGHT, Keeping, Kept, cost_of, last_of
from fusedsl.kernel.nodes import (
    Allocate,
    Buffer,
    Contract,
    Fold,
    ForLoop,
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
from fusedsl.kernel.panels import Box, Cut, Home, Panels, Point, boxes, whole
from fusedsl.kernel.tiles import in_order, row_major, shape_of, size_of
from fusedsl.schedule.target import Target

MOST_COPIES = 256  # of a statement, for a tile that is simply unrolled
HEAVY = 40  # operations, which are not worth unrolling


def has_large_tiles(kernel: Kernel) -> bool:
    return any(
        isinstance(s, Contract) or (size_of(s.tile) > MOST_COPIES and not vector_of(s.tile))
        for s in walk(kernel.body)
    )


def cut_into_vectors(kernel: Kernel, target: Target) -> Kernel:
    cutter = _Cutter(kernel, target)
    cutter.block(kernel.body)
    return replace(kernel, body=cutter.builder.finish())


def _taken_in_whole_tiles(statements: Sequence[Statement]) -> dict[Buffer, Tile]:
    """Only a buffer that all its accesses see as rows of like tiles may get another layout."""
    accesses = [s for s in statements if isinstance(s, Load | Store)]
    tiles = {access.buffer: access.tile for access in accesses if isinstance(access, Store)}
    for access in (x for x in accesses if x.buffer.memory is not Memory.GLOBAL):
        start, size = access.offset - row_major(access.tile), size_of(access.tile)
        is_whole = not tile_of([start]) and start // size * size == start
        is_whole &= access.buffer.size % size == 0
        if not is_whole or shape_of(access.tile) != shape_of(tiles.get(access.buffer, Tile())):
            tiles.pop(access.buffer, None)
    return tiles


class _Cutter:
    def __init__(self, kernel: Kernel, target: Target) -> None:
        self.builder, self.keeping = Builder(), Keeping(kernel.body)
        statements = list(walk(kernel.body))
        widest = max((s.dtype.itemsize for s in statements if isinstance(s, Contract)), default=4)
        self.panels = Panels(target.lanes, target.registers * 4 // widest)
        self.tiles = _taken_in_whole_tiles(statements)
        self.private: dict[Buffer, Buffer] = {}  # the new one for each old one, laid out in panels
        self.unchanged: dict[Any, Any] = {}  # the same for those that keep their layout
        self.homes: dict[Kept, Home] = {}

    def block(self, statements: Sequence[Statement]) -> None:
        outside = dict(self.homes)
        for statement in statements:
            match statement:
                case ForLoop(variable=variable, limit=limit, body=body):
                    with self.builder.loop(variable, limit):
                        self.block(body)
                case Allocate(buffer=old) if old not in self.tiles:
                    new = self.builder.allocate(old.name, old.dtype, old.shape, old.memory)
                    self.unchanged[old] = new
                case Allocate(buffer=old):
                    tile = self.tiles[old]
                    shape = (old.size // size_of(tile), self.panels.room(tile, last_of(tile)))
                    memory = Memory.PANELS if old.memory is Memory.STAGED else old.memory
                    self.private[old] = self.builder.allocate(old.name, old.dtype, shape, memory)
                case Store():
                    self._store(statement)
                case Value():  # the plain copy first, which the others are made from
                    plain = Kept.plainly(statement)
                    for kept in sorted(self.keeping.copies[statement], key=lambda k: k != plain):
                        self._keep(kept)
                case _:
                    raise NotImplementedError(type(statement))
        self.homes = outside

    def _home_of(self, access: Load | Store) -> Home:
        buffer, tile = self.private[access.buffer], access.tile
        number = (access.offset - row_major(tile)) // size_of(tile)
        return Home(buffer, number * buffer.shape[1], tile, last_of(tile))

    def _is_at_hand(self, statement: Statement) -> bool:
        return isinstance(statement, Value) and Kept.plainly(statement) in self.homes

    def _read(self, home: Home, at: Point) -> Value:
        return self.builder.load(home.buffer, self.panels.offset(home, at))

    def _write(self, home: Home, at: Point, value: Value) -> None:
        converted = self.builder.convert(value, home.buffer.dtype)
        self.builder.store(home.buffer, self.panels.offset(home, at), converted)

    def _keep(self, kept: Kept) -> None:
        (value, along, dtype), is_plain = kept, kept == Kept.plainly(kept.value)
        if kept in self.homes:
            return
        match value:
            case Load(buffer=Buffer(memory=Memory.STAGED) as old) if is_plain and old in self.tiles:
                if not self.keeping.is_overwritten(value):
                    self.homes[kept] = self._home_of(value)
                    return
        shape = [self.panels.room(value.tile, along)]
        buffer = self.builder.allocate("tile", dtype, shape, Memory.PANELS)
        home = Home(buffer, Index(), value.tile, along)
        if is_plain and isinstance(value, Fold):
            self._fold(value, home)
        elif is_plain and (follower := self.keeping.followers.get(value)):
            self._keep_with(follower, value, home)
        else:
            for at, result in self._sweep(value, value.tile, along):
                self._write(home, at, result)
        self.homes[kept] = home

    def _keep_with(self, follower: Kept, value: Value, home: Home) -> None:
        """Writes `value` to its `home`, and keeps `follower` in the same sweep."""
        buffer = self.builder.allocate("tile", follower.dtype, home.buffer.shape, Memory.PANELS)
        other = home._replace(buffer=buffer)
        for at, result in self._sweep(follower.value, value.tile, home.along):
            own = self._evaluate(self._cone(value), at, {})
            self._write(home, at, own)
            self._write(other, at, result)
        self.homes[follower] = other

    def _store(self, store: Store) -> None:
        is_private, along = store.buffer in self.private, last_of(store.tile)
        for at, result in self._sweep(store.value, store.tile, along, store):
            if is_private:
                self._write(self._home_of(store), at, result)
            else:
                offset, predicate = store.offset.substitute(at), store.predicate.substitute(at)
                buffer = self.unchanged.get(store.buffer, store.buffer)
                self.builder.store(buffer, offset, result, predicate)

    def _cone(self, value: Value) -> list[Value]:
        """What a sweep computes or loads for `value`, operands first."""
        found: dict[Value, None] = {}
        pending = [(value, False)]
        while pending:
            current, is_ready = pending.pop()
            if is_ready or self._is_at_hand(current) or isinstance(current, Contract):
                found[current] = None
            elif current not in found:
                pending += [(current, True), *((x, False) for x in current.uses())]
        return list(found)

    def _work(self, cone: Sequence[Value]) -> int:
        return sum(cost_of(value) for value in cone if not self._is_at_hand(value))

    def _products(self, cone: Sequence[Value]) -> list[Contract]:
        return [x for x in cone if isinstance(x, Contract) and not self._is_at_hand(x)]

    def _reaches_memory(self, statement: Statement) -> bool:
        is_access = isinstance(statement, Load | Store) and statement.buffer not in self.private
        return is_access and not self._is_at_hand(statement)

    def _is_turned(self, statement: Statement, along: TileVar | None) -> bool:
        """Whether it lies along the other dimension, so that squares must be transposed."""
        if along not in statement.tile or len(statement.tile) < 2:
            return False
        if isinstance(statement, Load | Store) and self._reaches_memory(statement):
            return any(statement.offset.coefficient(v) == 1 for v in statement.tile - {along})
        is_read = self._is_at_hand(statement) or isinstance(statement, Load | Contract)
        return is_read and along != last_of(statement.tile)

    def _prepared(self, value: Value, along: TileVar | None, may_multiply: bool) -> list[Value]:
        """The cone of `value`, after keeping what would not suit one loop with the rest."""
        cone = self._cone(value)
        is_light = self._work(cone) <= LIGHT
        turned, products = [x for x in cone if self._is_turned(x, along)], self._products(cone)
        if may_multiply and is_light and not turned:
            products = products[1:]
        for part in [*products, *(x for x in turned if not is_light)]:
            self._keep(Kept.plainly(part))
        return self._cone(value)

    def _sweep(
        self, value: Value, tile: Tile, along: TileVar | None, *stores: Store
    ) -> Iterator[tuple[Point, Value]]:
        """Opens loops over `tile`, and gives the vectors of `value` in their bodies."""
        turns = any(self._is_turned(store, along) for store in stores)
        if turns and self._work(self._cone(value)) > LIGHT:
            self._keep(Kept.plainly(value))
        cone = self._prepared(value, along, may_multiply=not turns)
        cuts = self._cuts(cone, tile, along, stores) if along else []
        for box in self._even_boxes(whole(tile), cuts, along):
            at = self.panels.point(box, along)
            known = {product: self._multiply(product, at) for product in self._products(cone)}
            yield at, self._evaluate(cone, at, known)

    def _even_boxes(self, box: Box, cuts: Sequence[Cut], along: TileVar | None) -> Iterator[Box]:
        for part in boxes(self.builder, box, cuts):
            yield from self.panels.even_parts(part, along)

    def _cuts(
        self, cone: Sequence[Value], tile: Tile, along: TileVar, stores: Sequence[Store]
    ) -> list[Cut]:
        others, lanes = in_order(tile - {along}), self.panels.lanes
        panels, statements = [(along, self.panels.width)], [*cone, *stores]
        if self._products(cone):
            return panels + [(v, self.panels.rows_in_registers(along)) for v in others]
        if any(self._is_turned(statement, along) for statement in statements):
            return panels + [(v, lanes) for v in (along, *others)]
        rows = [(v, 1) for v in others]
        vectors = [(along, lanes)] if self._work(cone) > HEAVY else []
        is_streamed = any(self._reaches_memory(s) and s.tile == tile for s in statements)
        return (rows + panels if is_streamed else panels + rows) + vectors

    def _accumulator(self, tile: Tile, start: Any, dtype: DType) -> tuple[Buffer, Index]:
        buffer = self.builder.allocate("sum", dtype, [size_of(tile)], Memory.ACCUMULATOR)
        self.builder.store(buffer, row_major(tile), self.builder.constant(start, dtype))
        return buffer, row_major(tile)

    def _multiply(self, product: Contract, at: Point) -> Value:
        """Computes the vectors of `product` at a point, as the sum of its chains of terms."""
        builder, axis = self.builder, product.axis
        homes = [self.homes[factor] for factor in self.keeping.factors[product]]
        panels = [(axis, self.panels.width)] if homes[0].along == axis else []
        result = None
        for chain in self.panels.chains(axis, product.arguments[0].dtype):
            total = self._accumulator(tile_of(at.values()), 0, product.dtype)
            for box in boxes(builder, chain, [*panels, (axis, 1)]):
                left, right = (self._read(home, at | {axis: box[axis][0]}) for home in homes)
                builder.store(*total, builder.multiply_add(left, right, builder.load(*total)))
            part = builder.load(*total)
            result = part if result is None else builder.compute("add", result, part)
        assert result is not None
        return result

    def _fold(self, fold: Fold, home: Home) -> None:
        builder, operation, swept = self.builder, fold.operation, fold.tile | fold.axes
        along = in_order(swept)[-1]
        cone = self._prepared(fold.operand, along, may_multiply=False)
        outer, inner = self._cuts_of_fold(fold, along, self._work(cone))
        identity, panels = Plain(operation, fold.dtype).identity[0][0], self.panels
        # Once a total holds a dominant term, each later addition would round at that term's size.
        wide = F64 if (operation, fold.dtype) == ("add", F32) else fold.dtype
        for box in self._even_boxes(whole(swept), outer, None if along in fold.axes else along):
            vectors = (panels.vector(part[along][1]) for part in panels.even_parts(box, along))
            totals = {lanes: self._accumulator(lanes, identity, wide) for lanes in vectors}
            for part in self._even_boxes(box, inner, along):
                at, lanes = panels.point(part, along), panels.vector(part[along][1])
                unrolled, total = tile_of(at.values()) - lanes, totals[lanes]
                value = builder.fold(operation, self._evaluate(cone, at, {}), unrolled)
                value = builder.convert(value, wide)
                builder.store(*total, builder.compute(operation, builder.load(*total), value))
            results = (
                builder.fold(
                    operation, builder.load(*total), lanes if along in fold.axes else Tile()
                )
                for lanes, total in totals.items()
            )
            result = functools.reduce(functools.partial(builder.compute, operation), results)
            self._write(home, panels.point({v: box[v] for v in fold.tile}, along), result)

    def _cuts_of_fold(self, fold: Fold, along: TileVar, work: int) -> tuple[list[Cut], list[Cut]]:
        """Those outside one vector of totals, and those that it runs over."""
        copies = 8 if work <= LIGHT else 4 if work <= HEAVY else 1
        panels, lanes = (along, self.panels.width), self.panels.lanes
        kept = [(v, 1) for v in in_order(fold.tile - {along})]
        if along not in fold.axes:
            return [*kept, panels, (along, lanes)], [(v, copies) for v in in_order(fold.axes)]
        rows = [(v, 1) for v in in_order(fold.axes - {along})]
        return kept, [*rows, panels, (along, copies * lanes)]

    def _evaluate(self, cone: Sequence[Value], at: Point, known: Mapping[Any, Value]) -> Value:
        """The last value of `cone`."""
        new, where = {**self.unchanged, **known}, dict[Any, Index](at)
        for value in (value for value in cone if value not in known):
            if self._is_at_hand(value):
                new[value] = self._read(self.homes[Kept.plainly(value)], at)
            elif isinstance(value, Load) and value.buffer in self.private:
                new[value] = self._read(self._home_of(value), at)
            else:
                data = (x for index in value.indices for x in index.leaves if isinstance(x, Data))
                where |= {leaf: self._as_index(new[leaf.source], leaf.extent) for leaf in data}
                new[value] = self.builder.again(value, new, where)
        return new[cone[-1]]

    def _as_index(self, value: Value, extent: int) -> Index:
        """Clamped again if it has been through scratch, where the proofs lose sight of it."""
        builder, limits = self.builder, {"max": 0, "min": extent - 1}
        for operation, limit in limits.items() if isinstance(value, Load) else ():
            value = builder.compute(operation, value, builder.constant(limit, value.dtype))
        return builder.as_index(value, extent)
