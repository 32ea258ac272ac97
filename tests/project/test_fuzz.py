"""The parts of `python -m fuzz`. `.ci/run` runs the command itself."""

import os
import re
from contextlib import closing
from dataclasses import replace

import jax
import numpy as np
import pytest

from benchmarks import offline
from fusedsl.backends.cpu.runtime.calls import NativeKernel
from fusedsl.backends.mosaic.backend import MosaicBackend
from fusedsl.backends.mosaic.passes.synchronize import place_barriers
from fusedsl.frontend.random import KEY_RULES
from fusedsl.frontend.rules import RULES
from fusedsl.ir import dtypes
from fusedsl.machine.facts import Target
from fusedsl_primitives import flatten
from fuzz import guarded, planted
from fuzz.cases import Case, Input, depth_of
from fuzz.generator import generate
from fuzz.gpus import has_card
from fuzz.judge import CRASHED, INVALID, PASSED, RAISED, REFUSED, TRIVIAL, WRONG, judge
from fuzz.machines import machine_of
from fuzz.shrinking import shrink
from fuzz.transforms import transformed
from fuzz.workers import BrokenProcessPool, Worker

# Rows of the operation table that are no primitives, and what only other modes of JAX make.
NOT_TRACED = {"bitcast", "convert", "round_away", "round_even", "select"}
NOT_TRACED |= {"pvary", "random_clone", "stage", "threefry2x32"}

needs_simulator = pytest.mark.skipif(
    has_card() or not offline.is_installed(), reason="needs the extra offline-gpu, and no card"
)


def equations_of(case):
    with jax.enable_x64(case.x64):
        try:
            function, inputs = transformed(case.function(), case.inputs, case.transforms)
            shapes = (jax.ShapeDtypeStruct(x.shape, x.dtype) for x in inputs)
            return flatten(jax.make_jaxpr(function)(*shapes))[0].eqns
        except (NotImplementedError, TypeError, ValueError):  # JAX has no such derivative
            return []


@pytest.mark.long("hundreds of random cases")
def test_programs_have_every_operation_type_and_degenerate_shape():
    eqns = [eqn for seed in range(3000) for eqn in equations_of(generate(seed))]
    primitives = {
        x.name for x in vars(jax.lax).values() if isinstance(x, jax.extend.core.Primitive)
    }
    wanted = (RULES.keys() & primitives | KEY_RULES.keys()) - NOT_TRACED
    missing = wanted - {eqn.primitive.name for eqn in eqns}
    assert not missing
    results = [eqn.outvars[0].aval for eqn in eqns]
    assert {x.dtype for x in results} >= set(dtypes.ALL)
    assert {x.shape for x in results} >= {(), (0,), (1,), (1, 1)}


def test_a_seed_gives_one_case_which_prints_as_python():
    for seed in range(10):
        assert eval(repr(generate(seed))) == generate(seed)
        assert eval(repr(generate(seed, loops=True))) == generate(seed, loops=True)
    assert generate(1) != generate(2)


def test_a_failure_shrinks_to_the_lines_that_matter():
    case = Case(
        [Input("v0", (257, 64), "float32", "normal"), Input("v1", (64,), "float32", "whole")],
        ["v2 = v0 * v1", "v3 = v2.T", "v4 = lax.sin(v3)", "v5 = v4.sum(1)", "v6 = v2 + 1"],
        ["v5", "v6"],
        transforms=("vmap", "grad"),
        machine={"processors": 3, "fast_memory": 1024},
    )

    def fails(case):
        sines = (x for x in equations_of(case) if x.primitive.name in ("sin", "cos"))
        return "processors" in case.machine and any(x.outvars[0].aval.size > 3 for x in sines)

    small = shrink(case, fails)
    assert (small.lines, small.transforms) == (["v4 = lax.sin(v3)"], ())
    assert small.machine == {"processors": 3} and small.inputs[0].shape == (2, 2)


