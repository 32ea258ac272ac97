"""The one test of whether a producer's loop nest and a consumer's may share loops.

The segmenter, `compute_at` and `MapFusion` each describe the loops that they have in mind, and ask
`why_not_share`. With the producer `p[i] = sum(x[i, k] over k)` and one loop in common:

    y[a, b] = x[a, b] / p[a]     a with i: legal, as each iteration reads what it has just written
                                 b with k: the loop carries the reduction, so p is not ready
    y[a] = p[a + 1] - p[a]       a with i: iteration a reads what iteration a + 1 will write

A hazard arises where a result takes over the memory of an input. In `x[:] = flip(x) + 1` the last
iteration reads an element that the first may have overwritten.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import product
from typing import NamedTuple

from fusedsl.analysis.body import Body, Read
from fusedsl.analysis.relations import all_zero, never_equal, proves
from fusedsl.errors import Refusal
from fusedsl.ir.index import ALWAYS, Index, Predicate, position_in
from fusedsl.ir.tensor import TensorView

Aliases = Mapping[Body, TensorView | None]  # the input that the user wants each nest to overwrite


class SharedLoop(NamedTuple):
    """A loop that would lie around both nests."""

    iteration: Index  # that the consumer is in
    writer_of: Callable[[Read], Index]  # the iteration in which the producer writes what is read
    is_reduced: bool = False  # by the producer


def why_not_share(
    producer: Body,
    consumer: Body,
    loops: Sequence[SharedLoop] = (),
    where: Predicate = ALWAYS,
    aliases: Aliases | None = None,
) -> Refusal | None:
    """Return why the two nests cannot be in one kernel and share `loops`, or None if they can.

    Only the consumer's iterations at which `where` holds count: the others are masked.
    Raises LimitError if isl gives up.
    """
    reads = [read for tensor in producer.tensors for read in consumer.reads_of(tensor)]
    for depth, loop in enumerate(loops):
        if loop.is_reduced:
            return Refusal(f"loop {depth} carries the producer's reduction")
        for written_in in map(loop.writer_of, reads):
            if not _is_same_iteration(written_in, loop.iteration, where):
                is_reread = _span(written_in) < _span(loop.iteration)
                return Refusal(
                    f"{'ambiguous write' if is_reread else 'carried dependence'}: iteration "
                    f"{loop.iteration} of loop {depth} reads what the producer writes in "
                    f"iteration {written_in}"
                )
    return _first_hazard([(producer, consumer), (consumer, producer)], aliases or {})


def _is_same_iteration(a: Index, b: Index, where: Predicate) -> bool:
    return a == b or proves(all_zero([a - b]), where)


def _span(index: Index) -> int:
    low, high = index.bounds
    return high - low


def hazard(stages: Sequence[Body]) -> Refusal | None:
    """Return why the nests cannot be one kernel, whose iterations run in any order, or None."""
    writers = [stage for stage in stages if stage.overwritten is not None]
    return _first_hazard(product(writers, stages), {})


def _first_hazard(pairs: Iterable[tuple[Body, Body]], aliases: Aliases) -> Refusal | None:
    refusals = (hazard_between(writer, other, aliases) for writer, other in pairs)
    return next((refusal for refusal in refusals if refusal is not None), None)


def hazard_between(writer: Body, other: Body, aliases: Aliases) -> Refusal | None:
    """Return the harm that `writer` may do to `other`, which may be itself, by overwriting."""
    if (array := aliases.get(writer, writer.overwritten)) is None:
        return None
    theirs = aliases.get(other, other.overwritten)
    if other is not writer and (theirs is array or theirs is writer.tensor):
        return Refusal(f"write after write: two updates share the memory of {array.name}")
    if writer.overwritten is not None and other.reads_of(writer.tensor):
        return Refusal(f"{writer.tensor.name} is read, and its nest writes only part of it")
    if any(_may_see_new_values(read, other, writer) for read in other.reads_of(array)):
        return Refusal(f"write after read: {array.name} is read where it is overwritten")
    return None


def _may_see_new_values(read: Read, reader: Body, writer: Body) -> bool:
    if reader is writer and read.coordinates == writer.element:
        return False  # each iteration reads its own element, and before it writes it
    return not never_equal(read.coordinates, writer.element)


def prevents_overwriting(stages: Sequence[Body], sources: Mapping[TensorView, TensorView]) -> bool:
    """Return whether a nest could overwrite the source of its result alone, but not among `stages`.

    In `v += f(roll(x))` and `x += v`, the nest of `v` needs the old neighbours of each element.
    """
    for position, writer in enumerate(stages):
        source = sources.get(writer.tensor)
        if source is None or not writer.reads_of(source) or _reads_elsewhere(writer, source):
            continue
        if any(_reads_elsewhere(stage, source) for stage in stages[:position]):
            return True
    return False


def _reads_elsewhere(stage: Body, array: TensorView) -> bool:
    own = position_in(stage.variables)
    return any(read.offset != own for read in stage.reads_of(array))
