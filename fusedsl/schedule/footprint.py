"""What the tiles of a contraction take of a GPU's registers and shared memory."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from fusedsl.access.body import Body
from fusedsl.ir.dtypes import BF16, F16, F32, DType, widened
from fusedsl.ir.products import Dot
from fusedsl.schedule.target import WARPGROUP, Target
from fusedsl.schedule.tiling import Tiling
from fusedsl.segment.axes import Axis
from fusedsl.segment.segment import Segment

RESULT_BYTES = 160 * 4 * WARPGROUP  # for a warpgroup, whose threads have 255 registers each


class _Matrix(NamedTuple):
    axes: frozenset[Axis]
    nbytes: int
    is_looped: bool


def suits_tensor_cores(dtype: DType, precision: str) -> bool:
    """They round float32 factors to 11 bits."""
    return dtype in (BF16, F16) or (dtype == F32 and precision != "highest")


def dots_of(segment: Segment) -> dict[Body, Dot]:
    monoids = {stage: stage.reduction.monoid for stage in segment.stages if stage.reduction}
    found = {stage: getattr(monoid, "product", monoid) for stage, monoid in monoids.items()}
    return {stage: dot for stage, dot in found.items() if isinstance(dot, Dot)}


def overflows(segment: Segment, tiling: Tiling, warpgroups: int, target: Target) -> bool:
    """Products lie in registers. Other factors lie in shared memory, twice if a loop reads them."""
    products, results = list(_products(segment, tiling)), list[_Matrix]()
    is_streamed = any(result.is_looped for result, _ in products)
    registers = shared = 0
    for result, factors in products:
        for factor in factors:
            if all(factor.axes != earlier.axes for earlier in results):
                shared += factor.nbytes * (1 + factor.is_looped)
        # Work on a result takes as much again. Sums that outlast a loop get it when that has ended.
        registers += result.nbytes * (2 if result.is_looped or not is_streamed else 1)
        results.append(result)
    return registers > RESULT_BYTES * warpgroups or shared > target.shared_memory


def _products(segment: Segment, tiling: Tiling) -> Iterator[tuple[_Matrix, list[_Matrix]]]:
    """The result and the factors of each."""
    for stage, dot in dots_of(segment).items():
        terms = [axis for axis in tiling.tiles[stage] if axis in segment.reduced_by[stage]]
        sides = [axis for axis in tiling.tiles[stage] if axis not in terms]
        if len(sides) == 2:
            result = _matrix(tiling, stage, sides, widened(dot.dtype))
            yield result, [_matrix(tiling, stage, [side, *terms], dot.dtype) for side in sides]


def _matrix(tiling: Tiling, stage: Body, axes: list[Axis], dtype: DType) -> _Matrix:
    elements = math.prod(math.prod(tiling.tiles[stage][axis]) for axis in axes)
    is_looped = any(tiling.serial_count(stage, axis) > 1 for axis in axes)
    return _Matrix(frozenset(axes), elements * dtype.itemsize, is_looped)
