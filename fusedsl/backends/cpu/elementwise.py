"""The elementwise operations that a CPU has natively. It expands any other by kernel/math.

No operation ends the current basic block, and none calls the C library. An expansion is long and
may branch, so it is a function beside the kernel.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial

from fusedsl.backends.cpu.codegen import arithmetic
from fusedsl.backends.cpu.codegen.code import Code, Vec, register_type, where
from fusedsl.backends.cpu.codegen.conversions import bitcast, convert, round_to_half
from fusedsl.ir.dtypes import F32, FLOATS, HALVES, DType, widened
from fusedsl.kernel.math import lanes
from fusedsl.kernel.math.expansions import expand
from fusedsl.kernel.math.lanes import Feature, Function, Lanes

Rule = Callable[[Sequence[Vec], DType], Vec]

# An expansion is defined once in a module. These are so common in hot loops that they are inlined.
_INLINED = {"exp", "exp2", "expm1", "log", "log2", "log1p", "logistic", "tanh", "erf", "erfc"}
_ROUNDINGS = {"floor": "floor", "ceil": "ceil", "round_even": "rint", "round_away": "round"}


def apply(operation: str, operands: Sequence[Vec], dtype: DType) -> Vec:
    """Emit `operation` on operands of equal lanes. `dtype` is the result's."""
    if _is_native(operation, operands[0]):
        return RULES[operation](operands, dtype)
    attributes = "alwaysinline" if operation in _INLINED else ""
    vectors = [_Vector(x) for x in operands]
    return _call(operation, lambda *xs: expand(operation, xs), vectors, attributes).raw


def _is_native(operation: str, x: Vec) -> bool:
    """Tell whether a rule applies. For the others LLVM would call the C library, lane by lane."""
    if operation in _ROUNDINGS:
        return not x.code.features.isdisjoint({"sse4.1", "neon"})
    return x.dtype not in FLOATS if operation == "rem" else operation in RULES


def _call(name: str, body: Function, operands: Sequence[Lanes], attributes: str = "") -> Lanes:
    """Call a function that returns the type of its first operand.

    `body` emits it, once for each name and type in a module. It may branch.
    """
    first, vectors = operands[0], [x.raw for x in operands]
    symbol, result = f"@{name}.{first.raw.lanes}x{first.dtype.name}", first.raw.type
    definitions = first.raw.code.definitions
    if symbol not in definitions:
        code = Code(first.raw.code.features, ["entry:"], definitions)
        parameters = [Vec(code, x.dtype, x.lanes, f"%x{i}") for i, x in enumerate(vectors)]
        code.emit(f"ret {body(*map(first.wrap, parameters)).raw.typed}")
        signature = ", ".join(x.typed for x in parameters)
        header = f"define internal {result} {symbol}({signature}) {attributes} {{"
        definitions[symbol] = "\n".join([header, *code.lines, "}"])
    arguments = ", ".join(x.typed for x in vectors)
    return first.wrap(first.raw.derive(f"call {result} {symbol}({arguments})"))


class _Vector(Lanes):
    """An LLVM vector as an expansion sees it."""

    raw: Vec

    def constant(self, value: float) -> Vec:
        return self.raw.like(value)

    def apply(self, operation: str, operands: Sequence[Vec], dtype: DType) -> Vec:
        return apply(operation, operands, dtype)

    def has(self, feature: Feature) -> bool:
        if feature == "exact_fma":
            return self.dtype == F32 or arithmetic.has_fma(self.raw)
        return feature == "scale" and "avx512f" in self.raw.code.features

    def look_up(self, name: str, table: Sequence[int]) -> Lanes:
        at, element = self.raw, register_type(self.dtype)
        entries = ", ".join(f"{element} {entry}" for entry in table)
        definition = f"@{name} = private constant [{len(table)} x {element}] [{entries}]"
        at.code.definitions[f"@{name}"] = definition
        addresses = at.code.assign(f"getelementptr {element}, ptr @{name}, {at.typed}")
        every_lane = f"<{at.lanes} x i1> splat (i1 true), {at.type} poison"
        gather = f"call {at.type} @llvm.masked.gather(<{at.lanes} x ptr> {addresses}, {every_lane})"
        return self.wrap(at.derive(gather))

    def rarely(self, name: str, slow: Function, usual: Lanes, *operands: Lanes) -> Lanes:
        def body(usual: Lanes, rare: Lanes, *operands: Lanes) -> Lanes:
            code = usual.raw.code
            unlikely = code.assign(f"call i1 @llvm.expect(i1 {_any(rare)}, i1 false)")
            code.emit(f"br i1 {unlikely}, label %slow, label %done")
            code.emit("slow:")
            mended = lanes.where(rare, _call(f"slow.{name}", slow, operands, "noinline"), usual)
            code.emit("br label %done")
            code.emit("done:")
            return _phi(usual, f"[{mended.raw.ref}, %slow]")

        return _call(f"rare.{name}", body, [usual, self, *operands], "alwaysinline")

    def count_down(self, step: Callable[..., tuple[Lanes, Lanes]], state: Lanes) -> Lanes:
        code = self.raw.code
        code.emit("br label %loop")
        code.emit("loop:")
        count, state = step(_phi(self, "[%count, %loop]"), _phi(state, "[%state, %loop]"))
        for name, x in ("%count", count.raw), ("%state", state.raw):  # as the phis call them
            code.emit(f"{name} = bitcast {x.typed} to {x.type}")
        code.emit(f"br i1 {_any(count > 0)}, label %loop, label %done")
        code.emit("done:")
        return state


