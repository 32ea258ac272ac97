"""Saved Fusions: they come back the same, old ones keep opening, and damaged ones are refused."""

import json
import re
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from fusedsl import Fusion, FusionError, FusionGuard, ops
from fusedsl.api.fusions import as_function
from fusedsl.ir.serialize import schema
from fusedsl.schedule.steps import STEPS
from fusedsl.support import limits
from tests.helpers import json_mutants
from tests.helpers.built_fusions import JaxNumpy, built, in_jax, loops, softmax
from tests.helpers.checking import assert_same_bits, op_by_op, random
from tests.helpers.json_mutants import outcome
from tests.helpers.processes import finish, start

# Written by the first release. Never regenerate it: add a sample for each new version beside it.
VERSION_1 = (Path(__file__).parents[1] / "saved" / "fusion_v1.json").read_text()
VERSION_3 = (json_mutants.SAVED / "loops_v3.json").read_text()
X = abs(random((4, 6)))
Z = (X[0] + 1j * X[1]).astype(np.complex64)


def sampler(np_, x, z, gain):
    rows = x.shape[0]
    windows = np_.sliding_window_view(np_.pad(x, 1, constant_values=-np.inf), 2, 0)
    joined = np_.concatenate([np_.copy(x.T[::-1, 1:]), np_.eye(6, 1)], 1).reshape(-1)
    joined = np_.dynamic_update_slice(joined, np_.dynamic_slice(joined, [rows], [2]), [-3])
    count, (_, variance) = np_.grouped([("sum", x > 1), ("welford", x)], 1)
    return x * (gain / 0.5), windows, joined, count + rows, variance, np_.argmax(x, 0), z.conj()


def sample():
    with FusionGuard(Fusion("sampler")) as fusion:
        x, z = fusion.input((None, 6), "float32"), fusion.input((None,), "complex64")
        fusion.output(*sampler(ops, x, z, fusion.scalar(float, "gain")))
        fusion.alias(fusion.outputs[0], x)
        fusion.assume_non_negative(x)
        fusion.assume_positive(x.shape[0] - fusion.one)
        fusion.assume_equal(z.shape[0], 6)
    return fusion


def test_a_file_of_version_1_opens_and_computes_what_it_did():
    fusion = Fusion.from_json(VERSION_1)
    results = op_by_op(lambda x, z: as_function(fusion)(x, z, gain=3.0), X, Z)
    expected = op_by_op(sampler, JaxNumpy(), X, Z, 3.0)
    for ours, wanted in zip(results, expected, strict=True):
        assert ours.dtype == wanted.dtype
        np.testing.assert_allclose(ours, wanted, rtol=1e-6)
    assert fusion.name == "sampler" and fusion.aliases == {0: 0} and len(fusion.assumptions) == 3


def test_a_file_of_version_3_opens_and_computes_what_it_did(cpu):
    args = np.arange(15, dtype=np.int32).reshape(5, 3) % 7, np.int32(90)
    results = cpu.fuse(Fusion.from_json(VERSION_3))(*args)
    assert_same_bits(list(results), in_jax(loops)(*args))


def nested(depth):
    def inside(depth, x):
        return ops.fori_loop(0, 2, lambda _, y: inside(depth - 1, y), x) if depth else -x

    return built(lambda _, x: inside(depth, x), X)


def test_bodies_may_nest_as_deep_as_the_limit(monkeypatch):
    deepest = nested(limits.SAVED_BODY_DEPTH)
    text = deepest.to_json()
    assert Fusion.from_json(text) == deepest
    with pytest.raises(limits.LimitError, match="17 levels of loops and branches"):
        nested(limits.SAVED_BODY_DEPTH + 1).to_json()
    monkeypatch.setattr(limits, "SAVED_BODY_DEPTH", 2)
    with pytest.raises(limits.LimitError, match="3 levels of loops and branches"):
        Fusion.from_json(text)


def test_the_operations_of_all_bodies_count_together(monkeypatch):
    fusion = Fusion.from_json(VERSION_3)
    count = len(re.findall(r'"kind": "\w+", "outputs"', VERSION_3))
    monkeypatch.setattr(limits, "FUSION_OPERATIONS", count)
    assert Fusion.from_json(fusion.to_json()) == fusion
    monkeypatch.setattr(limits, "FUSION_OPERATIONS", count - 1)
    for refused in (fusion.to_json, lambda: Fusion.from_json(VERSION_3)):
        with pytest.raises(limits.LimitError, match=f"{count} operations in a"):
            refused()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"carries": 2', '"carries": 9', "and 9 carries"),
        ('"carries": 2', '"carries": 3', "its body takes"),
        ('"reverse": true', '"reverse": 1', "expected bool, found 1"),
        ('"length": "n0"', '"length": -1', "has a negative extent"),
        ('"name": "if_true"', '"name": 3', "a Fusion's name is a string"),
        ('"name": "if_true",', '"name": "if_true", "schedule": [],', "'schedule' is unknown"),
        ('"operation": "lt"', '"operation": "add"', "it cannot give bool"),
    ],
)
def test_a_damaged_region_is_refused_with_the_cause(old, new, message):
    assert old in VERSION_3
    with pytest.raises(FusionError, match=re.escape(message)):
        Fusion.from_json(VERSION_3.replace(old, new, 1))


def test_the_samples_have_every_kind_of_record():
    tags = {*schema.EXPRS, *schema.VIEWS, *schema.MONOIDS, *schema.FRAMES}
    samples = VERSION_1 + "".join(x.read_text() for x in json_mutants.SAVED.glob("*_v[23].json"))
    found = set(re.findall(r'"kind": "(\w+)"', samples))
    assert found == tags | {"size", "argument", "formula", "input"}


