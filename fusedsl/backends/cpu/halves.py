"""bfloat16 and float16, between their 16 bits in memory and a `float` in registers.

LLVM's own conversions call a runtime library that the process may lack, so only float16 on a
processor with instructions for it uses them.
"""

import math

from fusedsl.backends.cpu.code import Vec, where
from fusedsl.ir.dtypes import BF16, F16, F32, I32, U16, U32, DType

_FLOAT32_EXPONENT = 0x7F800000
_FLOAT32_QUIET = 0x00400000
_FLOAT16_EXPONENT = 0x7C00
_FLOAT16_REBIAS = (127 - 15) << 23
_FLOAT16_DROPPED_BITS = 13
_FLOAT16_SMALLEST_NORMAL = 2.0**-14
_FLOAT16_OVERFLOW = 65520.0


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


def half_from_bits(bits: Vec, dtype: DType) -> Vec:
    if dtype == BF16:
        return (bits.cast("zext", U32) << 16).view(BF16)
    if "f16c" in bits.code.features:
        return _extend(bits, bits.code.assign(f"bitcast {bits.typed} to {_native_type(bits)}"))
    return _float16_from_bits(bits.cast("zext", I32))


def half_to_bits(x: Vec) -> Vec:
    if x.dtype == BF16:
        return (x.view(U32) >> 16).cast("trunc", U16)
    if "f16c" in x.code.features:
        return x.derive(f"bitcast {_native_type(x)} {_truncate(x)} to <{x.lanes} x i16>", U16)
    return _float16_to_bits(x.view(F32)).cast("trunc", U16)


def _round_to_bfloat16(x: Vec, short_nans: bool) -> Vec:
    bits = x.view(U32)
    rounded = bits + ((bits >> 16) & 1) + 0x7FFF
    if not short_nans:  # the carry could turn a NaN into an infinity or a zero
        rounded = where(x.ne(x), bits | _FLOAT32_QUIET, rounded)
    return (rounded & 0xFFFF0000).view(BF16)


def _native_type(like: Vec) -> str:
    return f"<{like.lanes} x half>"


def _truncate(x: Vec) -> str:
    return x.code.assign(f"fptrunc {x.typed} to {_native_type(x)}")


def _extend(like: Vec, ref: str) -> Vec:
    return like.derive(f"fpext {_native_type(like)} {ref} to <{like.lanes} x float>", F16)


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
