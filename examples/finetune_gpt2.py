"""Fine-tune distilgpt2 twice, without and with one `fuse`, and compare the runs.

It needs `pip install ".[examples]"`, and downloads 350 MB from the Hugging Face hub once.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from rich.console import Console
from rich.progress import track
from rich.table import Table

from fusedsl import fuse

MODEL = "distilbert/distilgpt2"
OPTIMIZER = optax.adamw(5e-5)

Params = dict[str, Array]  # by their names in the published checkpoint


@dataclass(frozen=True)
class Config:
    """The defaults are distilgpt2's."""

    layers: int = 6
    heads: int = 12
    width: int = 768
    vocabulary: int = 50257
    positions: int = 1024
    dropout: float = 0.1


def shapes(config: Config) -> dict[str, tuple[int, ...]]:
    d = config.width
    block = {"ln_1": (d,), "attn.c_attn": (d, 3 * d), "attn.c_proj": (d, d), "ln_2": (d,)}
    block |= {"mlp.c_fc": (d, 4 * d), "mlp.c_proj": (4 * d, d)}
    layers = {f"h.{n}.{name}": shape for n in range(config.layers) for name, shape in block.items()}
    found: dict[str, Any] = {"wte.weight": (config.vocabulary, d)}
    found["wpe.weight"] = (config.positions, d)
    for name, shape in (layers | {"ln_f": (d,)}).items():
        found |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    return found


# The model, in plain JAX.


def dense(params: Params, name: str, x: Array) -> Array:
    return x @ params[f"{name}.weight"] + params[f"{name}.bias"]


def layer_norm(params: Params, name: str, x: Array) -> Array:
    normed = (x - x.mean(-1, keepdims=True)) * jax.lax.rsqrt(x.var(-1, keepdims=True) + 1e-5)
    return normed * params[f"{name}.weight"] + params[f"{name}.bias"]


def dropout(key: Array, x: Array, rate: float) -> Array:
    return jnp.where(jax.random.bernoulli(key, 1 - rate, x.shape), x / (1 - rate), 0)


def attention(params: Params, name: str, x: Array, key: Array, config: Config) -> Array:
    batch, length, width = x.shape
    q, k, v = (
        part.reshape(batch, length, config.heads, -1).transpose(0, 2, 1, 3)
        for part in jnp.split(dense(params, f"{name}.c_attn", x), 3, axis=-1)
    )
    scores = q @ k.swapaxes(-1, -2) * q.shape[-1] ** -0.5
    weights = jax.nn.softmax(jnp.where(jnp.tri(length, dtype=bool), scores, -jnp.inf))
    mixed = (dropout(key, weights, config.dropout) @ v).transpose(0, 2, 1, 3)
    return dense(params, f"{name}.c_proj", mixed.reshape(batch, length, width))


def loss(params: Params, tokens: Array, key: Array, config: Config) -> Array:
    """The mean cross entropy of each next token."""
    inputs, targets = tokens[:, :-1], tokens[:, 1:]
    keys = iter(jax.random.split(key, 1 + 3 * config.layers))
    x = params["wte.weight"][inputs] + params["wpe.weight"][: inputs.shape[1]]
    x = dropout(next(keys), x, config.dropout)
    for block in (f"h.{n}" for n in range(config.layers)):
        y = layer_norm(params, f"{block}.ln_1", x)
        y = attention(params, f"{block}.attn", y, next(keys), config)
        x += dropout(next(keys), y, config.dropout)
        y = dense(params, f"{block}.mlp.c_fc", layer_norm(params, f"{block}.ln_2", x))
        y = dense(params, f"{block}.mlp.c_proj", jax.nn.gelu(y))
        x += dropout(next(keys), y, config.dropout)
    logits = layer_norm(params, "ln_f", x) @ params["wte.weight"].T
    return optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean()


# Training.


