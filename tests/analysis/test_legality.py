"""The segmenter, `compute_at` and `MapFusion` ask one function whether nests may share a loop."""

import pytest

from fusedsl import Fusion, FusionError, FusionGuard, MapFusion, ops
from fusedsl.analysis import legality, relations
from fusedsl.analysis.inlining import inline_producers
from fusedsl.errors import Refusal
from fusedsl.ir.index import ALWAYS, Index, Var
from fusedsl.ir.nodes import OverwriteOp
from fusedsl.ir.tensor import define
from fusedsl.ir.views import Update
from fusedsl.kernel.lowering.compute_at import build_nests
from fusedsl.schedule.methods import nests_of
from fusedsl.segment.segment import Segment
from tests.helpers.checking import random

# Consumers of the sums of six rows, and whether the two may share the loop over those.
CONSUMERS = {
    "in step": (lambda m, p: p * 3, True),
    "flipped twice": (lambda m, p: m.flip(m.flip(p, 0) + 1, 0), True),
    "flipped": (lambda m, p: m.flip(p, 0) + 1, False),
    "rotated": (lambda m, p: m.concatenate([p[1:], p[:1]], 0) + p, False),
}


def pair(consume):
    with FusionGuard(Fusion()) as fusion:
        producer = ops.sum(fusion.input((6, 10), "int32"), axis=1)
        fusion.output(consumer := consume(ops, producer))
    return fusion, producer, consumer


def segmenter_shares(fusion, producer, consumer):
    bodies = [inline_producers(x, {*fusion.inputs, producer}) for x in (producer, consumer)]
    segment = Segment(bodies, [consumer])
    return set(segment.kept_by(bodies[0])) <= set(segment.independent)


def compute_at_shares(fusion, producer, consumer):
    producer.compute_at(consumer, 1)
    try:
        nests = build_nests(fusion, nests_of(fusion))
    except FusionError as error:
        assert "cannot share" in str(error)
        return False
    return nests[0].window is None


def map_fusion_shares(fusion, producer, consumer):
    return MapFusion(producer, consumer, only_consumer_into_producer=True).can_be_applied()


def answers(consume):
    return [ask(*pair(consume)) for ask in (segmenter_shares, compute_at_shares, map_fusion_shares)]


@pytest.mark.parametrize("name", CONSUMERS)
def test_all_three_agree_without_asking_isl(monkeypatch, name):
    monkeypatch.setattr(relations, "_is_subset", lambda *_: pytest.fail("isl was asked"))
    consume, is_legal = CONSUMERS[name]
    assert answers(consume) == [is_legal] * 3


@pytest.mark.parametrize(
    ("part", "verdict"), [("_is_same_iteration", False), ("hazard_between", Refusal("planted"))]
)
def test_all_three_follow_the_one_test(monkeypatch, part, verdict):
    monkeypatch.setattr(legality, part, lambda *_: verdict)
    assert answers(CONSUMERS["in step"][0]) == [False] * 3


def test_a_loop_that_carries_the_reduction_is_refused(cpu):
    with FusionGuard(Fusion()) as fusion:
        x = fusion.input((6, 10), "int32")
        sums = ops.sum(x, axis=1)
        fusion.output(sums, centred := x - ops.expand_dims(sums, 1))
    sums.compute_at(centred, 2)
    with pytest.raises(FusionError, match="loop 1 carries the producer's reduction"):
        cpu.fuse(fusion)(random((6, 10), "int32"))


def test_a_schedule_may_not_read_what_it_overwrites():
    with FusionGuard(Fusion()) as fusion:
        x, start = fusion.input((8,), "int32"), ops.zeros((), "int32")
        fusion.output(define(OverwriteOp((x, ops.flip(x[:4], 0), start), Update(())))[0])
    with pytest.raises(FusionError, match="write after read"):
        build_nests(fusion, nests_of(fusion))


def test_isl_settles_what_no_plain_counterexample_does():
    i, j = (Index.of(Var(name, 8)) for name in "ij")
    halves = i // 2 + (i + 1) // 2
    assert halves != i and legality._is_same_iteration(halves, i, ALWAYS)
    assert not legality._is_same_iteration((i + j) // 14, Index(), ALWAYS)
