"""What a scheduler decides, and the steps that follow from it."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from fusedsl.access.body import Body
from fusedsl.ir.domain import ParallelType
from fusedsl.schedule.steps import (
    ComputeAt,
    ComputeWith,
    Merge,
    Parallelize,
    Reorder,
    Split,
    Stage,
    Step,
)
from fusedsl.segment.axes import Axis
from fusedsl.segment.segment import Segment


class Lanes(int):
    """A dimension of a tile that lies along a vector."""


Tile = dict[Axis, tuple[int, ...]]  # an axis may give a tile several dimensions, outermost first


@dataclass(frozen=True)
class Tiling:
    scheduler: str
    tiles: dict[Body, Tile]  # alike in all stages on the axes of `spans` and `outer`
    spans: dict[Axis, int]  # for the axes that the grid cuts: the tiles that one program covers
    outer: Sequence[Axis] = ()  # whose serial loops all stages share
    # For some of `outer`: the tiles that one shared iteration covers, in loops of each stage's own.
    blocks: Mapping[Axis, int] = field(default_factory=dict)
    # If set, all the above is about this part of the segment. The other stages compute, in each
    # shared iteration, the window that it reads, in vectors of `window_lanes`.
    anchors: Segment | None = None
    window_lanes: int = 1
    # For an axis of `spans`: how many neighbouring programs start together, ahead of later axes.
    groups: Mapping[Axis, int] = field(default_factory=dict)
    # For contractions: the axes whose loops follow `outer`, shared by the stages that have them,
    # and the order of the dimensions of tiles, in which each axis has one place in every stage.
    streams: Sequence[Axis] = ()
    matrix_axes: Sequence[Axis] = ()

    def tile_count(self, stage: Body, axis: Axis) -> int:
        return tile_count(axis, self.tiles[stage])

    def serial_count(self, stage: Body, axis: Axis) -> int:
        return self.spans.get(axis, self.tile_count(stage, axis))

    @property
    def cut_axes(self) -> list[Axis]:
        stage = next(iter(self.tiles))
        return [axis for axis, span in self.spans.items() if span < self.tile_count(stage, axis)]

    @property
    def programs(self) -> int:
        stage = next(iter(self.tiles))
        return math.prod(-(-self.tile_count(stage, a) // span) for a, span in self.spans.items())


def tile_count(axis: Axis, tile: Tile) -> int:
    return -(-axis.extent // math.prod(tile.get(axis, ())))


class _Band(IntEnum):
    """The parts of a nest, outermost first."""

    GRID = 0
    GROUP = 1
    OUTER = 2
    STREAM = 3
    INNER = 4
    UNIT = 5
    TILE = 6
    VECTOR = 7


class _Loop(NamedTuple):
    band: _Band
    axis: int  # its place among the axes
    level: int  # among the loops of its axis
    extent: int


def steps_of(tiling: Tiling, whole: Segment, longest_chain: int) -> list[Step]:
    segment = tiling.anchors or whole
    steps: list[Step] = []
    leaders: dict[Hashable, str] = {}
    first, passes = segment.stages[0].tensor.name, segment.passes_along(tiling.streams)
    for stage in segment.stages:
        nest, name = _Nest(stage, longest_chain), stage.tensor.name
        loops = nest.shape(tiling, segment)
        steps += nest.steps
        shared = sum(loop.band <= _Band.OUTER for loop in loops)
        if tiling.matrix_axes:
            is_streamed = any(loop.band is _Band.STREAM for loop in loops)
            sweep: Hashable = passes[stage] if is_streamed else None
            deepest = _Band.STREAM
        else:
            sweep, deepest = segment.sweeps[stage], _Band.INNER
        if (leader := leaders.setdefault(sweep, name)) != name:
            steps.append(ComputeWith(name, leader, sum(x.band <= deepest for x in loops)))
        elif name != first:
            steps.append(ComputeWith(name, first, shared))
    for stage in whole.stages:
        if stage not in tiling.tiles:
            steps += _vectorized(stage, tiling.window_lanes)
            steps.append(ComputeAt(stage.tensor.name, first, shared))
    return steps


def _vectorized(stage: Body, lanes: int) -> list[Step]:
    name, axes = stage.tensor.name, range(len(stage.variables))
    order = tuple(sorted(axes, key=lambda axis: stage.variables[axis].extent > 1))
    if not order:
        return []
    lanes = min(lanes, 1 << (stage.variables[order[-1]].extent - 1).bit_length())
    vector = Parallelize(name, len(order), ParallelType.VECTORIZE.value)
    return [Reorder(name, order), Split(name, len(order) - 1, lanes), vector]


def _loops_of(
    axis: Axis, stage: Body, tiling: Tiling, segment: Segment, longest_chain: int
) -> Iterator[tuple[_Band, int]]:
    """Outermost first. The extent of the first is whatever the others leave."""
    total, count = tiling.tile_count(stage, axis), tiling.serial_count(stage, axis)
    tile, block = tiling.tiles[stage].get(axis, ()), tiling.blocks.get(axis, 1)
    band = _Band.OUTER if axis in tiling.outer else _Band.INNER
    band = _Band.STREAM if axis in tiling.streams else band
    is_chained = axis in segment.reduced and not tiling.matrix_axes  # a tile sums many terms
    if count < total:
        yield _Band.GRID, -(-total // (count * tiling.groups.get(axis, 1)))
        if axis in tiling.groups:
            yield _Band.GROUP, tiling.groups[axis]
    elif count == 1 and math.prod(tile) != axis.extent:
        yield band, 1
    for level, extent in ((band, -(-count // block)), (_Band.INNER, min(block, count))):
        if extent > 1:
            chains = _chains(extent, longest_chain) if is_chained else [extent]
            yield from ((level, n) for n in chains)
    yield from ((_Band.VECTOR if isinstance(n, Lanes) else _Band.TILE, int(n)) for n in tile)


def _place(axis: Axis, band: _Band, tiling: Tiling, segment: Segment) -> int:
    if not tiling.matrix_axes:
        return segment.axes.index(axis)
    order = tiling.matrix_axes if band is _Band.TILE else [*tiling.outer, *segment.axes]
    return order.index(axis)


def _chains(count: int, longest: int) -> list[int]:
    if count <= longest:
        return [count]
    return [*_chains(-(-count // (longest // 2)), longest), longest // 2]


class _Nest:
    """Writes the steps of one stage, keeping a label on each of its loops."""

    def __init__(self, stage: Body, longest_chain: int) -> None:
        self.longest_chain = longest_chain
        self.stage, self.name = stage, stage.tensor.name
        self.labels: list[Hashable] = list(stage.variables)
        self.steps: list[Step] = [Stage(self.name)]

    def shape(self, tiling: Tiling, segment: Segment) -> list[_Loop]:
        stage, axes = self.stage, segment.axes_of(self.stage)
        for variable in stage.variables:
            digits = segment.digits.of[variable]
            self._split(variable, digits, [digit.extent for digit in digits])
        units = [variable for variable in stage.variables if variable.extent == 1]
        self._reorder([*(digit for axis in axes for digit in axis.digits[stage]), *units])
        loops = [_Loop(_Band.UNIT, 0, level, 1) for level in range(len(units))]
        self.labels[len(self.labels) - len(units) :] = loops
        for axis in axes:
            self._merge(axis.digits[stage], axis)
            found = enumerate(_loops_of(axis, stage, tiling, segment, self.longest_chain))
            own = [_Loop(b, _place(axis, b, tiling, segment), level, n) for level, (b, n) in found]
            self._split(axis, own, [loop.extent for loop in own])
            loops += own
        loops += self._placeholders(tiling.matrix_axes, axes)
        loops.sort()
        self._reorder(loops)
        kinds = {
            _Band.GRID: ParallelType.GRID,
            _Band.GROUP: ParallelType.GRID,
            _Band.TILE: ParallelType.TILE,
            _Band.VECTOR: ParallelType.VECTORIZE,
        }
        self.steps += [
            Parallelize(self.name, i, kinds[x.band].value)
            for i, x in enumerate(loops)
            if x.band in kinds
        ]
        return loops

    def _placeholders(self, matrix_axes: Sequence[Axis], own: Sequence[Axis]) -> list[_Loop]:
        """Dimensions of length one, so that equal tiles of two stages are the same values."""
        first = next((n for n, axis in enumerate(matrix_axes) if axis in own), len(matrix_axes))
        missing = [n for n, axis in enumerate(matrix_axes) if n > first and axis not in own]
        units = [_Loop(_Band.TILE, place, 0, 1) for place in missing]
        for unit in units:
            self._split(self.labels[0], [self.labels[0], unit], [0, 1])
        return units

    def _split(self, label: Hashable, parts: Sequence[Hashable], extents: Sequence[int]) -> None:
        place = self.labels.index(label)
        self.steps += [Split(self.name, place, extent) for extent in reversed(extents[1:])]
        self.labels[place : place + 1] = parts

    def _merge(self, parts: Sequence[Hashable], label: Hashable) -> None:
        place = self.labels.index(parts[0])
        self.steps += [Merge(self.name, place)] * (len(parts) - 1)
        self.labels[place : place + len(parts)] = [label]

    def _reorder(self, labels: Sequence[Hashable]) -> None:
        if list(labels) != self.labels:
            self.steps.append(Reorder(self.name, tuple(map(self.labels.index, labels))))
            self.labels = list(labels)
