"""What an equation says besides its primitive: its parameters, its types, and its context."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import Primitive
from jax.extend.mlir.dialects import stablehlo
from jax.extend.random import define_prng_impl, threefry_prng_impl
from jax.interpreters import mlir

from fusedsl import FusionError, explain
from fusedsl.frontend.importer import import_jaxpr
from fusedsl.frontend.random import KEY_RULES
from fusedsl.frontend.rules import RULES, parameters_for
from fusedsl.ir.nodes import OpaqueOp
from fusedsl_primitives import flatten
from tests.helpers.checking import assert_same_bits, op_by_op, random
from tests.helpers.data_movement import check_left_to_xla, whole_numbers

X = random((5, 37))
needs_jax_12 = pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="new in JAX 0.12")


def pooled(x):
    return lax.reduce_window(x, -np.inf, lax.max, (2, 2), (1, 1), "SAME")


def of_every_family(x, i, key):
    drawn = jax.random.uniform(jax.random.fold_in(jax.random.split(key)[0], 1), x.shape)
    moved = jnp.pad(x.T[::-1], 1)[1:-1, 1:-1].T.at[:, 2].add(x[0, i]).reshape(x.shape)
    mixed = lax.conv(x[:, None], x[:1, None, :3], (1,), "SAME")[:, 0] + (x @ x.T).sum()
    pools = jax.grad(lambda x: pooled(x).sum())(x) + jax.jvp(pooled, (x,), (x,))[1]
    return jnp.exp(drawn * moved + mixed).cumsum(1) + pools + x.argmax(), jax.random.key(i)


def has_rule(eqn):
    """Tell whether an import rule knows the primitive of `eqn` and all its parameters."""
    rule = (KEY_RULES | RULES).get(eqn.primitive.name)
    return rule is not None and isinstance(parameters_for(rule, eqn.params), dict)


def test_a_parameter_of_a_later_jax_leaves_its_equation_to_xla():
    jaxpr, _ = flatten(jax.make_jaxpr(of_every_family)(X, np.int32(1), jax.random.key(0)))
    assert len({eqn.primitive for eqn in jaxpr.eqns}) > 25
    assert all(map(has_rule, jaxpr.eqns))
    later = [eqn.replace(params={**eqn.params, "novel": 1}) for eqn in jaxpr.eqns]
    assert not any(map(has_rule, later))
    exprs = import_jaxpr(jaxpr.replace(eqns=later), "later").fusion.exprs()
    reasons = [expr.reason for expr in exprs if isinstance(expr, OpaqueOp)]
    assert reasons == ["kernels cannot honour its parameter novel=1"] * len(later)


def test_no_rule_takes_an_unknown_parameter():
    jaxpr = jax.make_jaxpr(jnp.negative)(X)
    [eqn] = flatten(jaxpr)[0].eqns
    primitives = vars(jax.extend.core.primitives).values()
    known = [p for p in primitives if isinstance(p, Primitive) and p.name in RULES | KEY_RULES]
    assert len(known) > 90
    for primitive in known:
        assert has_rule(eqn.replace(primitive=primitive))
        assert not has_rule(eqn.replace(primitive=primitive, params={"novel": None}))


@pytest.mark.parametrize("name", ["exp", "log2"])
def test_an_accuracy(cpu, name):
    if not hasattr(lax, name):
        pytest.skip("new in JAX 0.11")
    fn = partial(getattr(lax, name), accuracy=lax.AccuracyMode.HIGHEST)
    check_left_to_xla(cpu, "accuracy=", fn, abs(X))


@needs_jax_12
@pytest.mark.parametrize(
    "fn",
    [partial(jnp.sum, axis=1), lambda x, **order: jnp.dot(x, x[0], **order)],
    ids=["sum", "dot"],
)
def test_an_order_of_summation(cpu, fn):
    x, in_order = random((9, 999)), partial(fn, reduction_order="linear")
    if jax.__version_info__ < (0, 12, 2):
        check_left_to_xla(cpu, "reduction_order=linear", in_order, x)
    else:  # JAX no longer lowers such a sum for XLA
        for wrap in (jax.jit, partial(cpu.fuse, strict=False)):
            with pytest.raises(NotImplementedError, match="reduction_order=linear"):
                wrap(in_order)(x)
        with pytest.raises(FusionError, match="reduction_order=linear"):
            cpu.fuse(in_order)(x)
    cpu.check(partial(fn, reduction_order="unordered"), x, scale=30)


def test_keys_are_drawn_as_where_they_were_traced(cpu):
    def drawn(partitionable, key):
        with jax.threefry_partitionable(partitionable):
            return jax.random.bits(key, (9,)), jax.random.key_data(jax.random.split(key))

    key = jax.random.key(1)
    check_left_to_xla(cpu, "partitionable is off", partial(drawn, False), key)
    with jax.threefry_partitionable(False):
        cpu.check_exact(partial(drawn, True), key)


def test_a_generator_with_the_tag_of_the_default_one(cpu):
    usual = threefry_prng_impl
    own = define_prng_impl(
        key_shape=usual.key_shape,
        seed=usual.seed,
        split=usual.split,
        random_bits=lambda *args: ~usual.random_bits(*args),
        fold_in=usual.fold_in,
        name="inverted",
        tag=usual.tag,
    )
    fn = partial(jax.random.bits, shape=(9,))
    check_left_to_xla(cpu, "do not compute with key", fn, jax.random.key(1, impl=own))


@pytest.mark.parametrize(
    ("factors", "result"),
    [
        ("float32", "bfloat16"),
        ("float32", "float16"),
        ("float32", "int32"),
        ("bfloat16", "float16"),
    ],
)
def test_factors_are_not_narrowed_to_the_type_of_their_product(cpu, factors, result):
    def fn(a, b):
        return [lax.dot(a, x, preferred_element_type=result) for x in (b, b[:, 0])]

    a = whole_numbers((9, 5), most=1500) * 2**10  # float16 has no such numbers
    b = whole_numbers((5, 7)) / 2**14
    cpu.check_exact(fn, a.astype(jnp.dtype(factors)), b.astype(jnp.dtype(factors)))


def test_a_cumulative_sum_of_negative_zeros(cpu):
    def fn(x):
        return [lax.cumsum(x[:n], reverse=back) for n in (1, 3, 16, 40) for back in (False, True)]

    cpu.check_exact(fn, np.full(40, -0.0, np.float32))


def test_arithmetic_in_the_memory_of_the_host(cpu):
    def fn(x):
        return jax.device_put(-jax.device_put(x, jax.memory.Space.Host), jax.memory.Space.Device)

    with pytest.raises(FusionError, match="neg has no kernel: it is offloaded"):
        cpu.fuse(fn)(X)


@pytest.mark.parametrize(
    ("name", "params"),
    [(name, {}) for name in ("call", "fusion", "scan", "cond", "psum", "custom_jvp_call")]
    + [("twice", {"axes": 1})],
    ids=str,
)
def test_a_primitive_of_the_users_that_looks_like_control_flow(cpu, name, params):
    primitive = Primitive(name)
    primitive.def_impl(lambda x, **_: x + x)
    primitive.def_abstract_eval(lambda x, **_: x)
    mlir.register_lowering(primitive, lambda ctx, x, **_: [stablehlo.add(x, x)])

    def fn(x):
        return primitive.bind(x, **params)

    fused = cpu.fuse(fn, strict=False)
    assert_same_bits(fused(X), op_by_op(fn, X))
    assert [fallback.op for fallback in explain(fused, X).fallbacks] == [name]


@pytest.mark.filterwarnings("ignore:Explicitly requested dtype")
@pytest.mark.parametrize(
    "fn",
    [
        lambda x: lax.mul(x, -x, out_dtype="float64"),
        lambda x: lax.mul(*[x.astype("int8")] * 2, out_dtype=jnp.int64),
        lambda x: lax.mul(*[abs(x).astype("uint8")] * 2, out_dtype=np.dtype("uint64")),
        lambda x: lax.dot(x, x[0], preferred_element_type="float64"),
        lambda x: lax.argmax(x, 1, np.int64),
        lambda x: lax.convert_element_type(x, "int64") + lax.broadcasted_iota("int64", x.shape, 1),
    ],
    ids=["mul", "mul_int", "mul_uint", "dot", "argmax", "convert"],
)
@pytest.mark.parametrize("strict", [False, True])
def test_a_parameter_that_asks_for_64_bits_without_x64(cpu, fn, strict):
    def beside_64_bits(x):
        with jax.enable_x64():  # so that x64 is on while the fusion is lowered
            thirds = (x.astype("float64") / 3).astype("float32")
        return fn(x), thirds

    x = jnp.asarray(whole_numbers((5, 37), most=100), "float32")
    assert_same_bits(cpu.fuse(fn, strict=strict)(x), op_by_op(fn, x))
    assert_same_bits(cpu.fuse(beside_64_bits, strict=strict)(x), op_by_op(beside_64_bits, x))
