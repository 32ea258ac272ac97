"""The values that elementary functions compute with, and what a back end provides for them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from fusedsl.ir.dtypes import BOOL, SIGNED, DType
from fusedsl.ir.operations import OPERATIONS

Function = Callable[..., "Lanes"]
Feature = Literal[
    "exact_fma",  # "fma" is sure to round only once
    "scale",  # `apply` takes "scale", "exponent" and "significand", as AVX-512 defines them
    "subnormals",  # they do not flush to zero
]


def compute(operation: str, *operands: Lanes | float, dtype: DType | None = None) -> Lanes:
    """Emit a row of the operation table. Numbers take the type of the last other operand."""
    model = next(x for x in reversed(operands) if isinstance(x, Lanes))
    if dtype is None:
        is_test = operation in OPERATIONS and OPERATIONS[operation].result == "bool"
        dtype = BOOL if is_test else model.dtype
    return model.wrap(model.apply(operation, [model.like(x).raw for x in operands], dtype))


def where(condition: Lanes, if_true: Lanes | float, if_false: Lanes | float) -> Lanes:
    """Choose lane by lane. At most one of the choices may be a number."""
    return compute("select", condition, if_true, if_false)


def _operator(operation: str) -> Function:
    return lambda *operands: compute(operation, *operands)


def _reflected(operation: str) -> Function:
    return lambda x, y: compute(operation, y, x)


@dataclass(frozen=True)
class Lanes:
    """A vector or tile of a back end, whose operators emit the IR's operations.

    A back end subclasses it. Besides the IR's operations, its `apply` must take "fma".
    """

    raw: Any

    def constant(self, value: float) -> Any:
        """Return the back end's value of this type and shape that is filled with `value`."""
        raise NotImplementedError

    def apply(self, operation: str, operands: Sequence[Any], dtype: DType) -> Any:
        """Emit `operation` on the back end's values, natively or by its expansion."""
        raise NotImplementedError

    def has(self, feature: Feature) -> bool:
        raise NotImplementedError

    def look_up(self, name: str, table: Sequence[int]) -> Lanes:
        """Return the entries of `table` at these indices, in their type."""
        raise NotImplementedError

    def count_down(self, step: Callable[..., tuple[Lanes, Lanes]], state: Lanes) -> Lanes:
        """Run `count, state = step(count, state)` until no count is positive, and return state."""
        raise NotImplementedError

    def rarely(self, name: str, slow: Function, usual: Lanes, *operands: Lanes) -> Lanes:
        """Return `slow(*operands)` where this is true. A back end may branch around it."""
        return where(self, slow(*operands), usual)

    @property
    def dtype(self) -> DType:
        return self.raw.dtype

    @property
    def fraction_bits(self) -> int:
        return int(np.finfo(self.dtype).nmant)

    @property
    def largest_exponent(self) -> int:
        return int(np.finfo(self.dtype).maxexp) - 1

    def wrap(self, raw: Any) -> Lanes:
        return replace(self, raw=raw)

    def like(self, value: Lanes | float) -> Lanes:
        return value if isinstance(value, Lanes) else self.wrap(self.constant(value))

    def astype(self, dtype: DType) -> Lanes:
        return compute("convert", self, dtype=dtype)

    def view(self, dtype: DType) -> Lanes:
        return compute("bitcast", self, dtype=dtype)

    def at_most(self, bound: float) -> Lanes:
        """Limit it from above. Like `min` this keeps a NaN, but it is one instruction."""
        return where(self > bound, bound, self)

    def at_least(self, bound: float) -> Lanes:
        return where(self < bound, bound, self)

    __neg__, __abs__, __invert__ = _operator("neg"), _operator("abs"), _operator("not")
    __add__ = __radd__ = _operator("add")
    __mul__ = __rmul__ = _operator("mul")
    __sub__, __rsub__ = _operator("sub"), _reflected("sub")
    __truediv__, __rtruediv__ = _operator("div"), _reflected("div")
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lt__, __le__ = _operator("lt"), _operator("le")
    __gt__, __ge__ = _operator("gt"), _operator("ge")
    eq, ne = _operator("eq"), _operator("ne")
    __lshift__ = _operator("shift_left")

    def __rshift__(self, amount: Lanes | int) -> Lanes:
        kind = "arithmetic" if self.dtype in SIGNED else "logical"
        return compute(f"shift_right_{kind}", self, amount)
