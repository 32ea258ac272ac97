"""What can go wrong when a result takes over the memory of an input."""

from collections.abc import Mapping, Sequence

from fusedsl.access.body import Body, Read
from fusedsl.access.relations import never_equal
from fusedsl.errors import Refusal
from fusedsl.ir.index import Index, flatten
from fusedsl.ir.tensor import TensorView


def hazard(stages: Sequence[Body]) -> Refusal | None:
    """Why the nests cannot be one kernel, whose iterations run in any order."""
    for writer in stages:
        if (array := writer.overwritten) is None:
            continue
        for stage in stages:
            if stage is not writer and (
                stage.overwritten is array or stage.overwritten is writer.tensor
            ):
                return Refusal(f"write after write: two updates share the memory of {array.name}")
            if stage.reads_of(writer.tensor):
                return Refusal(f"{writer.tensor.name} is read, and its nest writes only part of it")
            if any(may_see_new_values(read, stage, writer) for read in stage.reads_of(array)):
                return Refusal(f"write after read: {array.name} is read where it is overwritten")
    return None


def may_see_new_values(read: Read, reader: Body, writer: Body) -> bool:
    if reader is writer and read.coordinates == writer.element:
        return False  # each iteration reads its own element, and before it writes it
    return not never_equal(read.coordinates, writer.element)


def prevents_overwriting(stages: Sequence[Body], sources: Mapping[TensorView, TensorView]) -> bool:
    """Tells whether a nest could write over the source of its result alone, but not among `stages`.

    In `v += f(roll(x))` and `x += v`, the nest of `v` needs the old neighbours of each element.
    """
    for place, writer in enumerate(stages):
        source = sources.get(writer.tensor)
        if source is None or not writer.reads_of(source) or _reads_elsewhere(writer, source):
            continue
        if any(_reads_elsewhere(stage, source) for stage in stages[:place]):
            return True
    return False


def _reads_elsewhere(stage: Body, array: TensorView) -> bool:
    own = flatten(tuple(map(Index.of, stage.variables)), [v.extent for v in stage.variables])
    return any(read.offset != own for read in stage.reads_of(array))
