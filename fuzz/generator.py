"""Draws a whole case from a seed: its program, inputs, transformations, options and machine."""

import math
import random
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax

from fusedsl.backends.gpu.cards import has_triton
from fuzz.cases import Case, names_in, target_of
from fuzz.draft import FLOATS, INTEGERS, Draft, draw_weighted
from fuzz.gpu_moves import OPENINGS
from fuzz.loop_openings import write_stencil_loop, write_summing_loop
from fuzz.loops import write_loops
from fuzz.moves import MOVES, Move, try_move
from fuzz.nesting import NestedDraft
from fuzz.xla_moves import MOVES_FOR_XLA, MOVES_OF_THE_CALLER

# Each choice with its weight. The simulator is slow, so a GPU gets fewer and smaller programs.
BACKENDS = {"cpu": 72, "mosaic": 23, "triton": 3, "interpreter": 2}
CARDS = {"H100": 60, "A100": 16, "L4": 8, "B200": 8, "RTX6000": 8}
SIZES = {12: 8, 100: 20, 1000: 30, 8000: 28, 40_000: 12, 400_000: 2}
# With default options, kernels begin at 8,192 elements, and several threads at about 100,000.
REAL_SIZES = {100: 15, 8000: 15, 40_000: 25, 400_000: 38, 1_200_000: 7}
LARGEST = {"cpu": 1_200_000, "mosaic": 40_000, "triton": 40_000, "interpreter": 8000}
RANKS = {0: 1, 1: 14, 2: 45, 3: 28, 4: 10, 5: 2}
DTYPES = {"float32": 42, "bfloat16": 9, "float16": 6, "float64": 7, "int32": 12, "bool": 3}
DTYPES |= dict.fromkeys(INTEGERS[1:], 3)
KINDS: dict[tuple[str, ...], int] = {
    ("normal", "normal", "positive"): 35,
    ("positive",): 10,
    ("whole",): 12,
    ("normal", "offset", "wide"): 10,
    ("special", "normal", "whole"): 23,
    ("extreme", "special"): 10,
}
TRANSFORMS: dict[tuple[str, ...], int] = {
    (): 52,
    ("vmap",): 10,
    ("grad",): 14,
    ("value_and_grad",): 9,
    ("jvp",): 4,
    ("grad", "vmap"): 3,
    ("vmap", "value_and_grad"): 3,
    ("checkpoint", "grad"): 2,
    ("grad", "grad"): 1,
    ("grad", "jvp"): 1,
    ("vmap", "vmap"): 1,
}
DEFAULTS_SHARE = 0.2  # of the CPU's programs
OPENED_SHARE = 0.3  # of a GPU's, which start with one of `OPENINGS`
SURROUNDED_SHARE = 0.25  # of all, which may have plain JAX before and after the fused call
DONATING_SHARE = 0.5  # of all
INSIDE_SHARE = 0.3  # of those with transformations
SCHEDULES = {None: 45, "variant": 20, "by hand": 20, "mutated": 15}

LOOPS_SHARE = 0.12  # of all programs, which draw from the tables below instead
LOOP_BACKENDS = {"cpu": 97, "mosaic": 3}
LOOP_SIZES = {1: 6, 4: 18, 16: 26, 80: 22, 500: 16, 3000: 9, 20_000: 3}
LOOP_RANKS = {0: 6, 1: 42, 2: 40, 3: 12}
LOOP_TRANSFORMS: dict[tuple[str, ...], int] = {
    (): 36,
    ("vmap",): 26,
    ("grad",): 6,
    ("value_and_grad",): 6,
    ("jvp",): 2,
    ("grad", "vmap"): 6,
    ("vmap", "value_and_grad"): 10,
    ("checkpoint", "grad"): 1,
    ("vmap", "vmap"): 5,
    ("jvp", "vmap"): 1,
    ("vmap", "grad", "vmap"): 1,
}
LOOP_WRITERS = {write_loops: 80, write_stencil_loop: 6, write_summing_loop: 14}
LOOP_BATCHES = {1: 1, 5: 3, 16: 3, 37: 4, 100: 2}
MOST_BATCHED = 20_000  # elements of an array in a loop, with its batch axes

