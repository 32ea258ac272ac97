"""Whatever `scheduled` gives can be saved and loaded, and then computes the same."""

import importlib
import json
import pkgutil
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.nn import logsumexp, softmax

import fusedsl
from fusedsl import Fusion, FusionError, FusionGuard, explain, fuse, ops
from fusedsl.ir.fusion import Expr
from fusedsl.ir.monoids import Monoid
from fusedsl.ir.serialize import schema
from fusedsl.ir.views import View
from fusedsl.support.limits import FORMULA_OPERATIONS, LimitError
from tests.helpers.checking import assert_keeps_promise, assert_same_bits, random
from tests.helpers.json_mutants import SAVED

pytestmark = pytest.mark.usefixtures("small_machine")

# Written by the release that began version 2. Never regenerate it.
VERSION_2 = (SAVED / "scheduled_v2.json").read_text()
NEVER_SAVED = {
    "OverwriteOp": "`scheduled` puts a view in its place",
    "OpaqueOp": "it is only a base",
    "RegionOp": "it is only a base",
    "LoopOp": "it is only a base",
    "XlaOp": "`scheduled` refuses it",
    "ControlFlowOp": "`scheduled` refuses it",
    "GlueOp": "`scheduled` refuses it",
    "KernelCall": "it is made from a schedule",
    "ShardedCall": "it is made from a schedule",
    "CombinePartials": "it is made from a schedule",
    "_PartialReduction": "it is made from a schedule",
    "_ByLoops": "it is made from a schedule",
    "SharedState": "it is only a base",
    "_DynamicBox": "it is only a base",
}


def imported(function, *args, strict=True):
    """The Fusion that a JAX function becomes, which can have more than `fusedsl.ops` builds."""
    seen = []
    passes = [lambda own: seen.append(own.copy())]
    explain(fuse(function, backend="cpu", strict=strict, passes=passes), *args)
    return seen[0]


def sampler(table, rows, keys, values, mask, heat):
    scores = table[rows] @ keys.T
    weights = jnp.exp((scores - scores.max(1, keepdims=True)) / heat)
    return softmax(scores) @ values, jnp.where(mask, weights, 0).sum(1)


SAMPLED = (
    random((9, 5)),
    np.arange(37, dtype=np.int32) % 9,
    random((41, 5), seed=1),
    random((41, 3), seed=2),
    random((37, 41), seed=3) > 0,
    abs(random((37, 1), seed=4)) + 1,
)
ROWS = random((3, 4133))


def attention(q, k, v):
    is_seen = jnp.tril(jnp.ones((len(q), len(k)), bool))
    return softmax(jnp.where(is_seen, q @ k.T, -jnp.inf)) @ v


def norm(x):
    largest = abs(x).max(1, keepdims=True)
    return largest[:, 0] * jnp.sqrt(jnp.square(x / largest).sum(1))


