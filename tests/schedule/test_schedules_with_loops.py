"""Schedules by hand for Fusions with loops: around a loop, and on its results."""

import re

import jax
import numpy as np
import pytest

from fusedsl import Fusion, FusionError, MapFusion, explain, fuse
from tests.helpers.built_fusions import built, in_jax
from tests.helpers.checking import assert_same_bits, random

X = random((5, 37, 3), "int32")  # time, and two independent axes


def smoothing(np_, x):
    before = x * x + 1
    last, history = np_.scan(
        lambda h, row: (3 * h + row, h - row), np_.zeros(x.shape[1:], int), before
    )
    return before, last, history, (history * 2 + before).sum(2)


def with_a_total(np_, x):
    """The total is a sum over the independent axes, of which each program has a share."""
    (last, total), _ = np_.scan(
        lambda s, row: ((s[0] * row + 1, s[1] + s[0].sum()), None), (x[0], 0), x
    )
    return last, total * 2


def halving(np_, x):
    return np_.fori_loop(0, x[0, 0, 0] % 5 + 2, lambda i, y: y // 2 + i, x[1])


def mixing(np_, x):
    return np_.scan(lambda h, row: (h[::-1] + row, None), x[0], x)[0]


def cut(tensor, axis, *parts):
    """Split `axis` into a grid loop around these loops, each an extent and a kind."""
    for extent, _ in reversed(parts):
        tensor.split(axis, extent)
    for at, kind in enumerate(["grid", *(kind for _, kind in parts)], axis):
        tensor.parallelize(at, kind)


def kernels_after_check(cpu, fusion, build, x=X):
    function = cpu.fuse(Fusion.from_json(fusion.to_json()))
    assert_same_bits(jax.tree.leaves(function(x)), in_jax(build)(x))
    return explain(function, x).kernels


def test_steps_before_and_after_a_loop(cpu):
    fusion = built(smoothing, X, symbolic=True)
    before, _, _, after = fusion.outputs
    cut(before.merge(1), 1, (8, "vectorize"))
    before.reorder([1, 0, 2])
    cut(after.reorder([1, 0, 2]), 0, (4, "serial"))
    kernels = kernels_after_check(cpu, fusion, smoothing)
    assert [x.scheduler[:4] for x in kernels] == ["by h", "loop", "by h"]


@pytest.mark.parametrize(
    ("parts", "words"),
    [
        ([(8, "vectorize")], "8 in the lanes"),
        ([(3, "unroll"), (4, "vectorize")], "12 in the lanes"),
        ([(64, "vectorize")], "37 in the lanes"),
        ([(2, "unroll"), (1, "vectorize")], "2 in the lanes"),
        ([(5, "serial")], "5 to a program"),
        ([], "1 to a program"),
    ],
)
@pytest.mark.parametrize("build", [smoothing, with_a_total, halving])
def test_steps_on_a_result_cut_the_independent_axis(cpu, build, parts, words):
    fusion = built(build, X, symbolic=True)
    cut(fusion.outputs[build is smoothing], 0, *parts)
    [loop] = [x for x in kernels_after_check(cpu, fusion, build) if x.scheduler == "by hand"]
    assert f"37 independent systems, {words}" in loop.note and "'grid'" in loop.schedule


@pytest.mark.parametrize("shape", [(5, 37, 3), (1, 1, 3), (2, 9, 1), (0, 9, 3)])
def test_two_axes_of_a_stack(cpu, shape):
    fusion = built(smoothing, X, symbolic=True)
    cut(fusion.outputs[2], 2)
    cut(fusion.outputs[2], 1, (16, "vectorize"))
    kernels_after_check(cpu, fusion, smoothing, random(shape, "int32"))


def test_equal_loops_that_are_cut_differently_have_their_own_kernels(cpu):
    def twice(np_, x):
        return [np_.scan(lambda h, row: (h * row, None), x[0], x)[0] for _ in range(3)]

    fusion = built(twice, X)
    for result, lanes in zip(fusion.outputs, (4, 8), strict=False):
        cut(result, 0, (lanes, "vectorize"))
    notes = sorted(x.note for x in kernels_after_check(cpu, fusion, twice))
    assert len(set(notes)) == 3


def test_spreading_from_a_result_and_fusing_maps_around_a_loop(cpu):
    fusion = built(smoothing, X)
    before, last, history, after = fusion.outputs
    assert "kernel of its own" in MapFusion(history, after).reason
    MapFusion(after.definition.inputs[0], after).apply()
    cut(last, 0, (8, "vectorize"))
    cut(before.reorder([1, 0, 2]), 0)
    before.spread_transforms()
    assert {x.scheduler for x in kernels_after_check(cpu, fusion, smoothing)} == {"by hand"}


def test_a_gradient_and_a_gpu_are_scheduled_automatically(cpu):
    x = np.float32(X % 3)

    def build(np_, x):
        return np_.scan(lambda h, row: (h * row + 1, None), x[0], x * 2)[0]

    fusion = built(build, x)
    cut(fusion.outputs[0], 0, (8, "vectorize"))
    ours, wanted = (
        jax.grad(lambda x, f=f: jax.tree.leaves(f(x))[0].sum())(x)
        for f in (cpu.fuse(fusion), in_jax(build))
    )
    assert_same_bits(ours, wanted)
    on_gpu = explain(fuse(fusion, strict=True), x).on("mosaic").kernels
    assert any("only a CPU takes a schedule with loops" in kernel.note for kernel in on_gpu)


@pytest.mark.parametrize("is_scheduled", [False, True])
def test_an_alias_around_a_loop(is_scheduled):
    def build(np_, x):
        return x + np_.scan(lambda h, row: (h * row, None), x[0], x)[0]

    fusion = built(build, X)
    fusion.alias(fusion.outputs[0], fusion.inputs[0])
    if is_scheduled:
        cut(fusion.outputs[0], 0)
    function = fuse(fusion, backend="cpu", strict=True)
    assert_same_bits([function(X)], in_jax(build)(X))
    assert sum(kernel.in_place for kernel in explain(function, X).kernels) == 1


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda a, last, ys, b: ys.split(0, 2), "is the scan's time, which is sequential"),
        (lambda a, last, ys, b: ys.parallelize(-3, "grid"), "is the scan's time"),
        (lambda a, last, ys, b: ys.merge(1), "a result of a scan takes only split and parallelize"),
        (lambda a, last, ys, b: ys.compute_at(b, 1), "takes only split and parallelize"),
        (lambda a, last, ys, b: a.compute_at(ys, 1), "is made by a loop or a branch"),
    ],
)
def test_a_step_that_a_loop_cannot_take_is_refused_at_once(step, message):
    fusion = built(smoothing, X)
    with pytest.raises(FusionError, match=re.escape(message)):
        step(*fusion.outputs)
    assert not fusion.schedule


