"""The exact operations that take more than one plain LLVM instruction."""

from collections.abc import Sequence

import numpy as np

from fusedsl.backends.cpu.codegen.code import Vec, where
from fusedsl.backends.cpu.codegen.conversions import convert
from fusedsl.backends.cpu.codegen.indices import shuffle
from fusedsl.ir.dtypes import F32, F64, FLOATS, SIGNED, lowest, widened

_AVX512_BYTES = 64
_CURRENT_ROUNDING = 4


def _width(x: Vec) -> int:
    return 8 * x.dtype.itemsize


def sign(x: Vec) -> Vec:
    if x.dtype in FLOATS:  # the product keeps a NaN and the sign of a zero
        return where(x.compare("one", 0.0), x.like(1.0).intrinsic("copysign", x), x * 0.0)
    if x.dtype in SIGNED:
        return x.intrinsic("smin", 1).intrinsic("smax", -1)
    return x.intrinsic("umin", 1)


def multiply_high(x: Vec, y: Vec) -> Vec:
    wide, extend = f"<{x.lanes} x i{2 * _width(x)}>", "sext" if x.dtype in SIGNED else "zext"
    left, right = (x.code.assign(f"{extend} {factor.typed} to {wide}") for factor in (x, y))
    product = x.code.assign(f"mul {wide} {left}, {right}")
    high = x.code.assign(f"lshr {wide} {product}, splat (i{2 * _width(x)} {_width(x)})")
    return x.derive(f"trunc {wide} {high} to {x.type}")


def divide(x: Vec, y: Vec) -> Vec:
    if x.dtype in FLOATS:
        return x / y
    return where(y.eq(0), -1, _quotient(x, y))


def integer_remainder(x: Vec, y: Vec) -> Vec:
    return x - _quotient(x, y) * y


def _quotient(x: Vec, y: Vec) -> Vec:
    """Return the truncated quotient, or `x` where the division would trap."""
    signed = x.dtype in SIGNED
    traps = y.eq(0) | (y.eq(-1) & x.eq(lowest(x.dtype))) if signed else y.eq(0)
    divisor = where(traps, 1, y)
    if y.is_constant or _width(x) == 64:  # LLVM turns division by a constant into a product
        return x.binary("sdiv" if signed else "udiv", divisor)
    # Processors divide vectors of floats only, and float64 is exact enough for 32 bits.
    return (convert(x, F64) / convert(divisor, F64)).cast("fptosi" if signed else "fptoui", x.dtype)


def maximum(x: Vec, y: Vec) -> Vec:
    if x.dtype not in FLOATS:
        return x.intrinsic("smax" if x.dtype in SIGNED else "umax", y)
    if not _needs_both_orders(x, y):
        return x.intrinsic("maximum", y)
    first, second = _bits(where(x > y, x, y)), _bits(where(y > x, y, x))
    if "avx512f" in x.code.features:  # its three-input logic beats the subtraction
        return ((first | second) ^ ((first ^ second) & lowest(first.dtype))).view(x.dtype)
    return (first | second).view(x.dtype) - (first ^ second).view(x.dtype)


def minimum(x: Vec, y: Vec) -> Vec:
    if x.dtype not in FLOATS:
        return x.intrinsic("smin" if x.dtype in SIGNED else "umin", y)
    if not _needs_both_orders(x, y):
        return x.intrinsic("minimum", y)
    return (_bits(where(x < y, x, y)) | _bits(where(y < x, y, x))).view(x.dtype)


def _needs_both_orders(x: Vec, y: Vec) -> bool:
    """Tell whether merging x86's answers for (x, y) and (y, x) beats LLVM's expansion.

    Its instructions return the second operand for a NaN or two zeros, so the answers differ only
    then. The union of their bits is then a NaN or a negative zero.
    """
    return "sse2" in x.code.features and not (x.is_constant or y.is_constant)


def _bits(x: Vec) -> Vec:
    return x.view(np.dtype(f"int{8 * widened(x.dtype).itemsize}"))


def shift_in_zeros(opcode: str, x: Vec, amount: Vec) -> Vec:
    return where(amount.compare("ult", _width(x)), x.binary(opcode, amount), 0)


def shift_right_arithmetic(x: Vec, amount: Vec) -> Vec:
    return x.binary("ashr", amount.intrinsic("umin", _width(x) - 1))


def count_leading_zeros(x: Vec) -> Vec:
    return x.derive(f"call {x.type} @llvm.ctlz({x.typed}, i1 false)")


def has_fma(x: Vec) -> bool:
    return not x.code.features.isdisjoint({"fma", "neon"})


def multiply_add(x: Vec, y: Vec, z: Vec) -> Vec:
    """Return x * y + z in one way for each processor, so a recomputed matmul keeps its bits."""
    return x.intrinsic("fma", y, z) if has_fma(x) else x * y + z


def precise_multiply_add(x: Vec, y: Vec, z: Vec) -> Vec:
    """Return x * y + z, with a product that is exact in float32 even without an FMA instruction."""
    if x.dtype == F32 and not has_fma(x):
        return convert(multiply_add(*(convert(v, F64) for v in (x, y, z))), F32)
    return multiply_add(x, y, z)


def avx512(name: str, operands: Sequence[Vec], *immediates: str) -> Vec:
    """Call an intrinsic on whole registers, since LLVM pads and splits only its generic ones."""

    def on_lanes(lanes: Sequence[int]) -> Vec:
        return avx512(name, [shuffle(v, lanes, v) for v in operands], *immediates)

    x = operands[0]
    width, every = _AVX512_BYTES // x.dtype.itemsize, range(x.lanes)
    if x.lanes < width:
        padded = on_lanes([lane % x.lanes for lane in range(width)])
        return shuffle(padded, every, padded)
    if x.lanes > width:
        return shuffle(on_lanes(every[: x.lanes // 2]), every, on_lanes(every[x.lanes // 2 :]))
    unmasked = [f"{x.type} zeroinitializer", f"i{width} -1", f"i32 {_CURRENT_ROUNDING}"]
    arguments = ", ".join([*(v.typed for v in operands), *immediates, *unmasked])
    suffix = "ps" if x.dtype == F32 else "pd"
    return x.derive(f"call {x.type} @llvm.x86.avx512.mask.{name}.{suffix}.512({arguments})")
