"""Past each limit there is a fallback with a reason, or a refusal that names the limit."""

import json
import re
import sys
from pathlib import Path
from unittest import mock

import jax.numpy as jnp
import numpy as np
import pytest

from fusedsl import Fusion, FusionError, FusionGuard, MapFusion, explain, fuse, ops
from fusedsl.analysis import relations
from fusedsl.ir.index import ALWAYS, Index, Predicate, Var
from fusedsl.kernel.nodes import walk
from fusedsl.kernel.proofs import UnsafeKernelError, prove
from fusedsl.support import limits
from fusedsl.support.limits import LimitError
from tests.helpers.built_fusions import built, softmax
from tests.helpers.checking import assert_same_bits, op_by_op, random, shaped
from tests.helpers.kernels import lowered_kernels
from tests.helpers.large_programs import PROGRAMS
from tests.helpers.processes import run_capped

X = random((96, 128))


def test_the_manual_states_every_limit():
    page = (Path(__file__).parents[2] / "docs" / "limits.md").read_text()
    stated = dict(re.findall(r"\| `(\w+)` \| (.+?) \|", page))
    spelled = {2**60: "2**60", 64 << 20: "64 MiB"}
    held = {name: value for name, value in vars(limits).items() if name.isupper()}
    assert stated == {name: spelled.get(value, f"{value:,}") for name, value in held.items()}


def check_left_to_xla(fn, *args, reason):
    assert any(reason in fallback.reason for fallback in explain(fuse(fn), *args).fallbacks)
    with pytest.raises(FusionError, match=re.escape(reason)):
        explain(fuse(fn, strict=True), *args)


def test_operations_in_a_fusion(monkeypatch):
    text = softmax().to_json()
    monkeypatch.setattr(limits, "FUSION_OPERATIONS", 5)
    fn, args = PROGRAMS["functions"](10)
    check_left_to_xla(fn, *args, reason="operations in a fusion are past the limit of 5")
    np.testing.assert_allclose(fuse(fn)(*args), fn(*args), rtol=1e-5)
    for refused in (softmax().to_json, lambda: Fusion.from_json(text)):
        with pytest.raises(LimitError, match="past the limit of 5"):
            refused()


def test_rank():
    def deep(x):
        return jnp.tanh(x.reshape(*[1] * 63, 96, 128)).reshape(x.shape)

    check_left_to_xla(deep, X, reason="65 axes in a tensor are past the limit of 64")
    with FusionGuard(Fusion()) as fusion, pytest.raises(FusionError, match="limit of 64"):
        ops.exp(fusion.input([1] * 65, "float32"))


def test_many_axes_within_the_limit(backend):
    x = random((2,) * 12 + (1,) * 52, "int32")
    backend.check_exact(lambda x: (x.T + 1).max((0, 55, 63)), x)


def test_elements():
    def vast(x):
        return jnp.tanh(x[:, None] * x).max(0)

    check_left_to_xla(vast, shaped((2**31,)), reason="past the limit of 2**60 elements")


def test_no_index_wraps_around(cpu, monkeypatch):
    def shuffle(x):
        for rows in (3 * 5 * 7 * 11, 13 * 17 * 19, 23 * 3, 5 * 13 * 23 * 7, 11 * 17, 3 * 19 * 7):
            x = x.reshape(rows, -1).T
        return x

    monkeypatch.delenv("FUSEDSL_PROVE")
    x = shaped((3 * 5 * 7 * 11 * 13 * 17 * 19 * 23,), "int32")
    kernels = lowered_kernels(cpu.fuse(shuffle), x)
    assert all(i.fits(62) for k in kernels for s in walk(k.body) for i in s.indices)
    monkeypatch.setattr(limits, "INDEX_BITS", 200)
    with pytest.raises(LimitError, match="past the limit of 62 bits"):
        cpu.explain(lambda x: shuffle(x) + 1, x)


def check_scalar_bits():
    with FusionGuard(Fusion()) as fusion:
        extent = fusion.input((None,), "float32").shape[0]
        for _ in range(200):
            extent = extent * extent
        fusion.output(ops.full((extent % 7,), 1.0))
    with pytest.raises(FusionError, match="past the limit of 1,000"):
        fuse(Fusion.from_json(fusion.to_json()))(np.ones(3, np.float32))


def check_schedules():
    def with_steps(steps):
        document = json.loads(built(lambda np_, x: x + x, X).to_json())
        return Fusion.from_json(json.dumps(document | {"schedule": steps}))

    with pytest.raises(LimitError, match="257 transforms of a nest"):
        with_steps([["split", "T1", 0, 2, True]] * 1000)
    with pytest.raises(LimitError, match="iterations of a nest"):
        with_steps([["split", "T1", 1, 2**31 - 1, True], ["split", "T1", 0, 2**31 - 1, True]])
    with (
        mock.patch.object(limits, "SCHEDULE_STEPS", 9),
        pytest.raises(LimitError, match="10 steps"),
    ):
        with_steps([["stage", "T1"]] * 10)
    shuffled = with_steps([["swizzle", "T1", 0, kind] for kind in ("cyclic", "transpose")] * 100)
    with pytest.raises(LimitError, match="terms in an index"):
        explain(fuse(shuffled, strict=True), X)


