"""What XLA gets wrong on sharded arrays, and a fused function must get right."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType

from fusedsl import fuse
from fusedsl.placement import choose
from fuzz.cases import Case, Input
from fuzz.judge import PASSED, judge
from tests.helpers.meshes import HAS_FOUR, mesh_of, needs_four, put, run_on_four_devices
from tests.helpers.replay_compiler import normal, offloaded

X = normal(132, 76)


@pytest.mark.skipif(HAS_FOUR, reason="the other tests run here")
def test_in_a_process_with_four_devices():
    run_on_four_devices(__file__)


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
    monkeypatch.setattr(choose, "pays", lambda *_: True)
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
@pytest.mark.parametrize("backend", ["cpu", "xla"])
def test_a_pad_that_crops_keeps_its_place_on_a_mesh(backend):
    def shifted(x):
        return lax.pad(x, 0.0, [(1, -1, 0), (0, 0, 0)]) * 2

    fused, x = fuse(shifted, backend=backend), put(X, P("a"), AxisType.Explicit)
    assert jax.typeof(fused(x)) == jax.typeof(x)
    np.testing.assert_array_equal(fused(x), shifted(X))
    per_shard = jax.shard_map(fused, mesh=mesh_of(AxisType.Explicit), out_specs=P("a"))
    np.testing.assert_array_equal(per_shard(x), np.vstack([*map(shifted, np.split(X, 2))]))
