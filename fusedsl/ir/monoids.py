"""Reductions, each a monoid over a tuple of values. All of them share one lowering."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import jax.numpy as jnp

from fusedsl.ir import dtypes
from fusedsl.ir.dtypes import DType
from fusedsl.ir.operations import OPERATIONS
from fusedsl.ir.whole import EVERYWHERE, Whole, fold_array

T = TypeVar("T")
State = tuple[Any, ...]
Sides = tuple[tuple[int, ...], tuple[int, ...]]  # of a product: the operands behind each factor


class Algebra(Protocol):
    """Arithmetic on tiles, in which a monoid writes itself."""

    def constant(self, value: Any, dtype: DType) -> Any: ...
    def compute(self, operation: str, *operands: Any) -> Any: ...
    def convert(self, value: Any, dtype: DType) -> Any: ...
    def fold(self, operation: str, value: Any, axes: Any) -> Any:
        """Combine along `axes` of a tile, by an associative row of the operation table."""

    def contract(self, left: Any, right: Any, axes: Any, precision: str) -> Any:
        """The sum along `axes` of the products, which are made in at least float32."""


class Monoid:
    @property
    def name(self) -> str:
        raise NotImplementedError

    @property
    def identity(self) -> list[tuple[Any, DType]]:
        raise NotImplementedError

    @property
    def result_dtypes(self) -> list[DType]:
        raise NotImplementedError

    @property
    def operand_dtypes(self) -> list[DType]:
        return [dtype for _, dtype in self.identity]

    @property
    def needs_an_element(self) -> bool:
        """Whether jax.numpy refuses it over an empty axis."""
        return self.name in ("max", "min", "argmax", "argmin")

    @property
    def sides(self) -> Sides | None:
        """If it contracts two factors."""
        return None

    @property
    def summed_parts(self) -> Sequence[int]:
        """The parts of the state that are sums, and that `combine` also takes in a wider type."""
        return ()

    def operands_behind(self, part: int) -> Sequence[int] | None:
        """If a part of the state comes from only some operands, and so may be narrower."""
        return None

    def ignores(self, known: Sequence[float | None]) -> bool:
        """Whether such operands leave the state as it is, if those that are None are finite."""
        return False

    def fault(self, axes: tuple[int, ...]) -> str | None:
        """Why there is no such reduction."""
        return None

    def absorb(self, do: Algebra, operands: State, real: Any, axes: Any) -> State:
        """The state of a tile of operands, folded along `axes`. Only `real` lanes count."""
        state = tuple(
            do.compute("select", real, do.convert(operand, dtype), do.constant(identity, dtype))
            for operand, (identity, dtype) in zip(operands, self.identity, strict=True)
        )
        return self.fold(do, state, axes) if axes else state

    def combine(self, do: Algebra, a: State, b: State) -> State:
        raise NotImplementedError

    def append(self, do: Algebra, a: State, b: State, taken: Any) -> State:
        """`combine`, where each lane of `b` is empty, or has the one operand that follows the
        `taken` in `a`. That number is the same for all lanes."""
        return self.combine(do, a, b)

    def fold(self, do: Algebra, state: State, axes: Any) -> State:
        raise NotImplementedError

    def finish(self, do: Algebra, state: State) -> State:
        raise NotImplementedError

    def evaluate(self, operands: Sequence[Any], axes: tuple[int, ...]) -> list[Any]:
        """The same reduction of JAX values."""
        return self.evaluate_spread(operands[0].shape, axes, *operands)

    def evaluate_spread(
        self, shape: tuple[int, ...], axes: tuple[int, ...], *operands: Any
    ) -> list[Any]:
        """Of operands that have unit axes where they are broadcast to `shape`."""
        do, kept = Whole(shape), [1 if axis in axes else n for axis, n in enumerate(shape)]
        results = self.finish(do, self.absorb(do, operands, EVERYWHERE, axes))
        return [jnp.broadcast_to(result, kept).squeeze(axes) for result in results]


# For each associative operation: the reduction's name, and its identity.
_PLAIN: dict[str, tuple[str, Any]] = {
    "add": ("sum", lambda dtype: 0),
    "mul": ("prod", lambda dtype: 1),
    "max": ("max", dtypes.lowest),
    "min": ("min", dtypes.highest),
    "or": ("any", lambda dtype: 0),
    "and": ("all", lambda dtype: ~jnp.dtype(dtype).type(0)),
    "xor": ("parity", lambda dtype: 0),
}


@dataclass(frozen=True)
class Plain(Monoid):
    """One value under one associative operation, accumulated in at least float32."""

    operation: str
    dtype: DType

    @property
    def name(self) -> str:
        return _PLAIN[self.operation][0]

    @property
    def identity(self) -> list[tuple[Any, DType]]:
        return [(_PLAIN[self.operation][1](self.dtype), dtypes.widened(self.dtype))]

    @property
    def result_dtypes(self) -> list[DType]:
        return [self.dtype]

    @property
    def operand_dtypes(self) -> list[DType]:
        return [self.dtype]

    @property
    def summed_parts(self) -> Sequence[int]:
        return (0,) if self.operation == "add" else ()

    def ignores(self, known: Sequence[float | None]) -> bool:
        return known[0] == self.identity[0][0]

    def fault(self, axes: tuple[int, ...]) -> str | None:
        exists = self.operation in _PLAIN and self.dtype in OPERATIONS[self.operation].accepts
        return None if exists else f"{self.dtype} cannot be reduced by {self.operation!r}"

    def combine(self, do: Algebra, a: State, b: State) -> State:
        return (do.compute(self.operation, a[0], b[0]),)

    def fold(self, do: Algebra, state: State, axes: Any) -> State:
        return (do.fold(self.operation, state[0], axes),)

    def finish(self, do: Algebra, state: State) -> State:
        total = state[0]
        if self.operation == "add":  # a sum starts from 0.0, so it is never -0.0
            total = do.compute("add", total, do.constant(0, total.dtype))
        return (do.convert(total, self.dtype),)

    def evaluate(self, operands: Sequence[Any], axes: tuple[int, ...]) -> list[Any]:
        return [fold_array(self.operation, operands[0], axes)]


def fold_in_halves(combine: Callable[[T, T], T], terms: Sequence[T]) -> T:
    """Combines `terms` as a vector's lanes are, upper half onto lower, and so to the same bits.

    [a, b, c, d, e]   ->   ((a + e) + c) + (b + d)
    """
    if len(terms) == 1:
        return terms[0]
    return combine(fold_in_halves(combine, terms[::2]), fold_in_halves(combine, terms[1::2]))


@dataclass(frozen=True)
class Unrolled(Plain):
    """A short reduction that `passes/short_sums.py` is to write out term by term."""


@dataclass(frozen=True)
class Position(Monoid):
    """Of the first extremum, or of the first NaN. The operands are values and their positions."""

    operation: str  # "max" or "min"
    dtype: DType
    index_dtype: DType

    @property
    def name(self) -> str:
        return f"arg{self.operation}"

    @property
    def identity(self) -> list[tuple[Any, DType]]:
        value = Plain(self.operation, self.dtype).identity[0]
        return [value, (dtypes.highest(self.index_dtype), self.index_dtype)]

    @property
    def result_dtypes(self) -> list[DType]:
        return [self.index_dtype]

    @property
    def operand_dtypes(self) -> list[DType]:
        return [self.dtype, self.index_dtype]

    def fault(self, axes: tuple[int, ...]) -> str | None:
        exists = self.operation in ("max", "min") and self.index_dtype in dtypes.INTEGERS
        if not exists or self.dtype not in dtypes.ALL or len(axes) > 1:
            return f"there is no {self.name} of {self.dtype} in {self.index_dtype} over {axes}"
        return None

    def combine(self, do: Algebra, a: State, b: State) -> State:
        best = do.compute(self.operation, a[0], b[0])
        return best, do.compute("min", self._if_best(do, a, best), self._if_best(do, b, best))

    def fold(self, do: Algebra, state: State, axes: Any) -> State:
        best = do.fold(self.operation, state[0], axes)
        return best, do.fold("min", self._if_best(do, state, best), axes)

    def finish(self, do: Algebra, state: State) -> State:
        return (state[1],)

    def evaluate(self, operands: Sequence[Any], axes: tuple[int, ...]) -> list[Any]:
        if not axes:
            return [operands[1]]
        find = jnp.argmax if self.operation == "max" else jnp.argmin
        return [find(operands[0], axes[0]).astype(self.index_dtype)]

    def _if_best(self, do: Algebra, state: State, best: Any) -> Any:
        value, position = state
        is_best = do.compute("or", do.compute("eq", value, best), do.compute("ne", value, value))
        return do.compute("select", is_best, position, do.constant(*self.identity[1]))


@dataclass(frozen=True)
class Welford(Monoid):
    """The sum of squared deviations from the mean, in one pass over the data.

    The state is (count, pivot, mean - pivot, squares). The pivot is some number near the mean:
    deviations from it are exact where the mean dwarfs the spread, which a rounded running mean's
    are not. A tile is in registers, so it gets the plain two passes.

    An operand that is not finite makes the count NaN. That tells it from an overflow, which leaves
    NaN in the squares too, but is an infinity in two passes.
    """

    dtype: DType

    @property
    def name(self) -> str:
        return "welford"

    @property
    def identity(self) -> list[tuple[Any, DType]]:
        return [(0, dtypes.widened(self.dtype))] * 4

    @property
    def result_dtypes(self) -> list[DType]:
        return [self.dtype]

    @property
    def operand_dtypes(self) -> list[DType]:
        return [self.dtype]

    def fault(self, axes: tuple[int, ...]) -> str | None:
        return None if self.dtype in dtypes.FLOATS else f"{self.dtype} has no deviations"

    def absorb(self, do: Algebra, operands: State, real: Any, axes: Any) -> State:
        wide = dtypes.widened(self.dtype)
        zero = do.constant(0, wide)
        x = do.compute("select", real, do.convert(operands[0], wide), zero)
        ones = do.compute("add", do.convert(real, wide), do.compute("sub", x, x))
        count = do.fold("add", ones, axes)
        if not axes:
            return count, x, zero, zero
        pivot = self._per(do, do.fold("add", x, axes), count)
        deviation = do.compute("select", real, do.compute("sub", x, pivot), zero)
        total = do.fold("add", deviation, axes)
        offset = self._per(do, total, count)
        squares = do.fold("add", do.compute("mul", deviation, deviation), axes)
        squares = do.compute("sub", squares, do.compute("mul", total, offset))
        return count, pivot, offset, do.compute("max", squares, zero)

    def combine(self, do: Algebra, a: State, b: State) -> State:
        return self._joined(do, a, b, self._per(do, b[0], do.compute("add", a[0], b[0])))

    def append(self, do: Algebra, a: State, b: State, taken: Any) -> State:
        """One division serves the whole tile."""
        one = do.constant(1, a[0].dtype)
        share = do.compute("div", one, do.compute("add", do.convert(taken, one.dtype), one))
        return self._joined(do, a, b, do.compute("mul", b[0], share))

    def _joined(self, do: Algebra, a: State, b: State, share: Any) -> State:
        """`share` is the part of all their operands that `b` has."""
        count = do.compute("add", a[0], b[0])
        pivot = do.compute(
            "select", do.compute("gt", a[0], do.constant(0, count.dtype)), a[1], b[1]
        )
        gap = do.compute("add", do.compute("sub", b[1], pivot), do.compute("sub", b[2], a[2]))
        step = do.compute("mul", gap, share)
        between = do.compute("mul", do.compute("mul", step, a[0]), gap)
        squares = do.compute("add", a[3], do.compute("add", b[3], between))
        return count, pivot, do.compute("add", a[2], step), squares

    def fold(self, do: Algebra, state: State, axes: Any) -> State:
        counts, pivots, offsets, squares = state
        count = do.fold("add", counts, axes)
        pivot = self._per(do, do.fold("add", do.compute("mul", counts, pivots), axes), count)
        means = do.compute("add", do.compute("sub", pivots, pivot), offsets)
        offset = self._per(do, do.fold("add", do.compute("mul", counts, means), axes), count)
        gaps = do.compute("sub", means, offset)
        between = do.compute("mul", do.compute("mul", counts, gaps), gaps)
        return count, pivot, offset, do.fold("add", do.compute("add", squares, between), axes)

    def finish(self, do: Algebra, state: State) -> State:
        count, _, _, squares = state
        overflow = do.constant(float("inf"), squares.dtype)
        squares = do.compute("select", do.compute("eq", squares, squares), squares, overflow)
        squares = do.compute("select", do.compute("eq", count, count), squares, count)
        return (do.convert(squares, self.dtype),)

    def evaluate(self, operands: Sequence[Any], axes: tuple[int, ...]) -> list[Any]:
        x = operands[0].astype(dtypes.widened(self.dtype))
        return [jnp.square(x - x.mean(axes, keepdims=True)).sum(axes).astype(self.dtype)]

    @staticmethod
    def _per(do: Algebra, total: Any, count: Any) -> Any:
        return do.compute("div", total, do.compute("max", count, do.constant(1, count.dtype)))


@dataclass(frozen=True)
class Grouped(Monoid):
    """Several reductions over the same axes, in one nest. Operands and states lie end to end."""

    members: tuple[Monoid, ...]

    @property
    def name(self) -> str:
        return "_".join(member.name for member in self.members)

    @property
    def identity(self) -> list[tuple[Any, DType]]:
        return [part for member in self.members for part in member.identity]

    @property
    def result_dtypes(self) -> list[DType]:
        return [dtype for member in self.members for dtype in member.result_dtypes]

    @property
    def operand_dtypes(self) -> list[DType]:
        return [dtype for member in self.members for dtype in member.operand_dtypes]

    @property
    def needs_an_element(self) -> bool:
        return any(member.needs_an_element for member in self.members)

    def fault(self, axes: tuple[int, ...]) -> str | None:
        faults = [member.fault(axes) for member in self.members] or ["a group needs a member"]
        if not any(faults) and any(member.sides for member in self.members):
            return "a product cannot be in a group"
        return next(filter(None, faults), None)

    def ignores(self, known: Sequence[float | None]) -> bool:
        return all(member.ignores(own) for member, own in self._shares("operand_dtypes", known))

    def absorb(self, do: Algebra, operands: State, real: Any, axes: Any) -> State:
        shares = self._shares("operand_dtypes", operands)
        return sum((member.absorb(do, own, real, axes) for member, own in shares), ())

    def combine(self, do: Algebra, a: State, b: State) -> State:
        return sum(
            (member.combine(do, *own) for member, *own in self._shares("identity", a, b)), ()
        )

    def append(self, do: Algebra, a: State, b: State, taken: Any) -> State:
        shares = self._shares("identity", a, b)
        return sum((member.append(do, x, y, taken) for member, x, y in shares), ())

    def fold(self, do: Algebra, state: State, axes: Any) -> State:
        shares = self._shares("identity", state)
        return sum((member.fold(do, own, axes) for member, own in shares), ())

    def finish(self, do: Algebra, state: State) -> State:
        return sum((member.finish(do, own) for member, own in self._shares("identity", state)), ())

    def evaluate(self, operands: Sequence[Any], axes: tuple[int, ...]) -> list[Any]:
        shares = self._shares("operand_dtypes", operands)
        return [result for member, own in shares for result in member.evaluate(own, axes)]

    def _shares(self, listing: str, *wholes: Sequence[Any]) -> Iterator[Any]:
        """Each member, and of each whole as many values as its property `listing` has."""
        start = 0
        for member in self.members:
            end = start + len(getattr(member, listing))
            yield member, *(tuple(whole[start:end]) for whole in wholes)
            start = end


@dataclass(frozen=True)
class Resumed(Monoid):
    """The second step of a reduction across the grid: its operands are states of `first`."""

    first: Monoid

    @property
    def name(self) -> str:
        return self.first.name

    @property
    def identity(self) -> list[tuple[Any, DType]]:
        return self.first.identity

    @property
    def result_dtypes(self) -> list[DType]:
        return self.first.result_dtypes

    def combine(self, do: Algebra, a: State, b: State) -> State:
        return self.first.combine(do, a, b)

    def fold(self, do: Algebra, state: State, axes: Any) -> State:
        return self.first.fold(do, state, axes)

    def finish(self, do: Algebra, state: State) -> State:
        return self.first.finish(do, state)
