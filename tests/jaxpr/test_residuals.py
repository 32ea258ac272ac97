"""What the forward pass saves, seen as the operands of the backward fusion."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad

from benchmarks import workloads
from fusedsl import explain, fuse
from tests.helpers.replay_compiler import as_fusion, fusions_by_name

ROWS, COLUMNS = 37, 53
MATRIX, ROW = (ROWS, COLUMNS), (COLUMNS,)


def saved(fn, *args):
    """What the backward reads: "x0" is argument 0, "y0" result 0, a number a new array's size."""
    step = workloads.with_backward(as_fusion(fn))
    cotangent = jax.eval_shape(fn, *args)
    count = len(jax.tree.leaves(cotangent))
    whole = jax.make_jaxpr(step)(cotangent, *args).jaxpr
    names = {var: f"x{i}" for i, var in enumerate(whole.invars[count:])}
    names |= {var: f"y{i}" for i, var in enumerate(whole.outvars[:count])}
    operands = [var for var in whole.eqns[-1].invars if var not in whole.invars[:count]]
    assert whole.eqns[-1].params["compiler"].name.endswith("_backward")
    return sorted((names.get(var, var.aval.size) for var in operands), key=str)


def arrays(*shapes, dtype=jnp.float32):
    return [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]


def backward_operations(fn, *args):
    step = workloads.with_backward(as_fusion(fn))
    fusion = fusions_by_name(step, jax.eval_shape(fn, *args), *args)[f"{fn.__name__}_backward"]
    return [eqn.primitive.name for eqn in fusion.params["jaxpr"].eqns]


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize(
    ("name", "shapes", "expected"),
    [
        ("bias_gelu", [MATRIX, ROW], ["x0", "x1"]),
        ("layer_norm", [MATRIX, ROW, ROW], [ROWS, ROWS, "x0", "x1"]),
        ("residual_rms_norm", [MATRIX, MATRIX, ROW], [ROWS, "x2", "y1"]),
        ("batch_norm_relu", [(3, 5, 7, COLUMNS), ROW, ROW], [COLUMNS, COLUMNS, "x0", "x1", "x2"]),
        ("column_moments", [MATRIX], [COLUMNS, "x0"]),
    ],
)
def test_layers_save_nothing_of_full_size(name, shapes, expected, dtype):
    assert saved(getattr(workloads, name), *arrays(*shapes, dtype=dtype)) == expected


def test_softmax_reads_one_full_array():
    from_input = [ROWS, ROWS, "x0"]
    assert saved(workloads.softmax, *arrays(MATRIX)) in (["y0"], from_input)
    assert saved(workloads.softmax, *arrays(MATRIX, dtype=jnp.bfloat16)) == from_input


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_cross_entropy_keeps_its_arguments_and_two_values_a_row(dtype):
    args = *arrays(MATRIX, dtype=dtype), *arrays((ROWS,), dtype=jnp.int32)
    assert saved(workloads.cross_entropy, *args) == [ROWS, ROWS, "x0", "x1"]


@pytest.mark.parametrize(
    "operation",
    [jnp.tanh, jnp.arcsinh, lax.erfc, lax.lgamma, jax.nn.silu, jax.nn.softplus, jnp.flip, jnp.tril],
)
def test_elementwise_operations_and_views_are_recomputed(operation):
    assert saved(lambda x: jnp.sin(operation(x * x)), *arrays(MATRIX)) == ["x0"]


def test_a_lookup_in_a_small_table_is_recomputed():
    args = *arrays((3, COLUMNS)), *arrays((ROWS,), dtype=jnp.int32)
    assert saved(lambda table, rows: jnp.sin(table[rows]), *args) == ["x0", "x1"]


unknown_p = Primitive("unknown")
unknown_p.def_abstract_eval(lambda x: x)
ad.defjvp(unknown_p, lambda tangent, x: tangent)


@pytest.mark.parametrize(
    "operation",
    [
        lambda x: x @ jnp.ones((COLUMNS, COLUMNS)),
        lambda x: jnp.cumsum(x, 1),
        lambda x: x.at[jnp.arange(ROWS) // 2].add(x),
        lambda x: lax.fori_loop(0, 3, lambda _, y: y + 1, x),
        unknown_p.bind,
    ],
    ids=["matmul", "cumsum", "scatter", "loop", "unknown"],
)
def test_costly_and_unknown_operations_run_once(operation):
    assert saved(lambda x: jnp.sin(operation(x)), *arrays(MATRIX)) == [ROWS * COLUMNS]


def test_a_mask_is_saved_when_it_is_smaller_than_its_source():
    def rectified(x, y):
        return jnp.where(x > y, x, y)

    assert saved(rectified, *arrays(MATRIX, MATRIX)) == [ROWS * COLUMNS]
    assert "gt" not in backward_operations(rectified, *arrays(MATRIX, MATRIX))


def test_random_bits_are_drawn_once():
    def dropout(x):
        return jnp.where(jax.random.bernoulli(jax.random.key(0), 0.5, x.shape), x, 0)

    assert saved(dropout, *arrays(MATRIX)) == [ROWS * COLUMNS]


def test_of_equal_cuts_the_one_that_repeats_least_wins():
    assert saved(lambda x: jnp.exp(x), *arrays(MATRIX)) == ["y0"]

    def scaled(x):
        return x * jnp.exp(lax.stop_gradient(x).sum(1, keepdims=True))

    assert "exp" not in backward_operations(scaled, *arrays(MATRIX))


def test_a_linear_function_saves_nothing():
    assert saved(lambda x: (x * jnp.arange(COLUMNS)).sum(0), *arrays(MATRIX)) == []


def test_a_small_costly_table_is_made_once():
    def waves(x):
        return x * jnp.sin(jnp.arange(COLUMNS) * 0.1)

    assert saved(waves, *arrays(MATRIX)) == [COLUMNS]
    assert saved(waves, *arrays((2, COLUMNS))) == []


def test_what_only_the_derivative_needs_is_not_left_to_xla_and_saved():
    def normalized(x):
        return x * lax.rsqrt(jnp.square(x).mean(1, keepdims=True))

    report = explain(workloads.with_backward(fuse(normalized)), *arrays((512, 512), (512, 512)))
    assert not report.fallbacks
    assert report.bytes_moved < 5.1 * 4 * 512 * 512
