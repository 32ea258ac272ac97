"""Each equation of a fused function is in a kernel or in the report, however deep it lies."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental import xla_metadata

from fusedsl import FusionError, explain, fuse
from fusedsl_primitives import control_flow
from tests.helpers.planted_faults import fresh
from tests.helpers.replay_compiler import assert_trees_close, normal, offloaded

X, W, KEY = normal(4, 19), normal(19), jax.random.key(1)
TABLE = np.linspace(1, 2, 19, dtype=np.float32)
MESH = jax.sharding.Mesh(jax.devices()[:1], "rows")

# No operation of StableHLO's but these may be left in a program that reports no fallback.
COMPUTES_NOTHING = {
    *("case", "constant", "custom_call", "if", "optimization_barrier", "return", "while"),
    *("broadcast_in_dim", "reshape"),
}
# JAX counts a scan's steps, and cuts and stacks its arrays, with these.
RUNS_A_SCAN = {"concatenate", "dynamic_slice", "dynamic_update_slice", "slice"}


@jax.jit
def step(x):
    """Its constants stay inside the jit, until that is inlined."""
    return jax.nn.softmax(x * W + TABLE) + jax.random.bernoulli(KEY, 0.5, W.shape)


def scanned(step):
    return lambda x: lax.scan(lambda y, _: (step(y), None), x, length=3)[0]


def until_large(step):
    is_small = jax.jit(lambda y: (y * TABLE).min() < 2)
    return lambda x: lax.while_loop(is_small, lambda y: y + step(y) + 1, x)


def branched(step):
    constant = jax.jit(lambda _: X)
    return lambda x: lax.switch(jnp.int32(x[0, 0] > 9), [step, constant, jnp.sin], x)


def solved(step):
    def solve(_, b):
        return b / (1 + step(X))

    return lambda x: lax.custom_linear_solve(lambda y: y * (1 + step(X)), x, solve, symmetric=True)


def on_shards(step):
    return jax.shard_map(step, mesh=MESH, in_specs=jax.P("rows"), out_specs=jax.P("rows"))


def placed(step):
    return jax.jit(lambda x: step(x), out_shardings=jax.NamedSharding(MESH, jax.P()))


def nested(step):
    return scanned(branched(scanned(jax.checkpoint(step))))


def in_a_rule(step):
    function = jax.custom_vjp(lambda x: scanned(step)(x))
    function.defvjp(lambda x: (function(x), x), lambda x, g: (scanned(step)(x) * g,))
    return lambda x: function(x)


def with_a_ref(step):
    def through_a_ref(x):
        ref = jax.new_ref(x)
        ref[...] += step(x)
        return ref[...]

    return scanned(through_a_ref)


AROUND = [scanned, until_large, branched, solved, on_shards, placed, nested, in_a_rule, with_a_ref]
USES = {
    "call": lambda f: f,
    "vmap": lambda f: lambda x: jax.vmap(f)(jnp.stack([x, x])),
    "jvp": lambda f: lambda x: jax.jvp(f, (x,), (x,)),
    "vjp": lambda f: lambda x: jax.vjp(f, x)[1](x),
}
IMPOSSIBLE_IN_JAX = {(until_large, "vjp"), (in_a_rule, "jvp")}


def computed_by_xla(fn, *args):
    """Name the operations on floats in the lowered program, of which the report knows nothing."""
    lines = jax.jit(fn).lower(*args).as_text().splitlines()
    found = (re.search(r"\b(?:stablehlo|chlo)\.(\w+)", line) for line in lines if "f32>" in line)
    return {match[1] for match in found if match} - COMPUTES_NOTHING - RUNS_A_SCAN


def check_all_is_in_kernels(around, use):
    fn = around(step)
    fused = USES[use](fuse(fn, strict=True))
    assert "exponential" in computed_by_xla(USES[use](fn), X)
    # With these, JAX joins the steps of a loop and the branches of a batch.
    assert computed_by_xla(fused, X) <= {"call": set()}.get(use, {"select", "transpose"})
    report = explain(fused, X)
    assert report.kernels and not report.fallbacks
    assert_trees_close(jax.jit(fused)(X), jax.jit(USES[use](fn))(X))


@pytest.mark.sweep("scanned", "branched", "solved", "nested")
@pytest.mark.parametrize("around", AROUND)
def test_a_body_that_holds_constants_runs_in_kernels(cpu, around):
    check_all_is_in_kernels(around, "call")


@pytest.mark.sweep("scanned-vjp", "until_large-vmap", "branched-jvp", "on_shards-vjp")
@pytest.mark.parametrize(
    ("around", "use"),
    [(x, use) for x in AROUND for use in list(USES)[1:] if (x, use) not in IMPOSSIBLE_IN_JAX],
)
def test_a_transformed_body_that_holds_constants_runs_in_kernels(cpu, around, use):
    check_all_is_in_kernels(around, use)


def test_the_body_of_a_composite_runs_in_kernels(cpu):
    fn = lax.composite(lambda x: jax.nn.softmax(x), "my.softmax")
    assert computed_by_xla(fuse(fn, strict=True), X) == {"composite"}
    assert_trees_close(fuse(fn, strict=True)(X), fn(X))


@pytest.mark.skipif(not hasattr(xla_metadata, "xla_metadata_call"), reason="of a later JAX")
@pytest.mark.parametrize("use", USES)
def test_the_body_of_a_call_with_metadata_runs_in_kernels(cpu, use):
    check_all_is_in_kernels(lambda step: xla_metadata.xla_metadata_call(step, tag="a"), use)


def test_a_large_body_that_holds_constants_gets_kernels_by_default(cpu):
    fn, x = until_large(step), normal(515, 19)
    assert "exponential" not in computed_by_xla(fuse(fn), x)
    assert_trees_close(fuse(fn)(x), fn(x))


@pytest.mark.parametrize("setting", [jax.disable_jit, jax.ensure_compile_time_eval])
def test_constants_in_a_body_while_jit_is_bypassed(cpu, setting):
    traced = jax.make_jaxpr(scanned(step))(X)
    with setting():
        result = fuse(lambda x: jax.extend.core.jaxpr_as_fun(traced)(x)[0], strict=True)(X)
    assert_trees_close(result, scanned(step)(X))


def check_is_reported(fn, op, reason):
    """Make sure that XLA has the exponential, and that `explain` and `strict` both say so."""
    assert "exponential" in computed_by_xla(fuse(fn), X)
    report = explain(fuse(fn), X)
    assert any(x.op == op and reason in x.reason for x in report.fallbacks), report.fallbacks
    assert op in repr(report) and op in report.to_html()
    with pytest.raises(FusionError, match=f"{op} has no kernel: .*{reason}"):
        fuse(fn, strict=True)(X)
    assert_trees_close(fuse(fn)(X), jax.jit(fn)(X))


def test_a_body_that_was_missed_is_reported(cpu, monkeypatch, loops_in_xla):
    monkeypatch.setitem(control_flow._BODIES, "while", {"cond_jaxpr": "condition"})
    check_is_reported(fresh(scanned(until_large(jnp.exp))), "while", "not be made a fusion: exp")


def test_a_primitive_with_a_jaxpr_of_its_own_is_reported(cpu):
    def kernel(x, y):
        y[...] = jnp.exp(x[...])

    call = pl.pallas_call(kernel, jax.ShapeDtypeStruct(X.shape, X.dtype), interpret=True)
    check_is_reported(scanned(call), "pallas_call", "no kernel for this primitive")


def test_a_body_that_is_offloaded_is_reported_and_gets_no_kernels(cpu):
    fn = offloaded(lambda x: jax.nn.softmax(x))
    check_is_reported(fn, "compute_on", "no kernel for this primitive")
    assert not explain(fuse(fn), X).kernels
    assert_trees_close(USES["vjp"](fuse(fn))(X), USES["vjp"](jax.nn.softmax)(X))


def test_a_loop_in_a_jit_that_closes_over_a_ref(cpu):
    ref = jax.new_ref(W)
    fn = scanned(jax.jit(lambda x: jnp.exp(-x * x) * ref[...]))
    assert not computed_by_xla(fuse(fn, strict=True), X)
    assert_trees_close(fuse(fn, strict=True)(X), fn(X))


@pytest.mark.parametrize(("around", "op"), [(fresh, "custom_vjp_call"), (scanned, "scan")])
def test_a_rule_that_takes_a_ref_is_reported(cpu, around, op):
    def backward(ref, g):
        ref[...] = jnp.tanh(g)
        return None, g

    ref, tap = jax.new_ref(X), jax.custom_vjp(lambda ref, x: jnp.exp(ref[...] - x * x))
    tap.defvjp(lambda ref, x: (tap(ref, x), ref), backward)
    fn = around(lambda x: tap(ref, x))
    check_is_reported(fn, op, "a custom_vjp takes a Ref")
    listed = {x.op for x in explain(USES["vjp"](fuse(fn)), X).fallbacks}
    assert ("scan" if op == "scan" else "tanh") in listed
