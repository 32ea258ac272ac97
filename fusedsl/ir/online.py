"""Online softmax as a monoid: a sum that is kept relative to a running maximum.

For `sum(exp(x - max(x)))` the state is (m, s), and two states combine as

    m = max(m1, m2)        s = s1 * exp(m1 - m) + s2 * exp(m2 - m)

Here `x` is the key, `exp(u)` the term, and the factors are the repair. The pivot, from which keys
are measured, is the running extremum made finite. passes/online/ derives terms and repairs.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from fusedsl.ir.dtypes import BOOL, F32, F64, FLOATS, DType
from fusedsl.ir.matmul import Dot
from fusedsl.ir.monoids import Algebra, Arithmetic, Monoid, Sides, State
from fusedsl.ir.nodes import Literal
from fusedsl.ir.value_ranges import Range, RangeArithmetic


@dataclass(frozen=True)
class Call:
    """A node of a formula, whose variables are numbers: `call("div", 0, 1)` is `x0 / x1`."""

    operation: str
    operands: tuple[Formula, ...]


# Unlike the nodes of a loop body, a formula reads no tensor and compares by value, so it can be
# part of a monoid and be saved with it.
Formula = Call | Literal | int


def call(operation: str, *operands: Formula) -> Call:
    return Call(operation, operands)


def number(value: float) -> Literal:
    return Literal.of(value, F64)


def evaluate(formula: Formula, do: Arithmetic, variables: Sequence[Any], dtype: DType) -> Any:
    """Compute `formula` with the arithmetic `do`. Its constants take the type `dtype`."""
    match formula:
        case Call(operation, operands):
            return do.compute(operation, *(evaluate(x, do, variables, dtype) for x in operands))
        case Literal():
            return do.constant(formula.value, dtype)
    return variables[formula]


def parts_of(formula: Formula) -> Iterator[Formula]:
    """Yield every part of `formula` after its operands."""
    if isinstance(formula, Call):
        for operand in formula.operands:
            yield from parts_of(operand)
    yield formula


def variables_in(formula: Formula) -> set[int]:
    return {part for part in parts_of(formula) if isinstance(part, int)}


def renumber(formula: Formula, numbers: dict[int, int]) -> Formula:
    if isinstance(formula, Call):
        return call(formula.operation, *(renumber(x, numbers) for x in formula.operands))
    return numbers[formula] if isinstance(formula, int) else formula


Repair = tuple[tuple[int, Formula], ...]  # a sum's new value: old sums, each with its factor
_TERM_OPERATIONS = {"add", "mul", "div", "neg", "abs", "sqrt", "exp", "exp2", "log", "pow"}


@dataclass(frozen=True)
class Frame:
    """How keys are measured: from their "max" or "min", by "sub" or, for magnitudes, "div"."""

    extremum: str
    relation: str

    @property
    def opposite(self) -> str:
        return "min" if self.extremum == "max" else "max"

    @property
    def farthest(self) -> float:
        """Return the extremum of no keys."""
        return 0.0 if self.relation == "div" else -math.inf if self.extremum == "max" else math.inf

    @property
    def origin(self) -> float:
        """Return the distance of the pivot from itself."""
        return 1.0 if self.relation == "div" else 0.0

    def pivot(self, do: Arithmetic, extremum: Any) -> Any:
        """Return the nearest number that any key can be measured from without making a NaN."""
        low, high = (do.constant(x, extremum.dtype) for _, x, _ in self.beyond(extremum.dtype))
        return do.compute("min", do.compute("max", extremum, low), high)

    def beyond(self, dtype: DType) -> list[tuple[str, Any, float]]:
        """Return for each end of the pivots' range: a test for passing it, it, and the distance."""
        limits = np.finfo(dtype)
        low = ("lt", limits.tiny, 0.0) if self.relation == "div" else ("lt", limits.min, -math.inf)
        return [low, ("gt", limits.max, math.inf)]


