"""From contractions to a warpgroup's tensor cores, before `copies.py` moves their factors.

- A factor that is merely loaded never enters registers. The copy engine's zeros do its masking.
- A computed one is stored in shared memory, unless it is a left factor of halves.
- The sum that a product is added to is given to the tensor cores as their start.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from fusedsl.errors import Refusal
from fusedsl.ir.index import Index
from fusedsl.ir.nodes import Literal
from fusedsl.ir.predicate import ALWAYS, Predicate
from fusedsl.kernel import nodes
from fusedsl.kernel.accesses import in_context
from fusedsl.kernel.copy_nodes import ComputedFactor, FactorLoad, TensorProduct
from fusedsl.kernel.nodes import (
    Compute,
    Constant,
    Contract,
    Kernel,
    Load,
    Memory,
    Statement,
    Store,
    TileVar,
    Value,
)
from fusedsl.kernel.rewiring import rewired
from fusedsl.kernel.threads import Fragment, Placements
from fusedsl.kernel.tiles import in_order, is_in_registers
from fusedsl.kernel.windows import BLOCK_ROWS, SWIZZLES, alignment, swizzled_window
from fusedsl.schedule.footprint import suits_tensor_cores
from fusedsl.schedule.target import TENSOR_ROWS

_UNITS = {Fragment.ROWS: TENSOR_ROWS, Fragment.COLUMNS: 8}
_MOST_COLUMNS = 256

Factors = dict[Value, FactorLoad | ComputedFactor]


class _Use(NamedTuple):
    factor: Value
    axis: TileVar
    is_left: bool


def use_tensor_cores(kernel: Kernel) -> tuple[Kernel, Placements] | Refusal:
    products = nodes.products_of(kernel)
    if reason := next(filter(None, map(_unsuitable, products)), None):
        return Refusal(reason)
    uses = [_Use(x, p.axis, x is _sides(p)[0]) for p in products for x in p.arguments]
    facts = {s: Predicate.all_of(context.facts) for s, context in in_context(kernel.body)}
    # Both factors of a product need the same swizzle. The widest that lets most be copied wins.
    sides = [(v.extent * x.factor.dtype.itemsize) for x in uses for v in x.factor.tile]
    choices = (_factors(uses, facts, swizzle) for swizzle in SWIZZLES if swizzle <= min(sides))
    factors = max(choices, key=lambda own: sum(isinstance(x, FactorLoad) for x in own.values()))
    if reason := next(filter(None, (_unreadable(use, factors) for use in uses)), None):
        return Refusal(reason)
    body = list(_Rewriter(kernel, factors).block(kernel.body))
    kernel = replace(kernel, body=_without_unused(body))
    placements = _fragments(kernel)
    return placements if isinstance(placements, Refusal) else (kernel, placements)


def _unsuitable(product: Contract) -> str | None:
    dtype = product.left.dtype
    if not suits_tensor_cores(dtype, product.precision):
        return f"tensor cores cannot multiply {dtype} at {product.precision} precision"
    if any(product.axis not in factor.tile for factor in product.arguments):
        return "a factor does not vary along the axis that is summed"
    if in_order(product.tile)[1].extent > _MOST_COLUMNS:
        return f"a product's tile has more than {_MOST_COLUMNS} columns"
    if min(v.extent for v in (*product.tile, product.axis)) * dtype.itemsize < min(SWIZZLES):
        return f"a factor's tile has a side of under {min(SWIZZLES)} bytes"
    return None


def _sides(product: Contract) -> list[Value]:
    """The factor that has the rows, and the one that has the columns."""
    return sorted(product.arguments, key=lambda x: in_order(product.tile)[0] not in x.tile)


def _is_zero(value: Value) -> bool:
    return isinstance(value, Constant) and value.literal == Literal.of(0, value.dtype)


def _loaded(factor: Value) -> tuple[Load, Predicate] | None:
    """The load that it is, and where it is that and not zero."""
    match factor:
        case Load(buffer=nodes.Buffer(memory=Memory.GLOBAL)) if not any(
            value.tile for value in factor.uses()
        ):
            return factor, ALWAYS
        case Compute(operation="select", operands=(nodes.Holds() as real, inside, outside)):
            found = _loaded(inside) if _is_zero(outside) and inside.tile == factor.tile else None
            return found and (found[0], found[1] & real.predicate)
    return None


def _factors(uses: Sequence[_Use], facts: Mapping[Statement, Predicate], swizzle: int) -> Factors:
    """Those that will lie in shared memory."""
    factors: Factors = {}
    for factor, _, is_left in uses:
        if loaded := _loaded(factor):
            load, real = loaded
            axes = tuple(sorted(load.tile, key=load.offset.coefficient, reverse=True))
            if swizzled_window(load, axes, facts[factor], swizzle, real):
                parts = load.dtype, load.buffer, load.offset, load.predicate
                factors[factor] = FactorLoad(*parts, axes, swizzle, real)
                continue
        if not is_left or factor.dtype.itemsize > 2:
            factors[factor] = ComputedFactor(factor.dtype, factor, swizzle)
    return factors


def _unreadable(use: _Use, factors: Factors) -> str | None:
    shared = factors.get(use.factor)
    if isinstance(shared, ComputedFactor) and (loaded := _loaded(use.factor)):
        array = f"{loaded[0].buffer.dtype}{list(loaded[0].buffer.shape)}"
        block = f"{BLOCK_ROWS} rows of {min(SWIZZLES)} bytes"
        return f"the factor {array} is not read in whole, aligned blocks of {block}"
    axes = shared.axes if isinstance(shared, FactorLoad) else in_order(use.factor.tile)
    if use.factor.dtype.itemsize > 2 and axes[-1] != use.axis:
        return "a float32 factor is not contiguous along the axis that is summed"
    return None


class _Rewriter:
    def __init__(self, kernel: Kernel, factors: Factors) -> None:
        self.factors = factors
        self.new: dict[Value, Value] = {}
        self.shared: dict[Value, Value] = {}
        self.users: dict[Value, list[Statement]] = defaultdict(list)
        for statement in nodes.walk(kernel.body):
            for value in statement.uses():
                self.users[value].append(statement)

    def block(self, statements: Sequence[Statement]) -> Iterator[Statement]:
        for old in statements:
            if isinstance(old, nodes.Block):
                yield replace(rewired(old, self.new), body=list(self.block(old.body)))
            elif isinstance(old, Value):
                yield from (made := self._value(old))
                self.new[old] = made[-1]
                if old in self.factors:
                    self.shared[old] = rewired(self.factors[old], self.new)
                    yield self.shared[old]
            else:
                yield rewired(old, self.new)

    def _value(self, value: Value) -> list[Value]:
        match value:
            case Contract():
                zero = Constant(value.dtype, Literal.of(0, value.dtype))
                return [zero, self._product(value, zero)]
            case (
                Compute(operation="add", operands=(Contract() as product, total))
                | Compute(operation="add", operands=(total, Contract() as product))
            ) if self._starts(total, product):
                return [self._product(product, self.new[total])]
        return [rewired(value, self.new)]

    def _starts(self, total: Value, product: Contract) -> bool:
        """Only the product's own sum may: any other addition has a rounding of its own."""
        is_sum = isinstance(total, Load) and total.buffer.memory is Memory.ACCUMULATOR
        fits = _is_zero(total) or (is_sum and total.tile == product.tile)
        return fits and len(self.users[product]) == 1

    def _product(self, product: Contract, total: Value) -> Value:
        left, right = (self.shared.get(x, self.new[x]) for x in _sides(product))
        return TensorProduct(product.dtype, left, right, product.axis, product.precision, total)


