"""Conversions between element types, and between registers and memory.

A bfloat16 or float16 has 16 bits in memory, and is a `float` in registers. LLVM's own conversions
call a runtime library that the process may lack, so only float16 on a processor with instructions
for it uses them.
"""

import math

import numpy as np

from fusedsl.backends.cpu.codegen.code import Vec, stored_as, where
from fusedsl.backends.cpu.host import host
from fusedsl.ir import dtypes
from fusedsl.ir.dtypes import BF16, BOOL, F16, F32, F64, FLOATS, I32, U16, U32, DType

_FLOAT32_EXPONENT = 0x7F800000
_FLOAT32_QUIET = 0x00400000
_FLOAT16_EXPONENT = 0x7C00
_FLOAT16_REBIAS = (127 - 15) << 23
_FLOAT16_DROPPED_BITS = 13
_FLOAT16_SMALLEST_NORMAL = 2.0**-14
_FLOAT16_OVERFLOW = 65520.0


def from_memory(stored: Vec, dtype: DType) -> Vec:
    """Return the value that `stored`, a vector of `stored_as(dtype)`, stands for."""
    if dtype == BOOL:
        return stored.ne(0)
    if dtype == BF16:
        return (stored.cast("zext", U32) << 16).view(BF16)
    if dtype == F16 and "f16c" in stored.code.features:
        halves = stored.code.assign(f"bitcast {stored.typed} to <{stored.lanes} x half>")
        return _extend(stored, halves)
    return _float16_from_bits(stored.cast("zext", I32)) if dtype == F16 else stored


def to_memory(x: Vec) -> Vec:
    """Return `x` as a vector of `stored_as(x.dtype)`."""
    if x.dtype == BOOL:
        return x.cast("zext", dtypes.U8)
    if x.dtype == BF16:
        return (x.view(U32) >> 16).cast("trunc", U16)
    if x.dtype == F16 and "f16c" in x.code.features:
        return x.derive(f"bitcast <{x.lanes} x half> {_truncate(x)} to <{x.lanes} x i16>", U16)
    return _float16_to_bits(x.view(F32)).cast("trunc", U16) if x.dtype == F16 else x


def bitcast(x: Vec, dtype: DType) -> Vec:
    return x if x.dtype == dtype else from_memory(to_memory(x).view(stored_as(dtype)), dtype)


def convert(x: Vec, dtype: DType) -> Vec:
    if x.dtype == dtype:
        return x
    if dtype == BOOL:
        return x.ne(0)
    if (x.dtype, dtype) == (F64, F16) and host().xla_rounds_once:
        return round_to_half(_round_to_odd(x), dtype)
    if dtype in dtypes.HALVES:  # XLA, too, rounds to float32 first
        return round_to_half(convert(x, F32), dtype, short_nans=x.dtype not in FLOATS)
    x = x.view(dtypes.widened(x.dtype))
    if x.dtype in FLOATS:
        return _resize(x, dtype, "fpext", "fptrunc") if dtype in FLOATS else _saturate(x, dtype)
    if dtype in FLOATS:
        return x.cast("sitofp" if x.dtype in dtypes.SIGNED else "uitofp", dtype)
    if x.dtype == BOOL:
        return x.cast("zext", dtype)
    return _resize(x, dtype, "sext" if x.dtype in dtypes.SIGNED else "zext", "trunc")


def _round_to_odd(x: Vec) -> Vec:
    """Narrow a float64 to a float32 that rounds to the same half, since it makes no false tie."""
    nearest = x.cast("fptrunc", F32)
    bits, wide = nearest.view(dtypes.U32), nearest.cast("fpext", F64)
    truncated = where(abs(wide) > abs(x), bits - 1, bits)
    return where(wide.ne(x), truncated | 1, bits).view(F32)


