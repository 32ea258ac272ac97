"""Loops and branches inside a fused function: JAX runs them, and kernels run their bodies."""

import re

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.experimental import io_callback

from fusedsl import FusionError, explain, fuse
from tests.helpers.replay_compiler import assert_trees_close, normal

X, W, XS = normal(5, 19), normal(19), normal(3, 5, 19)


def cell(x, w):
    return jnp.tanh((x - x.mean(-1, keepdims=True)) * w)


def scanned(x, w):
    last, each = lax.scan(lambda c, row: (cell(c + row, w), c.sum(0)), x, XS, reverse=True)
    return last + each.mean(0)


def counted(x, w):
    return lax.fori_loop(0, 3, lambda i, y: cell(y + i, w), x)


def until_small(x, w):
    return lax.while_loop(lambda y: jnp.abs(y).max() > 0.1, lambda y: cell(y, w) / 4, x)


def branched(x, w):
    return lax.switch(jnp.argmax(x[0, :3]), [cell, lambda x, w: x, lambda x, w: x * w], x, w)


def nested(x, w):
    return lax.scan(lambda c, _: (branched(counted(c, w), w), None), x, length=2)[0]


def passing_on(x, w):
    carry = lax.scan(
        lambda c, _: ((c[1], cell(c[0], w), c[2], 1.0), None), (x, x, x, 0.0), length=3
    )
    return sum(carry[0])


def rematerialized(x, w):
    return lax.scan(jax.checkpoint(lambda c, row: (cell(c + row, w), None)), x, XS)[0]


def with_rules(x, w):
    odd = jax.custom_vjp(jnp.sin)
    odd.defvjp(lambda x: (jnp.sin(x), x), lambda x, ct: (counted(x, w=W) * ct,))
    return lax.scan(lambda c, _: (odd(jax.nn.softmax(c * w)), None), x, length=2)[0]


def solved(x, w):
    return jax.scipy.sparse.linalg.cg(lambda y: y * (2 + jnp.tanh(w)), x, tol=1e-7)[0]


def gradient(fn):
    return jax.grad(lambda x, w: jnp.sin(fn(x, w)).mean(), (0, 1))


USES = {
    "jvp": lambda f: jax.jvp(f, (X, W), (XS[0], W)),
    "vmap": lambda f: jax.vmap(f, (0, None))(XS, W),
    "grad": lambda f: gradient(f)(X, W),
    "grad_of_grad": lambda f: gradient(lambda x, w: gradient(f)(x, w)[1])(X, W),
    "grad_of_checkpoint": lambda f: gradient(jax.checkpoint(f))(X, W),
    "linearize": lambda f: jax.linearize(f, X, W)[1](XS[0], W),
}
CASES = [
    *((scanned, use) for use in ("jvp", "vmap", "grad_of_grad", "grad_of_checkpoint")),
    *((branched, use) for use in ("vmap", "grad")),
    *((until_small, use) for use in ("jvp", "vmap", "linearize")),
    *((fn, "grad") for fn in (nested, passing_on, rematerialized, with_rules)),
]


@pytest.mark.sweep("scanned-jvp", "branched-grad", "until_small-vmap", "nested-grad")
@pytest.mark.parametrize(("fn", "use"), CASES, ids=lambda x: getattr(x, "__name__", x))
def test_bodies_run_in_kernels(fn, use):
    fused = fuse(fn, strict=True)
    assert_trees_close(jax.jit(lambda: USES[use](fused))(), jax.jit(lambda: USES[use](fn))())


@pytest.mark.parametrize("where", ["inside", "outside"])
def test_a_carry_that_is_all_of_one_kernels_results(where):
    start = jnp.ones(19), W * W  # constants, which XLA moves into a loop that leaves them alone

    def step(carry):
        return carry[0] + carry[1], carry[0] * 0.5 + carry[1]

    def loop(step):
        return lax.while_loop(lambda c: (c[0].min() < 20) & (c[1].max() < 1e6), step, start)

    fused = (
        fuse(lambda: loop(step), strict=True)
        if where == "inside"
        else lambda: loop(fuse(step, strict=True))
    )
    assert_trees_close(jax.jit(fused)(), loop(step))


