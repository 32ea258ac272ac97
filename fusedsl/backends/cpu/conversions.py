"""Conversions between element types, and between registers and memory."""

import numpy as np

from fusedsl.backends.cpu.code import Code, Vec, where
from fusedsl.backends.cpu.halves import half_from_bits, half_to_bits, round_to_half
from fusedsl.backends.cpu.host import host
from fusedsl.ir.dtypes import (
    BOOL,
    F16,
    F32,
    F64,
    FLOATS,
    HALVES,
    I32,
    SIGNED,
    U8,
    U16,
    U32,
    DType,
    widened,
)


def from_memory(code: Code, ref: str, dtype: DType, lanes: int) -> Vec:
    """The value of `ref`, a vector of `memory_type(dtype)`."""
    if dtype == BOOL:
        return Vec(code, U8, lanes, ref).ne(0)
    if dtype in HALVES:
        return half_from_bits(Vec(code, U16, lanes, ref), dtype)
    return Vec(code, dtype, lanes, ref)


def to_memory(x: Vec) -> str:
    """The name of `x` as a vector of `memory_type(x.dtype)`."""
    if x.dtype == BOOL:
        return x.cast("zext", U8).ref
    return half_to_bits(x).ref if x.dtype in HALVES else x.ref


def bitcast(x: Vec, dtype: DType) -> Vec:
    if x.dtype == dtype:
        return x
    bits = half_to_bits(x) if x.dtype in HALVES else x
    return half_from_bits(bits, dtype) if dtype in HALVES else bits.view(dtype)


def convert(x: Vec, dtype: DType) -> Vec:
    if x.dtype == dtype:
        return x
    if dtype == BOOL:
        return x.ne(0)
    if (x.dtype, dtype) == (F64, F16) and host().xla_rounds_once:
        return round_to_half(_round_to_odd(x), dtype)
    if dtype in HALVES:  # XLA, too, rounds to float32 first
        return round_to_half(convert(x, F32), dtype, short_nans=x.dtype not in FLOATS)
    x = x.view(widened(x.dtype))
    if x.dtype in FLOATS:
        return _resize(x, dtype, "fpext", "fptrunc") if dtype in FLOATS else _saturate(x, dtype)
    if dtype in FLOATS:
        return x.cast("sitofp" if x.dtype in SIGNED else "uitofp", dtype)
    if x.dtype == BOOL:
        return x.cast("zext", dtype)
    return _resize(x, dtype, "sext" if x.dtype in SIGNED else "zext", "trunc")


def _round_to_odd(x: Vec) -> Vec:
    """Narrow a float64 to a float32 that rounds to the same half, since it makes no false tie."""
    nearest = x.cast("fptrunc", F32)
    bits, wide = nearest.view(U32), nearest.cast("fpext", F64)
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
    carrier = I32 if dtype.itemsize < I32.itemsize else dtype
    too_high = x >= float(limits.max + 1)
    raised = where(x < float(limits.min), float(limits.min), x)
    in_range = where(x < float(limits.max + 1), raised, 0.0)
    whole = in_range.cast("fptosi" if carrier in SIGNED else "fptoui", carrier)
    return convert(where(too_high, limits.max, whole), dtype)