@dataclass(frozen=True)
class OnlineReduction(Monoid):
    """The extremum of a key, and sums of terms in the key's distance from it.

    The operands are the key, `carried` values that no reduced axis changes, and weights. The state
    is the extremum, the carried values and the sums. The results are the extremum and the sums.
    """

    frame: Frame
    dtype: DType  # of the state, and of all arithmetic
    types: tuple[DType, ...]  # of the operands
    carried: int
    terms: tuple[Formula, ...]  # in the operands, with the key measured from the pivot
    repairs: tuple[Repair, ...]  # in the old pivot measured from the new, and the carried values
    product: Dot | None = None  # a matmul of each term with the last operand, as in attention

    @property
    def name(self) -> str:
        return "rescaled_dot" if self.product else "rescaled_sum"

    @property
    def identity(self) -> list[tuple[Any, DType]]:
        values = [self.frame.farthest, *[-math.inf] * self.carried, *[0] * len(self.terms)]
        return [(value, self.dtype) for value in values]

    @property
    def result_dtypes(self) -> list[DType]:
        return [self.types[0], *[self.dtype] * len(self.terms)]

    @property
    def operand_dtypes(self) -> list[DType]:
        return list(self.types)

    @property
    def sides(self) -> Sides | None:
        *others, last = range(len(self.types))
        return (tuple(others), (last,)) if self.product else None

    @property
    def summed_parts(self) -> Sequence[int]:
        return () if self.product else range(self._first_sum, len(self.identity))

    def operands_behind(self, part: int) -> Sequence[int] | None:
        return self.sides[0] if self.sides and part <= self.carried else None

    def faults(self, axes: tuple[int, ...]) -> Iterator[str]:
        if self.frame not in (Frame("max", "sub"), Frame("min", "sub"), Frame("max", "div")):
            yield f"keys cannot be measured in {self.frame}"
        types = self.types[:-1] if self.product else self.types
        if self.carried not in range(len(types)):
            yield f"it lacks operands for a key and {self.carried} carried values"
        guides = types[: self._first_sum]
        if self.dtype not in (F32, F64) or {*guides} - {*FLOATS} or {*types} - {*FLOATS, BOOL}:
            yield "it takes floats and masks, and sums in float32 or float64"
        if not isinstance(self.product, Dot | None):
            yield "its product must be a dot"
        if self.product:
            yield from self.product.faults(axes)
            if self.product.dtype != self.types[-1]:
                yield f"its product does not take {self.types[-1]}"
        if not self.terms or len(self.repairs) != len(self.terms) or not all(self.repairs):
            yield "it needs terms, and a repair for each"
        if not all(_is_number(term, types) for term in self.terms):
            yield "a term is no formula in its operands"
        for old, factor in (part for repair in self.repairs for part in repair):
            if old not in range(len(self.terms)) or not _is_number(factor, guides):
                yield "a repair is no sum of its sums, with factors in the key and carried values"

    def ignores(self, operands: Sequence[Range], reached: float = -math.inf) -> bool:
        key, *others = operands
        ranges = RangeArithmetic(self.dtype)
        if self.frame == Frame("max", "sub") and key.is_at_most(reached):
            distance = ranges.compute("sub", key, Range(reached, math.inf))
        elif key.is_only(self.frame.farthest):
            distance = key
        else:
            return False
        terms = (evaluate(term, ranges, [distance, *others], self.dtype) for term in self.terms)
        return all(term.is_only(0) for term in terms)

    def absorb(self, do: Algebra, operands: State, real: Any, axes: Any) -> State:
        values = [x if x.dtype == BOOL else do.convert(x, self.dtype) for x in operands]
        guides = [
            do.compute("select", real, value, do.constant(*identity))
            for value, identity in zip(values[: self._first_sum], self.identity, strict=False)
        ]
        extremum, *carried = self._fold_guides(do, guides, axes)
        pivot = self.frame.pivot(do, extremum)
        zero, sums = do.constant(0, self.dtype), []
        for formula in self.terms:
            term = self._term(do, formula, [guides[0], *values[1:]], pivot, is_alone=not axes)
            term = do.compute("select", real, term, zero)
            if dot := self.product:
                weight = do.compute("select", real, operands[-1], do.constant(0, dot.dtype))
                total = do.contract(do.convert(term, dot.dtype), weight, axes, dot.precision)
                sums.append(do.convert(total, self.dtype))
            else:
                sums.append(do.fold("add", term, axes))
        return extremum, *carried, *sums

    def combine(self, do: Algebra, a: State, b: State) -> State:
        extremum = do.compute(self.frame.extremum, a[0], b[0])
        carried = [do.compute("max", a[k], b[k]) for k in range(1, self._first_sum)]
        if self.product:  # its sums are many to one extremum, so factors are cheaper than selects
            a, b = (self._rescale_sums(do, state, extremum, carried) for state in (a, b))
        else:  # one of the two is at the pivot already
            leads, pairs = do.compute("eq", a[0], extremum), list(zip(a, b, strict=True))
            a = tuple(do.compute("select", leads, x, y) for x, y in pairs[self._first_sum :])
            behind = tuple(do.compute("select", leads, y, x) for x, y in pairs)
            b = self._rescale_sums(do, behind, extremum, carried)
        return extremum, *carried, *(do.compute("add", x, y) for x, y in zip(a, b, strict=True))

    def fold(self, do: Algebra, state: State, axes: Any) -> State:
        extremum, *carried = self._fold_guides(do, state[: self._first_sum], axes)
        sums = self._rescale_sums(do, state, extremum, carried)
        return extremum, *carried, *(do.fold("add", total, axes) for total in sums)

    def finish(self, do: Algebra, state: State) -> State:
        zero = do.constant(0, self.dtype)  # a sum starts from 0.0, so it is never -0.0
        sums = (do.compute("add", total, zero) for total in state[self._first_sum :])
        return do.convert(state[0], self.types[0]), *sums

    @property
    def _first_sum(self) -> int:
        return 1 + self.carried

    def _term(
        self, do: Algebra, formula: Formula, values: Sequence[Any], pivot: Any, is_alone: bool
    ) -> Any:
        def at(distance: Any) -> Any:
            return evaluate(formula, do, [distance, *values[1:]], self.dtype)

        frame, key = self.frame, values[0]
        if not is_alone:
            return at(do.compute(frame.relation, key, pivot))
        # Such a key is its own pivot or out of range, so no exponential is left in the loop.
        term = at(do.constant(frame.origin, self.dtype))
        for comparison, limit, distance in frame.beyond(self.dtype):
            is_beyond = do.compute(comparison, key, do.constant(limit, self.dtype))
            term = do.compute("select", is_beyond, at(do.constant(distance, self.dtype)), term)
        return term

    def _fold_guides(self, do: Algebra, guides: Sequence[Any], axes: Any) -> list[Any]:
        extremum = do.fold(self.frame.extremum, guides[0], axes)
        return [extremum, *(do.fold("max", carried, axes) for carried in guides[1:])]

    def _rescale_sums(
        self, do: Algebra, state: State, extremum: Any, carried: Sequence[Any]
    ) -> State:
        """Return the sums of `state`, rescaled to the pivot of `extremum`."""
        frame, sums = self.frame, state[self._first_sum :]
        move = do.compute(frame.relation, frame.pivot(do, state[0]), frame.pivot(do, extremum))
        if carried or any(len(repair) > 1 for repair in self.repairs):
            # Such factors may be infinite, and no pivot changes the sums of an empty state.
            is_empty = do.compute("eq", state[0], do.constant(frame.farthest, self.dtype))
            move = do.compute("select", is_empty, do.constant(frame.origin, self.dtype), move)

        def scale_sum(old: int, factor: Formula) -> Any:
            scale = evaluate(factor, do, [move, *carried], self.dtype)
            return do.compute("mul", sums[old], do.convert(scale, sums[old].dtype))

        return tuple(
            reduce(lambda x, y: do.compute("add", x, y), (scale_sum(*part) for part in repair))
            for repair in self.repairs
        )


def _is_number(formula: Formula, types: Sequence[DType]) -> bool:
    """Tell whether `formula` gives a number, from variables of these types."""
    match formula:
        case Call("select", (int() as mask, *choices)):
            is_mask = mask in range(len(types)) and types[mask] == BOOL
            return is_mask and all(_is_number(choice, types) for choice in choices)
        case Call(operation, operands):
            return operation in _TERM_OPERATIONS and all(_is_number(x, types) for x in operands)
        case Literal(dtype=dtype):
            return dtype == F64
    return formula in range(len(types)) and types[formula] != BOOL
