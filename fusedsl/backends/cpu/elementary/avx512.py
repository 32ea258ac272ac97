"""AVX-512's instructions that take floats apart and put them together, at any number of lanes."""

from collections.abc import Iterable

from fusedsl.backends.cpu.code import Vec
from fusedsl.ir.dtypes import F32

_REGISTER_BYTES = 64
_CURRENT_ROUNDING = 4
_AROUND_ONE_OR_NAN = 0b1111  # vgetmant's interval [0.75, 1.5), and NaN for a negative number


def available(x: Vec) -> bool:
    return "avx512f" in x.code.features


def scale(x: Vec, exponent: Vec) -> Vec:
    """x * 2^exponent"""
    return _by_register("scalef", [x, exponent])


def exponent(x: Vec) -> Vec:
    """floor(log2(|x|))"""
    return _by_register("getexp", [x])


def significand(x: Vec) -> Vec:
    """`x` scaled into [0.75, 1.5). It is 1 for zero and infinity, and NaN for a negative number."""
    return _by_register("getmant", [x], f"i32 {_AROUND_ONE_OR_NAN}")


def _by_register(name: str, operands: list[Vec], *immediates: str) -> Vec:
    """LLVM does not legalize a processor's own intrinsics, so pad or split to whole registers."""
    x = operands[0]
    width = _REGISTER_BYTES // x.dtype.itemsize
    if x.lanes < width:
        padded = [_shuffle(v, v, (i % x.lanes for i in range(width))) for v in operands]
        result = _by_register(name, padded, *immediates)
        return _shuffle(result, result, range(x.lanes))
    if x.lanes > width:
        low, high = (
            _by_register(name, [_shuffle(v, v, half) for v in operands], *immediates)
            for half in (range(x.lanes // 2), range(x.lanes // 2, x.lanes))
        )
        return _shuffle(low, high, range(x.lanes))
    unmasked = [f"{x.type} zeroinitializer", f"i{width} -1", f"i32 {_CURRENT_ROUNDING}"]
    arguments = ", ".join([*(v.typed for v in operands), *immediates, *unmasked])
    suffix = "ps" if x.dtype == F32 else "pd"
    return x.derive(f"call {x.type} @llvm.x86.avx512.mask.{name}.{suffix}.512({arguments})")


def _shuffle(first: Vec, second: Vec, lanes: Iterable[int]) -> Vec:
    indices = [f"i32 {lane}" for lane in lanes]
    mask = f"<{len(indices)} x i32> <{', '.join(indices)}>"
    ref = first.code.assign(f"shufflevector {first.typed}, {second.typed}, {mask}")
    return Vec(first.code, first.dtype, len(indices), ref)
