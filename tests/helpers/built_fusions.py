"""What the tests of the language share: building a Fusion, and running the same code in JAX."""

import jax
import jax.numpy as jnp
import numpy as np

from fusedsl import Fusion, FusionGuard, fuse, ops
from tests.helpers.checking import assert_keeps_promise


def built(build, *args, symbolic=False):
    """A Fusion of `build(ops, *inputs)`, with an input like each of `args`."""
    fusion = Fusion()
    with FusionGuard(fusion):
        inputs = [fusion.input([None] * x.ndim if symbolic else x.shape, x.dtype) for x in args]
        fusion.output(*jax.tree.leaves(build(ops, *inputs)))
    return fusion


def softmax():
    fusion = Fusion("softmax")
    with FusionGuard(fusion):
        x = fusion.input((None, None), "float32")
        e = ops.exp(x - ops.max(x, axis=-1, keepdims=True))
        fusion.output(e / ops.sum(e, axis=-1, keepdims=True))
    return fusion


def loops(np_, x, limit):
    """Every kind of region, nested, with bodies that close over tensors and an extent."""
    rows = x.shape[0]

    def step(state, row):
        total, count = state
        doubled = np_.while_loop(lambda y: y.sum() < limit, lambda y: 2 * y + 1, abs(row))
        total = np_.cond(row[0] > 2, lambda: total + doubled, lambda: total - rows)
        return (total, count + 1), np_.arange(rows) * count

    return np_.scan(step, (x.sum(0), 0), x, reverse=True)


def labels(fusion):
    return [expr.label for expr in fusion.exprs()]


def in_jax(build):
    return lambda *arrays: jax.tree.leaves(build(JaxNumpy(), *arrays))


def check(build, *args, symbolic=False):
    results = fuse(built(build, *args, symbolic=symbolic), strict=True)(*args)
    assert_keeps_promise(jax.tree.leaves(results), in_jax(build), *args)


class JaxNumpy:
    """jax.numpy, with the operations that JAX keeps elsewhere or lacks."""

    random = jax.random
    rsqrt = staticmethod(lambda x: jax.lax.rsqrt(x / 1))
    sigmoid = staticmethod(lambda x: jax.nn.sigmoid(x / 1))
    erf = staticmethod(jax.scipy.special.erf)
    erfc = staticmethod(jax.scipy.special.erfc)
    erfinv = staticmethod(jax.scipy.special.erfinv)
    dynamic_slice = staticmethod(jax.lax.dynamic_slice)
    dynamic_update_slice = staticmethod(jax.lax.dynamic_update_slice)
    scan = staticmethod(jax.lax.scan)
    while_loop = staticmethod(jax.lax.while_loop)
    fori_loop = staticmethod(jax.lax.fori_loop)
    cond = staticmethod(jax.lax.cond)
    switch = staticmethod(jax.lax.switch)
    view_as_real = staticmethod(lambda z: jnp.stack([z.real, z.imag], -1))
    view_as_complex = staticmethod(lambda x: jax.lax.complex(x[..., 0], x[..., 1]))

    def __getattr__(self, name):
        return getattr(jnp, name)

    def grouped(self, reductions, axis):
        return tuple(getattr(self, name)(x, axis) for name, x in reductions)

    def welford(self, x, axis, keepdims=False):
        return x.mean(axis, keepdims=keepdims), x.var(axis, keepdims=keepdims)

    def shift(self, x, shift, axis=None, fill_value=0):
        axes = range(x.ndim) if axis is None else [axis]
        for along, move in zip(axes, np.atleast_1d(shift), strict=True):
            source = np.indices(x.shape)[along] - move
            is_inside = (source >= 0) & (source < x.shape[along])
            x = jnp.where(is_inside, jnp.roll(x, int(move), along), fill_value)
        return x

    def sliding_window_view(self, x, window_shape, axis, strides=1):
        places = np.arange(x.size).reshape(x.shape)
        windows = np.lib.stride_tricks.sliding_window_view(places, window_shape, axis)
        if strides != 1:
            windows = np.take(
                windows, range(0, windows.shape[axis % x.ndim], strides), axis % x.ndim
            )
        return x.ravel()[windows]
