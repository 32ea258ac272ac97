"""The schedulers, in the order in which they are asked. Together they take any single nest."""

from collections.abc import Callable

from fusedsl.access.hazards import hazard
from fusedsl.errors import Refusal
from fusedsl.schedule import columns, contraction, pointwise, rows, short_rows, stencil, transpose
from fusedsl.schedule.target import Target
from fusedsl.schedule.tiling import Tiling
from fusedsl.segment.segment import Segment

SCHEDULERS: dict[str, Callable[[Segment, Target], Tiling | Refusal]] = {
    "short_rows": short_rows.schedule,
    "transpose": transpose.schedule,
    "pointwise": pointwise.schedule,
    "rows": rows.schedule,
    "columns": columns.schedule,
    "stencil": stencil.schedule,
}


def choose_tiling(segment: Segment, target: Target, passed_over: int = 0) -> Tiling | Refusal:
    """That of the first scheduler that accepts, after `passed_over` that did."""
    if (refusal := hazard(segment.stages)) is not None:
        return refusal
    if contraction.has_product(segment):  # the others would take it, one term at a time
        return contraction.schedule(segment, target)
    reasons = []
    for name, scheduler in SCHEDULERS.items():
        tiling = scheduler(segment, target)
        if isinstance(tiling, Refusal):
            reasons.append(f"{name}: {tiling.reason}")
        elif (passed_over := passed_over - 1) < 0:
            return tiling
    return Refusal("; ".join(reasons))
