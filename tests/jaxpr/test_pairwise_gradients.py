"""Gradients of programs over all pairs are right, and store no array of pairs."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.ad_checkpoint import checkpoint_name

from fusedsl import Fusion, fuse
from fusedsl.analysis.never_stored import find_chains
from fusedsl.frontend.importer import import_jaxpr
from fusedsl.passes.short_sums import find_pairs, sums_to_unroll
from fusedsl_primitives import flatten
from tests.helpers.checking import (
    assert_same_bits,
    assert_steps_keep_promise,
    op_by_op,
    random,
    shaped,
)


def attention(q, k, v):
    return jax.nn.softmax(q @ k.mT / 8) @ v


def by_heads(x):
    return x.reshape(-1, 2, x.shape[-1] // 2).swapaxes(0, 1)


def squared_distances(x, y):
    return ((x[..., :, None, :] - y[..., None, :, :]) ** 2).sum(-1)


def gaussian(x, y, features=3):
    return jnp.exp(-squared_distances(x[..., :features], y[..., :features]) / features)


def expanded_gaussian(x, y):
    return jnp.exp((2 * x @ y.T - (x * x).sum(1)[:, None] - (y * y).sum(1)) / x.shape[1])


def mapped_gaussian(x, y):
    def kernel(a, b):
        return jnp.exp(-jnp.sum((a - b) ** 2) / 5)

    return jax.vmap(lambda a: jax.vmap(lambda b: kernel(a, b))(y[:, :5]))(x[:, :5])


def lennard_jones(x):
    is_other = ~jnp.eye(len(x), dtype=bool)
    inverse_sixth = jnp.where(is_other, squared_distances(x, x) + 1, 1) ** -3
    return jnp.where(is_other, inverse_sixth**2 - inverse_sixth, 0).sum()


def coulomb(x, charges):
    distances = jnp.linalg.norm(x[:, None] - x + jnp.eye(len(x))[..., None], axis=-1)
    return jnp.triu(jnp.outer(charges, charges) / distances, 1).sum()


def chamfer_of(distances):
    return distances.min(0).sum() + distances.min(1).sum()


def chamfer(x, y):
    return chamfer_of(squared_distances(x, y))


def squares(x):
    return (x**2).sum()


# Each takes n queries, m keys and m values.
LOSSES = {
    "attention, summed": lambda *qkv: attention(*qkv).sum(),
    "attention, averaged": lambda *qkv: attention(*qkv).mean(),
    "attention, rows weighted": lambda q, k, v: (attention(q, k, v) * q[:, :1]).sum(),
    "attention, columns weighted": lambda q, k, v: (attention(q, k, v) * q[0]).sum(),
    "attention, times a vector": lambda q, k, v: (attention(q, k, v) @ q[0]).sum(),
    "attention, squared": lambda *qkv: squares(attention(*qkv)),
    "attention, pooled": lambda *qkv: squares(attention(*qkv).mean(0)),
    "attention, heads summed": lambda *qkv: attention(*map(by_heads, qkv)).sum(),
    "attention, to a vector": lambda q, k, v: squares(attention(q, k, v[:, 0])),
    "gaussian times a vector": lambda q, k, v: squares(gaussian(q, k) @ v[:, 0]),
    "a vector times gaussian": lambda q, k, v: squares(v[:, 0] @ gaussian(k, q)),
    "gaussian between vectors": lambda q, k, v: q[:, 3] @ gaussian(q, k) @ v[:, 0],
    "gaussian times a matrix": lambda q, k, v: squares(gaussian(q, k) @ v),
    "a matrix times gaussian": lambda q, k, v: squares(v.T @ gaussian(k, q)),
    "gaussian times points": lambda q, k, v: squares(gaussian(q, k) @ v[:, :3]),
    "gaussian, summed": lambda q, k, v: (gaussian(q, k) @ v).sum(),
    "gaussian, by heads": lambda q, k, v: squares(gaussian(by_heads(q), by_heads(k)) @ by_heads(v)),
    "gaussian, on a line": lambda q, k, v: squares(jnp.exp(-((q[:, :1] - k[:, 0]) ** 2)) @ v[:, 0]),
    "wide gaussian times a vector": lambda q, k, v: squares(gaussian(q, k, 64) @ v[:, 0]),
    "wide gaussian times a matrix": lambda q, k, v: squares(gaussian(q, k, 64) @ v),
    "expanded gaussian": lambda q, k, v: squares(expanded_gaussian(q, k) @ v[:, 0]),
    "mapped gaussian": lambda q, k, v: squares(mapped_gaussian(q, k) @ v[:, 0]),
    "softmax of distances": lambda q, k, v: squares(jax.nn.softmax(-gaussian(q, k)) @ v),
    "mixture": lambda q, k, v: jax.nn.logsumexp(v[:, 0] - squared_distances(q, k), 1).sum(),
    "lennard-jones": lambda q, k, v: lennard_jones(q[:, :3]),
    "coulomb": lambda q, k, v: coulomb(q[:, :3], q[:, 3]),
    "chamfer": lambda q, k, v: chamfer(q[:, :3], k[:, :3]),
}
each_loss = pytest.mark.parametrize("name", LOSSES)
each_place = pytest.mark.parametrize("is_inside", [False, True], ids=["outside", "inside"])


def gradient_of(loss):
    return jax.value_and_grad(loss, (0, 1, 2))


def fused_gradient(wrap, loss, is_inside):
    return jax.jit(wrap(gradient_of(loss)) if is_inside else gradient_of(wrap(loss)))


def temporary_bytes(gradient):
    """Of 16,384 points, whose pairs would take 1 GiB in float32."""
    x = shaped((16_384, 64))
    return gradient.lower(x, x, x).compile().memory_analysis().temp_size_in_bytes


@each_place
@pytest.mark.parametrize("name", ["attention, summed", "gaussian times a vector"])
def test_a_gradient_over_all_pairs_needs_little_memory(cpu, name, is_inside):
    assert temporary_bytes(fused_gradient(fuse, LOSSES[name], is_inside)) < 2**26


@pytest.mark.sweep("attention, summed-inside", "gaussian times a matrix-outside", "chamfer-outside")
@each_place
@each_loss
def test_a_variant_stores_no_array_of_pairs(cpu, name, is_inside):
    assert temporary_bytes(fused_gradient(fuse, LOSSES[name], is_inside)) < 2**28


def points(draw):
    return [random((n, 64), seed=3 * draw + seed) for seed, n in enumerate((531, 557, 557))]


@pytest.mark.long("a sweep of whole gradients over all pairs")
@each_loss
def test_a_variant_is_right(cpu, name):
    gradient = fused_gradient(cpu.fuse, LOSSES[name], is_inside=False)
    assert_steps_keep_promise(gradient, gradient_of(LOSSES[name]), [points(0), points(1)])


@pytest.mark.sweep("cpu-outside-3", "cpu-inside-33")
@pytest.mark.parametrize("features", [3, 7, 33])
@each_place
def test_a_distance_that_is_made_again_equals_its_minimum(backend, features, is_inside):
    """The gradient finds the nearest points by comparing each distance with the saved least."""
    x, y = random((301, features)), random((277, features), seed=1)
    gradient = backend.fuse(jax.grad(chamfer)) if is_inside else jax.grad(backend.fuse(chamfer))
    differences = x[:, None].astype(np.float64) - y
    distances = (differences**2).sum(-1, keepdims=True)
    counts = sum((distances == distances.min(axis, keepdims=True)) * 2 for axis in (0, 1))
    np.testing.assert_allclose(jax.jit(gradient)(x, y), (counts * differences).sum(1), atol=2e-5)


def nearest_to_waves(t, w, c):
    """The waves are saved, so only the forward pass sees that small arrays are behind the pairs."""
    return squared_distances(jnp.sin(t[:, None] * w), c).min(1).sum()


KEEP_MINIMA = jax.checkpoint_policies.save_only_these_names("least")


def nearest_under_a_checkpoint(t, w, c):
    def least(t, c):
        distances = squared_distances(t[:, None] * w, c)
        return checkpoint_name(distances.min(1), "least").sum()

    return jax.checkpoint(least, policy=KEEP_MINIMA)(t, c)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("loss", [nearest_to_waves, nearest_under_a_checkpoint])
def test_both_passes_sum_the_features_in_one_order(cpu, loss, strict):
    args = random((1024,)), random((24,)), random((64, 24))
    ours = jax.jit(jax.grad(cpu.fuse(loss, strict), (0, 1, 2)))(*args)
    for a, b in zip(ours, op_by_op(jax.grad(loss, (0, 1, 2)), *args), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-5 * abs(b).max())


@jax.custom_jvp
def least_by_a_jvp(x, y):
    return squared_distances(x, y).min(1)


@least_by_a_jvp.defjvp
def _(points, tangents):
    least = least_by_a_jvp(*points)
    distances, moved = jax.jvp(squared_distances, points, tangents)
    return least, jnp.where(distances == least[:, None], moved, 0).sum(1)


def least_by_a_vjp(keeps_differences):
    def forward(x, y):
        least = squared_distances(x, y).min(1)
        return least, (x[:, None] - y if keeps_differences else (x, y), least)

    def backward(saved, cotangent):
        kept, least = saved
        differences = kept if keeps_differences else kept[0][:, None] - kept[1]
        is_least = (differences**2).sum(-1) == least[:, None]
        terms = 2 * differences * jnp.where(is_least, cotangent[:, None], 0)[..., None]
        return terms.sum(1), -terms.sum(0)

    function = jax.custom_vjp(lambda x, y: forward(x, y)[0])
    function.defvjp(forward, backward)
    return function


def under_a_policy(saves):
    def least(x, y):
        return squared_distances(x, y).min(1)

    return jax.checkpoint(least, policy=lambda primitive, *_, **__: saves(primitive.name))


MADE_TWICE = {
    "custom_jvp": least_by_a_jvp,
    "custom_vjp": least_by_a_vjp(keeps_differences=False),
    "custom_vjp with the differences": least_by_a_vjp(keeps_differences=True),
    "the minimum is saved": under_a_policy(lambda name: name == "reduce_min"),
    "all but the sum is saved": under_a_policy(lambda name: name != "reduce_sum"),
}


@pytest.mark.sweep("*-7-True")
@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("features", [3, 7, 16, 33])
@pytest.mark.parametrize("name", MADE_TWICE)
def test_a_distance_that_the_user_makes_again_equals_its_minimum(cpu, name, features, strict):
    x, y = random((301, features)), random((277, features), seed=1)
    loss = cpu.fuse(lambda x, y: MADE_TWICE[name](x, y).sum(), strict)
    nearest = squared_distances(x.astype(np.float64), y).argmin(1)
    _, (of_x, _) = jax.jit(jax.value_and_grad(loss, (0, 1)))(x, y)
    np.testing.assert_allclose(of_x, 2 * (x - y[nearest]), atol=1e-5)
    np.testing.assert_allclose(jax.jit(jax.grad(loss))(x, y), of_x, atol=1e-5)


def both_minima(x, y):
    distances = squared_distances(x, y)
    return distances.min(0), distances.min(1)


@each_place
def test_a_repeat_with_fewer_readers_has_the_same_bits(cpu, is_inside):
    """The backward pass needs only one of the minima, and compares it with a saved maximum."""

    def count(minima, weight, x, y):
        of_columns, of_rows = minima(x, y)
        is_same = of_rows == checkpoint_name(of_rows, "least")
        return jnp.where(is_same, weight, 0).sum() + of_columns.sum()

    minima = both_minima if is_inside else cpu.fuse(both_minima)
    loss = jax.checkpoint(partial(count, minima), policy=KEEP_MINIMA)
    # JAX's checkpoint adds a `reduce_precision`, which has no kernel.
    step = jax.jit(jax.value_and_grad(cpu.fuse(loss, strict=False) if is_inside else loss))
    assert step(np.float32(1), random((301, 7)), random((277, 7), seed=1))[1] == 301


@pytest.mark.parametrize("features", [3, 7, 12, 16])
def test_a_sum_within_one_vector_has_the_bits_of_an_unrolled_one(cpu, features):
    x, y = random((301, features)), random((277, features), seed=1)
    distances = cpu.fuse(squared_distances)
    for rows in (1, 100):  # too few pairs to unroll
        assert_same_bits(distances(x[:rows], y), distances(x, y)[:rows])


def forces(x, y):
    return ((x[:, None] - y) * squared_distances(x, y)[..., None] ** -1.5).sum(1)


@pytest.mark.parametrize("features", [3, 7, 33])
def test_forces_are_right_and_store_no_pairs(cpu, features):
    cpu.check(forces, random((301, features)), random((277, features), seed=1))
    assert cpu.explain(forces, *[shaped((16_384, features))] * 2).bytes_moved < 2**26


def nested(x, y):
    distances = jnp.sqrt(squared_distances(x, y))[..., None] * x[0]
    return chamfer_of(jnp.tanh(distances).sum(-1))


@pytest.mark.parametrize(
    ("fn", "count"),
    [
        (squared_distances, 1),
        (lambda x, y: jnp.sort(squared_distances(x, y)), 1),
        (chamfer, 1),
        (nested, 1),
        (lambda x, y: (squared_distances(x, y), x.sum(1)), 1),
        (lambda x, y: ((d := x[:, None] - y), (d**2).sum(-1)), 0),
        (lambda x, y: squared_distances(x, y[:100]), 0),
    ],
    ids=["a result", "sorted", "reduced", "too many terms", "no pairs", "stored terms", "few"],
)
def test_what_makes_a_sum_decides_whether_it_is_unrolled(fn, count):
    jaxpr, _ = flatten(jax.make_jaxpr(fn)(shaped((1024, 16)), shaped((1024, 16))))
    assert len(sums_to_unroll(import_jaxpr(jaxpr, "f"))) == count


def test_a_distance_from_a_dot_general_is_not_made_again(cpu):
    """It is not unrolled, so a repeat need not have the bits of its saved minimum."""
    loss = cpu.fuse(lambda x, y, w: ((x[:, None] - y) ** 2 @ w).min(1).sum())
    args = shaped((1000, 24)), shaped((984, 24)), shaped((24,))
    saved = jax.eval_shape(lambda *args: jax.tree.leaves(jax.vjp(loss, *args)[1]), *args)
    assert (1000, 984) in [x.shape for x in saved]


@pytest.mark.parametrize(("columns", "count"), [(8, 1), (256, 0)])
def test_a_matmul_consumes_pairs_only_if_its_result_is_smaller(columns, count):
    trace = jax.make_jaxpr(lambda x, y, w: abs(x[:, None] - y) @ w)
    jaxpr, _ = flatten(trace(shaped((400, 64)), shaped((384, 64)), shaped((64, columns))))
    imported = import_jaxpr(jaxpr, "f")
    chains = find_chains(imported.all_exprs, find_pairs(imported), set(imported.fusion.outputs))
    assert len(list(chains)) == count


def test_a_pass_can_save_the_fusion_that_it_is_given(cpu):
    x, y = random((301, 7)), random((277, 7), seed=1)
    reloaded = fuse(both_minima, strict=True, passes=[lambda own: Fusion.from_json(own.to_json())])
    assert_same_bits(reloaded(x, y), cpu.fuse(both_minima)(x, y))
