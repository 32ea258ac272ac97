"""Three reductions at many shapes, and arrays whose last axis is tiny."""

from collections.abc import Callable, Iterator
from functools import partial

import jax.numpy as jnp
from jax import Array

from benchmarks.programs import Program, Recipe
from benchmarks.workloads import Shape, layer_norm, normals, softmax

KB, MB, GB = 1 << 10, 1 << 20, 1 << 30
LENGTHS = (3, 13, 64, 100, 777, 4096, 50_257, 1_000_000)
TOTALS = {"4KB": 4 * KB, "256KB": 256 * KB, "4MB": 4 * MB, "64MB": 64 * MB, "1GB": GB}
LENGTHS_AT_LARGEST = (3, 777, 1_000_000)  # each of these takes half a minute


def column_sum(x: Array) -> Array:
    return x.astype(jnp.float32).sum(0).astype(x.dtype)


def _of_rows(function: Callable, length: int, total: int, dtype: str) -> Program:
    rows = round(total / (length * jnp.dtype(dtype).itemsize)) | 1
    parameters = [(length,)] * (2 if function is layer_norm else 0)
    return Program(function, normals((rows, length), *parameters)(dtype))


def _points() -> Iterator[tuple[str, Callable[[str], Program]]]:
    for function in (softmax, layer_norm, column_sum):
        for label, total in TOTALS.items():
            for length in LENGTHS_AT_LARGEST if total == GB else LENGTHS:
                if 4 * length <= total:
                    name = f"{function.__name__}/{length}/{label}"
                    yield name, partial(_of_rows, function, length, total)


def rgb_gamma(pixels: Array, mean: Array, spread: Array) -> Array:
    return (jnp.sqrt(jnp.abs(pixels)) - mean) / spread


def unit_vectors(points: Array) -> Array:
    return points / jnp.linalg.norm(points, axis=-1, keepdims=True)


def standard_features(table: Array) -> Array:
    return (table - table.mean(0)) / table.std(0)


def _of_shapes(function: Callable, shapes: tuple[Shape, ...], dtype: str) -> Program:
    return Program(function, normals(*shapes)(dtype))


_TINY_LAST_AXES: dict[Callable, tuple[Shape, ...]] = {
    rgb_gamma: ((32, 224, 224, 3), (3,), (3,)),
    unit_vectors: ((2_000_003, 3),),
    standard_features: ((500_009, 13),),
}

SWEEP = {name: Recipe("sweep", make) for name, make in _points()} | {
    function.__name__: Recipe("sweep", partial(_of_shapes, function, shapes))
    for function, shapes in _TINY_LAST_AXES.items()
}
