"""Masks that never cut through a vector: a GPU would move such a tile one element at a time.

A load takes every vector that it needs a part of. A store writes the vectors that it fills, and
leaves each ragged edge to a store of its own.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from fusedsl.access.relations import holds
from fusedsl.ir.index import Data, Index, Var
from fusedsl.ir.predicate import ALWAYS, NEVER, Predicate
from fusedsl.kernel.nodes import (
    Allocate,
    Buffer,
    Case,
    Kernel,
    Load,
    Memory,
    Statement,
    Store,
    TileVar,
    tile_of,
)
from fusedsl.kernel.rewiring import rewritten
from fusedsl.kernel.tiles import VECTOR_BYTES, row_major, shape_of
from fusedsl.kernel.windows import alignment


class _Vectors(NamedTuple):
    lane: TileVar
    length: int

    def all_within(self, margin: Index) -> Index:
        """A margin that holds for the vectors in all of whose lanes `margin` does."""
        step = Index.of(self.lane) * margin.coefficient(self.lane)
        falls = int(margin.coefficient(self.lane) < 0)
        if not step.terms:
            return margin
        return step + (margin - step + falls) // self.length * self.length - falls

    def any_within(self, margin: Index) -> Index:
        return -self.all_within(-margin - 1) - 1


def use_whole_vectors(kernel: Kernel, least_bytes: int) -> Kernel:
    if kernel.aliases:  # a wider load would meet another program's store
        return kernel
    return replace(kernel, body=rewritten(kernel.body, partial(_split, least_bytes)))


def _split(least_bytes: int, statement: Statement) -> Iterator[Statement]:
    is_large = isinstance(statement, Load | Store) and statement.buffer.nbytes >= least_bytes
    if isinstance(statement, Load) and is_large and (vectors := _cut_vectors(statement)):
        yield from _load(statement, vectors)
    elif isinstance(statement, Store) and is_large and (vectors := _cut_vectors(statement)):
        yield from _store(statement, vectors)
    else:
        yield statement


def _cut_vectors(access: Load | Store) -> _Vectors | None:
    """Its vectors, if they are aligned and only its mask keeps them from being moved whole."""
    lane = next((variable for variable in access.tile if variable.position == 0), None)
    if lane is None or access.buffer.memory is not Memory.GLOBAL:
        return None
    for index in access.indices:
        data = (leaf.source for leaf in index.leaves if isinstance(leaf, Data))
        is_scattered = index.divides_by(lane) or any(lane in value.tile for value in data)
        if is_scattered or abs(index.coefficient(lane)) > 1:
            return None
    vectors = _Vectors(lane, min(VECTOR_BYTES // access.buffer.dtype.itemsize, lane.extent))
    is_aligned = alignment(access.offset - Index.of(lane)) % vectors.length == 0
    is_cut = any(vectors.all_within(margin) != margin for margin in access.predicate.margins)
    return vectors if access.offset.coefficient(lane) == 1 and is_aligned and is_cut else None


def _mask(predicate: Predicate, rounded: Callable[[Index], Index]) -> Predicate:
    return Predicate.all_of(map(rounded, predicate.margins))


def _load(load: Load, vectors: _Vectors) -> Iterator[Statement]:
    offset, size = load.offset, load.buffer.size
    wide, whole = _mask(load.predicate, vectors.any_within), size - size % vectors.length
    if not holds(inside := Predicate.within(offset, whole), wide):
        wide &= inside
    if whole == size or holds(inside, load.predicate):
        yield replace(load, predicate=wide)
        return
    # The array ends in a part of a vector. The tile that reaches it is read again, exactly.
    last = offset.substitute({variable: Index.of(variable.extent - 1) for variable in load.tile})
    if tile_of([last]) or not holds(Predicate((last - offset,)), ALWAYS):
        yield load
        return
    tile = Buffer(f"{load.buffer.name}_tile", load.dtype, shape_of(load.tile), Memory.STAGED)
    place = row_major(load.tile)
    yield Allocate(tile)
    yield (usual := replace(load, predicate=wide))
    yield Store(tile, place, ALWAYS, usual)
    again = [load, Store(tile, place, ALWAYS, load)]
    yield from _if_within(last - whole, last.bounds[1] - whole + 1, again)
    yield Load(load.dtype, tile, place, ALWAYS)


def _store(store: Store, vectors: _Vectors) -> Iterator[Statement]:
    rest = store.predicate
    for margin in store.predicate.margins:
        filled = vectors.all_within(margin)
        edge = rest & Predicate.all_of([-filled - 1])
        if filled != margin and edge != NEVER:
            yield from _near_zero(margin, vectors.length, replace(store, predicate=edge))
        rest &= Predicate.all_of([filled])
    yield replace(store, predicate=_mask(store.predicate, vectors.all_within))


def _near_zero(margin: Index, reach: int, store: Store) -> Iterator[Statement]:
    """Run `store` only for the tiles in which `margin` can lie in `range(reach)`."""
    steps = ((a, c) for a, c in margin.terms if type(a) is Var and not margin.divides_by(a))
    of_tile = Index(tuple(steps))
    low, high = (margin - of_tile).bounds
    return _if_within(of_tile + high, reach + high - low, [store])


def _if_within(value: Index, extent: int, body: list[Statement]) -> Iterator[Statement]:
    when = Predicate.within(value, extent)
    if when == ALWAYS:
        yield from body
    elif when != NEVER:
        yield Case(Var("edge", extent), body, value)
