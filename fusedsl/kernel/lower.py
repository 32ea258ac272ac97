"""From a scheduled Fusion to a Kernel: loops, indices, predicates and allocations."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from fusedsl import limits
from fusedsl.access import body as bodies
from fusedsl.access.map_fusion import producer_iteration
from fusedsl.access.relations import always_equal
from fusedsl.errors import FusionError, Refusal
from fusedsl.ir.fusion import Fusion
from fusedsl.ir.index import Coordinates, Data, Index, Leaf, Var, flatten
from fusedsl.ir.monoids import State
from fusedsl.ir.nodes import ReductionOp
from fusedsl.ir.predicate import Predicate
from fusedsl.ir.tensor import TensorView
from fusedsl.kernel.accumulation import Accumulation
from fusedsl.kernel.builder import Builder
from fusedsl.kernel.loop_tree import Loop, Nest, children
from fusedsl.kernel.nodes import Buffer, Kernel, Memory, TileVar, Value, tile_of, walk
from fusedsl.kernel.placing import build_nests
from fusedsl.kernel.skipping import turns_that_matter
from fusedsl.kernel.tiles import row_major
from fusedsl.schedule.nests import Nests
from fusedsl.schedule.target import Target

MOST_LANES, MOST_COPIES = 64, 256


class Lowered(NamedTuple):
    kernel: Kernel
    results: dict[TensorView, Buffer]
    # Reductions across the grid. Each buffer has a part of the state, with the programs first.
    unfinished: dict[ReductionOp, list[Buffer]]


def lower(fusion: Fusion, scheduled: Nests, target: Target) -> Lowered:
    nests = build_nests(fusion, scheduled)
    if any(nest.multiplies_tiles for nest in nests):  # a CPU cuts them into vectors later
        in_tiles = replace(target, has_scratch=False)
        return _Lowering(fusion, nests, in_tiles, widens_sums=target.has_scratch).run()
    for nest in nests if target.has_scratch else ():
        _check_fits_vectors(nest, target)
    return _Lowering(fusion, nests, target).run()


def _check_fits_vectors(nest: Nest, target: Target) -> None:
    tile = [variable for variable in nest.variables if isinstance(variable, TileVar)]
    lanes = math.prod(variable.extent for variable in tile if variable.is_vector)
    copies = math.prod(variable.extent for variable in tile) // lanes
    if lanes > MOST_LANES or lanes & (lanes - 1):
        fault = f"a vector has a power of two of lanes up to {MOST_LANES}, and not {lanes}"
    elif copies > MOST_COPIES:
        fault = f"a loop is unrolled up to {MOST_COPIES} times, and not {copies}"
    else:
        return
    raise FusionError(f"{nest.body.tensor.name}: on {target.name}, {fault}")


def _check_indices_fit(kernel: Kernel) -> None:
    """The proofs take integers to be exact, and would not see one wrap around."""
    indices = {index for statement in walk(kernel.body) for index in statement.indices}
    if not all(index.fits(limits.OFFSET_BITS) for index in indices):
        raise limits.LimitError(f"an index is past the limit of {limits.OFFSET_BITS} bits")


def _buffer_of(tensor: TensorView) -> Buffer:
    return Buffer(tensor.name, tensor.dtype, tensor.sizes, is_read_only=tensor.definition is None)


def _grid_reduced(nest: Nest) -> list[Var]:
    loops = [loop for loop in nest.loops if loop.is_grid and loop.variable in nest.reduced]
    return [loop.variable for loop in loops if loop.variable.extent > 1]


def _placed(index: Index, nest: Nest, data: dict[Leaf, Index]) -> Index:
    return nest.in_loops(index)[0].substitute(data)


def _staged_offset(nest: Nest, iteration: Sequence[Index]) -> Index:
    """Of what an iteration writes. `iteration` ends with the positions in its innermost loops."""
    at = dict(zip(reversed(nest.variables), reversed(iteration), strict=False))
    kept = nest.kept_from(nest.storage_depth or 0)
    return flatten([at[variable] for variable in kept], [variable.extent for variable in kept])


def _staged_size(nest: Nest, target: Target) -> int:
    extents = [variable.extent for variable in nest.kept_from(nest.storage_depth or 0)]
    # A shifted reader's idle lanes run past a window's end. With room there, they need no mask.
    return math.prod(extents) + (
        2 * extents[-1] if nest.window and extents and target.has_scratch else 0
    )


class _Lowering:
    def __init__(
        self, fusion: Fusion, nests: list[Nest], target: Target, widens_sums: bool = False
    ) -> None:
        self.nests, self.target, self.builder = nests, target, Builder()
        self.inputs = {tensor: _buffer_of(tensor) for tensor in fusion.inputs}
        self.owner = {tensor: nest for nest in nests for tensor in nest.body.tensors}
        self.results = {
            t: _buffer_of(t) for t in fusion.outputs if not _grid_reduced(self.owner[t])
        }
        self.unfinished: dict[ReductionOp, list[Buffer]] = {}
        self.staged: dict[TensorView, Buffer] = {}
        self.levels: list[int] = []  # the builder's level at each depth that is open
        self.multiplies = any(nest.multiplies_tiles for nest in nests)
        self.accumulations = {
            nest: Accumulation(
                self.builder,
                nest,
                expr.monoid,
                target.has_scratch or self.multiplies,
                widens_sums,
                partial(self._finish, nest, expr),
            )
            for nest in nests
            if (expr := nest.body.reduction)
        }

    def run(self) -> Lowered:
        self._block(self.nests)
        grid = tuple(loop.variable for loop in self.nests[-1].loops if loop.is_grid)
        partials = [buffer for buffers in self.unfinished.values() for buffer in buffers]
        outputs = (*self.results.values(), *partials)
        aliases = {
            self.inputs[source]: self.results[nest.body.tensor]
            for nest in self.nests
            if (source := nest.body.overwritten) is not None
        }
        kernel = Kernel(tuple(self.inputs.values()), outputs, grid, self.builder.finish(), aliases)
        _check_indices_fit(kernel)
        return Lowered(kernel, self.results, self.unfinished)

    def _block(self, nests: Sequence[Nest]) -> None:
        depth = len(self.levels)
        self.levels.append(self.builder.level)
        for nest in nests:
            if nest.storage_depth == depth:
                for t in nest.body.tensors:
                    size = _staged_size(nest, self.target)
                    self.staged[t] = self.builder.allocate(t.name, t.dtype, [size], Memory.STAGED)
        for child in children(nests, depth):
            if isinstance(child, Loop):
                self._loop(child)
            else:
                self._iteration(child)
        self.levels.pop()

    def _loop(self, loop: Loop) -> None:
        reductions = [self.accumulations[nest] for nest in loop.nests if nest in self.accumulations]
        carried = [reduction for reduction in reductions if reduction.carries(loop)]
        with ExitStack() as stack:
            for reduction in carried:
                stack.enter_context(reduction.around(loop))
            if not loop.is_grid:
                limit = _limit(loop)
                if self.multiplies and loop.variable.extent > 1:
                    limit &= turns_that_matter(loop, self.results)
                stack.enter_context(self.builder.loop(loop.variable, limit))
            self._block(loop.nests)
            for reduction in carried:
                reduction.end_iteration(loop)

    def _iteration(self, nest: Nest) -> None:
        values, element = self._evaluate(nest)
        if nest in self.accumulations:
            self.accumulations[nest].absorb(values)
        else:
            self._write(nest, values, element)

    def _finish(self, nest: Nest, expr: ReductionOp, state: State) -> None:
        programs = _grid_reduced(nest)
        element, exists = nest.element
        if not programs:
            return self._write(nest, expr.monoid.finish(self.builder, state), element)
        shape = (*(variable.extent for variable in programs), *expr.output.sizes)
        offset = flatten([*map(Index.of, programs), *element], shape)
        names = (f"{expr.output.name}_part{number}" for number in range(len(state)))
        self.unfinished[expr] = [
            Buffer(n, v.dtype, shape) for n, v in zip(names, state, strict=True)
        ]
        for buffer, value in zip(self.unfinished[expr], state, strict=True):
            self.builder.store(buffer, offset, value, exists)

    def _write(self, nest: Nest, values: Sequence[Value], element: Coordinates) -> None:
        for tensor, value in zip(nest.body.tensors, values, strict=True):
            if nest.storage_depth is not None:
                offset = _staged_offset(nest, [Index.of(variable) for variable in nest.variables])
                self.builder.store(self.staged[tensor], offset, value)
            if tensor in self.results:
                offset, exists = flatten(element, tensor.sizes), nest.element[1]
                self.builder.store(self.results[tensor], offset, value, exists)

    def _evaluate(self, nest: Nest) -> tuple[list[Value], Coordinates]:
        """The body's results, and the element that they are for."""
        at: dict[Leaf, Index] = {}  # for the indices that come from data
        values: dict[bodies.Node, Value] = {}

        def bind_data(indices: Sequence[Index]) -> None:
            for leaf in (leaf for index in indices for leaf in index.leaves):
                if isinstance(leaf, Data) and leaf not in at:
                    at[leaf] = self.builder.as_index(values[leaf.source], leaf.extent)

        for node in nest.body.nodes:
            bind_data(node.indices)
            values[node] = self._value(node, nest, at, values)
        bind_data(nest.body.element)
        element = tuple(_placed(i, nest, at) for i in nest.body.element)
        return [values[node] for node in nest.body.results], element

    def _value(
        self, node: bodies.Node, nest: Nest, at: dict[Leaf, Index], values: dict[bodies.Node, Value]
    ) -> Value:
        builder = self.builder
        match node:
            case bodies.Constant(literal=literal):
                return builder.literal(literal)
            case bodies.Coordinate(index=index):
                return builder.index_value(_placed(index, nest, at), node.dtype)
            case bodies.Compute(operation=operation, operands=operands):
                return builder.compute(operation, *(values[x] for x in operands), dtype=node.dtype)
            case bodies.Choose(guard=guard, inside=inside, outside=outside):
                holds = builder.holds(Predicate.all_of(_placed(m, nest, at) for m in guard.margins))
                return builder.compute("select", holds, values[inside], values[outside])
            case bodies.Read(tensor=tensor) if tensor in self.inputs:
                return self._read_input(node, at, nest)
            case bodies.Read():
                return self._read_staged(node, at, nest)
        raise NotImplementedError(type(node))

    def _read_input(self, read: bodies.Read, at: dict[Leaf, Index], nest: Nest) -> Value:
        """In an idle iteration a variable is out of its range, and under a guard a coordinate."""
        axes = zip(read.coordinates, read.tensor.sizes, strict=True)
        margins = [margin for axis in axes for margin in Predicate.within(*axis).margins]
        stepwise = not all(index.is_linear for index in (read.offset, *margins))
        offset, safe = nest.in_loops(read.offset, stepwise)
        for margin in margins:
            placed, is_exact = nest.in_loops(margin, stepwise)
            safe &= Predicate.all_of([placed]) & is_exact
        return self.builder.load(
            self.inputs[read.tensor], offset.substitute(at), safe.substitute(at)
        )

    def _read_staged(self, read: bodies.Read, at: dict[Leaf, Index], consumer: Nest) -> Value:
        producer, buffer = self.owner[read.tensor], self.staged[read.tensor]
        depth = producer.depth_shared_with(consumer)
        shared = [Index.of(variable) for variable in consumer.variables[producer.borrowed : depth]]
        element = read.coordinates
        if window := producer.window:
            starts = (
                i for axis, i in enumerate(window.origin) if axis not in producer.body.reduced
            )
            element = tuple(i - start for i, start in zip(element, starts, strict=True))
        wanted = tuple(_placed(i, consumer, at) for i in producer.domain.to_leaf(element))
        iteration = producer_iteration(producer.domain, wanted, shared, consumer.iteration[1])
        if isinstance(iteration, Refusal):
            names = f"{read.tensor.name} and {consumer.body.tensor.name}"
            raise FusionError(f"{names} cannot share {depth} loops: {iteration.reason}")
        offset = _staged_offset(producer, iteration)
        if not self.target.has_scratch:  # a whole tile may differ from this only in idle lanes
            whole = row_major(tile_of([offset]))
            offset = whole if always_equal(offset, whole, consumer.iteration[1]) else offset
        safe = Predicate.within(offset, buffer.size)
        return self.builder.load(buffer, offset, safe, written_at=self.levels[depth])


def _limit(loop: Loop) -> Predicate:
    """A condition that, once it fails, leaves no real iteration in the rest of `loop`."""
    each = []
    for nest in (nest for nest in loop.nests if nest.borrowed <= loop.depth):
        inner = nest.variables[loop.depth :]
        first = dict.fromkeys(inner[1:], Index())
        falling = [
            margin
            for margin in nest.iteration[1].margins
            if all(margin.coefficient(v) <= 0 and not margin.divides_by(v) for v in inner)
        ]
        each.append(Predicate(tuple(falling)).substitute(first).margins)
    return Predicate(tuple(m for m in each[0] if all(m in others for others in each)))
