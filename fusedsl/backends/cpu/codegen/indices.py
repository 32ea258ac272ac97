"""Computes indices and masks in LLVM IR, for one vector of a tile at a time."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple

from fusedsl.backends.cpu.codegen.code import Code, Vec, constant, register_type
from fusedsl.backends.cpu.codegen.conversions import convert
from fusedsl.ir.dtypes import BOOL, I32, I64, DType
from fusedsl.ir.index import NEVER, Atom, DynamicIndex, FloorDiv, Index, Predicate, Var, position_in
from fusedsl.kernel.nodes import Tile, TileVar, Value
from fusedsl.kernel.tiles import in_order, vector_of


class Chunk(NamedTuple):
    """One vector of a tile."""

    at: frozenset[tuple[TileVar, int]] = frozenset()  # along the dimensions that are unrolled
    along: tuple[TileVar, ...] = ()  # the dimensions that its lanes run over, in row-major order

    @property
    def lanes(self) -> int:
        return math.prod(variable.extent for variable in self.along)

    def of(self, tile: Tile) -> Chunk:
        return Chunk(frozenset(pair for pair in self.at if pair[0] in tile), vector_of(tile))

    def points(self) -> list[dict[Var, int]]:
        """Return each lane's position in the tile."""
        places = itertools.product(*(range(variable.extent) for variable in self.along))
        return [dict(zip(self.along, place, strict=True)) for place in places]

    def fixed(self) -> dict[TileVar, Index]:
        return {variable: Index.of(place) for variable, place in self.at}


def chunks_of(tile: Tile) -> list[Chunk]:
    unrolled = [variable for variable in in_order(tile) if not variable.is_vector]
    places = itertools.product(*(range(variable.extent) for variable in unrolled))
    return [Chunk(frozenset(zip(unrolled, p, strict=True)), vector_of(tile)) for p in places]


class Address(NamedTuple):
    """An index as a part that all lanes share and a part that they do not."""

    uniform: Index
    varying: Index
    pattern: list[int] | None  # `varying` in each lane, if that is known when compiling


def literal_vector(code: Code, values: Sequence[int], dtype: DType) -> Vec:
    elements = ", ".join(f"{register_type(dtype)} {int(value)}" for value in values)
    return Vec(code, dtype, len(values), f"<{elements}>")


def shuffle(vector: Vec, picks: Sequence[int], other: Vec | None = None) -> Vec:
    if vector.is_constant and other is None:
        return Vec(vector.code, vector.dtype, len(picks), vector.ref)
    second = other.typed if other else f"{vector.type} poison"
    mask = literal_vector(vector.code, picks, I32)
    ref = vector.code.assign(f"shufflevector {vector.typed}, {second}, {mask.typed}")
    return Vec(vector.code, vector.dtype, len(picks), ref)


def splat(vector: Vec, lanes: int) -> Vec:
    return vector if vector.lanes == lanes else shuffle(vector, [0] * lanes)


def spread(vector: Vec, own: Chunk, wider: Chunk) -> Vec:
    """Repeat `vector` along the dimensions that it lacks."""
    if vector.lanes in (1, wider.lanes):
        return splat(vector, wider.lanes)
    lane = position_in(own.along)
    return shuffle(vector, [lane.evaluate(point) for point in wider.points()])


def index_type(index: Index) -> DType:
    return I32 if index.fits(31) else I64


def _varies(atom: Atom) -> bool:
    if isinstance(atom, FloorDiv):
        return any(map(_varies, atom.numerator.leaves))
    if isinstance(atom, DynamicIndex):
        return bool(vector_of(atom.source.tile))
    return isinstance(atom, TileVar)


def address_of(index: Index, chunk: Chunk) -> Address:
    index = index.substitute(chunk.fixed())
    varying = Index(tuple(term for term in index.terms if _varies(term[0])))
    is_known = all(isinstance(leaf, TileVar) for leaf in varying.leaves)
    pattern = [varying.evaluate(point) for point in chunk.points()] if is_known else None
    return Address(index - varying, varying, pattern)