def test_programs_with_loops_have_each_kind_at_each_depth():
    cases = [generate(seed, loops=True) for seed in range(150)]
    calls = [(re.search(r"lax\.(\w+)\((?:lambda|.*v\d)", x), x) for c in cases for x in c.lines]
    found = {(call[1], depth_of(line)) for call, line in calls if call}
    kinds = ("scan", "fori_loop", "while_loop", "cond", "switch")
    assert all(case.has_loops for case in cases)
    assert found >= {(kind, depth) for kind in kinds for depth in range(2)} | {("scan", 2)}


def test_a_failure_shrinks_inside_a_body():
    case = Case(
        [Input("v0", (5, 3), "float32", "normal")],
        [
            "def v6(v1, v2):",
            "    v3 = v2 * v2",
            "    v4 = lax.sin(v3)",
            "    v5 = v4 + v2",
            "    return [v5]",
            "[v7] = lax.fori_loop(0, 4, lambda i, c: v6(i, *c), [v0])",
            "[v8] = lax.fori_loop(0, 2, lambda i, c: c, [v7])",
        ],
        ["v8"],
        transforms=("vmap 37",),
    )

    def fails(case):
        return case.transforms and "sin" in "".join(map(str, equations_of(case)))

    small = shrink(case, fails)
    assert [line.strip()[:4] for line in small.lines] == ["def ", "v4 =", "retu", "[v7]"]
    assert small.transforms == ("vmap 1",)


@pytest.mark.parametrize("is_inside", [False, True])
def test_the_gradient_of_a_loop_is_judged_by_its_bits(is_inside):
    step = "lambda _, c: jax.nn.silu(c) * w + c * w"
    inputs = [Input("x", (16, 5), "float32", "normal"), Input("w", (16, 5), "float32", "normal", 1)]
    case = Case(inputs, [f"y = lax.fori_loop(0, 3, {step}, x)"], ["y"], transforms=("grad",))
    verdict = judge(replace(case, is_inside=is_inside))
    assert verdict.outcome == PASSED and verdict.checked > 0.95


@pytest.mark.parametrize("name", planted.FAULTS)
def test_each_planted_fault_still_fits_the_source(name):
    compile(planted.planted(planted.FAULTS[name]), name, "exec")


@pytest.mark.long("starts and crashes several processes")
@pytest.mark.parametrize(("is_fused", "outcome"), [(False, INVALID), (True, CRASHED)])
def test_a_crash_counts_unless_the_plain_program_crashes_too(is_fused, outcome):
    in_a_fusion = (
        "any('api/staging' in x.filename for x in __import__('traceback').extract_stack())"
    )
    line = f"v1 = __import__('os').abort() if {in_a_fusion if is_fused else True} else v0 + 1"
    with closing(Worker()) as worker:
        verdict = worker.judge(Case([Input("v0", (3,), "float32", "normal")], [line], ["v1"]))
    assert verdict.outcome == outcome


def matmul_case(precision, kind="normal"):
    inputs = [Input("v0", (64, 200), "float32", kind), Input("v1", (200, 24), "float32", "normal")]
    line = f"v2 = jnp.matmul(v0, v1, precision='{precision}')"
    return Case(inputs, [line], ["v2"], backend="mosaic")


@needs_simulator
@pytest.mark.parametrize(
    ("precision", "card", "part"),
    [
        ("default", "H100", "wgmma"),
        ("default", "A100", "mma.sync"),
        ("highest", "H100", "a matmul without tensor cores"),
    ],
)
def test_a_verdict_names_the_parts_that_ran_on_its_card(precision, card, part):
    verdict = judge(replace(matmul_case(precision), card=card))
    assert verdict.outcome == PASSED, verdict.detail
    assert verdict.reached & {"wgmma", "mma.sync", "a matmul without tensor cores"} == {part}


@needs_simulator
def test_tf32_is_wrong_where_the_highest_precision_was_asked_for(monkeypatch):
    monkeypatch.setattr(Target, "has_matrix_unit_for", lambda *_: True)
    assert judge(matmul_case("highest")).outcome == WRONG


@needs_simulator
def test_the_greatest_float32_may_round_to_an_infinity_in_tf32():
    case = matmul_case("default", "special")
    verdict = judge(replace(case, lines=["v2 = jnp.nan_to_num(v0 / 0 * (v0 > 2)) @ (v1 / 1024)"]))
    assert verdict.outcome == PASSED, verdict.detail


