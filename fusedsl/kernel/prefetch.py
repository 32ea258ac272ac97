"""Asks for inputs ahead of their use, so that memory works while the core computes.

Hardware follows a stream only to the end of a page.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from fusedsl.ir.index import Var
from fusedsl.kernel.nodes import (
    Block,
    Buffer,
    ForLoop,
    Kernel,
    Load,
    Prefetch,
    Statement,
    contiguous_lanes,
    walk,
)
from fusedsl.schedule.target import Target

STENCIL_REACH = 8  # rows, or elements of a row


class Stream(NamedTuple):
    load: Load
    loops: tuple[ForLoop, ...]  # around it, outermost first


def prefetch_inputs(kernel: Kernel, target: Target) -> Kernel:
    large = worth_prefetching(kernel, target)
    large -= {s.buffer for s in walk(kernel.body) if isinstance(s, Prefetch)}
    streams: dict[Buffer, list[Stream]] = defaultdict(list)
    for stream in streams_in(kernel.body, ()):
        if stream.load.buffer in large:
            streams[stream.load.buffer].append(stream)
    prefetches = {}
    for readers in streams.values():
        for stream in readers:
            if not _trails(stream, readers) and (ahead := _distance(stream, target.ahead_bytes)):
                prefetches[stream.load] = Prefetch(stream.load.buffer, stream.load.offset + ahead)
    return replace(kernel, body=_with_prefetches(kernel.body, prefetches))


def worth_prefetching(kernel: Kernel, target: Target) -> set[Buffer]:
    return {x for x in kernel.inputs if target.ahead_bytes and x.nbytes > target.fast_memory}


def streams_in(statements: Sequence[Statement], loops: tuple[ForLoop, ...]) -> Iterator[Stream]:
    for statement in statements:
        if isinstance(statement, Block):
            inside = (*loops, statement) if isinstance(statement, ForLoop) else loops
            yield from streams_in(statement.body, inside)
        elif isinstance(statement, Load) and loops and _is_contiguous(statement):
            yield Stream(statement, loops)


def _is_contiguous(load: Load) -> bool:
    is_plain = all(isinstance(leaf, Var) for leaf in load.offset.leaves)
    return is_plain and contiguous_lanes(load.offset, load.tile) > 1


def _trails(stream: Stream, readers: Sequence[Stream]) -> bool:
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


def _distance(stream: Stream, ahead_bytes: int) -> int:
    """In elements, along the innermost loop that is long enough to look ahead in."""
    load = stream.load
    touched = load.dtype.itemsize * math.prod(variable.extent for variable in load.tile)
    for depth, loop in reversed(list(enumerate(stream.loops))):
        step = load.offset.coefficient(loop.variable)
        if step and (touched * loop.variable.extent > 2 * ahead_bytes or not depth):
            return step * -(-ahead_bytes // touched)
        touched *= loop.variable.extent if step else 1
    return 0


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
