"""Loops and branches that are built by hand, against those of `jax.lax`."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fusedsl import Fusion, FusionError, FusionGuard, fuse, ops
from fusedsl.api.fusions import as_function
from fusedsl.ir.verifier import verify
from tests.helpers.built_fusions import built, in_jax, labels, loops
from tests.helpers.checking import assert_same_bits, small_integers

X = small_integers(5, 3)  # so that every sum and product is exact


def recurrence(np_, x, reverse=False):
    gain = x.sum(0)
    return np_.scan(lambda h, row: (h * 0.5 + gain * row, h * row), gain, x, reverse=reverse)


def on_trees(np_, x):
    def step(state, rows):
        a, b = state["pair"]
        return {"pair": (b, a + rows[0]), "none": None}, {"y": rows[1] * b, "constant": 2.0}

    return np_.scan(step, {"pair": (x[0], x[1]), "none": None}, (x, x[::-1]))


def nested_scans(np_, x):
    def outer(h, row):
        return np_.scan(lambda g, v: (g + v * x[0] + h, g.sum() + x.shape[1] // 2), h, row)

    return np_.scan(outer, x[1], x)


def by_slices(np_, x):
    def step(i, y):
        row = np_.dynamic_slice(y, [i - 1, 0], [1, x.shape[1]])
        return np_.dynamic_update_slice(y, row * 2 + 1, [i, 0])

    return np_.fori_loop(1, x.shape[0], step, x)


PROGRAMS = {
    "scan": recurrence,
    "reversed": lambda np_, x: recurrence(np_, x, reverse=True),
    "one step": lambda np_, x: recurrence(np_, x[:1]),
    "no step": lambda np_, x: recurrence(np_, x[:0]),
    "trees": on_trees,
    "nested": nested_scans,
    "length": lambda np_, x: np_.scan(lambda h, _: (h + x, h[::2]), x, length=x.shape[1] + 1),
    "no carry": lambda np_, x: np_.scan(lambda _, row: (None, (row, x, row)), None, x, unroll=2),
    "numbers": lambda np_, x: np_.scan(
        lambda s, v: ((s[1], s[1] + v, 7), s[0]), (0.0, 0, 1), x[:, 0]
    ),
    "fori_loop": by_slices,
    "empty range": lambda np_, x: np_.fori_loop(4, 2, lambda i, y: y + i, x) + 1,
    "cond": lambda np_, x: [
        np_.cond(test, lambda a, b: (a * b, a), lambda a, b: (a + x, x * x), x, 2.0)
        for test in (x[0, 0], x[0, 0] > 9, True)
    ],
    "switch": lambda np_, x: [
        np_.switch(x[0, 0].astype("int8") + n, [np_.abs, np_.square, np_.negative], x)
        for n in (-9, 1 - int(X[0, 0]), 9)
    ],
}
WITHOUT_GRADIENT = {
    "while": lambda np_, x: np_.while_loop(
        lambda s: s[0].sum() < 900, lambda s: (s[0] * 2 + x.shape[0], s[1] + 1), (abs(x), 0)
    ),
    "false at once": lambda np_, x: np_.while_loop(lambda y: False, lambda y: y + 1, x) + 1,
    "bound from data": lambda np_, x: np_.fori_loop(-2, np_.argmax(x[0]), lambda i, y: y + i, x),
    "all": lambda np_, x: loops(np_, x.astype("int32"), 50),
}
ALL = PROGRAMS | WITHOUT_GRADIENT


def fused(build, *args, symbolic=True):
    function = fuse(built(build, *args, symbolic=symbolic), strict=True)
    return lambda *arrays: jax.tree.leaves(function(*arrays))


def assert_equal(actual, expected):
    """Compare exact results, whose zeros a sum may give either sign."""
    assert_same_bits(*jax.tree.map(lambda x: np.asarray(x) + x.dtype.type(0), (actual, expected)))


@pytest.mark.parametrize("name", ALL)
def test_it_computes_what_jax_does(name):
    assert_equal(fused(ALL[name], X)(X), in_jax(ALL[name])(jnp.asarray(X)))


@pytest.mark.parametrize("name", ALL)
def test_symbolic_extents_give_the_types_of_known_ones(name):
    known, symbolic = built(ALL[name], X), built(ALL[name], X, symbolic=True)
    verify(known)
    assert [x.shape for x in jax.tree.leaves(jax.eval_shape(as_function(symbolic), X))] == [
        x.shape for x in known.outputs
    ]
    loaded = Fusion.from_json(symbolic.to_json())
    assert loaded == symbolic == symbolic.copy() != known and str(loaded) == str(symbolic)
    assert loaded.fingerprint() == symbolic.fingerprint() != known.fingerprint()


@pytest.mark.parametrize("name", ["reversed", "no step", "nested", "fori_loop", "cond"])
def test_gradients(name):
    def gradient(function):
        return jax.grad(lambda x: sum(y.sum() for y in function(x)))(X)

    assert_equal(gradient(fused(ALL[name], X)), gradient(in_jax(ALL[name])))


@pytest.mark.parametrize("name", ["scan", "switch", "while", "all"])
def test_under_vmap(name):
    batch = small_integers(3, 5, 3, seed=1)
    assert_equal(jax.vmap(fused(ALL[name], X))(batch), jax.vmap(in_jax(ALL[name]))(batch))


@pytest.mark.parametrize("name", ["numbers", "all"])
def test_a_constant_can_start_a_carry_that_varies_under_shard_map(name):
    mesh = jax.sharding.Mesh(jax.devices()[:1], ["d"])
    on_shards = jax.vmap(fused(ALL[name], X))
    mapped = jax.shard_map(on_shards, mesh=mesh, in_specs=jax.P("d"), out_specs=jax.P("d"))
    assert_equal(jax.jit(mapped)(X[None]), jax.vmap(in_jax(ALL[name]))(X[None]))


def test_a_result_has_the_extents_of_the_fusion_around_the_body():
    with FusionGuard(Fusion()) as fusion:
        x, count = fusion.input((None, None), "float32"), fusion.scalar(int, "count")
        slope = fusion.scalar(float, "slope")
        _, ys = ops.scan(lambda h, row: (h, (row[::2], ops.arange(count + 1) * slope)), (), x)
        assert ys[0].shape == x[:, ::2].shape and ys[1].shape == (x.shape[0], count + 1)
        fusion.output(ys[1])
    function = fuse(fusion, strict=True)
    assert function(X, count=2, slope=0.5).tolist() == [[0, 0.5, 1]] * 5
    assert jax.grad(lambda slope: function(X[:1], 3, slope).sum())(1.0) == 6
    with pytest.raises(FusionError, match="count is not known at the call"):
        function(X, jnp.int32(2), 0.5)


def test_complex_carries_rows_and_closures():
    def rotate(np_, z):
        last, ys = np_.scan(lambda h, row: (h * row + z[0], h.conj()), z[1], z)
        return np_.cond(last.real.sum() > 0, lambda: ys * z, lambda: z), last

    z = (X + 1j * X[::-1]).astype(np.complex64)
    for ours, wanted in zip(fused(rotate, z)(z), in_jax(rotate)(z), strict=True):
        np.testing.assert_array_equal(ours, wanted, strict=True)


def test_a_number_takes_the_type_that_the_body_or_another_branch_gives():
    with FusionGuard(Fusion()) as fusion:
        x = fusion.input((4,), "bfloat16")
        total, _ = ops.scan(lambda total, v: ((total + v).astype(x.dtype), None), 0.0, x)
        assert total.dtype == ops.cond(x[0], lambda: 0, lambda: x[1]).dtype == x.dtype


def test_a_wide_index_is_clamped_before_it_is_narrowed(x64):
    def pick(np_, index):
        return np_.switch(index, [lambda: 1, lambda: 2, lambda: 3])

    for index in (np.int64(2**32), np.int64(-(2**32) + 1), np.uint32(2**31)):
        assert fused(pick, index)(index)[0] == (3 if index > 0 else 1)


def test_wide_types_in_a_body_need_x64():
    with jax.enable_x64(True):
        wide = built(
            lambda _, x: ops.cond(True, lambda: x.astype("float64").astype(x.dtype), lambda: x), X
        )
    with pytest.raises(FusionError, match="needs jax_enable_x64"):
        fuse(wide)(X)


def test_a_loop_is_one_expression_that_can_be_removed_or_rolled_back():
    fusion = built(lambda _, x: -x, X)
    [x], before, mark = fusion.inputs, fusion.to_json(), fusion.mark()
    with FusionGuard(fusion):
        last = ops.while_loop(lambda y: y.sum() < 9, lambda y: y + x, x)
        assert last.name == "T2" and [use.label for use in x.uses] == ["neg", "while"]
        fusion.output(last)
        assert labels(fusion) == ["neg", "while"]
        fusion.rollback(mark)
        assert fusion.to_json() == before
        fusion.remove(ops.scan(lambda h, row: (row, h), ops.sum(x, 0), x)[1])
    assert len(fusion.container) == 5
    verify(fusion)


def test_bodies_count_in_equality():
    def stepping(by):
        return built(lambda _, x: ops.fori_loop(0, 3, lambda _, y: y + by, x), X)

    assert stepping(1) == stepping(1) != stepping(2)
    assert stepping(1).fingerprint() != stepping(2).fingerprint()


def escaped(x):
    kept = []
    ops.scan(lambda h, row: (kept.append(h + row) or h, None), x[0], x)
    return ops.exp(kept[0])


def same(carry, _):
    return carry, None


MISTAKES = [
    (
        lambda x: ops.scan(lambda h, r: (h + r, None), 0.0, x),
        "float32[] and goes out as float32[3]",
    ),
    (lambda x: ops.while_loop(ops.any, lambda y: y > 0, x), "goes out as bool[5, 3]"),
    (lambda x: ops.scan(lambda h, r: ([h], r), x, x), "the carry comes in as PyTreeDef(*)"),
    (lambda x: ops.fori_loop(0, 2, lambda i, y: None, x), "fori_loop: the carry comes in as"),
    (lambda x: ops.scan(lambda h, r: h, x, x), "must return a pair"),
    (lambda x: ops.scan(same, x), "a tensor to scan over, or a length"),
    (lambda x: ops.scan(same, x, x, length=4), "the numbers of steps, [4, 5], must be equal"),
    (lambda x: ops.scan(same, x, length=-1), "negative"),
    (lambda x: ops.scan(same, x, x.sum()), "has no axis to scan over"),
    (lambda x: ops.scan(same, x, x, reverse=x), "reverse is True or False"),
    (lambda x: ops.scan(same, X, x), "pass arrays in through fusion.input"),
    (lambda x: ops.scan(same, [Fusion().input((), "int8")], x), "belongs to another Fusion"),
    (lambda x: ops.scan(x, x, x), "scan takes a function"),
    (lambda x: ops.while_loop(lambda y: y > 0, abs, x), "must be a bool with no axes, not bool["),
    (lambda x: ops.while_loop(ops.sum, abs, x), "must be a bool with no axes, not float32[]"),
    (lambda x: ops.fori_loop(0, 2.0, same, x), "a bound must be an integer"),
    (lambda x: ops.cond(x, abs, abs, x), "the predicate must be a number with no axes"),
    (lambda x: ops.cond(True, abs, ops.sum, x), "returns float32[], and another float32[5, 3]"),
    (lambda x: ops.cond(True, abs, lambda y: (y,), x), "one branch returns PyTreeDef((*,))"),
    (lambda x: ops.switch(0, [], x), "one function or more"),
    (lambda x: ops.switch(x.sum(), [abs], x), "the index must be an integer"),
    (lambda x: ops.cond(True, abs, lambda y: x.fusion.input((), "int8"), x), "one branch"),
    (lambda x: ops.cond(True, x.fusion.output, x.fusion.output, x), "the Fusion's outputs"),
    (lambda x: ops.cond(True, abs, lambda y: (-y).split(0, 2), x), "the Fusion's schedule"),
    (escaped, "exists only in the body of a scan that has ended"),
]


@pytest.mark.parametrize(("mistake", "message"), MISTAKES, ids=[x for _, x in MISTAKES])
def test_a_mistake_is_named_and_leaves_the_fusion_whole(mistake, message):
    fusion = built(lambda _, x: -x, X)
    before = fusion.copy()
    with FusionGuard(fusion), pytest.raises(FusionError, match=re.escape(message)):
        mistake(fusion.inputs[0])
    verify(fusion)
    assert fusion == before


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda _, x: ops.scan(same, x, (x, x.T))[0], "scan: T1: float32[3, 5] has no row for"),
        (lambda _, x: ops.scan(lambda h, row: (row, ()), x[:, 0], x)[0], "its carries go from"),
        (lambda _, x: ops.cond(True, ops.transpose, abs, x), "one branch gives (float32[5, 3])"),
        (lambda _, x: ops.cond(True, lambda y: y + y.T, abs, x), "the extents 3 and 5 must be"),
    ],
)
def test_extents_that_disagree_are_found_at_the_call(build, message):
    with pytest.raises(FusionError, match=rf"test_language_loops.py:\d+: .*{re.escape(message)}"):
        fused(build, X)(X)
