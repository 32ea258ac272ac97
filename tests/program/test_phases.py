"""Loops over large arrays, as one launch with phases."""

import math
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from fusedsl.backends import registry
from fusedsl.backends.cpu.passes.nontemporal import streamed_outputs
from fusedsl.kernel.nodes import launches_of
from fusedsl.machine.facts import Memory
from tests.helpers.checking import (
    assert_keeps_promise,
    assert_same_bits,
    op_by_op,
    random,
    shaped,
    small_integers,
)

pytestmark = pytest.mark.usefixtures("small_machine")

PHASES = "loop_in_phases"
A, B, C = (random((37, 53), seed=seed) for seed in range(3))


def blur(u):
    padded = jnp.pad(u, 1)
    return 0.25 * (padded[:-2, 1:-1] + padded[2:, 1:-1] + padded[1:-1, :-2] + padded[1:-1, 2:])


def heat(u):
    return u + 0.5 * (blur(u) - u)


def mix(u):
    """Couple all elements, by arithmetic that is exact in any order."""
    return u * 0.5 + jnp.max(u) * 0.125


def steps(body, carry, length):
    return lax.scan(lambda carry, _: (body(carry), None), carry, length=length)[0]


def repeat(body, carry, times):
    return lax.fori_loop(0, times, lambda _, carry: body(carry), carry)


def driver_of(cpu, fn, *args):
    [kernel] = (x for x in cpu.explain(fn, *args).kernels if x.scheduler == PHASES)
    return kernel


def launches_in_loop(cpu, fn, *args):
    """List the kernels that one step launches."""
    [member] = driver_of(cpu, fn, *args)._call.members
    loop = next(statement for statement in member.kernel.body if hasattr(statement, "limit"))
    return [x.kernel for x in launches_of(replace(member.kernel, body=loop.body))]


def is_copy(kernel):
    return kernel.outputs[0].name == "copy"


def check(cpu, fn, *args):
    assert PHASES in cpu.schedulers(fn, *args)
    assert "while" not in cpu.fuse(fn).lower(*args).as_text()
    cpu.check_exact(fn, *args)


BODIES = {
    "in place": lambda x: (mix(x[0]), x[1] + x[0], x[2]),
    "two buffers": lambda x: (blur(x[0]), blur(x[1]) + x[2], x[2]),
    "swapped": lambda x: (x[1], x[0], mix(x[2]) + x[0]),
    "rotated": lambda x: (x[1], x[2], blur(x[2]) - x[0]),
    "rotated past a stencil": lambda x: (x[1], x[2], blur(x[0])),
    "one value twice": lambda x: (y := blur(x[0] + x[1]) - x[2], y, x[0]),
    "one carry twice": lambda x: (mix(x[1] + x[2]), x[0], x[0]),
    "read after its update": lambda x: (x[0].at[3].set(x[1][5]), blur(x[0]) + x[2], x[1]),
    "constant": lambda x: (jnp.ones_like(x[0]), mix(x[0] + x[1]), x[2][::-1]),
}


@pytest.mark.sweep("in place", "two buffers", "rotated past*", "one carry*", "read after*")
@pytest.mark.parametrize("name", BODIES)
def test_carries_of_a_scan(cpu, name):
    check(cpu, lambda *x: [steps(BODIES[name], x, n) for n in (1, 4, 5)], A, B, C)


@pytest.mark.parametrize("name", BODIES)
def test_carries_of_a_while_loop(cpu, name):
    def loop(times, *x):
        return repeat(BODIES[name], x, times)

    fused = cpu.fuse(loop)
    assert PHASES in cpu.schedulers(loop, np.int32(0), A, B, C)
    for times in map(np.int32, range(5)):
        assert_same_bits(fused(times, A, B, C), op_by_op(loop, times, A, B, C))


@pytest.mark.parametrize("name", ["in place", "two buffers", "swapped", "rotated past a stencil"])
def test_no_step_copies_a_carry(cpu, name):
    kernels = launches_in_loop(cpu, lambda *x: steps(BODIES[name], x, 5), A, B, C)
    assert not any(map(is_copy, kernels))


