"""Writes kernels. Each value is made once, in the outermost block that has all it needs.

That is common-subexpression elimination and loop-invariant code motion, with constant folding.
A load is never moved over a store to its buffer, nor merged with a load from before that store.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from fusedsl.errors import InternalError
from fusedsl.ir.dtypes import BOOL, DType, widened
from fusedsl.ir.folding import fold_constants
from fusedsl.ir.index import ALWAYS, NEVER, Coordinates, DynamicIndex, Index, Predicate, Var
from fusedsl.ir.nodes import Literal
from fusedsl.ir.operations import OPERATIONS
from fusedsl.kernel import nodes
from fusedsl.kernel.accesses import spans_of
from fusedsl.kernel.nodes import Buffer, Constant, Load, Memory, Statement, Tile, Value
from fusedsl.kernel.rewiring import remove_dead_code


@dataclass
class _Scope:
    facts: Predicate
    statements: list[Statement] = field(default_factory=list)
    known: dict[tuple[Any, ...], Value] = field(default_factory=dict)
    stored: set[Buffer] = field(default_factory=set)  # so far, in it or in a block inside it
    hoisted: set[Buffer] = field(default_factory=set)  # whose loads have been moved out of it
    floor: int = 0  # the outermost level that a value may move to: none leaves a branch


class Builder:
    def __init__(self) -> None:
        self._scopes = [_Scope(ALWAYS)]
        self._levels: dict[Var | Value, int] = {}  # the grid's variables and tiles' are at 0
        self._data: dict[Value, DynamicIndex] = {}
        self._versions: Counter[Buffer] = Counter()  # the stores to each so far
        self._numbers = count()

    @property
    def level(self) -> int:
        """Return how many blocks are open."""
        return len(self._scopes) - 1

    def finish(self) -> list[Statement]:
        return remove_dead_code(self._scopes[0].statements)

    def variable(self, hint: str, extent: int) -> Var:
        return Var(f"{hint}{next(self._numbers)}", extent)

    def loop(self, variable: Var, limit: Predicate = ALWAYS) -> AbstractContextManager[None]:
        """Open a loop. One of a single iteration vanishes."""
        if variable.extent == 1:
            return nullcontext()
        limit = limit.given(self._scopes[-1].facts)
        own = Predicate(tuple(c for c in limit.constraints if c.coefficient(variable)))
        return self._block(nodes.ForLoop(variable, [], own), own)

    def if_in_range(self, variable: Var, value: Index) -> AbstractContextManager[None]:
        return self._block(nodes.IfInRange(variable, [], value), ALWAYS)

    @contextmanager
    def branch(self, number: Index) -> Iterator[None]:
        """Open a block that runs only if `number` is zero, and out of which no work is hoisted."""
        with self.if_in_range(self.variable("branch", 1), number):
            self._scopes[-1].floor = self.level
            yield

    def reorder(self, order: Callable[[Sequence[Statement]], Sequence[Statement]]) -> None:
        """Put the statements of the current block, so far, in another order."""
        statements = self._scopes[-1].statements
        statements[:] = order(statements)

    def exit_unless(self, test: Value) -> None:
        self._scopes[-1].statements.append(nodes.ExitUnless(test))

    @contextmanager
    def outside(self, level: int) -> Iterator[None]:
        """Write into the open block of this level, before the block that is open inside it."""
        inner = self._scopes[level + 1 :]
        del self._scopes[level + 1 :]
        yield
        self._scopes += inner

    @contextmanager
    def _block(self, block: nodes.Block, facts: Predicate) -> Iterator[None]:
        outer = self._scopes[-1]
        self._scopes.append(_Scope(outer.facts & facts, block.body, floor=outer.floor))
        self._levels[block.variable] = self.level
        yield
        self._scopes.pop()
        self._scopes[-1].statements.append(block)  # only now, after what was hoisted out of it

    def allocate(self, hint: str, dtype: DType, shape: Sequence[int], memory: Memory) -> Buffer:
        buffer = Buffer(f"{hint}_{next(self._numbers)}", dtype, tuple(shape), memory)
        self._scopes[-1].statements.append(nodes.Allocate(buffer))
        return buffer

    def store(
        self, buffer: Buffer, offset: Index, value: Value, predicate: Predicate = ALWAYS
    ) -> None:
        predicate = predicate.given(self._scopes[-1].facts)
        if predicate == NEVER:
            return
        self._note_store(buffer)
        self._scopes[-1].statements.append(nodes.Store(buffer, offset, predicate, value))

    def launch(self, kernel: nodes.Kernel, places: Sequence[nodes.Place]) -> None:
        for place in places[len(kernel.inputs) :]:
            for span, _ in spans_of(place):
                self._note_store(span.buffer)
        self._scopes[-1].statements.append(nodes.Launch(kernel, tuple(places)))

    def _note_store(self, buffer: Buffer) -> None:
        if buffer.is_read_only or any(buffer in scope.hoisted for scope in self._scopes):
            raise InternalError(f"{buffer.name} is stored to where its loads take it as unchanged")
        self._versions[buffer] += 1
        for scope in self._scopes:
            scope.stored.add(buffer)

    def prefetch(self, prefetch: nodes.Prefetch) -> None:
        self._scopes[-1].statements.append(prefetch)

    def load(
        self,
        buffer: Buffer,
        offset: Index,
        predicate: Predicate = ALWAYS,
        written_at: int | None = None,
        coordinates: Coordinates = (),
    ) -> Value:
        """Load a tile, as far out as the level `written_at` if its indices allow that.

        No open block inside that level may go on to store to `buffer`. By default the load of a
        read-only buffer may leave all blocks, and any other stays in the current one.
        """
        if buffer.memory is Memory.ACCUMULATOR:
            return self._append(Load(buffer.dtype, buffer, offset, predicate), self.level)
        if written_at is None:
            written_at = 0 if buffer.is_read_only else self.level
        stored_at = (n for n, scope in enumerate(self._scopes) if buffer in scope.stored)
        level = max(written_at, *stored_at, self._level_of([offset, *predicate.constraints]))
        predicate = predicate.given(self._scopes[level].facts)
        if predicate == NEVER:
            return self.constant(0, buffer.dtype)
        for scope in self._scopes[level + 1 :]:
            scope.hoisted.add(buffer)
        version = self._versions[buffer]
        parts = buffer.dtype, buffer, offset, predicate, coordinates
        return self._value(level, Load, *parts, version=version)

    def constant(self, value: Any, dtype: DType) -> Value:
        return self.literal(Literal.of(value, dtype))

    def literal(self, literal: Literal) -> Value:
        return self._value(0, Constant, literal.dtype, literal)

    def index_value(self, index: Index, dtype: DType) -> Value:
        if not index.terms:
            return self.constant(index.constant, dtype)
        return self._value(self._level_of([index]), nodes.IndexValue, dtype, index)

    def as_index(self, value: Value, extent: int) -> Index:
        """Turn an integer value, which must lie in `range(extent)`, into an index."""
        if isinstance(value, Constant):
            return Index.of(value.literal.value)
        if value not in self._data:
            self._data[value] = DynamicIndex(f"d{next(self._numbers)}", extent, value)
        return Index.of(self._data[value])

    def holds(self, predicate: Predicate) -> Value:
        predicate = predicate.given(self._scopes[-1].facts)
        if predicate in (ALWAYS, NEVER):
            return self.constant(predicate == ALWAYS, BOOL)
        return self._value(self._level_of(predicate.constraints), nodes.Mask, BOOL, predicate)

    def compute(self, operation: str, *operands: Value, dtype: DType | None = None) -> Value:
        if dtype is None:
            dtype = BOOL if OPERATIONS[operation].result == "bool" else operands[-1].dtype
        literals = [x.literal if isinstance(x, Constant) else None for x in operands]
        if folded := fold_constants(operation, operands, literals, dtype, self.literal):
            return folded
        level = max(self._levels[operand] for operand in operands)
        return self._value(level, nodes.Compute, dtype, operation, operands)

    def convert(self, value: Value, dtype: DType) -> Value:
        return value if value.dtype == dtype else self.compute("convert", value, dtype=dtype)

    def fold(self, operation: str, value: Value, axes: Tile) -> Value:
        if not axes:
            return value
        level = self._levels[value]
        return self._value(level, nodes.TileReduce, value.dtype, operation, value, axes)

    def contract(self, left: Value, right: Value, axes: Tile, precision: str) -> Value:
        wide, rows, columns = widened(left.dtype), left.tile - axes, right.tile - axes
        if len(axes) == len(rows) == len(columns) == 1 and rows != columns:
            level = max(self._levels[left], self._levels[right])
            return self._value(level, nodes.Contract, wide, left, right, *axes, precision)
        products = self.compute("mul", self.convert(left, wide), self.convert(right, wide))
        return self.fold("add", products, axes)

    def multiply_add(self, left: Value, right: Value, total: Value) -> Value:
        level = max(self._levels[operand] for operand in (left, right, total))
        return self._value(level, nodes.MultiplyAdd, total.dtype, left, right, total)

    def clone_buffer(self, old: Buffer) -> Buffer:
        return self.allocate(old.name, old.dtype, old.shape, old.memory)

    def clone_value(self, value: Value, new: Mapping[Any, Any], at: Mapping[Any, Index]) -> Value:
        """Copy a value of another kernel, with `new` operands and buffers, and variables `at`."""
        match value:
            case Constant(literal=literal):
                return self.literal(literal)
            case nodes.IndexValue(index=index):
                return self.index_value(index.substitute(at), value.dtype)
            case nodes.Mask(predicate=predicate):
                return self.holds(predicate.substitute(at))
            case nodes.Compute(operation=operation, operands=operands):
                return self.compute(operation, *(new[x] for x in operands), dtype=value.dtype)
            case nodes.TileReduce(operation=operation, operand=operand, axes=axes):
                return self.fold(operation, new[operand], axes)
            case Load(buffer=buffer, offset=offset, predicate=predicate):
                buffer, offset = new.get(buffer, buffer), offset.substitute(at)
                # The old predicate may rely on the limits of the loops around it: do not hoist.
                return self.load(buffer, offset, predicate.substitute(at), self.level)
        raise NotImplementedError(type(value))

    def _level_of(self, indices: Sequence[Index]) -> int:
        leaves = [leaf for index in indices for leaf in index.leaves]
        sources = [leaf.source if isinstance(leaf, DynamicIndex) else leaf for leaf in leaves]
        return max((self._levels.get(source, 0) for source in sources), default=0)

    def _value(self, level: int, kind: type[Value], *content: Any, version: int = 0) -> Value:
        level = level if kind is Constant else max(level, self._scopes[-1].floor)
        known, key = self._scopes[level].known, (kind, version, *content)
        if key not in known:
            known[key] = self._append(kind(*content), level)
        return known[key]

    def _append(self, value: Value, level: int) -> Value:
        self._scopes[level].statements.append(value)
        self._levels[value] = level
        return value
