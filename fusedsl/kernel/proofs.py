"""Proofs, by isl, that a kernel stays inside its buffers and that its programs do not race.

Running a kernel shows neither: Pallas's interpreter clamps what is out of bounds and runs programs
one after another, and a processor seldom minds a stray read. They are made of the kernel that an
emitter gets, after all passes.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import fields, replace
from itertools import combinations, combinations_with_replacement, product
from typing import Any

from fusedsl.access.relations import proves
from fusedsl.ir import dtypes
from fusedsl.ir.index import Data, Index, Leaf, Var
from fusedsl.ir.predicate import NEVER, Predicate
from fusedsl.kernel import nodes
from fusedsl.kernel.accesses import Access, accesses_of, accesses_of_copy, in_context
from fusedsl.kernel.copy_nodes import Copy
from fusedsl.kernel.nodes import Buffer, Kernel, Load, Memory, Statement, Value
from fusedsl.kernel.scratch import homes_of

Path = tuple[float, ...]  # a statement's place in each block around it, the outermost first


class UnsafeKernelError(AssertionError):
    """A fault of the compiler's, whatever the program was."""


def prove(kernel: Kernel, name: str) -> None:
    accesses = list(accesses_of(kernel.body))
    faults = [*_unclamped(accesses), *_unenforced_limits(kernel), *_out_of_bounds(accesses)]
    faults += [*_races(kernel, accesses), *_late_loads(kernel, accesses), *_overrun_rows(kernel)]
    if type(kernel) is Kernel:  # the GPU back ends have their own kinds, and no scratch
        faults += _scratch_clashes(kernel)
    if faults:
        raise UnsafeKernelError(f"{name}: {'; '.join(faults)}")


def _zero(index: Index) -> tuple[Index, Index]:
    return index, -index


def _out_of_bounds(accesses: Sequence[Access]) -> Iterator[str]:
    for access in accesses:
        offset, size = access.offset, access.buffer.size
        # Not `Predicate.within`, which would settle it by the arithmetic that chose the masks.
        if not _holds((offset, size - 1 - offset), access.where):
            yield f"{access} may lie outside its {size} elements"


def _overrun_rows(kernel: Kernel) -> Iterator[str]:
    """Finds flat copies that write the next row, which is no race if one program has both rows."""
    for copy, context in in_context(kernel.body):
        if isinstance(copy, Copy) and copy.is_flat:
            _, far = accesses_of_copy(copy, context)
            if not _holds(copy.window.element(copy.window.lanes)[1].margins, far.where):
                yield f"the flat copy to {copy.window} may run on into the next row"


def _unclamped(accesses: Sequence[Access]) -> Iterator[str]:
    """The other proofs take the extent of an index from data on trust."""
    for leaf in {leaf for access in accesses for leaf in access.leaves}:
        if isinstance(leaf, Data):
            low, high = _range_of(leaf.source)
            if low < 0 or high >= leaf.extent:
                yield f"{leaf.name} comes from data, and is not clamped to range({leaf.extent})"


def _range_of(value: Value, depth: int = 2) -> tuple[int, int]:
    """A clamp is two operations deep."""
    least, most = int(dtypes.lowest(value.dtype)), int(dtypes.highest(value.dtype))
    match value:
        case nodes.Constant(literal=literal):
            return int(literal.value), int(literal.value)
        case nodes.IndexValue(index=Index(bounds=(low, high))) if least <= low and high <= most:
            return low, high
        case nodes.Compute(operation="max" | "min" as operation, operands=operands) if depth:
            lows, highs = zip(*(_range_of(x, depth - 1) for x in operands), strict=True)
            pick = max if operation == "max" else min
            return pick(lows), pick(highs)
    return least, most


def _races(kernel: Kernel, accesses: Sequence[Access]) -> Iterator[str]:
    written = {access.buffer for access in accesses if access.is_store}
    for buffer in (buffer for buffer in written if buffer.memory is Memory.GLOBAL):
        touching = [x for x in accesses if kernel.aliases.get(x.buffer, x.buffer) is buffer]
        for a, b in combinations_with_replacement(touching, 2):
            apart = [*kernel.grid, *(a.tile if a is b else ())]  # two lanes of one store race too
            if (a.is_store or b.is_store) and not _holds(_same(apart), _meeting(kernel, a, b)):
                yield f"{a} may meet {'itself' if a is b else b} in another program or lane"


def _late_loads(kernel: Kernel, accesses: Sequence[Access]) -> Iterator[str]:
    """An input that an output takes over has to be read before it is replaced."""
    loads = [(n, x) for n, x in enumerate(accesses) if x.buffer in kernel.aliases]
    stores = [(n, x) for n, x in enumerate(accesses) if x.is_store]
    for (first, load), (second, store) in product(loads, stores):
        if store.buffer is kernel.aliases[load.buffer] and not _precedes(
            kernel, load, store, is_written_first=first < second
        ):
            yield f"{load} may come after {store}, which replaces it"