def test_no_step(cpu):
    def loop(a, rows):
        return lax.scan(lambda u, row: (mix(u) + row, u[0]), a, rows)

    last, stack = cpu.fuse(loop)(A, np.zeros((0, 53), "float32"))
    assert_same_bits([last, stack], [A, np.zeros((0, 53), "float32")])


@pytest.mark.parametrize("donated", [(), (0,), (0, 1)])
def test_operands_that_results_take_over(cpu, donated):
    def loop(a, b):
        x, y, z = steps(lambda x: (mix(x[0]) + b, x[1] + x[0], blur(x[2])), (a, b, b), 3)
        return x + a, y, z

    a, b = random((131, 67)), random((131, 67), seed=1)
    assert driver_of(cpu, loop, a, b).in_place == 1
    given = jnp.array(a), jnp.array(b)
    results = jax.jit(cpu.fuse(loop), donate_argnums=donated)(*given)
    assert_same_bits(results, op_by_op(loop, a, b))
    for number in {0, 1} - set(donated):
        np.testing.assert_array_equal(given[number], (a, b)[number])


STEPS = {
    "a new row": lambda u, x: (mix(u) + x, u * x),
    "the next carry": lambda u, x: (v := blur(u) + x, v),
    "the old carry": lambda u, x: (blur(u) + x, u),
    "both, twice": lambda u, x: (v := mix(u) + x, (u, v, v, u)),
    "its own row, and scalars": lambda u, x: (mix(u), (x, u.max(), 1.0, u[:0])),
}


@pytest.mark.sweep("a new row-True", "the * carry-*", "both*False", "its own*False")
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("name", STEPS)
def test_stacks(cpu, name, reverse):
    def loops(a, rows):
        return [lax.scan(STEPS[name], a, xs, reverse=reverse) for xs in (rows, rows[:1])]

    check(cpu, loops, A, random((3, 37, 53)))


@pytest.mark.parametrize("name", ["a new row", "the next carry", "the old carry"])
def test_no_step_copies_a_row(cpu, name):
    rows = shaped((3, 37, 53))
    assert not any(
        map(is_copy, launches_in_loop(cpu, lambda *x: lax.scan(STEPS[name], *x), A, rows))
    )


@pytest.mark.parametrize("size", [16 * 1024, 16 * 1024 + 3])
def test_rows_skip_the_cache_only_if_they_are_aligned(cpu, size):
    def loop(u, rows):
        return lax.scan(lambda u, x: (u[::-1], u + x * 2), u, rows)

    args = random((size,)), random((3, size))
    streamed = {x for phase in launches_in_loop(cpu, loop, *args) for x in streamed_outputs(phase)}
    assert len(streamed) == (1 if size % 16 else 2)  # the carry is always aligned
    check(cpu, loop, *args)


@pytest.mark.parametrize("dtype", ["bool", "int8", "bfloat16", "float64"])
def test_types(cpu, x64, dtype):
    def loop(a, b):
        return steps(lambda x: (jnp.maximum(jnp.roll(x[1], 5), x[0]), x[0]), (a, b), 3), a

    check(cpu, loop, random((4099,), dtype), random((4099,), dtype, 1))


def test_a_loop_in_a_loop(cpu):
    def loops(a, counts):
        def outer(u, count):
            small = steps(lambda x: x * 0.5 + x[::-1], u[0, :3], 4)
            return repeat(blur, steps(mix, u, 2), count) + small[0], small

        return lax.scan(outer, a, counts)

    assert cpu.schedulers(loops, A, np.int32([2, 0, 3])) == [PHASES]
    check(cpu, loops, random((131, 67)), np.int32([2, 0, 3]))


