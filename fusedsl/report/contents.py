"""The facts in a report."""

import functools
from typing import Any

from fusedsl.program.program import Fallback
from fusedsl.report.calls import compile_calls
from fusedsl.report.cuts import Cut, cuts_of
from fusedsl.report.gradients import Gradient, gradients_of
from fusedsl.report.kernels import Kernel
from fusedsl.report.timing import Timing
from fusedsl_primitives import left_beside_refs, open_jaxpr


class Contents:
    """What the fused parts of a function compile to. A loop's body is counted once."""

    def __init__(self, function: str, traced: Any, backend: str | None = None) -> None:
        self._traced, self._calls = traced, compile_calls(traced, backend)
        self.function = function
        self.fusions: list[str] = [call.name for call in self._calls]
        self.kernels: list[Kernel] = [kernel for call in self._calls for kernel in call.kernels]
        self.fallbacks: list[Fallback] = [x for call in self._calls for x in call.program.fallbacks]
        self.fallbacks += map(Fallback.beside_refs, left_beside_refs(open_jaxpr(traced)[0]))
        self.bytes_moved: int = sum(call.program.bytes_moved for call in self._calls)
        # If each fusion read its arguments once, and wrote its results once.
        self.minimum_bytes: int = sum(call.minimum_bytes for call in self._calls)
        self.timing: Timing | None = None

    @functools.cached_property
    def cuts(self) -> list[Cut]:
        """List where one kernel's result goes through memory to another."""
        return cuts_of(self._calls)

    @functools.cached_property
    def gradients(self) -> list[Gradient]:
        """List what is saved for each derived fusion, and what it rematerializes."""
        return gradients_of(self._calls)
