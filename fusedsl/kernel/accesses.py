"""A kernel's reads and writes of memory, each with the loops and conditions that it runs under."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeGuard

from fusedsl.ir.index import NEVER, Index, Leaf, Predicate, Var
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
    elif isinstance(statement, nodes.Launch):
        for buffer in statement.place_of:
            yield from accesses_through(statement, buffer, context)
    elif isinstance(statement, nodes.Extension):
        yield from statement.accesses(context)


def accesses_through(launch: nodes.Launch, own: Buffer, context: Context) -> Iterator[Access]:
    """Yield an access to every element of each place at which a phase may find its buffer `own`."""
    element = Index.of(Var(f"{own.name}_element", max(own.size, 1)))
    is_store = own in launch.kernel.outputs
    for (buffer, start), guard in spans_of(launch.place_of[own]):
        where = (*context.facts, *guard, *(() if own.size else NEVER.constraints))
        yield Access(buffer, start + element, Tile(), is_store, context.loops, where)


def spans_of(place: nodes.Place) -> Iterator[tuple[nodes.Span, tuple[Index, ...]]]:
    """Yield each span that `place` may be, with the constraints under which it is."""
    if isinstance(place, nodes.Span):
        yield place, ()
        return
    for number, option in enumerate(place.options):
        gap = place.which - number
        yield from ((span, (gap, -gap, *guard)) for span, guard in spans_of(option))


def is_global(statement: Statement) -> TypeGuard[Load | Store]:
    return isinstance(statement, Load | Store) and statement.buffer.memory is nodes.Memory.GLOBAL


def is_early_load(statement: Statement) -> TypeGuard[Load]:
    """Tell whether it loads global memory at an offset that no data decides, so it can go first."""
    return is_global(statement) and isinstance(statement, Load) and not statement.uses()


def alignment(index: Index) -> int:
    """Return a number that always divides `index`, or 0 if that is always 0."""
    return math.gcd(index.constant, *(coefficient for _, coefficient in index.terms))