CPUS = ["x86-64", "nehalem", "sandybridge", "haswell", "skylake-avx512"]  # beside this machine's

# Small arrays on a small machine are scheduled as large ones are on a real one.
_ANY_MACHINE: dict[str, list[Any]] = {
    "processors": [1, 2, 3, 4, 8, 64],
    "fast_memory": [1 << 10, 4 << 10, 16 << 10, 16 << 10, 128 << 10],
    "program_bytes": [64, 512, 2 << 10, 32 << 10],
    "launch_bytes": [32, 256, 4 << 10, 512 << 10],
}
_CPUS: dict[str, list[Any]] = {
    "vector_bytes": [16, 32, 64, 64],
    "streaming_bytes": [256, 32 << 10],
    "cpu": [*[None] * len(CPUS), *CPUS],
}
_GPUS: dict[str, list[Any]] = {
    "tile_elements": [128, 256, 1024, None],
    "largest_tile": [1024, 8192, None],
    "launch_bytes": [32, 4 << 10, 512 << 10, None, None],  # only smaller kernels share a launch
    "scratch_bytes": [8 << 10, None, None],
    "shared_memory": [24 << 10, 48 << 10, None, None],
}
_ON_CARDS = ("mosaic", "triton")


def generate(seed: int, backend: str | None = None, loops: bool = False) -> Case:
    """Draw the case of a seed. With `loops` it has loops, and otherwise it sometimes has."""
    if loops or random.Random(f"loops {seed}").random() < LOOPS_SHARE:
        return _with_loops(random.Random(seed), backend)
    return _straight(random.Random(seed), backend)