def _precedes(kernel: Kernel, a: Access, b: Access, is_written_first: bool) -> bool:
    """Whether `a` reaches each element before `b` of the same program does."""
    where = _meeting(kernel, a, b, _same(kernel.grid))
    for variable in (loop.variable for loop in a.loops if loop in b.loops):
        if not _holds([_twin(variable) - Index.of(variable)], where):
            return False
        where += _same([variable])
    return is_written_first or _holds(NEVER.margins, where)


def _meeting(kernel: Kernel, a: Access, b: Access, given: Sequence[Index] = ()) -> list[Index]:
    """The margins under which both reach one element, with twins for the variables of `b`."""
    twins = {leaf: _twin(leaf) for leaf in b.leaves}
    same_element = _zero(a.offset - b.offset.substitute(twins))
    where = [*given, *a.where, *(margin.substitute(twins) for margin in b.where), *same_element]
    # Indices from data are equal if they are computed alike, from variables that are equal.
    for x, y in product(a.leaves, b.leaves):
        if isinstance(x, Data) and isinstance(y, Data) and _are_alike(x.source, y.source):
            variables = _variables_behind(kernel, x.source)
            if variables is not None and _holds(_same(variables), where):
                where += _zero(Index.of(x) - twins[y])
    return where


def _same(leaves: Iterable[Leaf]) -> list[Index]:
    return [margin for leaf in leaves for margin in _zero(Index.of(leaf) - _twin(leaf))]


def _holds(claim: Iterable[Index], where: Iterable[Index]) -> bool:
    return proves(Predicate(tuple(claim)), Predicate(tuple(where)))


def _twin(leaf: Leaf) -> Index:
    return Index.of(replace(leaf, name=f"{leaf.name}'"))


def _are_alike(first: Value, second: Value) -> bool:
    """Whether two values are made in the same way."""
    pending: list[tuple[Any, Any]] = [(first, second)]
    seen = set()
    while pending:
        a, b = pending.pop()
        if type(a) is not type(b) or (type(a) is tuple and len(a) != len(b)):
            return False
        if type(a) is tuple:
            pending += zip(a, b, strict=True)
        elif not isinstance(a, Value):
            if a != b:
                return False
        elif a is not b and (a, b) not in seen:
            seen.add((a, b))
            pending += ((getattr(a, f.name), getattr(b, f.name)) for f in fields(a))
    return True


def _variables_behind(kernel: Kernel, value: Value) -> set[Leaf] | None:
    """All that it depends on; or None if it passes through memory that is written again."""
    pending: list[nodes.Statement] = [value]
    seen = set(pending)
    variables: set[Leaf] = set()
    while pending:
        current = pending.pop()
        sources: list[nodes.Statement] = [*current.uses()]
        if isinstance(current, Load) and (buffer := current.buffer).memory is not Memory.GLOBAL:
            stores = [
                x
                for x in nodes.walk(kernel.body)
                if isinstance(x, nodes.Store) and x.buffer is buffer
            ]
            if buffer.memory is not Memory.STAGED or len(stores) != 1:
                return None
            sources += stores
        variables |= {x for index in current.indices for x in index.leaves if isinstance(x, Var)}
        pending += (fresh := set(sources) - seen)
        seen |= fresh
    return variables


def _unenforced_limits(kernel: Kernel) -> Iterator[str]:
    """The other proofs take a loop's limit for a fact. Only its start and its stop enforce it."""
    for loop in (s for s in nodes.walk(kernel.body) if isinstance(s, nodes.ForLoop)):
        for margin in loop.limit.margins:
            if not margin.coefficient(loop.variable) or margin.divides_by(loop.variable):
                yield f"the loop over {loop.variable.name} cannot enforce {margin} >= 0"


def _scratch_clashes(kernel: Kernel) -> Iterator[str]:
    places, lives = homes_of(kernel).scratch, _lives(kernel)
    for a, b in combinations(places, 2):
        share_bytes = places[a].start < places[b].start + b.nbytes and (
            places[b].start < places[a].start + a.nbytes
        )
        if share_bytes and min(lives[a]) <= max(lives[b]) and min(lives[b]) <= max(lives[a]):
            yield f"{a.name} and {b.name} share bytes of scratch while both are in use"


def _lives(kernel: Kernel) -> dict[Buffer, list[Path]]:
    """Where the statements that use each buffer start and end, in the block that allocates it."""
    depths: dict[Buffer, int] = {}
    lives: dict[Buffer, list[Path]] = defaultdict(list)
    for path, statement in _with_paths(kernel.body, ()):
        if isinstance(statement, nodes.Allocate):
            depths.setdefault(statement.buffer, len(path))
        elif isinstance(statement, Load | nodes.Store) and statement.buffer in depths:
            start = path[: depths[statement.buffer]]
            lives[statement.buffer] += [start, (*start, math.inf)]
    return lives


def _with_paths(statements: Sequence[Statement], above: Path) -> Iterator[tuple[Path, Statement]]:
    for place, statement in enumerate(statements):
        yield (*above, place), statement
        if isinstance(statement, nodes.Block):
            yield from _with_paths(statement.body, (*above, place))