def _resize(x: Vec, dtype: DType, extend: str, truncate: str) -> Vec:
    if dtype.itemsize == x.dtype.itemsize:
        return x.view(dtype)
    return x.cast(extend if dtype.itemsize > x.dtype.itemsize else truncate, dtype)


def _saturate(x: Vec, dtype: DType) -> Vec:
    """Truncate to the nearest integer in range, and NaN to 0.

    `llvm.fptosi.sat` means the same, but x86 runs it one lane at a time.
    """
    limits = np.iinfo(dtype)
    carrier = dtypes.I32 if dtype.itemsize < dtypes.I32.itemsize else dtype
    too_high = x >= float(limits.max + 1)
    raised = where(x < float(limits.min), float(limits.min), x)
    in_range = where(x < float(limits.max + 1), raised, 0.0)
    whole = in_range.cast("fptosi" if carrier in dtypes.SIGNED else "fptoui", carrier)
    return convert(where(too_high, limits.max, whole), dtype)


def round_to_half(x: Vec, dtype: DType, *, short_nans: bool = False) -> Vec:
    """Round a float32 to nearest even.

    `short_nans` promises that no NaN has a payload in its low 16 bits, which holds for the result
    of arithmetic on halves: it is an operand's NaN or the processor's default one.
    """
    if dtype == BF16:
        return _round_to_bfloat16(x, short_nans)
    if "f16c" in x.code.features:
        return _extend(x, _truncate(x))
    return _round_to_float16(x)


def _round_to_bfloat16(x: Vec, short_nans: bool) -> Vec:
    bits = x.view(U32)
    rounded = bits + ((bits >> 16) & 1) + 0x7FFF
    if not short_nans:  # the carry could turn a NaN into an infinity or a zero
        rounded = where(x.ne(x), bits | _FLOAT32_QUIET, rounded)
    return (rounded & 0xFFFF0000).view(BF16)


def _truncate(x: Vec) -> str:
    return x.code.assign(f"fptrunc {x.typed} to <{x.lanes} x half>")


def _extend(like: Vec, ref: str) -> Vec:
    return like.derive(f"fpext <{like.lanes} x half> {ref} to <{like.lanes} x float>", F16)


def _round_to_float16(x: Vec) -> Vec:
    size = abs(x)
    binade = (size.view(U32) & _FLOAT32_EXPONENT).view(F32)
    binade = where(binade > _FLOAT16_SMALLEST_NORMAL, binade, _FLOAT16_SMALLEST_NORMAL)
    shift = binade * 2.0**_FLOAT16_DROPPED_BITS  # adding it pushes out the bits that float16 lacks
    rounded = where(size >= _FLOAT16_OVERFLOW, math.inf, (size + shift) - shift)
    return rounded.intrinsic("copysign", x).view(F16)


def _float16_from_bits(bits: Vec) -> Vec:
    size = bits & 0x7FFF
    aligned = size << _FLOAT16_DROPPED_BITS
    normal = aligned + _FLOAT16_REBIAS
    subnormal = (size.cast("sitofp", F32) * 2.0**-24).view(I32)
    finite = where((size & _FLOAT16_EXPONENT).eq(0), subnormal, normal)
    unsigned = where(size >= _FLOAT16_EXPONENT, aligned | _FLOAT32_EXPONENT, finite)
    return (unsigned | ((bits ^ size) << 16)).view(F16)


def _float16_to_bits(x: Vec) -> Vec:
    size = abs(x)
    bits = size.view(U32)
    normal = (bits - _FLOAT16_REBIAS) >> _FLOAT16_DROPPED_BITS
    subnormal = (size + 0.5).view(U32)  # the last place of 0.5 is that of a subnormal float16
    finite = where(size < _FLOAT16_SMALLEST_NORMAL, subnormal, normal)
    unsigned = where(size < math.inf, finite, bits >> _FLOAT16_DROPPED_BITS) & 0x7FFF
    return unsigned | ((x.view(U32) >> 16) & 0x8000)
