"""A dynamic slice of a dynamic slice. Before JAX 0.12.1, XLA merges them without clamping."""

import itertools
import re

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from fusedsl import FusionWarning, compiler, fuse
from tests.helpers.checking import assert_same_bits, op_by_op


def rows(x, start, count=4):
    return lax.dynamic_slice_in_dim(x, start, count, allow_negative_indices=False)


def gathered(x, start):
    numbers = lax.GatherDimensionNumbers((0, 1), (), (0,))
    return lax.gather(x, start[None], numbers, (4, 4), mode="clip")


def put_back(x, a, i):
    box = lax.dynamic_update_slice_in_dim(rows(x, a), -x[:2], i, 0)
    return lax.dynamic_update_slice_in_dim(x, box, a, 0, allow_negative_indices=False)


NESTED = {
    "slice": lambda x, a, i: rows(rows(x, a), i, 2),
    "index": lambda x, a, i: rows(x, a)[i],
    "take": lambda x, a, i: jnp.take(rows(x, a), i, 0, mode="clip"),
    "fill": lambda x, a, i: jnp.take(rows(x, a), i, 0, fill_value=-1),
    "set": lambda x, a, i: rows(x, a).at[i].set(-1),
    "add": lambda x, a, i: rows(x, a).at[i].add(-1),
    "of a gather": lambda x, a, i: rows(gathered(x, a), i, 2),
    "of a roll": lambda x, a, i: rows(jnp.roll(x, a, 0), 2 * i),
    "through views": lambda x, a, i: rows((rows(x, a).T * 1).T, i, 2),
    "put back": put_back,
}


def assert_right_for_any_starts(fused, fn):
    x = jnp.arange(40.0).reshape(10, 4)
    for starts in itertools.product([2, 9], [1, 3, 5, -9]):
        args = x, *map(jnp.array, starts)
        assert_same_bits(fused(*args), op_by_op(fn, *args))


@pytest.mark.parametrize("options", [{}, {"strict": True}], ids=["by XLA", "in a kernel"])
@pytest.mark.parametrize("name", NESTED)
def test_each_start_is_clamped_to_its_own_array(name, options):
    assert_right_for_any_starts(fuse(NESTED[name], **options), NESTED[name])


def test_the_first_slice_may_be_the_callers():
    second = fuse(lambda y, i: rows(y, i, 2))
    assert_right_for_any_starts(jax.jit(lambda x, a, i: second(rows(x, a), i)), NESTED["slice"])


@pytest.mark.parametrize("name", ["slice", "take"])
def test_slices_stay_apart_after_an_internal_error(name, monkeypatch, all_in_kernels):
    monkeypatch.setattr(compiler, "optimize", lambda *_: 1 / 0)
    with pytest.warns(FusionWarning):
        assert_right_for_any_starts(fuse(lambda *args: NESTED[name](*args)), NESTED[name])


def test_a_loop_stores_no_broadcast_of_which_it_reads_one_row():
    def total(row):
        return lax.fori_loop(0, 9, lambda i, c: c + jnp.broadcast_to(row, (4096, 256))[i], row)

    compiled = jax.jit(fuse(total)).lower(jnp.ones(256)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4096


def test_a_loop_still_updates_its_array_in_place():
    def fill(table):
        return lax.fori_loop(1, 512, lambda i, t: t.at[i].set(t[i - 1] + 1), table)

    table = jnp.zeros((512, 256))
    compiled = jax.jit(fuse(fill), donate_argnums=0).lower(table).compile()
    assert not re.search(r"f32\[512,256\]\S* copy\(", compiled.as_text())
