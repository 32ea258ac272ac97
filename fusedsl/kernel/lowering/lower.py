"""Lowers a scheduled Fusion to a Kernel: loops, indices, masks and buffers.

For `y = exp(x)` of 100 elements, split by 16 and with the inner part vectorized:

    for i0 < 7:
      v0: float32[16] = x[16*i0 + t0] if 16*i0 + t0 < 100
      y[16*i0 + t0] = exp(v0) if 16*i0 + t0 < 100

compute_at.py decides which loops the nests share, and accumulation.py lowers their reductions.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

from fusedsl.analysis import body as bodies
from fusedsl.analysis.relations import all_zero, holds
from fusedsl.errors import FusionError
from fusedsl.ir.fusion import Fusion
from fusedsl.ir.index import Coordinates, Index, Leaf, Predicate, Var, flatten
from fusedsl.ir.monoids import State
from fusedsl.ir.nodes import ReductionOp
from fusedsl.ir.tensor import TensorView
from fusedsl.kernel.builder import Builder
from fusedsl.kernel.lowering.accumulation import Accumulation
from fusedsl.kernel.lowering.compute_at import build_nests, writing_iteration
from fusedsl.kernel.lowering.loop_tree import Loop, Nest, children
from fusedsl.kernel.lowering.rereads import stage_rereads
from fusedsl.kernel.lowering.tile_skipping import unmasked_iterations
from fusedsl.kernel.nodes import Buffer, Kernel, Memory, Value, dynamic_in, tile_of, walk
from fusedsl.kernel.tiles import MOST_UNROLLED, row_major
from fusedsl.machine.facts import Execution, Target
from fusedsl.schedule.nests import Nests
from fusedsl.support import limits

MOST_LANES = 64  # one register of AVX-512 has so many bytes
MOST_PADDING = 1 / 8  # of a window in shared memory, that is spent to spare its readers their masks


class Lowered(NamedTuple):
    kernel: Kernel
    results: dict[TensorView, Buffer]
    # The partials of reductions across the grid: a buffer for each part of a state, programs first.
    unfinished: dict[ReductionOp, list[Buffer]]


def lower(fusion: Fusion, scheduled: Nests, target: Target) -> Lowered:
    lowering = _Lowering(fusion, build_nests(fusion, scheduled), target)
    lowered = lowering.run()
    if target.scratch_bytes and not lowering.has_matmul:  # whose operands need the shared memory
        return lowered._replace(kernel=stage_rereads(lowered.kernel, target))
    return lowered


def _check_fits_vectors(nest: Nest, target: Target) -> None:
    lanes = math.prod(variable.extent for variable in nest.tile if variable.is_vector)
    copies = math.prod(variable.extent for variable in nest.tile) // lanes
    if lanes > MOST_LANES or lanes & (lanes - 1):
        fault = f"a vector has a power of two of lanes up to {MOST_LANES}, and not {lanes}"
    elif copies > MOST_UNROLLED:
        fault = f"a loop is unrolled up to {MOST_UNROLLED} times, and not {copies}"
    else:
        return
    raise FusionError(f"{nest.body.tensor.name}: on {target.name}, {fault}")


def check_indices_fit(kernel: Kernel) -> None:
    """Refuse an index that could wrap around, which the proofs would not see."""
    indices = {index for statement in walk(kernel.body) for index in statement.indices}
    if not all(index.fits(limits.OFFSET_BITS) for index in indices):
        raise limits.LimitError(f"an index is past the limit of {limits.OFFSET_BITS} bits")


def _buffer_of(tensor: TensorView) -> Buffer:
    return Buffer(tensor.name, tensor.dtype, tensor.sizes, is_read_only=tensor.definition is None)


def _grid_reduced(nest: Nest) -> list[Var]:
    return [variable for variable in nest.grid if variable in nest.reduced and variable.extent > 1]


def _in_loops(index: Index, nest: Nest, data: dict[Leaf, Index]) -> Index:
    return nest.in_loops(index)[0].substitute(data)


def _staged_offset(nest: Nest, iteration: Sequence[Index]) -> Index:
    """Return where an iteration writes. `iteration` has at least the innermost loops' positions."""
    at = dict(zip(reversed(nest.variables), reversed(iteration), strict=False))
    kept = nest.kept_from(nest.storage_depth or 0)
    return flatten([at[variable] for variable in kept], [variable.extent for variable in kept])


def _read_offset(producer: Nest, read: bodies.Read, reader: Nest, at: dict[Leaf, Index]) -> Index:
    """Return where `read` finds its element in the producer's staged buffer."""
    depth = producer.depth_shared_with(reader)
    shared = [Index.of(variable) for variable in reader.variables[producer.borrowed : depth]]
    own = writing_iteration(producer, read)[len(shared) :]
    return _staged_offset(producer, [*shared, *(_in_loops(i, reader, at) for i in own)])


def _offsets_read(producer: Nest) -> Iterator[Index]:
    tensors = set(producer.body.tensors)
    for reader in producer.consumers:
        reads = (read for read in reader.body.reads if read.tensor in tensors)
        yield from (_read_offset(producer, read, reader, {}) for read in reads)


