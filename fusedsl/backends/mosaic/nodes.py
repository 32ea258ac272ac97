"""What Mosaic GPU adds to the kernel IR: shared memory, barriers, and work that runs on its own.

Copies into shared memory and `wgmma` are asynchronous. Each has a statement that waits for it.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from fusedsl.backends.mosaic.layout import Layout
from fusedsl.ir.index import Coordinates, Index, Predicate
from fusedsl.kernel.accesses import Access, Context, accesses_by
from fusedsl.kernel.nodes import (
    Buffer,
    Extension,
    Kernel,
    Load,
    Statement,
    Tile,
    TileReduce,
    TileVar,
    Value,
    walk,
)
from fusedsl.kernel.printer import format_condition
from fusedsl.machine.facts import Target

Names = Mapping[Value, str]  # as the printer calls them

VECTOR_BYTES = 16  # the most that a thread moves at once
BANK_BYTES = 128  # shared memory serves a warp one run of so many bytes, or their remainders


def shared_room(target: Target) -> int:
    """Return the shared memory for a program's buffers. Mosaic GPU's symbol for it takes some."""
    return target.most_shared_bytes - 1024


@dataclass(frozen=True, eq=False, kw_only=True)
class ThreadKernel(Kernel):
    """A kernel whose programs have a fixed number of threads."""

    lowered: Kernel  # as it was before the passes
    threads: int
    layouts: Mapping[Statement, Layout] = field(default_factory=dict)  # of each one's widest tile
    shared: Mapping[Buffer, range] = field(default_factory=dict)  # the bytes of shared memory

    @property
    def shared_bytes(self) -> int:
        return max((place.stop for place in self.shared.values()), default=0)

    @cached_property
    def reread(self) -> set[Buffer]:
        """Return the outputs whose memory it loads too: under an input's name, or their own."""
        loaded = {statement.buffer for statement in walk(self.body) if isinstance(statement, Load)}
        return {*self.aliases.values(), *loaded.intersection(self.outputs)}

    def is_constant(self, buffer: Buffer) -> bool:
        """Tell whether no thread of the grid writes the memory of `buffer`."""
        return buffer.is_read_only and buffer not in self.aliases


class Swizzle(NamedTuple):
    """Permutes the vectors in each row of shared memory, so that a column lies in all banks.

    The bits of an address that `mask` selects from bit `shift` on are added, modulo 2, to those
    that number a vector.
    """

    shift: int = 0
    mask: int = 0

    def apply(self, address: int) -> int:
        return address ^ (address >> self.shift & self.mask) * VECTOR_BYTES


@dataclass(frozen=True, eq=False)
class Swizzled(Buffer):
    """Whole tiles in shared memory. The terms of an offset into one tile have no bit in common."""

    swizzle: Swizzle = field(kw_only=True)
    slots: int = field(default=1, kw_only=True)  # the tiles, if it is a ring


@dataclass(frozen=True, eq=False, kw_only=True)
class Matrix(Swizzled):
    """Tiles as tensor cores read them: one panel after another, each `width` elements wide."""

    outer: TileVar
    inner: TileVar  # along which it is contiguous
    width: int

    def offset_of(self, outer: Index, inner: Index) -> Index:
        panel = inner // self.width
        return (panel * self.outer.extent + outer) * self.width + inner % self.width


class Operand(Extension, Load):
    """Names the tile of a `Matrix` that starts at `offset`. A `Wgmma` reads it as it runs."""

    def format(self, names: Names) -> str:
        return f"operand {self.buffer.name}[{self.offset}:]"


class Rounded(Extension, Value):
    """The nearest TF32 number to a float32. Tensor cores would drop the other bits instead."""

    operand: Value

    def format(self, names: Names) -> str:
        return f"tf32({names[self.operand]})"


class Product(Extension, Value):
    """`total + left @ right` on tensor cores, where `left` is M by K, and `right` K by N."""

    left: Value
    right: Value
    total: Value
    m: TileVar
    n: TileVar
    k: TileVar

    @cached_property
    def tile(self) -> Tile:
        return Tile([self.m, self.n])

    def format(self, names: Names) -> str:
        left, right, total = (names[x] for x in self.arguments)
        return f"{total} + {type(self).__name__.lower()}({left}, {right}) over {self.k.name}"


