"""A report as one HTML page that needs no other file. Jinja escapes all that goes into it."""

import linecache
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jinja2

from fusedsl.report import grouping
from fusedsl.report.calls import Call
from fusedsl.report.contents import Contents
from fusedsl.report.graph import Row, rows_of
from fusedsl.report.kernels import group_by
from fusedsl.support.escaping import escape

ROW_PIXELS, ARC_PIXELS = 22, 90
CONTEXT_LINES = 2
_GOLDEN_ANGLE = 137.5  # so that neighbours differ most in hue

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("fusedsl.report", "templates"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


class _Line(NamedTuple):
    id: str
    number: int
    text: str
    hues: list[int | None]  # of the kernels that have a part in it; None is XLA
    follows_gap: bool


def render_page(report: Contents, calls: Sequence[Call]) -> str:
    numbers: dict[Any, int] = {}  # calls of one kernel have one colour
    for kernel in report.kernels:
        numbers.setdefault(kernel._call.run, len(numbers))

    def hue(call: Any) -> int | None:
        return None if call is None else round(200 + numbers[call.run] * _GOLDEN_ANGLE) % 360

    graphs = [
        (own[0].name, len(own), rows_of(own[0].program))
        for own in group_by(calls, lambda call: call.program)
    ]
    hues: dict[Any, dict[int | None, None]] = defaultdict(dict)
    for row in (row for _, _, rows in graphs for row in rows):
        for location in row.locations:
            hues[location][hue(row.kernel)] = None
    files = {file: n for n, file in enumerate(dict.fromkeys(file for file, _ in hues))}
    return _TEMPLATES.get_template("report.html").render(
        report=report,
        headline=grouping.headline(report),
        graphs=graphs,
        sources={escape(file): _source_lines(file, n, hues) for file, n in files.items()},
        kernels=grouping.kernel_rows(report),
        grouping=grouping,
        hue=hue,
        arcs=_arcs,
        line_ids=lambda row: " ".join(f"f{files[file]}-{line}" for file, line in row.locations),
        row_pixels=ROW_PIXELS,
        arc_pixels=ARC_PIXELS,
    )


def _source_lines(file: str, number: int, hues: dict[Any, Any]) -> list[_Line]:
    """List the lines of a file that an operation comes from, and a few around them."""
    used = [line for own, line in hues if own == file]
    near = {line + step for line in used for step in range(-CONTEXT_LINES, CONTEXT_LINES + 1)}
    shown = [line for line in sorted(near) if line in used or linecache.getline(file, line)]
    return [
        _Line(
            f"f{number}-{line}",
            line,
            escape(linecache.getline(file, line).expandtabs().rstrip()),
            list(hues.get((file, line), ())),
            line - 1 not in near and line != shown[0],
        )
        for line in shown
    ]


def _arcs(rows: Sequence[Row]) -> Iterable[tuple[int, int, str]]:
    """Yield an arc from each row to each that reads its value. A longer arc swings wider."""
    for last, row in enumerate(rows):
        for first in sorted(row.sources):
            top, bottom = ((place + 0.5) * ROW_PIXELS for place in (first, last))
            out = ARC_PIXELS - min(1.25 * ARC_PIXELS, 8 + 14 * math.log2(last - first + 0.5))
            curve = f"{out:.0f} {top:g} {out:.0f} {bottom:g} {ARC_PIXELS} {bottom:g}"
            yield first, last, f"M{ARC_PIXELS} {top:g}C{curve}"
