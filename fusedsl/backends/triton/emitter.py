"""From a Kernel to a Pallas kernel for Triton. A tile is a block, and every access is masked."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt

from fusedsl.backends.triton.elementwise import apply
from fusedsl.backends.triton.folds import fold_axis
from fusedsl.ir.dtypes import I32, I64, DType
from fusedsl.ir.index import Atom, Data, Index, Var
from fusedsl.ir.predicate import Predicate
from fusedsl.kernel import nodes
from fusedsl.kernel.nodes import Buffer, Kernel, Memory, Statement, Tile, TileVar, Value

ELEMENTS_PER_WARP = 512


def launch(kernel: Kernel, name: str, interpret: bool, *operands: jax.Array) -> list[jax.Array]:
    def body(*refs: Any) -> None:
        _Emitter(kernel, refs, interpret).block(kernel.body)

    largest = max(math.prod(shape_of(statement.tile)) for statement in nodes.walk(kernel.body))
    call = pl.pallas_call(
        body,
        out_shape=[jax.ShapeDtypeStruct((b.size,), b.dtype) for b in kernel.outputs],
        grid=(kernel.programs,),
        compiler_params=plt.CompilerParams(num_warps=min(max(largest // ELEMENTS_PER_WARP, 1), 32)),
        interpret=interpret,
        name=name,
    )
    results = call(*(operand.reshape(-1) for operand in operands))
    return [flat.reshape(b.shape) for flat, b in zip(results, kernel.outputs, strict=True)]


def shape_of(tile: Tile) -> tuple[int, ...]:
    extents = {variable.position: variable.extent for variable in tile}
    return tuple(extents.get(p, 1) for p in range(max(extents, default=-1), -1, -1))


def _index_type(kernel: Kernel) -> DType:
    indices = (index for statement in nodes.walk(kernel.body) for index in statement.indices)
    return I32 if all(index.fits(31) for index in indices) else I64


class _Emitter:
    def __init__(self, kernel: Kernel, refs: Sequence[Any], interpret: bool) -> None:
        self.interpret, self.index_type = interpret, _index_type(kernel)
        self.refs = dict(zip([*kernel.inputs, *kernel.outputs], refs, strict=True))
        self.values: dict[Value | Var, jax.Array] = {}
        # There is no scratch memory: a private buffer is a variable, and holds one whole tile.
        self.private: dict[Buffer, jax.Array] = {}
        rest = pl.program_id(0).astype(self.index_type)
        for variable in reversed(kernel.grid):
            self.values[variable] = lax.rem(rest, self._number(variable.extent))
            rest = lax.div(rest, self._number(variable.extent))

    def block(self, statements: Sequence[Statement]) -> None:
        for statement in statements:
            match statement:
                case Value():
                    self.values[statement] = self._value(statement)
                case nodes.Store():
                    self._store(statement)
                case nodes.ForLoop():
                    self._loop(statement)
                case nodes.Allocate():
                    pass
                case _:
                    raise NotImplementedError(type(statement))

    def _loop(self, loop: nodes.ForLoop) -> None:
        stored = {s.buffer for s in nodes.walk(loop.body) if isinstance(s, nodes.Store)}
        before = dict(self.private)
        carried = [buffer for buffer in before if buffer in stored]

        def step(counter: jax.Array, state: list[jax.Array]) -> list[jax.Array]:
            self.values[loop.variable] = counter
            self.private = before | dict(zip(carried, state, strict=True))
            self.block(loop.body)
            return [self.private[buffer] for buffer in carried]

        stops = map(self._index, loop.stops())
        stop = functools.reduce(lax.min, stops, self._number(loop.variable.extent))
        state = lax.fori_loop(self._number(0), stop, step, [before[buffer] for buffer in carried])
        self.private = before | dict(zip(carried, state, strict=True))

    def _value(self, value: Value) -> jax.Array:
        shape = shape_of(value.tile)
        match value:
            case nodes.Constant(literal=literal):
                return lax.full((), literal.array)
            case nodes.IndexValue(index=index):
                return apply("convert", [self._index(index)], value.dtype, self.interpret)
            case nodes.Holds(predicate=predicate):
                return self._holds(predicate)
            case nodes.Compute(operation=operation, operands=operands):
                blocks = [jnp.broadcast_to(self.values[operand], shape) for operand in operands]
                return apply(operation, blocks, value.dtype, self.interpret)
            case nodes.Fold(operation=operation, operand=operand, axes=axes):
                block = jnp.broadcast_to(self.values[operand], shape_of(operand.tile | axes))
                for variable in sorted(axes, key=lambda v: v.position):
                    block = fold_axis(
                        operation, block, block.ndim - 1 - variable.position, self.interpret
                    )
                return _with_shape(block, shape)
            case nodes.Load(buffer=buffer) if buffer.memory is not Memory.GLOBAL:
                return _with_shape(self.private[buffer], shape)
            case nodes.Load(buffer=buffer):
                offsets, mask = self._addressed(value)
                other = None if mask is None else jnp.zeros(shape, value.dtype)
                return plt.load(self.refs[buffer].at[offsets], mask=mask, other=other)
        raise NotImplementedError(type(value))

    def _store(self, store: nodes.Store) -> None:
        block = jnp.broadcast_to(self.values[store.value], shape_of(store.tile))
        if store.buffer.memory is not Memory.GLOBAL:
            self.private[store.buffer] = block
            return
        offsets, mask = self._addressed(store)
        if mask is not None and self.interpret:
            # The interpreter writes old values back in masked lanes, over what other lanes store.
            offsets = jnp.where(mask, offsets, store.buffer.size)
        plt.store(self.refs[store.buffer].at[offsets], block, mask=mask)

    def _addressed(self, access: nodes.Load | nodes.Store) -> tuple[jax.Array, jax.Array | None]:
        shape = shape_of(access.tile)
        offsets = jnp.broadcast_to(self._index(access.offset), shape)
        if not access.predicate.margins:
            return offsets, None
        return offsets, jnp.broadcast_to(self._holds(access.predicate), shape)

    def _holds(self, predicate: Predicate) -> jax.Array:
        tests = []
        for margin in predicate.margins:
            # As `rising < bound`, in which Triton can see how many neighbours agree.
            rising = Index(tuple((atom, -c) for atom, c in margin.terms if c < 0))
            tests.append(self._index(rising) < self._index(margin + rising + 1))
        return functools.reduce(jnp.logical_and, tests)

    def _number(self, value: int) -> jax.Array:
        return lax.full((), value, self.index_type)

    def _index(self, index: Index) -> jax.Array:
        terms = [
            self._atom(a) if c == 1 else self._atom(a) * self._number(c) for a, c in index.terms
        ]
        if index.constant or not terms:
            terms.append(self._number(index.constant))
        return functools.reduce(jnp.add, sorted(terms, key=jnp.size))

    def _atom(self, atom: Atom) -> jax.Array:
        if isinstance(atom, TileVar):
            return _with_shape(lax.iota(I32, atom.extent), shape_of(Tile([atom]))).astype(
                self.index_type
            )
        if isinstance(atom, Var):
            return self.values[atom]
        if isinstance(atom, Data):
            return self.values[atom.source].astype(self.index_type)
        numerator, lowest = atom.made_positive()
        return lax.div(self._index(numerator), self._number(atom.divisor)) + self._number(lowest)


def _with_shape(block: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Add and drop axes of length one."""
    return block.reshape(shape) if block.ndim else jnp.broadcast_to(block, shape)