@pytest.mark.parametrize(
    ("build", "steps", "message"),
    [
        (mixing, lambda h: cut(h, 0), "its elements depend on one another"),
        (halving, lambda h: h.split(0, 8), "takes a grid loop"),
        (halving, lambda h: cut(h, 0, (6, "vectorize")), "a power of two"),
        (halving, lambda h: cut(h, 0, (32, "unroll"), (2, "vectorize")), "at most 16 times"),
        (halving, lambda h: [cut(h, n, (2, "vectorize")) for n in (1, 0)], "only one axis"),
        (smoothing, lambda a, h, ys, b: (cut(h, 0), cut(ys, 1, (2, "serial"))), "cut otherwise"),
        (smoothing, lambda a, h, ys, b: a.compute_with(b, 1), "from before and after a loop"),
    ],
)
def test_what_depends_on_the_shapes_is_refused_at_the_call(build, steps, message):
    fusion = built(build, X)
    steps(*fusion.outputs)
    with pytest.raises(FusionError, match=re.escape(message)):
        fuse(fusion, backend="cpu")(X)


@pytest.mark.parametrize("method", ["segment", "scheduled"])
def test_a_loop_has_no_segments_or_automatic_steps(method):
    with pytest.raises(FusionError, match="has a scan, whose kernel is no segment"):
        getattr(built(smoothing, X), method)(backend="cpu")
