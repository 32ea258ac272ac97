"""Time whole training steps with a donated state, under jax.jit and with `fuse` in two places."""

import argparse
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from benchmarks.check import check_program
from benchmarks.measure import median_milliseconds
from benchmarks.workloads import normal
from fusedsl import fuse

# With Adam's usual eps, a gradient that is zero but for rounding becomes a full-sized update.
OPTIMIZER = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(3e-4, eps=1e-6))


class Model(NamedTuple):
    loss: Callable[[Any, Array], Array]  # of the weights and a batch
    weights: Any
    batch: Array


def random_weights(**shapes: tuple[int, ...]) -> dict[str, Array]:
    named = enumerate(shapes.items())
    return {name: normal(shape, "float32", seed, 0.02) for seed, (name, shape) in named}


def transformer(layers: int = 4, width: int = 256, length: int = 1024, words: int = 8192) -> Model:
    """Its layers are a scan, and its embedding is tied."""

    def layer(x: Array, own: dict[str, Array]) -> tuple[Array, None]:
        q, k, v = (jax.nn.standardize(x) @ own["qkv"]).reshape(3, 1, length, -1, 64)
        x += jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape) @ own["out"]
        return x + jax.nn.gelu(jax.nn.standardize(x) @ own["up"]) @ own["down"], None

    def loss(weights: Any, tokens: Array) -> Array:
        x, _ = lax.scan(layer, weights["table"][tokens[:-1]], weights["layers"])
        logits = jax.nn.standardize(x) @ weights["table"].T
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[1:]).mean()

    stacked = random_weights(
        qkv=(layers, 3, width, width),
        out=(layers, width, width),
        up=(layers, width, 4 * width),
        down=(layers, 4 * width, width),
    )
    tokens = np.random.default_rng(0).integers(words, size=length + 1, dtype=np.int32)
    weights = {"layers": stacked, **random_weights(table=(words, width))}
    return Model(loss, weights, jnp.asarray(tokens))


def recurrence(length: int = 256, width: int = 1024, states: int = 16) -> Model:
    """Each step has several arrays of the state's size, which a gradient could save."""

    def loss(weights: Any, inputs: Array) -> Array:
        def step(h: Array, x: Array) -> tuple[Array, Array]:
            h = jnp.exp(-jax.nn.softplus(x)[:, None] * rates) * h + x[:, None] * weights["into"]
            return h, (h * weights["out"]).sum(-1)

        rates = jnp.exp(weights["rates"])
        _, outputs = lax.scan(step, jnp.zeros_like(rates), inputs)
        return ((outputs[:-1] - inputs[1:]) ** 2).mean()

    weights = random_weights(**dict.fromkeys(["rates", "into", "out"], (width, states)))
    return Model(loss, weights, normal((length, width), "float32", 3, 1))


def wide_layers(layers: int = 8, width: int = 2048, rows: int = 16) -> Model:
    """With a small batch, most of the time is the optimizer's."""

    def loss(weights: Any, x: Array) -> Array:
        for matrix in weights.values():
            x += jnp.tanh(x @ matrix)
        return (x * x).mean()

    weights = random_weights(**{f"layer{n}": (width, width) for n in range(layers)})
    return Model(loss, weights, normal((rows, width), "float32", layers, 1))


MODELS: dict[str, Callable[[], Model]] = {
    make.__name__: make for make in (transformer, recurrence, wide_layers)
}


def training_step(loss: Callable) -> Callable:
    def step(state: Any, batch: Array) -> tuple[Any, Array]:
        value, gradients = jax.value_and_grad(loss)(state[0], batch)
        updates, moments = OPTIMIZER.update(gradients, state[1], state[0])
        return (optax.apply_updates(state[0], updates), moments), value

    return step


class Training:
    """A compiled step, which each call feeds with the state that the last one gave."""

    def __init__(self, step: Any, model: Model) -> None:
        self.state = jax.tree.map(jnp.array, (model.weights, OPTIMIZER.init(model.weights)))
        self.batch, self.compiled = model.batch, step.lower(self.state, model.batch).compile()
        self.temporary_mib = self.compiled.memory_analysis().temp_size_in_bytes / 2**20

    def __call__(self) -> tuple[Any, Array]:
        self.state, loss = self.compiled(self.state, self.batch)
        return self.state, loss


def measure(model: Model, rounds: int) -> dict[str, tuple[float, float]]:
    """Return the milliseconds and the temporary MiB of each way to compile a step."""
    steps = {
        "jax.jit": jax.jit(training_step(model.loss), donate_argnums=0),
        "fuse on the loss": jax.jit(training_step(fuse(model.loss)), donate_argnums=0),
        "fuse on the step": fuse(training_step(model.loss), donate_argnums=0),
    }
    runs = {name: Training(step, model) for name, step in steps.items()}
    expected, *others = (run() for run in runs.values())
    for results in others:
        check_program(results, expected)
    times = median_milliseconds(runs, 1, rounds)
    return {name: (times[name], run.temporary_mib) for name, run in runs.items()}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.steps", description=__doc__)
    parser.add_argument("--rounds", type=int, default=7, help="timed turns (default: 7)")
    rounds = parser.parse_args().rounds
    for name, make in MODELS.items():
        figures = measure(make(), rounds).items()
        print(
            name, *(f"{way}: {ms:.0f} ms, {mib:.1f} MiB" for way, (ms, mib) in figures), sep="\n  "
        )


if __name__ == "__main__":
    main()
