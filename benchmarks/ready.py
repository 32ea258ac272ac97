"""Time how long a second process takes to get a model ready, against jax.jit.

Each figure comes from a new process, with JAX's persistent cache and fusedsl's both warm. It covers
importing fusedsl, tracing, lowering and compiling. The first call is timed apart.
"""

import argparse
import gc
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.workloads import layer_norm, normal

WIDTH, TOKENS = 256, (4, 128)
FORMS = ("jit", "whole step", "loss only")

Wrap = Callable[[Callable], Callable]


class Model(NamedTuple):
    make_step: Callable[[Wrap], Callable]  # which wraps the loss
    args: tuple[Any, ...]
    donated: tuple[int, ...]


def transformer(blocks: list[dict[str, Any]], x: Any) -> Any:
    for block in blocks:
        qkv = layer_norm(x, *block["first norm"]) @ block["qkv"]
        q, k, v = jnp.split(qkv.reshape(*TOKENS, 12, -1), 3, axis=2)
        x += jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape) @ block["out"]
        x += jax.nn.gelu(layer_norm(x, *block["second norm"]) @ block["up"]) @ block["down"]
    return jnp.square(x).mean()


def block_of(make: Callable[[tuple[int, ...]], Any], width: int) -> dict[str, Any]:
    """Return the weights of one layer of `transformer`, each made from its shape."""
    sides = {"qkv": (1, 3), "out": (1, 1), "up": (1, 4), "down": (4, 1)}
    block: dict[str, Any] = {name: make((a * width, b * width)) for name, (a, b) in sides.items()}
    return block | {n: (make((width,)), make((width,))) for n in ("first norm", "second norm")}


def _arguments(layers: int) -> tuple[Any, ...]:
    weights = partial(normal, dtype="float32", scale=WIDTH**-0.5)
    return [block_of(weights, WIDTH) for _ in range(layers)], normal((*TOKENS, WIDTH), "float32")


def _inference(layers: int) -> Model:
    return Model(lambda wrap: wrap(transformer), _arguments(layers), donated=())


def _training(layers: int) -> Model:
    def make_step(wrap: Wrap) -> Callable:
        def step(blocks: Any, x: Any) -> Any:
            loss, gradients = jax.value_and_grad(wrap(transformer))(blocks, x)
            return jax.tree.map(lambda w, g: w - 1e-3 * g, blocks, gradients), loss

        return step

    return Model(make_step, _arguments(layers), donated=(0,))


MODELS: Mapping[str, Callable[[], Model]] = {
    "inference_4": partial(_inference, 4),
    "training_4": partial(_training, 4),
    "training_12": partial(_training, 12),
}


def _jitted(model: Model, form: str) -> Any:
    if form == "jit":
        return jax.jit(model.make_step(lambda loss: loss), donate_argnums=model.donated)
    from fusedsl import fuse  # here, so that it is timed

    if form == "loss only":
        return jax.jit(model.make_step(fuse), donate_argnums=model.donated)
    return fuse(model.make_step(lambda loss: loss), donate_argnums=model.donated)


def seconds_here(model: Model, form: str) -> tuple[float, float]:
    """Return the times to be ready, and for the first call after that."""
    jax.block_until_ready(model.args)
    gc.collect()  # or the full collection that the imports have made due would fall to one form
    start = time.perf_counter()
    compiled = _jitted(model, form).lower(*model.args).compile()
    ready = time.perf_counter()
    jax.block_until_ready(compiled(*model.args))
    return ready - start, time.perf_counter() - ready


def _seconds_in_new_process(name: str, form: str, folder: str) -> list[float]:
    variables = os.environ | {
        "FUSEDSL_CACHE": f"{folder}/fusedsl",
        "JAX_COMPILATION_CACHE_DIR": f"{folder}/jax",
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        # An installed package has bytecode, which a checkout may lack.
        "PYTHONDONTWRITEBYTECODE": "",
        "PYTHONPYCACHEPREFIX": f"{folder}/python",
    }
    command = [sys.executable, *sys.orig_argv[1:], "--once", name, form]
    return list(json.loads(subprocess.check_output(command, env=variables).splitlines()[-1]))


def _row(name: str, rounds: int, folder: str) -> str:
    """The first round fills the caches, and the others give medians."""
    runs = [[_seconds_in_new_process(name, x, folder) for x in FORMS] for _ in range(1 + rounds)]
    ready, first_call = 1e3 * np.median(runs[1:], axis=0).T
    cells = [f"{ready[0]:.0f}", *(f"{ms:.0f} ({ms / ready[0]:.2f}x)" for ms in ready[1:])]
    return f"| {name} | {' | '.join(cells)} | {', '.join(f'{ms:.0f}' for ms in first_call)} |"


def main(models: Mapping[str, Callable[[], Model]] = MODELS) -> None:
    """Print a table. A script may pass models of its own, and must not import fusedsl itself."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of {', '.join(models)}")
    parser.add_argument("--rounds", type=int, default=5, help="processes for each figure")
    parser.add_argument("--once", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.once:
        name, form = options.once
        print(json.dumps(seconds_here(models[name](), form)))
        return
    print(f"| Ready, ms | {' | '.join(FORMS)} | First calls, ms |\n{'| --- ' * 5}|")
    with tempfile.TemporaryDirectory() as folder:
        for name in options.names or models:
            print(_row(name, options.rounds, folder), flush=True)


if __name__ == "__main__":
    main()
