"""One program of a loop's kernel: its blocks of the independent axes, and changes of layout."""

import math
from collections.abc import Callable, Sequence

from fusedsl.ir.fusion import Expr
from fusedsl.ir.index import ALWAYS, Coordinates, Index, Predicate, Var, unflatten
from fusedsl.ir.nodes import ReductionOp
from fusedsl.ir.tensor import TensorView
from fusedsl.kernel.builder import Builder
from fusedsl.kernel.nodes import Tile, TileVar, Value, tile_of
from fusedsl.kernel.sequential.arrays import Array, vectors_last
from fusedsl.kernel.sequential.spans import Span, visit
from fusedsl.loops.independence import IndependentAxis
from fusedsl.loops.plan import LoopPlan, Spread, vector_axis
from fusedsl.machine.facts import Execution, Target

_MOST_INTERLEAVED = 8  # elements between two lanes. A square of vectors is quicker for more.


class LoopProgram:
    def __init__(
        self, builder: Builder, plan: LoopPlan, target: Target, numbers: Sequence[Index]
    ) -> None:
        """`numbers` says which block it has, for each of the plan's spreads."""
        self.builder, self.lanes, self.target = builder, plan.lanes, target
        pairs = zip(plan.spreads, numbers, strict=True)
        self.blocks = {spread.axis: self._span_of(spread, number) for spread, number in pairs}
        self.most_vectors = plan.most_vectors
        self.has_one_thread = target.execution is Execution.VECTOR_LOOPS
        self.steps: dict[Var, int] = {}  # the level of each scan that is open
        self.loop_level = builder.level  # of the innermost loop of the user's that is open

    def _span_of(self, spread: Spread, number: Index) -> Span:
        lanes = min(self.lanes, spread.block)
        tile = [TileVar.at(0, lanes, is_vector=True), TileVar.at(1, spread.block // lanes)]
        own = Tile(v for v in tile if v.extent > 1 and spread.is_in_lanes)
        return Span(number * spread.block, spread.block, spread.axis.extent, own)

    def spans_of(self, tensor: TensorView) -> list[Span]:
        """Return this program's part of a tensor. Only an axis in lanes has a tile."""
        return self.spans(tensor.sizes, lambda axis: axis.split.get(tensor))

    def spans_under(self, expr: Expr) -> list[Span]:
        """Return this program's part of the axes that an expression runs over."""
        shape = expr.inputs[0].sizes if isinstance(expr, ReductionOp) else expr.output.sizes
        return self.spans(shape, lambda axis: axis.position_in(expr))

    def spans(
        self, shape: Sequence[int], position_of: Callable[[IndependentAxis], int | None]
    ) -> list[Span]:
        cut = {position_of(axis): span for axis, span in self.blocks.items()}
        return [cut.get(at) or Span.whole(extent) for at, extent in enumerate(shape)]

    def along(self, spans: Sequence[Span], axis: int | None) -> list[Span]:
        """Put vectors along `axis`, unless they lie along another already."""
        if axis is None or not self.has_one_thread or any(span.tile for span in spans):
            return list(spans)
        return [x.in_vectors(self.lanes) if at == axis else x for at, x in enumerate(spans)]

    def usual_layout(self, spans: Sequence[Span]) -> list[Span]:
        return self.along(spans, vector_axis([span.extent for span in spans], self.lanes))

    def allocate(self, tensor: TensorView, spans: Sequence[Span] | None = None) -> Array:
        part = self.spans_of(tensor)
        spans = self.usual_layout(part) if spans is None else spans
        return Array.allocate(self.builder, tensor.name, tensor.dtype, spans, part)

    def load(self, array: Array, at: Coordinates) -> Value:
        """Load from `array`, or from a copy in which the vector is contiguous, if that pays."""
        axes = [n for n, index in enumerate(at) if self.has_one_thread and _has_vector(index)]
        if len(axes) == 1 and array.strides[axes[0]] != 1 and _is_run(at[axes[0]]):
            array = self._repacked(array, at, axes[0])
        return array.load(self.builder, at)

    def may_repack(self, array: Array, spans: Sequence[Span] | None = None) -> bool:
        """Tell whether a copy of this part of `array` would be read often, and stay in cache."""
        size = math.prod(span.extent for span in spans or array.spans)
        is_reread = array.level < self.loop_level
        return is_reread and 2 * size * array.buffer.dtype.itemsize <= self.target.fast_memory

    def _repacked(self, array: Array, at: Coordinates, axis: int) -> Array:
        """Copy what this program and this step need of `array`, in the outermost block that can."""
        spans, level = list(array.spans), array.level
        for position, index in enumerate(at if array.is_global else ()):
            spans[position] = self._block_around(index, spans[position])
        for position, index in enumerate(at[:axis]):
            if not index.terms or not index.leaves <= self.steps.keys():
                break
            spans[position] = spans[position]._replace(start=index, extent=1, tile=Tile())
            level = max([level, *(n for step, n in self.steps.items() if step in index.leaves)])
        is_in_lanes = array.is_global and bool(spans[axis].tile)
        if not is_in_lanes:
            if any(span.tile for span in self.blocks.values()) or not self.may_repack(array, spans):
                return array
            spans = self.along([span._replace(tile=Tile()) for span in spans], axis)
        if (key := tuple(spans)) not in array.repacked:
            with self.builder.outside(level):
                name, dtype = array.buffer.name, array.buffer.dtype
                copy = Array.allocate(self.builder, name, dtype, spans, spans)
                self.transpose(lambda at: array.load(self.builder, at), copy, spans, array)
            array.repacked[key] = copy
        return array.repacked[key]

    def _block_around(self, index: Index, whole: Span) -> Span:
        """Return the block that holds `index`, which a slice may have shifted, or else `whole`."""
        for block in self.blocks.values():
            shift = index.constant if block.tile else 0
            inside = index - block.start - shift
            is_own = inside == block.at(0) - block.start if block.tile else not _has_vector(inside)
            if is_own and Predicate.within(inside, block.extent) == ALWAYS:
                return block._replace(start=block.start + shift, end=whole.end)
        return whole

    def transpose(
        self,
        read: Callable[[Coordinates], Value],
        into: Array,
        spans: Sequence[Span],
        strided: Array,
    ) -> None:
        """Copy elements in squares, since `strided`, which is one end, lies across the vectors.

        The last axes of an array in memory count as one, so that a square holds whole matrices.
        """
        vectors = vectors_last(spans)[-1]
        long = (axis for axis, span in enumerate(spans) if span.extent > 1 and axis != vectors)
        first = last = min(long, key=strided.strides.__getitem__, default=None)
        if last is None or first is None or strided.strides[last] != 1:
            return self._copy(read, into, spans)
        is_whole = [strided.is_global and x == Span.whole(x.end) for x in spans]
        while first > vectors + 1 and is_whole[first] and is_whole[first - 1]:
            first -= 1
        shape = [span.extent for span in spans[first : last + 1]]
        run = Span.whole(math.prod(shape)) if first < last else spans[last]
        [lanes] = (v.extent for v in spans[vectors].tile if v.is_vector)
        is_packed = run.extent == strided.strides[vectors] <= _MOST_INTERLEAVED
        is_packed &= spans[vectors].end % spans[vectors].width == 0
        run = run._replace(tile=Tile([TileVar.at(2, run.extent if is_packed else lanes)]))
        joined = [*spans[:first], run, *spans[last + 1 :]]
        for [at] in visit(self.builder, joined, [1] * len(joined), range(len(joined))):
            inner = unflatten(at[first], shape) if first < last else at[first : first + 1]
            point = (*at[:first], *inner, *at[first + 1 :])
            into.store_part(self.builder, point, read(point), into.may_write(joined, at))

    def _copy(
        self, read: Callable[[Coordinates], Value], into: Array, spans: Sequence[Span]
    ) -> None:
        for points in visit(self.builder, spans, [1] * len(spans), vectors_last(spans)):
            into.store(self.builder, spans, {at: read(at) for at in points})


def _has_vector(index: Index) -> bool:
    return any(variable.is_vector for variable in tile_of([index]))


def _is_run(index: Index) -> bool:
    """Tell whether the lanes of a vector have successive coordinates."""
    steps = (c for atom, c in index.terms if isinstance(atom, TileVar) and atom.is_vector)
    return index.is_linear and not index.data and list(steps) == [1]
