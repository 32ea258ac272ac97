"""Mosaic GPU: on a Hopper card if there is one, else in its interpreter, which looks for races."""

import re

import jax
import jax.numpy as jnp
import pytest

from benchmarks import workloads
from benchmarks.workloads import with_backward
from checking import Backend, assert_keeps_promise, random
from fusedsl import FusionError, explain
from fusedsl.backends import registry
from fusedsl.kernel import copies
from fusedsl.kernel.printer import format_kernel
from test_layers import LAYERS, assert_right, resized

INTERPRETS = float(getattr(jax.devices()[0], "compute_capability", 0)) < 9


@pytest.fixture
def mosaic(small_machine):
    return Backend("mosaic", interpret=INTERPRETS)


@pytest.fixture
def printed(mosaic, monkeypatch):
    """The kernels of a function, as text."""

    def printed(fn, *args):
        texts = []
        monkeypatch.setenv("FUSEDSL_PROVE", "1")
        with monkeypatch.context() as patch:
            patch.setattr(registry, "prove", lambda kernel, _: texts.append(format_kernel(kernel)))
            mosaic.explain(fn, *args)
        return "\n".join(texts)

    return printed


@pytest.mark.parametrize("name", LAYERS)
def test_layers_with_ragged_rows(mosaic, name):
    rows = 26 if name == "cross_entropy" else 6  # few would share a tile, and need a gather
    assert_right(mosaic, name, resized(name, rows, 200), "float32")


@pytest.mark.parametrize("name", ["bias_gelu", "layer_norm", "adamw"])
def test_layers_with_whole_tiles_of_halves(mosaic, name):
    assert_right(mosaic, name, resized(name, 8, 256), "bfloat16")


def test_the_indexing_layers_that_it_takes(mosaic):
    mosaic.check(workloads.swiglu, random((3, 512)))
    x, row = random((1, 2, 2, 256)), random((256,))
    fn, args = workloads.group_norm_silu, (x, row, row)
    results = jax.jit(with_backward(mosaic.fuse(fn)))(x, *args)
    assert_keeps_promise(results, with_backward(fn), x, *args)

    def dropout(x, key):
        return jnp.where(jax.random.bernoulli(key, 0.9, x.shape), x, 0)

    mosaic.check_exact(dropout, random((2, 256)), jax.random.key(0))


def test_a_loop_reads_through_a_ring_that_wraps_around(mosaic, printed):
    def column_sums(x):
        return x.sum(0)

    x = random((83, 512), "int32")
    text = printed(column_sums, x)
    assert "barrier b0[4] of 1" in text
    assert text.count("start ") == 5
    mosaic.check_exact(column_sums, x)


def test_a_ragged_tile_is_copied_out(mosaic, printed):
    def centered(x):
        return x - x.max(1, keepdims=True)

    x = random((7, 776))
    lines = [line.split()[0] for line in printed(centered, x).splitlines()]
    assert lines[-3:] == ["commit", "start", "drain"]
    mosaic.check_exact(centered, x)


@pytest.mark.parametrize("shape", [(40, 8), (16, 16), (3, 1536)], ids=str)
def test_rows_short_and_long(mosaic, shape):
    mosaic.check(lambda x: jax.nn.log_softmax(x) * x.var(1, keepdims=True), random(shape))


def test_booleans_integers_and_special_values(mosaic):
    def mixed(x, n):
        large = (jnp.abs(x) > 2.5).any(1, keepdims=True)
        return jnp.where(large, -x, x + 0.0), (n >> 3).min(1), x.max(1)

    x = random((8, 256))
    x[1, 5], x[2, :], x[3, 7] = jnp.nan, -0.0, -jnp.inf
    mosaic.check_exact(mixed, x, random((8, 256), "int32"))


@pytest.mark.skipif(not INTERPRETS, reason="only the interpreter sees a race")
def test_the_interpreter_catches_a_missing_wait(mosaic, monkeypatch):
    monkeypatch.setattr(copies, "Wait", lambda barrier, slot: copies.Commit())
    with pytest.raises(Exception, match=r"data race|RACE DETECTED"):
        jax.block_until_ready(mosaic.fuse(lambda x: x.max(1))(random((1, 200))))


DECLINED = {
    "reads float32[1001] in tiles that are not aligned": (jnp.exp, random((1001,))),
    "reads float32[1024] in tiles that are not aligned, contiguous": (
        lambda x: x[::2] * 2,
        random((1024,)),
    ),
    "no int8 values": (lambda x: x + x, random((1024,), "int8")),
    "no convert of float32 that gives int32": (lambda x: x.astype("int32"), random((1024,))),
    "no reduction by mul of int32": (lambda x: x.prod(1), random((4, 256), "int32")),
}


@pytest.mark.parametrize("reason", DECLINED)
def test_what_it_declines_goes_to_triton_or_raises(mosaic, reason, monkeypatch):
    monkeypatch.setattr("fusedsl.compiler.left_to_xla", lambda *_: {})  # small as they are
    fn, x = DECLINED[reason]
    lenient = mosaic.fuse(fn, strict=False)
    report = explain(lenient, x)
    assert [kernel.backend for kernel in report.kernels] == ["triton"]
    assert reason in " ".join(str(report).split())
    assert_keeps_promise(lenient(x), fn, x)
    with pytest.raises(FusionError, match=f"Mosaic GPU cannot take it: .*{re.escape(reason)}"):
        mosaic.fuse(fn)(x)
