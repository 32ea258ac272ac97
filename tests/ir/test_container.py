"""What a Fusion owns, and copying, comparing, undoing, printing and cutting it."""

import asyncio
import copy
import os
import subprocess
import sys
import threading

import jax
import numpy as np
import pytest

from fusedsl import Fusion, FusionError, FusionGuard, explain, fuse, ops
from fusedsl.api.fusions import as_function
from fusedsl.frontend.specialize import specialize
from fusedsl.rewriting import verify
from tests.helpers.built_fusions import built, labels, softmax
from tests.helpers.checking import assert_keeps_promise, assert_same_bits, op_by_op, random

X = random((5, 19))


def run(fusion, *args):
    verify(fusion)
    return op_by_op(as_function(fusion), *args)


@pytest.mark.long("a sweep over many operations")
@pytest.mark.parametrize(
    "derive",
    [lambda f: f, Fusion.copy, lambda f: Fusion.from_json(f.to_json())],
    ids=["as written", "its copy", "its JSON"],
)
def test_softmax_and_its_gradient(derive):
    def gradient(fn):
        return jax.grad(lambda x: (fn(x) * x).sum())

    for x, strict in [(random((256, 1031)), False), (X, True), (random((3, 1)), True)]:
        fused = fuse(derive(softmax()), strict=strict)
        assert_keeps_promise(fused(x), jax.nn.softmax, x)
        assert_keeps_promise(gradient(fused)(x), gradient(jax.nn.softmax), x, scale=1.0)
        assert explain(fused, x).kernels and not explain(gradient(fused), x).fallbacks


def test_a_copy_is_equal_and_shares_nothing():
    fusion = softmax()
    fusion.alias(fusion.outputs[0], fusion.inputs[0])
    fusion.assume_positive(fusion.inputs[0].shape[1] - 1)
    fusion.data["notes"] = {"watched": [fusion.outputs[0]], fusion.inputs[0].shape[0]: "rows"}
    for other in (fusion.copy(), copy.copy(fusion), copy.deepcopy(fusion)):
        verify(other)
        assert other == fusion and hash(other) == hash(fusion) and str(other) == str(fusion)
        assert all(x.fusion is other and x not in fusion for x in other.container)
        assert other.data["notes"]["watched"][0] is other.outputs[0]
        assert other.data["notes"][other.inputs[0].shape[0]] == "rows"
        with FusionGuard(other):
            other.output(other.outputs[0] + 1)
        verify(other)
        assert other != fusion and len(fusion.outputs) == 1


def test_a_long_chain_copies():
    def chain(_, x):
        for _ in range(3000):
            x = -x
        return x

    fusion = built(chain, X)
    assert fusion.copy() == fusion == Fusion.from_json(fusion.to_json())


def test_equality_is_of_what_is_computed():
    def with_litter(np_, x):
        np_.exp(x) / x.shape[0]
        return x[1:] * 2

    def declared(declare):
        fusion = built(lambda _, x: -x, X, symbolic=True)
        declare(fusion, fusion.inputs[0], fusion.outputs[0])
        return fusion

    same = [built(build, X, symbolic=True) for build in (with_litter, lambda _, x: x[1:] * 2)]
    same[0].name, same[0].data["key"] = "another", 1
    assert same[0] == same[1] and same[0].fingerprint() == same[1].fingerprint()

    forwards = built(lambda np_, x: [np_.sin(x), -x], X)
    assert forwards == built(lambda np_, x: [-x, np_.sin(x)][::-1], X)

    builds = [lambda _, x: x * 0.0, lambda _, x: x * -0.0, lambda _, x: x + 0.0]
    builds += [lambda _, x: x / x.shape[0], lambda _, x: x / x.shape[1], lambda _, x: x.sum(0)]
    different = [built(build, X, symbolic=True) for build in builds] + [built(builds[0], X)]
    different += [
        declared(lambda f, x, y: None),
        declared(lambda f, x, y: f.alias(y, x)),
        declared(lambda f, x, y: f.assume_positive(x)),
        declared(lambda f, x, y: f.assume_equal(*x.shape)),
        declared(lambda f, x, y: f.schedule.append(("split", y.name, 0, 2))),
        declared(lambda f, x, y: f.schedule.append(("split", y.name, 0, 4))),
    ]
    assert len(set(different)) == len({f.fingerprint() for f in different}) == len(different)