class Indices:
    def __init__(self, code: Code, value_in: Callable[[Value, Chunk], Vec]) -> None:
        self.code, self.value_in = code, value_in
        self.variables: dict[Var, str] = {}  # the i64 of each loop that is open

    def scalar(self, index: Index, chunk: Chunk | None = None) -> str:
        """Compute an index that is the same in all lanes, as an i64."""
        total = None
        for atom, coefficient in index.terms:
            term = self._scalar_atom(atom, chunk or Chunk())
            if coefficient != 1:
                term = self.code.assign(f"mul nsw i64 {term}, {coefficient}")
            total = term if total is None else self.code.assign(f"add nsw i64 {total}, {term}")
        if total is None or not index.constant:
            return total or str(index.constant)
        return self.code.assign(f"add nsw i64 {total}, {index.constant}")

    def _scalar_atom(self, atom: Atom, chunk: Chunk) -> str:
        if isinstance(atom, Var):
            return self.variables[atom]
        if isinstance(atom, DynamicIndex):
            one = convert(self.value_in(atom.source, Chunk(chunk.at)), I64)
            return self.code.assign(f"extractelement {one.typed}, i32 0")
        numerator, lowest = atom.made_positive()
        quotient = self.code.assign(f"udiv i64 {self.scalar(numerator, chunk)}, {atom.divisor}")
        return self.code.assign(f"add nsw i64 {quotient}, {lowest}")

    def vector(self, index: Index, chunk: Chunk, dtype: DType) -> Vec:
        """Compute the whole index in each lane."""
        address = address_of(index, chunk)
        return self.varying(address, chunk, dtype) + self._uniform(address.uniform, chunk, dtype)

    def _uniform(self, index: Index, chunk: Chunk, dtype: DType) -> Vec:
        if not index.terms:
            return constant(self.code, index.constant, dtype, chunk.lanes)
        scalar = self.scalar(index, chunk)
        one = self.code.assign(f"insertelement <1 x i64> poison, i64 {scalar}, i32 0")
        return splat(convert(Vec(self.code, I64, 1, one), dtype), chunk.lanes)

    def varying(self, address: Address, chunk: Chunk, dtype: DType) -> Vec:
        if address.pattern:
            return literal_vector(self.code, address.pattern, dtype)
        total = constant(self.code, 0, dtype, chunk.lanes)
        for atom, coefficient in address.varying.terms:
            total += self._vector_atom(atom, chunk, dtype) * coefficient
        return total

    def _vector_atom(self, atom: Atom, chunk: Chunk, dtype: DType) -> Vec:
        if isinstance(atom, Var):
            return literal_vector(self.code, [point[atom] for point in chunk.points()], dtype)
        if isinstance(atom, DynamicIndex):
            return convert(self.value_in(atom.source, chunk), dtype)
        numerator, lowest = atom.made_positive()
        return self.vector(numerator, chunk, dtype).binary("udiv", atom.divisor) + lowest

    def mask(self, predicate: Predicate, chunk: Chunk) -> Vec | bool:
        predicate = predicate.substitute(chunk.fixed())
        if predicate == NEVER or not predicate.constraints:
            return predicate != NEVER
        return reduce(operator.and_, [self._test(c, chunk) for c in predicate.constraints])

    def as_vector(self, mask: Vec | bool, chunk: Chunk) -> Vec:
        return constant(self.code, mask, BOOL, chunk.lanes) if isinstance(mask, bool) else mask

    def _test(self, constraint: Index, chunk: Chunk) -> Vec:
        address, dtype = address_of(constraint, chunk), index_type(constraint)
        if address.pattern and not address.uniform.terms:
            known = [i + constraint.constant >= 0 for i in address.pattern]
            return literal_vector(self.code, known, BOOL)
        if not address.varying.terms:
            return splat(self._uniform(constraint, Chunk(chunk.at), I64) >= 0, chunk.lanes)
        return self.varying(address, chunk, dtype) >= self._uniform(-address.uniform, chunk, dtype)
