"""What `explain` returns. The compiler, rich and Jinja are slow to import, so each waits."""

from __future__ import annotations

import copy
import functools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fusedsl.program import Fallback
    from fusedsl.report.cuts import Cut
    from fusedsl.report.gradients import Gradient
    from fusedsl.report.kernels import Kernel
    from fusedsl.report.timing import Timing


class Report:
    """What the fused parts of a function compile to. A loop's body is counted once.

    It prints as a table, and shows as a page in a notebook.
    """

    def __init__(self, function: str, traced: Any, backend: str | None = None) -> None:
        from fusedsl.report.calls import compiled_calls, fallbacks_outside

        self._traced, self._calls = traced, compiled_calls(traced, backend)
        self.function = function
        self.fusions: list[str] = [call.name for call in self._calls]
        self.kernels: list[Kernel] = [kernel for call in self._calls for kernel in call.kernels]
        self.fallbacks: list[Fallback] = [x for call in self._calls for x in call.program.fallbacks]
        self.fallbacks += fallbacks_outside(traced)
        self.bytes_moved: int = sum(call.program.bytes_moved for call in self._calls)
        # If each fusion read its arguments once, and wrote its results once.
        self.minimum_bytes: int = sum(call.minimum_bytes for call in self._calls)
        self.timing: Timing | None = None

    @functools.cached_property
    def cuts(self) -> list[Cut]:
        """Where one kernel's result goes through memory to another."""
        from fusedsl.report.cuts import cuts_of

        return cuts_of(self._calls)

    @functools.cached_property
    def gradients(self) -> list[Gradient]:
        """For each derived fusion, what is saved for it and what it computes again."""
        from fusedsl.report.gradients import gradients_of

        return gradients_of(self._calls)

    def on(self, backend: str) -> Report:
        """The report if every fusion had this back end. No device is needed."""
        return Report(self.function, self._traced, backend)

    def timed(self) -> Report:
        """With `timing`: each kernel is run on made-up arguments, beside plain `jax.jit`."""
        from fusedsl.report.timing import time_kernels

        timed = copy.copy(self)
        timed.timing = time_kernels(self.kernels)
        return timed

    def to_html(self) -> str:
        """One self-contained page, with the graph beside the source."""
        from fusedsl.report.page import page_of

        return page_of(self, self._calls)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write `to_html()` to a file."""
        Path(path).write_text(self.to_html(), encoding="utf-8")

    def _repr_html_(self) -> str:
        from fusedsl.report.page import framed

        return framed(self.to_html())

    def __rich_console__(self, *_: Any) -> Iterator[Any]:
        from fusedsl.report.text import parts_of

        return parts_of(self)

    def __repr__(self) -> str:
        from fusedsl.report.text import plain_text

        return plain_text(self)
