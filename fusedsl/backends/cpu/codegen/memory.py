"""Loads and stores of tiles, each by the cheapest instructions that its lanes allow."""

import math
from collections.abc import Sequence

from fusedsl.backends.cpu.codegen import indices
from fusedsl.backends.cpu.codegen.code import Vec, constant, memory_type, stored_as, vector_type
from fusedsl.backends.cpu.codegen.conversions import from_memory, to_memory
from fusedsl.backends.cpu.codegen.indices import Address, Chunk, address_of, chunks_of, shuffle
from fusedsl.backends.cpu.codegen.masked import masked_load, masked_store
from fusedsl.backends.cpu.scratch import ALIGNMENT
from fusedsl.backends.cpu.strides import contiguous_across, interleaved_with
from fusedsl.ir.index import ALWAYS, Index
from fusedsl.kernel.accesses import alignment
from fusedsl.kernel.nodes import Buffer, Load, Memory, Prefetch, Store, Tile, dynamic_in
from fusedsl.kernel.proofs import UnsafeKernelError
from fusedsl.kernel.tiles import vector_of

# Lanes that lie within this many vectors are loaded whole and shuffled, which beats a gather. Such
# a run starts and ends at lanes that are read, so it is in bounds if they are.
WIDEST_SPAN = 4  # a guess


