"""The values of one thread in MLIR, and PTX instructions on them.

Two 16-bit floats share a word, as the instructions on pairs need them. Memory, shuffles and tensor
cores take words of 32 bits, whatever the type.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, nvvm, scf

from fusedsl.ir.dtypes import BOOL, F32, F64, HALVES, I32, DType
from fusedsl.ir.nodes import Literal

Ssa = Any  # a value of MLIR
Body = Callable[[Sequence[Ssa]], list[Ssa]]  # from the state before a block to that after it

# How inline assembly asks for a register of each type.
_CONSTRAINTS = {"i1": "b", "i16": "h", "i32": "r", "i64": "l", "f32": "f", "f64": "d"}


class Register(NamedTuple):
    ssa: Ssa
    dtype: DType
    half: int = 0  # which half of the word has a 16-bit float


Registers = Sequence[Register]  # one thread's share of a tile


def integer_type(bits: int) -> ir.Type:
    return ir.IntegerType.get_signless(bits)


def type_of(dtype: DType) -> ir.Type:
    if dtype in (F32, F64):
        return ir.F32Type.get() if dtype == F32 else ir.F64Type.get()
    return integer_type(1 if dtype == BOOL else 32 if dtype in HALVES else 8 * dtype.itemsize)


def integer(value: int, bits: int = 32) -> Ssa:
    signed = (value + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1)
    return arith.constant(integer_type(bits), signed)


def constant(literal: Literal) -> Register:
    dtype, bits = literal.dtype, int.from_bytes(literal.bits, "little")
    if dtype in HALVES:
        return Register(integer(bits << 16 | bits), dtype)
    ssa = integer(bits, 1 if dtype == BOOL else 8 * dtype.itemsize)
    return Register(arith.bitcast(type_of(dtype), ssa) if dtype in (F32, F64) else ssa, dtype)


def number(value: float, dtype: DType) -> Register:
    return constant(Literal.of(value, dtype))


def resized(ssa: Ssa, bits: int, is_signed: bool = False) -> Ssa:
    """Truncate or extend an integer."""
    if (width := ssa.type.width) == bits:
        return ssa
    change = arith.trunci if bits < width else arith.extsi if is_signed else arith.extui
    return change(integer_type(bits), ssa)


def assembly(
    text: str,
    operands: Sequence[Ssa] = (),
    results: Sequence[ir.Type] = (),
    updated: Sequence[Ssa] = (),
    is_pure: bool = False,
) -> list[Ssa]:
    """Emit PTX, in which `$0`, `$1`, ... are the results, the `updated` values and the operands.

    Unless it `is_pure`, it keeps its place among the other instructions that are not.
    """
    types = [*results, *(value.type for value in updated)]
    # A result may be written before the last operand is read, so it shares a register with none.
    constraints = [f"=&{_CONSTRAINTS[str(kind)]}" for kind in results]
    constraints += [f"={_CONSTRAINTS[str(value.type)]}" for value in updated]
    constraints += [_CONSTRAINTS[str(value.type)] for value in operands]
    constraints += map(str, range(len(results), len(types)))
    joint = llvm.StructType.get_literal(types) if len(types) > 1 else next(iter(types), None)
    made = llvm.inline_asm(
        joint, [*operands, *updated], text, ",".join(constraints), has_side_effects=not is_pure
    )
    if len(types) < 2:
        return [made] if types else []
    return [llvm.extractvalue(kind, made, [place]) for place, kind in enumerate(types)]


def converge() -> None:
    """Precede the assembly that all threads of a warp, or of a program, must run together.

    LLVM would copy such code into both arms of a branch on the thread's number, and hang the
    kernel. It cannot be told otherwise in every version, but it copies no block with this in it.
    """
    nvvm.bar_warp_sync(integer(-1))


def instruction(name: str, result: DType, *operands: Ssa) -> Ssa:
    """Apply a pure instruction, such as "add.rn.f32"."""
    text = f"{name} {placeholders(0, len(operands) + 1)};"
    return assembly(text, operands, [type_of(result)], is_pure=True)[0]


def run_if(
    condition: Ssa, body: Body, state: Sequence[Ssa] = (), otherwise: Body = list
) -> list[Ssa]:
    branch = scf.IfOp(condition, [value.type for value in state], has_else=True)
    for block, emit in ((branch.then_block, body), (branch.else_block, otherwise)):
        with ir.InsertionPoint(block):
            scf.YieldOp(emit(state))
    return list(branch.results)


def repeat(
    step: Callable[[Sequence[Ssa]], tuple[Ssa, list[Ssa]]], state: Sequence[Ssa]
) -> list[Ssa]:
    """Run `step`, which returns whether to run it again and the next state, at least once."""
    types = [value.type for value in state]
    loop = scf.WhileOp(types, state)
    with ir.InsertionPoint(first := loop.before.blocks.append(*types)):
        scf.ConditionOp(*step(list(first.arguments)))
    with ir.InsertionPoint(second := loop.after.blocks.append(*types)):
        scf.YieldOp(list(second.arguments))
    return list(loop.results)


def placeholders(first: int, count: int) -> str:
    return ", ".join(f"${place}" for place in range(first, first + count))


def in_pairs(registers: Sequence[Register]) -> Iterator[tuple[Register, Register]]:
    """Yield neighbours. A last one that has none is its own."""
    return zip(registers[::2], [*registers[1::2], registers[-1]], strict=False)


def pair(low: Register, high: Register) -> Ssa:
    """Return the word of two 16-bit floats."""
    if low.ssa == high.ssa and (low.half, high.half) == (0, 1):
        return low.ssa
    kind = ir.VectorType.get([2], integer_type(16))
    sources = (llvm.bitcast(kind, register.ssa) for register in (low, high))
    both = llvm.shufflevector(kind, *sources, [low.half, 2 + high.half])
    return llvm.bitcast(integer_type(32), both)


def halves_of(words: Sequence[Ssa], dtype: DType, count: int) -> list[Register]:
    return [Register(words[place // 2], dtype, place % 2) for place in range(count)]


def to_bits(x: Register) -> Ssa:
    """Return the integer that `x` is in memory."""
    if x.dtype in HALVES:
        return resized(arith.shrui(x.ssa, integer(16)) if x.half else x.ssa, 16)
    if x.dtype in (F32, F64):
        return arith.bitcast(integer_type(8 * x.dtype.itemsize), x.ssa)
    return resized(x.ssa, 8 * x.dtype.itemsize)


def from_bits(bits: Ssa, dtype: DType) -> Register:
    if dtype == BOOL:
        return Register(arith.cmpi(arith.CmpIPredicate.ne, bits, integer(0, 8)), dtype)
    if dtype in (F32, F64):
        return Register(arith.bitcast(type_of(dtype), bits), dtype)
    return Register(resized(bits, 32) if dtype in HALVES else bits, dtype)


def to_words(registers: Sequence[Register]) -> list[Ssa]:
    """Pack registers as they lie in memory. What is left of the last word is undefined."""
    dtype = registers[0].dtype
    if dtype in HALVES:
        return [pair(*two) for two in in_pairs(registers)]
    words: list[Ssa] = []
    for place, bits in enumerate(map(to_bits, registers)):
        if dtype.itemsize == 8:
            words += [resized(bits, 32), resized(arith.shrui(bits, integer(32, 64)), 32)]
        elif shift := 8 * (place * dtype.itemsize % 4):
            words[-1] = arith.ori(words[-1], arith.shli(resized(bits, 32), integer(shift)))
        else:
            words.append(resized(bits, 32))
    return words


def from_words(words: Sequence[Ssa], dtype: DType, count: int) -> list[Register]:
    if dtype in HALVES:
        return halves_of(words, dtype, count)

    def bits_at(place: int) -> Ssa:
        word, byte = divmod(place * dtype.itemsize, 4)
        if dtype.itemsize == 8:
            low, high = (resized(x, 64) for x in words[word : word + 2])
            return arith.ori(low, arith.shli(high, integer(32, 64)))
        shifted = arith.shrui(words[word], integer(8 * byte)) if byte else words[word]
        return resized(shifted, 8 * dtype.itemsize)

    return [from_bits(bits_at(place), dtype) for place in range(count)]


def as_state(registers: Sequence[Register]) -> list[Ssa]:
    """Return the values that carry `registers` through a loop or a branch."""
    if registers and registers[0].dtype in HALVES:
        return to_words(registers)
    return [register.ssa for register in registers]


def from_state(state: Iterable[Ssa], like: Sequence[Register]) -> list[Register]:
    """Invert `as_state`, and take from `state` no more than that needs."""
    if like and (dtype := like[0].dtype) in HALVES:
        return halves_of(list(islice(state, -(-len(like) // 2))), dtype, len(like))
    return [Register(value, old.dtype) for old, value in zip(like, state, strict=False)]


def word_types(count: int) -> list[ir.Type]:
    return [type_of(I32)] * count
