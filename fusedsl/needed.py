"""Finding the Python numbers whose values a function needs, by tracing it with and without them.

No error tells reliably which number it is about: a tracer can fail as an axis, as a key of a dict
or in the user's own `isinstance`. So the search only asks how far a trace gets.
"""

import gc
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import jax

MOST_SUSPECTS = 32  # that are tried one by one, before an error is taken for the user's own
DEEPEST_HOLDER = 24  # references in a row, from a result or a rule to a tracer


class Attempt(NamedTuple):
    """A trace of a function in which the numbers of `static` are Python's, or why it failed."""

    static: frozenset[Hashable]
    trace: Any = None
    hazards: int = 0  # what would fail only after the trace, such as a tracer that outlives it
    error: Exception | None = None
    redo: Callable[[], None] = lambda: None  # what it did to the caller's own objects

    @property
    def progress(self) -> list[float]:
        """Where it stopped, as the offset in the code of each frame from the outermost on."""
        entry, offsets = self.error and self.error.__traceback__, []
        while entry:
            offsets.append(float(entry.tb_lasti))
            entry = entry.tb_next
        return offsets or [math.inf]


def with_fewest_static(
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


def count_held_tracers(holders: Iterable[Any]) -> int:
    """Count the tracers that `holders` refer to, also through closures."""
    seen, count, level = set(), 0, list(holders)
    for _ in range(DEEPEST_HOLDER):
        level = [x for x in level if id(x) not in seen and not seen.add(id(x))]  # type: ignore[func-returns-value]
        count += sum(isinstance(x, jax.core.Tracer) for x in level)
        level = [inner for holder in level for inner in _held_by(holder)]
    return count


def _held_by(holder: Any) -> Sequence[Any]:
    if isinstance(holder, FunctionType):  # and not its globals
        return [holder.__closure__, holder.__defaults__, holder.__kwdefaults__]
    return (
        () if isinstance(holder, type | ModuleType | jax.core.Tracer) else gc.get_referents(holder)
    )