def test_a_linear_solver():
    assert_trees_close(gradient(fuse(solved))(X, W), gradient(solved)(X, W))


def test_explain_and_strict_see_into_bodies(loops_in_xla):
    report = explain(fuse(until_small, strict=True), X, W)
    assert set(report.fusions) == {"until_small", "until_small_condition", "until_small_body"}
    assert report.kernels and not report.fallbacks
    with pytest.raises(FusionError, match="cholesky"):
        fuse(lambda x: lax.fori_loop(0, 2, lambda _, y: jnp.linalg.cholesky(y), x), strict=True)(
            jnp.eye(9)
        )


def temporary_bytes(fn, *args):
    return jax.jit(fn).lower(*args).compile().memory_analysis().temp_size_in_bytes


def long_loop(x):
    return lax.fori_loop(0, 100, lambda _, y: jax.nn.gelu(y + 1), x)


def test_a_loop_saves_one_array_a_step_for_its_gradient_and_none_for_a_jvp():
    x, fused = normal(128, 128), fuse(long_loop)
    assert temporary_bytes(jax.grad(lambda x: fused(x).sum()), x) < 120 * x.nbytes
    assert temporary_bytes(lambda x: jax.jvp(fused, (x,), (x,)), x) < 10 * x.nbytes


def test_a_while_loop_that_takes_two_steps_at_a_time_stops_after_any(loops_in_xla):
    def repeated(x, steps):
        return lax.fori_loop(0, steps, lambda i, y: jnp.tanh(y[::-1]) + i, x)

    x = normal(128, 128)
    compiled = jax.jit(fuse(repeated, strict=True)).lower(x, 0).compile()
    assert "conditional(" in compiled.as_text()
    for steps in (0, 1, 2, 5):
        assert_trees_close(compiled(x, steps), repeated(x, steps))


@pytest.mark.parametrize("moved", [lambda y: y, jnp.flip], ids=["in place", "by turns"])
def test_a_scan_does_not_copy_its_carry_back(moved):
    def loop(x):
        return lax.fori_loop(0, 100, lambda _, y: jax.nn.gelu(moved(y) + 1), x)

    text = jax.jit(fuse(loop, strict=True)).lower(normal(128, 128)).compile().as_text()
    (body,) = [part for part in text.split("\n\n") if "custom-call(" in part]
    assert not re.search(r"f32\[128,128\]\S* copy\(", body)


@pytest.mark.parametrize(
    ("loop", "use"), [("scan", "grad"), ("scan", "vmap"), ("while", "jvp"), ("while", "linearize")]
)
def test_effects_in_a_loop_keep_their_order_and_count(loop, use):
    log = []

    def noisy(x, w):
        def body(i, y):
            jax.debug.callback(lambda i: log.append(int(i)), i, ordered=True)
            return cell(y, w)

        jax.debug.callback(lambda: log.append("before"), ordered=True)
        y = lax.fori_loop(0, 3 if loop == "scan" else jnp.int32(3) + 0, body, x)
        jax.debug.callback(lambda _: log.append("after"), y, ordered=True)
        return y

    def events(f):
        log.clear()
        jax.block_until_ready(jax.jit(lambda: USES[use](f))())
        jax.effects_barrier()
        return list(log)

    assert events(fuse(noisy, strict=True)) == events(noisy) != []


def test_a_loop_that_is_there_only_for_its_effects(capfd):
    log = []

    @fuse
    def count(x):
        def body(i, _):
            io_callback(log.append, None, i, ordered=True)
            jax.debug.print("step {}", i, ordered=True)

        lax.fori_loop(0, 2, body, None)
        return x

    count(X)
    jax.effects_barrier()
    assert (log, capfd.readouterr().out) == ([0, 1], "step 0\nstep 1\n")


def test_a_ref_that_a_loop_writes():
    def accumulate(x, w):
        total = jax.new_ref(jnp.zeros_like(x))

        def body(i, _):
            total[...] += cell(x + i, w)

        lax.fori_loop(0, 3, body, None)
        return total[...]

    assert_trees_close(fuse(accumulate, strict=True)(X, W), accumulate(X, W))
