"""Marks stores as non-temporal. Those skip the cache, and so do not read the line they replace."""

import math
from dataclasses import replace

from fusedsl.backends.cpu.strides import contiguous_across, contiguous_lanes, interleaved_with
from fusedsl.ir.index import ALWAYS
from fusedsl.kernel.nodes import Kernel, Load, Statement, Store, walk
from fusedsl.kernel.rewiring import map_statements
from fusedsl.kernel.tiles import vector_of
from fusedsl.machine.facts import Target

LEAST_BYTES = 16  # in x86's narrowest non-temporal vector store


def mark_nontemporal_stores(kernel: Kernel, target: Target, share: float = 1.0) -> Kernel:
    """Mark the stores of results that would leave the cache before anything could read them.

    `share` is this kernel's part of the traffic of all kernels in its launch.
    """
    if target.streaming_bytes is None or kernel.nbytes < (least := target.streaming_bytes * share):
        return kernel
    large = {buffer for buffer in kernel.outputs if buffer.nbytes >= least // 4}
    large -= set(kernel.aliases.values())  # their lines have just been read
    large -= {x.buffer for x in walk(kernel.body) if isinstance(x, Load)}  # and these will be

    def mark(statement: Statement) -> list[Statement]:
        if isinstance(statement, Store) and statement.buffer in large:
            return [replace(statement, streaming=_alignment(statement, target.line_bytes))]
        return [statement]

    return replace(kernel, body=map_statements(kernel.body, mark))


def _alignment(store: Store, line_bytes: int) -> int:
    """Return the alignment of its vectors in bytes, or 0 unless they are whole and aligned."""
    across, offset = contiguous_across(store.offset, store.tile), store.offset
    along = (across,) if across else vector_of(store.tile)
    lanes = across.extent if across else contiguous_lanes(offset, store.tile)
    if not across and (between := interleaved_with(offset, store.tile)):
        along, lanes = (*along, *between), along[0].extent
    others = [offset.constant, *(c for atom, c in offset.terms if atom not in along)]
    nbytes = lanes * store.buffer.dtype.itemsize
    # Strips of a transposed tile lie far apart, so each has to fill a line alone.
    if store.predicate != ALWAYS or nbytes < (line_bytes if across else LEAST_BYTES):
        return 0
    return min(nbytes, line_bytes) if math.gcd(lanes, *others) == lanes else 0
