"""The kernel IR: loops over tiles.

A value is a tile of static shape, with one dimension for each `TileVar` that it varies along.
Memory is flat, and every access has an offset and a predicate for each element of its tile.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property

from fusedsl.ir.dtypes import DType
from fusedsl.ir.index import Data, Index, Var
from fusedsl.ir.nodes import Literal
from fusedsl.ir.predicate import Predicate


@dataclass(frozen=True)
class TileVar(Var):
    """A dimension of tiles. Position 0 is the last."""

    position: int
    is_vector: bool = False  # on a CPU it lies along a vector's lanes, and is not unrolled

    @staticmethod
    def at(position: int, extent: int, is_vector: bool = False) -> TileVar:
        return TileVar(f"t{position}", extent, position, is_vector)


Tile = frozenset[TileVar]


def vector_of(tile: Tile) -> tuple[TileVar, ...]:
    return tuple(sorted((v for v in tile if v.is_vector), key=lambda v: -v.position))


def contiguous_lanes(offset: Index, tile: Tile) -> int:
    """The length of the tile's vectors if `offset` steps through each one by one, or else 0."""
    lanes = 1
    for variable in reversed(vector_of(tile)):
        if offset.coefficient(variable) != lanes or offset.divides_by(variable):
            return 0
        lanes *= variable.extent
    data = (leaf.source for leaf in offset.leaves if isinstance(leaf, Data))
    return 0 if any(vector_of(value.tile) for value in data) else lanes


def contiguous_across(offset: Index, tile: Tile) -> TileVar | None:
    """The unrolled dimension, as long as the vector, that is contiguous where the vector is not.

    Such a tile is read or written along that dimension, and transposed in registers.
    """
    along = vector_of(tile)
    is_plain = offset.is_linear and all(isinstance(leaf, Var) for leaf in offset.leaves)
    if not is_plain or len(along) != 1 or abs(offset.coefficient(along[0])) <= 1:
        return None
    if along[0].extent.bit_count() != 1:  # a square is transposed by swapping its halves
        return None
    square = (v for v in tile if not v.is_vector and v.extent == along[0].extent)
    return next((v for v in square if offset.coefficient(v) == 1), None)


def interleaved_with(offset: Index, tile: Tile) -> tuple[TileVar, ...]:
    """The unrolled dimensions that fill the gaps between a vector's lanes, if any do.

    Such a part of a tile is read or written as one run, and dealt out to vectors in registers.
    """
    along = vector_of(tile)
    is_plain = offset.is_linear and all(isinstance(leaf, Var) for leaf in offset.leaves)
    if not is_plain or len(along) != 1:
        return ()
    gap = offset.coefficient(along[0])
    between = sorted((v for v in tile if 0 < offset.coefficient(v) < gap), key=offset.coefficient)
    run = 1
    for variable in between:
        run = run * variable.extent if offset.coefficient(variable) == run else 0
    return tuple(between) if run == gap else ()


class Memory(Enum):
    GLOBAL = "global"
    STAGED = "staged"  # private to a program, and written before it is first read
    PANELS = "panels"  # staged, and no lane ever reads what was not written
    SHARED = "shared"  # private to a program, and seen by all its threads and by the copy engine
    ACCUMULATOR = "accumulator"  # private to a program, and updated in place


@dataclass(frozen=True, eq=False)
class Buffer:
    name: str
    dtype: DType
    shape: tuple[int, ...]
    memory: Memory = Memory.GLOBAL
    is_read_only: bool = False  # no statement stores to it, so its loads may move and merge

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


@dataclass(frozen=True, eq=False)
class Statement:
    @property
    def indices(self) -> Sequence[Index]:
        return ()

    @property
    def arguments(self) -> Sequence[Value]:
        return ()

    def uses(self) -> list[Value]:
        """Its arguments, and the values that its indices come from."""
        data = [leaf for index in self.indices for leaf in index.leaves if isinstance(leaf, Data)]
        return [*self.arguments, *(leaf.source for leaf in data)]

    @cached_property
    def tile(self) -> Tile:
        return tile_of(self.indices).union(*(value.tile for value in self.arguments))


def tile_of(indices: Iterable[Index]) -> Tile:
    leaves = [leaf for index in indices for leaf in index.leaves]
    own = Tile(leaf for leaf in leaves if isinstance(leaf, TileVar))
    return own.union(*(leaf.source.tile for leaf in leaves if isinstance(leaf, Data)))


@dataclass(frozen=True, eq=False)
class Value(Statement):
    dtype: DType

    def __post_init__(self) -> None:
        _ = self.tile  # now, while its arguments' are known: later it would recurse down a chain


@dataclass(frozen=True, eq=False)
class Constant(Value):
    literal: Literal


@dataclass(frozen=True, eq=False)
class IndexValue(Value):
    index: Index

    @property
    def indices(self) -> Sequence[Index]:
        return (self.index,)


