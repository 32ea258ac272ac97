"""Finding the Python numbers whose values a function needs, by tracing it with and without them.

No error tells reliably which number it is about: a tracer can fail as an axis, as a key of a dict
or in the user's own `isinstance`. So the search only asks how far a trace gets, and bisects:

    f = lambda x, axis, scale: x.sum(axis) * scale
    static {}: fails;  {axis, scale}: passes;  {scale}: fails;  {axis}: passes, and is the answer
"""

import gc
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import jax

MOST_SUSPECTS = 32  # numbers to try one by one, before an error counts as the user's own
DEEPEST_HOLDER = 24  # references in a row, from a result or a rule to a tracer


class Attempt(NamedTuple):
    """A trace of a function in which the numbers of `static` are Python's, or why it failed."""

    static: frozenset[Hashable]
    trace: Any = None
    hazards: int = 0  # what would fail only after the trace, such as a tracer that outlives it
    error: Exception | None = None
    redo: Callable[[], None] = lambda: None  # repeats its changes to the caller's objects

    @property
    def progress(self) -> list[float]:
        """Return where it stopped, as the bytecode offset in each frame from the outermost on."""
        entry, offsets = self.error and self.error.__traceback__, []
        while entry:
            offsets.append(float(entry.tb_lasti))
            entry = entry.tb_next
        return offsets or [math.inf]


def minimize_static(
    attempt: Callable[[frozenset[Hashable]], Attempt],
    first: Attempt,
    likely: Sequence[Hashable],
    others: Sequence[Hashable],
) -> Attempt:
    """Return an attempt that succeeds with no needless static number, or the one that got furthest.

    `first` is the attempt with fewest. Numbers that are `likely` to be needed are tested last.
    """
    best = attempt(frozenset([*likely, *others]))
    if best.error and (first.error is None or first.progress == best.progress):
        return first
    while best.error:  # perhaps Python's arithmetic fails where JAX's does not, as for 1 / 0
        suspects = [x for x in (*others, *likely) if x in best.static][:MOST_SUSPECTS]
        fewer = (attempt(best.static - {x}) if len(best.static) > 1 else first for x in suspects)
        if (better := next((x for x in fewer if x.progress > best.progress), None)) is None:
            return best
        best = better
    pending = [likely, others]
    while pending:
        if batch := [x for x in pending.pop() if x in best.static]:
            rest = best.static.difference(batch)
            fewest = attempt(rest) if rest else first
            if fewest.error is None and fewest.hazards <= best.hazards:
                best = fewest
            elif len(batch) > 1:
                pending += [batch[len(batch) // 2 :], batch[: len(batch) // 2]]
    return best


def count_reachable_tracers(holders: Iterable[Any]) -> int:
    """Count the tracers that `holders` refer to, also through closures."""
    seen, count, level = set[int](), 0, list(holders)
    for _ in range(DEEPEST_HOLDER):
        level = list({id(x): x for x in level if id(x) not in seen}.values())
        seen.update(map(id, level))
        count += sum(isinstance(x, jax.core.Tracer) for x in level)
        level = [inner for holder in level for inner in _referents(holder)]
    return count


def _referents(holder: Any) -> Sequence[Any]:
    if isinstance(holder, FunctionType):  # and not its globals
        return [holder.__closure__, holder.__defaults__, holder.__kwdefaults__]
    is_opaque = isinstance(holder, type | ModuleType | jax.core.Tracer)
    return () if is_opaque else gc.get_referents(holder)