def _phi(from_entry: Lanes, other: str) -> Lanes:
    """Merge a value of the entry block with another. So a function may branch only once."""
    x = from_entry.raw
    return from_entry.wrap(x.derive(f"phi {x.type} [{x.ref}, %entry], {other}"))


def _any(mask: Lanes) -> str:
    return mask.raw.code.assign(f"call i1 @llvm.vector.reduce.or({mask.raw.typed})")


def _exact(function: Callable[..., Vec]) -> Rule:
    """Make the rule of a function whose result needs no rounding, even for 16-bit floats."""
    return lambda operands, dtype: function(*operands)


def _intrinsic(name: str) -> Rule:
    return _exact(lambda x: x.intrinsic(name))


def _rounded(function: Callable[..., Vec]) -> Rule:
    """Make the rule of a function that 16-bit floats compute in float32."""

    def rule(operands: Sequence[Vec], dtype: DType) -> Vec:
        result = function(*(x.view(widened(x.dtype)) for x in operands))
        return round_to_half(result, dtype, short_nans=True) if dtype in HALVES else result

    return rule


RULES: dict[str, Rule] = {
    "convert": lambda operands, dtype: convert(operands[0], dtype),
    "bitcast": lambda operands, dtype: bitcast(operands[0], dtype),
    "select": _exact(where),
    "neg": _exact(operator.neg),
    "abs": _exact(abs),
    "sign": _exact(arithmetic.sign),
    "add": _rounded(operator.add),
    "sub": _rounded(operator.sub),
    "mul": _rounded(operator.mul),
    "mulhi": _exact(arithmetic.multiply_high),
    "div": _rounded(arithmetic.divide),
    "rem": _exact(arithmetic.integer_remainder),
    "max": _exact(arithmetic.maximum),
    "min": _exact(arithmetic.minimum),
    "eq": _exact(Vec.eq),
    "ne": _exact(Vec.ne),
    **{name: _exact(getattr(operator, name)) for name in ("lt", "le", "gt", "ge")},
    "not": _exact(operator.invert),
    "and": _exact(operator.and_),
    "or": _exact(operator.or_),
    "xor": _exact(operator.xor),
    "shift_left": _exact(partial(arithmetic.shift_in_zeros, "shl")),
    "shift_right_logical": _exact(partial(arithmetic.shift_in_zeros, "lshr")),
    "shift_right_arithmetic": _exact(arithmetic.shift_right_arithmetic),
    "population_count": _intrinsic("ctpop"),
    "clz": _exact(arithmetic.count_leading_zeros),
    "is_finite": _exact(lambda x: abs(x) < math.inf),
    **{operation: _intrinsic(name) for operation, name in _ROUNDINGS.items()},
    "sqrt": _rounded(lambda x: x.intrinsic("sqrt")),
    "rsqrt": _rounded(lambda x: 1.0 / x.intrinsic("sqrt")),
    # Only expansions emit these.
    "fma": _exact(arithmetic.precise_multiply_add),
    "scale": lambda xs, dtype: arithmetic.avx512("scalef", xs),  # x * 2^y
    "exponent": lambda xs, dtype: arithmetic.avx512("getexp", xs),  # floor(log2(|x|))
    # Mode 15 scales into [0.75, 1.5). Zero and infinity give 1, and a negative number NaN.
    "significand": lambda xs, dtype: arithmetic.avx512("getmant", xs, "i32 15"),
}
