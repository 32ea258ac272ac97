"""Without `strict`, what XLA does as well stays XLA's, and cutting there costs nothing."""

import re
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from benchmarks.workloads import layer_norm
from fusedsl import explain, fuse
from fusedsl.backends.cpu.runtime import linking
from fusedsl.schedule import planning
from tests.helpers.replay_compiler import assert_trees_close, normal

X, W, BIAS = normal(131, 129), normal(129, 129) / 11, normal(129)


def compiled(fn, *args):
    return jax.jit(fn).lower(*args).compile()


def operations(fn, *args):
    """How many of each XLA runs."""
    return Counter(re.findall(r"= (?:\(.*?\)|\S+) ([a-z-]+)\(", compiled(fn, *args).as_text()))


def gradient(fn):
    return jax.grad(lambda *args: (fn(*args) ** 2).sum(), (0, 1, 2))


def heads(x, w, bias):
    q = (x @ w.T + bias).reshape(131, 3, 43).transpose(1, 0, 2)
    return jnp.einsum("hqd,hkd->hqk", q, q)


def convolved(x, w, bias):
    image, kernel = x.reshape(1, 131, 43, 3), w[:9, :24].reshape(3, 3, 3, 8)
    layout = ("NHWC", "HWIO", "NHWC")
    y = lax.conv_general_dilated(image, kernel, (1, 1), "SAME", dimension_numbers=layout)
    return y + bias[:8]


def small_loop(x, w, bias):
    return lax.fori_loop(0, 5, lambda _, y: jax.nn.softmax(y * bias), w[0] + x[0])


@pytest.mark.sweep("small", "small_loop")
@pytest.mark.parametrize(
    ("fn", "args"),
    [
        (layer_norm, (X[:7], BIAS, BIAS)),
        (small_loop, (X, W, BIAS)),
        (lambda x, w, bias: x * 2 + bias, (X, W, BIAS)),
        (heads, (X, W, BIAS)),
        (convolved, (X, W, BIAS)),
    ],
    ids=["small", "small_loop", "one_loop", "heads", "convolved"],
)
def test_xla_gets_the_program_that_jit_gives_it(fn, args):
    report = explain(fuse(fn), *args)
    assert not report.kernels
    assert all(fallback.reason for fallback in report.fallbacks) and report.fallbacks
    assert operations(fuse(fn), *args) == operations(fn, *args)
    assert_trees_close(gradient(fuse(fn))(*args), gradient(fn)(*args))


def test_kernels_between_products_add_no_transposes_or_copies():
    def mlp(x, w, bias):
        return jax.nn.softmax(jax.nn.gelu(x @ w.T + bias) @ w)

    fused, plain = (operations(gradient(f), X, W, BIAS) for f in (fuse(mlp), mlp))
    assert fused["custom-call"]
    assert all(fused[name] <= plain[name] for name in ("transpose", "copy", "dot"))
    schedulers = {kernel.scheduler for kernel in explain(gradient(fuse(mlp)), X, W, BIAS).kernels}
    assert "transpose" not in schedulers


def row_by_row(i, a):
    return a.at[i].set(jnp.sin(a[i - 1]) + a[i])


def block_by_block(i, a):
    block = lax.dynamic_slice(a, (i, 2 * i), (97, 101))
    return lax.dynamic_update_slice(a, jax.nn.softmax(block), (i + 1, 2 * i))


def swapping(i, a):
    first, second = (lax.dynamic_slice_in_dim(a, start, 17) for start in (i, i + 100))
    a = lax.dynamic_update_slice_in_dim(a, jnp.tanh(second), i, 0)
    return lax.dynamic_update_slice_in_dim(a, jnp.exp(first - a[:17].max()), i + 100, 0)


def scattering(i, a):
    return a.at[jnp.arange(5) * i, i].add(jnp.cos(a[i, :5]))


@pytest.mark.parametrize("where", ["inside", "outside"])
@pytest.mark.parametrize("step", [row_by_row, block_by_block, swapping, scattering])
def test_updates_of_a_large_array_stay_in_place(step, where, x64):
    def loop(step):
        return lambda a: lax.fori_loop(1, 6, step, a)

    a = normal(1021, 1031).astype(jnp.float64)
    fused = fuse(loop(step)) if where == "inside" else loop(fuse(step))
    ours, jaxs = compiled(fused, a), compiled(loop(step), a)
    np.testing.assert_allclose(ours(a), jaxs(a), rtol=1e-12, atol=1e-14)
    copies = [len(re.findall(r"f64\[1021,1031\]\S* copy\(", c.as_text())) for c in (ours, jaxs)]
    assert copies[0] <= copies[1]
    extra = ours.memory_analysis().temp_size_in_bytes - jaxs.memory_analysis().temp_size_in_bytes
    assert extra < a.nbytes / 8


@pytest.mark.sweep("plain-3", "checkpoint-131")
@pytest.mark.parametrize("rows", [3, 131])
@pytest.mark.parametrize("around", [lambda f: f, jax.checkpoint], ids=["plain", "checkpoint"])
def test_a_recomputed_value_still_equals_its_saved_maximum(rows, around):
    """With a fused multiply-add on one side only, no element would, and the gradient be NaN."""

    def peak(x, w, bias):
        return (x * w[0] + bias).max(-1)

    args = X[:rows], W, BIAS
    assert_trees_close(jax.jit(gradient(around(fuse(peak))))(*args), gradient(peak)(*args))


def test_equal_layers_are_scheduled_and_compiled_once(monkeypatch, cpu):
    def counted(module, name):
        calls, real = [], getattr(module, name)
        monkeypatch.setattr(module, name, lambda *args: calls.append(1) or real(*args))
        return calls

    def stack(depth):
        def model(x):
            for _ in range(depth):
                x = jax.nn.softmax(jnp.sinh(x @ W) * 0.37)
            return x

        return fuse(model)

    stack(1)(X[:127])  # loads what all kernels share
    scheduled, loaded = counted(planning, "try_plan"), counted(linking, "load_handler")
    stack(2)(X)
    assert scheduled
    scheduled.clear()
    stack(7)(X)
    assert (len(scheduled), len(loaded)) == (0, 1)