def _without_unused(body: list[Statement]) -> list[Statement]:
    needed: set[Statement] = set()
    for statement in reversed(list(nodes.walk(body))):
        if statement in needed or not isinstance(statement, Value):
            needed.update([statement, *statement.uses()])

    def kept(statements: Sequence[Statement]) -> list[Statement]:
        own = (statement for statement in statements if statement in needed)
        return [replace(s, body=kept(s.body)) if isinstance(s, nodes.Block) else s for s in own]

    return kept(body)


def _fragments(kernel: Kernel) -> Placements | Refusal:
    """Every tile in registers lies as a product does, or as its rows or columns."""
    statements = [s for s in nodes.walk(kernel.body) if not isinstance(s, FactorLoad)]
    tiles = [statement.tile for statement in statements]
    tiles += [s.operand.tile | s.axes for s in statements if isinstance(s, nodes.Fold)]
    matrices = [in_order(tile) for tile in tiles if len(tile) > 1]
    rows = {variable for *outer, _ in matrices for variable in outer}
    if any(len(matrix) > 2 or matrix[-1] in rows for matrix in matrices):
        return Refusal(
            "an axis would be the rows of one tile in registers and the columns of another"
        )
    placements = {v: Fragment.ROWS if v in rows else Fragment.COLUMNS for t in tiles for v in t}
    for variable, fragment in placements.items():
        if variable.extent % _UNITS[fragment]:
            what = f"{_UNITS[fragment]} {fragment.name.lower()}"
            return Refusal(f"tensor cores take {what} at a time, and a tile has {variable.extent}")
    for access in statements:
        if isinstance(access, Load | Store) and not is_in_registers(access.buffer):
            columns = [v for v in access.tile - rows if access.offset.coefficient(v) == 1]
            if any(alignment(access.offset - Index.of(v)) % 2 for v in columns):
                array = f"{access.buffer.dtype}{list(access.buffer.shape)}"
                return Refusal(f"the rows of {array} do not start at aligned pairs of elements")
    return placements
