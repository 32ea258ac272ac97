"""Whether a kernel may write an output over an input."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from fusedsl.access.relations import all_zero, holds, twins
from fusedsl.ir.index import Index, Var
from fusedsl.ir.predicate import ALWAYS, NEVER, Predicate
from fusedsl.kernel.nodes import Buffer, ForLoop, Kernel, Load, Statement, Store
from fusedsl.schedule.target import Target


class _Access(NamedTuple):
    statement: Load | Store
    loops: tuple[ForLoop, ...]
    runs: Predicate


def with_alias(kernel: Kernel, source: Buffer, result: Buffer, target: Target) -> Kernel:
    """Where that is not proved safe, the result gets memory of its own, and is the same."""
    is_free = source not in kernel.aliases and result not in kernel.aliases.values()
    if is_free and _can_overwrite(kernel, source, result, in_lockstep=target.has_scratch):
        return replace(kernel, aliases=kernel.aliases | {source: result})
    return kernel


def _can_overwrite(kernel: Kernel, source: Buffer, result: Buffer, in_lockstep: bool) -> bool:
    """Only if each element's loads come before its store, in the same program and iteration.

    Unless a tile is worked on `in_lockstep`, they also have to be at the same place in it.
    """
    accesses = list(_accesses(kernel.body, (), ALWAYS))
    loads = [(n, a) for n, a in enumerate(accesses) if a.statement.buffer is source]
    stores = [(n, a) for n, a in enumerate(accesses) if a.statement.buffer is result]
    return all(
        _is_ordered(load, store, kernel.grid, first < second, in_lockstep)
        for first, load in loads
        for second, store in stores
    )


def _accesses(
    statements: Sequence[Statement], loops: tuple[ForLoop, ...], runs: Predicate
) -> Iterator[_Access]:
    for statement in statements:
        if isinstance(statement, ForLoop):
            yield from _accesses(statement.body, (*loops, statement), runs & statement.limit)
        elif isinstance(statement, Load | Store):
            yield _Access(statement, loops, runs & statement.predicate)


def _is_ordered(
    load: _Access, store: _Access, grid: Sequence[Var], is_earlier: bool, in_lockstep: bool
) -> bool:
    together = [*grid, *(loop.variable for loop in load.loops if loop in store.loops)]
    if not in_lockstep:
        is_earlier &= load.statement.tile == store.statement.tile
        together += load.statement.tile
    apart = twins([*together, *store.statement.offset.leaves, *store.runs.leaves])
    gap = load.statement.offset - store.statement.offset.substitute(apart)
    collide = all_zero([gap]) & load.runs & store.runs.substitute(apart)
    is_same_iteration = all_zero([Index.of(variable) - apart[variable] for variable in together])
    return holds(is_same_iteration if is_earlier else NEVER, collide)
