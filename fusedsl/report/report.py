"""What `explain` returns, and the ways to show it."""

import copy
import html
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from fusedsl.report.contents import Contents
from fusedsl.report.page import render_page
from fusedsl.report.text import plain_text, render_parts
from fusedsl.report.timing import time_kernels


class Report(Contents):
    """What `explain` returns. It prints as a table, and shows as a page in a notebook."""

    def on(self, backend: str) -> Self:
        """Return the report as if every fusion had this back end. No device is needed."""
        return type(self)(self.function, self._traced, backend)

    def timed(self) -> Self:
        """Return a copy with `timing`: each kernel runs on made-up arguments, beside `jax.jit`."""
        timed = copy.copy(self)
        timed.timing = time_kernels(self.kernels)
        return timed

    def to_html(self) -> str:
        """Return one self-contained page, with the graph beside the source."""
        return render_page(self, self._calls)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write `to_html()` to a file."""
        Path(path).write_text(self.to_html(), encoding="utf-8")

    def _repr_html_(self) -> str:
        """Wrap the page for a notebook, whose own styles and scripts must stay apart from it."""
        page, style = html.escape(self.to_html()), "width: 100%; height: 720px; border: 0"
        return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{page}"></iframe>'

    def __rich_console__(self, *_: Any) -> Iterator[Any]:
        return render_parts(self)

    def __repr__(self) -> str:
        return plain_text(self)
