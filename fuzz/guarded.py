"""Runs CPU kernels between pages that may not be touched, so that a stray access is a crash.

Each kernel runs twice. Its buffers end at a guard the first time, and start at one the second.
The programs run in opposite orders, and results and scratch start from different junk. So the two
runs differ if an element is never written, if junk is read, or if programs depend on each other.
"""

import ctypes
import functools
import mmap
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import llvmlite.binding as llvm
import numpy as np

from fusedsl.backends.cpu.host import host
from fusedsl.backends.cpu.runtime import linking, objects
from fusedsl.backends.cpu.runtime.calls import NativeKernel
from fusedsl.backends.cpu.scratch import ALIGNMENT

GUARD_BYTES = 1 << 20

_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_Program = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)
_ENTRY = """
define void @entry(ptr %buffers, ptr %scratch, i64 %id) {
  call void @program(ptr %buffers, ptr %scratch, i64 %id)
  ret void
}"""


class Guarded:
    """A buffer, `content`, against one of two guard pages. All else in reach is `junk`."""

    def __init__(self, nbytes: int, at_end: bool, junk: int, alignment: int = 1) -> None:
        room = -(-nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
        whole = np.frombuffer(mmap.mmap(-1, room + 2 * GUARD_BYTES, mmap.MAP_PRIVATE), np.uint8)
        start = (room - nbytes) // alignment * alignment if at_end else 0
        self.first, self.junk = whole.ctypes.data + GUARD_BYTES, junk
        self.address = self.first + start
        self.pages = whole[GUARD_BYTES:-GUARD_BYTES]
        self.pages[:] = junk
        self.content = self.pages[start : start + nbytes]
        self.margins = self.pages[:start], self.pages[start + nbytes :]
        for guard in (self.first - GUARD_BYTES, self.first + room):
            assert _mprotect(guard, GUARD_BYTES, 0) == 0

    def forbid_writes(self) -> None:
        assert _mprotect(self.first, self.pages.size, mmap.PROT_READ) == 0

    def is_intact(self) -> bool:
        return all((margin == self.junk).all() for margin in self.margins)


def launch(
    kernel: NativeKernel,
    operands: Sequence[jax.Array],
    results: Sequence[jax.ShapeDtypeStruct],
    aliases: Mapping[int, int] | None = None,
) -> list[jax.Array]:
    """Stand in for `calls.launch`: run the kernel twice between guards, and compare."""
    run = functools.partial(_run, kernel, _link_with_entry(kernel), results, aliases or {})

    def twice(*arrays: Any) -> list[np.ndarray]:
        first, second = run(arrays, is_first=True), run(arrays, is_first=False)
        for number, (a, b) in enumerate(zip(first, second, strict=True)):
            assert a.tobytes() == b.tobytes(), f"result {number} of {kernel.name} is not repeatable"
        return first

    return jax.pure_callback(twice, list(results), *operands)


@functools.lru_cache(maxsize=256)
def _link_with_entry(kernel: NativeKernel) -> Any:
    code = objects.from_source(kernel.name, kernel.ir + _ENTRY, host())
    return linking.link(code, llvm.JITLibraryBuilder().export_symbol("entry"))


def _run(
    kernel: NativeKernel,
    library: Any,
    results: Sequence[jax.ShapeDtypeStruct],
    aliases: Mapping[int, int],
    arrays: Sequence[Any],
    is_first: bool,
) -> list[np.ndarray]:
    guarded = functools.partial(Guarded, at_end=is_first, junk=0xFF if is_first else 0x41)
    outputs = [
        guarded(x.size * x.dtype.itemsize, alignment=ALIGNMENT if n in kernel.streamed else 1)
        for n, x in enumerate(results)
    ]
    inputs = [
        outputs[aliases[n]] if n in aliases else guarded(x.nbytes) for n, x in enumerate(arrays)
    ]
    for number, (buffer, array) in enumerate(zip(inputs, arrays, strict=True)):
        buffer.content[:] = np.frombuffer(np.asarray(array).tobytes(), np.uint8)
        if number not in aliases:
            buffer.forbid_writes()
    scratch = guarded(kernel.scratch_bytes, alignment=ALIGNMENT)
    addresses = np.array([buffer.address for buffer in (*inputs, *outputs)], np.uintp)
    program = _Program(library["entry"])
    order = range(kernel.programs)
    for number in order if is_first else reversed(order):
        scratch.content[:] = scratch.junk
        program(addresses.ctypes.data, scratch.address, number)
    assert all(x.is_intact() for x in (*outputs, scratch)), f"{kernel.name} wrote beside a buffer"
    pairs = zip(outputs, results, strict=True)
    return [buffer.content.copy().view(x.dtype).reshape(x.shape) for buffer, x in pairs]
