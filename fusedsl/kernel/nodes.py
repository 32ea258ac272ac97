"""The kernel IR: loops over tiles.

A value is a tile of static shape, with one dimension for each `TileVar` that it varies along.
Memory is flat, and every access has an offset and a predicate for each element of its tile.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from enum import Enum
from functools import cached_property
from typing import Any, NamedTuple, dataclass_transform

from fusedsl.ir.dtypes import DType
from fusedsl.ir.index import Coordinates, DynamicIndex, Index, Predicate, Var
from fusedsl.ir.nodes import Literal


@dataclass(frozen=True)
class TileVar(Var):
    """A dimension of tiles. Position 0 is the innermost."""

    position: int
    is_vector: bool = False  # on a CPU it lies along a vector's lanes, and is not unrolled

    @staticmethod
    def at(position: int, extent: int, is_vector: bool = False) -> TileVar:
        return TileVar(f"t{position}", extent, position, is_vector)


Tile = frozenset[TileVar]


class Memory(Enum):
    GLOBAL = "global"
    STAGED = "staged"  # private to a program, and written before it is first read
    PANELS = "panels"  # staged, and no lane ever reads what was not written
    SHARED = "shared"  # private to a program, and seen by all its threads and by TMA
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

    @property
    def type_name(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


@dataclass_transform(eq_default=False, frozen_default=True, field_specifiers=(field,))
class _Node:
    """Makes each subclass a frozen dataclass that is equal only to itself."""

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, eq=False)(cls)


class Statement(_Node):
    """A node of the IR. What it depends on is read from its fields."""

    @property
    def indices(self) -> Sequence[Index]:
        """Return its fields that are indices, and the constraints of those that are predicates."""
        parts = (getattr(self, f.name) for f in fields(self))
        groups = (part.constraints if isinstance(part, Predicate) else [part] for part in parts)
        return [part for group in groups for part in group if isinstance(part, Index)]

    @property
    def arguments(self) -> Sequence[Value]:
        """Return its fields that are values."""
        return [part for f in fields(self) if isinstance(part := getattr(self, f.name), Value)]

    def uses(self) -> list[Value]:
        """Return its arguments, and the values that its indices come from."""
        return [*self.arguments, *(leaf.source for leaf in dynamic_in(self.indices))]

    @cached_property
    def tile(self) -> Tile:
        return tile_of(self.indices).union(*(value.tile for value in self.arguments))


class Extension:
    """Marks a statement that only one back end has, and tells the rest of `kernel/` about it."""

    def format(self, names: Mapping[Value, str]) -> str:
        return type(self).__name__.lower()

    def accesses(self, context: Any) -> Iterable[Any]:
        """Yield an `Access` for each buffer that it touches, unless it is a `Load` or a `Store`."""
        return ()


def dynamic_in(indices: Iterable[Index]) -> list[DynamicIndex]:
    """Return the parts of `indices` that come from data, in the same order in every process."""
    return [leaf for index in indices for leaf in index.data]


def tile_of(indices: Iterable[Index]) -> Tile:
    leaves = [leaf for index in indices for leaf in index.leaves]
    own = Tile(leaf for leaf in leaves if isinstance(leaf, TileVar))
    return own.union(*(leaf.source.tile for leaf in leaves if isinstance(leaf, DynamicIndex)))


class Value(Statement):
    dtype: DType

    def __post_init__(self) -> None:
        _ = self.tile  # now, while its arguments' are known: later it would recurse down a chain


class Constant(Value):
    literal: Literal


class IndexValue(Value):
    index: Index


class Mask(Value):
    predicate: Predicate


class Compute(Value):
    operation: str
    operands: tuple[Value, ...]

    @property
    def arguments(self) -> Sequence[Value]:
        return self.operands


class TileReduce(Value):
    """Reduces along `axes`, even those that `operand` does not vary along."""

    operation: str
    operand: Value
    axes: Tile

    @cached_property
    def tile(self) -> Tile:
        return self.operand.tile - self.axes


class Contract(Value):
    """A matmul of two tiles. `axis` is K, and each operand has one other dimension, M or N."""

    left: Value
    right: Value
    axis: TileVar
    precision: str

    @cached_property
    def tile(self) -> Tile:
        return (self.left.tile | self.right.tile) - {self.axis}

    @property
    def sides(self) -> list[Value]:
        """Return the operand that has the result's outer dimension, M, and then the one with N."""
        rows = max(self.tile, key=lambda variable: variable.position)
        return sorted([self.left, self.right], key=lambda x: rows not in x.tile)


class MultiplyAdd(Value):
    """`left * right + total`, a step of a matmul. The product need not be rounded."""

    left: Value
    right: Value
    total: Value


class Load(Value):
    """Where `predicate` fails, nothing is read and the element is undefined."""

    buffer: Buffer
    offset: Index
    predicate: Predicate
    # The same element in the buffer's shape, where a back end may copy the tile as a box.
    coordinates: Coordinates = ()


