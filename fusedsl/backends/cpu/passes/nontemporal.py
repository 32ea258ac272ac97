"""Marks stores as non-temporal. Those skip the cache, and so do not read the line they replace."""

import math
from collections.abc import Iterator
from dataclasses import replace

from fusedsl.backends.cpu.scratch import ALIGNMENT
from fusedsl.backends.cpu.strides import contiguous_across, contiguous_lanes, interleaved_with
from fusedsl.ir.index import ALWAYS
from fusedsl.kernel.accesses import alignment, spans_of
from fusedsl.kernel.nodes import (
    Buffer,
    Kernel,
    Launch,
    Load,
    Memory,
    Place,
    Statement,
    Store,
    launches_of,
    walk,
)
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


def unmark_misaligned_phases(kernel: Kernel, target: Target) -> Kernel:
    """Take the marks off a phase's stores if their result may start inside a line, as a row may."""

    def rule(statement: Statement) -> list[Statement]:
        if not isinstance(statement, Launch) or not (results := _misaligned(statement)):
            return [statement]
        return [replace(statement, kernel=_unmarked(statement.kernel, results))]

    is_needed = any(map(_misaligned, launches_of(kernel)))
    return replace(kernel, body=map_statements(kernel.body, rule)) if is_needed else kernel


def _misaligned(launch: Launch) -> set[Buffer]:
    return {x for x in streamed_outputs(launch.kernel) if not _is_aligned(launch.place_of[x])}


def _is_aligned(place: Place) -> bool:
    starts = (alignment(span.offset) * span.buffer.dtype.itemsize for span, _ in spans_of(place))
    return all(start % ALIGNMENT == 0 for start in starts)


def _unmarked(kernel: Kernel, results: set[Buffer]) -> Kernel:
    def rule(statement: Statement) -> list[Statement]:
        if isinstance(statement, Store) and statement.buffer in results:
            return [replace(statement, streaming=0)]
        if isinstance(statement, Launch):
            places = statement.place_of.items()
            inner = {x for x, place in places if not results.isdisjoint(_buffers_in(place))}
            return [replace(statement, kernel=_unmarked(statement.kernel, inner))]
        return [statement]

    return replace(kernel, body=map_statements(kernel.body, rule))


def _buffers_in(place: Place) -> list[Buffer]:
    return [span.buffer for span, _ in spans_of(place)]


def streamed_outputs(kernel: Kernel) -> set[Buffer]:
    """Find the outputs that it, or one of its phases, writes with non-temporal stores."""
    found = {x.buffer for x in walk(kernel.body) if isinstance(x, Store) and x.streaming}
    for launch in launches_of(kernel):
        places = (launch.place_of[result] for result in streamed_outputs(launch.kernel))
        found.update(buffer for place in places for buffer in _buffers_in(place))
    return {buffer for buffer in found if buffer.memory is Memory.GLOBAL}


def misaligned_phases(kernel: Kernel) -> Iterator[str]:
    """Prove that each result that a phase streams starts at a cache line."""
    for launch in launches_of(kernel):
        for result in _misaligned(launch):
            yield f"a phase streams {result.name} to a place that may be misaligned"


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
