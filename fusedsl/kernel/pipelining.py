"""Loops in two stages: each iteration asks for the next one's tiles before it works on its own."""

from collections.abc import Iterator
from dataclasses import replace

from fusedsl.ir.index import Index
from fusedsl.ir.predicate import ALWAYS, Predicate
from fusedsl.kernel.nodes import Allocate, Buffer, ForLoop, Kernel, Load, Memory, Statement, Store
from fusedsl.kernel.rewiring import rewritten
from fusedsl.kernel.tiles import is_plain, row_major, shape_of


def load_ahead(kernel: Kernel) -> Kernel:
    if kernel.aliases:  # a load would overtake a store to the same memory
        return kernel
    return replace(kernel, body=rewritten(kernel.body, _in_two_stages))


def _in_two_stages(loop: Statement) -> Iterator[Statement]:
    if not isinstance(loop, ForLoop) or not _is_simple(loop):
        yield loop
        return
    before: list[Statement] = []

    def early(load: Statement) -> Iterator[Statement]:
        if not isinstance(load, Load) or load.buffer.memory is not Memory.GLOBAL or load.uses():
            yield load
            return
        name, place = f"{load.buffer.name}_next", row_major(load.tile)
        waiting = Buffer(name, load.dtype, shape_of(load.tile), Memory.ACCUMULATOR)
        first = _in_iteration(load, loop, Index())
        before.extend([Allocate(waiting), first, Store(waiting, place, ALWAYS, first)])
        later = _in_iteration(load, loop, Index.of(loop.variable) + 1)
        requests.append(later)
        handovers.append(Store(waiting, place, ALWAYS, later))
        yield Load(load.dtype, waiting, place, ALWAYS)

    requests: list[Statement] = []
    handovers: list[Statement] = []
    work = rewritten(loop.body, early)
    yield from before
    yield replace(loop, body=[*requests, *work, *handovers])


def _is_simple(loop: ForLoop) -> bool:
    starts_at_zero = all(margin.coefficient(loop.variable) <= 0 for margin in loop.limit.margins)
    return starts_at_zero and all(map(is_plain, loop.body))


def _in_iteration(load: Load, loop: ForLoop, iteration: Index) -> Load:
    at = {loop.variable: iteration}
    runs = loop.limit.substitute(at) & Predicate.within(iteration, loop.variable.extent)
    return replace(
        load, offset=load.offset.substitute(at), predicate=load.predicate.substitute(at) & runs
    )
