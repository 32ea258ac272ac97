"""The reference layers at any size, with arguments and a check of their values."""

import functools

import jax
import jax.numpy as jnp
import pytest

from benchmarks import workloads
from benchmarks.workloads import WORKLOADS, with_backward
from tests.helpers.checking import (
    assert_keeps_promise,
    assert_steps_keep_promise,
    op_by_op,
    random,
    shaped,
)

LAYERS = {name: w for name, w in WORKLOADS.items() if w.family == "layers"}


@functools.cache
def full_shapes(name):
    with pytest.MonkeyPatch.context() as patch:  # so that no large array is drawn
        patch.setattr(workloads, "normal", lambda shape, dtype, *_: shaped(shape, dtype))
        return [arg.shape for arg in LAYERS[name].make_args(jnp.float32)]


def resized(name, rows, columns):
    """The layer's shapes, with other extents. Images keep their three leading axes."""
    first, *others = full_shapes(name)
    main = (rows, columns) if len(first) == 2 else (rows, 3, 2, columns)
    row = (rows,) if name == "cross_entropy" else (columns,)
    return [main, *(main if shape == first else row for shape in others)]


def arguments(name, shapes, dtype, draw=0):
    if name == "cross_entropy":
        return random(shapes[0], dtype, draw), workloads.labels(*shapes[0])
    return tuple(random(shape, dtype, seed) for seed, shape in enumerate(shapes, 10 * draw))


def assert_right(backend, name, shapes, dtype, draws=1):
    layer, args = LAYERS[name], arguments(name, shapes, dtype)
    fused = backend.fuse(layer.function)
    assert_keeps_promise(fused(*args), layer.function, *args)
    if layer.train:
        drawn = [args, *(arguments(name, shapes, dtype, draw) for draw in range(1, draws))]
        steps = [(cotangent_for(layer.function, each), *each) for each in drawn]
        assert_steps_keep_promise(
            jax.jit(with_backward(fused)), with_backward(layer.function), steps
        )


def cotangent_for(function, args):
    """Small where the output is, so that rounding across a ReLU's kink cannot matter."""
    output = op_by_op(function, *args)
    return jax.tree.map(lambda y: y * random(y.shape, y.dtype, seed=99), output)
