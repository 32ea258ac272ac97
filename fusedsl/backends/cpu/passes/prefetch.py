"""Three passes that prefetch: the next row, a matmul's next tiles, and any other stream."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from fusedsl.backends.cpu.passes.microkernel import has_large_tiles
from fusedsl.backends.cpu.strides import contiguous_lanes
from fusedsl.ir.index import Index, Var, position_in
from fusedsl.ir.operations import OPERATIONS
from fusedsl.kernel import nodes
from fusedsl.kernel.accesses import in_context
from fusedsl.kernel.nodes import Buffer, ForLoop, Kernel, Load, Memory, Prefetch, Statement, Store
from fusedsl.kernel.rewiring import map_statements
from fusedsl.kernel.tiles import size_of
from fusedsl.machine.facts import Target

NEAR_BYTES = 16 << 10  # an iteration's inputs go to L1 up to this size: half of the least L1
LEAST_SHARE = 1 / 16  # of an iteration's work, for a loop to count as a pass; a guess
MOST_PREFETCHES = 8  # of one input in one iteration of a pass; a guess
STENCIL_REACH = 8  # rows, or elements of a row, between the loads of one stencil; a guess
# With rows so far apart, a matrix of 113 MB times a vector took a fifth longer with prefetches.
DISTANT_BYTES = 256 << 10

Nest = tuple[ForLoop, ...]  # each loop lies inside the one before it
Prefetches = dict[Statement, list[Prefetch]]  # by the statement that they go before


class _Stream(NamedTuple):
    """A load of contiguous vectors, with the loops around it."""

    load: Load
    loops: Nest


def _large_inputs(kernel: Kernel, target: Target) -> set[Buffer]:
    return {x for x in kernel.inputs if target.ahead_bytes and x.nbytes > target.fast_memory}


def _streams_in(body: Sequence[Statement], wanted: set[Buffer]) -> dict[Buffer, list[_Stream]]:
    streams: dict[Buffer, list[_Stream]] = defaultdict(list)
    for load, (loops, _) in in_context(body):
        if isinstance(load, Load) and load.buffer in wanted and loops:
            is_static = not nodes.dynamic_in([load.offset])
            if is_static and contiguous_lanes(load.offset, load.tile) > 1:
                streams[load.buffer].append(_Stream(load, loops))
    return streams


def _nests_in(statement: Statement) -> list[Nest]:
    """Return each loop in `statement`, itself included, together with the loops around that."""
    return [(*c.loops, loop) for loop, c in in_context([statement]) if isinstance(loop, ForLoop)]


def _iterations_of(nest: Nest) -> int:
    return math.prod(loop.variable.extent for loop in nest)


def _insert(kernel: Kernel, prefetches: Prefetches) -> Kernel:
    if not prefetches:
        return kernel
    return replace(kernel, body=map_statements(kernel.body, lambda s: [*prefetches.get(s, ()), s]))


class _Footprint(NamedTuple):
    """The cache lines of an input that an iteration reads: equal runs, evenly spaced."""

    buffer: Buffer
    start: Index
    runs: int
    stride: int  # in elements
    lines_per_run: int
    line_elements: int

    @property
    def lines(self) -> int:
        return self.runs * self.lines_per_run

    def offset(self, line: Index) -> Index:
        run = line // self.lines_per_run if self.runs > 1 else Index()
        place = line - run * self.lines_per_run
        return self.start + run * self.stride + place * self.line_elements


def prefetch_next_row(kernel: Kernel, target: Target) -> Kernel:
    """Prefetch the next row or block of the inputs during a kernel's passes over this one.

    Only the first pass reads memory, which would be idle in the others. So the next iteration's
    cache lines are spread over all passes, in proportion to their work. For a softmax:

        for row:                         for row:
          for j: max of x[row, j]          for j: prefetch 10% of x[row + 1]; max of x[row, j]
          for j: exp and sum         ->    for j: prefetch the next 60%; exp and sum
          for j: divide                    for j: prefetch the last 30%; divide
    """
    if kernel.is_sequential or has_large_tiles(kernel):  # the passes below serve those
        return kernel
    prefetches: Prefetches = defaultdict(list)
    for loop in _loops_over_rows(kernel.body):
        streams = _streams_in(loop.body, _large_inputs(kernel, target))
        found = (_footprint(readers, loop.variable, target) for readers in streams.values())
        footprints = [footprint for footprint in found if footprint]
        nbytes = sum(footprint.lines for footprint in footprints) * target.line_bytes
        if nbytes <= target.fast_memory // 3:  # beside this row, and its results
            is_near = nbytes <= NEAR_BYTES
            for footprint in footprints:
                for first, offset in _spread(footprint, loop):
                    prefetches[first].append(Prefetch(footprint.buffer, offset, is_near))
    return _insert(kernel, prefetches)


def _loops_over_rows(statements: Sequence[Statement]) -> Iterator[ForLoop]:
    """Find the outermost loops that make several passes in each iteration."""
    for loop in (statement for statement in statements if isinstance(statement, ForLoop)):
        yield from [loop] if len(_passes_of(loop)) > 1 else _loops_over_rows(loop.body)


def _passes_of(loop: ForLoop) -> list[Statement]:
    work = [sum(map(_work, _innermost_nests(statement))) for statement in loop.body]
    return [s for s, own in zip(loop.body, work, strict=True) if own > sum(work) * LEAST_SHARE]


def _innermost_nests(statement: Statement) -> list[Nest]:
    nests = _nests_in(statement)
    return [nest for nest in nests if not any(isinstance(s, ForLoop) for s in nest[-1].body)]


def _work(nest: Nest) -> int:
    def cost(statement: Statement) -> int:
        return OPERATIONS[statement.operation].cost if isinstance(statement, nodes.Compute) else 1

    return sum(cost(s) * size_of(s.tile) for s in nest[-1].body) * _iterations_of(nest)


def _spread(footprint: _Footprint, loop: ForLoop) -> Iterator[tuple[Statement, Index]]:
    """Yield the offsets to prefetch, each with the first statement of the loop that gets it."""
    nests = [nest for statement in _passes_of(loop) for nest in _innermost_nests(statement)]
    works = [_work(nest) for nest in nests]
    ends = [footprint.lines * sum(works[:n]) // sum(works) for n in range(len(works) + 1)]
    for nest, (first, last) in zip(nests, itertools.pairwise(ends), strict=True):
        if (offset := _run_by_run(footprint, range(first, last), nest)) is not None:
            yield nest[-1].body[0], offset
            continue
        progress, iterations = position_in([inner.variable for inner in nest]), _iterations_of(nest)
        line = progress * (last - first) // iterations + first
        for extra in range(min(-(-(last - first) // iterations), MOST_PREFETCHES)):
            yield nest[-1].body[0], footprint.offset(line + extra)


def _run_by_run(footprint: _Footprint, lines: range, nest: Nest) -> Index | None:
    """Give each run of these lines to a few whole rows of `nest`, if that has enough of them.

    The innermost loop then divides only once, which matters beside the few operations of a stencil.
    """
    first, last = (end // footprint.lines_per_run for end in (lines.start, lines.stop))
    *outer, inner = (loop.variable for loop in nest)
    row, rows, runs = position_in(outer), math.prod(x.extent for x in outer), last - first
    if footprint.runs == 1 or not runs:
        return None
    if not (repeats := rows // runs * inner.extent // footprint.lines_per_run):
        return None
    place = (row * runs % rows // runs * inner.extent + Index.of(inner)) // repeats
    run = row * runs // rows + first
    return footprint.start + run * footprint.stride + place * footprint.line_elements


def _start(stream: _Stream) -> Index:
    inner = [*(loop.variable for loop in stream.loops), *stream.load.tile]
    return stream.load.offset.substitute(dict.fromkeys(inner, Index()))


def _footprint(readers: Sequence[_Stream], variable: Var, target: Target) -> _Footprint | None:
    """Find the lines that `readers` load in a later iteration of the loop over `variable`."""
    (load, loops), start = readers[0], _start(readers[0])
    inner = [*(loop.variable for loop in loops), *load.tile]
    step, run, spaced = load.offset.coefficient(variable), 1, []
    for stride, extent in sorted((load.offset.coefficient(v), v.extent) for v in inner):
        if 0 <= stride <= run:
            run += stride * (extent - 1)
        else:
            spaced.append((extent, stride))
    if step <= 0 or len(spaced) > 1 or not load.offset.is_linear:
        return None
    runs, stride = spaced[0] if spaced else (1, 0)
    shifts = [gap.constant for other in readers if not (gap := _start(other) - start).terms]
    if spaced:  # a stencil's other reads lie a few runs away
        first, last = (round(shift / stride) for shift in (min(shifts), max(shifts)))
        start, runs = start + first * stride, runs + min(abs(last - first), runs)
    else:  # they may be other parts of the row
        run = min(run + max(shifts), max(run, step))
    ahead = -(-target.ahead_bytes // (runs * run * load.dtype.itemsize))
    line = target.line_bytes // load.dtype.itemsize
    return _Footprint(load.buffer, start + step * ahead, runs, stride, -(-run // line), line)


class _Tile(NamedTuple):
    buffer: Buffer
    start: Index
    size: int  # in elements; the next iteration's tile starts where this one ends


def prefetch_next_tiles(kernel: Kernel, target: Target) -> Kernel:
    """Prefetch the next iteration's tiles while a loop multiplies those of this one.

    A micro-kernel leaves memory idle, and the light loops between them would otherwise wait for it.

        for j < 32:                                for j < 32:
          for b < 21:                                for b < 21:
            for k < 64:                                for k < 64:
              sum += left[b, k] * right[k]    ->         prefetch strip[8192*j + 8192 + 448*b + 7*k]
          strip[8192*j + ...] = ...                      sum += left[b, k] * right[k]
                                                     strip[8192*j + ...] = ...
    """
    prefetches: Prefetches = defaultdict(list)
    for loop in filter(_is_innermost_over_tiles, _loops_in(kernel.body)):
        tiles, matmuls = _tiles_of(loop, target), _microkernels_in(loop)
        for tile, nests in zip(tiles, itertools.cycle(matmuls), strict=False):
            for place, nest in enumerate(nests):
                prefetches[nest[-1].body[0]].append(_spread_over(nest, tile, place, len(nests)))
    return _insert(kernel, prefetches)


def _loops_in(statements: Sequence[Statement]) -> list[ForLoop]:
    return [statement for statement in nodes.walk(statements) if isinstance(statement, ForLoop)]


def _is_innermost_over_tiles(loop: ForLoop) -> bool:
    """Tell whether `loop` packs tiles, and the loops inside it only run over their vectors."""

    def packs(x: ForLoop) -> bool:
        allocated = (s.buffer for s in x.body if isinstance(s, nodes.Allocate))
        return any(buffer.memory is Memory.PANELS for buffer in allocated)

    return packs(loop) and not any(map(packs, _loops_in(loop.body)))


def _tiles_of(loop: ForLoop, target: Target) -> list[_Tile]:
    """Find the tiles that successive iterations take in a row, if they outgrow the cache."""
    inner = {inside.variable for inside in _loops_in(loop.body)}
    tiles: dict[Buffer, _Tile] = {}
    for access in (s for s in nodes.walk(loop.body) if isinstance(s, Load | Store)):
        within = {v for v in access.offset.leaves if v in inner or isinstance(v, nodes.TileVar)}
        start = access.offset.substitute(dict.fromkeys(within, Index()))
        step, (low, high) = start.coefficient(loop.variable), (access.offset - start).bounds
        is_written_out = isinstance(access, Store) and access.buffer.memory is Memory.GLOBAL
        is_static = not nodes.dynamic_in([access.offset])
        if is_static and not is_written_out and step / 2 < high - low < step:
            tiles.setdefault(access.buffer, _Tile(access.buffer, start, step))
    nbytes = sum(tile.size * tile.buffer.dtype.itemsize for tile in tiles.values())
    return list(tiles.values()) if nbytes * loop.variable.extent > target.fast_memory else []


def _microkernels_in(loop: ForLoop) -> list[list[Nest]]:
    """Return for each matmul the nests of its micro-kernels, but not those of leftover rows."""
    matmuls = [list(filter(_multiplies, _nests_in(statement))) for statement in loop.body]
    longest = max((_iterations_of(nest) for nests in matmuls for nest in nests), default=0)
    main = ([nest for nest in nests if 8 * _iterations_of(nest) > longest] for nests in matmuls)
    return [nests for nests in main if nests]


def _multiplies(nest: Nest) -> bool:
    return any(isinstance(statement, nodes.MultiplyAdd) for statement in nest[-1].body)


def _spread_over(nest: Nest, tile: _Tile, place: int, parts: int) -> Prefetch:
    """Make a prefetch that walks through one part of the tile after `tile` as `nest` runs."""
    progress, length = position_in([loop.variable for loop in nest]), tile.size // parts
    start, step = tile.start + tile.size + place * length, -(-length // _iterations_of(nest))
    return Prefetch(tile.buffer, start + progress * step, is_near=False)


def prefetch_streams(kernel: Kernel, target: Target) -> Kernel:
    """Prefetch the other large inputs, since hardware follows a stream only within a page.

    Each load gets its own prefetch, a fixed distance ahead:

        for i < 4096:                for i < 4096:
          v = x[16*i + t0]     ->      prefetch x[16*i + t0 + 1024]
                                       v = x[16*i + t0]
    """
    served = {s.buffer for s in nodes.walk(kernel.body) if isinstance(s, Prefetch)}
    prefetches: Prefetches = {}
    for buffer, streams in _streams_in(kernel.body, _large_inputs(kernel, target) - served).items():
        for stream in streams:
            if _has_distant_rows(stream.load) or _trails(stream, streams):
                continue
            if ahead := _distance(stream, target.ahead_bytes):
                prefetches[stream.load] = [Prefetch(buffer, stream.load.offset + ahead)]
    return _insert(kernel, prefetches)


def _has_distant_rows(load: Load) -> bool:
    """Tell whether `load` walks several streams at once, which keep memory busy without help."""
    steps = (abs(load.offset.coefficient(variable)) for variable in load.tile)
    return max(steps) * load.dtype.itemsize >= DISTANT_BYTES


def _trails(stream: _Stream, streams: Sequence[_Stream]) -> bool:
    """Tell whether another load in its loop gets to its cache lines first, as in a stencil."""
    offset = stream.load.offset
    steps = [step for loop in stream.loops if (step := offset.coefficient(loop.variable)) > 0]
    gaps = (other.load.offset - offset for other in streams if other.loops[-1] is stream.loops[-1])
    for gap in (gap.constant for gap in gaps if not gap.terms and gap.constant > 0):
        for step in steps:
            rows = round(gap / step)
            if rows <= STENCIL_REACH and abs(gap - rows * step) <= STENCIL_REACH:
                return True
    return False


def _distance(stream: _Stream, ahead_bytes: int) -> int:
    """Return how many elements to look ahead, along the innermost loop that is long enough."""
    load = stream.load
    touched = load.dtype.itemsize * size_of(load.tile)
    for depth, loop in reversed(list(enumerate(stream.loops))):
        step = load.offset.coefficient(loop.variable)
        if step and (touched * loop.variable.extent > 2 * ahead_bytes or not depth):
            return step * -(-ahead_bytes // touched)
        touched *= loop.variable.extent if step else 1
    return 0
