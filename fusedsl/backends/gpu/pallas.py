"""What the Pallas emitters share: loops, indices, folds, and private buffers in registers.

A value is a JAX array with one dimension for each variable of its tile.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from fusedsl.backends.gpu import elementwise, interpreted
from fusedsl.backends.gpu.arithmetic import bitcast, bits_of
from fusedsl.backends.gpu.backend import is_in_registers
from fusedsl.ir.dtypes import BOOL, F32, FLOATS, I32, I64, U64, DType
from fusedsl.ir.index import Atom, DynamicIndex, Index, Predicate, Var
from fusedsl.ir.nodes import Literal
from fusedsl.kernel import nodes
from fusedsl.kernel.nodes import Buffer, Kernel, Statement, Tile, TileVar, Value, tile_of
from fusedsl.kernel.tiles import in_order, shape_of

SCALAR = Tile()
FOLDS: dict[str, Any] = {"add": lax.reduce_sum, "max": lax.reduce_max, "min": lax.reduce_min}
ON_BOOL = {"or": "max", "and": "min", "max": "max", "min": "min"}  # the same, on integers

State = list[jax.Array]
Step = Callable[[jax.Array, State], State]


def index_type(kernel: Kernel) -> DType:
    indices = (index for statement in nodes.walk(kernel.body) for index in statement.indices)
    return I32 if all(index.fits(31) for index in indices) else I64


def resized(array: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Cut `array` short, or pad it with zeros."""
    if array.shape == shape:
        return array
    padding = [(0, new - old, 0) for new, old in zip(shape, array.shape, strict=True)]
    return lax.pad(array, lax.full((), 0, array.dtype), padding)


def _float_extremum(operation: str, block: jax.Array, axis: int) -> jax.Array:
    """Reduce integers that are ordered as the floats are, with NaN at the winning end."""
    limits = jnp.iinfo(I32 if block.dtype == F32 else I64)

    def mirrored(bits: jax.Array) -> Any:
        return jnp.where(bits < 0, bits ^ limits.max, bits)

    nan = limits.max if operation == "max" else limits.min
    keys = jnp.where(block != block, nan, mirrored(bitcast(block, limits.dtype)))
    return bitcast(mirrored(FOLDS[operation](keys, (axis,))), block.dtype)


