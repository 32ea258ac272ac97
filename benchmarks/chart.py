"""Draws the benchmark's speed-ups. Needs the extra `bench`."""

from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from benchmarks.measure import Measurement, Row

PEERS = {"jax.jit": "#3b6fb6", "torch.compile": "#e08a2e"}
TICKS = (0.5, 1, 2, 4, 8, 16, 32)


def draw_chart(path: Path, machine: str, rows: Sequence[Row]) -> None:
    """A panel for each allocator, with bars that start at parity."""
    panels: dict[str, list[Measurement]] = {}
    for row in rows:
        if isinstance(row, Measurement):
            panels.setdefault(row.case.allocator, []).append(row)
    if not panels:
        return
    height = 1.5 + 0.22 * max(map(len, panels.values()))
    figure = Figure(figsize=(3 + 3.5 * len(panels), height), layout="constrained")
    all_axes = figure.subplots(1, len(panels), sharex=True, sharey=True, squeeze=False)[0]
    for axes, (allocator, own) in zip(all_axes, panels.items(), strict=True):
        ratios = zip(*((row.speed_up, row.over_torch) for row in own), strict=True)
        for shift, (peer, colour), known in zip((-0.2, 0.2), PEERS.items(), ratios, strict=True):
            if bars := {place + shift: ratio - 1 for place, ratio in enumerate(known) if ratio}:
                axes.barh(list(bars), list(bars.values()), 0.4, 1, color=colour, label=peer)
        axes.set_xscale("log")
        axes.set_xticks(TICKS, [f"{tick}x" for tick in TICKS])
        axes.xaxis.set_minor_locator(NullLocator())
        axes.set_yticks(range(len(own)), [row.case.label for row in own], fontsize=8)
        axes.set(title=f"{allocator} allocator", ylim=(len(own) - 0.4, -0.6), axisbelow=True)
        axes.grid(axis="x", color="0.88")
        axes.axvline(1, color="black", linewidth=0.8)
    all_axes[-1].legend(title="Speed-up over", loc="upper right", fontsize=8)
    figure.suptitle(machine, fontsize=10)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "fusedsl"}):
        figure.savefig(path)
