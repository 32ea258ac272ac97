"""`explain` and its report."""

import inspect
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from fusedsl import FusionError, explain, fuse
from fusedsl.report import Report

X = jax.ShapeDtypeStruct((37, 53), jnp.float32)
SCALE = jax.ShapeDtypeStruct((53,), jnp.float32)
X_BYTES, SCALE_BYTES = 4 * X.size, 4 * SCALE.size


@fuse(strict=True)
def rms_norm(x, scale, eps=1e-6):
    return x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + eps) * scale


def test_a_fused_function():
    report = explain(rms_norm, X, scale=jnp.ones(53), eps=1e-5)
    (kernel,) = report.kernels
    assert kernel.name.startswith("fusedsl_rms_norm")
    assert not report.fallbacks
    assert report.minimum_bytes == 2 * X_BYTES + SCALE_BYTES
    assert report.bytes_moved == kernel.bytes_moved >= report.minimum_bytes
    for text in (kernel.name, kernel.scheduler, kernel.backend, f"{kernel.bytes_moved:,}"):
        assert text in str(report)


def test_a_training_step_has_forward_and_backward_kernels():
    step = jax.jit(jax.grad(lambda x, scale: rms_norm(x, scale).sum()))
    report = explain(step, X, SCALE)
    assert report.fusions == ["rms_norm_forward", "rms_norm_backward"]
    assert report.kernels[0].name.startswith("fusedsl_rms_norm_forward")
    assert report.kernels[-1].name.startswith("fusedsl_rms_norm_backward")


def test_fusions_inside_loops_are_found():
    def repeated(x, scale):
        return lax.fori_loop(0, 3, lambda _, y: rms_norm(y, scale), x)

    assert explain(repeated, X, SCALE).fusions == ["rms_norm"]


def test_dead_fusions_and_outputs_are_dropped():
    pair = fuse(lambda x, scale: (jnp.exp(x), scale * 2), strict=True)
    report = explain(lambda x, scale: (rms_norm(x, scale), pair(x, scale))[1][1], X, SCALE)
    assert len(report.kernels) == 1
    assert report.minimum_bytes == 2 * SCALE_BYTES


def test_a_fallback_has_its_operation_reason_and_line():
    @fuse
    def factor(x):
        return lax.linalg.cholesky(x, symmetrize_input=False)

    report = explain(factor, jnp.eye(3))
    (fallback,) = [f for f in report.fallbacks if "cholesky" in f.op]
    assert fallback.reason
    assert f"test_explain.py:{inspect.getsourcelines(factor)[1] + 2}" in fallback.location
    assert "cholesky" in str(report)


def test_it_runs_nothing():
    calls = []

    @fuse
    def noisy(x):
        jax.debug.callback(calls.append, x)
        return x + 1

    assert explain(noisy, jnp.ones(3)).fusions == ["noisy"]
    jax.effects_barrier()
    assert not calls


def test_a_function_without_fusions_says_so():
    report = explain(jnp.sin, X)
    assert (report.kernels, report.fallbacks, report.bytes_moved) == ([], [], 0)
    assert "sin calls no fused function" in str(report)


def test_text_is_not_markup():
    fallback = SimpleNamespace(op="sort", reason="f32[b] and [/red] :smile:", location="[id].py:3")
    text = str(Report("[bold]f", ["f"], [], [fallback], 0, 0))
    for part in ("[bold]f", fallback.reason, fallback.location):
        assert part in text


def test_errors():
    with pytest.raises(FusionError, match="takes a function"):
        explain(X)
    with pytest.raises(FusionError, match="cholesky"):
        explain(fuse(jnp.linalg.cholesky, strict=True), jnp.eye(3))
