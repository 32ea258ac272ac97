"""Sums that advance beside their extremum: which are derived, and that they keep the promise."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.nn import log_softmax, logsumexp, softmax

from checking import random, shaped
from fusedsl import explain, fuse
from fusedsl.ir.nodes import ReductionOp
from fusedsl.passes.pipeline import optimize

pytestmark = pytest.mark.usefixtures("small_machine")

LENGTH = 4133  # too long for the small machine's cache


def reductions(fn, *args):
    """Those that are left after the passes."""
    exprs = []

    def record(fusion):
        exprs.extend(optimize(fusion, 16 << 10).exprs())

    explain(fuse(fn, strict=True, passes=[record]), *args)
    return sorted(expr.label for expr in exprs if isinstance(expr, ReductionOp))


def top(x):
    return x.max(-1, keepdims=True)


def special_rows(length=LENGTH):
    """A row for each way in which a key can be special, after some ordinary ones."""
    x = 3 * random((14, length))
    x[1] = np.sort(x[1])
    x[2] += 1e4
    x[3] = -np.inf
    x[4, : length // 2] = -np.inf
    x[5, length // 2 :] = -np.inf
    x[6, length // 3] = np.inf
    x[7, length // 3] = np.nan
    x[8, : length // 2] = np.finfo(np.float32).min
    x[9] = np.finfo(np.float32).min
    x[10, -1] = 3e38
    x[11, 0] = -200
    x[12] = 0
    x[13] *= 1e-30
    return x


def scaled_norm(x, order=2):
    largest = top(abs(x))
    return largest[:, 0] * (abs(x / largest) ** order).sum(-1) ** (1 / order)


ROWS = {
    "softmax": softmax,
    "logsumexp": lambda x: logsumexp(x, -1),
    "base 2": lambda x: jnp.exp2(x - top(x)).sum(-1),
    "base 10": lambda x: (10 ** (x - top(x))).sum(-1),
    "temperature": lambda x: jnp.exp((x - top(x)) / 0.7).sum(-1),
    "softmin": lambda x: jnp.exp(x.min(-1, keepdims=True) - x).sum(-1),
    "norm": scaled_norm,
    "3-norm": lambda x: scaled_norm(x, 3),
    "entropy": lambda x: -(softmax(x) * log_softmax(x)).sum(-1),
    "entropy of exp": lambda x: -(jnp.exp(log_softmax(x)) * log_softmax(x)).sum(-1),
    "purity": lambda x: (softmax(x) ** 2).sum(-1),
}


def check_rows(backend, fn, *args):
    """Row by row, so that no large result hides the error of a small one."""
    backend.check(lambda *args: list(fn(*args)), *args)


@pytest.mark.parametrize("fn", ROWS.values(), ids=ROWS)
def test_a_long_row_takes_one_reduction(backend, fn):
    assert reductions(fn, shaped((14, LENGTH))) == ["rescaled_sum"]
    check_rows(backend, fn, special_rows())


def attention(q, k, v):
    scores = jnp.einsum("hqd,hkd->hqk", q, k).astype(jnp.float32) / 3
    visible = jnp.tril(jnp.ones(scores.shape[-2:], bool))
    weights = softmax(jnp.where(visible, scores, -jnp.inf))
    return jnp.einsum("hqk,hkd->hqd", weights.astype(v.dtype), v)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_attention_waits_for_no_reduction(backend, dtype):
    args = [random((2, 75, 9), dtype, seed) for seed in range(3)]
    assert reductions(attention, *args) == ["dot", "rescaled_dot", "rescaled_sum"]
    backend.check(attention, *args)
