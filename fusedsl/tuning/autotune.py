"""`autotune=True`: each kernel's schedule is the fastest of a few, as timed on the device.

The variants are what the schedulers would write for another machine. So each is legal by the same
rules as the default, and computes the same segment.
"""

import functools
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import jax
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TextColumn

from fusedsl.backends.base import Backend
from fusedsl.backends.cpu.host import host
from fusedsl.compiler import compile_variant, make_kernels
from fusedsl.errors import FusionError
from fusedsl.ir.fusion import Fusion, FusionGuard
from fusedsl.ir.identity import fingerprint
from fusedsl.ir.matmul import is_recomputed
from fusedsl.ir.tensor import add_input
from fusedsl.machine.facts import Target
from fusedsl.program.job import Job
from fusedsl.program.program import Program
from fusedsl.schedule.planning import ExtractedSegment, KernelSource, Variant, try_plan
from fusedsl.support.cache import Store, key_of, release
from fusedsl.tuning import trials

DEFAULT = "default"

Change = Callable[[Target], dict[str, Any]]

_GENERAL: dict[str, Change] = {
    "smaller tiles": lambda t: {"tile_elements": t.tile_elements // 2},
    "larger tiles": lambda t: {"tile_elements": min(t.tile_elements * 2, t.largest_tile)},
    "more programs": lambda t: {
        "processors": t.processors * 4,
        "program_bytes": t.program_bytes // 4,
    },
    "fewer programs": lambda t: {"processors": max(t.processors // 4, 1)},
}
# These are for a machine whose kernels prefetch, and choose whether stores skip the cache.
_STREAMING: dict[str, Change] = {
    "cached stores": lambda t: {"streaming_bytes": None},
    "streaming stores": lambda t: {"streaming_bytes": t.fast_memory},
    "no prefetching": lambda t: {"ahead_bytes": 0},
    "nearer prefetching": lambda t: {"ahead_bytes": t.ahead_bytes // 4},
    "farther prefetching": lambda t: {"ahead_bytes": t.ahead_bytes * 4},
}
# These change the order of a matmul's sums, which a rematerialized one must keep in all kernels.
_BLOCKING: dict[str, Change] = {
    "smaller blocks": lambda t: {"fast_memory": t.fast_memory // 4},
    "larger blocks": lambda t: {"fast_memory": t.fast_memory * 4},
}
STORE = Store("schedules", most_bytes=64 << 20)
LEAST_GAIN = 1.03  # below it, a lead over the default is more likely noise

_winners: dict[str, str] = {}  # by key, so that nothing is timed twice even with no cache folder


def variants(segment: Fusion, target: Target) -> dict[str, Variant]:
    """Return the variants to try for `segment` by name, the default first."""
    changes = _GENERAL | (_STREAMING if target.ahead_bytes else {})
    if not any(map(is_recomputed, segment.exprs())):
        changes |= _BLOCKING
    changed = {name: Variant(replace(target, **change(target))) for name, change in changes.items()}
    return {DEFAULT: Variant(target), "the next scheduler": Variant(target, 1), **changed}


def fastest_variant(source: KernelSource, job: Job) -> Variant:
    """Return the variant that runs a segment fastest, as timed now or in an earlier process."""
    part, device = source.part, _device_for(job.backend)
    # The time of a brief kernel is mostly that of its launch.
    if device is None or source.user_schedule or part.as_segment().cost < job.target.program_bytes:
        return Variant(job.target)
    choices = variants(part.fusion, job.target)
    key = key_of(fingerprint(part.fusion), choices, job.backend.name, _describe(device))
    if key not in _winners:
        winner = (STORE.read(key) or b"").decode()
        if winner not in choices:
            winner = _tune(part, choices, job, device)
            STORE.write(key, winner.encode())
        _winners[key] = winner
    return choices[_winners[key]]


def _device_for(backend: Backend) -> Any:
    """Return the device to time on, or None in an interpreter or if this machine has none."""
    try:
        return None if backend.interpret else jax.local_devices(backend=backend.platform)[0]
    except RuntimeError:
        return None


def _tune(part: ExtractedSegment, choices: Mapping[str, Variant], job: Job, device: Any) -> str:
    """Time the variants, print the winner, and return its name."""
    possible = {name: variant for name, variant in choices.items() if try_plan(part, *variant)}
    console = Console(stderr=True, highlight=False, markup=False, emoji=False, soft_wrap=True)
    columns = TextColumn("{task.description}", markup=False), MofNCompleteColumn()
    # Drawn only between timings: a refreshing thread would take a core from the kernels.
    with Progress(*columns, console=console, transient=True, auto_refresh=False) as bar:
        task = bar.add_task(f"Tuning {job.next_kernel_name}", total=len(possible))
        tick = functools.partial(bar.update, task, refresh=True)
        times = _call_outside_any_trace(device, lambda: _time_variants(part, possible, job, tick))
    best = min(times, key=times.__getitem__)
    best = best if times[DEFAULT] >= LEAST_GAIN * times[best] else DEFAULT
    console.print(
        f"{job.next_kernel_name}: {best}, {1e3 * times[best]:.3g} ms, "
        f"{times[DEFAULT] / times[best]:.2f}x the default, best of {len(times)}"
    )
    return best


def _time_variants(
    part: ExtractedSegment, choices: Mapping[str, Variant], job: Job, tick: Callable[..., None]
) -> dict[str, float]:
    """Time each distinct program that gives the right results. Most variants change nothing."""
    args, seen, runs = trials.make_arguments(part.fusion.inputs), set(), {}
    for name, variant in choices.items():
        tick(advance=1)
        try:
            jitted = jax.jit(functools.partial(_compile_alone(part, variant, job)))
            text = jitted.lower(*args).as_text()
        except FusionError:  # a GPU back end may refuse its tiles
            if name == DEFAULT:
                raise
            continue
        if text not in seen:
            seen.add(text)
            runs[name] = functools.partial(jitted, *args)
    expected = runs[DEFAULT]()
    return trials.race({name: run for name, run in runs.items() if _gives(run, expected)}, tick)


def _compile_alone(part: ExtractedSegment, variant: Variant, job: Job) -> Program:
    """Compile one variant of a segment, with the last step that a split reduction needs."""
    segment, plain, fusion = part.as_segment(), Job(job.name, job.backend), Fusion(job.name)
    kernel = compile_variant(segment, KernelSource.of(segment), variant, plain)
    with FusionGuard(fusion):
        fusion.outputs += kernel.call([add_input(fusion, x.type) for x in segment.inputs])
    return Program(make_kernels(fusion, plain))


def _gives(run: trials.Run, expected: Any) -> bool:
    try:
        return trials.agree(run(), expected)
    except jax.errors.JaxRuntimeError:  # such as a launch that asks too much of a GPU
        return False


def _call_outside_any_trace(device: Any, function: Callable[[], Any]) -> Any:
    """Call `function` on another thread, since JAX keeps its traces and meshes for each thread."""
    has_x64 = jax.enable_x64.value

    def run() -> Any:
        with jax.enable_x64(has_x64), trials.on_device(device):
            return function()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(run).result()


def _describe(device: Any) -> tuple[str, ...]:
    kind = host().cpu_name if device.platform == "cpu" else device.device_kind
    return kind, *map(release, ("jaxlib", "llvmlite"))