def test_a_round_trip_keeps_everything_and_building_can_go_on():
    fusion = sample()
    loaded = Fusion.from_json(fusion.to_json())
    assert loaded == fusion and str(loaded) == str(fusion) and loaded.to_json() == fusion.to_json()
    with FusionGuard(loaded):
        loaded.output(loaded.inputs[0] * loaded.inputs[0].size)
    assert Fusion.from_json(loaded.to_json()) == loaded != fusion


def test_a_formula_keeps_a_large_integer():
    fusion = built(lambda np_, x: x + x.shape[0] * 2**70 % 11, X, symbolic=True)
    assert Fusion.from_json(fusion.to_json()) == fusion


def test_constants_keep_their_bits(x64):
    floats = [0.1, -0.0, np.inf, np.nan, -np.nan, 1e-7]
    constants = [(x, t) for x in floats for t in ("bfloat16", "float16", "float32", "float64")]
    constants += [(2**64 - 1, "uint64"), (-(2**63), "int64"), (True, bool), (0.1 - 2j, complex)]
    fusion = built(lambda np_: [np_.full((), *constant) for constant in constants])
    assert Fusion.from_json(fusion.to_json()) == fusion  # which compares constants by their bits


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: "\ufeff" + text,
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: json.dumps(json.loads(text), indent="\t", sort_keys=True, ensure_ascii=False),
    ],
)
def test_a_file_as_editors_and_other_tools_save_it(resave):
    fusion = sample()
    fusion.name = 'größe "x"\n'
    loaded = Fusion.from_json(resave(fusion.to_json()))
    assert loaded == fusion and loaded.name == fusion.name


SOFTMAX = softmax().to_json()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 3', '"version": 4', "has version 4, and this fusedsl reads up to 3: upgrade"),
        ('"version": 3', '"version": "3"', "'3' is no version"),
        ('"version": 3', '"version": 3, "version": 3', "has a key twice"),
        ("fusedsl.Fusion", "onnx", "this is no saved Fusion"),
        ("\n}", "", "is not JSON, or is cut short"),
        ('"aliases"', '"alias"', "the key 'alias' is unknown"),
        ('"exp"', '"eval"', "statements[7]: there is no operation 'eval'"),
        ('"elementwise"', '"os.system"', "there is no kind 'os.system'"),
        ('"float32"', '"object"', "there is no dtype 'object'"),
        ('"axes": [1]', '"axes": [2]', "has no axes (2,)"),
        ('"inputs": ["T4"]', '"inputs": ["T9"]', "there is no earlier value 'T9'"),
        ('"outputs": ["T2"]', '"outputs": ["T1"]', "the name 'T1' is taken"),
        ('"aliases": []', '"aliases": [{"output": 0, "input": 4}]', "to overwrite input 4"),
        (
            '"aliases": []',
            f'"aliases": {json.dumps([{"output": 0, "input": 0}] * 2)}',
            "two inputs",
        ),
        ('"schedule": []', '"schedule": [["split"]]', "schedule[0]: a step needs a name and"),
    ],
)
def test_a_damaged_file_is_refused_with_the_cause(old, new, message):
    assert old in SOFTMAX
    with pytest.raises(FusionError, match=re.escape(message)):
        Fusion.from_json(SOFTMAX.replace(old, new, 1))


@pytest.mark.parametrize("given", [None, Path("a.json"), "", "a.json", "[]", b"\xff", "[" * 10**5])
def test_what_is_no_file_at_all(given):
    with pytest.raises(FusionError, match="from_json"):
        Fusion.from_json(given)


@pytest.mark.sweep("0")
@pytest.mark.parametrize("first", [0, 200])
def test_random_damage_gives_a_fusion_that_works_or_a_fusion_error(first):
    outcomes = Counter(outcome(seed, seed % 3 == 0) for seed in range(first, first + 200))
    assert 100 < outcomes["refused"] < 190 and outcomes["compiled"] > 3


@pytest.mark.parametrize(
    ("old", "new"),
    [('"int32"}, "axes": [1]', '"int32"}, "axes": []'), ('"T33"],\n', '"T24"],\n')],
    ids=["argmax of no axes", "a start that is kept"],
)
def test_damage_that_leaves_a_fusion(old, new):
    sample = json_mutants.placed_boxes().to_json()
    assert sample.count(old) == 1
    assert json_mutants.outcome_of(sample, sample.replace(old, new)) == "compiled"


@pytest.mark.long("hundreds of random cases")
def test_much_random_damage():
    assert not json_mutants.main(4000, first=400)


def test_a_schedule_of_version_1_has_every_step_and_computes_what_it_did(cpu):
    fusion = Fusion.from_json((json_mutants.SAVED / "scheduled_v1.json").read_text())
    assert {step[0] for step in fusion.schedule} == STEPS.keys()
    x, y = random((4, 6, 8), "int32"), random((8,), "int32")
    total = np.diff(x * 2 + y, axis=1).sum((1, 2), dtype=np.int32)
    assert_same_bits(cpu.fuse(fusion)(x, y), (total, (x * x).transpose(1, 0, 2) + y, x + 3))


def test_loading_runs_and_imports_nothing():
    script = """
import contextlib, sys, fusedsl
from tests.helpers import json_mutants
import encodings.utf_16_be, encodings.utf_16_le, encodings.utf_32_be, encodings.utf_32_le
texts = [json_mutants.mutant(seed)[1] for seed in range(150)]
events = []
watched = ("exec", "compile", "import", "open", "os.", "subprocess.", "ctypes.", "pickle.")
sys.addaudithook(lambda event, args: event.startswith(watched) and events.append((event, args)))
for text in texts:
    with contextlib.suppress(fusedsl.FusionError):
        fusedsl.Fusion.from_json(text)
assert not events, events
"""
    finish(start("-c", script))
