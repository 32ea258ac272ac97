"""Has the compiler take this machine for that of a case."""

import os
import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any
from unittest import mock

import jax
import numpy as np

from fusedsl import loops
from fusedsl.backends import registry
from fusedsl.backends.cpu import runtime
from fusedsl.backends.cpu.host import OLDER_CPUS, host
from fusedsl.errors import FusionError, Refusal
from fusedsl.generate import Generator
from fusedsl.kernel.nodes import Block, Kernel, Load, Statement, Store, walk
from fusedsl.schedule import target
from fusedsl.schedule.planning import Part, cut_out, try_plan
from fusedsl.schedule.variants import Variant, variants
from fusedsl.segment import placement
from fusedsl.segment.segment import Segment
from fuzz import guarded
from fuzz.cases import Case
from fuzz.schedules import SCHEDULES

MOST_MOSAIC_STORES = 600  # Mosaic GPU's search for races compares each with all before it
MOST_COMPILED_LOADS = 500  # each is a callback, and XLA takes minutes to compile so many
MOST_TRITON_STORES = 50_000  # in its interpreter, each may copy the whole array


@contextmanager
def machine_of(case: Case) -> Iterator[None]:
    if case.defaults:
        yield
        return
    facts = dict(case.machine)
    cpu, vector_bytes = facts.pop("cpu", None), facts.pop("vector_bytes", 64)
    with ExitStack() as stack:

        def patch(owner: Any, name: str, value: Any) -> None:
            stack.enter_context(mock.patch.object(owner, name, value))

        # The cache knows nothing of these patches, also where a failure is replayed by hand.
        stack.enter_context(mock.patch.dict(os.environ, FUSEDSL_CACHE="off"))
        usual_cpu = target.cpu_target(2, vector_bytes, 1 << 20)
        patch(registry, "cpu_target", lambda *_: replace(usual_cpu, **facts))
        patch(registry, "GPU", replace(target.GPU, **facts))
        patch(placement, "SMALL", 8)
        patch(loops, "SMALL", 8)
        if case.backend == "mosaic" and case.schedule:
            for_mosaic = _unless_slow_in_mosaic(registry.Backend._for_mosaic)
            patch(registry.Backend, "_for_mosaic", for_mosaic)
        if case.backend == "triton" and case.schedule and case.schedule[0] in SCHEDULES:
            patch(registry.Backend, "taking", _unless_slow_in_triton(registry.Backend.taking))
        if case.guarded:
            patch(runtime, "launch", guarded.launch)
        if case.schedule and case.schedule[0] == "variant":
            patch(Generator, "variant_for", _any_variant(random.Random(case.schedule[1])))
        if cpu and OLDER_CPUS[cpu] <= host().features:
            stack.enter_context(mock.patch.dict(os.environ, FUSEDSL_CPU=cpu))
            stack.callback(host.cache_clear)
            host.cache_clear()
        yield


def scattered(array: np.ndarray, seed: int) -> jax.Array:
    """Over a square of four devices, along random axes."""
    draw, names = random.Random(seed), [list[str]() for _ in array.shape]
    for name in draw.sample("ab", 2):
        pairs = zip(names, array.shape, strict=True)
        draw.choice([own for own, n in pairs if n % (2 << len(own)) == 0] or [[]]).append(name)
    mesh = jax.make_mesh((2, 2), ("a", "b"), (jax.sharding.AxisType.Auto,) * 2)
    spec = jax.P(*(tuple(own) or None for own in names))
    return jax.device_put(array, jax.NamedSharding(mesh, spec))


def _unless_slow_in_mosaic(for_mosaic: Any) -> Any:
    def checked(backend: registry.Backend, kernel: Kernel) -> Kernel | Refusal:
        if isinstance(legal := for_mosaic(backend, kernel), Refusal):
            return legal
        loads = sum(isinstance(statement, Load) for statement in walk(legal.body))
        stores = legal.programs * _stores(legal.body)
        if loads > MOST_COMPILED_LOADS or stores > MOST_MOSAIC_STORES:
            return Refusal("the interpreter would take minutes")
        return legal

    return checked


def _unless_slow_in_triton(taking: Any) -> Any:
    """Refuse a random schedule as an illegal one is refused, so that the case tries another."""

    def checked(backend: registry.Backend, kernel: Kernel, name: str) -> Any:
        if kernel.programs * _stores(kernel.body) > MOST_TRITON_STORES:
            raise FusionError("the interpreter would take minutes")
        return taking(backend, kernel, name)

    return checked


def _stores(body: list[Statement]) -> int:
    return sum(
        x.variable.extent * _stores(x.body) if isinstance(x, Block) else isinstance(x, Store)
        for x in body
    )


def _any_variant(draw: random.Random) -> Any:
    """Autotuning may pick any of them."""

    def variant_for(generator: Generator, whole: Segment, _: Part) -> Variant:
        part = cut_out(whole, "trial")
        choices = list(variants(part.fusion, generator.backend.target).values())
        return next(x for x in [draw.choice(choices), choices[0]] if try_plan(part, *x))

    return variant_for
