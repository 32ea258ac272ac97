"""Rounds masks to whole vectors: a mask that cuts one makes a GPU move single elements.

A load takes every vector that it needs a part of. A store writes the vectors that it fills, and
leaves each ragged edge to a store of its own. With vectors of 4:

    v = x[t0] if t0 < 130          v = x[t0] if t0 < 132
    y[t0] = v if t0 < 130    ->    y[t0] = v if 128 <= t0 < 130
                                   y[t0] = v if t0 < 128
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from fusedsl.analysis.relations import holds
from fusedsl.backends.triton.passes.launch import TritonKernel
from fusedsl.ir.index import ALWAYS, NEVER, Index, Predicate, Var
from fusedsl.kernel import nodes
from fusedsl.kernel.accesses import alignment
from fusedsl.kernel.nodes import Kernel, Load, Memory, Statement, Store, TileVar
from fusedsl.kernel.rewiring import rewrite_values
from fusedsl.kernel.tiles import row_major, shape_of
from fusedsl.machine.facts import Target


class _Vectors(NamedTuple):
    lane: TileVar
    length: int

    def all_within(self, constraint: Index) -> Index:
        """Return a constraint that holds for the vectors in all of whose lanes this one does."""
        step = Index.of(self.lane) * constraint.coefficient(self.lane)
        falls = int(constraint.coefficient(self.lane) < 0)
        if not step.terms:
            return constraint
        return step + (constraint - step + falls) // self.length * self.length - falls

    def any_within(self, constraint: Index) -> Index:
        return -self.all_within(-constraint - 1) - 1


def align_masks_to_vectors(kernel: TritonKernel, target: Target) -> Kernel:
    # With an alias, a wider load would meet another program's store.
    if not kernel.may_grow or kernel.aliases:
        return kernel
    return replace(kernel, body=rewrite_values(kernel.body, partial(_split, target)))


def _split(target: Target, statement: Statement) -> Iterable[Statement]:
    # An array that fits in the cache is not worth the code for its edges.
    if not isinstance(statement, Load | Store) or statement.buffer.nbytes < target.fast_memory:
        return [statement]
    if (vectors := _cut_vectors(statement, target)) is None:
        return [statement]
    return _load(statement, vectors) if isinstance(statement, Load) else _store(statement, vectors)


def _cut_vectors(access: Load | Store, target: Target) -> _Vectors | None:
    """Return its vectors, if they are aligned and only its mask keeps them from moving whole."""
    lane = next((variable for variable in access.tile if variable.position == 0), None)
    if lane is None or access.buffer.memory is not Memory.GLOBAL:
        return None
    for index in access.indices:
        data = (leaf.source for leaf in nodes.dynamic_in([index]))
        is_scattered = index.divides_by(lane) or any(lane in value.tile for value in data)
        if is_scattered or abs(index.coefficient(lane)) > 1:
            return None
    vectors = _Vectors(lane, min(target.access_bytes // access.buffer.dtype.itemsize, lane.extent))
    is_aligned = alignment(access.offset - Index.of(lane)) % vectors.length == 0
    is_cut = any(vectors.all_within(c) != c for c in access.predicate.constraints)
    return vectors if access.offset.coefficient(lane) == 1 and is_aligned and is_cut else None


def _mask(predicate: Predicate, rounded: Callable[[Index], Index]) -> Predicate:
    return Predicate.all_of(map(rounded, predicate.constraints))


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
    if nodes.tile_of([last]) or not holds(Predicate((last - offset,)), ALWAYS):
        yield load
        return
    tile = nodes.Buffer(f"{load.buffer.name}_tile", load.dtype, shape_of(load.tile), Memory.STAGED)
    place = row_major(load.tile)
    yield nodes.Allocate(tile)
    yield (usual := replace(load, predicate=wide))
    yield Store(tile, place, ALWAYS, usual)
    again = [load, Store(tile, place, ALWAYS, load)]
    yield from _if_within(last - whole, last.bounds[1] - whole + 1, again)
    yield Load(load.dtype, tile, place, ALWAYS)


def _store(store: Store, vectors: _Vectors) -> Iterator[Statement]:
    rest = store.predicate
    for constraint in store.predicate.constraints:
        filled = vectors.all_within(constraint)
        edge = rest & Predicate.all_of([-filled - 1])
        if filled != constraint and edge != NEVER:
            yield from _near_zero(constraint, vectors.length, replace(store, predicate=edge))
        rest &= Predicate.all_of([filled])
    yield replace(store, predicate=_mask(store.predicate, vectors.all_within))


def _near_zero(constraint: Index, reach: int, store: Store) -> Iterator[Statement]:
    """Run `store` only for the tiles in which `constraint` can lie in `range(reach)`."""
    steps = ((a, c) for a, c in constraint.terms if type(a) is Var and not constraint.divides_by(a))
    of_tile = Index(tuple(steps))
    low, high = (constraint - of_tile).bounds
    return _if_within(of_tile + high, reach + high - low, [store])


def _if_within(value: Index, extent: int, body: list[Statement]) -> Iterator[Statement]:
    when = Predicate.within(value, extent)
    if when == ALWAYS:
        yield from body
    elif when != NEVER:
        yield nodes.IfInRange(Var("edge", extent), body, value)