@pytest.mark.parametrize("shape", [(37, 53), (131, 67)])
def test_branches_in_a_loop(cpu, shape):
    branches = [
        lambda a, b: (a, mix(b)),
        lambda a, b: (blur(a), b),
        lambda a, b: (b, a),
        lambda a, b: (mix(a) + b, a),
    ]

    def loop(a, b, numbers):
        return lax.scan(lambda x, n: (lax.switch(n, branches, *x), None), (a, b), numbers)[0]

    check(cpu, loop, random(shape), random(shape, seed=1), np.int32([0, 1, 2, 3, -1, 9, 2, 1]))


def test_parts_of_a_while_loop_that_have_ended_stay(cpu):
    def loops(grids, counts):
        return jax.vmap(lambda u, n: repeat(blur, u, n))(grids, counts)

    def coupled(grids, counts):  # one outer step joins the parts, so they cannot run apart
        return steps(lambda x: mix(loops(x, counts)), grids, 2)

    check(cpu, coupled, random((3, 37, 53)), np.int32([3, 0, 2]))


def solve(right):
    """Conjugate gradients, until the residual is small."""

    def step(state):
        x, r, p, old = state
        q = 1.5 * p - blur(p)
        alpha = old / jnp.vdot(p, q)
        x, r = x + alpha * p, r - alpha * q
        return x, r, r + (new := jnp.vdot(r, r)) / old * p, new

    start = jnp.zeros_like(right), right, right, jnp.vdot(right, right)
    return lax.while_loop(lambda state: state[3] > 1e-4 * start[3], step, start)[0]


def test_sums_over_all_programs(cpu):
    assert "while" not in cpu.fuse(solve).lower(A).as_text()
    kernels = cpu.explain(solve, A).kernels
    assert any(kernel.tiling.endswith("phases of up to 4 programs") for kernel in kernels)
    cpu.check(solve, A)


def test_a_matrix_times_a_vector(cpu):
    def power(matrix, v):
        return steps(lambda v: jnp.sign(matrix @ v), v, 3)

    check(cpu, power, small_integers(401, 401), small_integers(401))


def test_a_large_product_stays_in_a_loop_of_xla(cpu):
    def power(matrix):
        return steps(lambda x: jnp.tanh(x @ x), matrix, 3)

    assert PHASES not in cpu.schedulers(power, shaped((128, 128)))


def test_gradient(cpu):
    def loss(u, sources):
        def step(u, source):
            return (jnp.tanh(blur(u.at[0].set(source))), None)

        return jnp.sum(lax.scan(step, u, sources)[0] ** 2)

    args, fused = (A, random((4,))), cpu.fuse(loss)
    gradient = jax.jit(jax.grad(fused, (0, 1)))
    assert "while" not in gradient.lower(*args).as_text()
    assert_keeps_promise(gradient(*args), jax.grad(loss, (0, 1)), *args)


@pytest.fixture
def slow_memory(monkeypatch, small_machine):
    """A machine whose cache holds some windows, and not all of `GRID`."""
    small = registry.cpu_target

    def with_slow_memory(*host):
        target = small(*host)
        speeds = target.speeds._replace(memories=(Memory("slow", math.inf, 4e9),))
        return replace(target, processors=2, fast_memory=192 << 10, speeds=speeds)

    monkeypatch.setattr(registry, "cpu_target", with_slow_memory)


GRID = random((517, 203))


@pytest.mark.parametrize(("length", "reverse"), [(2, False), (11, True)])
def test_steps_share_a_pass(cpu, slow_memory, length, reverse):
    def loop(u, rates):
        return lax.scan(lambda u, rate: (heat(u) * rate, None), u, rates, reverse=reverse)[0]

    assert "steps share each pass" in driver_of(cpu, loop, GRID, random((length,))).note
    check(cpu, loop, GRID, random((length,)))


FIELDS = {
    "a wave": lambda x: (x[1], 2 * x[1] - x[0] + 0.1 * (blur(x[1]) - x[1])),
    "in turn": lambda x: (v := x[0].at[1:].add(0.5 * (x[1][1:] - x[1][:-1])), x[1] - 0.1 * blur(v)),
}


