"""Kernels write over donated arguments and carries, and add no copy that `jax.jit` would not."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

from fusedsl import explain, fuse
from fusedsl.report.cuts import IN_PLACE
from tests.helpers.checking import assert_same_bits, needs_triton, op_by_op, random, shaped
from tests.helpers.cuda_lowering import lower_for_cuda

X, Y, Z = (random((131, 67), "int32", seed) for seed in range(3))


def mixed(x, y):
    return (x * y + 3) ^ (x >> 2)


def by_rows(x):
    return x - x.max(-1, keepdims=True)


def leapfrog(state):
    position, speed = state
    speed = speed + (jnp.roll(position, 1, 0) ^ position)
    return position + speed, speed


def whole(function):
    return lambda wrap: wrap(function)


def repeated(step):
    return lambda x, y: lax.fori_loop(0, 5, lambda _, x: step(x, y), x)


def until_five(x, y):
    return lax.while_loop(lambda s: s[1] < 5, lambda s: (mixed(s[0], y), s[1] + 1), (x, 0))[0]


# From `fuse` to a program whose first argument is donated, and that needs no second buffer for it.
WITHOUT_COPY = {
    "elementwise": (whole(mixed), X, Y),
    "rows": (whole(by_rows), X),
    "after a sum of all": (whole(lambda x, y: (t := mixed(x, y)) - t.sum()), X, Y),
    "swapped": (whole(lambda s: (s[1] * 3, s[0] + s[1])), (X, Y)),
    "with a narrow copy": (
        whole(lambda s, y: (new := mixed(s[0], y), new.astype("int16"))),
        (X, X.astype("int16")),
        Y,
    ),
    "reshaped": (whole(lambda x: by_rows(x.reshape(67, 131)).reshape(x.shape)), X),
    "reshaped outside": (
        lambda wrap: lambda x: wrap(by_rows)(x.reshape(67, 131)).reshape(x.shape),
        X,
    ),
    "updated first, outside": (lambda wrap: lambda x, y: wrap(mixed)(x.at[3].set(1), y), X, Y),
    "updated last, outside": (lambda wrap: lambda x, y: wrap(mixed)(x, y).at[3].set(1), X, Y),
    "read by another kernel": (whole(lambda x, y: (x[::-1, 0] * 3, mixed(x, y))[::-1]), X, Y),
    "read by the caller": (
        lambda wrap: (
            lambda x, y: wrap(lambda x, y, t: (mixed(x, y), t + 1))(x, y, jnp.sort(x[:, 0]))
        ),
        X,
        Y,
    ),
    "neighbours, then the element": (whole(leapfrog), (X, Y)),
    "in a loop": (whole(repeated(mixed)), X, Y),
    "in a while loop": (whole(until_five), X, Y),
    "in the caller's loop": (lambda wrap: repeated(wrap(mixed)), X, Y),
    "around a loop": (whole(lambda x, y: mixed(repeated(mixed)(mixed(x, y), y), y)), X, Y),
    "in a branch": (whole(lambda x, y: lax.cond(y[0, 0] != 0, mixed, lambda x, _: x, x, y)), X, Y),
    "in nested jits": (lambda wrap: jax.jit(jax.jit(wrap(mixed))), X, Y),
    "called three times": (
        lambda wrap: (lambda f: lambda x, y: f(f(f(x, y), y), y))(wrap(mixed)),
        X,
        Y,
    ),
    "called on two arrays": (
        lambda wrap: (lambda f: lambda s, y: (f(s[0], y), f(s[1], y)))(wrap(mixed)),
        (X, Z),
        Y,
    ),
}
# These need the old array, or another one's, while they write. `jax.jit` copies as well.
WITH_COPY = {
    "shifted": (whole(lambda x: mixed(x, jnp.roll(x, 1, 0))), X),
    "reversed": (whole(lambda x: x[::-1] * 3), X),
    "swapped apart": (whole(lambda s: (s[1] * 3, s[0] * 5)), (X, Y)),
    "returned too": (whole(lambda s: (s[1], mixed(*s))), (X, Y)),
    "read afterwards": (
        lambda wrap: lambda x, y: (new := wrap(mixed)(x, y), (new ^ x).sum()),
        X,
        Y,
    ),
    "passed twice": (lambda wrap: lambda x: wrap(lambda x, y: x + y[::-1])(x, x), X),
    "passed twice, reshaped": (
        lambda wrap: lambda x: wrap(lambda x, y: x + y[::-1].reshape(x.shape))(x, x.ravel()),
        X,
    ),
}
PROGRAMS = WITHOUT_COPY | WITH_COPY


def donating(function, *args):
    return jax.jit(function, donate_argnums=0).lower(*args).compile()


def large_copies(compiled):
    """Count them outside XLA's loop fusions, in which a copy is no work."""
    text = re.sub(r"(?ms)^%(fused|wrapped)\w*computation.*?^}", "", compiled.as_text())
    shapes = re.findall(r"%(?:wrapped_|bitcast_)?copy[\w.]* = \w+\[([\d,]+)\]", text)
    return sum(math.prod(map(int, shape.split(","))) >= X.size for shape in shapes)


def temporary_bytes(compiled):
    return compiled.memory_analysis().temp_size_in_bytes


def on_copies(function, state, *rest):
    return function(jax.tree.map(jnp.array, state), *rest)


