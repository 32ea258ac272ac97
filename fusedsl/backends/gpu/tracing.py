"""Traces a kernel's loops and indices as JAX operations, for the interpreter and for Triton.

A value is a JAX array with one dimension for each variable of its tile.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import jax
from jax import lax

from fusedsl.ir.dtypes import I32, I64, DType
from fusedsl.ir.index import Atom, DynamicIndex, Index, Predicate, Var
from fusedsl.ir.nodes import Literal
from fusedsl.kernel import nodes
from fusedsl.kernel.nodes import Buffer, Kernel, Statement, Tile, TileVar, Value, tile_of
from fusedsl.kernel.tiles import in_order, shape_of

SCALAR = Tile()

State = list[jax.Array]


def index_type(kernel: Kernel) -> DType:
    indices = (index for statement in nodes.walk(kernel.body) for index in statement.indices)
    return I32 if all(index.fits(31) for index in indices) else I64


def needs_x64(kernel: Kernel) -> bool:
    values = (x for x in nodes.walk(kernel.body) if isinstance(x, Value))
    return index_type(kernel) == I64 or any(value.dtype.itemsize == 8 for value in values)


class _Carry(NamedTuple):
    """Takes the buffers that a block writes into it, and out of it."""

    save: Callable[[], State]
    restore: Callable[[State], None]


class ProgramTracer(ABC):
    """Traces the body of one program. A subclass supplies memory accesses and arithmetic."""

    def __init__(self, kernel: Kernel, program: jax.Array) -> None:
        self.index_type = index_type(kernel)
        self.values: dict[Value | Var, jax.Array] = {}
        self.contents: dict[Buffer, jax.Array] = {}  # of the buffers that are kept as values
        rest = program.astype(self.index_type)
        for variable in reversed(kernel.grid[1:]):
            self.values[variable] = lax.rem(rest, self.number(variable.extent))
            rest = lax.div(rest, self.number(variable.extent))
        self.values.update(dict.fromkeys(kernel.grid[:1], rest))

    @abstractmethod
    def allocate(self, buffer: Buffer) -> None: ...

    @abstractmethod
    def load(self, load: nodes.Load) -> jax.Array: ...

    @abstractmethod
    def store(self, store: nodes.Store, block: jax.Array) -> None: ...

    @abstractmethod
    def constant(self, literal: Literal) -> jax.Array: ...

    @abstractmethod
    def apply(self, operation: str, operands: Sequence[jax.Array], dtype: DType) -> jax.Array:
        """Trace `operation` on operands of one shape. `dtype` is the result's."""

    @abstractmethod
    def fold(self, operation: str, block: jax.Array, axis: int) -> jax.Array:
        """Reduce one axis of `block`, whose length is a power of two."""

    @abstractmethod
    def contract(self, matmul: nodes.Contract) -> jax.Array: ...

    def block(self, statements: Iterable[Statement]) -> None:
        for statement in statements:
            self.statement(statement)

    def statement(self, statement: Statement) -> None:
        match statement:
            case Value():
                self.values[statement] = self._value(statement)
            case nodes.Store(value=value):
                self.store(statement, self.over(value, statement.tile))
            case nodes.ForLoop(variable=variable) if variable.extent == nodes.UNBOUNDED:
                self._loop_until_exit(statement)
            case nodes.ForLoop():
                self._loop(statement)
            case nodes.IfInRange():
                self._branch(statement)
            case nodes.Allocate(buffer=buffer):
                self.allocate(buffer)
            case _:
                raise NotImplementedError(type(statement))

    def over(self, value: Value, tile: Tile) -> jax.Array:
        """Return the array of `value`, broadcast to `tile`."""
        return _spread(self.values[value], value.tile, tile)

    def fold_by_halves(self, operation: str, block: jax.Array, axis: int) -> jax.Array:
        """Combine the two halves of an axis until its length is one."""
        while block.shape[axis] > 1:
            halves = lax.split(block, [block.shape[axis] // 2] * 2, axis)
            block = self.apply(operation, halves, block.dtype)
        return block

    def _loop(self, loop: nodes.ForLoop) -> None:
        stops = (self.index(stop, SCALAR) for stop in loop.stops())
        stop = functools.reduce(lax.min, stops, self.number(loop.variable.extent))
        starts = (self.index(start, SCALAR) for start in loop.starts())
        start = functools.reduce(lax.max, starts, self.number(0))
        carry = self._carry_through(loop.body)

        def step(value: jax.Array, state: State) -> State:
            self.values[loop.variable] = value
            carry.restore(state)
            self.block(loop.body)
            return carry.save()

        carry.restore(lax.fori_loop(start, stop, step, carry.save()))

    def _loop_until_exit(self, loop: nodes.ForLoop) -> None:
        before, test, after = nodes.around_exit(loop)
        carry = self._carry_through(loop.body)

        def step(last: tuple[jax.Array, State]) -> tuple[jax.Array, State]:
            carry.restore(last[1])
            self.block(before)
            self._run_if(self.values[test], after)
            return self.values[test], carry.save()

        first = lax.full((), True), carry.save()
        carry.restore(lax.while_loop(lambda last: last[0], step, first)[1])

    def _branch(self, branch: nodes.IfInRange) -> None:
        self.values[branch.variable] = value = self.index(branch.value, SCALAR)
        self._run_if((value >= 0) & (value < branch.variable.extent), branch.body)

    def _run_if(self, condition: jax.Array, body: Sequence[Statement]) -> None:
        carry = self._carry_through(body)
        skipped = carry.save()

        def taken() -> State:
            self.block(body)
            return carry.save()

        carry.restore(lax.cond(condition, taken, lambda: skipped))

    def _carry_through(self, body: Sequence[Statement]) -> _Carry:
        stored = {s.buffer for s in nodes.walk(body) if isinstance(s, nodes.Store)}
        before = dict(self.contents)
        carried = [buffer for buffer in before if buffer in stored]

        def restore(state: State) -> None:
            self.contents = before | dict(zip(carried, state, strict=True))

        return _Carry(lambda: [self.contents[buffer] for buffer in carried], restore)

    def _value(self, value: Value) -> jax.Array:
        tile = value.tile
        match value:
            case nodes.Constant(literal=literal):
                return self.constant(literal)
            case nodes.IndexValue(index=index):
                return self.apply("convert", [self.index(index, tile)], value.dtype)
            case nodes.Mask(predicate=predicate):
                return self.holds(predicate, tile)
            case nodes.Compute(operation=operation, operands=operands):
                blocks = [self.over(operand, tile) for operand in operands]
                return self.apply(operation, blocks, value.dtype)
            case nodes.MultiplyAdd():
                left, right, total = (self.over(operand, tile) for operand in value.arguments)
                product = self.apply("mul", [left, right], value.dtype)
                return self.apply("add", [product, total], value.dtype)
            case nodes.TileReduce(operation=operation, operand=operand, axes=axes):
                block = self.over(operand, operand.tile | axes)
                for axis, variable in reversed(list(enumerate(in_order(operand.tile | axes)))):
                    block = self.fold(operation, block, axis) if variable in axes else block
                return block
            case nodes.Contract():
                return self.contract(value)
            case nodes.Load():
                return self.load(value)
        raise NotImplementedError(type(value))

    def holds(self, predicate: Predicate, tile: Tile) -> jax.Array:
        tests = []
        for constraint in predicate.constraints:
            # As `rising < bound` or `rising >= bound`: Triton then sees how many neighbours agree.
            own = tile_of([constraint])
            falls = bool(own) and constraint.coefficient(in_order(own)[-1]) < 0
            terms = Index(constraint.terms)
            if falls:
                compare, rising, bound = lax.lt, -terms, constraint.constant + 1
            else:
                compare, rising, bound = lax.ge, terms, -constraint.constant
            test = compare(self.index(rising, own), self.index(Index.of(bound), own))
            tests.append(_spread(test, own, tile))
        return functools.reduce(lax.bitwise_and, tests)

    def number(self, value: int) -> jax.Array:
        return lax.full((), value, self.index_type)

    def index(self, index: Index, tile: Tile) -> jax.Array:
        """Compute an index. Terms are summed over their own small tiles first, to save work."""
        sums = {SCALAR: self.number(index.constant)}
        for atom, coefficient in index.terms:
            own, term = tile_of([Index(((atom, 1),))]), self._atom(atom)
            if coefficient != 1:
                term = lax.mul(term, _spread(self.number(coefficient), SCALAR, own))
            sums[own] = lax.add(sums[own], term) if own in sums else term
        return functools.reduce(lax.add, (_spread(x, own, tile) for own, x in sums.items()))

    def _atom(self, atom: Atom) -> jax.Array:
        if isinstance(atom, TileVar):
            return lax.iota(I32, atom.extent).astype(self.index_type)
        if isinstance(atom, Var):
            return self.values[atom]
        if isinstance(atom, DynamicIndex):
            return self.values[atom.source].astype(self.index_type)
        numerator, lowest = atom.made_positive()
        own = tile_of([numerator])
        quotient = lax.div(self.index(numerator, own), self.index(Index.of(atom.divisor), own))
        return lax.add(quotient, self.index(Index.of(lowest), own)) if lowest else quotient


def _spread(block: jax.Array, own: Tile, tile: Tile) -> jax.Array:
    """Broadcast `block` from the tile `own` to one with more variables."""
    if own == tile:
        return block
    places = [in_order(tile).index(variable) for variable in in_order(own)]
    return lax.broadcast_in_dim(block, shape_of(tile), places)
