"""Fused functions on four devices. With fewer, the file runs itself in a process that has four."""

import re
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType

from benchmarks import workloads
from fusedsl import FusionError, FusionWarning, explain, fuse
from fusedsl.backends.cpu import emitter
from fusedsl.segment import placement
from fuzz.cases import Case, Input
from fuzz.generator import generate
from fuzz.judge import FAILURES, PASSED, judge
from processes import finish, start
from replaying import assert_trees_close, normal, offloaded

HAS_FOUR = len(jax.devices()) >= 4
needs_four = pytest.mark.skipif(not HAS_FOUR, reason="runs in the process with four devices")

ROWS, COLUMNS = 132, 76
X, SCALE, BIAS = normal(ROWS, COLUMNS), normal(COLUMNS), normal(COLUMNS, seed=1)
LABELS = workloads.labels(ROWS, COLUMNS)
SPECS = [P(None, "b"), P("a", "b"), P(("b", "a"))]


@pytest.mark.long
@pytest.mark.skipif(HAS_FOUR, reason="the other tests run here")
def test_in_a_process_with_four_devices():
    all_tests = ["-q", "-m", "", "-p", "no:cacheprovider", __file__]
    (output,) = finish(start("-m", "pytest", *all_tests, devices=4))
    assert re.search(r"\d\d passed, 1 skipped", output), output


def mesh_of(kind):
    return jax.make_mesh((2, 2), ("a", "b"), (kind, kind), devices=jax.devices()[:4])


def put(x, spec, kind=AxisType.Auto):
    return jax.device_put(x, jax.NamedSharding(mesh_of(kind), spec))


def count(operation, text):
    return len(re.findall(rf" {operation}(-start)?\(", text))


def check(use, fn, *args, strict=True):
    """The results and shardings of plain JAX, from kernels, with nothing more gathered."""
    plain = jax.jit(use(fn)).lower(*args).compile()
    fused = jax.jit(use(fuse(fn, strict=strict))).lower(*args).compile()
    results, expected = fused(*args), plain(*args)
    assert_trees_close(results, expected)
    first, wanted = jax.tree.leaves(results)[0], jax.tree.leaves(expected)[0]
    assert first.sharding.is_equivalent_to(wanted.sharding, wanted.ndim)
    text = fused.as_text()
    assert "fusedsl_" in text
    for operation in ("all-gather", "all-to-all"):
        assert count(operation, text) <= count(operation, plain.as_text())
    return text


def itself(f):
    return f


def with_gradient(f):
    def step(*args):
        floats = [n for n, x in enumerate(args) if x.dtype == jnp.float32]

        def loss(*xs):
            result = f(*xs)
            return jnp.sin(result).mean(), result

        return jax.grad(loss, floats, has_aux=True)(*args)[::-1]

    return step


@needs_four
@pytest.mark.parametrize(
    ("spec", "kind"),
    [*((spec, AxisType.Auto) for spec in SPECS), (P("a", "b"), AxisType.Explicit)],
    ids=str,
)
def test_layer_norm_and_its_gradient(spec, kind):
    args = put(X, spec, kind), put(SCALE, P(), kind), put(BIAS, P(), kind)
    with jax.set_mesh(mesh_of(kind)):
        check(with_gradient, workloads.layer_norm, *args)


@needs_four
def test_kernels_see_shards_and_only_a_reduction_across_them_communicates():
    by_rows = check(itself, workloads.softmax, put(X, P(("a", "b"))))
    assert f"f32[{ROWS},{COLUMNS}]" not in by_rows
    assert not count("all-reduce", by_rows)
    by_columns = check(itself, workloads.softmax, put(X, P(None, ("a", "b"))))
    assert f"f32[{ROWS},{COLUMNS}]" not in by_columns
    assert count("all-reduce", by_columns) == 2


@needs_four
@pytest.mark.parametrize("spec", SPECS[1:], ids=str)
def test_every_reduction_keeps_its_special_values(spec):
    def reductions(x, xp=jnp):
        whole = xp.where(abs(x) < 9, x * 4, 0).astype(jnp.int8)
        return [
            reduce(operand, axis)
            for axis in (0, None)
            for reduce, operand in [
                (xp.max, x),
                (xp.min, x.astype(jnp.bfloat16)),
                (xp.prod, xp.sign(x)),
                (xp.any, x > 2),
                (xp.all, x > -2),
                (partial(xp.sum, dtype=np.int8), whole),
                (xp.argmax, x),
            ]
        ]

    x = X.at[100, 3].set(jnp.nan).at[:, 5].set(-0.0).at[2, 70].set(jnp.inf)
    results = fuse(reductions, strict=True)(put(x, spec))
    with np.errstate(invalid="ignore"):
        expected = reductions(np.asarray(x), np)  # the maximum of JAX 0.10 loses a NaN
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_array_equal(np.asarray(result, float), np.asarray(wanted, float))
    assert np.signbit(np.asarray(results[0]))[5]


