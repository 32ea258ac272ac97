"""Proofs, by isl, that a kernel stays inside its buffers and that its programs do not race.

Running a kernel shows neither: the interpreter ignores what is out of bounds and runs programs
one after another, and a processor seldom minds a stray read. The proofs look at the kernel that
an emitter gets, after all passes.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import fields, replace
from itertools import combinations, combinations_with_replacement, product
from typing import Any

from fusedsl.analysis.relations import proves
from fusedsl.ir import dtypes
from fusedsl.ir.index import NEVER, DynamicIndex, Index, Leaf, Predicate, Var
from fusedsl.kernel import nodes
from fusedsl.kernel.accesses import Access, accesses_in, accesses_through, in_context
from fusedsl.kernel.nodes import Kernel, Load, Memory, Value

Proof = Callable[[Kernel], Iterable[str]]  # yields a sentence for each fault that it finds


class UnsafeKernelError(AssertionError):
    """A fault of the compiler's, whatever the program was."""


def prove(kernel: Kernel, name: str, extra: Iterable[Proof] = ()) -> None:
    """Raise `UnsafeKernelError` unless every proof succeeds, a back end's `extra` ones too."""
    accesses = accesses_in(kernel.body)
    faults = [*_unclamped(accesses), *_unenforced_limits(kernel), *_out_of_bounds(accesses)]
    faults += [*_races(kernel, accesses), *_late_loads(kernel, accesses)]
    faults += _overlapping_places(kernel)
    faults += [fault for proof in extra for fault in proof(kernel)]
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


def _unclamped(accesses: Sequence[Access]) -> Iterator[str]:
    """Check each index from data against its extent, which the other proofs take on trust."""
    for leaf in {leaf for access in accesses for leaf in access.leaves}:
        if isinstance(leaf, DynamicIndex):
            low, high = _range_of(leaf.source)
            if low < 0 or high >= leaf.extent:
                yield f"{leaf.name} comes from data, and is not clamped to range({leaf.extent})"


def _range_of(value: Value, depth: int = 2) -> tuple[int, int]:
    """Bound an integer value by the clamp that made it, which is two operations deep."""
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
            if (a.is_store or b.is_store) and not _stay_apart(kernel, a, b):
                yield f"{a} may meet {'itself' if a is b else b} in another program or lane"


def _stay_apart(kernel: Kernel, a: Access, b: Access) -> bool:
    """Tell whether no two programs reach one element, nor two lanes of one store."""
    lanes, where = a.tile if a is b else (), _meeting(kernel, a, b)
    if not kernel.is_sequential:
        return _holds(_same([*kernel.grid, *lanes]), where)
    # The user's steps run in order, so one may write what another lane wrote in the last.
    shared = (x for x in a.leaves if isinstance(x, DynamicIndex) and not x.source.tile)
    at_once = _same([*kernel.grid, *(loop.variable for loop in a.loops), *shared])
    return _holds(_same(kernel.grid), where) and _holds(_same(lanes), [*where, *at_once])


def _late_loads(kernel: Kernel, accesses: Sequence[Access]) -> Iterator[str]:
    """Check that an input which an output takes over is read before it is replaced."""
    loads = [(n, x) for n, x in enumerate(accesses) if x.buffer in kernel.aliases]
    stores = [(n, x) for n, x in enumerate(accesses) if x.is_store]
    for (first, load), (second, store) in product(loads, stores):
        is_over_it = store.buffer is kernel.aliases[load.buffer]
        if is_over_it and not _precedes(kernel, load, store, is_written_first=first < second):
            yield f"{load} may come after {store}, which replaces it"


