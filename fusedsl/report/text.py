"""A report for a terminal. All text goes through `Text`, or `f32[b]` would be read as markup."""

import io
from collections.abc import Iterator, Sequence

from rich import box
from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from fusedsl import switches
from fusedsl.report import grouping
from fusedsl.report.report import Report

COLUMNS = 80


def plain_text(report: Report) -> str:
    output = io.StringIO()
    Console(file=output, width=COLUMNS, color_system=None, force_jupyter=False).print(report)
    return "\n".join(line.rstrip() for line in output.getvalue().splitlines())


def parts_of(report: Report) -> Iterator[RenderableType]:
    if not has_content(report):
        yield Text(nothing_fused(report))
        return
    yield from map(Text, grouping.headline(report))
    if timing := report.timing:
        yield Text(
            f"A large copy moves {timing.bytes_per_second / 1e9:.3g} GB/s on {timing.device}"
        )
    if report.kernels:
        yield from (Text(), _kernels(report))
    yield from _section("Cuts", list(map(_finding, grouping.cut_findings(report))))
    yield from _section("Left to XLA", list(map(_finding, grouping.fallback_findings(report))))
    yield from _section("Gradients", list(map(_gradient, grouping.gradient_rows(report))))


def has_content(report: Report) -> bool:
    return bool(report.fusions or report.fallbacks)


def nothing_fused(report: Report) -> str:
    if switches.is_on(switches.DISABLE):
        return f"{switches.DISABLE} has turned all fusion off."
    return f"{report.function} calls no fused function, or uses none of their results."


def _kernels(report: Report) -> Table:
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
        details = _indented(*(Text(fact) for fact in facts if fact))
        table.add_row(Group(name, details), f"{kernel.bytes_moved:,}", f"{kernel.minimum_bytes:,}")
    return table


def _section(title: str, entries: Sequence[RenderableType]) -> list[RenderableType]:
    return [Text(), Text(title, style="bold"), _indented(*entries)] if entries else []


def _finding(finding: grouping.Finding) -> RenderableType:
    rows = {"why": [finding.reason], "where": [finding.lines], "change": [finding.remedy]}
    return Group(Text(finding.what, overflow="fold"), _labelled(rows))


def _gradient(row: grouping.GradientRow) -> RenderableType:
    return Group(Text(row.title), _labelled({"saved": row.saved, "again": row.recomputed}))


def _labelled(rows: dict[str, list[str]]) -> RenderableType:
    grid = Table.grid(padding=(0, 1))
    grid.add_column(style="dim", width=6)
    grid.add_column(overflow="fold")
    for label, lines in rows.items():
        if any(lines):
            grid.add_row(label, Text("\n".join(lines)))
    return _indented(grid)


def _indented(*parts: RenderableType) -> RenderableType:
    return Padding(Group(*parts), (0, 0, 0, 2), expand=False)
