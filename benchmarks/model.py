"""Show the error of the model of time: its estimates beside measured times, for both ways."""

import argparse
import fnmatch
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from rich import box
from rich.console import Console
from rich.table import Column, Table

from benchmarks.__main__ import ALLOCATORS, measure_in_child
from benchmarks.check import check_program
from benchmarks.measure import WARM_UPS, median_milliseconds
from benchmarks.workloads import WORKLOADS, normals
from fusedsl import fuse
from fusedsl.api import methods  # noqa: F401  (the importer needs the operators on tensors)
from fusedsl.backends.registry import choose_backend
from fusedsl.errors import Refusal
from fusedsl.frontend.importer import import_jaxpr
from fusedsl.placement.graph import Graph
from fusedsl.placement.prices import Estimate, Prices
from fusedsl.support.options import Options
from fusedsl_primitives import Loop
from fusedsl_primitives.inlining import flatten_to_operands


class Probe(NamedTuple):
    function: Callable[..., Any]
    make_args: Callable[[str], tuple]
    dtype: str = "float32"
    trips: int = 1  # of a loop around it, so that the time of a call from Python does not count


class Case(NamedTuple):
    label: str
    rounds: int


_FUNCTIONS = {"exp": lambda x: jnp.exp(-abs(x)), "tanh": jnp.tanh, "cos": jnp.cos, "erf": lax.erf}
_FUNCTIONS |= {"log1p": lambda x: jnp.log1p(abs(x)), "atan2": lambda x: jnp.arctan2(x, x + 1)}
_MOVES: dict[str, Callable[[Array], Array]] = {
    "transpose": lambda x: x.T * 0.5,
    "pad": lambda x: jnp.pad(x, 1)[2:, 2:] * 0.5 + jnp.pad(x, 1)[:-2, :-2] * 0.25,
    "roll": lambda x: jnp.roll(x, 1, 1) * 0.5,
    "row sums": lambda x: x - x.mean(1, keepdims=True),
    "column sums": lambda x: x - x.mean(0),
    "short rows": lambda x: (x.reshape(-1, 4) - x.reshape(-1, 4).mean(1)[:, None]).reshape(x.shape),
    "argmax": lambda x: x + (x.argmax(1, keepdims=True) < 0),
    "cumsum": lambda x: jnp.cumsum(x, 1) / len(x),
}
_MATMULS = [  # batch, M, K, N
    *[(1, 512, 512, 512), (1, 2048, 1024, 1024), (1, 4096, 64, 1024), (1, 100_000, 24, 32)],
    *[(1, 16, 2048, 2048), (1, 1, 2048, 2048), (50_000, 3, 3, 3), (1000, 16, 16, 16)],
]


def _probes() -> Iterator[tuple[str, Probe]]:
    for size in (2**6, 2**10, 2**15, 2**20, 2**24):
        args, trips = normals((size,), (size,)), min(max(2**22 // size, 1), 2000)
        yield f"x * a + y/{size}", Probe(lambda x, y: x * 0.5 + y, args, trips=trips)
    for name, function in _FUNCTIONS.items():
        yield f"{name}/4096", Probe(function, normals((4096,)), trips=200)
    for name, function in _MOVES.items():
        yield f"{name}/64", Probe(function, normals((64, 64)), trips=200)
        yield f"{name}/1024", Probe(function, normals((1024, 1024)))
    for dtype in ("float32", "bfloat16"):
        for batch, m, k, n in _MATMULS:
            args = normals(*((batch,) * (batch > 1) + shape for shape in ((m, k), (k, n))))
            yield f"matmul/{dtype}/{batch}x{m}x{k}x{n}", Probe(jnp.matmul, args, dtype)
    # No term was fitted to these.
    yield from (
        (f"workload/{name}", Probe(x.function, x.make_args)) for name, x in WORKLOADS.items()
    )


PROBES = dict(_probes())


def estimate(probe: Probe, args: Sequence[Any]) -> Estimate:
    """Return what the model expects of one step, wholly in kernels and wholly in XLA."""
    backend = choose_backend(Options(), jax.default_backend())
    assert not isinstance(backend, Refusal), backend
    jaxpr, _ = flatten_to_operands(jax.make_jaxpr(probe.function)(*args))
    graph = Graph(import_jaxpr(jaxpr, "probe"), Loop(probe.trips) if probe.trips > 1 else None)
    prices = Prices(graph, backend.target)
    whole_loop = prices.estimate_whole_loop() if probe.trips > 1 else None
    return whole_loop or prices.estimate(graph.nodes)


def measure(case: Case) -> tuple[Estimate, Estimate]:
    """Return the estimated and the measured seconds of one step."""
    probe = PROBES[case.label]
    args = probe.make_args(probe.dtype)

    def repeated(first: Any, *others: Any) -> Any:
        return lax.fori_loop(0, probe.trips, lambda _, x: probe.function(x, *others), first)

    function = probe.function if probe.trips == 1 else repeated
    check_program(fuse(probe.function, strict=True)(*args), jax.jit(probe.function)(*args))
    strict, plain = fuse(function, strict=True), jax.jit(function)
    runs = {"kernels": lambda: strict(*args), "xla": lambda: plain(*args)}
    times = median_milliseconds(runs, WARM_UPS["warm"], case.rounds)
    return estimate(probe, args), Estimate(*(ms / 1e3 / probe.trips for ms in times.values()))


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.model", description=__doc__)
    parser.add_argument("probes", nargs="*", default=["*"], help="* matches any text")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args(argv)
    names = [name for pattern in options.probes for name in fnmatch.filter(PROBES, pattern)]
    if not names or options.rounds < 1:
        parser.error(f"give at least one round, and some of: {', '.join(PROBES)}")
    cases = [Case(name, options.rounds) for name in names]
    rows = measure_in_child(cases, ALLOCATORS["warm"], measure)

    headers = [f"{side}\n{what}" for side in ("kernels", "XLA") for what in ("model", "measured")]
    columns = (Column(header, justify="right") for header in (*headers, "cost of\nits choice"))
    table = Table("microseconds", *columns, box=box.SIMPLE_HEAD)
    regrets = [
        measured[model.in_xla <= model.in_kernels] / min(measured) for model, measured in rows
    ]
    for name, (model, measured), regret in zip(names, rows, regrets, strict=True):
        times = (f"{1e6 * x:,.2f}" for pair in zip(model, measured, strict=True) for x in pair)
        table.add_row(name, *times, f"{regret:.2f}x")
    console = Console(highlight=False, width=120)
    console.print(table)
    for side, name in enumerate(("kernels", "XLA")):
        errors = [math.exp(abs(math.log(model[side] / measured[side]))) for model, measured in rows]
        console.print(
            f"{name}: off by {statistics.median(errors):.2f}x as a rule, at most {max(errors):.1f}x"
        )
    good = sum(regret <= 1.1 for regret in regrets)
    console.print(f"its choice is within 10% of the better way in {good} of {len(rows)}")


if __name__ == "__main__":
    main()
