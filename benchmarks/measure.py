"""Measures one row of the benchmark, in this process."""

import contextlib
import random
import statistics
import timeit
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax

from benchmarks.check import WrongResultError, check, check_program, cotangent_for
from benchmarks.floor import floors
from benchmarks.library import LIBRARY
from benchmarks.more_loops import MORE_LOOPS
from benchmarks.peak import at_peak, multiply_adds
from benchmarks.programs import PROGRAMS, Program
from benchmarks.sizes import enlarged, shrunk
from benchmarks.sweep import SWEEP
from benchmarks.whole_programs import WHOLE_PROGRAMS
from benchmarks.workloads import WORKLOADS, with_backward
from fusedsl import FusionError, explain, fuse

RECIPES = PROGRAMS | WHOLE_PROGRAMS | MORE_LOOPS | SWEEP | LIBRARY  # run without `strict`
FAMILIES = {name: row.family for rows in (WORKLOADS, RECIPES) for name, row in rows.items()}

# A warm heap stops growing after about a dozen results.
WARM_UPS = {"default": 1, "warm": 10}  # in turns, of two calls each
# Waiting for a GPU takes as long as a short kernel, so one sample there is many calls.
GPU_CALLS_PER_SAMPLE = 20
SHORTEST_SAMPLE = 0.002  # seconds
LONGEST_WARM_UP = 3  # seconds, in which the largest rows grow the heap as far as they will
# Kernels that move less than this share of the largest one's bytes are outside the budget.
COUNTED_SHARE = 0.05


@dataclass(frozen=True)
class Case:
    workload: str
    backward: bool
    dtype: str
    allocator: str
    backend: str | None
    rounds: int
    least_mib: int = 0  # of its largest array
    with_torch: bool = False
    judges_choice: bool = False  # of the default options, against `strict=True` and `jax.jit`
    interpret: bool = False  # a GPU back end on the CPU, with tiny arrays

    @property
    def label(self) -> str:
        return self.workload + (" + backward" if self.backward else "")

    @property
    def family(self) -> str:
        return (RECIPES.get(self.workload) or WORKLOADS[self.workload]).family

    @property
    def exists(self) -> bool:
        """A program brings its own backward pass, and some workloads have none."""
        if recipe := RECIPES.get(self.workload):
            return recipe.has_backward or not self.backward
        return WORKLOADS[self.workload].train is not None or not self.backward

    @property
    def budget(self) -> int | None:
        """The kernels allowed, if that is limited."""
        if self.workload in RECIPES or self.judges_choice:
            return None
        workload = WORKLOADS[self.workload]
        return workload.train if self.backward else workload.forward


@dataclass(frozen=True)
class Measurement:
    case: Case
    fused_ms: float
    jit_ms: float
    floor_ms: float | None  # a whole program has no floor
    kernels: int
    fallbacks: int
    least_bytes: int | None = None  # of the arguments and results
    torch_ms: float | None = None
    strict_ms: float | None = None

    @property
    def over_best(self) -> float:
        """How many times as long it takes as the better of `strict=True` and `jax.jit`."""
        return self.fused_ms / min(self.jit_ms, self.strict_ms or self.jit_ms)

    @property
    def gigabytes_per_second(self) -> float | None:
        """Of the bytes that had to move, so a second pass over an array earns nothing."""
        return None if self.least_bytes is None else self.least_bytes / self.fused_ms / 1e6

    @property
    def over_torch(self) -> float | None:
        """The speed-up over `torch.compile`."""
        return None if self.torch_ms is None else self.torch_ms / self.fused_ms

    @property
    def speed_up(self) -> float:
        return self.jit_ms / self.fused_ms

    @property
    def over_floor(self) -> float | None:
        return None if self.floor_ms is None else self.fused_ms / self.floor_ms


@dataclass(frozen=True)
class Failure:
    case: Case
    error: str
    message: str


Row = Measurement | Failure


def measure(case: Case) -> Row:
    try:
        is_wide = case.workload in RECIPES and RECIPES[case.workload].needs_x64
        with jax.enable_x64(is_wide or case.dtype == "float64"):
            has_defaults = case.workload in RECIPES or case.judges_choice
            return _measure_program(case) if has_defaults else _measure(case)
    except (FusionError, WrongResultError) as error:
        return Failure(case, type(error).__name__, str(error))


