"""The schedules that autotuning tries: what the schedulers would write for another machine.

So every candidate is legal by the same rules as the default, and computes the same segment.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from fusedsl.ir.fusion import Fusion
from fusedsl.ir.products import is_recomputed
from fusedsl.schedule.target import Target

DEFAULT = "default"


class Variant(NamedTuple):
    target: Target
    passed_over: int = 0  # of the schedulers that accept the segment


Change = Callable[[Target], dict[str, Any]]

_ANYWHERE: dict[str, Change] = {
    "smaller tiles": lambda t: {"tile_elements": t.tile_elements // 2},
    "larger tiles": lambda t: {"tile_elements": min(t.tile_elements * 2, t.largest_tile)},
    "more programs": lambda t: {
        "processors": t.processors * 4,
        "program_bytes": t.program_bytes // 4,
    },
    "fewer programs": lambda t: {"processors": max(t.processors // 4, 1)},
}
_WITH_CACHES: dict[str, Change] = {
    "cached stores": lambda t: {"streaming_bytes": None},
    "streaming stores": lambda t: {"streaming_bytes": t.fast_memory},
    "no prefetching": lambda t: {"ahead_bytes": 0},
    "nearer prefetching": lambda t: {"ahead_bytes": t.ahead_bytes // 4},
    "farther prefetching": lambda t: {"ahead_bytes": t.ahead_bytes * 4},
}
# These would change the order in which a product is summed, which has to be alike in all kernels.
_UNLESS_RECOMPUTED: dict[str, Change] = {
    "smaller blocks": lambda t: {"fast_memory": t.fast_memory // 4},
    "larger blocks": lambda t: {"fast_memory": t.fast_memory * 4},
}


def variants(segment: Fusion, target: Target) -> dict[str, Variant]:
    """By name, the default first."""
    changes = _ANYWHERE | (_WITH_CACHES if target.has_scratch else {})
    if not any(map(is_recomputed, segment.exprs())):
        changes |= _UNLESS_RECOMPUTED
    changed = {name: Variant(replace(target, **change(target))) for name, change in changes.items()}
    return {DEFAULT: Variant(target), "the next scheduler": Variant(target, 1), **changed}
