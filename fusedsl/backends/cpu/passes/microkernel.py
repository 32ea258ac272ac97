"""Lowers the large tiles of a kernel with a matmul to loops over vectors, as a BLAS does.

Both operands are *packed* into panels in scratch (packing.py), and their elementwise work is done
as they are copied. The *micro-kernel* then keeps MR rows by NR columns of the result in registers
while it runs over K. With AVX2, MR is 6 and NR is 16:

    c[96, 64] = relu(contract(a, b) over k)

    pack a; pack b
    for n < 4:
      for m < 16:
        sum[6, 16] = 0
        for k: sum += packed_a[6*m :+ 6, k] * packed_b[n, k, :]
        c[6*m :+ 6, 16*n :+ 16] = relu(sum)

Each store gets such a nest of loops, and so does each tile that scratch_plan.py keeps. The *cone*
of a nest is all that it computes or loads, back to the tiles that are in scratch already.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from fusedsl.backends.cpu.passes import packing
from fusedsl.backends.cpu.passes.packing import Cut, PackedTile, Point, SubTile
from fusedsl.backends.cpu.passes.scratch_plan import LIGHT, Copy, ScratchPlan, cost_of, last_of
from fusedsl.ir.dtypes import F32, F64, DType
from fusedsl.ir.fusion import postorder
from fusedsl.ir.index import Index
from fusedsl.ir.monoids import BinaryReduction
from fusedsl.kernel import nodes
from fusedsl.kernel.builder import Builder
from fusedsl.kernel.nodes import Buffer, Contract, Load, Memory, Store, Tile, TileVar, Value
from fusedsl.kernel.tiles import MOST_UNROLLED, in_order, row_major, shape_of, size_of, vector_of
from fusedsl.machine.facts import Target

HEAVY = 40  # vector operations in a loop, from which unrolling it is not worth the code; a guess


def has_large_tiles(kernel: nodes.Kernel) -> bool:
    return any(
        isinstance(s, Contract) or (size_of(s.tile) > MOST_UNROLLED and not vector_of(s.tile))
        for s in nodes.walk(kernel.body)
    )


def lower_matmul_tiles(kernel: nodes.Kernel, target: Target) -> nodes.Kernel:
    if not has_large_tiles(kernel):
        return kernel
    cutter = _Cutter(kernel, target)
    cutter.block(kernel.body)
    return replace(kernel, body=cutter.builder.finish())


def _taken_in_whole_tiles(statements: Sequence[nodes.Statement]) -> dict[Buffer, Tile]:
    """Find the buffers that every access sees as a row of like tiles. They may be packed."""
    accesses = [s for s in statements if isinstance(s, Load | Store)]
    tiles = {access.buffer: access.tile for access in accesses if isinstance(access, Store)}
    for access in (x for x in accesses if x.buffer.memory is not Memory.GLOBAL):
        start, size = access.offset - row_major(access.tile), size_of(access.tile)
        is_whole = not nodes.tile_of([start]) and start // size * size == start
        is_whole &= access.buffer.size % size == 0
        if not is_whole or shape_of(access.tile) != shape_of(tiles.get(access.buffer, Tile())):
            tiles.pop(access.buffer, None)
    return tiles


class _Cutter:
    def __init__(self, kernel: nodes.Kernel, target: Target) -> None:
        self.builder, self.plan = Builder(), ScratchPlan(kernel.body)
        statements = list(nodes.walk(kernel.body))
        widest = max((s.dtype.itemsize for s in statements if isinstance(s, Contract)), default=4)
        self.panels = packing.Panels(target.lanes, target.registers * 4 // widest)
        self.tiles = _taken_in_whole_tiles(statements)
        self.private: dict[Buffer, Buffer] = {}  # the new one for each old one, laid out in panels
        self.unchanged: dict[Any, Any] = {}  # the same for those that keep their layout
        self.packed: dict[Copy, PackedTile] = {}

    def block(self, statements: Sequence[nodes.Statement]) -> None:
        outside = dict(self.packed)
        for statement in statements:
            match statement:
                case nodes.ForLoop(variable=variable, limit=limit, body=body):
                    with self.builder.loop(variable, limit):
                        self.block(body)
                case nodes.Allocate(buffer=old) if old not in self.tiles:
                    self.unchanged[old] = self.builder.clone_buffer(old)
                case nodes.Allocate(buffer=old):
                    tile = self.tiles[old]
                    shape = old.size // size_of(tile), self.panels.packed_size(tile, last_of(tile))
                    memory = Memory.PANELS if old.memory is Memory.STAGED else old.memory
                    self.private[old] = self.builder.allocate(old.name, old.dtype, shape, memory)
                case Store():
                    self._store(statement)
                case Value():  # the plain copy first, which the others are made from
                    plain = Copy.plain(statement)
                    for kept in sorted(self.plan.copies[statement], key=lambda k: k != plain):
                        self._keep(kept)
                case _:
                    raise NotImplementedError(type(statement))
        self.packed = outside

    def _packed_tile_of(self, access: Load | Store) -> PackedTile:
        buffer, tile = self.private[access.buffer], access.tile
        number = (access.offset - row_major(tile)) // size_of(tile)
        return PackedTile(buffer, number * buffer.shape[1], tile, last_of(tile))

    def _is_in_scratch(self, statement: nodes.Statement) -> bool:
        return isinstance(statement, Value) and Copy.plain(statement) in self.packed

    def _read(self, home: PackedTile, at: Point) -> Value:
        return self.builder.load(home.buffer, self.panels.offset(home, at))

    def _write(self, home: PackedTile, at: Point, value: Value) -> None:
        converted = self.builder.convert(value, home.buffer.dtype)
        self.builder.store(home.buffer, self.panels.offset(home, at), converted)

    def _keep(self, kept: Copy) -> None:
        (value, along, dtype), is_plain = kept, kept == Copy.plain(kept.value)
        if kept in self.packed:
            return
        match value:
            case Load(buffer=Buffer(memory=Memory.STAGED) as old) if is_plain and old in self.tiles:
                if not self.plan.is_overwritten(value):
                    self.packed[kept] = self._packed_tile_of(value)
                    return
        shape = [self.panels.packed_size(value.tile, along)]
        buffer = self.builder.allocate("tile", dtype, shape, Memory.PANELS)
        home = PackedTile(buffer, Index(), value.tile, along)
        if is_plain and isinstance(value, nodes.TileReduce):
            self._reduce(value, home)
        elif is_plain and (follower := self.plan.followers.get(value)):
            self._keep_with(follower, value, home)
        else:
            for at, result in self._loop_over_vectors(value, value.tile, along):
                self._write(home, at, result)
        self.packed[kept] = home

    def _keep_with(self, follower: Copy, value: Value, home: PackedTile) -> None:
        """Write `value` to its `home`, and keep `follower` in the same loops."""
        buffer = self.builder.allocate("tile", follower.dtype, home.buffer.shape, Memory.PANELS)
        other = home._replace(buffer=buffer)
        for at, result in self._loop_over_vectors(follower.value, value.tile, home.along):
            self._write(home, at, self._evaluate(self._cone(value), at, {}))
            self._write(other, at, result)
        self.packed[follower] = other

    def _store(self, store: Store) -> None:
        is_private, along = store.buffer in self.private, last_of(store.tile)
        for at, result in self._loop_over_vectors(store.value, store.tile, along, store):
            if is_private:
                self._write(self._packed_tile_of(store), at, result)
            else:
                offset, predicate = store.offset.substitute(at), store.predicate.substitute(at)
                buffer = self.unchanged.get(store.buffer, store.buffer)
                self.builder.store(buffer, offset, result, predicate)

    def _cone(self, value: Value) -> list[Value]:
        """Return what a nest of loops computes or loads for `value`, operands first."""

        def operands(x: Value) -> list[Value]:
            return [] if self._is_in_scratch(x) or isinstance(x, Contract) else x.uses()[::-1]

        return postorder([value], operands)

    def _work(self, cone: Sequence[Value]) -> int:
        return sum(cost_of(value) for value in cone if not self._is_in_scratch(value))

    def _matmuls(self, cone: Sequence[Value]) -> list[Contract]:
        return [x for x in cone if isinstance(x, Contract) and not self._is_in_scratch(x)]

    def _reaches_memory(self, statement: nodes.Statement) -> bool:
        is_access = isinstance(statement, Load | Store) and statement.buffer not in self.private
        return is_access and not self._is_in_scratch(statement)

    def _is_transposed(self, statement: nodes.Statement, along: TileVar | None) -> bool:
        """Tell whether it is contiguous in another dimension than `along`."""
        if along not in statement.tile or len(statement.tile) < 2:
            return False
        if isinstance(statement, Load | Store) and self._reaches_memory(statement):
            return any(statement.offset.coefficient(v) == 1 for v in statement.tile - {along})
        is_read = self._is_in_scratch(statement) or isinstance(statement, Load | Contract)
        return is_read and along != last_of(statement.tile)

    def _prepare_cone(self, value: Value, along: TileVar | None, may_multiply: bool) -> list[Value]:
        """Keep what would not suit one loop with the rest, and return the cone that is left."""
        cone = self._cone(value)
        is_light = self._work(cone) <= LIGHT
        transposed = [x for x in cone if self._is_transposed(x, along)]
        matmuls = self._matmuls(cone)
        if may_multiply and is_light and not transposed:
            matmuls = matmuls[1:]
        for part in [*matmuls, *(x for x in transposed if not is_light)]:
            self._keep(Copy.plain(part))
        return self._cone(value)

    def _loop_over_vectors(
        self, value: Value, tile: Tile, along: TileVar | None, *stores: Store
    ) -> Iterator[tuple[Point, Value]]:
        """Open loops over `tile`, and yield the vectors of `value` in their bodies."""
        transposes = any(self._is_transposed(store, along) for store in stores)
        if transposes and self._work(self._cone(value)) > LIGHT:
            self._keep(Copy.plain(value))
        cone = self._prepare_cone(value, along, may_multiply=not transposes)
        cuts = self._cuts(cone, tile, along, stores) if along else []
        for box in self._even_parts(packing.whole(tile), cuts, along):
            at = self.panels.point(box, along)
            known = {matmul: self._microkernel(matmul, at) for matmul in self._matmuls(cone)}
            yield at, self._evaluate(cone, at, known)

    def _even_parts(
        self, box: SubTile, cuts: Sequence[Cut], along: TileVar | None
    ) -> Iterator[SubTile]:
        for part in packing.loop_over(self.builder, box, cuts):
            yield from self.panels.even_parts(part, along)

    def _cuts(
        self, cone: Sequence[Value], tile: Tile, along: TileVar, stores: Sequence[Store]
    ) -> list[Cut]:
        """Choose the loops over a tile, the outermost first."""
        others, lanes = in_order(tile - {along}), self.panels.lanes
        panels, statements = [(along, self.panels.width)], [*cone, *stores]
        if self._matmuls(cone):
            return panels + [(v, self.panels.mr(along)) for v in others]
        if any(self._is_transposed(statement, along) for statement in statements):
            return panels + [(v, lanes) for v in (along, *others)]
        rows = [(v, 1) for v in others]
        vectors = [(along, lanes)] if self._work(cone) > HEAVY else []
        is_streamed = any(self._reaches_memory(s) and s.tile == tile for s in statements)
        return (rows + panels if is_streamed else panels + rows) + vectors

    def _accumulator(self, tile: Tile, start: Any, dtype: DType) -> tuple[Buffer, Index]:
        buffer = self.builder.allocate("sum", dtype, [size_of(tile)], Memory.ACCUMULATOR)
        self.builder.store(buffer, row_major(tile), self.builder.constant(start, dtype))
        return buffer, row_major(tile)

    def _microkernel(self, matmul: Contract, at: Point) -> Value:
        """Compute MR by NR results at a point, as the sum of a loop for each chain along K."""
        builder, axis = self.builder, matmul.axis
        packed = [self.packed[operand] for operand in self.plan.operands[matmul]]
        panels = [(axis, self.panels.width)] if packed[0].along == axis else []
        result = None
        for chain in self.panels.chains(axis, matmul.arguments[0].dtype):
            total = self._accumulator(nodes.tile_of(at.values()), 0, matmul.dtype)
            for box in packing.loop_over(builder, chain, [*panels, (axis, 1)]):
                left, right = (self._read(home, at | {axis: box[axis][0]}) for home in packed)
                builder.store(*total, builder.multiply_add(left, right, builder.load(*total)))
            part = builder.load(*total)
            result = part if result is None else builder.compute("add", result, part)
        assert result is not None
        return result

    def _reduce(self, fold: nodes.TileReduce, home: PackedTile) -> None:
        builder, operation, swept = self.builder, fold.operation, fold.tile | fold.axes
        along = in_order(swept)[-1]
        is_across = along in fold.axes  # the lanes of a vector
        cone = self._prepare_cone(fold.operand, along, may_multiply=False)
        outer, inner = self._cuts_of_reduction(fold, along, self._work(cone))
        identity, panels = BinaryReduction(operation, fold.dtype).identity[0][0], self.panels
        # Once a total holds a dominant term, each later addition would round at that term's size.
        wide = F64 if (operation, fold.dtype) == ("add", F32) else fold.dtype
        for box in self._even_parts(packing.whole(swept), outer, None if is_across else along):
            vectors = (panels.vector(part[along][1]) for part in panels.even_parts(box, along))
            totals = {lanes: self._accumulator(lanes, identity, wide) for lanes in vectors}
            for part in self._even_parts(box, inner, along):
                at, lanes = panels.point(part, along), panels.vector(part[along][1])
                unrolled, total = nodes.tile_of(at.values()) - lanes, totals[lanes]
                value = builder.fold(operation, self._evaluate(cone, at, {}), unrolled)
                value = builder.convert(value, wide)
                builder.store(*total, builder.compute(operation, builder.load(*total), value))
            results = (
                builder.fold(operation, builder.load(*total), lanes if is_across else Tile())
                for lanes, total in totals.items()
            )
            result = functools.reduce(functools.partial(builder.compute, operation), results)
            self._write(home, panels.point({v: box[v] for v in fold.tile}, along), result)

    def _cuts_of_reduction(
        self, fold: nodes.TileReduce, along: TileVar, work: int
    ) -> tuple[list[Cut], list[Cut]]:
        """Return the loops around one vector of accumulators, and those that it runs over."""
        copies = 8 if work <= LIGHT else 4 if work <= HEAVY else 1
        panels, lanes = (along, self.panels.width), self.panels.lanes
        kept = [(v, 1) for v in in_order(fold.tile - {along})]
        if along not in fold.axes:
            return [*kept, panels, (along, lanes)], [(v, copies) for v in in_order(fold.axes)]
        rows = [(v, 1) for v in in_order(fold.axes - {along})]
        return kept, [*rows, panels, (along, copies * lanes)]

    def _evaluate(self, cone: Sequence[Value], at: Point, known: Mapping[Any, Value]) -> Value:
        """Compute the vectors of `cone` at a point, and return those of its last value."""
        new, where = {**self.unchanged, **known}, dict[Any, Index](at)
        for value in (value for value in cone if value not in known):
            if self._is_in_scratch(value):
                new[value] = self._read(self.packed[Copy.plain(value)], at)
            elif isinstance(value, Load) and value.buffer in self.private:
                new[value] = self._read(self._packed_tile_of(value), at)
            else:
                data = nodes.dynamic_in(value.indices)
                where |= {leaf: self._as_index(new[leaf.source], leaf.extent) for leaf in data}
                new[value] = self.builder.clone_value(value, new, where)
        return new[cone[-1]]

    def _as_index(self, value: Value, extent: int) -> Index:
        """Make an index, clamped again if it comes from scratch, where proofs lose its range."""
        builder = self.builder
        if isinstance(value, Load):
            value = builder.compute("max", value, builder.constant(0, value.dtype))
            value = builder.compute("min", value, builder.constant(extent - 1, value.dtype))
        return builder.as_index(value, extent)
