"""Loops that call back only in a branch: they run without it first, and again if it was taken."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from fusedsl import FusionError, explain
from tests.helpers.checking import assert_same_bits, shaped

START = np.arange(3, dtype=np.int32)


@pytest.fixture(autouse=True)
def every_loop_pays(monkeypatch):
    monkeypatch.setattr("fusedsl.placement.loops.LEAST_SAVING", 0)


def wrapped(x, limit):
    """Let the host take `limit` off what has passed it."""
    on_host = partial(jax.pure_callback, np.subtract, x, x, limit)
    return lax.cond(jnp.any(x > limit), on_host, lambda: x)


def in_a_scan(x, limit):
    return lax.scan(lambda x, y: (wrapped(x + y, limit),) * 2, x, jnp.arange(7), reverse=True)


def in_a_while_loop(x, limit):
    def step(state):
        return state[0] + 1, wrapped(state[1] + np.int32([1, 2, 3]), limit)

    return lax.while_loop(lambda state: state[0] < 7, step, (0, x))


def in_a_test(x, limit):
    return lax.while_loop(lambda x: wrapped(x, limit).sum() < 40, lambda x: x + 2, x)


def in_an_inner_loop(x, limit):
    return lax.scan(lambda x, _: in_a_scan(x, limit), x, length=3)


def among_other_branches(x, limit):
    def step(n, x):
        branches = [lambda: x + 1, lambda: jax.pure_callback(np.negative, x, x), lambda: x * 2]
        return lax.switch(jnp.where(n == limit, 1, 2 * (n % 2)), branches)

    return lax.fori_loop(0, 7, step, x)


def in_a_batched_while_loop(x, limit):
    def count(x):
        return lax.while_loop(lambda x: x < 7, lambda x: x + wrapped(jnp.int32(6), limit), x)

    return jax.vmap(count)(x)


def before_a_loop_that_needs_it(x, limit):
    """Without the callback, the inner loop would take 2**32 steps."""

    def step(_, x):
        start = wrapped(jnp.int32(7), limit)
        end = jnp.where(limit < 7, 3, 9)
        return (
            x + lax.while_loop(lambda s: s[0] != end, lambda s: (s[0] + 1, s[1] * 3), (start, x))[1]
        )

    return lax.fori_loop(0, 99, step, x)


def after_a_check_of_nothing(x, limit):
    def step(_, state):
        empty = lax.cond(jnp.any(state[0] > 0), on_host, lambda: state[0])
        return empty, wrapped(state[1] + 1, limit)

    on_host = partial(jax.pure_callback, np.negative, x[:0], x[:0])
    return lax.fori_loop(0, 7, step, (x[:0], x))


LOOPS = [in_a_scan, in_a_while_loop, in_a_test, in_an_inner_loop, among_other_branches]
LOOPS += [in_a_batched_while_loop, before_a_loop_that_needs_it, after_a_check_of_nothing]


def is_speculated(fused, *args):
    report = explain(fused, *args)
    is_whole = any(kernel.scheduler.startswith("loop") for kernel in report.kernels)
    return is_whole and any("runs the loop again" in each.reason for each in report.fallbacks)


@pytest.mark.parametrize("loop", LOOPS)
def test_the_results_are_those_of_jit(cpu, loop):
    fused, jitted = cpu.fuse(loop, strict=False), jax.jit(loop)
    for limit in np.int32([999, 5]):
        assert_same_bits(fused(START, limit), jitted(START, limit))
    assert is_speculated(fused, START, limit)


def test_a_callback_is_called_as_often_as_under_jit(cpu):
    seen = []

    def noted(x):
        seen.append(int(x))
        return x

    def loop(limit):
        def step(n, x):
            return x + lax.cond(n > limit, lambda: jax.pure_callback(noted, n, n), lambda: n)

        return lax.fori_loop(0, 5, step, 0)

    fused = cpu.fuse(loop, strict=False)
    assert (fused(np.int32(9)), seen) == (10, [])
    assert (fused(np.int32(2)), seen) == (10, [3, 4])


@pytest.mark.parametrize(
    "transform", [lambda f: f, jax.vmap, jax.grad], ids=["plain", "vmap", "grad"]
)
def test_the_errors_of_equinox(cpu, transform):
    equinox = pytest.importorskip("equinox")

    def halve(x):
        return (
            lax.fori_loop(0, 9, lambda _, x: equinox.error_if(x / 2, x < 1, "too small"), x).sum()
            ** 2
        )

    fused, shape = cpu.fuse(transform(halve), strict=False), (5, 3)
    x = np.full(shape, 1024, np.float32)
    assert_same_bits(fused(x), transform(halve)(x))
    assert is_speculated(fused, x)
    x[3, 1] = 8
    with pytest.raises(Exception, match="too small"):
        jax.block_until_ready(fused(x))


def test_a_callback_in_every_step_is_not_guessed_away(cpu):
    def loop(x):
        return lax.fori_loop(0, 3, lambda _, x: jax.pure_callback(np.negative, x, x) + 1, x)

    assert not is_speculated(cpu.fuse(loop, strict=False), START)


def test_systems_that_check_for_errors_stay_independent(cpu):
    def loop(x, limit):
        return lax.fori_loop(0, 999, lambda _, x: wrapped(x * x - 3, limit), x)

    report = explain(cpu.fuse(loop, strict=False), shaped((4099,), "int32"), np.int32(9))
    assert "4,099 independent systems" in " ".join(str(report).split())


def test_strict_still_refuses_the_callback(cpu):
    with pytest.raises(FusionError, match="pure_callback"):
        cpu.fuse(in_a_scan)(START, np.int32(999))
