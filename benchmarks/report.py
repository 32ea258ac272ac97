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

REFERENCE = ("layers", "indexing", "contractions")  # the families that are summed up together too
WHOLE = ("loops", "irregular", "products", "choices")  # those of whole_programs.py


@dataclass(frozen=True)
class Summary:
    """The measured rows of one family under one allocator. The means are geometric."""

    family: str
    allocator: str
    rows: int
    speed_up: float
    over_floor: float | None
    over_torch: float | None
    worst_row: str
    worst_speed_up: float


def describe_machine(device: jax.Device, with_torch: bool) -> dict[str, str]:
    cpu, packages = host(), ["jax", "jaxlib", "llvmlite"] + ["torch"] * with_torch
    return {
        "device": device.device_kind,
        "cpu": f"{cpu.cpu_name}, {cpu.cores} cores, {8 * cpu.vector_bytes}-bit vectors",
        "system": platform.platform(),
        "python": platform.python_version(),
        **{package: version(package) for package in packages},
    }


def summarize(rows: Sequence[Row]) -> list[Summary]:
    groups: dict[tuple[str, str], list[Measurement]] = {}
    for row in rows:
        if isinstance(row, Measurement):
            groups.setdefault((row.case.family, row.case.allocator), []).append(row)
    for allocator in dict.fromkeys(allocator for _, allocator in groups):
        if all((family, allocator) in groups for family in REFERENCE):
            groups["reference", allocator] = [r for f in REFERENCE for r in groups[f, allocator]]
    return [_summary(family, allocator, group) for (family, allocator), group in groups.items()]


def _summary(family: str, allocator: str, rows: Sequence[Measurement]) -> Summary:
    worst = min(rows, key=lambda row: row.speed_up)
    return Summary(
        family,
        allocator,
        rows=len(rows),
        speed_up=statistics.geometric_mean(row.speed_up for row in rows),
        over_floor=_mean([row.over_floor for row in rows]),
        over_torch=_mean([row.over_torch for row in rows]),
        worst_row=worst.case.label,
        worst_speed_up=worst.speed_up,
    )


def _mean(ratios: Sequence[float | None]) -> float | None:
    known = [ratio for ratio in ratios if ratio is not None]
    return statistics.geometric_mean(known) if known else None


def print_rows(console: Console, title: str, rows: Sequence[Row]) -> None:
    figures = ("fusedsl\nms", "jax.jit\nms", "floor\nms", "speed-\nup", "over\nfloor")
    headers = [*figures, "GB/s", "kernels\n/budget"]
    if any(row.case.with_torch for row in rows):
        headers += ["torch\nms", "over\ntorch"]
    if any(row.case.judges_choice for row in rows):
        headers += ["strict\nms", "over\nbest"]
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
        torch = f", {summary.over_torch:.2f}x torch.compile" if summary.over_torch else ""
        console.print(
            f"{summary.family}, geometric mean of {summary.rows}: "
            f"[bold]{summary.speed_up:.2f}x[/] jax.jit{torch}{floor}\n"
            f"  worst row: {summary.worst_row}, {summary.worst_speed_up:.2f}x jax.jit\n"
        )


def _cells(row: Measurement) -> list[Text]:
    budget, times = row.case.budget, (row.fused_ms, row.jit_ms, row.floor_ms)
    over_budget = budget is not None and row.kernels > budget
    kernels = f"{'over ' if over_budget else ''}{row.kernels}{f'/{budget}' if budget else ''}"
    if row.fallbacks:
        kernels += f" +{row.fallbacks} XLA"
    return [
        *map(_time, times),
        _speed_up(row.speed_up),
        Text(f"{row.over_floor:.2f}x" if row.over_floor else ""),
        Text(f"{row.gigabytes_per_second:.1f}" if row.gigabytes_per_second else ""),
        Text(kernels, "red" if over_budget or (budget and row.fallbacks) else ""),
        *([_time(row.torch_ms), _speed_up(row.over_torch)] if row.over_torch else []),
        *([_time(row.strict_ms), Text(f"{row.over_best:.2f}x")] if row.case.judges_choice else []),
    ]


def _time(ms: float | None) -> Text:
    return Text(f"{ms:.{3 if ms < 1 else 2}f}" if ms else "")


def _speed_up(ratio: float) -> Text:
    return Text(f"{ratio:.2f}x", "green" if ratio >= 1 else "red")


def write_json(path: Path, machine: dict[str, str], rows: Sequence[Row]) -> None:
    document = {
        "machine": machine,
        "rows": [asdict(row) | {"budget": row.case.budget} for row in rows],
        "summaries": [asdict(summary) for summary in summarize(rows)],
    }
    path.write_text(json.dumps(document, indent=2) + "\n")
