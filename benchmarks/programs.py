"""Whole programs under one `fuse` without `strict`, as a user would run them."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import numpy as np

from benchmarks.workloads import layer_norm, normal, normals
from examples import gray_scott


@dataclass(frozen=True)
class Program:
    function: Callable  # what gets the `fuse`
    args: tuple
    around: Callable[[Callable], Callable] = lambda function: function  # the code that calls it


@dataclass(frozen=True)
class Recipe:
    family: str
    make: Callable[[str], Program]  # from a dtype
    has_backward: bool = False  # as a row of its own
    needs_x64: bool = False


def distilgpt2(dtype: str) -> Program:
    """A training step of the example's model. Random weights take as long, and need no download."""
    from examples import finetune_gpt2 as gpt2  # only this row needs Optax

    config = gpt2.Config()
    shapes = enumerate(gpt2.shapes(config).items())
    params = {name: normal(shape, dtype, seed, 0.02) for seed, (name, shape) in shapes}
    tokens = np.random.default_rng(0).integers(config.vocabulary, size=(4, 257), dtype=np.int32)
    args = params, gpt2.OPTIMIZER.init(params), jax.device_put(tokens), jax.random.key(0)
    return Program(gpt2.loss, args, lambda loss: gpt2.training_step(loss, config))


def stencil_in_scan(dtype: str) -> Program:
    return Program(gray_scott.simulate, gray_scott.initial_state(1024, dtype))


def small_arrays(dtype: str) -> Program:
    return Program(layer_norm, normals((10, 100), (100,), (100,))(dtype))


PROGRAMS = {
    make.__name__: Recipe("programs", make) for make in (distilgpt2, stencil_in_scan, small_arrays)
}