def training_step(loss: Callable, config: Config) -> Callable:
    def step(params: Params, state: Any, tokens: Array, key: Array) -> tuple[Any, Any, Array]:
        value, gradients = jax.value_and_grad(loss)(params, tokens, key, config)
        updates, state = OPTIMIZER.update(gradients, state, params)
        return optax.apply_updates(params, updates), state, value

    return step


@dataclass(frozen=True)
class Run:
    losses: list[float]
    step_seconds: float
    compile_seconds: float
    temporary_bytes: int


def train(title: str, loss: Callable, weights: dict, batches: np.ndarray, config: Config) -> Run:
    params = jax.tree.map(jnp.array, weights)
    state, keys = OPTIMIZER.init(params), jax.random.split(jax.random.key(0), len(batches))
    start = time.perf_counter()
    step = jax.jit(training_step(loss, config), donate_argnums=(0, 1))
    compiled = step.lower(params, state, batches[0], keys[0]).compile()
    compile_seconds = time.perf_counter() - start

    losses, seconds = [], []
    for tokens, key in track(list(zip(batches, keys, strict=True)), title, auto_refresh=False):
        start = time.perf_counter()
        params, state, value = jax.block_until_ready(compiled(params, state, tokens, key))
        seconds.append(time.perf_counter() - start)
        losses.append(float(value))
    memory: Any = compiled.memory_analysis()
    return Run(losses, statistics.median(seconds), compile_seconds, memory.temp_size_in_bytes)


def compare(plain: Run, fused: Run) -> None:
    table = Table("", "jax.jit", "fusedsl", box=None)
    for number, pair in enumerate(zip(plain.losses, fused.losses, strict=True), 1):
        table.add_row(f"loss {number}", *(f"{value:.5f}" for value in pair))
    table.add_row("step time", *(f"{run.step_seconds:.2f} s" for run in (plain, fused)))
    table.add_row(
        "temporary memory", *(f"{run.temporary_bytes >> 20} MiB" for run in (plain, fused))
    )
    table.add_row("compile time", *(f"{run.compile_seconds:.1f} s" for run in (plain, fused)))
    Console().print(table)
    np.testing.assert_allclose(fused.losses, plain.losses, rtol=1e-3)
    print(
        f"The losses agree. A step is {plain.step_seconds / fused.step_seconds:.2f} times as fast, "
        f"with {fused.temporary_bytes / plain.temporary_bytes:.0%} of the temporary memory."
    )


def download(text: str, config: Config) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """The published weights, and `text` as tokens."""
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file
    from tokenizers import Tokenizer

    stored = load_file(hf_hub_download(MODEL, "model.safetensors"))
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()
    weights = {name: stored[f"transformer.{name}"] for name in shapes(config)}
    return weights, np.array(tokenizer.encode(text).ids, np.int32)


def main() -> None:
    parser, config = argparse.ArgumentParser(description=__doc__), Config()
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--length", type=int, default=256, help="tokens in a sequence")
    parser.add_argument("--text", type=Path, help="default: Python's language reference")
    options = parser.parse_args()
    if min(options.steps, options.batch, options.length) < 1 or options.length > config.positions:
        parser.error(f"sizes must be positive, and --length at most {config.positions}")
    if options.text and not options.text.is_file():
        parser.error(f"there is no file {options.text}")

    try:
        text = options.text.read_text("utf-8-sig") if options.text else "\n".join(topics.values())
    except UnicodeDecodeError as error:
        parser.error(f"{options.text} is not UTF-8: {error}")
    weights, tokens = download(text, config)
    if len(tokens) <= options.length:
        parser.error(f"the text has {len(tokens)} tokens, and needs more than {options.length}")
    windows = np.lib.stride_tricks.sliding_window_view(tokens, options.length + 1)
    starts = np.random.default_rng(0).integers(len(windows), size=(options.steps, options.batch))
    plain = train("jax.jit", loss, weights, windows[starts], config)
    fused = train("fusedsl", fuse(loss), weights, windows[starts], config)  # the one change
    compare(plain, fused)


if __name__ == "__main__":
    main()
