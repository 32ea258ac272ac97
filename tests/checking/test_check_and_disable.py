"""FUSEDSL_CHECK names the first kernel that differs, and FUSEDSL_DISABLE turns all fusion off."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from fusedsl import Fusion, FusionGuard, FusionWarning, explain, fuse, ops
from fusedsl.backends.cpu.codegen import emitter
from fusedsl.checking import runtime_check
from fusedsl.ir.monoids import Welford
from fusedsl.kernel.builder import Builder
from fusedsl.loops import rewrites
from fusedsl.passes import pipeline
from tests.helpers.checking import assert_same_bits, random
from tests.helpers.planted_faults import fresh

X = random((130, 257))


@pytest.fixture
def checking(monkeypatch):
    """What has been compared so far."""
    monkeypatch.setenv("FUSEDSL_CHECK", "1")
    compared, real = [], runtime_check._Comparison.first_difference

    def recorded(comparison, *args):
        compared.append(comparison.subject)
        return real(comparison, *args)

    monkeypatch.setattr(runtime_check._Comparison, "first_difference", recorded)
    return compared


def run(function, *args):
    results = jax.block_until_ready(function(*args))
    jax.effects_barrier()
    return results


def report_of(function, *args):
    with pytest.warns(FusionWarning) as caught:
        run(function, *args)
        run(function, *args)
    [warning] = caught
    return str(warning.message)


def three_kernels(x):
    y = lax.optimization_barrier(jax.nn.softmax(x))
    z = lax.optimization_barrier(jnp.sin(y))
    return jnp.sin(z).sum(0)


def training_step(x, w, labels, key):
    """With comparisons of sums, which a rounding can turn either way."""

    def loss(w):
        hidden = jax.nn.relu(jax.nn.standardize(x @ w))
        hidden *= jax.random.bernoulli(key, 0.9, hidden.shape)
        logits = jax.nn.softmax(hidden @ hidden.T / 8) @ hidden
        picked = jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], 1)
        return -picked.astype(jnp.float32).mean(), jnp.argmax(logits, 1)

    return jax.value_and_grad(loss, has_aux=True)(w)


@pytest.mark.long("checks every kernel of whole gradients on the host")
@pytest.mark.parametrize(("dtype", "strict"), [("float32", True), ("bfloat16", False)])
def test_a_right_program_raises_no_alarm(cpu, checking, small_machine, dtype, strict):
    args = (
        random((300, 40), dtype),
        random((40, 32), dtype),
        jnp.arange(300) % 32,
        jax.random.key(0),
    )
    fused = cpu.fuse(fresh(training_step), strict)
    run(fused, *args)
    assert len(checking) >= len(explain(fused, *args).kernels) + 1 > 2


def test_loops_effects_and_shared_launches_are_checked_and_run_once(cpu, checking, loops_in_xla):
    def stepped(leaves):
        jax.debug.callback(calls.append, leaves[0][0, 0])
        return lax.fori_loop(0, 3, lambda _, xs: [jnp.tanh(x) for x in xs], leaves)

    calls, leaves = [], [random((300, 300 + n)) for n in range(4)]
    run(cpu.fuse(stepped), leaves)
    assert len(calls) == 1
    assert sum(what.startswith("the kernel") for what in checking) == 3 * 4 + 1  # and the slice


def recurrence_and_gradients(h, xs, w):
    def loss(h, w):
        return (lax.scan(lambda h, x: (jnp.tanh(h @ w + x),) * 2, h, xs)[1] ** 2).sum()

    return jax.value_and_grad(loss, (0, 1))(h, w)


def halvings(x, key):
    def step(carry):
        x, key, count = carry
        key, used = jax.random.split(key)
        x = lax.cond(count % 2, jnp.sqrt, lambda x: x / 2, x)
        return x - jax.random.uniform(used), key, count + 1

    return lax.while_loop(lambda carry: carry[0] > 1, step, (x, key, 0))


def diffusion(x):
    return lax.fori_loop(0, 5, lambda _, x: (x + jnp.roll(x, 1, 0) * jnp.flip(x, 1)) / 4, x)


LOOPS = {
    "shares of a gradient": (
        recurrence_and_gradients,
        lambda: (random((1000, 3)), random((40, 1000, 3)), random((3, 3)) / 4),
        "loop_in_lanes",
    ),
    "lanes that end apart": (
        jax.vmap(halvings),
        lambda: (np.arange(37, dtype=np.float32) ** 3, jax.random.split(jax.random.key(0), 37)),
        "loop_in_lanes",
    ),
    "one thread": (diffusion, lambda: (random((3, 20)),), "loop_in_one_thread"),
    "phases": (diffusion, lambda: (random((300, 400)),), "loop_in_phases"),
}


@pytest.mark.parametrize("name", LOOPS)
def test_a_right_loop_kernel_is_compared_and_raises_no_alarm(cpu, checking, name):
    function, make_args, scheduler = LOOPS[name]
    fused, args = cpu.fuse(fresh(function)), make_args()
    run(fused, *args)
    [kernel, *_] = (x for x in explain(fused, *args).kernels if x.scheduler == scheduler)
    assert any(kernel.name in what for what in checking) and "whole call" in checking[-1]


def test_a_loop_kernel_that_is_one_bit_off_is_named(cpu, checking, monkeypatch):
    compute = Builder.compute

    def divides_by_a_reciprocal(builder, operation, *operands, **options):
        if operation != "div":
            return compute(builder, operation, *operands, **options)
        reciprocal = compute(builder, "div", builder.constant(1, operands[0].dtype), operands[1])
        return compute(builder, "mul", operands[0], reciprocal)

    def thirds(x):
        return lax.scan(lambda total, row: (total / 3 + row,) * 2, x[0], x)[1]

    monkeypatch.setattr(Builder, "compute", divides_by_a_reciprocal)
    message = report_of(cpu.fuse(thirds), X)
    assert "the kernel fusedsl_thirds_0, from" in message and __file__ in message


def test_a_loop_kernel_whose_finished_lanes_go_on_is_named(cpu, checking, monkeypatch):
    def counted_up(x):
        return jax.vmap(lambda x: lax.while_loop(lambda x: x < 9, lambda x: x + 1, x))(x)

    monkeypatch.setattr(rewrites, "where", lambda test, new, old: new)
    assert "the kernel fusedsl_counted_up_0," in report_of(cpu.fuse(counted_up), X[0])


def test_xlas_own_sums_raise_no_alarm(cpu, checking):
    def counted(x, at):
        return jnp.tanh(x), jnp.zeros(3, x.dtype).at[at].add(x), jnp.cumsum(x[:4000])

    x = jnp.ones(70_000, "bfloat16")
    run(fuse(counted), x, jnp.arange(x.size) % 3)
    assert "whole call" in checking[-1]


def test_a_users_callback_is_not_run_again(cpu, checking):
    def noted(x):
        calls.append(x)
        return x

    calls = []
    run(fuse(lambda x: jax.nn.softmax(jax.pure_callback(noted, x, jax.nn.softmax(x)))), X)
    assert len(calls) == 1 and len(checking) == 3


def test_64_bits_reach_the_comparison_whole(cpu, checking, x64):
    run(
        cpu.fuse(lambda x, n: (jnp.sin(x).sum(), n * 3)),
        random((300, 300), "float64"),
        jnp.int64(2**40),
    )
    assert len(checking) > 1


def test_the_first_wrong_kernel_is_named_once(cpu, checking, monkeypatch):
    real = emitter.apply
    monkeypatch.setattr(emitter, "apply", lambda name, *x: real(name.replace("sin", "tan"), *x))
    fused = cpu.fuse(fresh(three_kernels))
    message = report_of(fused, X)
    assert explain(fused, X).kernels[1].name in message and "test_check_and_disable.py:" in message
    assert "elements differ, first at [" in message


def test_a_wrong_first_step_of_a_reduction_is_named(cpu, checking, monkeypatch, small_machine):
    real = Welford.append

    def forgetful(self, do, a, b, taken):
        return real(self, do, a, (b[0], b[1], b[2], a[3]), taken)

    monkeypatch.setattr(Welford, "append", forgetful)
    monkeypatch.setattr(Welford, "combine", lambda self, do, a, b: b)
    assert "the kernel fusedsl_var_0," in report_of(cpu.fuse(fresh(jnp.var)), random((70_001,)))


def test_a_wrong_pass_shows_in_the_whole_call(cpu, checking, monkeypatch):
    def without_its_last_step(fusion):
        fusion.outputs = list(fusion.outputs[0].definition.inputs)
        return fusion

    monkeypatch.setattr(pipeline, "update_in_place", without_its_last_step)
    message = report_of(fuse(lambda x: jnp.exp(jax.nn.softmax(x))), X)
    assert "no kernel of lambda differs alone, but the whole call differs" in message


@pytest.mark.parametrize("value", ["1", "true"])
def test_fusion_can_be_turned_off(monkeypatch, value):
    with FusionGuard(Fusion()) as fusion:
        result = ops.exp(fusion.input(X.shape, "float32"))
        fusion.output(result)
    result.split(0, 4)
    monkeypatch.setenv("FUSEDSL_DISABLE", value)
    assert_same_bits(fuse(fusion, strict=True)(X), jnp.exp(X))
    scaled = fuse(lambda x, name: (three_kernels(x), name), strict=True)
    assert_same_bits(scaled(X, "static")[0], jax.jit(three_kernels)(X))
    step = jax.grad(lambda x: scaled(x, "static")[0].sum())
    assert "fusion" not in str(jax.make_jaxpr(step)(X))
    assert "FUSEDSL_DISABLE" in str(explain(step, X))


@pytest.mark.parametrize("value", ["", "0", "off", "False"])
def test_a_switch_that_is_set_to_off_is_off(cpu, monkeypatch, value):
    monkeypatch.setenv("FUSEDSL_DISABLE", value)
    monkeypatch.setenv("FUSEDSL_CHECK", value)
    text = jax.jit(cpu.fuse(fresh(jnp.exp))).lower(np.ones(3, np.float32)).as_text()
    assert "fusedsl_exp" in text and "callback" not in text
