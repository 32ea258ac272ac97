"""The loop nests of a body's stages. A small one is written out, and has no loops.

Each nest picks the axis of its vectors from how its operands lie, unless systems lie in the lanes.
"""

import math
from collections.abc import Iterator, Sequence

from fusedsl.ir.dtypes import BOOL
from fusedsl.ir.index import Coordinates, Index, Predicate, Var
from fusedsl.ir.monoids import BinaryReduction, Monoid, State
from fusedsl.ir.nodes import ReductionOp, ViewOp
from fusedsl.ir.tensor import TensorView
from fusedsl.ir.views import Update
from fusedsl.kernel.nodes import Tile, Value
from fusedsl.kernel.sequential.arrays import Array, vectors_last
from fusedsl.kernel.sequential.elements import Elements, Scope
from fusedsl.kernel.sequential.program import LoopProgram
from fusedsl.kernel.sequential.reductions import Reduction
from fusedsl.kernel.sequential.spans import Span, count_vectors, visit
from fusedsl.loops.plan import FOLD_INSTRUCTIONS, LONGEST_SCALAR_AXIS, LOOP_VECTORS, MOST_VECTORS


class Nests:
    def __init__(self, program: LoopProgram, scope: Scope) -> None:
        self.program, self.scope, self.builder = program, scope, program.builder

    def fill(self, into: Array, spans: Sequence[Span], tensor: TensorView, anew: bool) -> None:
        """Compute `tensor` `anew`, or else copy it."""
        if not tensor.size:
            return
        if not anew and self.program.has_one_thread and lies_across(into, spans):
            elements = Elements(self.program, self.scope)
            return self.program.transpose(
                lambda at: elements.element(tensor, at), into, spans, into
            )
        for points, elements in self._visit(spans):
            into.store(
                self.builder, spans, {at: elements.element(tensor, at, anew) for at in points}
            )

    def overwrite(self, array: Array, update: ViewOp) -> None:
        """Write the box of an update into the array that holds its first operand."""
        assert isinstance(update.view, Update)
        box, whole = update.inputs[1], self.program.spans_under(update)
        narrow = [n for n, extent in enumerate(box.sizes) if extent != update.output.sizes[n]]
        spans = [Span.whole(box.sizes[n]) if n in narrow else x for n, x in enumerate(whole)]
        spans = self.with_vectors(spans, [box], False, (), array)
        for points, elements in self._visit(spans) if box.size else ():
            corners = [elements.corner(update, update.view, at) for at in points]
            values = [elements.element(box, at) for at in points]
            for at, corner, value in zip(points, corners, values, strict=True):
                there = tuple(i + start for i, start in zip(at, corner, strict=True))
                real = array.may_write(spans, at)
                for axis in narrow:  # the box may lie in the blocks of other programs
                    real &= Predicate.within(there[axis] - whole[axis].start, whole[axis].extent)
                array.store_part(self.builder, there, value, real)

    def reduce(self, expr: ReductionOp) -> list[Array]:
        """Compute the results of a reduction, in new arrays."""
        spans = self.with_vectors(self.program.spans_under(expr), expr.inputs, False, expr.axes)
        kept = [span for axis, span in enumerate(spans) if axis not in expr.axes]
        arrays = [self.program.allocate(tensor, kept) for tensor in expr.outputs]
        for points, states in self._reduce(expr.monoid, expr.inputs, spans, expr.axes):
            for array, values in zip(arrays, zip(*states, strict=True), strict=True):
                array.store(self.builder, kept, dict(zip(points, values, strict=True)))
        return arrays

    def holds_anywhere(self, test: TensorView) -> Value:
        """Return whether any of this program's elements of `test` is true."""
        axes = tuple(range(test.ndim))
        spans = self.with_vectors(self.program.spans_of(test), [test], False, axes)
        [(_, [[result]])] = self._reduce(BinaryReduction("or", BOOL), [test], spans, axes)
        return result

    def _reduce(
        self,
        monoid: Monoid,
        operands: Sequence[TensorView],
        spans: Sequence[Span],
        axes: Sequence[int],
    ) -> Iterator[tuple[list[Coordinates], list[State]]]:
        kept = [span for axis, span in enumerate(spans) if axis not in axes]
        target, written = self.program.target, self.program.most_vectors
        # A matmul needs a few accumulators to be quick, however long the body is.
        most = min(
            target.registers // target.lanes * 3 // 4, MOST_VECTORS, 2 * max(written, LOOP_VECTORS)
        )
        tile = Tile().union(*(span.tile for span in kept))

        def operands_at(point: Coordinates, term: Coordinates) -> State:
            rest = {False: iter(point), True: iter(term)}
            at = tuple(next(rest[axis in axes]) for axis in range(len(spans)))
            # A reduction's loops end before its next results begin, and their values with them.
            elements = Elements(self.program, self.scope)
            return tuple(elements.element(operand, at) for operand in operands)

        reduction = Reduction(
            self.builder,
            monoid,
            [spans[axis] for axis in axes],
            operands_at,
            LOOP_VECTORS * written,
        )
        is_short = math.prod(spans[axis].steps for axis in axes) <= LONGEST_SCALAR_AXIS
        whole = written if is_short else min(most, written)
        groups = _groups(kept, whole, most if monoid.sides else min(written, LOOP_VECTORS))
        for points in visit(self.builder, kept, groups, vectors_last(kept)):
            yield points, reduction.results(points, tile)

    def _visit(self, spans: Sequence[Span]) -> Iterator[tuple[list[Coordinates], Elements]]:
        written = self.program.most_vectors
        groups = _groups(spans, written, min(written, LOOP_VECTORS))
        for points in visit(self.builder, spans, groups, vectors_last(spans)):
            yield points, Elements(self.program, self.scope)

    def with_vectors(
        self,
        spans: Sequence[Span],
        sources: Sequence[TensorView],
        anew: bool,
        reduced: Sequence[int],
        into: Array | None = None,
    ) -> list[Span]:
        """Put vectors along the long axis that takes the fewest instructions."""
        program, lanes = self.program, self.program.lanes
        long = [axis for axis, span in enumerate(spans) if span.extent > LONGEST_SCALAR_AXIS]
        if len(long) < 2 or any(span.tile or not span.extent for span in spans):
            return program.along(spans, next(iter(long), None))
        variables = [Var(f"axis{axis}", span.extent) for axis, span in enumerate(spans)]
        at = tuple(span.start + Index.of(v) for span, v in zip(spans, variables, strict=True))
        elements = Elements(program, self.scope)
        reads = [read for source in sources for read in elements.reads(source, at, anew)]
        offsets = [array.offset(there) for array, there in reads if not program.may_repack(array)]
        offsets += [into.offset(at)] if into else []

        def instructions(axis: int) -> float:
            vectors = count_vectors(program.along(spans, axis))
            strided = sum(_is_strided(offset, variables[axis]) for offset in offsets)
            results = math.prod(x.extent for n, x in enumerate(spans) if n not in reduced)
            folds = results * FOLD_INSTRUCTIONS if axis in reduced else 0
            return vectors * (1 + len(reads) + strided * lanes) + folds

        return program.along(spans, min(reversed(long), key=instructions))


