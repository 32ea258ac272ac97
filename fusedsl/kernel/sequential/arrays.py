"""Where the elements of a tensor lie while a loop's kernel runs.

A program's own array holds only its block of a tensor, with the axis of its vectors last and
padded, so that no access needs a mask. A value that was just stored is used without a load: then
small arrays never touch memory, since a store that nothing loads is dropped.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from fusedsl.ir.dtypes import DType
from fusedsl.ir.index import ALWAYS, Coordinates, Index, Predicate
from fusedsl.kernel.builder import Builder
from fusedsl.kernel.nodes import Buffer, Memory, Value
from fusedsl.kernel.sequential.spans import Span, are_inside, are_real


@dataclass(eq=False)
class Array:
    buffer: Buffer
    spans: tuple[Span, ...]  # of what it holds. One with a tile is padded to whole tiles.
    part: tuple[Span, ...]  # that this program makes, where only an axis in lanes has a tile
    strides: tuple[int, ...]
    level: int  # of the outermost block in which it does not change
    base: Index = field(default_factory=Index)
    is_written: Predicate = ALWAYS  # by this program: of several with the same values, one writes
    known: dict[Index, Value] = field(default_factory=dict)  # by offset
    repacked: dict[Hashable, Array] = field(default_factory=dict)  # copies with other layouts

    @staticmethod
    def in_memory(buffer: Buffer, part: Sequence[Span], level: int) -> Array:
        shape = [span.end for span in part]
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return Array(buffer, tuple(map(Span.whole, shape)), tuple(part), strides, level)

    @staticmethod
    def allocate(
        builder: Builder, name: str, dtype: DType, spans: Sequence[Span], part: Sequence[Span]
    ) -> Array:
        strides, size = [0] * len(spans), 1
        for axis in reversed(vectors_last(spans)):
            strides[axis], size = size, size * spans[axis].steps * spans[axis].width
        buffer = builder.allocate(name, dtype, [max(size, 1)], Memory.STAGED)
        return Array(buffer, tuple(spans), tuple(part), tuple(strides), builder.level)

    @property
    def is_global(self) -> bool:
        return self.buffer.memory is Memory.GLOBAL

    def row(self, step: Index, level: int) -> Array:
        """Return the part at one coordinate of the first axis."""
        rest = self.spans[1:], self.part[1:], self.strides[1:]
        return Array(self.buffer, *rest, level, self.base + step * self.strides[0], self.is_written)

    def offset(self, at: Coordinates) -> Index:
        axes = zip(at, self.spans, self.strides, strict=True)
        return sum(((i - span.start) * stride for i, span, stride in axes), self.base)

    def load(self, builder: Builder, at: Coordinates) -> Value:
        """Load elements. One outside the tensor is undefined."""
        if (offset := self.offset(at)) in self.known:
            return self.known[offset]
        inside = (
            self._is_inside(at) if self.is_global else Predicate.within(offset, self.buffer.size)
        )
        return builder.load(self.buffer, offset, inside, written_at=self.level)

    def store(
        self, builder: Builder, spans: Sequence[Span], values: dict[Coordinates, Value]
    ) -> None:
        """Store some of the points of a nest over `spans` that fills the array."""
        has_room = not self.is_global and all(map(_has_room, self.spans, spans))
        self.forget()
        for at, value in values.items():
            real = ALWAYS if has_room else self.may_write(spans, at)
            builder.store(self.buffer, offset := self.offset(at), value, real)
            if builder.level == self.level:
                self.known[offset] = value

    def store_part(self, builder: Builder, at: Coordinates, value: Value, real: Predicate) -> None:
        self.forget()
        builder.store(self.buffer, self.offset(at), value, real)

    def may_write(self, spans: Sequence[Span], at: Coordinates) -> Predicate:
        """Return the mask of a store at a point of a nest over `spans`."""
        return are_real(spans, at) & self.is_written if self.is_global else are_inside(spans, at)

    def forget(self) -> None:
        self.known.clear()
        self.repacked.clear()

    def _is_inside(self, at: Coordinates) -> Predicate:
        pairs = zip(at, self.spans, strict=True)
        return Predicate.all_of(c for i, span in pairs for c in (i, span.end - 1 - i))


@contextmanager
def changing(arrays: Sequence[Array], level: int) -> Iterator[None]:
    """Let the block of this level, a loop's or a branch's, write `arrays`."""
    before = [array.level for array in arrays]
    for array in arrays:
        array.level = level
        array.forget()
    yield
    for array, outer in zip(arrays, before, strict=True):
        array.level = outer
        array.forget()


def vectors_last(spans: Sequence[Span]) -> list[int]:
    """List the axes in the order of a layout or of a nest, the outermost first."""
    return sorted(range(len(spans)), key=lambda axis: any(v.is_vector for v in spans[axis].tile))


def _has_room(own: Span, written: Span) -> bool:
    return written.steps * written.width <= own.steps * own.width
