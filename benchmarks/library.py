"""Flax's and Optax's code as it is. Both are imported only when a row needs them."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import jax

from benchmarks.programs import Program, Recipe
from benchmarks.workloads import Shape, labels, normal, normals

ROWS, IMAGES, STATE, LOGITS = (8192, 1024), (32, 32, 32, 256), (8192, 128), (2048, 4096)
# Twelve blocks of a small transformer: two thirds of the leaves are vectors.
LEAVES: list[Shape] = [(256, 768), (768,), (256, 256), (256,), (256, 1024), (1024,)] * 12
LEAVES += [(1024, 256), *[(256,)] * 5] * 12


def _layer(build: Callable[[Any], Any], inputs: Any, dtype: str) -> Program:
    """The parameters are arguments, so that they have gradients too."""
    layer = build(import_module("flax.linen")).clone(param_dtype=dtype)
    shapes, structure = jax.tree.flatten(inputs, is_leaf=lambda x: isinstance(x, tuple))
    arrays = normals(*shapes)(dtype)
    arguments = partial(jax.tree.unflatten, structure)
    variables = layer.init(jax.random.key(0), *arguments(arrays))
    weights, tree = jax.tree.flatten(variables.pop("params"))

    def apply(*args: Any) -> Any:
        own = {"params": jax.tree.unflatten(tree, args[len(arrays) :]), **variables}
        return layer.apply(own, *arguments(args[: len(arrays)]), mutable=list(variables))[0]

    return Program(apply, (*arrays, *weights))


def _pool(name: str, dtype: str) -> Program:
    pool = getattr(import_module("flax.linen"), name)
    return Program(lambda x: pool(x, (3, 3), (2, 2), "SAME"), normals((32, 56, 56, 64))(dtype))


def _loss(name: str, dtype: str) -> Program:
    loss, logits = getattr(import_module("optax"), name), normal(LOGITS, dtype)
    is_indexed = name.endswith("integer_labels")
    targets = labels(*LOGITS) if is_indexed else jax.nn.softmax(normal(LOGITS, dtype, seed=1))
    return Program(lambda x, y: loss(x, y).mean(), (logits, targets))


def _optimizer(build: Callable[[Any], Any], dtype: str) -> Program:
    optax = import_module("optax")
    optimizer, params = build(optax), normals(*LEAVES)(dtype)

    def step(params: Any, gradients: Any, state: Any) -> Any:
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state

    return Program(step, (params, normals(*LEAVES, scale=0.1)(dtype), optimizer.init(params)))


_DIFFERENTIATED: dict[str, Callable[[str], Program]] = {
    "flax.LayerNorm": partial(_layer, lambda nn: nn.LayerNorm(), [ROWS]),
    "flax.RMSNorm": partial(_layer, lambda nn: nn.RMSNorm(), [ROWS]),
    "flax.GroupNorm": partial(_layer, lambda nn: nn.GroupNorm(), [IMAGES]),
    "flax.BatchNorm": partial(_layer, lambda nn: nn.BatchNorm(False), [IMAGES]),
    "flax.LSTMCell": partial(_layer, lambda nn: nn.LSTMCell(STATE[1]), [[STATE, STATE], STATE]),
    "flax.GRUCell": partial(_layer, lambda nn: nn.GRUCell(STATE[1]), [STATE, STATE]),
    "flax.max_pool": partial(_pool, "max_pool"),
    "flax.avg_pool": partial(_pool, "avg_pool"),
    "optax.cross_entropy": partial(_loss, "softmax_cross_entropy"),
    "optax.integer_labels": partial(_loss, "softmax_cross_entropy_with_integer_labels"),
    "optax.sigmoid_loss": partial(_loss, "sigmoid_binary_cross_entropy"),
    "optax.huber_loss": partial(_loss, "huber_loss"),
}
_OPTIMIZERS: dict[str, Callable[[Any], Any]] = {
    "optax.adamw": lambda optax: optax.adamw(1e-3),
    "optax.lamb": lambda optax: optax.lamb(1e-3),
    "optax.clipped_sgd": lambda optax: optax.chain(
        optax.clip_by_global_norm(1.0), optax.sgd(1e-3, momentum=0.9)
    ),
}

LIBRARY = {
    name: Recipe("library", make, has_backward=True) for name, make in _DIFFERENTIATED.items()
} | {name: Recipe("library", partial(_optimizer, build)) for name, build in _OPTIMIZERS.items()}
