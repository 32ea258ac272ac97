"""Prefetches the rows of later steps in a loop's kernel, where the hardware would not.

A block of systems takes a few cache lines from each row of a stack, and the rows lie far apart.

    for step < 500:                     for step < 500:
      v = xs[4096*step + t0]     ->       prefetch xs[4096*step + 32768]
                                          v = xs[4096*step + t0]
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TypeGuard

from fusedsl.ir.index import Index
from fusedsl.kernel.accesses import in_context, is_global
from fusedsl.kernel.nodes import (
    ForLoop,
    Kernel,
    Load,
    Prefetch,
    Statement,
    Store,
    dynamic_in,
    is_step,
)
from fusedsl.kernel.rewiring import map_statements
from fusedsl.machine.facts import Target

_LEAST_GAP = 512  # bytes between rows, from which a prefetcher no longer follows them
_STEPS_AHEAD = 6  # Rows that lie a power of two apart share a set of the cache, with 8 ways or so.


def prefetch_later_steps(kernel: Kernel, target: Target) -> Kernel:
    if not kernel.is_sequential or kernel.nbytes <= target.fast_memory:
        return kernel
    hints: dict[Statement, list[Prefetch]] = {}
    seen: set[object] = set()
    for access, (loops, _) in in_context(kernel.body):
        if _goes_through_cache(access) and (jump := _jump(access, loops)):
            line = max(1, target.line_bytes // access.buffer.dtype.itemsize)
            for offset in _lines_of(access, line):
                key = access.buffer, loops[-1], offset.terms, offset.constant // line
                if key not in seen:
                    seen.add(key)
                    hint = Prefetch(access.buffer, offset + _STEPS_AHEAD * jump)
                    hints.setdefault(access, []).append(hint)
    return replace(kernel, body=map_statements(kernel.body, lambda x: [*hints.get(x, ()), x]))


def _goes_through_cache(access: Statement) -> TypeGuard[Load | Store]:
    """Tell whether a statement caches global memory, at a place that no data decides."""
    is_streaming = isinstance(access, Store) and access.streaming
    return is_global(access) and not is_streaming and not dynamic_in([access.offset])


def _jump(access: Load | Store, loops: Sequence[ForLoop]) -> int:
    """Return how far the innermost scan that moves an access moves it, or 0 if that is near."""
    steps = (access.offset.coefficient(x.variable) for x in reversed(loops) if is_step(x))
    jump = next(filter(None, steps), 0)
    return jump if abs(jump) * access.buffer.dtype.itemsize >= _LEAST_GAP else 0


def _lines_of(access: Load | Store, line: int) -> Iterator[Index]:
    """Yield an offset in each cache line that an access touches."""
    tile = sorted(access.tile, key=lambda variable: variable.position)
    starts = {0}
    for variable in tile:
        step = access.offset.coefficient(variable)
        starts = {(x + step * n) // line * line for x in starts for n in range(variable.extent)}
    first = access.offset.substitute(dict.fromkeys(tile, Index()))
    return (first + start for start in sorted(starts))
