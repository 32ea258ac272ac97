"""Fetches the next row or block of the inputs while a kernel makes its sweeps over this one.

Only the first sweep reads memory, which would be idle in all the others. So the requests for the
next iteration's cache lines are spread over all the sweeps, in proportion to their work.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from fusedsl.ir.index import Index, Var, flatten
from fusedsl.ir.operations import OPERATIONS
from fusedsl.kernel.nodes import Buffer, Compute, ForLoop, Kernel, Prefetch, Statement
from fusedsl.kernel.prefetch import Stream, streams_in, worth_prefetching
from fusedsl.schedule.target import LINE_BYTES, Target

NEAR_BYTES = 16 << 10  # of one iteration's inputs, up to which they fit in the first-level cache
LEAST_SHARE = 1 / 16  # of the work, for a loop to count as a sweep
MOST_REQUESTS = 8  # for one input, in one iteration of a sweep

Sweep = tuple[ForLoop, ...]  # a loop with no loop in it, after those around it


class _Footprint(NamedTuple):
    """The cache lines of an input that an iteration reads: equal runs, evenly spaced."""

    buffer: Buffer
    start: Index
    runs: int
    stride: int  # in elements
    lines_per_run: int

    @property
    def lines(self) -> int:
        return self.runs * self.lines_per_run

    def offset(self, line: Index) -> Index:
        run, place = (
            (line // self.lines_per_run, line % self.lines_per_run)
            if self.runs > 1
            else (Index(), line)
        )
        return self.start + run * self.stride + place * (LINE_BYTES // self.buffer.dtype.itemsize)


def look_ahead(kernel: Kernel, target: Target) -> Kernel:
    return replace(kernel, body=_rewritten(kernel.body, worth_prefetching(kernel, target), target))


def _rewritten(
    statements: Sequence[Statement], large: set[Buffer], target: Target
) -> list[Statement]:
    result = []
    for statement in statements:
        if isinstance(statement, ForLoop):
            if sum(bool(list(_sweeps([s], ()))) for s in _working(statement.body)) > 1:
                statement = _with_requests(statement, _requests(statement, large, target))
            else:
                statement = replace(statement, body=_rewritten(statement.body, large, target))
        result.append(statement)
    return result


def _working(statements: Sequence[Statement]) -> list[Statement]:
    work = [sum(map(_work, _sweeps([statement], ()))) for statement in statements]
    return [s for s, own in zip(statements, work, strict=True) if own > sum(work) * LEAST_SHARE]


def _sweeps(statements: Sequence[Statement], around: Sweep) -> Iterator[Sweep]:
    for loop in (statement for statement in statements if isinstance(statement, ForLoop)):
        yield from list(_sweeps(loop.body, (*around, loop))) or [(*around, loop)]


def _work(sweep: Sweep) -> int:
    each = sum(
        (OPERATIONS[s.operation].cost if isinstance(s, Compute) else 1)
        * math.prod(v.extent for v in s.tile)
        for s in sweep[-1].body
    )
    return each * math.prod(loop.variable.extent for loop in sweep)


def _requests(loop: ForLoop, large: set[Buffer], target: Target) -> dict[ForLoop, list[Prefetch]]:
    streams = [stream for stream in streams_in(loop.body, ()) if stream.load.buffer in large]
    by_buffer = (
        [s for s in streams if s.load.buffer is b]
        for b in dict.fromkeys(s.load.buffer for s in streams)
    )
    footprints = list(
        filter(None, (_footprint(readers, loop.variable, target) for readers in by_buffer))
    )
    nbytes = sum(footprint.lines for footprint in footprints) * LINE_BYTES
    if nbytes > target.fast_memory // 3:
        return {}
    sweeps = list(_sweeps(_working(loop.body), ()))
    works = [_work(sweep) for sweep in sweeps]
    requests: dict[ForLoop, list[Prefetch]] = {sweep[-1]: [] for sweep in sweeps}
    for footprint in footprints:
        ends = [footprint.lines * sum(works[:n]) // sum(works) for n in range(len(works) + 1)]
        for sweep, first, last in zip(sweeps, ends, ends[1:], strict=False):
            extents = [inner.variable.extent for inner in sweep]
            turn = flatten([Index.of(inner.variable) for inner in sweep], extents)
            line = turn * (last - first) // math.prod(extents) + first
            count = min(-(-(last - first) // math.prod(extents)), MOST_REQUESTS)
            offsets = (footprint.offset(line + extra) for extra in range(count))
            requests[sweep[-1]] += [
                Prefetch(footprint.buffer, at, nbytes <= NEAR_BYTES) for at in offsets
            ]
    return requests


def _footprint(readers: Sequence[Stream], variable: Var, target: Target) -> _Footprint | None:
    """Of a later iteration of the loop over `variable`."""
    load, loops = readers[0]
    buffer, inner = load.buffer, [*(loop.variable for loop in loops), *load.tile]
    start = load.offset.substitute(dict.fromkeys(inner, Index()))
    step, run, spaced = load.offset.coefficient(variable), 1, []
    for stride, extent in sorted((load.offset.coefficient(v), v.extent) for v in inner):
        if 0 <= stride <= run:
            run += stride * (extent - 1)
        else:
            spaced.append((extent, stride))
    if step <= 0 or len(spaced) > 1 or not load.offset.is_linear:
        return None
    (runs, stride), shifts = (spaced or [(1, 0)])[0], [0]
    for other, around in readers:
        gap = (
            other.offset.substitute(
                dict.fromkeys([*(x.variable for x in around), *other.tile], Index())
            )
            - start
        )
        shifts += [] if gap.terms else [gap.constant]
    if spaced:  # a stencil's other reads lie a few runs away
        first, last = (round(shift / stride) for shift in (min(shifts), max(shifts)))
        start, runs = start + first * stride, runs + min(abs(last - first), runs)
    else:  # they may be other parts of the row
        run = min(run + max(shifts), max(run, step))
    ahead = -(-target.ahead_bytes // (runs * run * buffer.dtype.itemsize))
    return _Footprint(
        buffer, start + step * ahead, runs, stride, -(-run * buffer.dtype.itemsize // LINE_BYTES)
    )


def _with_requests(loop: ForLoop, requests: dict[ForLoop, list[Prefetch]]) -> ForLoop:
    body = [_with_requests(s, requests) if isinstance(s, ForLoop) else s for s in loop.body]
    return replace(loop, body=[*requests.get(loop, ()), *body])
