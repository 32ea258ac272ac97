"""Steps by hand on the results of a loop or a branch, which say how to cut its independent axes.

    h.split(0, 32).split(1, 16)
    h.parallelize(0, "grid").parallelize(1, "unroll").parallelize(2, "vectorize")

gives each program 32 of the systems along axis 0 of `h`, in two vectors.
"""

import math
from collections.abc import Iterator, Sequence

from fusedsl.errors import FusionError
from fusedsl.ir.control_flow import ScanOp
from fusedsl.ir.domain import IterDomain, ParallelType, TensorDomain
from fusedsl.ir.fusion import Fusion
from fusedsl.ir.tensor import TensorView
from fusedsl.loops.independence import IndependentAxis, find_independent_axes
from fusedsl.loops.plan import LoopPlan, Spread, Strategy, plan_loops
from fusedsl.machine.facts import Target

_STEPS = ("split", "parallelize", "stage")
_MOST_LANES, _MOST_COPIES = 64, 16  # every statement of every body is copied so often
_IN_BLOCKS = [["grid"], ["grid", "serial"]]
_IN_LANES = [
    [*outer, *unroll, "vectorize"] for outer in ([], ["grid"]) for unroll in ([], ["unroll"])
]


def check_step_on_result(result: TensorView, kind: str, axis: object) -> None:
    """Refuse a step that a result of a loop or a branch cannot take."""
    region = result.definition
    assert region is not None
    if kind not in _STEPS:
        raise FusionError(f"a result of a {region.label} takes only split and parallelize")
    is_stack = isinstance(region, ScanOp) and result in set(region.outputs[region.num_carries :])
    if is_stack and axis == 0:
        raise FusionError(f"axis 0 of {result.name} is the scan's time, which is sequential")


def plan_by_hand(alone: Fusion, results: Sequence[TensorView], target: Target) -> LoopPlan:
    """Return the plan that the user's `results` ask for. They stand for the outputs of `alone`."""
    independent, automatic = find_independent_axes(alone), plan_loops(alone, target)
    spreads: dict[IndependentAxis, Spread] = {}
    widths: dict[IndependentAxis, int] = {}
    for result, output in zip(results, alone.outputs, strict=True):
        for at, loops in _scheduled_axes(result.domain):
            what = f"axis {at} of {result.name}"
            if (axis := next((x for x in independent if x.split.get(output) == at), None)) is None:
                raise FusionError(f"{what} cannot be cut: its elements depend on one another")
            spread = _spread(axis, loops, what)
            if spreads.setdefault(axis, spread) != spread:
                raise FusionError(f"{what} is cut otherwise in another result of its loop")
            widths |= {axis: loops[-1].size} if spread.is_in_lanes else {}
    if len(widths) > 1:
        raise FusionError(f"only one axis of the loop of {results[0].name} can be vectorized")
    ordered = tuple(sorted(spreads.values(), key=lambda spread: not spread.is_in_lanes))
    strategy = Strategy.LANES if widths else Strategy.BLOCKS if spreads else Strategy.ONE_THREAD
    return LoopPlan(
        strategy, ordered, next(iter(widths.values()), automatic.lanes), automatic.seconds
    )


def _scheduled_axes(domain: TensorDomain) -> Iterator[tuple[int, list[IterDomain]]]:
    """Yield each axis that has steps and more than one element, with the loops made of it."""
    origins = {axis: axis for axis in domain.logical}
    for split in domain.transforms:
        origins |= dict.fromkeys(split.results, origins[split.sources[0]])
    for at, axis in enumerate(domain.logical):
        loops = [loop for loop in domain.leaf if origins[loop] is axis]
        if axis.size > 1 and (len(loops) > 1 or axis.parallel_type is not ParallelType.SERIAL):
            yield at, loops


def _spread(axis: IndependentAxis, loops: Sequence[IterDomain], what: str) -> Spread:
    kinds = [loop.parallel_type.value for loop in loops]
    inner = [loop.size for loop in loops if loop.parallel_type is not ParallelType.GRID]
    if kinds in _IN_BLOCKS:
        return Spread(axis, min(math.prod(inner), axis.extent))
    if kinds not in _IN_LANES:
        raise FusionError(
            f"{what} has the loops {list(loops)}: a loop's result takes a grid loop, "
            "and inside it a serial one, or a vectorized one with or without an unrolled one"
        )
    *copies, lanes = inner
    if lanes.bit_count() != 1 or lanes > _MOST_LANES:
        raise FusionError(f"{what}: a vector has a power of two of up to {_MOST_LANES} lanes")
    if math.prod(copies) > _MOST_COPIES:
        raise FusionError(f"{what}: a loop's body is unrolled at most {_MOST_COPIES} times")
    return Spread(axis, math.prod(inner), is_in_lanes=True)
