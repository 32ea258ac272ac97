"""Axes through views: what the map says, that it is true, and what the passes gain by it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from fusedsl import Fusion, FusionGuard, ops
from fusedsl.analysis.axis_map import axis_map, rearrangement
from fusedsl.ir import views
from fusedsl.ops.views import view
from fusedsl.passes.simplify import simplify
from fusedsl.passes.spaces import Space
from fusedsl.sharding.shard import _resize_view
from tests.helpers.checking import random

X, SCALAR = (6, 8), ()
ROWS = lax.GatherDimensionNumbers((1,), (0,), (0,))
IN_EACH_ROW = lax.GatherDimensionNumbers((), (1,), (1,), (0,), (0,))
# A view, the shapes of its operands, and its map.
CASES = {
    "copy": (views.Copy(), [X], [{0: 0, 1: 1}]),
    "transpose": (views.Transpose((1, 0)), [X], [{0: 1, 1: 0}]),
    "broadcast": (views.Broadcast((4, 6, 8), (1, 2)), [(6, 1)], [{0: 1}]),
    "unit axes": (views.Reshape((1, 6, 1, 8)), [X], [{0: 1, 1: 3}]),
    "split": (views.Reshape((6, 2, 4)), [X], [{0: 0}]),
    "merge": (views.Reshape((24, 2)), [(6, 4, 2)], [{2: 1}]),
    "regrouped": (views.Reshape((8, 6)), [X], [{}]),
    "shifted": (views.Slice((1, 0), X, (1, 1)), [X], [{1: 1}]),
    "cut short": (views.Slice((0, 0), (6, 4), (1, 1)), [X], [{0: 0}]),
    "flip": (views.Flip((1,)), [X], [{0: 0}]),
    "pad": (views.Pad(((0, 0, 0), (0, 2, 0))), [X, SCALAR], [{0: 0}, {}]),
    "pad that shifts": (views.Pad(((1, -1, 0), (0, 0, 0))), [X, SCALAR], [{1: 1}, {}]),
    "concatenate": (views.Concatenate(0), [X, X], [{1: 1}, {1: 1}]),
    "window": (views.Window((1, 3), (1, 1), (1, 1)), [X], [{0: 0}]),
    "whole window": (views.Window((2, 8), (2, 1), (1, 1)), [X], [{1: 3}]),
    "dynamic slice": (views.DynamicSlice((), (2, 8)), [X, SCALAR, SCALAR], [{1: 1}, {}, {}]),
    "batched slice": (views.DynamicSlice((0,), (6, 3)), [X, (6,), (6,)], [{0: 0}] * 3),
    "update": (views.Update(()), [X, (2, 8), SCALAR, SCALAR], [{1: 1}, {1: 1}, {}, {}]),
    "lookup": (views.Gather(ROWS, (1, 8)), [X, (4, 1)], [{1: 1}, {0: 0}]),
    "partial lookup": (views.Gather(ROWS, (1, 4)), [X, (4, 1)], [{}, {0: 0}]),
    "pick": (views.Gather(IN_EACH_ROW, (1, 1)), [X, (6, 1)], [{0: 0}, {0: 0}]),
}


def expr_of(kind, shapes):
    with FusionGuard(Fusion()) as fusion:
        return view(kind, *(fusion.input(shape, "int32") for shape in shapes)).definition


@pytest.mark.parametrize("name", CASES)
def test_half_of_a_mapped_axis_gives_half_of_the_result(name):
    kind, shapes, expected = CASES[name]
    assert axis_map(expr_of(kind, shapes)) == expected
    rng = np.random.default_rng(0)
    operands = [rng.integers(-1, 9, shape, "int32") for shape in shapes]
    whole = np.asarray(kind.evaluate(*operands))
    for cut in {axis for axes in expected for axis in axes.values()}:
        halves = list(operands)
        for number, axes in enumerate(expected):
            for axis in (axis for axis in axes if axes[axis] == cut):
                halves[number] = np.split(operands[number], 2, axis)[1]
        wanted = np.split(whole, 2, cut)[1]
        on_half = _resize_view(kind, halves[0].shape, wanted.shape)
        np.testing.assert_array_equal(on_half.evaluate(*halves), wanted)


def test_only_some_views_are_rearrangements():
    found = {
        name
        for name, (kind, shapes, _) in CASES.items()
        if rearrangement(kind, tuple(shapes)) is not None
    }
    assert found == {"copy", "transpose", "broadcast", "unit axes"}
    assert rearrangement(views.Pad(((1, 1, 0),)), ((1,), SCALAR)) is None


def test_unknown_and_empty_extents():
    with FusionGuard(Fusion()) as fusion:
        x = fusion.input((None, None, 8), "float32")
        m, n, _ = x.shape
        assert axis_map(ops.reshape(x, (m, n, 2, 4)).definition) == [{0: 0, 1: 1}]
        assert axis_map(ops.reshape(x, (n, m, 8)).definition) == [{2: 2}]
        assert axis_map(ops.flip(x, 1).definition) == [{0: 0, 2: 2}]
    assert axis_map(expr_of(views.Reshape((4, 0)), [(0, 4)])) == [{}]


def test_transforms_spread_through_a_reshape_and_a_slice(cpu):
    with FusionGuard(Fusion()) as fusion:
        x = fusion.input((None, 12), "int32")
        squares = (x * x).stage()
        fusion.output(out := ops.reshape(squares[:, 2:], (x.shape[0], 2, 5)) + 1)
    out.split(0, 4).parallelize(0, "grid").spread_transforms()
    assert ("split", squares.name, 0, 4, True) in fusion.schedule
    squares.compute_at(out, 2)
    x = random((10, 12), "int32")
    assert cpu.schedulers(fusion, x) == ["by hand"]
    np.testing.assert_array_equal(cpu.fuse(fusion)(x), (x * x)[:, 2:].reshape(10, 2, 5) + 1)


def test_a_merge_with_a_unit_axis_spreads_through_a_transpose():
    with FusionGuard(Fusion()) as fusion:
        squares = (fusion.input((1, 8), "int32") * 2).stage()
        fusion.output(out := squares.T + 1)
    out.merge(0).spread_transforms()
    assert ("merge", squares.name, 0) in fusion.schedule


def test_a_view_that_takes_everything_is_simplified_away(cpu):
    with FusionGuard(Fusion()) as fusion:
        x, start = fusion.input(X, "int32"), fusion.input((), "int32")
        fusion.output(view(views.DynamicSlice((), X), x, start, start) * x)
    assert [expr.label for expr in simplify(fusion).exprs()] == ["mul"]
    x = random(X, "int32")
    np.testing.assert_array_equal(cpu.fuse(fusion)(x, np.int32(3)), x * x)


def test_a_reduction_sees_through_windows_that_do_not_overlap():
    def layout_behind(stride):
        with FusionGuard(Fusion()) as fusion:
            x = fusion.input((12,), "float32")
            total = ops.sum(view(views.Window((4,), (stride,), (1,)), x), axis=1).definition
        placed = Space.explore(total, lambda space: space.place(total.inputs[0], space.layout))
        return placed.layout if placed.tensor is x else None

    assert layout_behind(stride=4) == ((0, 1),) and layout_behind(stride=2) is None


def test_an_online_softmax_over_pooling_windows(cpu, small_machine):
    def pooled(x):
        window = (1, x.shape[1] // 2)
        peak = lax.reduce_window(x, -jnp.inf, lax.max, window, window, "VALID")
        terms = jnp.exp(x - jnp.repeat(peak, window[1], 1))
        return jnp.log(lax.reduce_window(terms, 0.0, lax.add, window, window, "VALID")) + peak

    def plain(x):
        return jax.nn.logsumexp(x.reshape(3, 2, -1), -1)

    x = 3 * random((3, 2 * 4133))
    np.testing.assert_allclose(cpu.fuse(pooled)(x), plain(x), rtol=1e-6)
    assert cpu.schedulers(pooled, x) == ["inner_reduction"]  # and no second pass over the row
