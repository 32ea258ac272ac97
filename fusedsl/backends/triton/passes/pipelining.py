"""Software pipelining in two stages: each iteration loads the next one's tiles before it works.

for i < 8:              next = x[0]
  v = x[i]              for i < 8:
  use(v)          ->      later = x[i + 1] if i < 7
                          use(next)
                          next = later
"""

from collections.abc import Iterator
from dataclasses import replace

from fusedsl.backends.triton.passes.launch import TritonKernel, has_spare_registers, is_plain
from fusedsl.ir.index import ALWAYS, Index, Predicate
from fusedsl.kernel.accesses import is_early_load
from fusedsl.kernel.nodes import Allocate, Buffer, ForLoop, Kernel, Load, Memory, Statement, Store
from fusedsl.kernel.rewiring import rewrite_values
from fusedsl.kernel.tiles import row_major, shape_of
from fusedsl.machine.facts import Target


def pipeline_loads(kernel: TritonKernel, target: Target) -> Kernel:
    """Do by hand what Triton's `num_stages` does only to a loop that has a matmul."""
    if not kernel.may_grow or kernel.aliases:  # a load would overtake a store to the same memory
        return kernel
    pipelined = replace(kernel, body=rewrite_values(kernel.body, _in_two_stages))
    return pipelined if has_spare_registers(pipelined, kernel.warps) else kernel


def _in_two_stages(loop: Statement) -> Iterator[Statement]:
    if not isinstance(loop, ForLoop) or loop.starts() or not all(map(is_plain, loop.body)):
        yield loop
        return
    before: list[Statement] = []
    requests: list[Statement] = []
    handovers: list[Statement] = []

    def early(load: Statement) -> Iterator[Statement]:
        if not is_early_load(load):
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

    work = rewrite_values(loop.body, early)
    yield from before
    yield replace(loop, body=[*requests, *work, *handovers])


def _in_iteration(load: Load, loop: ForLoop, iteration: Index) -> Load:
    at = {loop.variable: iteration}
    runs = loop.limit.substitute(at) & Predicate.within(iteration, loop.variable.extent)
    predicate = load.predicate.substitute(at) & runs
    return replace(load, offset=load.offset.substitute(at), predicate=predicate)