@pytest.mark.parametrize("name", FIELDS)
def test_steps_of_several_fields_share_a_pass(cpu, slow_memory, name):
    def loop(*fields):
        return lax.fori_loop(0, 5, lambda n, x: FIELDS[name]((x[0].at[3].set(n), x[1])), fields)

    assert "steps share each pass" in driver_of(cpu, loop, GRID, -GRID).note
    check(cpu, loop, GRID, -GRID)


def test_long_rows_of_windows_start_at_whole_vectors(cpu, slow_memory):
    def loop(u):
        return steps(heat, u, 4)

    grid = random((75, 1601))
    assert "steps share each pass" in driver_of(cpu, loop, grid).note
    check(cpu, loop, grid)


@pytest.mark.parametrize("is_scan", [False, True])
def test_ragged_rows_are_padded(cpu, slow_memory, is_scan):
    def step(fields, rate):
        old, now, top = fields
        return now, 0.5 * (blur(now) * rate + old), jnp.maximum(top, now.max() - 9)

    def loop(u, rate, times):
        start = u, 2 * u, jnp.float32(-99)  # all is negative, so the padding's zeros would show
        if is_scan:
            return lax.scan(lambda x, _: (y := step(x, rate), y[1]), start, length=33)
        return repeat(lambda x: step(x, rate), start, times)

    args = -abs(random((19, 61))), abs(random((19, 61), seed=1)), np.int32(3)
    assert "padded" in driver_of(cpu, loop, *args).note
    check(cpu, loop, *args)


def test_code_does_not_grow_with_the_steps(cpu, slow_memory):
    kernels = [driver_of(cpu, lambda u, n=n: steps(heat, u, n), GRID) for n in (16, 16_000_000)]
    assert len({kernel.ir.count("\n") for kernel in kernels}) == 1


def test_steps_that_need_all_of_the_grid_share_nothing(cpu, slow_memory):
    for body in (mix, lambda u: heat(heat(u).T).T + u[::-1]):
        assert "share" not in driver_of(cpu, lambda u, f=body: steps(f, u, 8), GRID).note


def test_calls_from_several_threads_give_the_same_bits(cpu):
    fused, rights = cpu.fuse(solve), [random((131, 67), seed=seed) for seed in range(4)]
    expected = [np.asarray(fused(right)) for right in rights]

    def call(number):
        np.testing.assert_array_equal(fused(rights[number % 4]), expected[number % 4])

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(call, range(600)))


def test_phases_go_on_after_helpers_have_left(cpu):
    def loop(u, times):
        def step(u):  # the inner loop keeps one thread busy for milliseconds
            return u[::-1, ::-1] + u.max() % 5 + repeat(lambda x: (x * 3 + 1) % 7, u[0, 0], times)

        return steps(step, u, 4)

    args = small_integers(517, 203, dtype="int32"), np.int32(1_000_000)
    assert cpu.schedulers(loop, *args) == [PHASES]
    assert_same_bits(cpu.fuse(loop)(*args), jax.jit(loop)(*args))


ON_ONE_CORE = """
import os
import jax
import numpy as np
from jax import lax
from fusedsl import explain, fuse
from fusedsl.backends.cpu.host import host

host()  # kernels are made for all cores, and XLA's pool then gets one
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
jax.config.update("jax_platforms", "cpu")
loop = lambda x: lax.fori_loop(0, 50, lambda _, x: x[::-1] + x.max() % 3, x)
x, fused = np.arange(100_003, dtype="int32"), fuse(loop, strict=True)
assert [kernel.scheduler for kernel in explain(fused, x).kernels] == ["loop_in_phases"]
np.testing.assert_array_equal(fused(x), jax.jit(loop)(x))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it sets the affinity")
def test_a_call_ends_with_no_other_thread():
    subprocess.run([sys.executable, "-c", ON_ONE_CORE], check=True, timeout=300)
