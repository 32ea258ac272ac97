"""Asks for inputs ahead of their use, so that memory works while the core computes.

Hardware follows a stream only while it is being read, and only to the end of a page. A kernel that
sweeps a row several times would leave memory idle in all sweeps but the first.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from fusedsl.ir.index import Index, Var
from fusedsl.ir.operations import OPERATIONS
from fusedsl.kernel.nodes import (
    Block,
    Buffer,
    Compute,
    ForLoop,
    Kernel,
    Load,
    Prefetch,
    Statement,
    contiguous_lanes,
    walk,
)
from fusedsl.schedule.target import Target

AHEAD_BYTES = 4096
STENCIL_REACH = 8  # rows, or elements of a row


class _Stream(NamedTuple):
    load: Load
    loops: tuple[ForLoop, ...]  # around it, outermost first


def prefetch_inputs(kernel: Kernel, target: Target) -> Kernel:
    large = {buffer for buffer in kernel.inputs if buffer.nbytes > target.fast_memory}
    streams: dict[Buffer, list[_Stream]] = defaultdict(list)
    for stream in _streams(kernel.body, ()):
        if stream.load.buffer in large:
            streams[stream.load.buffer].append(stream)
    prefetches = {}
    for readers in streams.values():
        for stream in readers:
            if not _trails(stream, readers) and (ahead := _distance(stream, readers, target)):
                prefetches[stream.load] = Prefetch(stream.load.buffer, stream.load.offset + ahead)
    return replace(kernel, body=_with_prefetches(kernel.body, prefetches))


def _streams(statements: Sequence[Statement], loops: tuple[ForLoop, ...]) -> Iterator[_Stream]:
    for statement in statements:
        if isinstance(statement, Block):
            inside = (*loops, statement) if isinstance(statement, ForLoop) else loops
            yield from _streams(statement.body, inside)
        elif isinstance(statement, Load) and loops and _is_contiguous(statement):
            yield _Stream(statement, loops)


def _is_contiguous(load: Load) -> bool:
    is_plain = all(isinstance(leaf, Var) for leaf in load.offset.leaves)
    return is_plain and contiguous_lanes(load.offset, load.tile) > 1


def _trails(stream: _Stream, readers: Sequence[_Stream]) -> bool:
    """Whether a neighbour in the same loop gets to its cache lines first, as in a stencil."""
    offset = stream.load.offset
    steps = [step for loop in stream.loops if (step := offset.coefficient(loop.variable)) > 0]
    gaps = (other.load.offset - offset for other in readers if other.loops[-1] is stream.loops[-1])
    return any(
        0 <= turns <= STENCIL_REACH and abs(gap.constant - turns * step) <= STENCIL_REACH
        for gap in gaps
        if not gap.terms and gap.constant > 0
        for step in steps
        for turns in [round(gap.constant / step)]
    )


def _distance(stream: _Stream, readers: Sequence[_Stream], target: Target) -> int:
    """In elements. Zero if another sweep over the same data is a better place to ask from."""
    rivals = [r for r in readers if r.loops[-1] is not stream.loops[-1] and _overlap(stream, r)]
    if any(_rank(rival, readers) > _rank(stream, readers) for rival in rivals):
        return 0
    shared = min((_shared_depth(stream, rival) for rival in rivals), default=len(stream.loops))
    load = stream.load
    touched = load.dtype.itemsize * math.prod(variable.extent for variable in load.tile)
    for depth, loop in reversed(list(enumerate(stream.loops))):
        step = load.offset.coefficient(loop.variable)
        if (
            step
            and depth < shared
            and (touched * loop.variable.extent > 2 * AHEAD_BYTES or not depth)
        ):
            return step * -(-AHEAD_BYTES // touched) if touched <= target.fast_memory // 4 else 0
        touched *= loop.variable.extent if step else 1
    return 0


def _overlap(a: _Stream, b: _Stream) -> bool:
    """Whether two loads read the same elements in one iteration of the loops that they share."""
    shared = dict.fromkeys((x.variable for x in a.loops[: _shared_depth(a, b)]), Index())
    (low, high), (other_low, other_high) = (s.load.offset.substitute(shared).bounds for s in (a, b))
    return bool(shared) and low <= other_high and other_low <= high


def _shared_depth(a: _Stream, b: _Stream) -> int:
    pairs = enumerate(zip(a.loops, b.loops, strict=False))
    return next((depth for depth, (x, y) in pairs if x is not y), min(len(a.loops), len(b.loops)))


def _rank(stream: _Stream, readers: Sequence[_Stream]) -> tuple[bool, float]:
    """Any sweep but the first, which waits for memory as it is; then the slowest."""
    computed = [s for s in walk(stream.loops[-1].body) if isinstance(s, Compute)]
    return stream is not readers[0], sum(OPERATIONS[s.operation].cost for s in computed)


def _with_prefetches(
    statements: Sequence[Statement], prefetches: dict[Load, Prefetch]
) -> list[Statement]:
    result: list[Statement] = []
    for statement in statements:
        if isinstance(statement, Block):
            statement = replace(statement, body=_with_prefetches(statement.body, prefetches))
        elif isinstance(statement, Load) and statement in prefetches:
            result.append(prefetches[statement])
        result.append(statement)
    return result
