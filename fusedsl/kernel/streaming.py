"""Marks the stores that should skip the cache, which spares memory a read of what they replace."""

import math
from collections.abc import Sequence
from dataclasses import replace

from fusedsl.ir.predicate import ALWAYS
from fusedsl.kernel.nodes import (
    Block,
    Buffer,
    Kernel,
    Statement,
    Store,
    contiguous_across,
    contiguous_lanes,
    interleaved_with,
    vector_of,
)
from fusedsl.schedule.target import LINE_BYTES, Target

LEAST_BYTES = 16


def stream_stores(kernel: Kernel, target: Target, share: float = 1.0) -> Kernel:
    """Only where the results would be gone from the cache before anything could read them.

    `share` is this kernel's, of the traffic of all that run together.
    """
    if target.streaming_bytes is None or kernel.nbytes < (least := target.streaming_bytes * share):
        return kernel
    large = {buffer for buffer in kernel.outputs if buffer.nbytes >= least // 4}
    return replace(kernel, body=_marked(kernel.body, large - set(kernel.aliases.values())))


def _marked(statements: Sequence[Statement], large: set[Buffer]) -> list[Statement]:
    marked: list[Statement] = []
    for statement in statements:
        if isinstance(statement, Block):
            statement = replace(statement, body=_marked(statement.body, large))
        elif isinstance(statement, Store) and statement.buffer in large:
            statement = replace(statement, streaming=_alignment(statement))
        marked.append(statement)
    return marked


def _alignment(store: Store) -> int:
    """Of its vectors, in bytes. Zero if they are not whole and aligned, and so cannot stream."""
    across, offset = contiguous_across(store.offset, store.tile), store.offset
    along = (across,) if across else vector_of(store.tile)
    lanes = across.extent if across else contiguous_lanes(offset, store.tile)
    if not across and (between := interleaved_with(offset, store.tile)):
        along, lanes = (*along, *between), along[0].extent
    others = [offset.constant, *(c for atom, c in offset.terms if atom not in along)]
    nbytes = lanes * store.buffer.dtype.itemsize
    # Strips of a transposed tile lie far apart, so each has to fill a line alone.
    if store.predicate != ALWAYS or nbytes < (LINE_BYTES if across else LEAST_BYTES):
        return 0
    return min(nbytes, LINE_BYTES) if math.gcd(lanes, *others) == lanes else 0
