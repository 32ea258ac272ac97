"""The model of time chooses between kernels and XLA, and `explain` says what it expects."""

import re
from dataclasses import replace

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from fusedsl import explain, fuse
from fusedsl.backends import registry
from fusedsl.placement import sides
from fusedsl.schedule import segmenting
from fusedsl_primitives import XLA_CPU
from tests.helpers.checking import assert_keeps_promise, random, shaped

pytestmark = pytest.mark.usefixtures("cpu")


def report_of(fn, *shapes, dtype="float32"):
    return explain(fuse(lambda *args: fn(*args)), *(shaped(shape, dtype) for shape in shapes))


def repeated(step, trips):
    return lambda x: lax.fori_loop(0, trips, lambda _, y: step(y), x)


def with_xla(monkeypatch, **habits):
    monkeypatch.setattr(sides, "XLA_CPU", XLA_CPU._replace(**habits))


def test_trips_make_a_small_kernel_pay():
    def step(x):
        return jnp.arctan2(x, x + 1)

    assert not report_of(step, (61,)).kernels
    assert not report_of(repeated(step, 2), (61,)).kernels
    assert report_of(repeated(step, 1000), (61,)).kernels
    assert report_of(repeated(repeated(step, 2), 500), (61,)).kernels


def test_a_loop_that_xla_makes_one_function_gets_no_kernel(monkeypatch, loops_in_xla):
    def step(x):
        for _ in range(12):
            x = x - x.mean()
        return x

    with_xla(monkeypatch, whole_loop_bytes=0)
    assert report_of(repeated(step, 1000), (3,)).kernels
    with_xla(monkeypatch, whole_loop_bytes=1024)
    report = report_of(repeated(step, 1000), (3,))
    assert not report.kernels and "one function" in report.fallbacks[0].reason


def test_the_copies_that_a_kernel_forces_on_a_scan_count_against_it(loops_in_xla):
    def step(state, row):
        return (jnp.exp(-state) * row,) * 2

    def carried(rows):
        return lax.scan(lambda state, _: (step(state, state)[0], None), rows[0], length=301)[0]

    def sliced_and_stacked(rows):
        return lax.scan(lambda state, row: (jnp.tanh(state) + row,) * 2, rows[0], rows)[1]

    assert report_of(carried, (301, 8191)).kernels
    assert not report_of(sliced_and_stacked, (301, 8191)).kernels


@pytest.mark.parametrize(
    ("shapes", "is_in_kernel"),
    [
        ([(1021, 517), (517, 1531)], False),
        ([(1, 577), (577, 30011)], True),
        ([(50021, 3, 3), (50021, 3, 3)], True),
        ([(3, 5), (5, 7)], False),
    ],
    ids=["large", "one row", "many tiny", "one tiny"],
)
def test_a_matmul_goes_where_its_shape_is_quicker(shapes, is_in_kernel):
    report = report_of(jnp.matmul, *shapes)
    assert (bool(report.kernels), bool(report.fallbacks)) == (is_in_kernel, not is_in_kernel)


def test_a_dot_beside_a_stencil_shares_its_kernel():
    def step(u):
        applied = 4 * u - jnp.roll(u, 1, 0) - jnp.roll(u, 1, 1)
        return u - applied / jnp.vdot(u, applied)

    assert not report_of(step, (517, 1031)).fallbacks
    assert_keeps_promise(fuse(step)(u := random((517, 1031))), step, u)


def test_halves_go_to_xla_where_only_it_has_instructions_for_them(monkeypatch):
    def network(x, up, down):
        return jax.nn.relu(x @ up) @ down

    def matmuls_left(gain, multiplies_halves):
        speeds = usual(2, 64, 1 << 20).speeds._replace(half_matmul_gain=gain)
        monkeypatch.setattr(registry, "cpu_target", lambda *x: replace(usual(*x), speeds=speeds))
        with_xla(monkeypatch, multiplies_halves=multiplies_halves)
        report = report_of(network, (8191, 128), (128, 512), (512, 128), dtype="bfloat16")
        return sum(fallback.op == "dot_general" for fallback in report.fallbacks)

    usual = registry.cpu_target
    assert [matmuls_left(2, True), matmuls_left(2, False), matmuls_left(1, True)] == [2, 0, 0]


def test_no_speed_is_worth_memory_that_grows_with_the_square(monkeypatch):
    def attention(q, k, v):
        return jax.nn.softmax(q @ k.T) @ v

    monkeypatch.setattr("fusedsl.placement.choose.pays", lambda *_: False)
    assert not report_of(attention, *[(2049, 32)] * 3).fallbacks


def test_explain_gives_shapes_and_both_estimates():
    report = report_of(lambda x, w: jnp.sort(x[:3] + 1) @ w, (7, 517), (517, 5))
    reasons = {fallback.op: fallback.reason for fallback in report.fallbacks}
    both = r"an estimated [\d.]+ [mun]?s in XLA and [\d.]+ [mun]?s in kernels$"
    assert re.search(rf"on float32\[3, 517\] and float32\[517, 5\], {both}", reasons["dot_general"])
    assert re.search(rf"on float32\[7, 517\], {both}", reasons["add"])
    assert "estimated" not in reasons["sort"]  # which has no kernel, so there was no choice
    assert "nothing is lost" not in str(report)


@pytest.mark.parametrize("shape", [(0,), (0, 5), (1,), (1, 1), (5, 0)])
def test_degenerate_shapes_are_priced(shape):
    def fn(x):
        return jnp.exp(x).T.sum(), x @ x.T, lax.map(jnp.sin, jnp.stack([x, x]))

    assert_keeps_promise(fuse(fn)(x := random(shape)), fn, x)


def test_a_join_that_the_model_finds_slower_is_cut(monkeypatch):
    def count_kernels():
        fused = fuse(lambda x: x - x.max(-1, keepdims=True), strict=True)
        return len(explain(fused, shaped((131, 1031))).kernels)

    def slow_together(segment, *rest):
        work = real(segment, *rest)
        return work._replace(operations=work.operations * (100 if segment.dependences else 1))

    real = segmenting.estimate_work
    assert count_kernels() == 1
    monkeypatch.setattr(segmenting, "estimate_work", slow_together)
    assert count_kernels() == 2
