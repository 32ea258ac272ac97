"""Indices and predicates, for one vector of a tile at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from fusedsl.backends.cpu.code import Code, Vec, constant, register_type
from fusedsl.ir.dtypes import BOOL, I32, I64, SIGNED, DType
from fusedsl.ir.index import Atom, Data, FloorDiv, Index, Var
from fusedsl.ir.predicate import NEVER, Predicate
from fusedsl.kernel.nodes import Tile, TileVar, Value

LANE = "lane"  # the name of the variable that runs over one vector


class Chunk(NamedTuple):
    """One vector of a tile: where it starts along each of the tile's dimensions."""

    starts: frozenset[tuple[TileVar, int]]

    def of(self, tile: Tile) -> Chunk:
        return Chunk(frozenset(pair for pair in self.starts if pair[0] in tile))


class Address(NamedTuple):
    """An index as a part that all lanes share and a part that they do not."""

    uniform: Index
    varying: Index
    pattern: list[int] | None  # `varying` in each lane, if that is known when compiling


def literal_vector(code: Code, values: Sequence[int], dtype: DType) -> Vec:
    elements = ", ".join(f"{register_type(dtype)} {int(value)}" for value in values)
    return Vec(code, dtype, len(values), f"<{elements}>")


def shuffled(vector: Vec, picks: Sequence[int], other: Vec | None = None) -> Vec:
    second = other.typed if other else f"{vector.type} poison"
    mask = literal_vector(vector.code, picks, I32)
    ref = vector.code.assign(f"shufflevector {vector.typed}, {second}, {mask.typed}")
    return Vec(vector.code, vector.dtype, len(picks), ref)


def splat(vector: Vec, lanes: int) -> Vec:
    if vector.lanes == lanes:
        return vector
    if vector.ref.startswith("splat"):
        return Vec(vector.code, vector.dtype, lanes, vector.ref)
    return shuffled(vector, [0] * lanes)


def first_lane(vector: Vec) -> str:
    return vector.code.assign(f"extractelement {vector.typed}, i32 0")


def resized(vector: Vec, dtype: DType) -> Vec:
    """An integer in another width."""
    if vector.dtype.itemsize == dtype.itemsize:
        return vector.view(dtype)
    widen = "sext" if vector.dtype in SIGNED else "zext"
    return vector.cast("trunc" if dtype.itemsize < vector.dtype.itemsize else widen, dtype)


class Indices:
    def __init__(self, code: Code, width: int, vector_of: Callable[[Value, Chunk], Vec]) -> None:
        self.code, self.width, self.vector_of = code, width, vector_of
        self.variables: dict[Var, str] = {}  # the i64 of each loop that is open

    def lanes_of(self, tile: Tile) -> int:
        return next((min(v.extent, self.width) for v in tile if v.position == 0), 1)

    def chunks(self, tile: Tile) -> list[Chunk]:
        chunks = [Chunk(frozenset())]
        for v in sorted(tile, key=lambda v: -v.position):
            starts = range(0, v.extent, self.lanes_of(Tile([v])))
            chunks = [Chunk(chunk.starts | {(v, start)}) for chunk in chunks for start in starts]
        return chunks

    def _in_chunk(self, chunk: Chunk) -> dict[TileVar, Index]:
        return {v: Index.of(Var(LANE, self.lanes_of(Tile([v])))) + i for v, i in chunk.starts}

    def address(self, index: Index, chunk: Chunk) -> Address:
        return self._separated(index.substitute(self._in_chunk(chunk)))

    def _separated(self, index: Index) -> Address:
        varying = Index(tuple(term for term in index.terms if self._varies(term[0])))
        pattern = None
        if len(varying.leaves) == 1 and (lane := next(iter(varying.leaves))).name == LANE:
            pattern = [varying.substitute({lane: Index.of(i)}).constant for i in range(lane.extent)]
        return Address(index - varying, varying, pattern)

    def _varies(self, atom: Atom) -> bool:
        if isinstance(atom, FloorDiv):
            return any(map(self._varies, atom.numerator.leaves))
        return self.lanes_of(atom.source.tile) > 1 if isinstance(atom, Data) else atom.name == LANE

    def scalar(self, index: Index, chunk: Chunk = Chunk(frozenset())) -> str:  # noqa: B008
        """An index that is the same in all lanes, as an i64."""
        total = str(index.constant)
        for atom, coefficient in index.terms:
            term = self.code.assign(f"mul nsw i64 {self._scalar_atom(atom, chunk)}, {coefficient}")
            total = self.code.assign(f"add nsw i64 {term}, {total}")
        return total

    def _scalar_atom(self, atom: Atom, chunk: Chunk) -> str:
        if isinstance(atom, Var):
            return self.variables[atom]
        if isinstance(atom, Data):
            return first_lane(resized(self.vector_of(atom.source, chunk), I64))
        numerator, lowest = atom.made_positive()
        quotient = self.code.assign(f"udiv i64 {self.scalar(numerator, chunk)}, {atom.divisor}")
        return self.code.assign(f"add nsw i64 {quotient}, {lowest}")

    def vector(self, address: Address, chunk: Chunk, lanes: int, dtype: DType) -> Vec:
        """The whole index, in each lane."""
        total = self.varying(address, chunk, lanes, dtype)
        one = self.code.assign(f"bitcast i64 {self.scalar(address.uniform, chunk)} to <1 x i64>")
        return total + splat(resized(Vec(self.code, I64, 1, one), dtype), lanes)

    def varying(self, address: Address, chunk: Chunk, lanes: int, dtype: DType) -> Vec:
        if address.pattern:
            return literal_vector(self.code, address.pattern, dtype)
        total = constant(self.code, 0, dtype, lanes)
        for atom, coefficient in address.varying.terms:
            total += self._vector_atom(atom, chunk, lanes, dtype) * coefficient
        return total

    def _vector_atom(self, atom: Atom, chunk: Chunk, lanes: int, dtype: DType) -> Vec:
        if isinstance(atom, Var):
            return literal_vector(self.code, range(lanes), dtype)
        if isinstance(atom, Data):
            return resized(self.vector_of(atom.source, chunk), dtype)
        numerator, lowest = atom.made_positive()
        positive = self.vector(self._separated(numerator), chunk, lanes, dtype)
        return positive.binary("udiv", atom.divisor) + lowest

    def mask(self, predicate: Predicate, chunk: Chunk, lanes: int) -> Vec | bool:
        """It has one lane if all lanes agree."""
        predicate = predicate.substitute(self._in_chunk(chunk))
        if predicate == NEVER or not predicate.margins:
            return predicate != NEVER
        tests = []
        for margin in predicate.margins:
            address = self._separated(margin)
            if address.pattern and not address.uniform.terms:
                holds = [step + margin.constant >= 0 for step in address.pattern]
                tests.append(literal_vector(self.code, holds, BOOL))
            else:
                width = lanes if address.varying.terms else 1
                tests.append(self.vector(address, chunk, width, index_type(margin)) >= 0)
        width = max(test.lanes for test in tests)
        mask = splat(tests[0], width)
        for test in tests[1:]:
            mask &= splat(test, width)
        return mask


def index_type(index: Index) -> DType:
    return I32 if index.fits(31) else I64
