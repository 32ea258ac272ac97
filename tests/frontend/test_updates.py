"""Static and dynamic updates, dynamic slices and gathers, forward and backward."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from fusedsl import explain
from tests.helpers.checking import assert_same_bits, op_by_op, random, shaped
from tests.helpers.data_movement import check_left_to_xla, check_with_gradients, each, whole_numbers

pytestmark = pytest.mark.usefixtures("small_machine")

X = whole_numbers((21, 70))
LOWEST, HIGHEST = np.iinfo(np.int32).min, np.iinfo(np.int32).max

PLACES = {
    "box": np.s_[1:-1, 3:-2],
    "strided": np.s_[1::3, 2:60:7],
    "reversed": np.s_[::-1, 50:3:-2],
    "row": np.s_[4],
    "strided column": np.s_[::2, -1],
    "element": np.s_[-2, 5],
    "new axis": np.s_[None, 2:5, ..., None],
    "nothing": np.s_[5:5],
}


@pytest.mark.sweep("cpu-box", "cpu-strided", "cpu-reversed", "cpu-element")
@each("place", PLACES, ["box", "reversed"])
def test_static_updates(backend, place):
    def fn(x, new):
        at = x.at[PLACES[place]]
        return at.set(new), at.add(new), at.subtract(new), at.mul(new), at.min(new), at.max(new)

    x = random(X.shape, "int32")
    backend.check_exact(fn, x, random(x[PLACES[place]].shape, "int32", seed=1))


@each("place", ["box", "reversed"], ["strided column"])
def test_gradients_of_static_updates(backend, place):
    def fn(x, new):
        at = (x * 2).at[PLACES[place]]
        return at.set(new), at.add(new), at.mul(new)

    check_with_gradients(backend, fn, X, whole_numbers(X[PLACES[place]].shape, seed=1))


@each("place", ["box", "strided"], [])
def test_an_update_leaves_the_bits_of_other_elements(backend, place):
    def fn(x):
        at = x.at[PLACES[place]]
        return at.add(1.0), at.mul(-2.0), at.min(np.nan), at.max(0.5)

    backend.check_exact(fn, np.resize(np.float32([-0.0, np.inf, np.nan, 0.0, -3.0]), X.shape))


def test_updates_of_booleans(backend):
    def fn(x, new):
        at = x.at[1::2, :9]
        return at.set(new), at.min(new), at.max(new)

    backend.check_exact(fn, random(X.shape, "bool"), random((10, 9), "bool"))


def test_an_update_at_indices_counted_out(backend):
    backend.check_exact(lambda x: x.at[jnp.arange(3, 20, 2)].add(x[:9]), X)


def test_a_strided_update_is_fused_without_strict(cpu):
    def fn(x):
        return jnp.tanh(jnp.tanh(x).at[::2, 1:].mul(2.0))  # too large to count as a window

    report = explain(cpu.fuse(fn, strict=False), shaped((512, 512)))
    assert len(report.kernels) == 1 and not report.fallbacks, report


def test_a_static_update_out_of_range_is_dropped(backend):
    backend.check_exact(lambda x: (x.at[21].set(0.0), x.at[3, -71].add(1.0)), X)


STARTS = np.int32([(3, 5), (-1, -20), (19, 69), (-99, 999), (LOWEST, HIGHEST)])


def box(x, start):
    return lax.dynamic_slice(x * 2, start, (4, 19))


def with_box(x, start):
    return lax.dynamic_update_slice(x, x[:4, :19] * 3, start)


def at_row(x, start):
    at = x.at[start[0]]
    return x[:, start[1]], at.set(1.0), at.add(x[0], mode="clip"), x.at[*start].mul(2.0)


@pytest.mark.parametrize("fn", [box, with_box, at_row])
def test_dynamic_starts_in_and_out_of_range(backend, fn):
    fused = backend.fuse(fn)
    for start in STARTS:
        assert_same_bits(fused(X, start), op_by_op(fn, X, start))


@pytest.mark.parametrize("fn", [box, with_box])
def test_gradients_at_a_dynamic_start(backend, fn):
    check_with_gradients(backend, fn, X, np.int32([19, 5]))


@pytest.mark.sweep("cpu-(0, 0)")
@each("axes", [(0, 0), (1, 0), (None, 0)], [(0, 0)])
def test_dynamic_starts_under_vmap(backend, axes):
    def fn(x, start):
        return box(x, start), with_box(x, start), at_row(x, start)

    shape = {0: (5, 21, 70), 1: (21, 5, 70), None: (21, 70)}[axes[0]]
    backend.check_exact(jax.vmap(fn, axes), whole_numbers(shape), STARTS)


def test_gradients_of_dynamic_slices_under_vmap(backend):
    check_with_gradients(backend, jax.vmap(box), whole_numbers((5, 21, 70)), STARTS)


@each("dtype", ["int8", "uint32", "int64"], ["uint32"])
def test_indices_of_other_types(backend, x64, dtype):
    def fn(x, at):
        rows = lax.dynamic_slice_in_dim(x, at[0], 3), lax.dynamic_slice_in_dim(x, at[1], 3)
        return rows, x.at[at].get(mode="clip"), x.at[at].get(mode="fill"), x.at[at[1]].set(0.0)

    limits = np.iinfo(dtype)
    at = np.array([limits.min, limits.max, 0, 100, limits.max // 2 + 3], dtype)
    backend.check_exact(fn, whole_numbers((120, 3)), at)


ROWS = np.int32([[0, 20, 21, -1, -21, -22, 7], [7, 7, HIGHEST, LOWEST, 3, 99, 1]])


@each("mode", ["clip", "fill", "promise_in_bounds"], ["fill"])
def test_gathers(backend, mode):
    def fn(x, rows):
        places = rows, np.s_[:, rows], (rows, rows[::-1] * 3), np.s_[rows[0], 3:40]
        return [(x + 1).at[place].get(mode=mode) for place in places]

    backend.check_exact(fn, X, ROWS % 21 if mode == "promise_in_bounds" else ROWS)


def test_gathers_as_numpy_spells_them(cpu):
    def fn(x, rows):
        along = jnp.take_along_axis(x, rows.reshape(1, -1).repeat(21, 0), axis=1)
        return x[rows], jnp.take(x, rows, mode="wrap"), jnp.take(x, rows, 0, fill_value=-1), along

    cpu.check_exact(fn, X.astype(np.int32), ROWS)


def test_a_gather_of_a_gather_feeds_a_reduction(backend):
    def fn(x, rows):
        return x[x[rows, 0] % 21].sum(1)

    assert len(backend.schedulers(fn, X.astype(np.int32), ROWS)) == 1
    backend.check_exact(fn, X.astype(np.int32), ROWS)


@each("mode", ["clip", "fill"], ["fill"])
def test_gradient_of_one_element_a_row(backend, mode):
    def fn(x, columns):
        return jnp.take_along_axis(x, columns[:, None], axis=1, mode=mode)

    check_with_gradients(backend, fn, X[:14], ROWS.ravel())


LEFT_TO_XLA = {
    "indices from data": ("may collide", lambda x: x.at[ROWS[0] + x[0, 0].astype(int)].add(1.0)),
    "a repeated index": ("may collide", lambda x: x.at[jnp.arange(8) // 2].add(1.0)),
    "partly outside": ("out of range", lambda x: x.at[jnp.arange(15, 25)].add(1.0)),
    "a function": ("function of the user's", lambda x: x.at[2:5].apply(jnp.negative)),
    "the identity": ("function of the user's", lambda x: x.at[2:5].apply(lambda old: old)),
    "a constant": ("function of the user's", lambda x: x.at[2:5].apply(lambda _: 7.0)),
}


@pytest.mark.parametrize(("reason", "fn"), LEFT_TO_XLA.values(), ids=LEFT_TO_XLA)
def test_what_stays_with_xla_says_why(cpu, reason, fn):
    check_left_to_xla(cpu, reason, fn, X)