def test_names_and_fingerprints_are_the_same_in_another_process():
    script = (
        "from tests.helpers.built_fusions import softmax; f = softmax(); print(f.fingerprint(), f)"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONHASHSEED": "5"}
    printed = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert printed == f"{softmax().fingerprint()} {softmax()}\n"


def test_swap_and_clear():
    one, other = softmax(), built(lambda _, x: -x, X)
    negated = other.outputs[0]
    one.swap(other)
    assert other == softmax() and other.name == "softmax" and negated.fusion is one
    with FusionGuard(one):
        one.output(negated * 2)
    assert_same_bits(run(one, X), (-X, -X * 2))
    one.clear()
    assert one == Fusion() and len(one.container) == 0
    with pytest.raises(FusionError, match="was removed from its Fusion"):
        one.output(negated)
    assert one.input((), "int8").name == "T0"


def test_removal_takes_what_is_made_from_a_value():
    with FusionGuard(Fusion()) as fusion:
        spare, x = fusion.input((None,), "float32"), fusion.input(X.shape, "float32")
        kept, doomed = ops.exp(x), ops.sin(x)
        later = ops.cos(doomed) + spare.sum()
        fusion.assume_positive(later)
        fusion.output(kept)
        fusion.alias(kept, x)
    assert [expr.label for expr in x.uses] == ["exp", "sin"]
    fusion.remove(doomed.definition)
    assert [expr.label for expr in x.uses] == ["exp"] and len(spare.uses) == 1
    assert doomed not in fusion and later not in fusion and not fusion.assumptions
    fusion.remove(spare)
    assert fusion.aliases == {0: 0}
    assert_same_bits(run(fusion, X), op_by_op(jax.numpy.exp, X))

    before = fusion.to_json()
    for statement, message in [(x, "the output T2 needs T1"), (spare, "was removed"), (3, "takes")]:
        with pytest.raises(FusionError, match=message):
            fusion.remove(statement)
    assert fusion.to_json() == before


def test_rollback_undoes_everything_and_can_be_repeated():
    with FusionGuard(softmax()) as fusion:
        x = fusion.inputs[0]
        spare = ops.sin(x)
        fusion.data["tried"] = [spare]
        before, mark = fusion.to_json(), fusion.mark()
        for _ in range(2):
            made = x * fusion.scalar(float, "gain") + x.size
            fusion.output(made)
            fusion.alias(made, x)
            fusion.assume_positive(x)
            fusion.data["tried"].append(made)
            fusion.remove(spare)
            fusion.rollback(mark)
            assert fusion.to_json() == before
            assert [tensor is spare for tensor in fusion.data["tried"]] == [True]
        with pytest.raises(FusionError, match="was removed from its Fusion"):
            ops.exp(made)
        fusion.output(spare)
    verify(fusion)
    with pytest.raises(FusionError, match="takes a mark of this Fusion"):
        softmax().rollback(mark)


def test_mistakes_with_aliases():
    fusion = built(lambda _, x, y: (x + y, x.sum(0), x > 0, x - y), X, X, symbolic=True)
    (x, y), (total, column, mask, difference) = fusion.inputs, fusion.outputs
    fusion.alias(total, x)
    for output, overwritten, message in [
        (column, y, "does not fit the memory"),
        (mask, y, "does not fit the memory"),
        (difference, x, "has an alias already"),
        (x, y, "T0 is not an output"),
        (difference, total, "is not an input"),
    ]:
        with pytest.raises(FusionError, match=message):
            fusion.alias(output, overwritten)
    assert fusion.aliases == {0: 0}

    turned = built(lambda _, x: x.T, X, symbolic=True)
    turned.alias(turned.outputs[0], turned.inputs[0])
    with pytest.raises(FusionError, match=r"float32\[19, 5\] does not fit the memory"):
        fuse(turned)(X)


def test_specializing_keeps_names():
    fusion = softmax()
    known = specialize(fusion, [(3, 7)])
    verify(known)
    assert str(known) == str(fusion).replace("n0", "3").replace("n1", "7")


def test_a_guard_survives_an_exception():
    with FusionGuard(Fusion()) as outer:
        with pytest.raises(ZeroDivisionError), FusionGuard(Fusion()):
            raise ZeroDivisionError
        assert ops.ones(3).fusion is outer
    with pytest.raises(FusionError, match="no Fusion is active"):
        ops.ones(3)


def test_each_thread_has_its_own_guard():
    both_inside, owners = threading.Barrier(2, timeout=60), []

    def build():
        with FusionGuard(Fusion()) as fusion:
            both_inside.wait()
            owners.append(ops.ones(3).fusion is fusion)
            both_inside.wait()

    threads = [threading.Thread(target=build) for _ in range(2)]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    assert owners == [True, True]


def test_each_task_has_its_own_guard():
    async def build():
        with FusionGuard(Fusion()) as fusion:
            await asyncio.sleep(0)
            return ops.ones(3).fusion is fusion

    async def both():
        return await asyncio.gather(build(), build())

    assert asyncio.run(both()) == [True, True]


def decay():
    with FusionGuard(Fusion('a "decay"')) as fusion:
        x, rate = fusion.input((None,), "float32"), fusion.scalar(float, "rate")
        fusion.assume_positive(rate)
        fusion.output(ops.exp(-x) * rate)
        fusion.alias(fusion.outputs[0], x)
    return fusion


def test_printing():
    assert str(decay()).splitlines() == [
        'def a "decay"(T0: float32[n0], T1 as rate: float):',
        "    assume rate > 0",
        "    T2: float32[n0] = -T0",
        "    T3: float32[n0] = exp(T2)",
        "    T4: float32[n0] = broadcast(T1, axes=())",
        "    T5: float32[n0] = T3 * T4",
        "    return T5 over T0",
    ]


def test_printing_with_transforms():
    fusion = built(lambda _, x: x.sum(1), X)
    fusion.outputs[0].domain.split(1, 4)
    assert "split" not in str(fusion)
    assert fusion.to_text(transforms=True).splitlines()[2:-1] == [
        "        axes [i{5}, r{19}]",
        "        split(source=r{19}, outer=r{5}, inner=r{4})",
        "        loops [i{5}, r{5}, r{4}]",
    ]


def test_graphviz():
    lines = [line.strip(" ;") for line in decay().to_dot().splitlines()]
    assert lines[0] == r'digraph "a \"decay\"" {' and lines[-1] == "}"
    assert {"T3 -> e3", "T4 -> e3", "e3 -> T5", "T5 -> T0 [style=dashed]"} < set(lines)
    assert 'T5 [shape=box, peripheries=2, label="T5: float32[n0]"]' in lines


def test_segments_run_one_after_another():
    def centred_twice(np_, x):
        rows = x - x.max(1, keepdims=True)
        return np_.exp(rows) / rows.min(0)

    x = random((2048, 1024))
    fusion = built(centred_twice, x, symbolic=True)
    parts = fusion.segment(x.shape, backend="cpu")
    assert len(parts) > 1 and "max" in labels(parts[0]) and "exp" in labels(parts[-1])
    values = {"T0": x}
    for part in parts:
        results = jax.tree.leaves(run(part, *(values[tensor.name] for tensor in part.inputs)))
        values.update(zip([tensor.name for tensor in part.outputs], results, strict=True))
    np.testing.assert_array_equal(results[0], run(fusion, x))
    assert len(softmax().segment(X)) == len(built(lambda _, x: x.sum(), X).segment()) == 1
    with pytest.raises(FusionError, match="has symbolic extents"):
        fusion.segment()


def test_reports_name_the_line_that_built_an_operation():
    def build(np_, x):
        return np_.sin(x)

    fused, line = fuse(built(build, X).copy()), build.__code__.co_firstlineno + 1
    for function in (fused, jax.grad(lambda x: fused(x).sum())):
        assert {x.location for x in explain(function, X).fallbacks} == {f"{__file__}:{line}"}


def test_a_schedule_goes_with_its_fusion():
    with FusionGuard(softmax()) as fusion:
        spare = ops.sin(fusion.inputs[0])
    mark, result = fusion.mark(), fusion.outputs[0]
    result.cache_before().split(0, 2)
    result.split(1, 8).parallelize(-1, "vectorize")
    loops = fusion.to_text(transforms=True)
    for other in (fusion.copy(), Fusion.from_json(fusion.to_json())):
        assert other == fusion != softmax() and other.to_text(transforms=True) == loops
    fusion.remove(spare)
    assert fusion.to_text(transforms=True) == loops and "split" in loops
    with pytest.raises(FusionError, match=r"damaged: schedule: .*shuffle"):
        Fusion.from_json(fusion.to_json().replace('["split"', '["shuffle"'))
    fusion.rollback(mark)
    assert fusion == softmax() and not result.domain.transforms


def test_a_scheduled_fusion_with_an_unread_input_stays_well_formed(cpu, monkeypatch):
    monkeypatch.setenv("FUSEDSL_PROVE", "1")
    with FusionGuard(Fusion()) as fusion:
        _, x = fusion.input((3,), "float32"), fusion.input((8,), "float32")
        fusion.output(y := x + 1)
    y.split(0, 4)
    result = cpu.fuse(fusion)(np.zeros(3, np.float32), np.ones(8, np.float32))
    assert result.tolist() == [2] * 8