def _staged_size(nest: Nest, target: Target, in_vectors: bool) -> int:
    extents = [variable.extent for variable in nest.kept_from(nest.storage_depth or 0)]
    size = math.prod(extents)
    # A shifted reader's masked lanes run past a window's end. With room there, they need no mask.
    if nest.window and in_vectors and extents:
        return size + 2 * extents[-1]
    if nest.window and target.scratch_bytes:
        ends = (offset.bounds[1] + 1 for offset in _offsets_read(nest))
        return max([size, *(end for end in ends if end <= size * (1 + MOST_PADDING))])
    return size


def _is_read_back(nest: Nest, target: Target) -> bool:
    """Tell whether a result's readers take it from its array, as staging would copy all of that."""
    is_whole = not nest.window and not any(v.extent > 1 for v in nest.grid)
    is_whole &= nest.storage_depth == len(nest.grid)
    return is_whole and nest.body.tensor.nbytes > target.l1_bytes


class _Lowering:
    def __init__(self, fusion: Fusion, nests: list[Nest], target: Target) -> None:
        self.nests, self.target, self.builder = nests, target, Builder()
        self.has_matmul = any(nest.multiplies_tiles for nest in nests)
        has_one_thread = target.execution is Execution.VECTOR_LOOPS
        # A kernel with a matmul has large tiles on every target. A CPU cuts them up in a pass.
        self.in_vectors = has_one_thread and not self.has_matmul
        self.keeps_coordinates = self.has_matmul and target.copies_boxes
        if self.in_vectors:
            for nest in nests:
                _check_fits_vectors(nest, target)
        self.inputs = {tensor: _buffer_of(tensor) for tensor in fusion.inputs}
        self.owner = {tensor: nest for nest in nests for tensor in nest.body.tensors}
        finished = [t for t in fusion.outputs if not _grid_reduced(self.owner[t])]
        self.results = {t: _buffer_of(t) for t in finished}
        # Readers find these in global memory. The other tensors that they read are staged.
        read_back = [
            t for t in finished if self.in_vectors and _is_read_back(self.owner[t], target)
        ]
        self.in_memory = self.inputs | {t: self.results[t] for t in read_back}
        self.unfinished: dict[ReductionOp, list[Buffer]] = {}
        self.staged: dict[TensorView, Buffer] = {}
        self.levels: list[int] = []  # the builder's level at each depth that is open
        accumulation = partial(
            Accumulation,
            self.builder,
            reduces_early=has_one_thread or self.has_matmul,
            widens_sums=has_one_thread and self.has_matmul,  # float64 is slow on most GPUs
        )
        self.accumulations = {
            nest: accumulation(nest, expr.monoid, partial(self._finish, nest, expr))
            for nest in nests
            if (expr := nest.body.reduction)
        }

    def run(self) -> Lowered:
        self._block(self.nests)
        grid = self.nests[-1].grid
        partials = [buffer for buffers in self.unfinished.values() for buffer in buffers]
        outputs = (*self.results.values(), *partials)
        aliases = {
            self.inputs[source]: self.results[nest.body.tensor]
            for nest in self.nests
            if (source := nest.body.overwritten) is not None
        }
        kernel = Kernel(tuple(self.inputs.values()), outputs, grid, self.builder.finish(), aliases)
        check_indices_fit(kernel)
        return Lowered(kernel, self.results, self.unfinished)

    def _block(self, nests: Sequence[Nest]) -> None:
        depth = len(self.levels)
        self.levels.append(self.builder.level)
        for nest in nests:
            if nest.storage_depth == depth:
                for t in (t for t in nest.body.tensors if t not in self.in_memory):
                    size = _staged_size(nest, self.target, self.in_vectors)
                    self.staged[t] = self.builder.allocate(t.name, t.dtype, [size], Memory.STAGED)
        for child in children(nests, depth):
            if isinstance(child, Loop):
                self._loop(child)
            elif child in self.accumulations:
                self.accumulations[child].absorb(self._evaluate(child)[0])
            else:
                self._write(child, *self._evaluate(child))
        self.levels.pop()

    def _loop(self, loop: Loop) -> None:
        reductions = [self.accumulations[nest] for nest in loop.nests if nest in self.accumulations]
        carried = [reduction for reduction in reductions if reduction.carries(loop)]
        with ExitStack() as stack:
            for reduction in carried:
                for _ in range(reduction.levels(loop)):
                    stack.enter_context(reduction.accumulating(loop))
            if not loop.is_grid:
                limit = _limit(loop)
                if self.has_matmul and loop.variable.extent > 1:
                    limit &= unmasked_iterations(loop, self.results)
                stack.enter_context(self.builder.loop(loop.variable, limit))
            self._block(loop.nests)
            for reduction in carried:
                reduction.end_iteration(loop)

    def _finish(self, nest: Nest, expr: ReductionOp, state: State) -> None:
        programs = _grid_reduced(nest)
        element, exists = nest.element
        if not programs:
            return self._write(nest, expr.monoid.finish(self.builder, state), element)
        shape = (*(variable.extent for variable in programs), *expr.output.sizes)
        offset = flatten([*map(Index.of, programs), *element], shape)
        self.unfinished[expr] = []
        for number, value in enumerate(state):
            buffer = Buffer(f"{expr.output.name}_part{number}", value.dtype, shape)
            self.unfinished[expr].append(buffer)
            self.builder.store(buffer, offset, value, exists)

    def _write(self, nest: Nest, values: Sequence[Value], element: Coordinates) -> None:
        for tensor, value in zip(nest.body.tensors, values, strict=True):
            if tensor in self.staged:
                offset = _staged_offset(nest, [Index.of(variable) for variable in nest.variables])
                self.builder.store(self.staged[tensor], offset, value)
            if tensor in self.results:
                offset, exists = flatten(element, tensor.sizes), nest.element[1]
                self.builder.store(self.results[tensor], offset, value, exists)

    def _evaluate(self, nest: Nest) -> tuple[list[Value], Coordinates]:
        """Compute the body's results, and return them with the element that they are for."""
        at: dict[Leaf, Index] = {}  # for the indices that come from data
        values: dict[bodies.Node, Value] = {}

        def bind_data(indices: Sequence[Index]) -> None:
            for leaf in dynamic_in(indices):
                if leaf not in at:
                    at[leaf] = self.builder.as_index(values[leaf.source], leaf.extent)

        for node in nest.body.nodes:
            bind_data(node.indices)
            values[node] = self._value(node, nest, at, values)
        bind_data(nest.body.element)
        element = tuple(_in_loops(i, nest, at) for i in nest.body.element)
        return [values[node] for node in nest.body.results], element

    def _value(
        self, node: bodies.Node, nest: Nest, at: dict[Leaf, Index], values: dict[bodies.Node, Value]
    ) -> Value:
        builder = self.builder
        match node:
            case bodies.Constant(literal=literal):
                return builder.literal(literal)
            case bodies.Coordinate(index=index):
                return builder.index_value(_in_loops(index, nest, at), node.dtype)
            case bodies.Compute(operation=operation, operands=operands):
                return builder.compute(operation, *(values[x] for x in operands), dtype=node.dtype)
            case bodies.Choose(guard=guard, inside=inside, outside=outside):
                placed = (_in_loops(c, nest, at) for c in guard.constraints)
                mask = builder.holds(Predicate.all_of(placed))
                return builder.compute("select", mask, values[inside], values[outside])
            case bodies.Read(tensor=tensor) if tensor in self.in_memory:
                return self._read_memory(node, at, nest)
            case bodies.Read():
                return self._read_staged(node, at, nest)
        raise NotImplementedError(type(node))

    def _read_memory(self, read: bodies.Read, at: dict[Leaf, Index], nest: Nest) -> Value:
        """Load from an array, masked where a split overhangs or a view's guard leaves the array."""
        axes = zip(read.coordinates, read.tensor.sizes, strict=True)
        constraints = [c for axis in axes for c in Predicate.within(*axis).constraints]
        stepwise = not all(index.is_linear for index in (read.offset, *constraints))
        offset, safe = nest.in_loops(read.offset, stepwise)
        for constraint in constraints:
            placed, is_exact = nest.in_loops(constraint, stepwise)
            safe &= Predicate.all_of([placed]) & is_exact
        kept = read.coordinates if self.keeps_coordinates else ()
        coordinates = tuple(nest.in_loops(x, stepwise)[0].substitute(at) for x in kept)
        parts = self.in_memory[read.tensor], offset.substitute(at), safe.substitute(at)
        return self.builder.load(*parts, coordinates=coordinates)

    def _read_staged(self, read: bodies.Read, at: dict[Leaf, Index], consumer: Nest) -> Value:
        producer, buffer = self.owner[read.tensor], self.staged[read.tensor]
        depth = producer.depth_shared_with(consumer)
        offset = _read_offset(producer, read, consumer, at)
        if not self.in_vectors:  # a whole tile may differ from this only in masked lanes
            whole = row_major(tile_of([offset]))
            offset = whole if holds(all_zero([offset - whole]), consumer.iteration[1]) else offset
        safe = Predicate.within(offset, buffer.size)
        return self.builder.load(buffer, offset, safe, written_at=self.levels[depth])


def _limit(loop: Loop) -> Predicate:
    """Return a condition that, once it fails, leaves no real iteration in the rest of `loop`."""
    each = []
    for nest in (nest for nest in loop.nests if nest.borrowed <= loop.depth):
        inner = nest.variables[loop.depth :]
        first = dict.fromkeys(inner[1:], Index())
        falling = [
            constraint
            for constraint in nest.iteration[1].constraints
            if all(constraint.coefficient(v) <= 0 and not constraint.divides_by(v) for v in inner)
        ]
        each.append(Predicate(tuple(falling)).substitute(first).constraints)
    return Predicate(tuple(c for c in each[0] if all(c in others for others in each)))
