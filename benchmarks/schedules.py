"""Two comparisons outside the families: a schedule by hand, and a long chain of stencils."""

import time

import jax
import numpy as np

from benchmarks.measure import WARM_UPS, median_milliseconds
from benchmarks.workloads import ROW, ROWS, SQUARE, diffuse, normal, normals
from examples.schedule_by_hand import layer_norm
from fusedsl import fuse

ROUNDS = 21


def compare_schedules() -> None:
    args = normals(ROWS, ROW, ROW)("float32")
    hand, automatic = (jax.jit(fuse(layer_norm(x), strict=True)) for x in (True, False))
    np.testing.assert_allclose(hand(*args), automatic(*args), atol=1e-5)
    contenders = {"hand": lambda: hand(*args), "automatic": lambda: automatic(*args)}
    ours, theirs = median_milliseconds(contenders, WARM_UPS["warm"], ROUNDS).values()
    print(f"layer norm: by hand {ours:.2f} ms, automatic {theirs:.2f} ms, {ours / theirs:.2f}x")


def sixteen_stencils(u: jax.Array) -> jax.Array:
    return diffuse(diffuse(diffuse(diffuse(u))))


def compare_stencils() -> None:
    u, start = normal(SQUARE, "float32"), time.perf_counter()
    fused = jax.jit(fuse(sixteen_stencils, strict=True)).lower(u).compile()
    seconds, plain = time.perf_counter() - start, jax.jit(sixteen_stencils)
    np.testing.assert_allclose(fused(u), plain(u), atol=1e-5)
    contenders = {"fused": lambda: fused(u), "jit": lambda: plain(u)}
    ours, theirs = median_milliseconds(contenders, 1, 3).values()
    print(
        f"16 stencils: compiled in {seconds:.1f} s; fusedsl {ours:.0f} ms, "
        f"jax.jit {theirs:.0f} ms, {theirs / ours:.1f} times as fast"
    )


if __name__ == "__main__":
    compare_schedules()
    compare_stencils()