@dataclass(frozen=True, eq=False)
class Holds(Value):
    predicate: Predicate

    @property
    def indices(self) -> Sequence[Index]:
        return self.predicate.margins


@dataclass(frozen=True, eq=False)
class Compute(Value):
    operation: str
    operands: tuple[Value, ...]

    @property
    def arguments(self) -> Sequence[Value]:
        return self.operands


@dataclass(frozen=True, eq=False)
class Fold(Value):
    """Combines along `axes`, even those that `operand` does not vary along."""

    operation: str
    operand: Value
    axes: Tile

    @property
    def arguments(self) -> Sequence[Value]:
        return (self.operand,)

    @cached_property
    def tile(self) -> Tile:
        return self.operand.tile - self.axes


@dataclass(frozen=True, eq=False)
class Contract(Value):
    """A matrix product, summed along `axis`. Each factor has one dimension of its own."""

    left: Value
    right: Value
    axis: TileVar
    precision: str

    @property
    def arguments(self) -> Sequence[Value]:
        return self.left, self.right

    @cached_property
    def tile(self) -> Tile:
        return (self.left.tile | self.right.tile) - {self.axis}


@dataclass(frozen=True, eq=False)
class MultiplyAdd(Value):
    """One step of a contraction, whose product need not be rounded."""

    left: Value
    right: Value
    total: Value

    @property
    def arguments(self) -> Sequence[Value]:
        return self.left, self.right, self.total


@dataclass(frozen=True, eq=False)
class Load(Value):
    """Where `predicate` fails, nothing is read and the element is arbitrary."""

    buffer: Buffer
    offset: Index
    predicate: Predicate

    @property
    def indices(self) -> Sequence[Index]:
        return (self.offset, *self.predicate.margins)


@dataclass(frozen=True, eq=False)
class Store(Statement):
    buffer: Buffer
    offset: Index
    predicate: Predicate
    value: Value
    streaming: int = 0  # if it skips the cache: the bytes that its vectors are aligned to

    @property
    def indices(self) -> Sequence[Index]:
        return (self.offset, *self.predicate.margins)

    @property
    def arguments(self) -> Sequence[Value]:
        return (self.value,)


@dataclass(frozen=True, eq=False)
class Prefetch(Statement):
    """A hint that these elements will be read soon. They may lie outside the buffer."""

    buffer: Buffer
    offset: Index
    is_near: bool = True  # into the first-level cache, and not just the second

    @property
    def indices(self) -> Sequence[Index]:
        return (self.offset,)


@dataclass(frozen=True, eq=False)
class Allocate(Statement):
    """The buffer lives to the end of the enclosing block, and starts undefined."""

    buffer: Buffer


@dataclass(frozen=True, eq=False)
class Block(Statement):
    variable: Var
    body: list[Statement] = field(repr=False)


@dataclass(frozen=True, eq=False)
class ForLoop(Block):
    """Counts `variable` up, where `limit` holds. Each margin of `limit` is linear in it."""

    limit: Predicate

    @property
    def indices(self) -> Sequence[Index]:
        return self.limit.margins

    def starts(self) -> list[Index]:
        """The loop starts at the greatest of these and zero."""
        return [-(rest // step) for rest, step in self._lines() if step > 0]

    def stops(self) -> list[Index]:
        """The loop ends at the least of these and the variable's extent."""
        return [rest // -step + 1 for rest, step in self._lines() if step < 0]

    def _lines(self) -> Iterator[tuple[Index, int]]:
        for margin in self.limit.margins:
            step = margin.coefficient(self.variable)
            yield margin - Index.of(self.variable) * step, step


@dataclass(frozen=True, eq=False)
class Case(Block):
    """Runs once, with `variable` equal to `value`, if that lies in the variable's range."""

    value: Index

    @property
    def indices(self) -> Sequence[Index]:
        return (self.value,)


@dataclass(frozen=True, eq=False)
class Kernel:
    """`body` runs once for each point of `grid`, in any order."""

    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    grid: tuple[Var, ...]
    body: list[Statement]
    # An input whose memory an output takes over, with the elements that no store replaces.
    aliases: dict[Buffer, Buffer] = field(default_factory=dict)

    @property
    def alias_numbers(self) -> dict[int, int]:
        return {self.inputs.index(a): self.outputs.index(b) for a, b in self.aliases.items()}

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in (*self.inputs, *self.outputs))

    @property
    def programs(self) -> int:
        return math.prod(variable.extent for variable in self.grid)


def walk(statements: Iterable[Statement]) -> Iterator[Statement]:
    for statement in statements:
        yield statement
        if isinstance(statement, Block):
            yield from walk(statement.body)


def products_of(kernel: Kernel) -> list[Contract]:
    return [statement for statement in walk(kernel.body) if isinstance(statement, Contract)]
