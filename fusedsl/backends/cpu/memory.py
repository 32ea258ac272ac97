"""Loads and stores of tiles, each by the cheapest instructions that its lanes allow."""

from __future__ import annotations

import math
from collections.abc import Sequence

from fusedsl.backends.cpu.code import Vec, constant, memory_type, stored_as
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
from fusedsl.backends.cpu.masked import masked_load, masked_store
from fusedsl.ir.dtypes import BOOL, I32
from fusedsl.ir.index import Data, Index
from fusedsl.ir.predicate import ALWAYS
from fusedsl.kernel.nodes import (
    Buffer,
    Load,
    Memory,
    Prefetch,
    Store,
    Tile,
    contiguous_across,
    interleaved_with,
    vector_of,
)
from fusedsl.kernel.proofs import UnsafeKernelError
from fusedsl.kernel.scratch import ALIGNMENT

# Lanes that lie within this many vectors are loaded whole and shuffled, which beats a gather. Such
# a run starts and ends at lanes that are read, so it is in bounds if they are.
WIDEST_SPAN = 4


class Accesses:
    def __init__(self, indices: Indices) -> None:
        self.indices, self.code = indices, indices.code
        self.pointers: dict[Buffer, str] = {}

    def load(self, load: Load) -> dict[Chunk, Vec]:
        if runs := self._runs(load):
            return {c: vector for run in runs for c, vector in self._load_dealt(load, run).items()}
        if not (squares := _squares(load)):
            return {chunk: self._load_vector(load, chunk) for chunk in chunks_of(load.tile)}
        vectors: dict[Chunk, Vec] = {}
        for rows, columns in squares:
            loaded = [self._load_vector(load, column) for column in columns]
            vectors.update(zip(rows, _transposed(loaded), strict=True))
        return vectors

    def store(self, store: Store) -> None:
        if runs := self._runs(store):
            for run in runs:
                self._store_dealt(store, run)
            return
        value_in, squares = self.indices.value_in, _squares(store)
        for rows, columns in squares:
            turned = _transposed([value_in(store.value, row) for row in rows])
            for column, vector in zip(columns, turned, strict=True):
                self._store_vector(store, column, vector)
        for chunk in [] if squares else chunks_of(store.tile):
            self._store_vector(store, chunk, value_in(store.value, chunk))

    @staticmethod
    def _runs(access: Load | Store) -> list[list[Chunk]]:
        """The vectors of a tile in groups that interleave in memory, each group in that order."""
        between = interleaved_with(access.offset, access.tile)
        if (
            not between
            or access.predicate != ALWAYS
            or contiguous_across(access.offset, access.tile)
        ):
            return []
        inner = sorted(
            chunks_of(Tile(between)), key=lambda c: access.offset.substitute(c.fixed()).constant
        )
        return [
            [Chunk(outer.at | c.at, outer.along) for c in inner]
            for outer in chunks_of(access.tile - set(between))
        ]

    def _load_dealt(self, load: Load, run: list[Chunk]) -> dict[Chunk, Vec]:
        lanes, address = run[0].lanes, address_of(load.offset, run[0])
        loaded = []
        for number in range(len(run)):
            moved = address._replace(uniform=address.uniform + number * lanes)
            ref = self._load_run(
                load.buffer, self._pointer(load.buffer, moved, run[0]), lanes, True
            )
            loaded.append(self._loaded(load, ref, lanes))
        places = range(lanes * len(run))
        return {chunk: _picked(loaded, places[n :: len(run)]) for n, chunk in enumerate(run)}

    def _store_dealt(self, store: Store, run: list[Chunk]) -> None:
        lanes, address = run[0].lanes, address_of(store.offset, run[0])
        vectors = [self.indices.value_in(store.value, chunk) for chunk in run]
        for start in range(0, lanes * len(run), lanes):
            places = [n % len(run) * lanes + n // len(run) for n in range(start, start + lanes)]
            moved = address._replace(uniform=address.uniform + start)
            self._store_run(store, moved, run[0], _picked(vectors, places))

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
        return self._loaded(load, ref, lanes)

    def _loaded(self, load: Load, ref: str, lanes: int) -> Vec:
        if load.buffer.memory is Memory.STAGED:  # idle lanes may read what nothing wrote
            ref = self.code.assign(f"freeze <{lanes} x {memory_type(load.dtype)}> {ref}")
        return from_memory(self.code, ref, load.dtype, lanes)

    def _load_run(self, buffer: Buffer, pointer: str, lanes: int, mask: Vec | bool) -> str:
        if isinstance(mask, Vec):
            return masked_load(stored_as(buffer.dtype), pointer, mask).ref
        vector, align = f"<{lanes} x {memory_type(buffer.dtype)}>", f"align {buffer.dtype.itemsize}"
        return self.code.assign(f"load {vector}, ptr {pointer}, {align}")

    def _store_vector(self, store: Store, chunk: Chunk, value: Vec) -> None:
        lanes, buffer = chunk.lanes, store.buffer
        mask = self.indices.mask(store.predicate, chunk)
        if mask is False:
            return
        address = address_of(store.offset, chunk)
        if address.pattern == list(range(lanes)):
            return self._store_run(store, address, chunk, value, mask)
        data = f"<{lanes} x {memory_type(buffer.dtype)}> {to_memory(value)}"
        pointers, on = self._pointers(buffer, address, chunk), self._lanes_on(mask, lanes)
        self.code.emit(f"call void @llvm.masked.scatter({data}, {pointers}, {on})")

    def _store_run(
        self, store: Store, address: Address, chunk: Chunk, value: Vec, mask: Vec | bool = True
    ) -> None:
        dtype, emit = store.buffer.dtype, self.code.emit
        pointer = self._pointer(store.buffer, address, chunk)
        data = Vec(self.code, stored_as(dtype), value.lanes, to_memory(value))
        plain = f"store {data.typed}, ptr {pointer}"
        if isinstance(mask, Vec):
            masked_store(data, pointer, mask)
        elif store.streaming:
            _check_aligned(store, address.uniform)
            emit(f"{plain}, align {store.streaming}, !nontemporal !{{i32 1}}")
        else:
            emit(f"{plain}, align {dtype.itemsize}")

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


def _check_aligned(store: Store, start: Index) -> None:
    """A misaligned non-temporal store traps. The dispatcher checks the start of the buffer."""
    step = math.gcd(start.constant, *(coefficient for _, coefficient in start.terms))
    if math.gcd(step * store.buffer.dtype.itemsize, ALIGNMENT) % store.streaming:
        where = f"{store.buffer.name}[{start}]"
        raise UnsafeKernelError(f"the store to {where} is not aligned to {store.streaming} bytes")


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


def _picked(vectors: Sequence[Vec], places: Sequence[int]) -> Vec:
    """Lanes from `vectors` laid end to end, taking from one vector after another."""
    lanes = len(places)
    first, *others = dict.fromkeys(place // lanes for place in places)
    result, picks = vectors[first], [place % lanes for place in places]
    for source in others:
        own = [place // lanes == source for place in places]
        picks = [
            lanes + p % lanes if o else old for p, o, old in zip(places, own, picks, strict=True)
        ]
        result, picks = shuffled(result, picks, vectors[source]), list(range(lanes))
    return result if others else shuffled(result, picks)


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
