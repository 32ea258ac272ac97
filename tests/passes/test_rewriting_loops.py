"""Mutators and the user's passes reach each body of a loop or a branch, exactly once."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from fusedsl import FusionError, fuse, ops
from fusedsl.ir.control_flow import nested_exprs
from fusedsl.passes.pipeline import run_user_passes
from fusedsl.passes.simplify import simplify
from fusedsl.rewriting import Mutator, StrictMutator, verify
from tests.helpers.built_fusions import built, in_jax, loops
from tests.helpers.checking import assert_same_bits

X = np.arange(15, dtype=np.int32).reshape(5, 3) % 7


def program(np_, x, times=1):
    """With an `abs` at each depth. `Doubling` turns `times` from 1 into 2."""

    def step(h, row):
        h = np_.cond(row[0] > 2, lambda: abs(h - row) * times, lambda: h + row)
        return abs(h - 9) * times, h

    return np_.scan(step, abs(x[0] - 3) * times, x)


class Doubling(Mutator):
    def visit_ElementwiseOp(self, expr):
        return expr.output * 2 if expr.operation == "abs" else None


def in_place(fusion):
    Doubling()(fusion)


def on_a_copy(fusion):
    return Doubling()(fusion.copy())


DOUBLED = in_jax(lambda np_, x: program(np_, x, times=2))(jnp.asarray(X))


def test_a_mutator_changes_bodies_but_not_those_of_a_copy():
    fusion = built(program, X, symbolic=True)
    copy, text = fusion.copy(), str(fusion)
    verify(Doubling()(fusion))
    assert_same_bits(list(fuse(fusion, strict=True)(X)), DOUBLED)
    assert str(copy) == text and copy != fusion


@pytest.mark.parametrize("own", [Doubling(), in_place, on_a_copy])
def test_a_pass_runs_once_on_each_body(own):
    assert run_user_passes(built(program, X), [own]) == Doubling()(simplify(built(program, X)))
    for function in (built(program, X), in_jax(program)):
        assert_same_bits(list(fuse(function, strict=True, passes=[own])(X)), DOUBLED)


def test_a_plain_function_gets_each_body_as_a_fusion():
    seen = []
    run_user_passes(built(program, X), [lambda fusion: seen.append(fusion.name)])
    assert seen == ["if_false", "if_true", "body", "fusion"]


def test_a_pass_reaches_the_body_of_a_gradient():
    class NoSine(Mutator):
        def visit_ElementwiseOp(self, expr):
            return expr.inputs[0] * 0 + 2 if expr.operation in ("sin", "cos") else None

    def last(x):
        return lax.scan(lambda h, _: (jnp.sin(h), None), x, length=3)[0].sum()

    gradient = jax.grad(fuse(last, strict=True, passes=[NoSine()]))(jnp.ones(19))
    assert gradient.tolist() == [8] * 19


def test_a_loop_that_nothing_changes_keeps_its_identity():
    fusion = built(loops, X, np.int32(9), symbolic=True)
    before = list(nested_exprs(fusion.exprs()))
    assert list(nested_exprs(Mutator()(fusion).exprs())) == before


def test_a_handler_gets_a_loop_after_its_body_and_can_replace_it():
    class Skipping(Mutator):
        def visit_Expr(self, expr):
            seen.append(expr.label)

        def visit_WhileOp(self, expr):
            assert seen[-2:] == ["lt", "neg"]
            return list(expr.inputs[expr.carried])

    seen = []
    fusion = built(lambda _, x: ops.while_loop(lambda y: y.sum() < 0, ops.negative, x), X)
    assert Skipping()(fusion).outputs[0] is fusion.inputs[0]


def test_an_extent_that_is_made_constant_reaches_the_results_of_a_loop():
    fusion, mutator = built(loops, X, np.int32(9), symbolic=True), Mutator()
    mutator.register(fusion.inputs[0].shape[0], 5)
    verify(mutator(fusion))
    assert fusion.outputs[-1].shape == (5, 5)
    assert_same_bits(list(fuse(fusion, strict=True)(X, 90)), in_jax(loops)(X, 90))


def test_a_failure_in_a_body_leaves_the_fusion_as_it_was():
    class OnlyViews(StrictMutator):
        def visit_ViewOp(self, expr):
            return ops.copy(expr.output)

    fusion = built(lambda _, x: ops.scan(lambda h, row: (h + row, ()), x[0], x)[0], X)
    text = fusion.to_json()
    with pytest.raises(FusionError, match="OnlyViews has no visit_ElementwiseOp"):
        OnlyViews()(fusion)
    assert fusion.to_json() == text
