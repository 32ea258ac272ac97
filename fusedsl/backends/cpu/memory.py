"""Loads and stores of tiles, each by the cheapest instructions that its lanes allow."""

from __future__ import annotations

from fusedsl.backends.cpu.code import Vec, constant, memory_type
from fusedsl.backends.cpu.elementwise import from_memory, to_memory
from fusedsl.backends.cpu.indices import (
    Address,
    Chunk,
    Indices,
    address_of,
    chunks_of,
    index_type,
    literal_vector,
    shuffled,
)
from fusedsl.ir.dtypes import BOOL, I32
from fusedsl.ir.index import Data
from fusedsl.kernel.nodes import Buffer, Load, Memory, Prefetch, Store, contiguous_across, vector_of

# Lanes that lie within this many vectors are loaded whole and shuffled, which beats a gather.
WIDEST_SPAN = 4


class Accesses:
    def __init__(self, indices: Indices) -> None:
        self.indices, self.code = indices, indices.code
        self.pointers: dict[Buffer, str] = {}

    def load(self, load: Load) -> dict[Chunk, Vec]:
        if not (squares := _squares(load)):
            return {chunk: self._load_vector(load, chunk) for chunk in chunks_of(load.tile)}
        vectors: dict[Chunk, Vec] = {}
        for rows, columns in squares:
            loaded = [self._load_vector(load, column) for column in columns]
            vectors.update(zip(rows, _transposed(loaded), strict=True))
        return vectors

    def store(self, store: Store) -> None:
        value_in, squares = self.indices.value_in, _squares(store)
        for rows, columns in squares:
            turned = _transposed([value_in(store.value, row) for row in rows])
            for column, vector in zip(columns, turned, strict=True):
                self._store_vector(store, column, vector)
        for chunk in [] if squares else chunks_of(store.tile):
            self._store_vector(store, chunk, value_in(store.value, chunk))

    def _load_vector(self, load: Load, chunk: Chunk) -> Vec:
        lanes, buffer, code = chunk.lanes, load.buffer, self.code
        mask = self.indices.mask(load.predicate, chunk)
        if mask is False:
            return constant(code, 0, load.dtype, lanes)
        address = address_of(load.offset, chunk)
        vector, pattern = f"<{lanes} x {memory_type(load.dtype)}>", address.pattern
        if pattern == list(range(lanes)):
            ref = self._load_run(buffer, self._pointer(buffer, address, chunk), lanes, mask)
        elif pattern and mask is True and max(pattern) - min(pattern) < WIDEST_SPAN * lanes:
            first, span = min(pattern), max(pattern) - min(pattern) + 1
            start = self._pointer(buffer, address._replace(uniform=address.uniform + first), chunk)
            run = f"<{span} x {memory_type(load.dtype)}>"
            picks = literal_vector(code, [step - first for step in pattern], I32)
            whole = self._load_run(buffer, start, span, True)
            ref = code.assign(f"shufflevector {run} {whole}, {run} poison, {picks.typed}")
        else:
            arguments = f"{self._pointers(buffer, address, chunk)}, {self._lanes_on(mask, lanes)}"
            ref = code.assign(
                f"call {vector} @llvm.masked.gather({arguments}, {vector} zeroinitializer)"
            )
        if buffer.memory is Memory.STAGED:  # idle lanes may read what nothing wrote
            ref = code.assign(f"freeze {vector} {ref}")
        return from_memory(code, ref, load.dtype, lanes)

    def _load_run(self, buffer: Buffer, pointer: str, lanes: int, mask: Vec | bool) -> str:
        vector, align = f"<{lanes} x {memory_type(buffer.dtype)}>", f"align {buffer.dtype.itemsize}"
        if mask is True:
            return self.code.assign(f"load {vector}, ptr {pointer}, {align}")
        arguments = (
            f"ptr {align} {pointer}, {self._lanes_on(mask, lanes)}, {vector} zeroinitializer"
        )
        return self.code.assign(f"call {vector} @llvm.masked.load({arguments})")

    def _store_vector(self, store: Store, chunk: Chunk, value: Vec) -> None:
        lanes, buffer, emit = chunk.lanes, store.buffer, self.code.emit
        mask = self.indices.mask(store.predicate, chunk)
        if mask is False:
            return
        address, itemsize = address_of(store.offset, chunk), buffer.dtype.itemsize
        data = f"<{lanes} x {memory_type(buffer.dtype)}> {to_memory(value)}"
        on = self._lanes_on(mask, lanes)
        if address.pattern != list(range(lanes)):
            pointers = self._pointers(buffer, address, chunk)
            emit(f"call void @llvm.masked.scatter({data}, {pointers}, {on})")
            return
        pointer = self._pointer(buffer, address, chunk)
        if mask is not True:
            emit(f"call void @llvm.masked.store({data}, ptr align {itemsize} {pointer}, {on})")
        elif store.streaming:
            emit(f"store {data}, ptr {pointer}, align {store.streaming}, !nontemporal !{{i32 1}}")
        else:
            emit(f"store {data}, ptr {pointer}, align {itemsize}")

    def prefetch(self, prefetch: Prefetch, chunk: Chunk) -> None:
        pointer = self._pointer(prefetch.buffer, address_of(prefetch.offset, chunk), chunk)
        self.code.emit(
            f"call void @llvm.prefetch(ptr {pointer}, i32 0, i32 {2 + prefetch.is_near}, i32 1)"
        )

    def _pointer(self, buffer: Buffer, address: Address, chunk: Chunk) -> str:
        """To the part of `address` that all lanes share."""
        offset, element = self.indices.scalar(address.uniform, chunk), memory_type(buffer.dtype)
        return self.code.assign(
            f"getelementptr {element}, ptr {self.pointers[buffer]}, i64 {offset}"
        )

    def _pointers(self, buffer: Buffer, address: Address, chunk: Chunk) -> str:
        base = self._pointer(buffer, address, chunk)
        steps = self.indices.varying(address, chunk, index_type(address.varying))
        ref = self.code.assign(
            f"getelementptr {memory_type(buffer.dtype)}, ptr {base}, {steps.typed}"
        )
        return f"<{chunk.lanes} x ptr> align {buffer.dtype.itemsize} {ref}"

    def _lanes_on(self, mask: Vec | bool, lanes: int) -> str:
        return (constant(self.code, mask, BOOL, lanes) if isinstance(mask, bool) else mask).typed


def _squares(access: Load | Store) -> list[tuple[list[Chunk], list[Chunk]]]:
    """The squares of a tile that is transposed in memory: each by rows, and by columns."""
    across = contiguous_across(access.offset, access.tile)
    if across is None or any(isinstance(leaf, Data) for leaf in access.predicate.leaves):
        return []
    (lane,), sides = vector_of(access.tile), range(across.extent)
    return [
        (
            [Chunk(chunk.at | {(across, i)}, (lane,)) for i in sides],
            [Chunk(chunk.at | {(lane, i)}, (across,)) for i in sides],
        )
        for chunk in chunks_of(access.tile - {across})
    ]


def _transposed(rows: list[Vec]) -> list[Vec]:
    """A square of vectors, by swapping ever smaller blocks across the diagonal."""
    size = len(rows)
    step = size // 2
    while step:
        upper = [size + lane - step if lane & step else lane for lane in range(size)]
        lower = [size + lane if lane & step else lane + step for lane in range(size)]
        rows = [
            shuffled(rows[row & ~step], lower if row & step else upper, rows[row | step])
            for row in range(size)
        ]
        step //= 2
    return rows