def check_files():
    text, pair = softmax().to_json(), built(lambda np_, x: x * x + x, X)
    for read in (Fusion.from_json, lambda text: MapFusion.from_json(text, pair)):
        with pytest.raises(LimitError, match="bytes for from_json"):
            read(text + " " * limits.JSON_BYTES)
        for nested in ("[" * 81 + "]" * 81, "[" * 10**7, '{"a":' * 10**6):
            with pytest.raises(LimitError, match="nests past the limit of 80"):
                read(nested)
    for shape, message in (([1] * 10**6, "axes in a tensor"), ([2**40, 0, 2**40], "elements")):
        with pytest.raises(LimitError, match=message):
            Fusion.from_json(text.replace('["n0", "n1"]', json.dumps(shape), 1))


def tangled(steps):
    """A one-to-one index of a variable, which takes isl much longer to tell at each step."""
    variable = Var("v", 8400)
    index = Index.of(variable)
    for rows in (11, 13, 17, 23, 29, 31, 37)[:steps]:
        index = index % rows * (index.bounds[1] // rows + 1) + index // rows
    return [index], [variable]


def is_one_to_one(point, variables):
    apart = relations.twins(variables)
    same_variables = relations.all_zero([Index.of(v) - apart[v] for v in variables])
    same_point = relations.all_zero([index - index.substitute(apart) for index in point])
    return relations.holds(same_variables, same_point)


def check_isl():
    assert is_one_to_one(*tangled(2)) and not is_one_to_one(*tangled(7))


@pytest.mark.skipif(sys.platform != "linux", reason="the caps are Linux's")
def test_what_could_explode_does_not():
    run_capped(
        "import tests.support.test_limits as t; "
        "t.check_scalar_bits(); t.check_schedules(); t.check_files()"
    )


@pytest.mark.long("runs up to a real limit, in a capped process")
def test_isl_stops():
    run_capped("import tests.support.test_limits as t; t.check_isl()")


@pytest.mark.long("runs up to a real limit, in a capped process")
def test_the_largest_and_emptiest_file():
    script = """
import pytest, fusedsl
with pytest.raises(fusedsl.FusionError, match="no saved Fusion"):
    fusedsl.Fusion.from_json("[" + "[]," * ((64 << 20) // 3 - 2) + "[]]")
"""
    run_capped(script)


@pytest.mark.long("runs up to a real limit, in a capped process")
def test_a_fusion_past_the_real_limit():
    script = """
from tests.support.test_limits import *
fn, args = PROGRAMS["functions"](limits.FUSION_OPERATIONS)
assert "past the limit of 200,000" in explain(fuse(fn), *args).fallbacks[0].reason
"""
    run_capped(script, seconds=300)


def test_an_unanswered_question_gets_the_safe_answer(monkeypatch):
    i, j = (Index.of(Var(name, 50)) for name in "ij")
    claim, where = Predicate((i + j - 20,)), Predicate((i - 10, j - 10))
    questions = [
        lambda: relations.holds(claim, where),
        lambda: is_one_to_one(*tangled(1)),
        lambda: relations.never_equal([i * 2, i], [j * 2, j + 1]),
        lambda: relations.reaches_all(Predicate((i - j,)), i.leaves),
    ]
    assert all(question() for question in questions)
    for most in (1, 10, 100):
        monkeypatch.setattr(limits, "ISL_OPERATIONS", most)
        assert not any(question() for question in questions)
        with pytest.raises(LimitError, match="isl gave up"):
            relations.proves(claim, where)


def test_giving_up_anywhere_never_turns_no_into_yes(monkeypatch):
    i, j = (Index.of(Var(name, 50)) for name in "ij")
    for most in range(1, 4000, 23):
        monkeypatch.setattr(limits, "ISL_OPERATIONS", most)
        assert not relations.holds(Predicate((48 - (i * 7 + j) % 50,)), ALWAYS)


def test_without_isl_kernels_are_right_and_no_proof_passes(backend, monkeypatch):
    def update(x):
        return x.at[5:20].set(x[40:55] * 2), x - x.max(1, keepdims=True)

    monkeypatch.setattr(limits, "ISL_OPERATIONS", 1)
    monkeypatch.delenv("FUSEDSL_PROVE")
    x, fused = random((97, 131), "int32"), backend.fuse(update)
    kernels = lowered_kernels(fused, x)
    assert_same_bits(fused(x), op_by_op(update, x))
    with pytest.raises((LimitError, UnsafeKernelError)):
        prove(kernels[0], "update")


def staged_chain(length):
    with FusionGuard(Fusion()) as fusion:
        chain = [fusion.input(X.shape, X.dtype)]
        for _ in range(length):
            chain.append(ops.tanh(chain[-1]))
        fusion.output(chain[-1])
    return fusion, chain


def test_operations_in_a_kernel_scheduled_by_hand(monkeypatch):
    monkeypatch.setattr(limits, "HAND_KERNEL_OPERATIONS", 20)
    fusion, chain = staged_chain(30)
    chain[-1].split(0, 2)
    with pytest.raises(LimitError, match="past the limit of 20"):
        explain(fuse(fusion, strict=True), X)
    assert "past the limit of 20" in MapFusion(chain[-2], chain[-1]).reason
    chain[15].stage()
    assert len(explain(fuse(fusion, strict=True), X).kernels) == 2


def test_nests_in_a_kernel_scheduled_by_hand():
    fusion, chain = staged_chain(limits.HAND_KERNEL_NESTS + 1)
    pairs = zip(chain[2:], chain[1:], strict=False)
    steps = [("compute_with", later.name, earlier.name, 1) for later, earlier in pairs]
    for order in (steps, steps[::-1]):
        with pytest.raises(LimitError, match="193 nests in a kernel"):
            fusion.set_schedule(order)
            explain(fuse(fusion, strict=True), X)
    fusion.set_schedule(steps[:-1])
    assert len(explain(fuse(fusion, strict=True), X).kernels) == 2
