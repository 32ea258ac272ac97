"""Gives each matmul to `wgmma`, the instruction by which a warpgroup drives the tensor cores.

    a = select(k < 100, x[m, k], 0); b = exp(w[k, n])        a = operand x[m, k]
    sum = sum + contract(a, b) over k                  ->    b = shared(exp(w[k, n]))
                                                             sum = wgmma(a, b, sum)

- An operand that is merely loaded never enters registers. TMA's zeros do its masking (tma.py).
- A computed one is stored in shared memory, unless it is a left operand of 16-bit floats.
- The sum that a matmul is added to becomes the accumulator of its `wgmma`.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, cast

from fusedsl.backends.mosaic.boxes import BLOCK_ROWS, SWIZZLES, swizzled_box
from fusedsl.backends.mosaic.nodes import ComputedOperand, LoadedOperand, UnsupportedError, Wgmma
from fusedsl.ir.index import ALWAYS, Predicate
from fusedsl.ir.nodes import Literal
from fusedsl.kernel import nodes
from fusedsl.kernel.accesses import in_context
from fusedsl.kernel.nodes import Compute, Constant, Contract, Load, Memory, Statement, Value
from fusedsl.kernel.rewiring import map_statements, remove_dead_code, rewire
from fusedsl.kernel.tiles import in_order
from fusedsl.machine.facts import Target

_MOST_N = 256  # that one `wgmma` takes

Operands = dict[Value, LoadedOperand | ComputedOperand]


class _Use(NamedTuple):
    operand: Value
    axis: nodes.TileVar
    is_left: bool


def use_tensor_cores(kernel: nodes.Kernel, target: Target) -> nodes.Kernel:
    if not (matmuls := nodes.matmuls_of(kernel)):
        return kernel
    for matmul in matmuls:
        _check_suitable(matmul, target)
    uses = [_Use(x, p.axis, x is p.sides[0]) for p in matmuls for x in p.arguments]
    facts = {s: Predicate.all_of(context.facts) for s, context in in_context(kernel.body)}
    # Both operands of a matmul need the same swizzle. The widest that lets most be copied wins.
    sides = [(v.extent * x.operand.dtype.itemsize) for x in uses for v in x.operand.tile]
    choices = (_shared_operands(uses, facts, width) for width in SWIZZLES if width <= min(sides))
    operands = max(choices, key=lambda own: sum(isinstance(x, LoadedOperand) for x in own.values()))
    for use in uses:
        _check_readable(use, operands)
    return replace(kernel, body=remove_dead_code(_with_wgmma(kernel.body, operands)))


def _check_suitable(matmul: Contract, target: Target) -> None:
    dtype, precision = matmul.left.dtype, matmul.precision
    if not target.has_matrix_unit_for(dtype, precision):
        raise UnsupportedError(f"tensor cores cannot multiply {dtype} at {precision} precision")
    if any(matmul.axis not in operand.tile for operand in matmul.arguments):
        raise UnsupportedError("a factor does not vary along the axis that is summed")
    if in_order(matmul.tile)[1].extent > _MOST_N:
        raise UnsupportedError(f"a product's tile has more than {_MOST_N} columns")
    if min(v.extent for v in (*matmul.tile, matmul.axis)) * dtype.itemsize < min(SWIZZLES):
        raise UnsupportedError(f"a factor's tile has a side of under {min(SWIZZLES)} bytes")


def _is_zero(value: Value) -> bool:
    return isinstance(value, Constant) and value.literal == Literal.of(0, value.dtype)


def _as_load(operand: Value) -> tuple[Load, Predicate] | None:
    """See `operand` as a load where a predicate holds, and as zero elsewhere, if it is that."""
    match operand:
        case Load(buffer=nodes.Buffer(memory=Memory.GLOBAL)):
            return None if any(value.tile for value in operand.uses()) else (operand, ALWAYS)
        case Compute(operation="select", operands=(nodes.Mask() as real, inside, outside)):
            found = _as_load(inside) if _is_zero(outside) and inside.tile == operand.tile else None
            return found and (found[0], found[1] & real.predicate)
    return None


def _shared_operands(
    uses: Sequence[_Use], facts: Mapping[Statement, Predicate], swizzle: int
) -> Operands:
    """Say how each operand that `wgmma` reads from shared memory gets there."""
    operands: Operands = {}
    for operand, _, is_left in uses:
        if loaded := _as_load(operand):
            load, real = loaded
            axes = tuple(sorted(load.tile, key=load.offset.coefficient, reverse=True))
            if swizzled_box(load, axes, facts[operand], swizzle, real):
                parts = load.dtype, load.buffer, load.offset, load.predicate
                operands[operand] = LoadedOperand(*parts, axes, swizzle, real)
                continue
        if not is_left or operand.dtype.itemsize > 2:
            operands[operand] = ComputedOperand(operand.dtype, operand, swizzle)
    return operands


def _check_readable(use: _Use, operands: Operands) -> None:
    shared = operands.get(use.operand)
    if isinstance(shared, ComputedOperand) and (loaded := _as_load(use.operand)):
        blocks = f"whole, aligned blocks of {BLOCK_ROWS} rows of {min(SWIZZLES)} bytes"
        raise UnsupportedError(f"the factor {loaded[0].buffer.type_name} is not read in {blocks}")
    axes = shared.axes if isinstance(shared, LoadedOperand) else in_order(use.operand.tile)
    if use.operand.dtype.itemsize > 2 and axes[-1] != use.axis:
        raise UnsupportedError("a float32 factor is not contiguous along the axis that is summed")


def _with_wgmma(body: Sequence[Statement], operands: Operands) -> list[Statement]:
    new: dict[Value, Value] = {}
    shared: dict[Value, Value] = {}
    readers = Counter(value for statement in nodes.walk(body) for value in statement.uses())

    def wgmma(matmul: Contract, total: Value) -> Value:
        left, right = (shared.get(x, new[x]) for x in matmul.sides)
        return Wgmma(matmul.dtype, left, right, matmul.axis, matmul.precision, total)

    def replacement(old: Statement) -> Iterator[Statement]:
        match old:
            case Contract():
                yield (zero := Constant(old.dtype, Literal.of(0, old.dtype)))
                yield wgmma(old, zero)
            case (
                Compute(operation="add", operands=(Contract() as matmul, total))
                | Compute(operation="add", operands=(total, Contract() as matmul))
            ) if readers[matmul] == 1 and _is_sum_of(total, matmul):
                yield wgmma(matmul, new[total])
            case _:
                yield rewire(old, new)

    def rule(old: Statement) -> Iterator[Statement]:
        yield from (made := list(replacement(old)))
        if isinstance(old, Value):
            new[old] = cast(Value, made[-1])
            if old in operands:
                shared[old] = rewire(operands[old], new)
                yield shared[old]

    return map_statements(body, rule)


def _is_sum_of(total: Value, matmul: Contract) -> bool:
    """Tell whether `total` is the matmul's own sum. Any other addition has its own rounding."""
    is_sum = isinstance(total, Load) and total.buffer.memory is Memory.ACCUMULATOR
    return _is_zero(total) or (is_sum and total.tile == matmul.tile)
