"""Decides whether a kernel may write an output over an input."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from fusedsl.analysis.relations import all_zero, holds, twins
from fusedsl.ir.index import NEVER, Index, Predicate, Var
from fusedsl.kernel.accesses import Access, accesses_in
from fusedsl.kernel.nodes import Block, Buffer, Kernel, Load, Statement, Store, launches_of, walk
from fusedsl.kernel.tiles import size_of
from fusedsl.machine.facts import Execution, Target


def with_alias(
    kernel: Kernel,
    source: Buffer,
    result: Buffer,
    target: Target,
    as_it_runs: Callable[..., Kernel],
) -> Kernel:
    """Let `result` take over the memory of `source`, or return `kernel` if that may be unsafe.

    `as_it_runs(kernel)` applies those of a back end's passes that reorder loads and stores.
    """
    if source in kernel.aliases or result in kernel.aliases.values():
        return kernel
    if launches_of(kernel):  # a driver has chosen what its phases overwrite
        return kernel
    ordered = replace(kernel, body=_load_first(kernel.body, source, result))
    in_lockstep = target.execution is Execution.VECTOR_LOOPS  # one thread has the whole tile
    if _can_overwrite(as_it_runs(ordered), source, result, in_lockstep):
        return replace(ordered, aliases=kernel.aliases | {source: result})
    return kernel


def joint_aliases(members: Sequence[Kernel]) -> dict[int, int]:
    """Map operands to the results over them, in a launch that has those of each member in turn."""
    aliases: dict[int, int] = {}
    read = written = 0
    for kernel in members:
        aliases |= {read + old: written + new for old, new in kernel.alias_numbers.items()}
        read, written = read + len(kernel.inputs), written + len(kernel.outputs)
    return aliases


def _load_first(body: Sequence[Statement], source: Buffer, result: Buffer) -> list[Statement]:
    """Move the loads of `source` ahead of the stores to `result` in their own block.

    a = y[i]; result[i] = a; b = source[i]    ->    a = y[i]; b = source[i]; result[i] = a
    """
    body = [
        replace(x, body=_load_first(x.body, source, result)) if isinstance(x, Block) else x
        for x in body
    ]
    stores = (n for n, x in enumerate(body) if isinstance(x, Store) and x.buffer is result)
    first = next(stores, len(body))
    late = [x for x in body[first:] if isinstance(x, Load) and x.buffer is source and not x.uses()]
    return [*body[:first], *late, *(x for x in body[first:] if x not in late)]


def _can_overwrite(kernel: Kernel, source: Buffer, result: Buffer, in_lockstep: bool) -> bool:
    """Tell whether each element's loads precede its store, in the same program and iteration.

    Unless a tile is worked on `in_lockstep`, they must be in the same lane too. Nor may a tile
    be larger than the load's: each warp would load again for its share, and none waits for another.
    """
    accesses = accesses_in(kernel.body)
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