@needs_four
@pytest.mark.parametrize("strict", [True, False])
def test_masks_and_random_numbers_know_their_shard(strict):
    def masked(x):
        noise = jax.random.uniform(jax.random.key(1), x.shape)
        return jnp.tanh(jnp.tril(x) + noise + jnp.arange(float(ROWS))[:, None] / ROWS)

    check(itself, masked, put(normal(ROWS, ROWS), P("a", "b")), strict=strict)


@needs_four
@pytest.mark.parametrize("strict", [True, False])
def test_slices_and_lookups_along_another_axis(strict):
    check(with_gradient, workloads.swiglu, put(normal(ROWS, 2 * COLUMNS), P("a")), strict=strict)
    args = put(X, P("a")), put(LABELS, P("a"))
    check(with_gradient, workloads.cross_entropy, *args, strict=strict)


@needs_four
def test_a_shift_along_a_sharded_axis_is_left_to_xla():
    def smoothed(x):
        return jnp.tanh(jnp.roll(x, 1, 0) + x)

    x = put(X, P(("a", "b")))
    check(itself, smoothed, x, strict=False)
    report = explain(fuse(smoothed), x)
    assert report.kernels
    assert any("other devices" in fallback.reason for fallback in report.fallbacks)
    assert_trees_close(fuse(smoothed, strict=True)(x), smoothed(X))


@needs_four
@pytest.mark.parametrize("backend", ["cpu", "xla"])
@pytest.mark.parametrize("how", ["set", "add", "max"])
def test_one_index_updates_one_of_uneven_shards(how, backend):
    def updated(head, tail):
        return getattr(jnp.concatenate([head, tail]).at[3], how)(7.0)

    result = fuse(updated, backend=backend)(X[:1], put(X, P(("a", "b"))))
    np.testing.assert_array_equal(result, updated(X[:1], X))


@needs_four
def test_an_update_on_shards_reads_the_old_elements():
    def shifted(y, x):
        flat = y.reshape(-1)
        return flat.at[2:].set(flat[:-2]), jnp.tanh(x).sum(0)

    # The update is large enough to be imported, and goes to XLA only because of the shards.
    y, x = normal(4201, 2), put(X, P("a"))
    np.testing.assert_array_equal(fuse(shifted)(y, x)[0], shifted(jnp.asarray(y), x)[0])


@needs_four
@pytest.mark.parametrize("options", [{}, {"strict": True}, {"backend": "xla"}], ids=str)
@pytest.mark.parametrize("rows", [2, 1025])
@pytest.mark.parametrize("widths", [(0, -1, 0), (0, -2, 0), (1, -5, 0), (-3, -1, 1)], ids=str)
def test_a_pad_that_crops_leaves_its_sharded_operand_whole(widths, rows, options):
    def shifted(x):
        cropped = lax.pad(x, 0.0, [(0, 0, 0), widths])
        moved = jnp.zeros((rows, 40)).at[:, 1 : 1 + cropped.shape[1]].add(cropped)
        return moved, x.at[:, 1:].set(0.0)

    x = normal(rows, 16)
    results = fuse(shifted, **options)(put(x, P(None, ("a", "b"))))
    jax.tree.map(np.testing.assert_array_equal, results, shifted(jnp.asarray(x)))


@needs_four
@pytest.mark.parametrize("call", [partial(lax.composite, name="my.shift"), offloaded])
def test_a_pad_that_crops_in_a_call_that_is_not_inlined(call):
    def shifted(x):
        cropped = lax.pad(x, 0.0, [(0, 0, 0), (0, -1, 0)])
        return jnp.zeros_like(x).at[:, 1:].add(cropped) + x.at[:, 1:].set(0.0)

    x = normal(2, 16)
    result = fuse(call(shifted))(put(x, P(None, ("a", "b"))))
    np.testing.assert_array_equal(result, shifted(jnp.asarray(x)))