class Emitter:
    """Traces the body of one program. A back end supplies memory accesses and arithmetic."""

    def __init__(self, kernel: Kernel, program: jax.Array, interpret: bool) -> None:
        self.index_type, self.interpret = index_type(kernel), interpret
        self.values: dict[Value | Var, jax.Array] = {}
        self.registers: dict[Buffer, jax.Array] = {}
        rest = program.astype(self.index_type)
        for variable in reversed(kernel.grid[1:]):
            self.values[variable] = lax.rem(rest, self.number(variable.extent))
            rest = lax.div(rest, self.number(variable.extent))
        self.values.update(dict.fromkeys(kernel.grid[:1], rest))

    def load(self, load: nodes.Load) -> jax.Array:
        raise NotImplementedError

    def store(self, store: nodes.Store, block: jax.Array) -> None:
        raise NotImplementedError

    def apply(
        self, operation: str, operands: Sequence[jax.Array], dtype: DType, tile: Tile
    ) -> jax.Array:
        raise NotImplementedError

    def fold(self, operation: str, block: jax.Array, axis: int) -> jax.Array:
        """Reduce one axis. Pallas has only sum, max and min, and its extrema drop NaN."""
        if block.dtype == BOOL:
            return self.fold(ON_BOOL.get(operation, operation), block.astype(I32), axis) != 0
        if operation in ("max", "min") and block.dtype in FLOATS:
            return _float_extremum(operation, block, axis)
        # A device sums as a tree, but XLA:CPU, under the interpreter, in a line.
        if operation in FOLDS and not (operation == "add" and self.interpret):
            return FOLDS[operation](block, (axis,))
        while block.shape[axis] > 1:
            halves = lax.split(block, [block.shape[axis] // 2] * 2, axis)
            block = elementwise.apply(operation, halves, block.dtype, self.interpret)
        # Triton cannot reshape to a scalar, so the axis of length one goes by reducing its bits.
        return bitcast(lax.reduce_max(bits_of(block), (axis,)), block.dtype)

    def iota(self, variable: TileVar) -> jax.Array:
        return lax.iota(I32, variable.extent)

    def spread(self, block: jax.Array, own: Tile, tile: Tile) -> jax.Array:
        """Broadcast `block` from the tile `own` to one with more variables."""
        if own == tile:
            return block
        places = [in_order(tile).index(variable) for variable in in_order(own)]
        return lax.broadcast_in_dim(block, shape_of(tile), places)

    def block(self, statements: Iterable[Statement]) -> None:
        for statement in statements:
            self.statement(statement)

    def statement(self, statement: Statement) -> None:
        match statement:
            case Value():
                self.values[statement] = self._value(statement)
            case nodes.Store(buffer=buffer, value=value) if is_in_registers(buffer):
                self.registers[buffer] = self.over(value, statement.tile)
            case nodes.Store(value=value):
                self.store(statement, self.over(value, statement.tile))
            case nodes.ForLoop():
                self._loop(statement)
            case nodes.IfInRange():
                self._if_in_range(statement)
            case nodes.Allocate():
                pass
            case _:
                raise NotImplementedError(type(statement))

    def over(self, value: Value, tile: Tile) -> jax.Array:
        return self.spread(self.values[value], value.tile, tile)

    def _loop(self, loop: nodes.ForLoop) -> None:
        stops = (self.index(stop, SCALAR) for stop in loop.stops())
        stop = functools.reduce(lax.min, stops, self.number(loop.variable.extent))
        starts = (self.index(start, SCALAR) for start in loop.starts())
        start = functools.reduce(lax.max, starts, self.number(0))
        self._carry(loop, lambda step, state: lax.fori_loop(start, stop, step, state))

    def _if_in_range(self, case: nodes.IfInRange) -> None:
        value = self.index(case.value, SCALAR)
        runs = (value >= 0) & (value < case.variable.extent)
        self._carry(case, lambda step, old: lax.cond(runs, lambda: step(value, old), lambda: old))

    def _carry(self, block: nodes.Block, control: Callable[[Step, State], State]) -> None:
        """Run a block's body under `control`, with the registers that it writes as its state."""
        stored = {s.buffer for s in nodes.walk(block.body) if isinstance(s, nodes.Store)}
        before = dict(self.registers)
        carried = [buffer for buffer in before if buffer in stored]

        def step(value: jax.Array, state: State) -> State:
            self.values[block.variable] = value
            self.registers = before | dict(zip(carried, state, strict=True))
            self.block(block.body)
            return [self.registers[buffer] for buffer in carried]

        state = control(step, [before[buffer] for buffer in carried])
        self.registers = before | dict(zip(carried, state, strict=True))

    def _value(self, value: Value) -> jax.Array:
        tile = value.tile
        match value:
            case nodes.Constant(literal=literal):
                if literal.dtype == U64:  # Pallas cannot lower an integer of 2^63 or more
                    return bitcast(lax.full((), Literal(literal.bits, I64).array), U64)
                return lax.full((), literal.array)
            case nodes.IndexValue(index=index):
                return self.apply("convert", [self.index(index, tile)], value.dtype, tile)
            case nodes.Mask(predicate=predicate):
                return self.holds(predicate, tile)
            case nodes.Compute(operation=operation, operands=operands):
                blocks = [self.over(operand, tile) for operand in operands]
                return self.apply(operation, blocks, value.dtype, tile)
            case nodes.TileReduce(operation=operation, operand=operand, axes=axes):
                block = self.over(operand, operand.tile | axes)
                for axis, variable in reversed(list(enumerate(in_order(operand.tile | axes)))):
                    block = self.fold(operation, block, axis) if variable in axes else block
                return block
            case nodes.Contract():
                return self._contract(value)
            case nodes.Load(buffer=buffer) if is_in_registers(buffer):
                return lax.reshape(self.registers[buffer], shape_of(tile))
            case nodes.Load():
                return self.load(value)
        raise NotImplementedError(type(value))

    def _contract(self, matmul: nodes.Contract) -> jax.Array:
        axis = matmul.axis
        left, right = (self.over(x, x.tile | {axis}) for x in matmul.sides)
        summed = [in_order(x.tile | {axis}).index(axis) for x in matmul.sides]
        if self.interpret:
            return interpreted.contract([left, right], summed, matmul.dtype)
        numbers = ((summed[:1], summed[1:]), ((), ()))
        precision = lax.Precision[matmul.precision.upper()]
        return lax.dot_general(left, right, numbers, precision, matmul.dtype)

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
            tests.append(self.spread(test, own, tile))
        return functools.reduce(lax.bitwise_and, tests)

    def number(self, value: int) -> jax.Array:
        return lax.full((), value, self.index_type)

    def index(self, index: Index, tile: Tile) -> jax.Array:
        """Compute an index. Terms are summed over their own small tiles first, to save work."""
        sums = {SCALAR: self.number(index.constant)}
        for atom, coefficient in index.terms:
            own, term = tile_of([Index(((atom, 1),))]), self._atom(atom)
            if coefficient != 1:
                term = lax.mul(term, self.spread(self.number(coefficient), SCALAR, own))
            sums[own] = lax.add(sums[own], term) if own in sums else term
        return functools.reduce(lax.add, (self.spread(x, own, tile) for own, x in sums.items()))

    def _atom(self, atom: Atom) -> jax.Array:
        if isinstance(atom, TileVar):
            return self.iota(atom).astype(self.index_type)
        if isinstance(atom, Var):
            return self.values[atom]
        if isinstance(atom, DynamicIndex):
            return self.values[atom.source].astype(self.index_type)
        numerator, lowest = atom.made_positive()
        own = tile_of([numerator])
        quotient = lax.div(self.index(numerator, own), self.index(Index.of(atom.divisor), own))
        return lax.add(quotient, self.index(Index.of(lowest), own)) if lowest else quotient