class Store(Statement):
    buffer: Buffer
    offset: Index
    predicate: Predicate
    value: Value
    streaming: int = 0  # if it is non-temporal: the bytes that its vectors are aligned to


class Prefetch(Statement):
    """A hint that these elements will be read soon. They may lie outside the buffer."""

    buffer: Buffer
    offset: Index
    is_near: bool = True  # into the first-level cache, and not just the second


class Allocate(Statement):
    """The buffer lives to the end of the enclosing block, and starts undefined."""

    buffer: Buffer


class Block(Statement):
    variable: Var
    body: list[Statement] = field(repr=False)


class ForLoop(Block):
    """Counts `variable` up, where `limit` holds. Each constraint of `limit` is linear in it."""

    limit: Predicate

    def starts(self) -> list[Index]:
        """Return the lower bounds. The loop starts at the greatest of them and zero."""
        return [-(rest // step) for rest, step in self._lines() if step > 0]

    def stops(self) -> list[Index]:
        """Return the upper bounds. The loop ends at the least of them and the variable's extent."""
        return [rest // -step + 1 for rest, step in self._lines() if step < 0]

    def _lines(self) -> Iterator[tuple[Index, int]]:
        for constraint in self.limit.constraints:
            step = constraint.coefficient(self.variable)
            yield constraint - Index.of(self.variable) * step, step


class ExitUnless(Statement):
    """Leaves the `ForLoop` whose body it is directly in, unless `test` holds. That is one bool."""

    test: Value


UNBOUNDED = 2**61  # the extent of a loop that only an `ExitUnless` ends


class IfInRange(Block):
    """Runs once, with `variable` equal to `value`, if that lies in the variable's range."""

    value: Index


class Span(NamedTuple):
    """An array that lies in `buffer`, from the element `offset` on."""

    buffer: Buffer
    offset: Index = Index()


class Choice(NamedTuple):
    """An array whose place changes from step to step: it is `options[which]`."""

    which: Index
    options: tuple[Place, ...]


Place = Span | Choice


class Launch(Statement):
    """Runs all programs of another kernel, which is then a *phase*, and waits for them.

    `places` has its inputs and then its outputs. A kernel that launches others is a *driver*, and
    has one program.
    """

    kernel: Kernel
    places: tuple[Place, ...]

    @cached_property
    def place_of(self) -> dict[Buffer, Place]:
        return dict(zip((*self.kernel.inputs, *self.kernel.outputs), self.places, strict=True))

    @property
    def indices(self) -> Sequence[Index]:
        return [index for place in self.places for index in _indices_in(place)]


def _indices_in(place: Place) -> list[Index]:
    if isinstance(place, Span):
        return [place.offset]
    return [place.which, *(index for option in place.options for index in _indices_in(option))]


@dataclass(frozen=True, eq=False)
class Kernel:
    """`body` runs once for each point of `grid`, in any order."""

    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    grid: tuple[Var, ...]
    body: list[Statement]
    # Maps an input to the output that takes over its memory, and keeps what no store replaces.
    aliases: dict[Buffer, Buffer] = field(default_factory=dict)
    is_sequential: bool = False  # it runs the user's loops, and its edges are peeled already

    @property
    def alias_numbers(self) -> dict[int, int]:
        return {self.inputs.index(a): self.outputs.index(b) for a, b in self.aliases.items()}

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in (*self.inputs, *self.outputs))

    @property
    def programs(self) -> int:
        return math.prod(variable.extent for variable in self.grid)


STEP = "step"  # starts the names of the variables of the user's own loops


def is_step(loop: ForLoop) -> bool:
    """Tell whether `loop` is one of the user's, whose iterations are steps in time."""
    return loop.variable.name.startswith(STEP)


def walk(statements: Iterable[Statement]) -> Iterator[Statement]:
    for statement in statements:
        yield statement
        if isinstance(statement, Block):
            yield from walk(statement.body)


def launches_of(kernel: Kernel) -> list[Launch]:
    return [statement for statement in walk(kernel.body) if isinstance(statement, Launch)]


def phases_of(kernel: Kernel) -> list[Kernel]:
    """List the kernels that it launches, each once."""
    return list(dict.fromkeys(launch.kernel for launch in launches_of(kernel)))


def around_exit(loop: ForLoop) -> tuple[list[Statement], Value, list[Statement]]:
    """Return what comes before the one exit of a loop, its test, and what comes after it."""
    [(at, test)] = ((n, x.test) for n, x in enumerate(loop.body) if isinstance(x, ExitUnless))
    return loop.body[:at], test, loop.body[at + 1 :]


def matmuls_of(kernel: Kernel) -> list[Contract]:
    return [statement for statement in walk(kernel.body) if isinstance(statement, Contract)]