PROGRAMS = {  # the function, its arguments, and a kind that it must be saved with
    "product": (jnp.matmul, [random((33, 70)), random((70, 45))], "dot"),
    "halves": (jnp.matmul, [random((33, 70), "bfloat16"), random((70, 45), "bfloat16")], "dot"),
    "logsumexp": (lambda x: logsumexp(x, 1), [ROWS], "rescaled"),
    "soft minimum": (lambda x: jnp.exp(x.min(1, keepdims=True) - x).sum(1), [ROWS], "rescaled"),
    "soft mean": (lambda x: (softmax(x) * abs(x)).sum(1), [ROWS], "rescaled"),
    "norm": (norm, [ROWS], "rescaled"),
    "attention": (attention, [random((70, 8), seed=n) for n in range(3)], "rescaled"),
    "waiting sum": (lambda x: jnp.tanh(x - x.max(1, keepdims=True)).sum(1), [ROWS], "plain"),
    "variance": (lambda x: (x.var(1), x.argmax(1)), [ROWS], "welford"),
    "update": (lambda x: lax.dynamic_update_slice(x, x[:1, :99] * 2, (1, 7)), [ROWS], "update"),
    "picks": (
        lambda x, i: jnp.take_along_axis(x, i, 1),
        [ROWS, np.int32([[7], [0], [9]])],
        "gather",
    ),
    "sampler": (sampler, SAMPLED, "gather"),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_schedule_computes_the_same_after_a_round_trip(name, cpu):
    function, args, kind = PROGRAMS[name]
    scheduled = imported(function, *args).scheduled(backend="cpu")
    text = scheduled.to_json()
    loaded = Fusion.from_json(text)
    assert f'"kind": "{kind}"' in text
    assert (
        loaded == scheduled and loaded.schedule == scheduled.schedule and loaded.to_json() == text
    )
    results = cpu.fuse(loaded)(*args)
    assert_same_bits(results, cpu.fuse(scheduled)(*args))
    assert_keeps_promise(results, function, *args)


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_schedule_for_a_gpu_comes_back_the_same(name, cpu):
    function, args, _ = PROGRAMS[name]
    scheduled = imported(function, *args).scheduled(backend="mosaic")
    loaded = Fusion.from_json(scheduled.to_json())
    assert loaded == scheduled and loaded.schedule == scheduled.schedule


def test_a_scheduled_product_of_the_language_can_be_saved(cpu):
    with FusionGuard(Fusion()) as fusion:
        fusion.output(ops.matmul(*(fusion.input((64, 64), "float32") for _ in range(2))))
    loaded = Fusion.from_json(fusion.scheduled((64, 64), (64, 64), backend="cpu").to_json())
    x = random((64, 64))
    assert_keeps_promise(cpu.fuse(loaded)(x, x), jnp.matmul, x, x)


def test_what_xla_runs_has_no_schedule(cpu):
    with pytest.raises(FusionError, match="has no schedule, since XLA runs its"):
        imported(lambda x: jnp.fft.fft(x * 2).real, ROWS, strict=False).scheduled(backend="cpu")


def kinds_below(base):
    for kind in base.__subclasses__():
        if kind.__module__.startswith("fusedsl."):
            yield kind
        yield from kinds_below(kind)


def test_every_kind_of_expression_view_and_monoid_can_be_saved():
    for module in pkgutil.walk_packages(fusedsl.__path__, "fusedsl."):
        if not module.name.startswith(("fusedsl.backends.", "fusedsl.__main__")):
            importlib.import_module(module.name)
    tagged = {record.cls for record in (schema.EXPRS | schema.VIEWS | schema.MONOIDS).values()}
    kinds = {kind for base in (Expr, View, Monoid) for kind in kinds_below(base)}
    assert {kind.__name__ for kind in kinds - tagged} == NEVER_SAVED.keys()


def test_a_file_of_version_2_opens_and_computes_what_it_did(cpu):
    assert_keeps_promise(cpu.fuse(Fusion.from_json(VERSION_2))(*SAMPLED), sampler, *SAMPLED)


def test_a_file_with_an_unrolled_sum_opens_and_computes_what_it_did(cpu):
    loaded = Fusion.from_json((SAVED / "unrolled_v2.json").read_text())
    args = random((301, 3)), random((277, 3), seed=1)
    assert_keeps_promise(cpu.fuse(loaded)(*args), lambda x, y: abs(x[:, None] - y).sum(-1), *args)


@pytest.mark.parametrize(("dtype", "terms"), [("float32", 0), ("float32", 10**6), ("int32", 3)])
def test_a_file_cannot_have_any_sum_written_out(cpu, dtype, terms):
    with FusionGuard(Fusion()) as fusion:
        fusion.output(fusion.input((2, terms), dtype).sum(1))
    text = fusion.to_json()
    assert '"plain"' in text
    x = np.full((2, terms), 2**24 + 1 if dtype == "int32" else 1, dtype)
    total = cpu.fuse(Fusion.from_json(text.replace('"plain"', '"unrolled"')))(x)
    assert_same_bits(total, x.sum(1, dtype))


def records_in(node):
    if isinstance(node, dict):
        yield node
    for child in node.values() if isinstance(node, dict) else node if type(node) is list else ():
        yield from records_in(child)


def changed(tag, key, value):
    """The sample, with another value in its last record of a kind."""
    document = json.loads(VERSION_2)
    [*_, record] = (x for x in records_in(document) if x.get("kind") == tag)
    record[key] = value
    return json.dumps(document)


@pytest.mark.parametrize(
    ("tag", "key", "value", "message"),
    [
        ("dot", "precision", "low", "at low precision"),
        ("frame", "relation", "pow", "keys cannot be measured"),
        ("rescaled", "carried", 9, "lacks operands for a key and 9 carried values"),
        ("rescaled", "dtype", "int32", "sums in float32 or float64"),
        (
            "rescaled",
            "product",
            {"kind": "welford", "dtype": "float32"},
            "its product must be a dot",
        ),
        ("rescaled", "terms", [], "it needs terms"),
        ("rescaled", "terms", [[0, "eval"]], "there is no operation 'eval'"),
        ("rescaled", "terms", [[0, "mul"]], "'mul' lacks an operand"),
        ("rescaled", "terms", [[0, 0]], "is not one formula"),
        ("rescaled", "terms", [[0, "not"]], "a term is no formula"),
        ("rescaled", "terms", [[0, 0, 0, "select"]], "a term is no formula"),
        ("rescaled", "terms", [-1], "a term is no formula"),
        ("rescaled", "repairs", [[[1, 0]]], "a repair is no sum"),
        ("rescaled", "repairs", [[[0]]], "expected 2 entries"),
        ("gather", "slice_sizes", [1, 6], "does not fit"),
        ("gather", "slice_sizes", [2, 5], "cannot lose the axes"),
        ("gather", "dimensions", [[1], [0], [2], [], []], "has no distinct axes"),
        ("gather", "dimensions", [[1], [0], [0, 1], [], []], "is no table of starts"),
        ("gather", "dimensions", [[2], [0], [0], [], []], "cannot lie along"),
        ("gather", "dimensions", [[1], [0], [0], [], [0]], "the batch axes"),
    ],
)
def test_a_damaged_record_is_refused_with_the_cause(tag, key, value, message):
    with pytest.raises(FusionError, match=re.escape(message)):
        Fusion.from_json(changed(tag, key, value))


def test_a_formula_may_be_as_deep_as_the_limit(cpu):
    deepest = Fusion.from_json(changed("rescaled", "terms", [[0, *["neg"] * FORMULA_OPERATIONS]]))
    assert Fusion.from_json(deepest.to_json()) == deepest
    jax.eval_shape(cpu.fuse(deepest), *SAMPLED)
    with pytest.raises(LimitError, match="operations in a saved formula"):
        Fusion.from_json(changed("rescaled", "terms", [[0, *["neg"] * (FORMULA_OPERATIONS + 1)]]))
