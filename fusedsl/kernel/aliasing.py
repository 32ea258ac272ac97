"""Whether a kernel may write an output over an input."""

from collections.abc import Sequence
from dataclasses import replace

from fusedsl.access.relations import all_zero, holds, twins
from fusedsl.ir.index import Index, Var
from fusedsl.ir.predicate import NEVER, Predicate
from fusedsl.kernel.accesses import Access, accesses_of
from fusedsl.kernel.blocking import cut_into_vectors, has_large_tiles
from fusedsl.kernel.nodes import Block, Buffer, Kernel, Load, Statement, Store, walk
from fusedsl.kernel.tiles import size_of
from fusedsl.schedule.target import Target


def with_alias(kernel: Kernel, source: Buffer, result: Buffer, target: Target) -> Kernel:
    """Where that is not proved safe, the result gets memory of its own, and is the same."""
    is_free = source not in kernel.aliases and result not in kernel.aliases.values()
    if not is_free:
        return kernel
    ordered = replace(kernel, body=_loading_first(kernel.body, source, result))
    # Large tiles are not worked on as wholes: each store's loops load again what that store needs.
    is_cut = target.has_scratch and has_large_tiles(kernel)
    as_run = cut_into_vectors(ordered, target) if is_cut else ordered
    if _can_overwrite(as_run, source, result, in_lockstep=target.has_scratch):
        return replace(ordered, aliases=kernel.aliases | {source: result})
    return kernel


def joint_aliases(members: Sequence[Kernel]) -> dict[int, int]:
    """Maps operands to the results over them, in a launch that has those of each member in turn."""
    aliases: dict[int, int] = {}
    read = written = 0
    for kernel in members:
        aliases |= {read + old: written + new for old, new in kernel.alias_numbers.items()}
        read, written = read + len(kernel.inputs), written + len(kernel.outputs)
    return aliases


def _loading_first(body: Sequence[Statement], source: Buffer, result: Buffer) -> list[Statement]:
    """Moves the loads of `source` ahead of the stores to `result` in their own block.

    a = y[i]; result[i] = a; b = source[i]    ->    a = y[i]; b = source[i]; result[i] = a
    """
    body = [
        replace(x, body=_loading_first(x.body, source, result)) if isinstance(x, Block) else x
        for x in body
    ]
    stores = (n for n, x in enumerate(body) if isinstance(x, Store) and x.buffer is result)
    first = next(stores, len(body))
    late = [x for x in body[first:] if isinstance(x, Load) and x.buffer is source and not x.uses()]
    return [*body[:first], *late, *(x for x in body[first:] if x not in late)]


def _can_overwrite(kernel: Kernel, source: Buffer, result: Buffer, in_lockstep: bool) -> bool:
    """Only if each element's loads come before its store, in the same program and iteration.

    Unless a tile is worked on `in_lockstep`, they also have to be at the same place in it. Nor may
    there be a larger tile: for its share of that each warp loads again, and none waits for another.
    """
    accesses = list(accesses_of(kernel.body))
    loads = [(n, a) for n, a in enumerate(accesses) if a.buffer is source]
    stores = [(n, a) for n, a in enumerate(accesses) if a.buffer is result]
    largest = max(size_of(statement.tile) for statement in walk(kernel.body))
    if not in_lockstep and any(size_of(load.tile) < largest for _, load in loads):
        return False
    return all(
        _is_ordered(load, store, kernel.grid, first < second, in_lockstep)
        for first, load in loads
        for second, store in stores
    )


def _is_ordered(
    load: Access, store: Access, grid: Sequence[Var], is_earlier: bool, in_lockstep: bool
) -> bool:
    together = [*grid, *(loop.variable for loop in load.loops if loop in store.loops)]
    if not in_lockstep:
        is_earlier &= load.tile == store.tile
        together += load.tile
    apart = twins([*together, *store.leaves])
    gap = load.offset - store.offset.substitute(apart)
    stores = Predicate(store.where).substitute(apart)
    collide = all_zero([gap]) & Predicate.all_of(load.where) & stores
    is_same_iteration = all_zero([Index.of(variable) - apart[variable] for variable in together])
    return holds(is_same_iteration if is_earlier else NEVER, collide)
