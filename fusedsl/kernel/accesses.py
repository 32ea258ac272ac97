"""A kernel's reads and writes of memory, each with the loops and conditions that it runs under."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from fusedsl.ir.index import Index, Leaf
from fusedsl.ir.predicate import Predicate
from fusedsl.kernel import nodes
from fusedsl.kernel.copy_nodes import Copy, CopyOut
from fusedsl.kernel.nodes import Buffer, ForLoop, Load, Statement, Store, Tile
from fusedsl.kernel.tiles import row_major, size_of


class Context(NamedTuple):
    loops: tuple[ForLoop, ...] = ()
    facts: tuple[Index, ...] = ()  # margins that the blocks around a statement guarantee


class Access(NamedTuple):
    buffer: Buffer
    offset: Index
    tile: Tile
    is_store: bool
    loops: tuple[ForLoop, ...]
    where: tuple[Index, ...]  # the margins of its mask and of the blocks around it

    @property
    def leaves(self) -> set[Leaf]:
        return {leaf for index in (self.offset, *self.where) for leaf in index.leaves}

    def __str__(self) -> str:
        verb = "store to" if self.is_store else "load of"
        return f"the {verb} {self.buffer.name}[{self.offset}] where {Predicate(self.where)}"


def in_context(
    statements: Iterable[Statement], loops: tuple[ForLoop, ...] = (), facts: tuple[Index, ...] = ()
) -> Iterator[tuple[Statement, Context]]:
    """All statements, those in blocks too, in the order in which they are written."""
    for statement in statements:
        yield statement, Context(loops, facts)
        match statement:
            case ForLoop(body=body, limit=limit):
                yield from in_context(body, (*loops, statement), (*facts, *limit.margins))
            case nodes.Case(body=body, variable=variable, value=value):
                gap = value - Index.of(variable)
                yield from in_context(body, loops, (*facts, gap, -gap))
            case nodes.Block():
                raise NotImplementedError(type(statement))


def accesses_of(statements: Iterable[Statement]) -> Iterator[Access]:
    for statement, (loops, facts) in in_context(statements):
        if isinstance(statement, Load | Store):
            where, is_store = (*facts, *statement.predicate.margins), isinstance(statement, Store)
            yield Access(statement.buffer, statement.offset, statement.tile, is_store, loops, where)
        elif isinstance(statement, Copy):
            yield from accesses_of_copy(statement, Context(loops, facts))


def accesses_of_copy(copy: Copy, context: Context) -> Iterator[Access]:
    """Yields the access to shared memory, and then the one to global memory."""
    window, is_out = copy.window, isinstance(copy, CopyOut)
    loops, where = context.loops, (*context.facts, *copy.predicate.margins)
    tile = Tile(window.lanes)
    in_slot = copy.slot * size_of(tile) + row_major(tile)
    yield Access(copy.shared, in_slot, tile, not is_out, loops, where)
    element, inside = window.element(window.lanes)
    if copy.is_flat:
        inside = Predicate((window.buffer.size - 1 - element,))
    yield Access(window.buffer, element, tile, is_out, loops, (*where, *inside.margins))
