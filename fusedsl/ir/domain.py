"""The axes over which a tensor is computed, and the transforms that turn them into loops."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import cast

from fusedsl.ir.base import Statement, Val
from fusedsl.ir.extent import Extent, ceil_div
from fusedsl.ir.fusion import Fusion
from fusedsl.ir.index import Coordinates, Index
from fusedsl.ir.predicate import ALWAYS, Predicate


class ParallelType(Enum):
    SERIAL = "serial"
    GRID = "grid"  # one program for each value, in any order
    TILE = "tile"  # all values at once, as an axis of the kernel's tiles; a CPU unrolls it
    VECTORIZE = "vectorize"  # the same, but a CPU lays it along the lanes of a vector

    @property
    def is_in_tile(self) -> bool:
        return self in (ParallelType.TILE, ParallelType.VECTORIZE)


class IterDomain(Val):
    prefix = "i"

    def __init__(self, fusion: Fusion, extent: Extent, is_reduction: bool = False) -> None:
        self.extent = extent
        self.is_reduction = is_reduction
        self.parallel_type = ParallelType.SERIAL
        self.join(fusion)

    @property
    def size(self) -> int:
        """The extent, in a Fusion whose shapes are all known."""
        return cast(int, self.extent)

    def __repr__(self) -> str:
        kind = "" if self.parallel_type is ParallelType.SERIAL else f" {self.parallel_type.value}"
        return f"{'r' if self.is_reduction else 'i'}{{{self.extent}{kind}}}"


Positions = dict[IterDomain, Index]


@dataclass(eq=False, repr=False)
class Split(Statement):
    """`source = outer * factor + inner`. Where `factor` leaves a remainder, some pairs are idle."""

    prefix = "split"
    source: IterDomain
    outer: IterDomain
    inner: IterDomain

    def forward(self, at: Positions) -> None:
        at[self.outer] = at[self.source] // self.inner.size
        at[self.inner] = at[self.source] % self.inner.size

    def backward(self, at: Positions) -> Predicate:
        at[self.source] = at[self.outer] * self.inner.size + at[self.inner]
        if self.source.size % self.inner.size == 0:
            return ALWAYS
        return Predicate.within(at[self.source], self.source.size)


@dataclass(eq=False, repr=False)
class Merge(Statement):
    """`merged = outer * extent of inner + inner`."""

    prefix = "merge"
    outer: IterDomain
    inner: IterDomain
    merged: IterDomain

    def forward(self, at: Positions) -> None:
        at[self.merged] = at[self.outer] * self.inner.size + at[self.inner]

    def backward(self, at: Positions) -> Predicate:
        at[self.outer] = at[self.merged] // self.inner.size
        at[self.inner] = at[self.merged] % self.inner.size
        return ALWAYS


class TensorDomain:
    """`logical` has the tensor's axes and those it was reduced over; `leaf` has its loops."""

    def __init__(self, logical: Sequence[IterDomain]) -> None:
        self.logical = tuple(logical)
        self.leaf = list(logical)
        self.transforms: list[Split | Merge] = []

    def split(self, axis: int, factor: int) -> None:
        source = self.leaf[axis]
        outer = IterDomain(source.fusion, ceil_div(source.extent, factor), source.is_reduction)
        inner = IterDomain(source.fusion, factor, source.is_reduction)
        self._record(Split(source, outer, inner), source.fusion)
        self.leaf[axis : axis + 1] = [outer, inner]

    def merge(self, axis: int) -> None:
        outer, inner = self.leaf[axis : axis + 2]
        merged = IterDomain(outer.fusion, outer.extent * inner.extent, outer.is_reduction)
        self._record(Merge(outer, inner, merged), outer.fusion)
        self.leaf[axis : axis + 2] = [merged]

    def _record(self, transform: Split | Merge, fusion: Fusion) -> None:
        transform.join(fusion)
        self.transforms.append(transform)

    def resized(self, sizes: Sequence[int]) -> TensorDomain:
        """The same transforms, of a box of another size."""
        pairs = zip(self.logical, sizes, strict=True)
        new = TensorDomain([IterDomain(axis.fusion, n, axis.is_reduction) for axis, n in pairs])
        same = dict(zip(self.logical, new.logical, strict=True))
        for transform in self.transforms:
            if isinstance(transform, Split):
                new.leaf = [same[transform.source]]
                new.split(0, transform.inner.size)
                same[transform.outer], same[transform.inner] = new.leaf
            else:
                new.leaf = [same[transform.outer], same[transform.inner]]
                new.merge(0)
                same[transform.merged] = new.leaf[0]
        new.leaf = [same[axis] for axis in self.leaf]
        for axis in self.leaf:
            same[axis].parallel_type = axis.parallel_type
        return new

    def to_logical(self, leaf: Sequence[Index]) -> tuple[Coordinates, Predicate]:
        """The point that an iteration visits, and whether the iteration is a real one."""
        at = dict(zip(self.leaf, leaf, strict=True))
        real = ALWAYS
        for transform in reversed(self.transforms):
            real &= transform.backward(at)
        return tuple(at[axis] for axis in self.logical), real

    def to_leaf(self, element: Sequence[Index]) -> Coordinates:
        """The iteration that computes `element`. Reduction loops are given as zero."""
        given = iter(element)
        at = {axis: Index() if axis.is_reduction else next(given) for axis in self.logical}
        for transform in self.transforms:
            transform.forward(at)
        return tuple(at[axis] for axis in self.leaf)

    def __repr__(self) -> str:
        return str(self.leaf)