@pytest.mark.parametrize("name", PROGRAMS)
def test_no_more_copies_than_under_jit(cpu, name):
    make, *args = PROGRAMS[name]
    plain, fused = make(lambda f: f), donating(make(cpu.fuse), *args)
    assert_same_bits(on_copies(fused, *args), op_by_op(plain, *args))
    if name in WITH_COPY:
        assert large_copies(fused) <= large_copies(donating(plain, *args))
    else:
        assert not large_copies(fused) and temporary_bytes(fused) < X.nbytes / 4


@pytest.mark.sweep("cpu-*", "gpu-rows", "gpu-shifted")
@pytest.mark.parametrize("name", PROGRAMS)
def test_right_when_many_programs_share_the_array(backend, small_machine, name):
    make, *args = PROGRAMS[name]
    results = on_copies(jax.jit(make(backend.fuse), donate_argnums=0), *args)
    assert_same_bits(results, op_by_op(make(lambda f: f), *args))


@pytest.mark.parametrize("shape", [(), (1,), (0, 3), (1, 1, 5), (2051,)])
def test_degenerate_shapes(cpu, shape):
    x, y = random(shape, "int32"), random(shape, "int32", seed=1)
    results = on_copies(jax.jit(cpu.fuse(mixed), donate_argnums=0), x, y)
    assert_same_bits(results, op_by_op(mixed, x, y))


def test_what_is_not_donated_is_not_overwritten(cpu):
    """JAX lowers the two calls as one, so neither writes in place."""
    step = cpu.fuse(mixed)
    lowered = jax.jit(lambda x, z: (step(x, Y), step(z, Y)), donate_argnums=0).lower(X, Z)
    assert "operand_alias" not in lowered.as_text()
    assert "operand_alias" not in jax.jit(step).lower(X, Y).as_text()
    assert "operand_alias" in jax.jit(step, donate_argnums=0).lower(X, Y).as_text()


@pytest.mark.parametrize("name", [pytest.param("triton", marks=needs_triton), "mosaic"])
def test_a_gpu_overwrites(name):
    x, fused = shaped((256, 128), "int32"), fuse(mixed, backend=name, strict=True)
    text = lower_for_cuda(fused, x, x, donated=0)
    assert name in text and "operand_index" in text


def test_a_loop_of_xla_that_updates_in_place_takes_one_step_at_a_time(cpu, loops_in_xla):
    def calls(step):
        text = jax.jit(cpu.fuse(repeated(step))).lower(X, Y).compile().as_text()
        return text.count('custom_call_target="fusedsl')

    assert calls(mixed) == 1 < calls(lambda x, y: mixed(jnp.roll(x, 1, 0), y))


OPTIMIZERS = {
    "adamw": optax.adamw(1e-2),
    "clipped": optax.chain(optax.clip_by_global_norm(1.0), optax.adam(1e-2, mu_dtype="bfloat16")),
    "accumulating": optax.MultiSteps(optax.adam(1e-2), 2),
}


@pytest.mark.parametrize("optimizer", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_a_whole_training_step(optimizer):
    """Without clipping, only a wait orders each update after the product that reads the weights."""

    def loss(weights, x):
        for matrix in weights:
            x = jnp.tanh(x @ matrix)
        return (x * x).mean()

    def step(state, x):
        updates, moments = optimizer.update(jax.grad(loss)(state[0], x), state[1], state[0])
        return optax.apply_updates(state[0], updates), moments

    weights = [random((263, 263), seed=seed) / 16 for seed in range(5)]
    args = (weights, optimizer.init(weights)), random((67, 263))
    fused = donating(fuse(step), *args)
    assert_same_bits(on_copies(fused, *args), fuse(step)(*args))
    assert not large_copies(fused)
    assert temporary_bytes(fused) < sum(x.nbytes for x in jax.tree.leaves(args[0])) / 2


def test_leaves_that_are_updated_in_place_share_a_launch(cpu, small_machine):
    def step(leaves):
        return [by_rows(x) for x in leaves]

    leaves = [random((131, 67 + n), "int32") for n in range(5)]
    donated = jax.jit(cpu.fuse(step), donate_argnums=0)
    [kernel] = explain(donated, leaves).kernels
    assert (kernel.scheduler, kernel.in_place) == ("siblings", 5)
    assert temporary_bytes(donated.lower(leaves).compile()) < X.nbytes / 4
    assert_same_bits(on_copies(donated, leaves), op_by_op(step, leaves))


def test_explain_sees_the_outermost_donation_only(cpu):
    donated = jax.jit(cpu.fuse(leapfrog), donate_argnums=0)
    report = explain(donated, (X, Y))
    assert [kernel.in_place for kernel in report.kernels] == [1, 1]
    assert [cut.reason for cut in report.cuts] == [IN_PLACE.reason]
    assert "updates 1 array in place" in str(report)
    own = explain(fuse(leapfrog, donate_argnums=0, backend="cpu", strict=True), (X, Y))
    assert [kernel.in_place for kernel in own.kernels] == [1, 1]
    inside = explain(lambda state: donated(state)[0] + 1, (X, Y))
    assert [kernel.in_place for kernel in inside.kernels] == [0]


def test_the_gradient_of_a_tied_embedding_is_one_array():
    """XLA scatters into the product, and makes it the right way round."""

    def step(table, tokens):
        gradient = jax.grad(lambda table: jnp.tanh(table[tokens] @ table.T).sum())(table)
        return table - gradient / jnp.linalg.norm(gradient)

    table, tokens = random((4099, 256)), np.arange(0, 40, 5)
    fused = donating(fuse(step), table, tokens)
    assert temporary_bytes(fused) < 1.25 * table.nbytes
    np.testing.assert_allclose(on_copies(fused, table, tokens), step(table, tokens), atol=1e-5)