def _straight(choose: random.Random, backend: str | None) -> Case:
    drawn, dtype = draw_weighted(choose, BACKENDS), draw_weighted(choose, DTYPES)
    backend = backend or drawn
    if backend == "triton" and not has_triton():
        backend = "mosaic"
    defaults = backend == "cpu" and choose.random() < DEFAULTS_SHARE
    strict = choose.random() < 0.92 and not defaults
    transforms = [x for x in draw_weighted(choose, TRANSFORMS) if dtype in FLOATS or x == "vmap"]
    x64 = "64" in dtype or choose.random() < 0.1
    largest = min(draw_weighted(choose, REAL_SIZES if defaults else SIZES), LARGEST[backend])
    largest //= 1 + 3 * transforms.count("vmap")
    draft = Draft(choose, max(largest, 2), x64, list(draw_weighted(choose, KINDS)))
    shape = draft.shape(draw_weighted(choose, RANKS))
    moves = MOVES if strict else MOVES | MOVES_FOR_XLA
    count = choose.randint(1, 8 // (1 + len(transforms)) + 1)
    is_opened = backend in _ON_CARDS and len(transforms) < 2 and draft.chance(OPENED_SHARE)
    # `vmap` puts transposes beside the caller's update, which XLA then gets wrong with no fusion.
    is_surrounded = draft.chance(SURROUNDED_SHARE) and "vmap" not in transforms and not is_opened
    if is_surrounded and draft.chance(0.6):  # a kernel drops unit axes, and a reshape restores them
        place, count = draft.between(0, len(shape)), draft.one_of(1, 1, 2)
        shape = (*shape[:place], 1, *shape[place:])
    draft.input(shape, dtype)
    with jax.enable_x64(x64), warnings.catch_warnings(action="error"):
        if is_opened:
            draft.largest = LARGEST[backend]
            try_move(draft, OPENINGS, draft.latest())
            count = len(draft.lines) + draft.one_of(0, 0, 1, 2) or 1
        before, after = _write_lines(draft, moves, count, is_surrounded)
    read = {name for line in draft.lines for name in names_in(line)[1:]}
    made = map(target_of, draft.lines)
    outputs = [name for name in made if name not in read or choose.random() < 0.15]
    program = Case(
        inputs=[given for given in draft.inputs if given.name in read],
        lines=draft.lines,
        outputs=outputs,
        before=before,
        after=after,
        transforms=tuple(transforms),
        backend=backend,
        x64=x64,
        strict=strict,
        defaults=defaults,
    )
    return _with_setting(program, draft)


def _with_loops(choose: random.Random, backend: str | None) -> Case:
    drawn, dtype = draw_weighted(choose, LOOP_BACKENDS), draw_weighted(choose, DTYPES)
    backend = "mosaic" if backend == "triton" and not has_triton() else backend or drawn
    defaults = backend == "cpu" and choose.random() < DEFAULTS_SHARE / 2
    names = [x for x in draw_weighted(choose, LOOP_TRANSFORMS) if dtype in FLOATS or x == "vmap"]
    write = draw_weighted(choose, LOOP_WRITERS)
    if write is write_summing_loop:  # it has a batch axis of its own
        names = [name for name in names if name != "vmap"]
    batches = [draw_weighted(choose, LOOP_BATCHES) for name in names if name == "vmap"]
    is_stencil = backend == "cpu" and write is write_stencil_loop
    largest = MOST_BATCHED if is_stencil else draw_weighted(choose, LOOP_SIZES)
    largest = min(largest, MOST_BATCHED // math.prod(batches))
    x64, has_while = "64" in dtype or choose.random() < 0.1, "grad" not in "".join(names)
    draft = NestedDraft(choose, largest, x64, list(draw_weighted(choose, KINDS)), has_while)
    draft.input(draft.shape(draw_weighted(choose, LOOP_RANKS)), dtype)
    with jax.enable_x64(x64), warnings.catch_warnings(action="error"):
        write(draft)
    unread, read = draft.unread(0), names_in(" ".join(draft.lines))
    made = [x for x in draft.values.values() if not draft.is_auxiliary(x)][1:]
    outputs = [x.name for x in made if draft.chance(0.9 if x in unread else 0.15)]
    program = Case(
        inputs=[given for given in draft.inputs if given.name in read],
        lines=draft.lines,
        outputs=outputs or [made[-1].name],
        transforms=tuple(f"vmap {batches.pop()}" if x == "vmap" else x for x in names),
        backend=backend,
        x64=x64,
        strict=choose.random() < 0.92 and not defaults,
        defaults=defaults,
    )
    return _with_setting(program, draft)


def _with_setting(case: Case, draft: Draft) -> Case:
    """Draw the machine, the schedule and the way in which a program is called."""
    choose, backend, is_surrounded = draft.choose, case.backend, case.before or case.after
    facts = _ANY_MACHINE | (_CPUS if backend == "cpu" else _GPUS)
    machine = {name: x for name, values in facts.items() if (x := choose.choice(values))}
    sharded = backend == "cpu" and draft.chance(0.05)
    has_schedule = case.strict and not (sharded or is_surrounded)
    schedule = draw_weighted(choose, SCHEDULES) if has_schedule else None
    if case.has_loops and schedule:  # the random steps are for straight code
        schedule = "variant"
    return replace(
        case,
        machine=machine if draft.chance(0.8) and not case.defaults else {},
        schedule=(schedule, choose.randrange(1000)) if schedule else None,
        guarded=backend == "cpu" and not (sharded or case.defaults) and draft.chance(0.5),
        sharded=sharded,
        donated=_draw_donated(draft, case),
        is_inside=bool(case.transforms) and not is_surrounded and draft.chance(INSIDE_SHARE),
        card=draw_weighted(choose, CARDS) if backend in _ON_CARDS else "H100",
    )


def _draw_donated(draft: Draft, case: Case) -> tuple[str, ...]:
    names = [given.name for given in case.inputs]
    return tuple(x for x in names if draft.chance(0.8)) if draft.chance(DONATING_SHARE) else ()


def _write_lines(
    draft: Draft, moves: Mapping[Move, float], count: int, is_surrounded: bool
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Write at least `count` lines to fuse. Return the values that the caller makes around them."""

    def by_the_caller(chance: float) -> tuple[str, ...]:
        if not (is_surrounded and draft.chance(chance)):
            return ()
        value = try_move(draft, MOVES_OF_THE_CALLER, draft.latest())
        return (value.name,) if value else ()

    before = by_the_caller(0.5)
    while len(draft.lines) < len(before) + count:
        try_move(draft, moves, draft.recent())
    return before, by_the_caller(0.8)