def lies_across(array: Array, spans: Sequence[Span]) -> bool:
    """Tell whether the lanes of a nest over `spans` are apart in `array`."""
    return any(span.tile and step != 1 for span, step in zip(spans, array.strides, strict=True))


def _is_strided(offset: Index, variable: Var) -> bool:
    step = offset.coefficient(variable)
    return offset.divides_by(variable) or abs(step) > 1 or (not step and bool(offset.data))


def _groups(spans: Sequence[Span], whole: int, most: int) -> list[int]:
    """Return the steps along each axis in one iteration: all, if they are at most `whole`."""
    groups = [span.steps for span in spans]
    if count_vectors(spans) <= whole:
        return groups
    room = max(1, most * math.prod(groups) // count_vectors(spans))
    order = [axis for axis in reversed(vectors_last(spans)) if groups[axis] > 1]
    for axis in order:
        steps = groups[axis]
        # A matmul's block of results is best when it is about square.
        limit = (
            max(math.isqrt(room), LOOP_VECTORS, room // math.prod(groups[a] for a in order[1:]))
            if axis == order[0]
            else room
        )
        limit = min(limit, room)
        divisor = max(n for n in range(1, limit + 1) if steps % n == 0)
        groups[axis] = min(steps, divisor if 2 * divisor >= limit else limit)
        room = max(1, room // groups[axis])
    return groups