@needs_simulator
def test_a_fault_on_the_simulator_is_a_failure(monkeypatch):
    without_barriers = tuple(x for x in MosaicBackend.passes if x is not place_barriers)
    monkeypatch.setattr(MosaicBackend, "passes", without_barriers)
    verdict = judge(matmul_case("highest"))
    assert (verdict.outcome, verdict.cause) == (RAISED, "Fault")


@pytest.mark.parametrize(
    ("line", "outcome"), [("v0 + 1", PASSED), ("v0[:0]", TRIVIAL), ("lax.sort(v0)", REFUSED)]
)
def test_a_gpu_program_passes_only_if_a_kernel_ran(line, outcome):
    case = Case([Input("v0", (5,), "int32", "normal")], [f"v1 = {line}"], ["v1"])
    assert judge(replace(case, backend="interpreter")).outcome == outcome


def copy_between_guards(source, target, count=5):
    """`count` programs each copy one element of five, from `id + source` to `id + target`."""
    ir = f"""
    define internal void @program(ptr %buffers, ptr %scratch, i64 %id) {{
      %second = getelementptr ptr, ptr %buffers, i64 1
      %x = load ptr, ptr %buffers
      %y = load ptr, ptr %second
      %from = getelementptr [1 x float], ptr %x, i64 %id, i64 {source}
      %to = getelementptr [1 x float], ptr %y, i64 %id, i64 {target}
      %value = load float, ptr %from
      store float %value, ptr %to
      ret void
    }}"""
    x = np.arange(5, dtype=np.float32)
    kernel = NativeKernel("copy", ir, count, 0, ())
    return guarded.launch(kernel, [x], [jax.ShapeDtypeStruct(x.shape, x.dtype)])[0].tolist()


def test_guard_pages_pass_a_right_kernel_and_catch_an_unwritten_element():
    assert copy_between_guards(0, 0) == [0, 1, 2, 3, 4]
    with pytest.raises(Exception, match="not repeatable"):
        copy_between_guards(0, 0, count=4)


@pytest.mark.parametrize(("source", "target"), [(1, 0), (-1, 0), (0, 1)])
@pytest.mark.long("a process for each crash")
def test_guard_pages_turn_a_stray_access_into_a_crash(source, target):
    with closing(Worker()) as worker, pytest.raises(BrokenProcessPool):
        worker.call(copy_between_guards, source, target)


def test_a_worker_runs_gpu_programs_with_no_help_from_the_environment(monkeypatch):
    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    case = Case([Input("x", (2, 2), "int32", "normal", 0)], ["y = ~x"], ["y"], backend="mosaic")
    with closing(Worker()) as worker:
        assert worker.judge(case).outcome == PASSED


@pytest.mark.parametrize("is_inside", [False, True])
def test_the_reference_groups_a_gradient_as_fuse_is_given_it(is_inside):
    """The jit inside `silu` adds its own two terms first, unless `fuse` has inlined it before."""
    lines = ["y = jax.nn.silu(x)", "z = 3 * x"]
    inputs = [Input("x", (16, 5), "float32", "normal")]
    case = Case(inputs, lines, ["y", "z"], transforms=("grad",), is_inside=is_inside)
    assert judge(case).outcome == PASSED


def test_the_reference_knows_that_a_call_groups_a_gradient():
    lines = ["v1 = 3 * v0", "v2 = v1 + 1", "v3 = v2 + v2"]
    inputs = [Input("v0", (3, 8200), "bfloat16", "normal")]
    case = Case(inputs, lines, ["v1", "v2", "v3"], after=("v3",), transforms=("grad",))
    assert judge(case).outcome == PASSED


def test_a_variable_that_an_import_sets_outlasts_the_case(monkeypatch):
    """Mosaic GPU finds its runtime by one, and may be imported in a case that compiles nothing."""
    with machine_of(matmul_case("default")):
        monkeypatch.setenv("SET_BY_AN_IMPORT", "1")
    assert "SET_BY_AN_IMPORT" in os.environ