class Accesses:
    def __init__(self, indices: indices.Indices) -> None:
        self.indices, self.code = indices, indices.code
        self.pointers: dict[Buffer, str] = {}

    def load(self, load: Load) -> dict[Chunk, Vec]:
        if runs := _runs(load):
            return dict(pair for run in runs for pair in self._load_interleaved(load, run))
        if not (squares := _squares(load)):
            return {chunk: self._load_vector(load, chunk) for chunk in chunks_of(load.tile)}
        vectors: dict[Chunk, Vec] = {}
        for rows, columns in squares:
            loaded = [self._load_vector(load, column) for column in columns]
            vectors.update(zip(rows, _transpose(loaded), strict=True))
        return vectors

    def store(self, store: Store) -> None:
        value_in = self.indices.value_in
        if runs := _runs(store):
            for run in runs:
                self._store_interleaved(store, run)
        elif squares := _squares(store):
            for rows, columns in squares:
                vectors = _transpose([value_in(store.value, row) for row in rows])
                for column, vector in zip(columns, vectors, strict=True):
                    self._store_vector(store, column, vector)
        else:
            for chunk in chunks_of(store.tile):
                self._store_vector(store, chunk, value_in(store.value, chunk))

    def _load_interleaved(self, load: Load, run: list[Chunk]) -> list[tuple[Chunk, Vec]]:
        lanes, start = run[0].lanes, address_of(load.offset, run[0]).uniform
        places = range(lanes * len(run))
        pointers = (self._pointer(load.buffer, start + first, run[0]) for first in places[::lanes])
        loaded = [_value_of(load, self._load_run(load, pointer, lanes)) for pointer in pointers]
        return [(chunk, _pick(loaded, places[n :: len(run)])) for n, chunk in enumerate(run)]

    def _store_interleaved(self, store: Store, run: list[Chunk]) -> None:
        lanes, start = run[0].lanes, address_of(store.offset, run[0]).uniform
        vectors = [self.indices.value_in(store.value, chunk) for chunk in run]
        for first in range(0, lanes * len(run), lanes):
            places = [n % len(run) * lanes + n // len(run) for n in range(first, first + lanes)]
            self._store_run(store, start + first, run[0], _pick(vectors, places), True)

    def _load_vector(self, load: Load, chunk: Chunk) -> Vec:
        lanes, buffer = chunk.lanes, load.buffer
        mask = self.indices.mask(load.predicate, chunk)
        if mask is False:
            return constant(self.code, 0, load.dtype, lanes)
        start, _, pattern = address = address_of(load.offset, chunk)
        if pattern == list(range(lanes)):
            stored = self._load_run(load, self._pointer(buffer, start, chunk), lanes, mask)
        elif pattern and mask is True and max(pattern) - min(pattern) < WIDEST_SPAN * lanes:
            first, span = min(pattern), max(pattern) - min(pattern) + 1
            run = self._load_run(load, self._pointer(buffer, start + first, chunk), span)
            stored = shuffle(run, [step - first for step in pattern])
        else:
            on, dtype = self.indices.as_vector(mask, chunk), stored_as(load.dtype)
            pointers, vector = self._pointers(buffer, address, chunk), vector_type(dtype, lanes)
            arguments = f"{pointers}, {on.typed}, {vector} zeroinitializer"
            stored = on.derive(f"call {vector} @llvm.masked.gather({arguments})", dtype)
        return _value_of(load, stored)

    def _load_run(self, load: Load, pointer: str, lanes: int, mask: Vec | bool = True) -> Vec:
        dtype = stored_as(load.dtype)
        if isinstance(mask, Vec):
            return masked_load(dtype, pointer, mask)
        instruction = f"load {vector_type(dtype, lanes)}, ptr {pointer}, align {dtype.itemsize}"
        return Vec(self.code, dtype, lanes, self.code.assign(instruction))

    def _store_vector(self, store: Store, chunk: Chunk, value: Vec) -> None:
        mask = self.indices.mask(store.predicate, chunk)
        if mask is False:
            return
        address = address_of(store.offset, chunk)
        if address.pattern == list(range(chunk.lanes)):
            return self._store_run(store, address.uniform, chunk, value, mask)
        data, on = to_memory(value), self.indices.as_vector(mask, chunk)
        pointers = self._pointers(store.buffer, address, chunk)
        self.code.emit(f"call void @llvm.masked.scatter({data.typed}, {pointers}, {on.typed})")

    def _store_run(self, store: Store, at: Index, chunk: Chunk, x: Vec, mask: Vec | bool) -> None:
        pointer, data = self._pointer(store.buffer, at, chunk), to_memory(x)
        plain = f"store {data.typed}, ptr {pointer}"
        if isinstance(mask, Vec):
            masked_store(data, pointer, mask)
        elif store.streaming:
            _check_aligned(store, at)
            self.code.emit(f"{plain}, align {store.streaming}, !nontemporal !{{i32 1}}")
        else:
            self.code.emit(f"{plain}, align {data.dtype.itemsize}")

    def prefetch(self, prefetch: Prefetch, chunk: Chunk) -> None:
        pointer = self._pointer(prefetch.buffer, address_of(prefetch.offset, chunk).uniform, chunk)
        locality = 3 if prefetch.is_near else 2
        self.code.emit(f"call void @llvm.prefetch(ptr {pointer}, i32 0, i32 {locality}, i32 1)")

    def _pointer(self, buffer: Buffer, start: Index, chunk: Chunk) -> str:
        """Point to `start`, which is the same in all lanes."""
        base, offset = self.pointers[buffer], self.indices.scalar(start, chunk)
        element = memory_type(buffer.dtype)
        return self.code.assign(f"getelementptr {element}, ptr {base}, i64 {offset}")

    def _pointers(self, buffer: Buffer, address: Address, chunk: Chunk) -> str:
        base, element = self._pointer(buffer, address.uniform, chunk), memory_type(buffer.dtype)
        steps = self.indices.varying(address, chunk, indices.index_type(address.varying))
        ref = self.code.assign(f"getelementptr {element}, ptr {base}, {steps.typed}")
        return f"<{chunk.lanes} x ptr> align {buffer.dtype.itemsize} {ref}"


def _value_of(load: Load, stored: Vec) -> Vec:
    if load.buffer.memory is Memory.STAGED:  # masked lanes may read what nothing wrote
        stored = stored.derive(f"freeze {stored.typed}")
    return from_memory(stored, load.dtype)


def _check_aligned(store: Store, start: Index) -> None:
    """Refuse a non-temporal store that would trap. The dispatcher checks the buffer's start."""
    if math.gcd(alignment(start) * store.buffer.dtype.itemsize, ALIGNMENT) % store.streaming:
        where = f"{store.buffer.name}[{start}]"
        raise UnsafeKernelError(f"the store to {where} is not aligned to {store.streaming} bytes")


def _runs(access: Load | Store) -> list[list[Chunk]]:
    """Group the vectors of a tile that interleave in memory, each group in that order."""
    between = interleaved_with(access.offset, access.tile)
    is_transposed = contiguous_across(access.offset, access.tile)
    if not between or is_transposed or access.predicate != ALWAYS:
        return []
    inner = chunks_of(Tile(between))
    inner.sort(key=lambda chunk: access.offset.substitute(chunk.fixed()).constant)
    outer = chunks_of(access.tile - set(between))
    return [[Chunk(run.at | chunk.at, run.along) for chunk in inner] for run in outer]


def _squares(access: Load | Store) -> list[tuple[list[Chunk], list[Chunk]]]:
    """Cut a tile that is transposed in memory into squares, each by rows and by columns."""
    across = contiguous_across(access.offset, access.tile)
    if across is None or dynamic_in(access.predicate.constraints):
        return []
    (lane,), sides = vector_of(access.tile), range(across.extent)
    return [
        (
            [Chunk(chunk.at | {(across, i)}, (lane,)) for i in sides],
            [Chunk(chunk.at | {(lane, i)}, (across,)) for i in sides],
        )
        for chunk in chunks_of(access.tile - {across})
    ]


def _pick(vectors: Sequence[Vec], places: Sequence[int]) -> Vec:
    """Pick lanes from `vectors`, as if they lay end to end, with a shuffle for each vector."""
    lanes = len(places)
    first, *others = dict.fromkeys(place // lanes for place in places)
    result, picks = vectors[first], [place % lanes for place in places]
    for source in others:
        pairs = zip(places, picks, strict=True)
        picks = [lanes + place % lanes if place // lanes == source else old for place, old in pairs]
        result, picks = shuffle(result, picks, vectors[source]), list(range(lanes))
    return result if others else shuffle(result, picks)


def _transpose(rows: list[Vec]) -> list[Vec]:
    """Transpose a square of vectors, by swapping ever smaller blocks across the diagonal."""
    size = len(rows)
    step = size // 2
    while step:
        upper = [size + lane - step if lane & step else lane for lane in range(size)]
        lower = [size + lane if lane & step else lane + step for lane in range(size)]
        rows = [
            shuffle(rows[row & ~step], lower if row & step else upper, rows[row | step])
            for row in range(size)
        ]
        step //= 2
    return rows
