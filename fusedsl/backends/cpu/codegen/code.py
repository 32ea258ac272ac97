"""LLVM IR as text: the body of one function, and the vectors that it computes.

Every value is a vector; a scalar has one lane. In registers a bool is an `i1`, and a bfloat16 or
float16 is a `float` that is already rounded to its type.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import count

import numpy as np

from fusedsl.ir.dtypes import BOOL, F64, FLOATS, HALVES, SIGNED, U8, U16, DType

Definitions = dict[str, str]  # module-level text, by name


@dataclass(eq=False)
class Code:
    """The text of one function body, for a processor with the given LLVM features."""

    features: frozenset[str]
    lines: list[str] = field(default_factory=list)
    definitions: Definitions = field(default_factory=dict)
    _numbers: Iterator[int] = field(default_factory=count, repr=False)

    def fresh(self, hint: str) -> str:
        return f"{hint}.{next(self._numbers)}"

    def emit(self, line: str) -> None:
        self.lines.append(line)

    def assign(self, instruction: str) -> str:
        ref = f"%v{next(self._numbers)}"
        self.emit(f"{ref} = {instruction}")
        return ref


def _operator(method: Callable[..., Vec], opcode: str) -> Callable[[Vec, Operand], Vec]:
    return lambda a, b: method(a, opcode, b)


@dataclass(frozen=True)
class Vec:
    """A vector in a function under construction.

    Each operator emits one instruction, and splats a Python number. They are LLVM's operations,
    not JAX's: 16-bit floats are not rounded, and a shift must be narrower than its type.
    """

    code: Code
    dtype: DType
    lanes: int
    ref: str

    @property
    def type(self) -> str:
        return vector_type(self.dtype, self.lanes)

    @property
    def typed(self) -> str:
        return f"{self.type} {self.ref}"

    @property
    def is_constant(self) -> bool:
        return self.ref.startswith("splat")

    def like(self, value: Operand) -> Vec:
        """Return `value` as a vector of this type."""
        if isinstance(value, Vec):
            return value
        return constant(self.code, value, self.dtype, self.lanes)

    def derive(self, instruction: str, dtype: DType | None = None) -> Vec:
        """Emit an instruction whose result has as many lanes, and by default the same type."""
        dtype = self.dtype if dtype is None else dtype
        return Vec(self.code, dtype, self.lanes, self.code.assign(instruction))

    def binary(self, opcode: str, other: Operand) -> Vec:
        return self.derive(f"{opcode} {self.typed}, {self.like(other).ref}")

    def cast(self, opcode: str, dtype: DType) -> Vec:
        return self.derive(f"{opcode} {self.typed} to {vector_type(dtype, self.lanes)}", dtype)

    def view(self, dtype: DType) -> Vec:
        """Read the same register as another type of its width."""
        if register_type(dtype) == register_type(self.dtype):
            return Vec(self.code, dtype, self.lanes, self.ref)
        return self.cast("bitcast", dtype)

    def intrinsic(self, name: str, *others: Operand) -> Vec:
        """Call `llvm.<name>` on vectors of this type. LLVM's parser declares intrinsics itself."""
        arguments = ", ".join(self.like(value).typed for value in (self, *others))
        return self.derive(f"call {self.type} @llvm.{name}({arguments})")

    def compare(self, predicate: str, other: Operand) -> Vec:
        opcode = "fcmp" if self.dtype in FLOATS else "icmp"
        return self.derive(f"{opcode} {predicate} {self.typed}, {self.like(other).ref}", BOOL)

    def _arithmetic(self, opcode: str, other: Operand) -> Vec:
        return self.binary(f"f{opcode}" if self.dtype in FLOATS else opcode, other)

    def _order(self, relation: str, other: Operand) -> Vec:
        kind = "o" if self.dtype in FLOATS else "s" if self.dtype in SIGNED else "u"
        return self.compare(kind + relation, other)

    def eq(self, other: Operand) -> Vec:
        return self.compare("oeq" if self.dtype in FLOATS else "eq", other)

    def ne(self, other: Operand) -> Vec:
        return self.compare("une" if self.dtype in FLOATS else "ne", other)

    __lt__, __le__ = _operator(_order, "lt"), _operator(_order, "le")
    __gt__, __ge__ = _operator(_order, "gt"), _operator(_order, "ge")
    __add__ = __radd__ = _operator(_arithmetic, "add")
    __sub__ = _operator(_arithmetic, "sub")
    __mul__ = __rmul__ = _operator(_arithmetic, "mul")
    __truediv__ = _operator(binary, "fdiv")
    __and__ = _operator(binary, "and")
    __or__ = _operator(binary, "or")
    __xor__ = _operator(binary, "xor")
    __lshift__ = _operator(binary, "shl")

    def __rsub__(self, other: float) -> Vec:
        return self.like(other) - self

    def __rtruediv__(self, other: float) -> Vec:
        return self.like(other) / self

    def __neg__(self) -> Vec:
        return self.derive(f"fneg {self.typed}") if self.dtype in FLOATS else 0 - self

    def __abs__(self) -> Vec:
        return self.intrinsic("fabs") if self.dtype in FLOATS else self.intrinsic("smax", -self)

    def __invert__(self) -> Vec:
        return self ^ -1

    def __rshift__(self, other: Operand) -> Vec:
        return self.binary("ashr" if self.dtype in SIGNED else "lshr", other)


Operand = Vec | float


def register_type(dtype: DType) -> str:
    if dtype in FLOATS:
        return "double" if dtype == F64 else "float"
    return "i1" if dtype == BOOL else f"i{8 * dtype.itemsize}"


def stored_as(dtype: DType) -> DType:
    """Return the type that holds `dtype` in memory: a byte for a bool, bits for a 16-bit float."""
    return U8 if dtype == BOOL else U16 if dtype in HALVES else dtype


def memory_type(dtype: DType) -> str:
    return register_type(stored_as(dtype))


def vector_type(dtype: DType, lanes: int) -> str:
    return f"<{lanes} x {register_type(dtype)}>"


def constant(code: Code, value: float | np.generic, dtype: DType, lanes: int) -> Vec:
    """Splat `value`, rounded or wrapped to `dtype`, to every lane."""
    return Vec(code, dtype, lanes, f"splat ({register_type(dtype)} {_literal(value, dtype)})")


def _literal(value: float | np.generic, dtype: DType) -> str:
    if dtype == BOOL:
        return "true" if value else "false"
    if dtype not in FLOATS:
        half_range = 1 << (8 * dtype.itemsize - 1)
        return str((int(value) + half_range) % (2 * half_range) - half_range)
    with np.errstate(over="ignore", invalid="ignore"):
        rounded = np.asarray(value).astype(dtype)
    # LLVM spells a float as the bits of the equal double.
    return f"0x{struct.pack('>d', float(rounded)).hex()}"


def where(condition: Vec, if_true: Operand, if_false: Operand) -> Vec:
    """Choose lane by lane. At least one of the choices is a vector."""
    model = if_true if isinstance(if_true, Vec) else if_false
    assert isinstance(model, Vec)
    choices = f"{model.like(if_true).typed}, {model.like(if_false).typed}"
    return model.derive(f"select {condition.typed}, {choices}")
