"""What a step may do to its carries, under each strategy that takes them into a program."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.helpers.checking import random, small_integers


def swapped(a, b, xs):
    return lax.scan(lambda c, x: ((c[1], c[0] + x), c[0]), (a, b), xs)


def rotated(a, b, xs):
    return lax.scan(lambda c, x: ((c[1], c[2], c[0]), c[2] * x), (a, b, a - b), xs, reverse=True)


def aliased(a, b, xs):
    def step(carry, x):
        both = carry[0] - carry[1] * 2 + x
        return (both, both), (both, both, x, a)

    return lax.scan(step, (a, a), xs)


def flipped(a, b, xs):
    return lax.scan(lambda c, x: ((c[0][::-1] + x, c[1][::-1]), c[1]), (a, b), xs)


def replaced_by_others(a, b, xs):
    return lax.scan(lambda c, x: ((x, b, jnp.ones_like(a)), c[0] + c[1] + c[2]), (a, a, a), xs)


def exchanged_elements(a, b, xs):
    def step(c, x):
        i, j = x[0].astype(int), x[-1].astype(int)
        return c.at[i].set(c[j]).at[j].set(c[i]), c[i]

    return lax.scan(step, a, xs), a


def old_value_after_update(a, b, xs):
    def step(c, x):
        new = lax.dynamic_update_slice(c[0], x[:1], [x[0].astype(int)])
        return (new, new - c[0] + c[1]), c[0]

    return lax.scan(step, (a, b), xs)


def shifted_over_itself(a, b, xs):
    return lax.scan(lambda c, x: (c.at[1:].set(c[:-1] + x[1:]), None), a, xs)[0]


def counted_by_data(a, b, xs):
    def step(s):
        return s[0] + 1, s[2].at[s[0]].add(1), s[1] * 2

    return lax.while_loop(lambda s: s[0] < b[0] + len(xs), step, (0, a, b))


def updated_in_branches(a, b, xs):
    def step(c, x):
        ways = [lambda p, q: (q, p), lambda p, q: (p.at[1].set(x[0]), p), lambda p, q: (p, q - x)]
        return lax.switch(x[0].astype(int), ways, *c), c[0]

    return lax.scan(step, (a, b), xs)


def nested(a, b, xs):
    def outer(c, x):
        inner = lax.fori_loop(0, x[0].astype(int), lambda i, d: d.at[i].add(c[i] + b[i]), c)
        return inner, lax.scan(lambda s, y: (s + y, s), c[0], inner)[1]

    return lax.scan(outer, a, xs)


PROGRAMS = [
    swapped,
    rotated,
    aliased,
    flipped,
    replaced_by_others,
    exchanged_elements,
    old_value_after_update,
    shifted_over_itself,
    counted_by_data,
    updated_in_branches,
    nested,
]


# Three elements are scalars, 21 are written out as vectors, and 601 take loops.
@pytest.mark.sweep("*-3-37", "*-601-0", "nested-*", "exchanged*")
@pytest.mark.parametrize(
    ("size", "batch"), [(3, 0), (21, 0), (601, 0), (3, 37), (41, 70), (601, 3)]
)
@pytest.mark.parametrize("program", PROGRAMS)
def test_a_carry_keeps_its_bits(cpu, program, size, batch):
    shapes = [(size,), (size,), (5, size)]
    args = [small_integers(*[batch][:batch], *x, seed=n) for n, x in enumerate(shapes)]
    function = jax.vmap(program) if batch else program
    assert any(name.startswith("loop_in") for name in cpu.schedulers(function, *args))
    cpu.check_exact(function, *args)


@pytest.mark.parametrize("steps", [0, 1])
@pytest.mark.parametrize("program", [rotated, exchanged_elements, counted_by_data])
def test_no_step_or_one(cpu, program, steps):
    args = small_integers(19, 7), -abs(small_integers(19, 7, seed=1)), small_integers(19, steps, 7)
    function = jax.vmap(program)
    expected = jax.jit(function)(*args)
    jax.tree.map(np.testing.assert_array_equal, cpu.fuse(function)(*args), expected)


def test_empty_carries_and_rows(cpu):
    def function(a, xs):
        return lax.scan(lambda c, x: ((c[0] + x, c[1] + 1), c[0]), (a, 0), xs)

    cpu.check_exact(function, random((0, 3)), random((4, 0, 3)))


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint32", "bfloat16", "float16", "float64"])
def test_types(cpu, x64, dtype):
    def function(a, xs):
        return lax.scan(lambda c, x: (jnp.maximum(c[::-1], x) + x, c), a, xs)

    cpu.check_exact(jax.vmap(function), random((21, 3), dtype), random((21, 18, 3), dtype))


def test_a_key_in_the_carry(cpu):
    def chain(seed):
        def step(key, _):
            key, draw = jax.random.split(key)
            return key, jax.random.bits(draw, (5,))

        return lax.scan(step, jax.random.key(seed), length=6)[1]

    cpu.check_exact(chain, jnp.int32(3))
    cpu.check_exact(jax.vmap(chain), jnp.arange(19))


def test_a_cascade_overlaps_steps_with_the_same_bits(cpu):
    def cascade(signal):
        def step(levels, x):
            updated = []
            for level in levels:
                updated.append(x := level + (x - level) / 3)
            return updated, lax.cond(x > 0, jnp.sqrt, jnp.negative, x)

        return lax.scan(step, [0.0] * 16, signal, reverse=True)

    signal = random((259,))
    [kernel] = cpu.explain(cascade, signal).kernels
    assert "< 64:" in kernel.ir
    levels, expected = np.zeros(16, "float32"), []
    for x in signal[::-1]:
        for n in range(16):
            levels[n] = x = levels[n] + (x - levels[n]) / np.float32(3)
        expected.append(np.sqrt(x) if x > 0 else -x)
    np.testing.assert_array_equal(cpu.fuse(cascade)(signal)[1], expected[::-1])
