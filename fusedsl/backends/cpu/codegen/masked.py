"""Loads and stores of the lanes of a run that a mask allows. No other lane's memory is touched.

LLVM 22 miscompiles x86's masked accesses where it knows the mask. With AVX it loads the whole of a
register that is wholly off. With AVX-512 it stores a single lane of a truncation at the wide type.
So an access is cut into registers here, and LLVM never learns the mask of one, not even by
optimizing. A processor with no such instruction gets LLVM's expansion into scalar accesses.
"""

from collections.abc import Iterator
from typing import NamedTuple

from fusedsl.backends.cpu.codegen.code import Vec, constant, vector_type
from fusedsl.backends.cpu.codegen.indices import shuffle
from fusedsl.ir.dtypes import F32, F64, I32, I64, DType

_SMALLEST_REGISTER_BYTES = 16
# AVX's mask is the signs of some integers. By their type, this is the type that it moves.
_AVX = {I32: F32, I64: F64}


class _Part(NamedTuple):
    """The lanes of an access that one instruction moves."""

    start: int
    pointer: str
    mask: Vec  # as the instruction takes it: booleans, or signs for AVX


def masked_load(dtype: DType, pointer: str, mask: Vec) -> Vec:
    """Load elements of `dtype`, which is a type of memory. The lanes that are off are zero."""
    first, *others = _parts(dtype, pointer, mask)
    whole = _lanes_from(_load_part(dtype, first), 0, mask.lanes)
    for part in others:
        placed = _lanes_from(_load_part(dtype, part), -part.start, mask.lanes)
        picks = [lane + mask.lanes * (lane >= part.start) for lane in range(mask.lanes)]
        whole = shuffle(whole, picks, placed)
    return whole


def masked_store(value: Vec, pointer: str, mask: Vec) -> None:
    """Store the lanes of `value`, which has a type of memory, that are on in `mask`."""
    for start, at, own in _parts(value.dtype, pointer, mask):
        part = _lanes_from(value, start, own.lanes)
        if own.dtype in _AVX:
            arguments = f"ptr {at}, {own.typed}, {part.view(_AVX[own.dtype]).typed}"
            value.code.emit(f"call void {_avx_intrinsic('maskstore', own)}({arguments})")
        else:
            target = f"ptr align {value.dtype.itemsize} {at}"
            value.code.emit(f"call void @llvm.masked.store({part.typed}, {target}, {own.typed})")


def _parts(dtype: DType, pointer: str, mask: Vec) -> Iterator[_Part]:
    code, size = mask.code, dtype.itemsize
    most = _register_bytes(code.features, size) // size
    if not most or mask.lanes == 1:
        yield _Part(0, pointer, mask)
        return
    for start in range(0, mask.lanes, most):
        count = min(most, mask.lanes - start)
        lanes = max(1 << (count - 1).bit_length(), _SMALLEST_REGISTER_BYTES // size)
        own = _lanes_from(mask, start, lanes)
        if "avx512f" in code.features:
            own = _opaque_booleans(own)
        else:
            own = _opaque(own.cast("sext", I32 if size == 4 else I64), "x")
        yield _Part(start, code.assign(f"getelementptr i8, ptr {pointer}, i64 {start * size}"), own)


def _register_bytes(features: frozenset[str], itemsize: int) -> int:
    """Return the most bytes that a masked instruction moves of such elements, or 0 for none."""
    if itemsize < 4:
        return 64 if "avx512bw" in features else 0
    return 64 if "avx512f" in features else 32 if "avx" in features else 0


def _opaque_booleans(mask: Vec) -> Vec:
    """Hide `mask` in a mask register. LLVM ends the process if asked for one of under 8 lanes."""
    padded = _lanes_from(mask, 0, max(mask.lanes, 8))
    return _lanes_from(_opaque(padded, "k"), 0, mask.lanes)


def _opaque(vector: Vec, register_class: str) -> Vec:
    """Pass `vector` through empty assembly, which costs nothing and may leave a loop."""
    assembly = f'asm "", "={register_class},0"({vector.typed})'
    return vector.derive(f"call {vector.type} {assembly} nounwind willreturn memory(none)")


def _lanes_from(vector: Vec, start: int, lanes: int) -> Vec:
    """Take `lanes` lanes from `start` on. Those outside `vector` are zero."""
    if (start, lanes) == (0, vector.lanes):
        return vector
    picks = [n if 0 <= n < vector.lanes else vector.lanes for n in range(start, start + lanes)]
    return shuffle(vector, picks, constant(vector.code, 0, vector.dtype, vector.lanes))


def _load_part(dtype: DType, part: _Part) -> Vec:
    _, pointer, mask = part
    if mask.dtype in _AVX:
        call = f"{_avx_intrinsic('maskload', mask)}(ptr {pointer}, {mask.typed})"
        moved = _AVX[mask.dtype]
        return mask.derive(f"call {vector_type(moved, mask.lanes)} {call}", moved).view(dtype)
    vector = vector_type(dtype, mask.lanes)
    arguments = f"ptr align {dtype.itemsize} {pointer}, {mask.typed}, {vector} zeroinitializer"
    return mask.derive(f"call {vector} @llvm.masked.load({arguments})", dtype)


def _avx_intrinsic(name: str, mask: Vec) -> str:
    is_wide = mask.lanes * mask.dtype.itemsize > _SMALLEST_REGISTER_BYTES
    return f"@llvm.x86.avx.{name}.{'ps' if mask.dtype == I32 else 'pd'}{'.256' if is_wide else ''}"