class Mma(Product):
    """Each warp multiplies operands in its registers, by `mma.sync`."""


class Wgmma(Product):
    """Starts a product whose right operand is an `Operand`, and whose left one may be."""

    def accesses(self, context: Context) -> Iterator[Access]:
        for operand in self.arguments:
            if isinstance(operand, Operand):
                yield from accesses_by(operand, context)


class WaitForProducts(Extension, Statement):
    """Waits for some `Wgmma`s, while the last `running` ones that were started go on."""

    products: tuple[Wgmma, ...]
    running: int

    def format(self, names: Names) -> str:
        return f"wait for {', '.join(names[product] for product in self.products)}"


class WarpReduce(Extension, TileReduce):
    """Reduces as far as a warp can alone. `warp` counts the partial results."""

    warp: TileVar

    @cached_property
    def tile(self) -> Tile:
        return self.operand.tile - self.axes | {self.warp}

    def format(self, names: Names) -> str:
        over = ", ".join(sorted(variable.name for variable in self.axes))
        return f"fold {self.operation}({names[self.operand]}) over {over} in each warp"


class Copy(Extension, Statement):
    """Starts to copy a tile into shared memory if `when` holds, with zeros where `predicate` fails.

    Along `inner`, runs of `vector` elements are contiguous, aligned and masked as one.
    """

    buffer: Buffer
    offset: Index
    source: Buffer
    source_offset: Index
    coordinates: Coordinates  # of the same element, if they are known
    predicate: Predicate
    when: Predicate
    inner: TileVar
    vector: int

    def accesses(self, context: Context) -> Iterator[Access]:
        where = (*context.facts, *self.when.constraints)
        yield Access(self.buffer, self.offset, self.tile, True, context.loops, where)
        where += self.predicate.constraints
        yield Access(self.source, self.source_offset, self.tile, False, context.loops, where)

    def format(self, names: Names) -> str:
        source = f"{self.source.name}[{self.source_offset}]{format_condition('if', self.predicate)}"
        when = format_condition("when", self.when)
        return f"start {self.buffer.name}[{self.offset}] = {source}{when}"


@dataclass(frozen=True, eq=False)
class Arrivals(Buffer):
    """For each slot of a ring, a counter of the bytes that the copy engine has yet to bring."""


class InitArrivals(Extension, Statement):
    """Sets each counter to open once `copies` have arrived. All threads then wait for that."""

    arrivals: Arrivals
    copies: int

    def accesses(self, context: Context) -> Iterator[Access]:
        yield Access(self.arrivals, Index(), Tile(), True, *context)

    def format(self, names: Names) -> str:
        return f"expect {self.copies} boxes at each of {self.arrivals.name}"


class BoxCopy(Copy):
    """A copy by the engine, of the box from `starts` on in the source seen with this `shape`."""

    shape: tuple[int, ...]
    starts: Coordinates
    sides: tuple[int, ...]  # of one panel
    arrivals: Arrivals
    slot: Index

    def format(self, names: Names) -> str:
        source = f"{self.source.name}{list(self.shape)} at [{', '.join(map(str, self.starts))}]"
        when = format_condition("when", self.when)
        return f"start slot {self.slot} of {self.buffer.name} = the box of {source}{when}"


class WaitForBoxes(Extension, Statement):
    """Waits, if `when` holds, until a slot has been filled once more than `turn` times."""

    arrivals: Arrivals
    slot: Index
    turn: Index
    when: Predicate

    def format(self, names: Names) -> str:
        return f"wait for {self.arrivals.name}[{self.slot}]{format_condition('when', self.when)}"


class CommitCopies(Extension, Statement):
    """Makes a group of the copies that were started since the last group."""

    def format(self, names: Names) -> str:
        return "commit copies"


class WaitForCopies(Extension, Statement):
    """Each thread waits for its own copies into `buffers`, except for the last `running` groups."""

    buffers: Sequence[Buffer]
    running: int

    def format(self, names: Names) -> str:
        return f"wait for all but {self.running} groups of copies"


class Barrier(Extension, Statement):
    """Waits for all threads of the program, which then see what the others have stored."""

    has_fence: bool  # for `wgmma` and the copy engine, which reach shared memory by another path

    def format(self, names: Names) -> str:
        return "fence and barrier" if self.has_fence else "barrier"
