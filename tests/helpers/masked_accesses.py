"""Tiny kernels for each form of masked or partial access, and a way to run many between guards."""

import ctypes
import functools
import mmap
from typing import NamedTuple

import llvmlite.binding as llvm
import numpy as np

from fusedsl.backends.cpu.codegen.emitter import emit
from fusedsl.backends.cpu.runtime import linking, objects
from fusedsl.ir.dtypes import I32, DType
from fusedsl.ir.index import Index, Predicate, Var
from fusedsl.kernel.builder import Builder
from fusedsl.kernel.nodes import Buffer, Kernel, TileVar
from fusedsl.kernel.tiles import in_order, row_major, shape_of
from fuzz.guarded import Guarded

ROOM = max(16 << 10, mmap.PAGESIZE)  # bytes, for any one buffer
JUNK = 0xA5
_Program = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)


class Access(NamedTuple):
    """A load and a store of the lanes in a window, each with a conversion beside it."""

    layout: str
    source: DType
    result: DType
    lanes: int
    window: tuple[int, int] | None  # None if the program's number gives it, at run time
    is_folded: bool = False  # the emitter computes the mask, and LLVM finds it to be constant
    is_gated: bool = False  # the window is constant, and program 1 turns all of it off
    saturates: bool = False  # the value is clamped to the result's range, which x86 can fold in

    @property
    def windows(self):
        """The windows to run it with: each prefix, suffix and single lane, if it can take any."""
        if self.window:
            return [self.window, (0, 0)] if self.is_gated else [self.window]
        ends = range(self.lanes + 1)
        every = [(0, n) for n in ends] + [(n, self.lanes) for n in ends[1:]]
        return every + [(n, n + 1) for n in ends[1:-2]]

    @property
    def bounds(self):
        """The variables that hold the window's start and its stop."""
        return Var("start", self.lanes + 1), Var("stop", self.lanes + 1)


class Layout(NamedTuple):
    tile: frozenset[TileVar]
    offset: Index
    constraints: list[Index]


LAYOUTS = ["run", "holes", "rows", "all or none", "strided", "reversed", "indexed", "blend"]
LAYOUTS += ["dealt to 2", "dealt to 3", "square"]


def layout_of(access, start, stop):
    lanes, along = access.lanes, TileVar.at(0, access.lanes, is_vector=True)
    lane = Index.of(along)
    window = [lane - start, stop - 1 - lane]
    match access.layout.split():
        case ["run" | "blend"]:
            return Layout(frozenset([along]), lane, window)
        case ["holes"]:
            return Layout(frozenset([along]), lane, [*window, 1 - (lane + 1) % 3])
        case ["rows"]:
            row = TileVar.at(1, 2, is_vector=True)
            return Layout(frozenset([along, row]), Index.of(row) * lanes + lane, window)
        case ["all", "or", "none"]:
            return Layout(frozenset([along]), lane, [stop - start - 1])
        case ["strided" | "indexed"]:
            return Layout(frozenset([along]), lane * 3, window)
        case ["reversed"]:
            return Layout(frozenset([along]), lanes - 1 - lane, window)
        case ["dealt", "to", count]:
            part = TileVar.at(1, int(count))
            return Layout(frozenset([along, part]), lane * part.extent + Index.of(part), window)
    across = TileVar.at(1, lanes)
    window += [Index.of(across) - start, stop - 1 - Index.of(across)]
    return Layout(frozenset([along, across]), lane * (lanes + 1) + Index.of(across), window)


def kernel_of(access, loads=True, stores=True):
    """It copies from `partial` to `loaded`, and from `whole` to `stored`."""
    builder = Builder()
    partial, whole = (Buffer(name, access.source, (ROOM,)) for name in ("partial", "whole"))
    loaded, stored = (Buffer(name, access.result, (ROOM,)) for name in ("loaded", "stored"))
    places = Buffer("places", I32, (access.lanes,))
    is_constant = access.window and not access.is_folded
    bounds = access.window if is_constant else access.bounds
    tile, offset, constraints = layout_of(access, *map(Index.of, bounds))
    gate = Var("off", 2)
    mask, plain = (
        Predicate.all_of(constraints + [-Index.of(gate)] * access.is_gated),
        row_major(tile),
    )

    def converted(value):
        if access.saturates:
            limits = np.iinfo(access.result)
            value = builder.compute("max", value, builder.constant(limits.min, value.dtype))
            value = builder.compute("min", value, builder.constant(limits.max, value.dtype))
        return builder.convert(value, access.result)

    def copy(offset):
        if access.layout == "indexed":
            offset = builder.as_index(builder.load(places, plain), 3 * access.lanes)
        if loads:
            builder.store(loaded, plain, converted(builder.load(partial, offset, mask)))
        value = converted(builder.load(whole, plain))
        if stores and access.layout == "blend":  # LLVM makes a masked store of this by itself
            old = builder.load(stored, offset)
            builder.store(
                stored, offset, builder.compute("select", builder.holds(mask), value, old)
            )
        elif stores:
            builder.store(stored, offset, value, mask)

    if access.is_folded:
        start, stop = zip(access.bounds, map(Index.of, access.window), strict=True)
        with builder.if_in_range(*start), builder.if_in_range(*stop):
            copy(offset)
    else:
        copy(offset)
    grid = (gate,) * access.is_gated if access.window else access.bounds
    return Kernel((partial, whole, places), (loaded, stored), grid, builder.finish())


