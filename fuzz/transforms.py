"""JAX's transformations, each from a function and its inputs to another function and its inputs."""

import random
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from fuzz.cases import Function, Input

Transformed = tuple[Function, Sequence[Input]]

BATCHES = (1, 2, 5, 16, 37, 100)  # that a name may ask for, as in "vmap 37"


def transformed(function: Function, inputs: Sequence[Input], names: Sequence[str]) -> Transformed:
    for name in names:
        function, inputs = TRANSFORMS[name](function, inputs)
    return function, inputs


def _is_float(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


def _on_floats(function: Function, args: Sequence[Any]) -> Function:
    """Return `function` as one from only the float arguments to only the float results."""

    def run(*floats: Any) -> list[Any]:
        given = iter(floats)
        return list(
            filter(_is_float, function(*(next(given) if _is_float(x) else x for x in args)))
        )

    return run


def _like(arrays: Sequence[Any]) -> list[Input]:
    floats = enumerate(filter(_is_float, arrays))
    return [Input("", x.shape, str(jnp.dtype(x.dtype)), "normal", 1000 + n) for n, x in floats]


def _grad(function: Function, inputs: Sequence[Input], keeps_results: bool = False) -> Transformed:
    def pulled_back(*given: Any) -> list[Any]:
        args, cotangents = given[: len(inputs)], given[len(inputs) :]
        results, pull_back = jax.vjp(_on_floats(function, args), *filter(_is_float, args))
        return [*(results if keeps_results else ()), *pull_back(list(cotangents))]

    shapes = (jax.ShapeDtypeStruct(x.shape, x.dtype) for x in inputs)
    return pulled_back, [*inputs, *_like(jax.eval_shape(function, *shapes))]


def _jvp(function: Function, inputs: Sequence[Input]) -> Transformed:
    def pushed_forward(*given: Any) -> list[Any]:
        args, tangents = given[: len(inputs)], given[len(inputs) :]
        primals = tuple(filter(_is_float, args))
        results, derivatives = jax.jvp(_on_floats(function, args), primals, tangents)
        return [*results, *derivatives]

    return pushed_forward, [*inputs, *_like(inputs)]


def _vmap(function: Function, inputs: Sequence[Input], size: int = 0) -> Transformed:
    """Batch the inputs. Each one's seed picks its axis, so dropping another changes nothing."""
    size = size or (random.Random(inputs[0].seed).choice([1, 2, 3, 3, 5, 8, 17]) if inputs else 2)
    draws = [random.Random(x.seed).choice([0, 0, len(x.shape), 1, None]) for x in inputs]
    axes = [None if a is None else min(a, len(x.shape)) for a, x in zip(draws, inputs, strict=True)]
    batched = [
        x if axis is None else x._replace(shape=(*x.shape[:axis], size, *x.shape[axis:]))
        for axis, x in zip(axes, inputs, strict=True)
    ]
    return jax.vmap(function, tuple(axes), axis_size=size), batched


TRANSFORMS: dict[str, Callable[[Function, Sequence[Input]], Transformed]] = {
    "grad": _grad,
    "value_and_grad": lambda function, inputs: _grad(function, inputs, keeps_results=True),
    "jvp": _jvp,
    "vmap": _vmap,
    **{f"vmap {size}": partial(_vmap, size=size) for size in BATCHES},
    "checkpoint": lambda function, inputs: (jax.checkpoint(function), inputs),
}
