"""A kernel's reads and writes of memory, each with the loops and conditions that it runs under."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeGuard

from fusedsl.ir.index import Index, Leaf, Predicate
from fusedsl.kernel import nodes
from fusedsl.kernel.nodes import Buffer, ForLoop, Load, Statement, Store, Tile


class Context(NamedTuple):
    loops: tuple[ForLoop, ...] = ()  # around a statement, the outermost first
    facts: tuple[Index, ...] = ()  # constraints that the blocks around it guarantee


class Access(NamedTuple):
    buffer: Buffer
    offset: Index
    tile: Tile
    is_store: bool
    loops: tuple[ForLoop, ...]
    where: tuple[Index, ...]  # the constraints of its mask and of the blocks around it

    @property
    def leaves(self) -> set[Leaf]:
        return {leaf for index in (self.offset, *self.where) for leaf in index.leaves}

    def __str__(self) -> str:
        verb = "store to" if self.is_store else "load of"
        return f"the {verb} {self.buffer.name}[{self.offset}] where {Predicate(self.where)}"


def in_context(
    statements: Iterable[Statement], loops: tuple[ForLoop, ...] = (), facts: tuple[Index, ...] = ()
) -> Iterator[tuple[Statement, Context]]:
    """Yield all statements, those in blocks too, in the order in which they are written."""
    for statement in statements:
        yield statement, Context(loops, facts)
        match statement:
            case ForLoop(body=body, limit=limit):
                yield from in_context(body, (*loops, statement), (*facts, *limit.constraints))
            case nodes.IfInRange(body=body, variable=variable, value=value):
                gap = value - Index.of(variable)
                yield from in_context(body, loops, (*facts, gap, -gap))
            case nodes.Block():
                raise NotImplementedError(type(statement))


def accesses_in(statements: Iterable[Statement]) -> list[Access]:
    return [access for pair in in_context(statements) for access in accesses_by(*pair)]


def accesses_by(statement: Statement, context: Context) -> Iterator[Access]:
    """Yield the accesses of `statement` itself, and none of a block's body."""
    if isinstance(statement, Load | Store):
        where = (*context.facts, *statement.predicate.constraints)
        is_store, offset = isinstance(statement, Store), statement.offset
        yield Access(statement.buffer, offset, statement.tile, is_store, context.loops, where)
    elif isinstance(statement, nodes.Extension):
        yield from statement.accesses(context)


def is_global(statement: Statement) -> TypeGuard[Load | Store]:
    return isinstance(statement, Load | Store) and statement.buffer.memory is nodes.Memory.GLOBAL


def is_early_load(statement: Statement) -> TypeGuard[Load]:
    """Tell whether it loads global memory at an offset that no data decides, so it can go first."""
    return is_global(statement) and isinstance(statement, Load) and not statement.uses()


def alignment(index: Index) -> int:
    """Return a number that always divides `index`, or 0 if that is always 0."""
    return math.gcd(index.constant, *(coefficient for _, coefficient in index.terms))
