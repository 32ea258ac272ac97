"""Visitors, mutators, the verifier, and a user's own pass."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fusedsl import Fusion, FusionError, FusionGuard, fuse, ops
from fusedsl.api.fusions import as_function
from fusedsl.ir.tensor import define
from fusedsl.ir.views import Slice
from fusedsl.passes import pipeline
from fusedsl.rewriting import (
    ElementwiseOp,
    Mutator,
    StrictMutator,
    StrictVisitor,
    ViewOp,
    Visitor,
    verify,
)
from tests.helpers.built_fusions import built, labels, softmax
from tests.helpers.checking import assert_same_bits, op_by_op, random

X, Y = random((5, 19)), random((5, 19), seed=1)


def computes(fusion, reference, *args):
    verify(fusion)
    assert_same_bits(op_by_op(as_function(fusion), *args), op_by_op(reference, *args))


class Kinds(Visitor):
    def visit_ReductionOp(self, expr):
        return f"over {expr.axes}"

    def visit_Val(self, val):
        return "a value"


class StrictKinds(Kinds, StrictVisitor):
    pass


def test_a_visitor_takes_the_nearest_handler():
    fusion = softmax()
    assert [Kinds().visit(expr) for expr in fusion.exprs()[:2]] == ["over (1,)", None]
    assert {StrictKinds().visit(x) for x in (*fusion.inputs, fusion.one)} == {"a value"}
    with pytest.raises(FusionError, match="StrictKinds has no visit_ViewOp for T2"):
        StrictKinds().visit(fusion.exprs()[1])


class SineForExp(Mutator):
    def visit_ElementwiseOp(self, expr):
        return ops.sin(expr.inputs[0]) if expr.operation == "exp" else None


def test_only_what_changes_is_rebuilt():
    fusion = built(lambda np_, x: (np_.exp(np_.exp(-x)) * 2, np_.cos(x).sum(0)), X, symbolic=True)
    changed, untouched = fusion.outputs
    negated, domain, line = fusion.exprs()[0], untouched.domain, changed.definition.location
    mutator = SineForExp()
    assert mutator(fusion) is fusion
    computes(fusion, lambda x: (jnp.sin(jnp.sin(-x)) * 2, jnp.cos(x).sum(0)), X)
    assert labels(fusion) == ["neg", "sin", "sin", "full", "broadcast", "mul", "cos", "sum"]
    assert fusion.exprs()[0] is negated and fusion.outputs[1] is untouched is mutator.mutated(
        untouched
    )
    assert untouched.domain is domain
    assert fusion.outputs[0] is mutator.mutated(changed) and changed not in fusion
    assert fusion.outputs[0].definition.location == line
    assert [expr.label for expr in negated.output.uses] == ["sin"]


def test_a_pass_that_finds_nothing_changes_nothing():
    fusion = built(lambda np_, x: [np_.cos(x), -x][1], X)
    before = fusion.to_json()
    assert SineForExp()(fusion).to_json() == before


def test_registered_values():
    with FusionGuard(Fusion()) as fusion:
        x, y = (fusion.input(X.shape, X.dtype) for _ in "xy")
        sine = ops.sin(x)
        fusion.output(sine - y, sine)
        mutator = Mutator()
        mutator.register(sine, sine * sine)  # which goes on reading the old one
    computes(mutator(fusion), lambda x, y: (jnp.sin(x) ** 2 - y, jnp.sin(x) ** 2), X, Y)
    mutator.register(x, y)
    mutator.register(y, x)
    computes(mutator(fusion), lambda x, y: (jnp.sin(y) ** 2 - x, jnp.sin(y) ** 2), X, Y)


def test_a_handler_may_register_instead_of_returning():
    class Registering(Mutator):
        def visit_ElementwiseOp(self, expr):
            self.register(expr.output, ops.sin(expr.inputs[0]))

    fusion = Registering()(built(lambda np_, x: np_.exp(np_.exp(x)).T, X))
    computes(fusion, lambda x: jnp.sin(jnp.sin(x)).T, X)


def test_a_handler_may_register_a_scalar():
    with FusionGuard(Fusion()) as fusion:
        x = fusion.input((None,), "float32")
        fusion.output(ops.exp(x) * x.shape[0])

    class Registering(Mutator):
        def visit_ElementwiseOp(self, expr):
            if expr.operation == "exp":
                self.register(x.shape[0], len(X[0]))

    computes(Registering()(fusion), lambda x: jnp.exp(x) * len(x), X[0])
    assert "full(19)" in str(fusion)


@pytest.mark.parametrize(
    ("new", "factor"),
    [
        (lambda x, s, t: 2.0, 2.0),
        (lambda x, s, t: t, 7.0),
        (lambda x, s, t: s + t, 12.0),
        (lambda x, s, t: x.shape[0] / 2, 9.5),
    ],
)
@pytest.mark.parametrize("in_handler", [False, True])
def test_a_scalar_argument_is_replaced_wherever_it_is_read(new, factor, in_handler):
    with FusionGuard(Fusion()) as fusion:
        x, s, t = fusion.input((None,), "float32"), fusion.scalar(float), fusion.scalar(float)
        fusion.output(ops.exp(x) * s + (s + 1))

    class Replacing(Mutator):
        def visit_ElementwiseOp(self, expr):
            if in_handler and expr.operation == "exp":
                self.register(s, new(x, s, t))

    mutator = Replacing()
    if not in_handler:
        mutator.register(s, new(x, s, t))
    result = fuse(mutator(fusion), strict=True)(X[0], 5.0, 7.0)
    np.testing.assert_allclose(result, np.exp(X[0]) * factor + (factor + 1), rtol=1e-6)


def test_a_replacement_has_one_value_as_an_extent_and_as_a_number():
    with FusionGuard(Fusion()) as fusion:
        s, t = fusion.scalar(int), fusion.scalar(int)
        fusion.output(ops.full((s,), s) + t)
    mutator = Mutator()
    mutator.register(s, t + 1)
    mutator.register(t, 50)
    np.testing.assert_array_equal(fuse(mutator(fusion), strict=True)(9, 2), [53, 53, 53])


def test_registering_changes_nothing_before_the_pass():
    with FusionGuard(Fusion()) as fusion:
        x, s = fusion.input((None,), "float32"), fusion.scalar(float)
        fusion.output(x * s)
    before = fusion.to_json()
    Mutator().register(s, 2.0)
    assert fusion.to_json() == before


def test_an_extent_that_a_handler_replaces_is_checked_at_the_call():
    with FusionGuard(Fusion()) as fusion:
        x = fusion.input((None,), "float32")
        fusion.output(x.mean())

    class Fixing(Mutator):
        def visit_ReductionOp(self, expr):
            self.register(x.shape[0], 3)

    mean = fuse(Fixing()(fusion), strict=True)
    assert mean(np.ones(3, "float32")) == 1
    with pytest.raises(FusionError, match="assumes that n0 == 3, but got 6"):
        mean(np.ones(6, "float32"))


def test_a_complex_argument_is_replaced_too():
    with FusionGuard(Fusion()) as fusion:
        x, s = fusion.input((None,), "float32"), fusion.scalar(complex)
        fusion.output(x * s)
    mutator = Mutator()
    mutator.register(s, 2 + 3j)
    np.testing.assert_allclose(fuse(mutator(fusion), strict=True)(X[0], 5j), X[0] * (2 + 3j))


def test_replacing_an_extent_rebuilds_shapes_and_domains():
    fusion = built(lambda _, x, y: (x[:, 1:].mean(1), -y), X, Y, symbolic=True)
    fusion.assume_positive(fusion.inputs[0])
    untouched, mutator = fusion.outputs[1], Mutator()
    mutator.register(fusion.inputs[0].shape[1], 19)
    computes(mutator(fusion), lambda x, y: (x[:, 1:].sum(1) / jnp.full(5, 18.0), -y), X, Y)
    assert fusion.inputs[0].shape[1] == 19 and fusion.outputs[1] is untouched
    total = next(expr for expr in fusion.exprs() if expr.label == "sum")
    assert total.output.domain.logical[1].extent == 18
    assert "assume" in str(fusion) and Fusion.from_json(fusion.to_json()) == fusion
    with pytest.raises(FusionError, match=re.escape("has shape (5, 18), not (5, 19)")):
        fuse(fusion)(X[:, 1:], Y)


@pytest.mark.parametrize(
    ("pair", "message"),
    [
        (lambda x, n: (x, x > 0), "bool[5, 19] cannot replace T0: float32[5, 19]"),
        (lambda x, n: (x, x.T), "float32[19, 5] cannot replace"),
        (lambda x, n: (x, n), "the int scalar n0 cannot replace the TensorView T0"),
        (lambda x, n: (n, x), "the TensorView T0 cannot replace the int scalar n0"),
        (lambda x, n: (n, n / 2), "the float scalar (n0 / 2) cannot replace"),
        (lambda x, n: (x, Fusion().input(x.shape, x.dtype)), "belongs to another Fusion"),
    ],
)
def test_a_replacement_of_another_kind_is_refused(pair, message):
    with FusionGuard(Fusion()) as fusion, pytest.raises(FusionError, match=re.escape(message)):
        Mutator().register(*pair(fusion.input(X.shape, X.dtype), fusion.scalar(int)))


class Narrowing(SineForExp):
    def visit_ReductionOp(self, expr):
        return expr.output.astype("float16") if expr.label == "sum" else None


class StrictSine(SineForExp, StrictMutator):
    def visit_ReductionOp(self, expr):
        return None


@pytest.mark.parametrize(
    ("mutator", "message"), [(Narrowing, "the types differ"), (StrictSine, "has no visit_ViewOp")]
)
def test_a_pass_that_fails_leaves_the_fusion_as_it_was(mutator, message):
    fusion = softmax()
    with pytest.raises(FusionError, match=message):
        mutator()(fusion)
    assert fusion.to_json() == softmax().to_json()


def test_a_speculative_pass_rolls_back():
    fusion = softmax()
    mark = fusion.mark()
    assert SineForExp()(fusion) != softmax()
    fusion.rollback(mark)
    verify(fusion)
    assert fusion.to_json() == softmax().to_json()


def _reorder(fusion, x):
    fusion.container.put_last(x)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f, x: define(ElementwiseOp((x, x.T), "add", x.dtype)), "must be equal"),
        (lambda f, x: define(ElementwiseOp((x, x > 0), "add", x.dtype)), "takes operands of"),
        (lambda f, x: define(ElementwiseOp((x,), "not", x.dtype)), "does not take float32"),
        (lambda f, x: define(ViewOp((x,), Slice((0, 0), (6, 1), (1, 1)))), "not a range within 5"),
        (lambda f, x: setattr(f.outputs[0], "shape", (5,)), "other types than it gives"),
        (lambda f, x: f.outputs.append(softmax().outputs[0]), "is not in it"),
        (lambda f, x: f.inputs.clear(), "have no definition"),
        (lambda f, x: f.aliases.update({1: 0}), "there is no output 1"),
        (_reorder, "needs T0, which does not come before it"),
    ],
)
def test_the_verifier(damage, message):
    with FusionGuard(built(lambda _, x: -x, X)) as fusion:
        damage(fusion, fusion.inputs[0])
    with pytest.raises(FusionError, match=message):
        verify(fusion)


def test_the_verifier_runs_between_the_built_in_passes(monkeypatch):
    def faulty(fusion, cache_bytes):
        _reorder(fusion, fusion.inputs[0])
        return fusion

    monkeypatch.setattr(pipeline, "make_online", faulty)
    with pytest.raises(FusionError, match="is not well formed"):
        fuse(lambda x: x * 3 + 1, strict=True)(X)


def test_a_users_pass_rewrites_jax_code(backend):
    options = {"backend": backend.name, "interpret": backend.interpret, "strict": True}
    fused = fuse(lambda x: jnp.exp(x) * 2, passes=[SineForExp()], **options)
    np.testing.assert_array_max_ulp(fused(X), jnp.sin(X) * 2, 4)


def test_a_users_pass_meets_what_is_left_to_xla_and_keeps_effects_in_order():
    printed = []

    def noisy(x):
        jax.debug.callback(lambda x: printed.append("first"), jnp.exp(x), ordered=True)
        jax.debug.callback(lambda x: printed.append("second"), x, ordered=True)
        return jnp.sort(jnp.exp(x))

    result = fuse(noisy, passes=[SineForExp()])(X)
    jax.effects_barrier()
    assert printed == ["first", "second"] and result.shape == X.shape


@pytest.mark.parametrize(
    ("own", "message"),
    [
        (lambda fusion: 3, "gave int, not a Fusion or None"),
        (lambda fusion: fusion.outputs.clear(), "changed the types of the inputs or the outputs"),
        (lambda fusion: _reorder(fusion, fusion.inputs[0]), "after the pass <lambda>, "),
    ],
)
def test_a_faulty_pass_is_caught(own, message):
    with pytest.raises(FusionError, match=message):
        fuse(lambda x: -x, strict=True, passes=[own])(X)
