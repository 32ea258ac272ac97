"""Makes the compiler believe that it runs on the machine that a case describes."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np
import pytest

from fusedsl.backends import registry
from fusedsl.backends.cpu.host import OLDER_CPUS, host
from fusedsl.backends.cpu.runtime import calls
from fusedsl.driver import build
from fusedsl.loops import plan
from fusedsl.machine import facts as target
from fusedsl.machine.cost import Work
from fusedsl.machine.gpus import gpu_target
from fusedsl.placement import choose, folding, loops
from fusedsl.placement.prices import Estimate
from fusedsl.program import double_buffering
from fusedsl.program.job import Job
from fusedsl.program.phases import time_tiling
from fusedsl.schedule.planning import KernelSource, extract_segment, try_plan
from fusedsl.tuning.autotune import Variant, variants
from fuzz import guarded
from fuzz.cases import Case


@contextmanager
def machine_of(case: Case) -> Iterator[None]:
    if case.defaults:
        yield
        return
    facts = dict(case.machine)
    cpu, vector_bytes = facts.pop("cpu", None), facts.pop("vector_bytes", 64)
    # `mock.patch.dict` would also undo the variable that Mosaic GPU sets when it is imported.
    with ExitStack() as stack, pytest.MonkeyPatch.context() as patches:
        patch = patches.setattr
        # The cache knows nothing of these patches, also where a failure is replayed by hand.
        patches.setenv("FUSEDSL_CACHE", "off")
        l2_bytes = facts.get("fast_memory", 1 << 20)
        usual_cpu = target.cpu_target(2, vector_bytes, l2_bytes=1 << 20, l1_bytes=l2_bytes // 32)
        patch(registry, "cpu_target", lambda *_: replace(usual_cpu, **facts))
        patch(registry, "gpu_target", lambda *card: replace(gpu_target(*card), **facts))
        patch(choose, "pays", _pays_by_chance if case.backend == "cpu" else lambda *_: True)
        patch(loops, "LEAST_SAVING", 0)  # so that short loops get kernels beside XLA's operations
        patch(folding, "LEAST_COPY", 8)
        patch(double_buffering, "LEAST_COPY", 8)
        if case.guarded:
            patch(calls, "launch", guarded.launch)
        if case.schedule and case.schedule[0] == "variant":
            pick = _any_variant(random.Random(case.schedule[1]))
            patch(build, "Job", partial(Job, choose_variant=pick))
            for module in (plan, time_tiling):
                patch(module, "seconds", partial(_seconds_by_chance, case.schedule[1]))
        if cpu and OLDER_CPUS[cpu] <= host().features:
            patches.setenv("FUSEDSL_CPU", cpu)
            stack.callback(host.cache_clear)
            host.cache_clear()
        yield


def shard_randomly(array: np.ndarray, seed: int) -> jax.Array:
    """Shard `array` over a square of four devices, along random axes."""
    draw, names = random.Random(seed), [list[str]() for _ in array.shape]
    for name in draw.sample("ab", 2):
        pairs = zip(names, array.shape, strict=True)
        draw.choice([own for own, n in pairs if n % (2 << len(own)) == 0] or [[]]).append(name)
    mesh = jax.make_mesh(
        (2, 2), ("a", "b"), (jax.sharding.AxisType.Auto,) * 2, devices=jax.devices("cpu")
    )
    spec = jax.P(*(tuple(own) or None for own in names))
    return jax.device_put(array, jax.NamedSharding(mesh, spec))


def _pays_by_chance(estimate: Estimate, lead: float, trips: int) -> bool:
    """Place three parts in four in kernels, however small, so that both sides meet in every way."""
    return random.Random(f"{estimate.in_kernels:.6g}").random() < 3 / 4


def _seconds_by_chance(seed: int, work: Work, machine: target.Target) -> float:
    """Stand in for the model of time, so that a loop gets any of its legal plans."""
    on_gpu = machine.execution is target.Execution.BLOCK_TILES  # where it must beat launches
    longest = machine.speeds.launch_seconds if on_gpu else 1
    return longest * random.Random(f"{seed} {work}").random() if work.operations else 0


def _any_variant(draw: random.Random) -> Any:
    """Return a stand-in for the autotuner that picks any legal variant."""

    def variant_for(source: KernelSource, job: Job) -> Variant:
        part, _ = extract_segment(source.part.as_segment(), "trial")
        choices = list(variants(part.fusion, job.target).values())
        return next(x for x in [draw.choice(choices), choices[0]] if try_plan(part, *x))

    return variant_for
