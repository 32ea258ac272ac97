"""The one model of time. It prices kernels and XLA's own code alike, from a target's speeds."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from fusedsl.machine.facts import Target

# An estimate can be off by this factor: `python -m benchmarks.model` shows by how much it is.
MODEL_ERROR = 2
LEAST_COPY = 8192  # elements. To copy a smaller array takes no longer than five launches.
# A kernel takes tens of milliseconds to compile, and should earn that back in some 10,000 calls.
LEAST_SAVING = 2e-6  # seconds, in one call of the whole program
FEWEST_SHARING = 4  # independent kernels that are worth compiling once more, to share a launch

# What keeping a value inside a kernel costs, in operations on an element. They are estimates from
# counts of instructions, and have not been measured one by one.
CHEAP_OPERATIONS = 4  # a load, where a broadcast would else repeat its operand's arithmetic
STAGING_OPERATIONS = 12  # a store and a load in cache
WINDOW_OPERATIONS = 30  # the same for a stencil's window, whose loads straddle cache lines
SCALAR_OPERATIONS = 32  # a nest of its own, for a scalar
_KEEPING = 2.5  # times a tensor's bytes: a write, a read, and a share of the kernel it may cost
# Schedulers divide work by its size, in which so many operations count as a byte: an H100's ratio.
_OPERATIONS_PER_BYTE = 10


class Work(NamedTuple):
    """What one pass over some arrays does, such as a kernel or one of XLA's loops."""

    bytes_moved: float = 0
    operations: float = 0  # on elements, at `Operation.cost` each; an idle lane counts too
    multiply_adds: float = 0  # of matmuls, as if all were in float32
    programs: float = math.inf  # the most processors that it can occupy
    footprint: float = 0  # bytes in use around it, which compete with its own for the caches


def seconds(work: Work, target: Target) -> float:
    """Estimate the time of `work`, without its launch.

    Memory and arithmetic overlap, but not wholly: the root of their squares is a roofline with a
    rounded corner. Short work stays on one processor.
    """
    speeds = target.speeds
    needed = max(work.bytes_moved, work.footprint)
    fastest = next(memory for memory in speeds.memories if needed <= memory.capacity)
    moving = work.bytes_moved / fastest.bytes_per_second
    computing = work.operations / speeds.operations_per_second
    computing += work.multiply_adds / speeds.multiply_adds_per_second
    serial = math.hypot(moving, computing)
    return min(serial, serial / min(target.processors, work.programs) + speeds.wake_seconds)


def total_work(parts: Sequence[Work]) -> Work:
    """Return the work of one pass that does all of `parts`."""
    moved, operations, multiply_adds, programs, _ = zip(*parts, strict=True)
    return Work(sum(moved), sum(operations), sum(multiply_adds), min(programs))


def operations_per_byte(target: Target) -> float:
    """Return how many operations a processor does while main memory gives it one byte."""
    return target.speeds.operations_per_second / target.speeds.memories[-1].bytes_per_second


def is_cheaper_to_keep(nbytes: int, recomputing: Work, target: Target) -> bool:
    """Tell whether to keep a tensor for another reader, which may be in another kernel."""
    kept, again = (
        x._replace(footprint=math.inf, programs=1) for x in (Work(_KEEPING * nbytes), recomputing)
    )
    return seconds(kept, target) < seconds(again, target)


def cost_of(bytes_moved: int, operations: int) -> float:
    """Return the size of some work in bytes, by which schedulers divide it into programs."""
    return bytes_moved + operations / _OPERATIONS_PER_BYTE
