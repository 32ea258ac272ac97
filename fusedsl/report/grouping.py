"""A report's entries in few words, for the terminal and for the page: a model repeats itself."""

import math
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from fusedsl.report.contents import Contents
from fusedsl.report.gradients import Value
from fusedsl.report.kernels import Kernel, group_by, plural
from fusedsl.report.timing import KernelTime
from fusedsl.support import switches
from fusedsl.support.escaping import escape

MOST_NAMES = 6


class Finding(NamedTuple):
    """Cuts or fallbacks that have one reason."""

    what: str
    reason: str
    lines: str
    remedy: str
    refusals: str = ""


class KernelRow(NamedTuple):
    kernel: Kernel
    calls: int
    time: KernelTime | None


class GradientRow(NamedTuple):
    title: str
    saved: list[str]
    recomputed: list[str]


def tally(names: Iterable[str]) -> str:
    """List names with their counts, as in "exp, mul (3)"."""
    counts = [f"{name} ({n})" if n > 1 else name for name, n in Counter(names).items()]
    rest = f" and {len(counts) - MOST_NAMES} more" if len(counts) > MOST_NAMES else ""
    return ", ".join(counts[:MOST_NAMES]) + rest


def spans(locations: Iterable[str]) -> str:
    """List source lines in runs, as in "model.py:8-10, 14"."""
    files = defaultdict(set)
    for file, _, line in (location.rpartition(":") for location in locations):
        if line.isdigit():
            files[escape(os.path.basename(file))].add(int(line))
    return "; ".join(f"{file}:{_runs(sorted(lines))}" for file, lines in files.items())


def _runs(numbers: Sequence[int]) -> str:
    runs = group_by(enumerate(numbers), lambda pair: pair[1] - pair[0])
    return ", ".join(f"{x[0][1]}" if len(x) == 1 else f"{x[0][1]}-{x[-1][1]}" for x in runs)


def headline(report: Contents) -> list[str]:
    """Return the lines that open a report."""
    if not report.fusions and not report.fallbacks:
        if switches.is_on(switches.DISABLE):
            return [f"{switches.DISABLE} has turned all fusion off."]
        return [f"{report.function} calls no fused function, or uses none of their results."]
    counts = plural(len(report.kernels), "kernel"), plural(len(report.fallbacks), "operation")
    lines = [
        f"{report.function}: {counts[0]}, {counts[1]} left to XLA",
        f"{report.bytes_moved:,} bytes moved; the minimum is {report.minimum_bytes:,}",
    ]
    if timing := report.timing:
        speed = timing.bytes_per_second / 1e9
        lines.append(f"A large copy moves {speed:.3g} GB/s on {timing.device}")
    return lines


def kernel_rows(report: Contents) -> list[KernelRow]:
    times = report.timing.kernels if report.timing else [None] * len(report.kernels)
    alike = group_by(zip(report.kernels, times, strict=True), lambda x: (x[0], *x[0].lines))
    return [KernelRow(group[0][0], len(group), group[0][1]) for group in alike]


def speed(time: KernelTime, bytes_per_second: float) -> str:
    if math.isnan(time.seconds):
        return "not timed, since made-up arguments might never end a while loop"
    return (
        f"{1e3 * time.seconds:.3g} ms, {time.jit_seconds / time.seconds:.2f}x jit, "
        f"{time.bytes_per_second / bytes_per_second:.0%} of the bandwidth"
    )


def cut_findings(report: Contents) -> list[Finding]:
    """Group the cuts by their reasons. Those that store most come first."""
    alike = group_by(report.cuts, lambda cut: (cut.reason, cut.remedy))
    findings = []
    for cuts in sorted(alike, key=lambda cuts: -sum(cut.nbytes for cut in cuts)):
        first = max(cuts, key=lambda cut: cut.nbytes)
        stored = plural(sum(cut.nbytes for cut in cuts), "byte")
        others = f" and {len(cuts) - 1} more" if len(cuts) > 1 else ""
        what = f"{first.producer} -> {first.consumer}{others}, {stored}"
        lines = spans(cut.location for cut in cuts)
        findings.append(Finding(what, first.reason, lines, first.remedy, first.refusals))
    return findings


def fallback_findings(report: Contents) -> list[Finding]:
    findings = []
    for alike in group_by(report.fallbacks, lambda x: (x.reason, x.remedy)):
        what, lines = tally(x.op for x in alike), spans(x.location for x in alike)
        findings.append(Finding(what, alike[0].reason, lines, alike[0].remedy))
    return findings


def gradient_rows(report: Contents) -> list[GradientRow]:
    rows = []
    for gradient, calls in Counter(report.gradients).items():
        stored = sum(value.nbytes for value in gradient.saved)
        times = f" ({calls} calls)" if calls > 1 else ""
        reads = f"{stored:,} saved bytes" if gradient.saved else "nothing saved"
        title = f"{gradient.fusion}{times} reads {reads}, beside arguments"
        saved = _by_line(gradient.saved, lambda value: f"{value.op} {value.type}")
        rows.append(GradientRow(title, saved, _by_line(gradient.recomputed, lambda x: x.op)))
    return rows


def _by_line(values: Iterable[Value], name: Callable[[Value], str]) -> list[str]:
    lines = group_by(values, lambda value: value.location)
    return [f"{spans([own[0].location]) or 'in JAX'}  {tally(map(name, own))}" for own in lines]
