"""A gradient that is taken inside `fuse` is centred too, and only where that changes nothing."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.workloads import with_backward
from fusedsl.frontend.importer import import_jaxpr
from fusedsl.jaxpr.centring import centre_cotangents
from fusedsl.jaxpr.residuals import find_tiled
from fusedsl_primitives import flatten
from tests.helpers.attention import with_a_dominant_key
from tests.helpers.checking import assert_keeps_promise, in_float64, op_by_op, random

pytestmark = pytest.mark.usefixtures("exact_products")


def in_kernels(jaxpr):
    return find_tiled(import_jaxpr(jaxpr, "step"))


def normalized(scores, axis=-1):
    terms = jnp.exp(scores - jax.lax.stop_gradient(scores.max(axis, keepdims=True)))
    return terms / terms.sum(axis, keepdims=True)


def by_a_custom_rule(scores):
    with jax.softmax_custom_jvp(True):
        return jax.nn.softmax(scores)


def heads_inside(q, k, v):
    q, k, v = (x.swapaxes(0, 1) for x in (q, k, v))
    weights = jax.nn.softmax(jnp.einsum("qhd,khd->hqk", q, k) / 8)
    return jnp.einsum("hqk,khd->qhd", weights, v).swapaxes(0, 1)


FORMS = {
    "softmax": lambda q, k, v: jax.nn.softmax(q @ k.mT / 8) @ v,
    "by hand": lambda q, k, v: normalized(q @ k.mT / 8) @ v,
    "custom rule": lambda q, k, v: by_a_custom_rule(q @ k.mT / 8) @ v,
    "down the columns": lambda q, k, v: (v.mT @ normalized(k @ q.mT / 8, -2)).mT,
    "heads inside": heads_inside,
}


@pytest.mark.sweep("softmax", "by hand")
@pytest.mark.parametrize("name", FORMS)
def test_a_dominant_key_gets_a_better_gradient_than_in_jax(cpu, name):
    step, args = with_backward(FORMS[name]), with_a_dominant_key(12, (3, 301, 40))
    exact = in_float64(step, *args)[2]
    ours, jaxs = (
        abs(x[1][1] - exact).max() for x in (cpu.fuse(step)(*args), op_by_op(step, *args))
    )
    assert ours < jaxs / 2


def with_a_backward_pass(of_scores):
    def step(cotangent, q, k, v):
        weights = normalized(q @ k.mT / 8)
        result = weights @ v
        of_weights = jnp.einsum("hid,hjd->hij", cotangent, v)
        return result, of_scores(weights, of_weights) @ k

    return step


def mean(p, x, axis=-1):
    return (p * x).sum(axis, keepdims=True)


# From the weights and their cotangent, each with whether a number may be added to a row of that.
BACKWARD_PASSES = {
    "right": (lambda p, x: p * (x - mean(p, x)), True),
    "with a sum": (lambda p, x: p * x + p * -mean(p, x), True),
    "another sign": (lambda p, x: p * (x + mean(p, x)), False),
    "another axis": (lambda p, x: p * (x - mean(p, x, -2)), False),
    "another row's mean": (lambda p, x: p * (x - mean(p, x)[..., 0][:, None]), False),
    "other weights": (lambda p, x: p * (x - mean(p * p, x)), False),
    "not linear": (lambda p, x: p * (x * x - mean(p, x * x)), False),
    "with an extremum": (lambda p, x: (d := p * (x - mean(p, x))) - d.max(-1)[..., None], False),
    "read beside": (lambda p, x: p * (x - mean(p, x)) + x / 100, False),
}


@pytest.mark.sweep("right", "another sign", "with an extremum")
@pytest.mark.parametrize("name", BACKWARD_PASSES)
def test_only_a_backward_pass_that_cancels_it_is_centred(cpu, name):
    of_scores, is_centred = BACKWARD_PASSES[name]
    step, args = with_a_backward_pass(of_scores), [random((2, 301, 24), seed=n) for n in range(4)]
    jaxpr, _ = flatten(jax.make_jaxpr(step)(*args))
    assert (centre_cotangents(jaxpr, in_kernels) is not jaxpr) == is_centred
    assert_keeps_promise(cpu.fuse(step)(*args), step, *args)


def test_a_product_is_not_its_own_cotangent():
    def replicator(q, k, payoffs):
        shares = normalized(q @ k.T / 8)
        fitness = shares @ payoffs
        return shares * (fitness - mean(shares, fitness))

    args = [random(shape, seed=n) for n, shape in enumerate([(301, 24), (301, 24), (301, 301)])]
    jaxpr, _ = flatten(jax.make_jaxpr(replicator)(*args))
    assert centre_cotangents(jaxpr, in_kernels) is jaxpr


@pytest.mark.sweep("cpu-cotangent-inf-True", "cpu-value-nan-False")
@pytest.mark.parametrize("is_inside", [True, False])
@pytest.mark.parametrize("odd", [np.inf, np.nan])
@pytest.mark.parametrize("place", [0, 3], ids=["cotangent", "value"])
def test_what_is_not_finite_spreads_as_in_jax(backend, is_inside, odd, place):
    def function(q, k, v, bias):
        return jax.nn.softmax(q @ k.mT / 8 + bias) @ v

    args = [random(shape, seed=n) for n, shape in enumerate([(2, 301, 24)] * 4 + [(2, 301, 301)])]
    args[place][0, 5, 7] = odd
    step = with_backward(function)
    fused = backend.fuse(step) if is_inside else jax.jit(with_backward(backend.fuse(function)))
    assert_keeps_promise(fused(*args), step, *args)