def _overlapping_places(kernel: Kernel) -> Iterator[str]:
    """Check what a phase's own proofs take on trust: only aliases share memory, and all of it."""
    for launch, context in in_context(kernel.body):
        if not isinstance(launch, nodes.Launch):
            continue
        aliases, places = launch.kernel.aliases, launch.place_of
        for source, result in aliases.items():
            if places[source] != places[result]:
                yield f"a phase takes {source.name} and {result.name} for one, and they are two"
        each = [[*accesses_through(launch, x, context)] for x in places if x not in aliases]
        for a, b in (pair for two in combinations(each, 2) for pair in product(*two)):
            first, second = (kernel.aliases.get(x.buffer, x.buffer) for x in (a, b))
            may_clash = first is second and (a.is_store or b.is_store)
            meeting = [*a.where, *b.where, *_zero(a.offset - b.offset)]
            if may_clash and not _holds(NEVER.constraints, meeting):
                yield f"{a} may meet {b} in one phase"


def _precedes(kernel: Kernel, a: Access, b: Access, is_written_first: bool) -> bool:
    """Tell whether `a` reaches each element before `b` of the same program does."""
    where = _meeting(kernel, a, b, _same(kernel.grid))
    for variable in (loop.variable for loop in a.loops if loop in b.loops):
        if not _holds([_twin(variable) - Index.of(variable)], where):
            return False
        where += _same([variable])
    return is_written_first or _holds(NEVER.constraints, where)


def _meeting(kernel: Kernel, a: Access, b: Access, given: Sequence[Index] = ()) -> list[Index]:
    """Return the constraints under which both reach one element. `b` gets primed variables."""
    twins = {leaf: _twin(leaf) for leaf in b.leaves}
    same_element = _zero(a.offset - b.offset.substitute(twins))
    of_b = (constraint.substitute(twins) for constraint in b.where)
    where = [*given, *a.where, *of_b, *same_element]
    # Indices from data are equal if they are computed alike, from variables that are equal.
    dynamic = (nodes.dynamic_in([access.offset, *access.where]) for access in (a, b))
    for x, y in product(*map(set, dynamic)):
        variables = _variables_behind(kernel, x.source) if _are_alike(x.source, y.source) else None
        if x.source is y.source and not a.loops:  # a program makes it once, whatever from
            own = {*kernel.grid, *x.source.tile}
            variables = own if variables is None else variables & own
        if variables is not None and _holds(_same(variables), where):
            where += _zero(Index.of(x) - twins[y])
    return where


def _same(leaves: Iterable[Leaf]) -> list[Index]:
    return [constraint for leaf in leaves for constraint in _zero(Index.of(leaf) - _twin(leaf))]


def _holds(claim: Iterable[Index], where: Iterable[Index]) -> bool:
    return proves(Predicate(tuple(claim)), Predicate(tuple(where)))


def _twin(leaf: Leaf) -> Index:
    return Index.of(replace(leaf, name=f"{leaf.name}'"))


def _are_alike(first: Value, second: Value) -> bool:
    """Tell whether two values are computed in the same way."""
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
    """Return the variables that `value` depends on, or None if it reads rewritten memory."""
    pending: list[nodes.Statement] = [value]
    seen = set(pending)
    variables: set[Leaf] = set()
    while pending:
        current = pending.pop()
        sources: list[nodes.Statement] = [*current.uses()]
        if isinstance(current, Load) and (buffer := current.buffer).memory is not Memory.GLOBAL:
            all_stores = (x for x in nodes.walk(kernel.body) if isinstance(x, nodes.Store))
            stores = [store for store in all_stores if store.buffer is buffer]
            if buffer.memory not in (Memory.STAGED, Memory.SHARED) or len(stores) != 1:
                return None
            sources += stores
        variables |= {x for index in current.indices for x in index.leaves if isinstance(x, Var)}
        pending += (fresh := set(sources) - seen)
        seen |= fresh
    return variables


def _unenforced_limits(kernel: Kernel) -> Iterator[str]:
    """Check that a loop's start and stop can enforce its limit, which the other proofs trust."""
    for loop in (s for s in nodes.walk(kernel.body) if isinstance(s, nodes.ForLoop)):
        for constraint in loop.limit.constraints:
            if not constraint.coefficient(loop.variable) or constraint.divides_by(loop.variable):
                yield f"the loop over {loop.variable.name} cannot enforce {constraint} >= 0"