UPDATES_OF_A_ROW = {
    "whole": lambda x, i: lax.dynamic_update_slice_in_dim(x, -x[:1], i, 0),
    "uneven": lambda x, i: lax.dynamic_update_slice_in_dim(x[:7], -x[:1], i, 0),
    "constant": lambda x, _: lax.dynamic_update_slice_in_dim(x, -x[:1], 9, 0),
    "batched": jax.vmap(lambda y, i: lax.dynamic_update_slice(y, -y[:1], [i]), (1, None), 1),
    "gradient": jax.grad(lambda x, i: (lax.dynamic_slice_in_dim(x, i, 1) ** 2).sum()),
}


@needs_four
@pytest.mark.parametrize("backend", ["cpu", "xla"])
@pytest.mark.parametrize("columns", [3, 2101])
@pytest.mark.parametrize("update", UPDATES_OF_A_ROW.values(), ids=UPDATES_OF_A_ROW)
def test_an_update_that_starts_outside_a_sharded_array_is_clamped(update, columns, backend):
    x, fused = normal(8, columns), fuse(update, backend=backend)
    for row in map(np.int32, [-20, 5, 8, 20]):
        expected = update(jnp.asarray(x), row)
        np.testing.assert_array_equal(fused(put(x, P(("a", "b"))), row), expected)


def on_rows(y):
    """The reference runs op by op, and stays on one device."""
    rows = jax.NamedSharding(mesh_of(AxisType.Auto), P(("a", "b")))
    return lax.with_sharding_constraint(y, rows) if isinstance(y, jax.core.Tracer) else y


def scattered(how, count):
    def update(x):
        return getattr((x - 40).at[jnp.arange(count) + 2], how)(x[2 : 2 + count] / 2 - 20)

    return update


def scattered_in_batches(x):
    places = jnp.arange(3)[:, None, None] + jnp.arange(4)[:, None]
    return jax.vmap(lambda y, i: y.at[i].multiply(y[2:5, None]), 1, 1)(x, places)


# For each: a function of an array of 8 by 4, and how that array lies on the mesh.
HARD_FOR_THE_PARTITIONER = {
    "a stride past the end": (lambda x: x[:2][1:2:3], P("a")),
    "a stride between shards": (lambda x: x[1:6:3], P(("a", "b"))),
    "a pad between and around": (
        lambda x: on_rows(lax.pad(x, 0.0, [(190, 220, 1), (0, 0, 0)])),
        P(("a", "b")),
    ),
    "uneven updates in batches": (scattered_in_batches, P("a")),
    **{
        f"{count} uneven updates by {how}": (scattered(how, count), P("a"))
        for how in ("add", "subtract", "multiply", "min", "max")
        for count in (1, 3)
    },
}


@needs_four
@pytest.mark.parametrize("backend", ["cpu", "xla"])
@pytest.mark.parametrize("name", HARD_FOR_THE_PARTITIONER)
def test_data_moves_between_shards_as_on_one_device(name, backend, monkeypatch):
    monkeypatch.setattr(placement, "SMALL", 8)
    fn, spec = HARD_FOR_THE_PARTITIONER[name]
    x = np.arange(1, 33, dtype=np.float32).reshape(8, 4)
    result = fuse(fn, backend=backend)(put(x, spec))
    np.testing.assert_array_equal(result, fn(jnp.asarray(x)))


@needs_four
@pytest.mark.parametrize("dtype", ["int8", "uint32", "bool"])
@pytest.mark.parametrize("how", ["min", "max"])
def test_uneven_updates_of_whole_numbers_leave_the_first_row_alone(how, dtype):
    def update(x):
        return getattr(x.at[jnp.arange(3) + 2], how)(x[5:])

    x = (np.arange(32).reshape(8, 4) * 7 % 5 - 2).astype(dtype)
    np.testing.assert_array_equal(fuse(update)(put(x, P("a"))), update(jnp.asarray(x)))


