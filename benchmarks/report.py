"""Presents the benchmark's rows, as tables and as JSON."""

import json
import platform
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path

import jax
from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from benchmarks.measure import Failure, Measurement, Row
from fusedsl.backends.cpu.host import host


@dataclass(frozen=True)
class Summary:
    """The measured rows of one family under one allocator. The means are geometric."""

    family: str
    allocator: str
    rows: int
    speed_up: float
    over_floor: float | None
    worst_row: str
    worst_speed_up: float


def describe_machine(device: jax.Device) -> dict[str, str]:
    cpu = host()
    return {
        "device": device.device_kind,
        "cpu": f"{cpu.cpu_name}, {cpu.cores} cores, {8 * cpu.vector_bytes}-bit vectors",
        "system": platform.platform(),
        "python": platform.python_version(),
        **{package: version(package) for package in ("jax", "jaxlib", "llvmlite")},
    }


def summarize(rows: Sequence[Row]) -> list[Summary]:
    groups: dict[tuple[str, str], list[Measurement]] = {}
    for row in rows:
        if isinstance(row, Measurement):
            groups.setdefault((row.case.family, row.case.allocator), []).append(row)
    return [_summary(family, allocator, group) for (family, allocator), group in groups.items()]


def _summary(family: str, allocator: str, rows: Sequence[Measurement]) -> Summary:
    worst = min(rows, key=lambda row: row.speed_up)
    over_floor = [row.over_floor for row in rows if row.over_floor is not None]
    return Summary(
        family,
        allocator,
        rows=len(rows),
        speed_up=statistics.geometric_mean(row.speed_up for row in rows),
        over_floor=statistics.geometric_mean(over_floor) if over_floor else None,
        worst_row=worst.case.label,
        worst_speed_up=worst.speed_up,
    )


def print_rows(console: Console, title: str, rows: Sequence[Row]) -> None:
    figures = ("fusedsl\nms", "jax.jit\nms", "floor\nms", "speed-\nup", "over\nfloor")
    headers = (*figures, "kernels\n/budget")
    table = Table(
        Column("workload", overflow="fold"),
        *(Column(header, justify="right", no_wrap=True) for header in headers),
        title=title,
        box=box.SIMPLE_HEAD,
        collapse_padding=True,
    )
    for row in rows:
        cells = [Text(row.error, "red")] if isinstance(row, Failure) else _cells(row)
        table.add_row(row.case.label, *cells)
    console.print(table)
    for row in rows:
        if isinstance(row, Failure):
            console.print(Text(f"{row.case.label}: {row.error}: {row.message}", "red"))
    for summary in summarize(rows):
        floor = f", {summary.over_floor:.2f}x the floor" if summary.over_floor else ""
        console.print(
            f"{summary.family}, geometric mean of {summary.rows}: "
            f"[bold]{summary.speed_up:.2f}x[/] jax.jit{floor}\n"
            f"  worst row: {summary.worst_row}, {summary.worst_speed_up:.2f}x jax.jit\n"
        )


def _cells(row: Measurement) -> list[Text]:
    budget, times = row.case.budget, (row.fused_ms, row.jit_ms, row.floor_ms)
    over_budget = budget is not None and row.kernels > budget
    kernels = f"{'over ' if over_budget else ''}{row.kernels}{f'/{budget}' if budget else ''}"
    if row.fallbacks:
        kernels += f" +{row.fallbacks} XLA"
    return [
        *(Text(f"{ms:.{3 if ms < 1 else 2}f}" if ms else "") for ms in times),
        Text(f"{row.speed_up:.2f}x", "green" if row.speed_up >= 1 else "red"),
        Text(f"{row.over_floor:.2f}x" if row.over_floor else ""),
        Text(kernels, "red" if over_budget or (budget and row.fallbacks) else ""),
    ]


def write_json(path: Path, machine: dict[str, str], rows: Sequence[Row]) -> None:
    document = {
        "machine": machine,
        "rows": [asdict(row) | {"budget": row.case.budget} for row in rows],
        "summaries": [asdict(summary) for summary in summarize(rows)],
    }
    path.write_text(json.dumps(document, indent=2) + "\n")
