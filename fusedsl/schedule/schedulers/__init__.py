"""The schedulers, and the choice among them. Together they take any single nest."""

from collections.abc import Callable, Iterable

from fusedsl.analysis.legality import hazard
from fusedsl.errors import Refusal
from fusedsl.machine.cost import seconds
from fusedsl.machine.facts import Target
from fusedsl.schedule.estimate import estimate_work
from fusedsl.schedule.schedulers import (
    columns,
    matmul,
    pointwise,
    rows,
    short_rows,
    stencil,
    transpose,
)
from fusedsl.schedule.tiling import Tiling
from fusedsl.segment.segment import Segment

Scheduler = Callable[[Segment, Target], Tiling | Refusal]
SCHEDULERS: dict[str, Scheduler] = {
    "short_rows": short_rows.schedule,
    "transpose": transpose.schedule,
    "pointwise": pointwise.schedule,
    "rows": rows.schedule,
    "columns": columns.schedule,
    "stencil": stencil.schedule,
}
_BUILT_IN = tuple(SCHEDULERS.values())

# A later scheduler wins only with this share of an earlier one's estimated time. It was chosen by
# timing about 40 shapes of small matmuls on Zen 4: the estimates can be off by nearly this much.
CLEARLY_CHEAPER = 1 / 2


def first_tiling(segment: Segment, target: Target) -> Tiling | Refusal:
    """Tell quickly whether `segment` can be one kernel: return the first tiling, or why not."""
    if (refusal := hazard(segment.stages)) is not None:
        return refusal
    if matmul.has_matmul(segment):  # the others would accept anything, one step along K at a time
        return matmul.schedule(segment, target)
    reasons = []
    for name, scheduler in SCHEDULERS.items():
        if not isinstance(tiling := scheduler(segment, target), Refusal):
            return tiling
        reasons.append(f"{name}: {tiling.reason}")
    return Refusal("; ".join(reasons))


def choose_tiling(segment: Segment, target: Target, passed_over: int = 0) -> Tiling | Refusal:
    """Return the cheapest tiling, or for the autotuner the one after the `passed_over` best."""
    first = first_tiling(segment, target)
    if isinstance(first, Refusal):
        return first
    if not matmul.has_matmul(segment):
        ranked = _rank_tilings(SCHEDULERS.values(), segment, target)
    elif matmul.needs_matrix_tiles(segment, target):
        return first
    else:
        ranked = _rank_tilings([matmul.schedule, *_BUILT_IN], segment, target)
        ranked = ranked[: ranked.index(first) + 1]  # the rest are too slow even to time
    return ranked[passed_over] if passed_over < len(ranked) else Refusal("no scheduler is left")


def _rank_tilings(rivals: Iterable[Scheduler], segment: Segment, target: Target) -> list[Tiling]:
    """Sort the tilings of the `rivals` that accept by time, with a head start for the first."""
    offers = {x: tiling for x in rivals if not isinstance(tiling := x(segment, target), Refusal)}
    front, first = next(iter(offers.items()))
    # A scheduler that a user has put in front wins, whatever the estimate.
    head_start = CLEARLY_CHEAPER if front in (matmul.schedule, *_BUILT_IN) else 0

    def bid(tiling: Tiling) -> float:
        work = estimate_work(segment, tiling, target)
        time = target.speeds.launch_seconds + seconds(work, target)
        return time * (head_start if tiling is first else 1)

    return sorted(offers.values(), key=bid)
