"""Finds memory for the carries of a loop, so that no step has to copy one.

A carry may leave a step in another slot than the one that it came in. Its memory then moves to that
slot for the next step, and so some buffers go round a *ring* of slots:

    x = kernel(x), in place        one buffer
    y = stencil(x); x = y          two, which change places at each step
    a, b = b, f(a, b), over a      two, likewise
"""

from collections.abc import Sequence
from typing import NamedTuple

from fusedsl.ir.index import Index
from fusedsl.kernel.nodes import Choice, Place
from fusedsl.program.phases.routines import Slot


class Ring(NamedTuple):
    """At step `i`, slot `n` has buffer `n - i`, modulo the length of the ring."""

    slots: list[Slot]
    carries: dict[int, int]  # the position of each of its carries' slots when a step starts

    def place(self, position: int, step: Index, buffers: Sequence[Place]) -> Place:
        length = len(self.slots)
        return choose(step % length, [buffers[(position - n) % length] for n in range(length)])


def rings_of(starts: dict[int, Slot], ends: dict[int, Slot]) -> list[Ring]:
    """Group the slots in which each carry starts and ends a step."""
    moves_to = {ends[carry]: starts[carry] for carry in starts}
    carry_in = {slot: carry for carry, slot in starts.items()}
    rings = []
    # A slot in which no carry starts opens a ring. It gets the buffer that a step leaves unused.
    for first in sorted(moves_to, key=carry_in.__contains__):
        if first in moves_to:
            slots = [first]
            while (slot := moves_to.pop(slots[-1], first)) is not first:
                slots.append(slot)
            rings.append(
                Ring(slots, {carry_in[x]: n for n, x in enumerate(slots) if x in carry_in})
            )
    return rings


def choose(which: Index, options: Sequence[Place]) -> Place:
    return Choice(which, tuple(options)) if which.terms else options[which.constant]


def at_first(step: Index, first: Place, later: Place) -> Place:
    """Return a place that is `first` where `step` is zero."""
    last = max(step.bounds[1], 1)
    return choose((step + last - 1) // last, [first, later])
