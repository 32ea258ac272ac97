"""Scalars, and extents: integers, or scalars that are bound when a Fusion is called."""

from __future__ import annotations

import operator
from collections.abc import Callable, Container
from typing import TYPE_CHECKING, Any

import numpy as np

from fusedsl.errors import FusionError
from fusedsl.ir.fusion import Fusion, Val, postorder
from fusedsl.support import limits

if TYPE_CHECKING:
    from fusedsl.ir.tensor import TensorView

KINDS = (bool, int, float, complex)  # each holds those before it
ARITHMETIC: dict[str, Callable[..., Any]] = {
    "constant": lambda value: value,
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
    "min": min,
    "max": max,
}
_RIGHT_NEUTRAL = {"+": 0, "-": 0, "*": 1, "//": 1}
_LONGEST_SPELLED = 32  # operations; a longer formula is printed by its name


def _operators(symbol: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Make the method for an operator, and the one for a Scalar on its right."""
    return lambda x, other: combine(symbol, x, other), lambda x, other: combine(symbol, other, x)


class Scalar(Val):
    """A number that is known at the call, and that mixes with tensors as a Python number does.

    It is a `formula` on other numbers, or the argument `source`, or else an extent of an input.
    """

    prefix = "n"
    __array_ufunc__ = None  # so that numpy leaves `number + scalar` to the scalar

    def __init__(
        self,
        fusion: Fusion,
        formula: tuple[Any, ...] | None = None,
        kind: type = int,
        source: TensorView | None = None,
    ) -> None:
        self.formula, self.kind, self.source = formula, kind, source
        spelled = (x.length for x in self.operands if not x.is_abbreviated)
        self.length: int = bool(formula) + sum(spelled)  # the operations that `spelled_out` shows
        self.join(fusion)

    @property
    def operands(self) -> list[Scalar]:
        return [x for x in self.formula or () if isinstance(x, Scalar)]

    @property
    def is_abbreviated(self) -> bool:
        """Tell whether it prints as its name. A chain of formulas could double at each link."""
        return self.length > _LONGEST_SPELLED

    def forget_schedule(self) -> None:
        pass

    __add__ = __radd__ = _operators("+")[0]  # so that `1 + n` is the same Scalar as `n + 1`
    __mul__ = __rmul__ = _operators("*")[0]
    __sub__, __rsub__ = _operators("-")
    __truediv__, __rtruediv__ = _operators("/")
    __floordiv__, __rfloordiv__ = _operators("//")
    __mod__, __rmod__ = _operators("%")

    def __neg__(self) -> Any:
        return combine("*", self, -1)

    def __bool__(self) -> bool:
        raise FusionError(f"{self} has no value until the call, so Python cannot branch on it")

    def __repr__(self) -> str:
        return self.name if self.is_abbreviated else self.spelled_out()

    def spelled_out(self) -> str:
        match self.formula:
            case ("min" | "max" as symbol, left, right):
                return f"{symbol}({left}, {right})"
            case (symbol, left, right):
                return f"({left} {symbol} {right})"
            case (_, value):
                return str(value)
        return self.name


Extent = int | Scalar
Shape = tuple[Extent, ...]


def kind_of(number: Any) -> type | None:
    if isinstance(number, Scalar):
        return number.kind
    return next((kind for kind in KINDS if isinstance(number, kind)), None)


def combine(symbol: str, left: Any, right: Any) -> Any:
    """Apply Python's arithmetic to two numbers, either of which may be a Scalar."""
    left, right = (x.item() if isinstance(x, np.number) else x for x in (left, right))
    kinds = [kind_of(left), kind_of(right), float if symbol == "/" else int]
    if None in kinds:
        return NotImplemented
    kind = KINDS[max(KINDS.index(kind) for kind in kinds)]  # type: ignore[arg-type]
    if kind is complex and symbol not in ("+", "-", "*", "/"):
        raise FusionError(f"{left} {symbol} {right}: complex numbers have no {symbol}")
    scalars = [x for x in (left, right) if isinstance(x, Scalar)]
    if not scalars:
        return ARITHMETIC[symbol](left, right)
    for scalar in scalars:
        scalars[0].fusion.check_owns(scalar, symbol)
    if kind is int and kinds[0] is int and right == _RIGHT_NEUTRAL.get(symbol):
        return left
    return derived(scalars[0].fusion, (symbol, left, right), kind)


def derived(fusion: Fusion, formula: tuple[Any, ...], kind: type) -> Scalar:
    """Return the one Scalar of `formula`, so that extents computed alike are known to be equal."""
    key = tuple(x if isinstance(x, Scalar) else repr(x) for x in formula)
    if fusion.container.shared.get(key) not in fusion:
        fusion.container.shared[key] = Scalar(fusion, formula, kind)
    return fusion.container.shared[key]


def shared_constant(fusion: Fusion, value: bool | int) -> Scalar:
    return derived(fusion, ("constant", value), type(value))


def ceil_div(extent: Extent, divisor: Extent) -> Extent:
    return (extent + (divisor - 1)) // divisor


def may_equal(a: Extent, b: Extent) -> bool:
    """Tell whether two extents may be equal. Symbolic ones are checked at the call."""
    return isinstance(a, Scalar) or isinstance(b, Scalar) or a == b


def may_match(a: Shape, b: Shape) -> bool:
    return len(a) == len(b) and all(map(may_equal, a, b))


def known_equal(a: Extent, b: Extent) -> bool:
    """Tell whether two extents are the same or are declared equal, perhaps by way of others."""
    scalars = [x for x in (a, b) if isinstance(x, Scalar)]
    assumptions = scalars[0].fusion.assumptions if scalars else []
    pairs, equal = [values for kind, values in assumptions if kind == "equal"], {a}
    while more := {x for pair in pairs if not equal.isdisjoint(pair) for x in pair} - equal:
        equal |= more
    return b in equal


def formulas_behind(scalar: Scalar, done: Container[Scalar]) -> list[Scalar]:
    """Return `scalar` and those that it is computed from, short of `done`, operands first."""
    return postorder([scalar], lambda x: x.operands, done)


def value_of(number: Any, bound: dict[Scalar, Any]) -> Any:
    """Evaluate `number`, and add the steps to `bound`. Raise KeyError with an unbound scalar."""
    if not isinstance(number, Scalar):
        return number
    for scalar in formulas_behind(number, bound):
        if scalar.formula is None:
            raise KeyError(scalar)
        symbol, *operands = (bound[x] if isinstance(x, Scalar) else x for x in scalar.formula)
        value = ARITHMETIC[symbol](*operands)
        if isinstance(value, int):
            limits.check_limit(value.bit_length(), limits.SCALAR_BITS, f"bits in {scalar.name}")
        bound[scalar] = value
    return bound[number]