# An input's seed decides how it is sharded.
FOUND_ON_SHARDS = {
    "a kernel whose shard is its operand's": Case(
        [
            Input("v0", (2, 255), "float32", "positive", 399),
            Input("v1", (5, 256), "float32", "positive", 250),
        ],
        ["v2 = jnp.pad(v0, [(1, 2), (1, 0)], 'edge')", "v3 = v1 % v2"],
        ["v3"],
    ),
    "a narrow index": Case(
        [
            Input("v0", (3, 3, 2, 2), "int32", "whole", 400),
            Input("v1", (), "int16", "below 64", 463),
        ],
        ["v2 = jnp.take(v0, v1, 2, mode='fill')"],
        ["v2"],
    ),
    "a slice that starts outside": Case(
        [
            Input("v0", (3, 2), "uint32", "offset", 679),
            Input("v1", (), "int32", "below 30", 441),
            Input("v2", (2, 2), "int32", "below 4", 79),
        ],
        [
            "v3 = lax.dynamic_slice_in_dim(v0, v1, 2)",
            "v4 = jnp.take_along_axis(v3, v2, 1, mode='fill')",
        ],
        ["v4"],
        defaults=True,
    ),
}


@needs_four
@pytest.mark.parametrize("case", FOUND_ON_SHARDS.values(), ids=FOUND_ON_SHARDS)
def test_found_on_shards(case):
    verdict = judge(replace(case, strict=False, sharded=True))
    assert verdict.outcome == PASSED, verdict.detail


@needs_four
def test_partial_sums_go_out_and_come_in():
    def terms(x):
        return jnp.dot(jnp.tanh(x), x.T, out_sharding=P(unreduced={"a"}))

    def total(y):
        return jnp.sin(jax.reshard(y + y, P()) / 64)

    with jax.set_mesh(mesh_of(AxisType.Explicit)):
        x = put(X, P(None, "a"), AxisType.Explicit)
        partial_sum = fuse(terms)(x)
        assert jax.typeof(partial_sum) == jax.typeof(terms(x))
        assert_trees_close(fuse(total)(partial_sum), total(terms(x)))
        assert explain(fuse(terms), x).kernels


@needs_four
@pytest.mark.parametrize("backend", ["cpu", "xla"])
def test_a_pad_that_crops_keeps_its_place_on_a_mesh(backend):
    def shifted(x):
        return lax.pad(x, 0.0, [(1, -1, 0), (0, 0, 0)]) * 2

    fused, x = fuse(shifted, backend=backend), put(X, P("a"), AxisType.Explicit)
    assert jax.typeof(fused(x)) == jax.typeof(x)
    np.testing.assert_array_equal(fused(x), shifted(X))
    per_shard = jax.shard_map(fused, mesh=mesh_of(AxisType.Explicit), out_specs=P("a"))
    np.testing.assert_array_equal(per_shard(x), np.vstack([*map(shifted, np.split(X, 2))]))


@needs_four
def test_one_vector_along_both_axes():
    def forces(x):
        return jnp.tanh(x[:, None] - x).sum(1)

    x = put(normal(ROWS), P("a"))
    compiled = jax.jit(fuse(forces)).lower(x).compile()
    assert re.search(rf"f32\[{ROWS // 2}\]\S* custom-call.*fusedsl_forces", compiled.as_text())
    np.testing.assert_allclose(compiled(x), forces(x), atol=1e-4)


@needs_four
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_a_scanned_model_with_data_and_tensor_parallelism(kind):
    def model(x, weights):
        def layer(x, weight):
            hidden = jax.nn.gelu(workloads.standardize(x, -1) @ weight)
            split = P("a") if kind == AxisType.Explicit else None
            return x + jnp.matmul(hidden, weight.T, out_sharding=split), None

        return lax.scan(layer, x, weights)[0]

    weights = put(normal(3, COLUMNS, 128) / 16, P(None, None, "b"), kind)
    with jax.set_mesh(mesh_of(kind)):
        check(with_gradient, model, put(X, P("a"), kind), weights, strict=False)


@needs_four
@pytest.mark.parametrize(
    ("spec", "kind"),
    [
        (P("a", "b"), AxisType.Auto),
        (P(None, None, "a"), AxisType.Auto),
        (P("a", "b"), AxisType.Explicit),
    ],
    ids=str,
)
def test_attention_by_heads_or_by_positions(spec, kind):
    args = [put(normal(2, 2, 256, 16, seed=seed), spec, kind) for seed in range(3)]
    with jax.set_mesh(mesh_of(kind)):
        text = check(with_gradient, workloads.causal_attention, *args, strict=False)
    assert not re.search(r"f32\[[\d,]*(128|256),(128|256)\]", text)


