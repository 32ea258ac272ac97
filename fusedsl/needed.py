"""Finding the Python numbers whose values a function needs, by tracing it with and without them.

No error tells reliably which number it is about: a tracer can fail as an axis, as a key of a dict
or in the user's own `isinstance`. So the search only asks how far a trace gets.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

MOST_SUSPECTS = 32  # that are tried one by one, before an error is taken for the user's own


class Attempt(NamedTuple):
    """A trace of a function in which the numbers of `static` are Python's, or why it failed."""

    static: frozenset[Hashable]
    trace: Any = None
    handed_back: Sequence[int | None] = ()  # for each result, the id of the float that it merely is
    while_loops: int = 0
    error: Exception | None = None

    @property
    def progress(self) -> list[float]:
        """Where it stopped, as the offset in the code of each frame from the outermost on."""
        entry, offsets = self.error and self.error.__traceback__, []
        while entry:
            offsets.append(float(entry.tb_lasti))
            entry = entry.tb_next
        return offsets or [math.inf]

    def agrees_with(self, other: "Attempt") -> bool:
        """Tell whether it hands back each float that `other` does, and has no more while loops."""
        if self.error or len(self.handed_back) != len(other.handed_back):
            return False
        pairs = zip(self.handed_back, other.handed_back, strict=True)
        is_alike = all(theirs in (None, ours) for ours, theirs in pairs)
        return is_alike and self.while_loops <= other.while_loops


def with_fewest_static(
    attempt: Callable[[frozenset[Hashable]], Attempt],
    first: Attempt,
    likely: Sequence[Hashable],
    others: Sequence[Hashable],
) -> Attempt:
    """Return an attempt that succeeds with no needless static number, or the one that got furthest.

    `first` is the attempt with none. Numbers that are `likely` to be needed are tested last.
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
            if fewest.agrees_with(best):
                best = fewest
            elif len(batch) > 1:
                pending += [batch[len(batch) // 2 :], batch[: len(batch) // 2]]
    return best
