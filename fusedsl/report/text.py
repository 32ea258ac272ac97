"""A report for a terminal. All text goes through `Text`, or `f32[b]` would be read as markup."""

import io
from collections.abc import Iterable, Iterator

from rich import box
from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from fusedsl.report import grouping
from fusedsl.report.contents import Contents

COLUMNS = 80


def plain_text(report: Contents) -> str:
    output = io.StringIO()
    Console(file=output, width=COLUMNS, color_system=None, force_jupyter=False).print(report)
    return "\n".join(line.rstrip() for line in output.getvalue().splitlines())


def render_parts(report: Contents) -> Iterator[RenderableType]:
    yield from map(Text, grouping.headline(report))
    if report.kernels:
        yield from (Text(), _kernel_table(report))
    yield from _section("Cuts", map(_render_finding, grouping.cut_findings(report)))
    yield from _section("Left to XLA", map(_render_finding, grouping.fallback_findings(report)))
    yield from _section("Gradients", map(_render_gradient, grouping.gradient_rows(report)))


def _kernel_table(report: Contents) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1))
    table.add_column("Kernels", overflow="fold")
    for header in ("bytes moved", "minimum"):
        table.add_column(header, justify="right", no_wrap=True)
    for kernel, calls, time in grouping.kernel_rows(report):
        facts = [f"{kernel.scheduler} on {kernel.backend}", kernel.tiling]
        facts += [grouping.spans(kernel.lines), kernel.updates, kernel.note]
        if time and report.timing:
            facts.append(grouping.speed(time, report.timing.bytes_per_second))
        name = Text.assemble((kernel.name, "bold"), f" ({calls} calls)" if calls > 1 else "")
        details = _indent(*(Text(fact) for fact in facts if fact))
        table.add_row(Group(name, details), f"{kernel.bytes_moved:,}", f"{kernel.minimum_bytes:,}")
    return table


def _section(title: str, parts: Iterable[RenderableType]) -> list[RenderableType]:
    return [Text(), Text(title, style="bold"), _indent(*entries)] if (entries := [*parts]) else []


def _render_finding(finding: grouping.Finding) -> RenderableType:
    rows = {"why": [finding.reason], "where": [finding.lines], "change": [finding.remedy]}
    return Group(Text(finding.what, overflow="fold"), _label_rows(rows))


def _render_gradient(row: grouping.GradientRow) -> RenderableType:
    return Group(Text(row.title), _label_rows({"saved": row.saved, "again": row.recomputed}))


def _label_rows(rows: dict[str, list[str]]) -> RenderableType:
    grid = Table.grid(padding=(0, 1))
    grid.add_column(style="dim", width=6)
    grid.add_column(overflow="fold")
    for label, lines in rows.items():
        if any(lines):
            grid.add_row(label, Text("\n".join(lines)))
    return _indent(grid)


def _indent(*parts: RenderableType) -> RenderableType:
    return Padding(Group(*parts), (0, 0, 0, 2), expand=False)
