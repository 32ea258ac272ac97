"""Proofs, by isl, that a kernel stays inside its buffers and that its programs do not race.

Running a kernel shows neither: Pallas's interpreter clamps what is out of bounds and runs programs
one after another, and a processor seldom minds a stray read.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import fields, replace
from itertools import combinations_with_replacement, product
from typing import Any

from fusedsl.access.relations import holds
from fusedsl.ir import dtypes
from fusedsl.ir.index import Data, Index, Leaf, Var
from fusedsl.ir.predicate import Predicate
from fusedsl.kernel import nodes
from fusedsl.kernel.accesses import Access, accesses_of
from fusedsl.kernel.nodes import Kernel, Load, Memory, Value


class UnsafeKernelError(AssertionError):
    """A fault of the compiler's, whatever the program was."""


def prove(kernel: Kernel, name: str) -> None:
    accesses = list(accesses_of(kernel.body))
    faults = (*_unclamped(accesses), *_out_of_bounds(accesses), *_races(kernel, accesses))
    if faults:
        raise UnsafeKernelError(f"{name}: {'; '.join(faults)}")


def _zero(index: Index) -> tuple[Index, Index]:
    return index, -index


def _out_of_bounds(accesses: Sequence[Access]) -> Iterator[str]:
    for access in accesses:
        offset, size = access.offset, access.buffer.size
        # Not `Predicate.within`, which would settle it by the arithmetic that chose the masks.
        if not holds(Predicate((offset, size - 1 - offset)), Predicate(access.where)):
            yield f"{access} may lie outside its {size} elements"


def _unclamped(accesses: Sequence[Access]) -> Iterator[str]:
    """The other proofs take the extent of an index from data on trust."""
    for leaf in {leaf for access in accesses for leaf in access.leaves}:
        if isinstance(leaf, Data):
            low, high = _range_of(leaf.source)
            if low < 0 or high >= leaf.extent:
                yield f"{leaf.name} comes from data, and is not clamped to range({leaf.extent})"


def _range_of(value: Value) -> tuple[int, int]:
    least, most = int(dtypes.lowest(value.dtype)), int(dtypes.highest(value.dtype))
    match value:
        case nodes.Constant(literal=literal):
            return int(literal.value), int(literal.value)
        case nodes.Compute(operation="max" | "min" as operation, operands=operands):
            lows, highs = zip(*map(_range_of, operands), strict=True)
            pick = max if operation == "max" else min
            return pick(lows), pick(highs)
    return least, most


def _races(kernel: Kernel, accesses: Sequence[Access]) -> Iterator[str]:
    written = {access.buffer for access in accesses if access.is_store}
    for buffer in (buffer for buffer in written if buffer.memory is Memory.GLOBAL):
        touching = [access for access in accesses if access.buffer is buffer]
        for a, b in combinations_with_replacement(touching, 2):
            if (a.is_store or b.is_store) and _can_meet(kernel, a, b):
                yield f"{a} may meet {'itself' if a is b else b} in another program or lane"


def _can_meet(kernel: Kernel, a: Access, b: Access) -> bool:
    """Whether two programs, or two lanes of one store, can reach the same element."""
    twins = {leaf: _twin(leaf) for leaf in b.leaves}
    same_element = _zero(a.offset - b.offset.substitute(twins))
    where = [*a.where, *(margin.substitute(twins) for margin in b.where), *same_element]

    def agree(leaves: Iterable[Leaf]) -> bool:
        same = [margin for leaf in leaves for margin in _zero(Index.of(leaf) - _twin(leaf))]
        return holds(Predicate(tuple(same)), Predicate(tuple(where)))

    # Indices from data are equal if they are computed alike, from variables that are equal.
    for x, y in product(a.leaves, b.leaves):
        if isinstance(x, Data) and isinstance(y, Data) and _are_alike(x.source, y.source):
            variables = _variables_behind(x.source)
            if variables is not None and agree(variables):
                where += _zero(Index.of(x) - twins[y])
    return not agree([*kernel.grid, *(a.tile if a is b else ())])


def _twin(leaf: Leaf) -> Index:
    return Index.of(replace(leaf, name=f"{leaf.name}'"))


def _are_alike(a: Any, b: Any) -> bool:
    """Whether two values, or parts of them, are made in the same way."""
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, Value):
        return all(_are_alike(getattr(a, f.name), getattr(b, f.name)) for f in fields(a))
    return len(a) == len(b) and all(map(_are_alike, a, b)) if type(a) is tuple else a == b


def _variables_behind(value: Value) -> set[Leaf] | None:
    """All that it depends on; or None if it passes through private memory, which hides that."""
    pending, seen = [value], {value}
    variables: set[Leaf] = set()
    while pending:
        current = pending.pop()
        if isinstance(current, Load) and current.buffer.memory is not Memory.GLOBAL:
            return None
        variables |= {x for index in current.indices for x in index.leaves if isinstance(x, Var)}
        pending += (fresh := set(current.uses()) - seen)
        seen |= fresh
    return variables