def module_of(kernels, cpu, function):
    """LLVM IR whose `@table` holds the `function` of each kernel: its "program" or its "body"."""
    shared = {}
    texts = [emit(kernel, f"k{n}", cpu, shared).ir for n, kernel in enumerate(kernels)]
    entries = ", ".join(f"ptr @k{n}.{function}" for n in range(len(kernels)))
    table = f"@table = constant [{len(kernels)} x ptr] [{entries}]"
    return "\n".join([*shared.values(), *texts, table])


def faults_in(accesses, cpu):
    """Compile all as one module, run each, and describe those that go wrong.

    A stray load, or a stray store that leaves no trace in the guard bytes, ends the process.
    """
    source = module_of([kernel_of(access) for access in accesses], cpu, "program")
    code = objects.from_source("masks", source, cpu)
    library = linking.link(code, llvm.JITLibraryBuilder().export_symbol("table"))
    table = (_Program * len(accesses)).from_address(library["table"])
    faults = (_first_fault(*pair) for pair in zip(accesses, table, strict=True))
    return list(filter(None, faults))


@functools.cache
def elements_of(layout, lanes, window):
    """The offset of each element of the tile, in row-major order, and whether it is on."""
    access = Access(layout, I32, I32, lanes, window)
    tile, offset, constraints = layout_of(access, *map(Index.of, window))
    points = np.indices(shape_of(tile)).reshape(len(tile), -1)
    at = dict(zip(in_order(tile), points, strict=True))
    everywhere = np.zeros(points.shape[1], int)
    is_on = np.all(
        [everywhere + constraint.evaluate(at) >= 0 for constraint in constraints], axis=0
    )
    return everywhere + offset.evaluate(at), is_on


@functools.cache
def _pages():
    return [Guarded(ROOM, False, JUNK) for _ in range(5)]


@functools.cache
def _values(dtype, count):
    """Numbers that every type holds exactly."""
    return (np.arange(1, count + 1) * 7 % 120 % (2 if dtype == np.bool_ else 120)).astype(dtype)


def _first_fault(access, program):
    for window in access.windows:
        for at_end in (False, True):
            if fault := _run(access, program, window, at_end):
                return f"{access}: with lanes {window} on, {fault}"
    return None


def _run(access, program, window, at_end):
    """Each buffer's first element in use lies against a guard page, or else its last does."""
    offsets, is_on = elements_of(access.layout, access.lanes, window)
    active, plain = offsets[is_on], np.arange(offsets.size)
    stored = offsets if access.layout == "blend" else active
    used = [active, plain, plain[: access.lanes], plain, stored]
    dtypes = [access.source, access.source, I32, access.result, access.result]
    arrays, shifts, pointers = [], [], (ctypes.c_size_t * 5)()
    for n, (pages, own, dtype) in enumerate(zip(_pages(), used, dtypes, strict=True)):
        pages.content.fill(JUNK)
        arrays.append(pages.content.view(dtype))
        first, last = (int(own.min()), int(own.max())) if own.size else (1 + offsets.max(), -1)
        shifts.append(int(arrays[n].size - 1 - last if at_end else -first))
        pointers[n] = pages.address + shifts[n] * dtype.itemsize
    values = _values(access.source, offsets.size)
    arrays[0][active + shifts[0]] = values[is_on]
    arrays[1][plain + shifts[1]] = values
    arrays[2][used[2] + shifts[2]] = offsets[: access.lanes]
    number = window[0] * (access.lanes + 1) + window[1]
    program(pointers, None, window != access.window if access.is_gated else number)
    expected = values[is_on].astype(access.result).tobytes()
    if arrays[3][plain[is_on] + shifts[3]].tobytes() != expected:
        return "the load gave wrong values"
    if arrays[4][active + shifts[4]].tobytes() != expected:
        return "the store wrote wrong values"
    for n, written in ((3, plain), (4, active)):
        arrays[n].view(f"u{access.result.itemsize}")[written + shifts[n]] = _junk(access.result)
        if arrays[n].tobytes() != bytes([JUNK]) * ROOM:
            return "a store changed bytes beside its elements"
    return None


def _junk(dtype):
    return int.from_bytes(bytes([JUNK]) * dtype.itemsize)