def _measure(case: Case) -> Measurement:
    workload = WORKLOADS[case.workload]
    args = enlarged(case.workload, workload.make_args(case.dtype), case.least_mib << 20)
    args = shrunk(args) if case.interpret else args
    plain: Callable = workload.function
    fused: Callable = fuse(plain, backend=case.backend, strict=True, interpret=case.interpret)
    if case.backward:
        args = (cotangent_for(jax.jit(plain)(*args)), *args)
        plain, fused = with_backward(plain), with_backward(fused)
    report = explain(fused, *args)
    traffic = [kernel.bytes_moved for kernel in report.kernels]

    plain, fused = jax.jit(plain), jax.jit(fused)
    check(fused, plain, args)
    results = jax.eval_shape(plain, *args)
    copies = floors(jax.tree.leaves(args), results, as_on_gpu=case.interpret)
    contenders = {"fused": lambda: fused(*args), "jit": lambda: plain(*args), **copies}
    is_on_cpu = jax.default_backend() == "cpu" and not case.interpret
    if is_on_cpu and (count := multiply_adds(plain, args)):
        contenders["peak"] = at_peak(count, case.dtype)
    if case.with_torch:
        from benchmarks.torch_runner import under_torch

        contenders["torch"] = under_torch(case.workload, args, case.backward)
    times = median_milliseconds(contenders, WARM_UPS[case.allocator], case.rounds)
    return Measurement(
        case,
        fused_ms=times["fused"],
        jit_ms=times["jit"],
        floor_ms=max(min(times[name] for name in copies), times.get("peak", 0)),
        kernels=sum(moved >= COUNTED_SHARE * max(traffic) for moved in traffic),
        fallbacks=len(report.fallbacks),
        least_bytes=sum(x.size * x.dtype.itemsize for x in jax.tree.leaves((args, results))),
        torch_ms=times.get("torch"),
    )


def _measure_program(case: Case) -> Measurement:
    if workload := WORKLOADS.get(case.workload):
        program = Program(workload.function, workload.make_args(case.dtype))
    else:
        program = RECIPES[case.workload].make(case.dtype)
    args, around = program.args, with_backward if case.backward else program.around
    if case.backward:
        args = (cotangent_for(jax.jit(program.function)(*args)), *args)
    plain = jax.jit(around(program.function))
    fused = jax.jit(around(fuse(program.function, backend=case.backend)))
    report = explain(fused, *args)
    check_program(fused(*args), plain(*args))
    contenders = {"fused": lambda: fused(*args), "jit": lambda: plain(*args)}
    if case.judges_choice:
        strict = jax.jit(around(fuse(program.function, backend=case.backend, strict=True)))
        with contextlib.suppress(FusionError):  # some operation has no kernel
            check_program(strict(*args), plain(*args))
            contenders["strict"] = lambda: strict(*args)
    times = median_milliseconds(contenders, WARM_UPS[case.allocator], case.rounds)
    kernels, fallbacks = len(report.kernels), len(report.fallbacks)
    return Measurement(
        case, times["fused"], times["jit"], None, kernels, fallbacks, strict_ms=times.get("strict")
    )


def median_milliseconds(
    contenders: Mapping[str, Callable[[], Any]], warm_ups: int, rounds: int
) -> dict[str, float]:
    """Time all in turns, shuffled so that none always inherits the same one's cache."""
    shuffler = random.Random(0)

    def turn(calls: int) -> dict[str, float]:
        order = shuffler.sample(list(contenders), len(contenders))
        return {name: _seconds_per_call(contenders[name], calls) for name in order}

    fewest = 1 if jax.default_backend() == "cpu" else GPU_CALLS_PER_SAMPLE
    first = turn(fewest)
    for _ in range(min(warm_ups - 1, int(LONGEST_WARM_UP / (2 * fewest * sum(first.values()))))):
        turn(fewest)
    calls = max(fewest, int(SHORTEST_SAMPLE / min(first.values())))
    turns = [turn(calls) for _ in range(rounds)]
    return {name: 1e3 * statistics.median(times[name] for times in turns) for name in contenders}


def _seconds_per_call(function: Callable[[], Any], calls: int) -> float:
    def run() -> None:
        for _ in range(calls - 1):
            function()
        jax.block_until_ready(function())

    # XLA frees temporaries after it has answered. With a call of its own first, each contender
    # pays for that itself, as in a training loop, and not whichever comes next.
    return timeit.timeit(run, setup=run, number=1) / calls
