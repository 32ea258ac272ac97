"""Loads and stores of one vector, each by the cheapest instruction that its lanes allow."""

from __future__ import annotations

from fusedsl.backends.cpu.code import Vec, constant, memory_type
from fusedsl.backends.cpu.elementwise import from_memory, to_memory
from fusedsl.backends.cpu.indices import Address, Chunk, Indices, index_type, literal_vector, splat
from fusedsl.ir.dtypes import BOOL, I32
from fusedsl.kernel.nodes import Buffer, Load, Memory, Prefetch, Store

# Lanes that lie within this many vectors are loaded whole and shuffled, which beats a gather.
WIDEST_SPAN = 4


class Accesses:
    def __init__(self, indices: Indices) -> None:
        self.indices, self.code = indices, indices.code
        self.pointers: dict[Buffer, str] = {}

    def load(self, load: Load, chunk: Chunk) -> Vec:
        lanes, buffer = self.indices.lanes_of(load.tile), load.buffer
        mask = self.indices.mask(load.predicate, chunk, lanes)
        if mask is False:
            return constant(self.code, 0, load.dtype, lanes)
        address = self.indices.address(load.offset, chunk)
        vector = f"<{lanes} x {memory_type(load.dtype)}>"
        pattern = address.pattern if address.varying.terms else [0] * lanes
        if pattern == list(range(lanes)):
            ref = self._load_run(buffer, self._pointer(buffer, address, chunk), lanes, mask)
        elif pattern and mask is True and max(pattern) - min(pattern) < WIDEST_SPAN * lanes:
            first, span = min(pattern), max(pattern) - min(pattern) + 1
            start = self._pointer(buffer, address._replace(uniform=address.uniform + first), chunk)
            run = f"<{span} x {memory_type(load.dtype)}>"
            picks = literal_vector(self.code, [step - first for step in pattern], I32)
            whole = self._load_run(buffer, start, span, True)
            ref = self.code.assign(f"shufflevector {run} {whole}, {run} poison, {picks.typed}")
        else:
            pointers, on = (
                self._pointers(buffer, address, chunk, lanes),
                self._lanes_on(mask, lanes),
            )
            ref = self.code.assign(
                f"call {vector} @llvm.masked.gather({pointers}, {on}, {vector} zeroinitializer)"
            )
        if buffer.memory is Memory.STAGED:  # idle lanes may read what nothing wrote
            ref = self.code.assign(f"freeze {vector} {ref}")
        return from_memory(self.code, ref, load.dtype, lanes)

    def _load_run(self, buffer: Buffer, pointer: str, lanes: int, mask: Vec | bool) -> str:
        vector, align = f"<{lanes} x {memory_type(buffer.dtype)}>", f"align {buffer.dtype.itemsize}"
        if mask is True:
            return self.code.assign(f"load {vector}, ptr {pointer}, {align}")
        arguments = (
            f"ptr {align} {pointer}, {self._lanes_on(mask, lanes)}, {vector} zeroinitializer"
        )
        return self.code.assign(f"call {vector} @llvm.masked.load({arguments})")

    def store(self, store: Store, chunk: Chunk, value: Vec) -> None:
        lanes, buffer = self.indices.lanes_of(store.tile), store.buffer
        mask = self.indices.mask(store.predicate, chunk, lanes)
        if mask is False:
            return
        address, itemsize = self.indices.address(store.offset, chunk), buffer.dtype.itemsize
        data = f"<{lanes} x {memory_type(buffer.dtype)}> {to_memory(splat(value, lanes))}"
        if lanes > 1 and address.pattern != list(range(lanes)):
            pointers, on = (
                self._pointers(buffer, address, chunk, lanes),
                self._lanes_on(mask, lanes),
            )
            self.code.emit(f"call void @llvm.masked.scatter({data}, {pointers}, {on})")
            return
        pointer = self._pointer(buffer, address, chunk)
        if mask is not True:
            on = self._lanes_on(mask, lanes)
            self.code.emit(
                f"call void @llvm.masked.store({data}, ptr align {itemsize} {pointer}, {on})"
            )
        elif store.streaming:
            align = min(lanes * itemsize, 64)
            self.code.emit(f"store {data}, ptr {pointer}, align {align}, !nontemporal !{{i32 1}}")
        else:
            self.code.emit(f"store {data}, ptr {pointer}, align {itemsize}")

    def prefetch(self, prefetch: Prefetch, chunk: Chunk) -> None:
        pointer = self._pointer(
            prefetch.buffer, self.indices.address(prefetch.offset, chunk), chunk
        )
        self.code.emit(f"call void @llvm.prefetch(ptr {pointer}, i32 0, i32 3, i32 1)")  # into L1

    def _pointer(self, buffer: Buffer, address: Address, chunk: Chunk) -> str:
        """To the part of `address` that all lanes share."""
        offset, element = self.indices.scalar(address.uniform, chunk), memory_type(buffer.dtype)
        return self.code.assign(
            f"getelementptr {element}, ptr {self.pointers[buffer]}, i64 {offset}"
        )

    def _pointers(self, buffer: Buffer, address: Address, chunk: Chunk, lanes: int) -> str:
        base = self._pointer(buffer, address, chunk)
        steps = self.indices.varying(address, chunk, lanes, index_type(address.varying))
        ref = self.code.assign(
            f"getelementptr {memory_type(buffer.dtype)}, ptr {base}, {steps.typed}"
        )
        return f"<{lanes} x ptr> align {buffer.dtype.itemsize} {ref}"

    def _lanes_on(self, mask: Vec | bool, lanes: int) -> str:
        known = constant(self.code, mask, BOOL, lanes) if isinstance(mask, bool) else mask
        return splat(known, lanes).typed