@needs_four
@pytest.mark.parametrize("terms", [4, 76])
def test_a_product_over_a_sharded_axis_ends_in_a_sum_across_devices(terms):
    args = put(X[:, :terms], P(None, ("a", "b"))), put(X.T[:terms], P(("a", "b")))
    assert count("all-reduce", check(itself, lambda x, y: jnp.tanh(x @ y / 9), *args)) == 1


@needs_four
def test_a_loss_over_a_sharded_vocabulary():
    hidden, embedding = put(normal(256, 16), P("a")), put(normal(1024, 16, seed=1), P("b"))
    targets = put(workloads.labels(256, 1024), P("a"))
    check(with_gradient, workloads.linear_cross_entropy, hidden, embedding, targets, strict=False)


@needs_four
@pytest.mark.parametrize("seed", range(4))
def test_random_programs_on_random_shardings(seed):
    case = replace(generate(seed, "cpu"), sharded=True, guarded=False, schedule=None)
    verdict = judge(case)
    assert verdict.outcome not in FAILURES, f"{verdict.detail}\n{case}"


@needs_four
def test_shardings_that_are_set_inside():
    columns = jax.NamedSharding(mesh_of(AxisType.Auto), P(None, "b"))

    def placed(x):
        x = lax.with_sharding_constraint(jnp.tanh(x), columns)
        return jax.jit(jax.nn.softmax, out_shardings=columns)(x)

    check(with_gradient, placed, put(X, P()))


@needs_four
def test_float64():
    with jax.enable_x64():
        x = put(X.astype(jnp.float64), P("a", "b"))
        results = fuse(workloads.softmax, strict=True)(x), fuse(jnp.var, strict=True)(x)
        np.testing.assert_allclose(results[1], np.var(np.asarray(x)), rtol=1e-13)
        assert_trees_close(results[0], workloads.softmax(x))


def exchanging(x, scale):
    mean = lax.pmean(x.mean(0), "a")
    neighbours = lax.ppermute(jnp.tanh(x - mean), "a", [(0, 1), (1, 0)])
    return neighbours * scale * lax.all_gather(x.sum(), "a").sum() / 99 + lax.axis_index("a")


def in_shard_map(f, **options):
    specs = {"in_specs": (P("a"), P()), "out_specs": P("a")}
    return jax.shard_map(f, mesh=mesh_of(AxisType.Auto), **specs, **options)


@needs_four
@pytest.mark.parametrize("check_vma", [True, False])
def test_collectives_with_shard_map_outside_and_inside(check_vma):
    args = put(X, P("a")), put(SCALE, P())
    check(lambda f: with_gradient(in_shard_map(f, check_vma=check_vma)), exchanging, *args)
    check(with_gradient, in_shard_map(exchanging, check_vma=check_vma), *args)


@needs_four
def test_a_loop_inside_shard_map():
    def looped(x, scale):
        return lax.fori_loop(0, 3, lambda _, y: jnp.tanh(y * scale + lax.pmean(y, "a")), x)

    check(lambda f: with_gradient(in_shard_map(f)), looped, put(X, P("a")), put(SCALE, P()))


@needs_four
def test_pmap():
    def centred(x):
        return jnp.tanh(x - lax.pmean(x, "i"))

    xs = normal(4, 5, 7)
    assert_trees_close(jax.pmap(fuse(centred, strict=True), "i")(xs), jax.pmap(centred, "i")(xs))


@needs_four
def test_a_partly_manual_mesh_is_left_to_xla():
    def run(f):
        return jax.jit(in_shard_map(f, axis_names={"a"}))(put(X, P("a", "b")), put(SCALE, P()))

    def scaled(x, scale):
        return jax.nn.softmax(x * scale)

    assert_trees_close(run(fuse(scaled)), scaled(X, SCALE))
    with pytest.raises(FusionError, match="make all manual"):
        run(fuse(scaled, strict=True))


@needs_four
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_the_check_sees_a_wrong_kernel_on_shards(monkeypatch, kind):
    def run():
        fused = fuse(lambda x: jnp.sin(jax.nn.softmax(x)).T * 2, strict=True)
        jax.block_until_ready(jax.jit(fused)(put(X, P("a", "b"), kind)))
        jax.effects_barrier()

    monkeypatch.setenv("FUSEDSL_CHECK", "1")
    run()
    real = emitter.apply
    monkeypatch.setattr(emitter, "apply", lambda name, *x: real(name.replace("sin", "cos"), *x))
    with pytest.warns(FusionWarning, match="differs from plain JAX"):
        run()
