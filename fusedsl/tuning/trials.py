"""Races between programs that should compute the same thing, on made-up arguments."""

import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fusedsl.ir.dtypes import BOOL, FLOATS
from fusedsl.ir.fusion import TensorType
from fusedsl.ir.tensor import TensorView

Run = Callable[[], Sequence[jax.Array]]

# The durations are guesses, which trade noise against the wait for a compilation.
SAMPLE_SECONDS = 0.005  # short calls are repeated, so that the clock and the dispatch matter less
FEWEST_ROUNDS, MOST_ROUNDS, SECONDS_EACH = 3, 15, 0.3
_PERIOD = 100_003  # elements that are drawn; a prime, so that no two rows are alike


def make_arguments(inputs: Sequence[TensorView]) -> list[jax.Array]:
    """Make random arrays. Floats are near one, where few functions overflow or are undefined."""
    return [jax.device_put(_draw(x.type, seed)) for seed, x in enumerate(inputs)]


@contextmanager
def on_device(device: Any) -> Iterator[None]:
    """Run on `device` without checks, since made-up arguments may give NaN unlike the user's."""
    with jax.default_device(device), jax.debug_nans(False), jax.debug_infs(False):
        yield


def _draw(type_: TensorType, seed: int) -> np.ndarray:
    generator = np.random.default_rng(seed)
    drawn: np.ndarray
    if type_.dtype in FLOATS:
        drawn = generator.uniform(0.5, 1.0, _PERIOD)
    else:
        drawn = generator.integers(2 if type_.dtype == BOOL else 128, size=_PERIOD)
    return np.resize(drawn.astype(type_.dtype), type_.shape)  # type: ignore[arg-type]


def agree(results: Sequence[jax.Array], expected: Sequence[jax.Array]) -> bool:
    """Tell whether the results are equal, or for floats as close as regrouped sums are."""
    return all(bool(_agrees(*pair)) for pair in zip(results, expected, strict=True))


@jax.jit
def _agrees(result: Any, expected: Any) -> Any:
    if result.dtype not in FLOATS:
        return jnp.array_equal(result, expected)
    tolerance = float(jnp.finfo(result.dtype).eps) ** 0.5
    typical = jnp.nan_to_num(abs(expected), posinf=0).mean()
    return jnp.allclose(result, expected, tolerance, tolerance * typical, equal_nan=True)


def race(runs: Mapping[str, Run], tick: Callable[[], None] = lambda: None) -> dict[str, float]:
    """Return the seconds that each run takes. They alternate, so a busy spell slows them all."""
    first = min(_seconds(next(iter(runs.values())), 1) for _ in range(2))
    calls = max(1, int(SAMPLE_SECONDS / first))
    rounds = min(max(int(SECONDS_EACH / (first * (calls + 1))), FEWEST_ROUNDS), MOST_ROUNDS)
    samples: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            samples[name].append(_seconds(run, calls))
        tick()
    return {name: statistics.median(times) for name, times in samples.items()}


def _seconds(run: Run, calls: int) -> float:
    jax.block_until_ready(run())  # so that it does not inherit another's cache and heap
    start = time.perf_counter()
    for _ in range(calls - 1):
        run()
    jax.block_until_ready(run())
    return (time.perf_counter() - start) / calls
