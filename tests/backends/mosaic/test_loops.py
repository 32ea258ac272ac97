"""Loops that run as one kernel, with a thread for each system."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from benchmarks import offline, whole_programs
from benchmarks.offline import H100, compile_for
from benchmarks.workloads import with_backward
from fusedsl import explain, fuse
from tests.helpers.checking import (
    Backend,
    assert_same_bits,
    assert_steps_keep_promise,
    needs_triton,
    random,
    shaped,
    small_integers,
)

IN_LANES = "loop_in_lanes"
SYSTEMS = 37  # a whole warp and a ragged one


def positive(*shape, low, high):
    return np.random.default_rng(shape).uniform(low, high, shape).astype(np.float32)


def numbers(*shape, seed=0):
    return small_integers(*shape, seed=seed, dtype="int32")


def loops_in(report):
    """Count the loops that kernels run whole."""
    return sum(x.note.count("a scan of") + x.note.count("a while loop") for x in report.kernels)


def doubling(limits, x):
    """Each system stops at a step of its own, and some at once."""

    def one(limit, x):
        return lax.while_loop(lambda s: s[0] < limit, lambda s: (2 * s[0] + 1, s[1] + 1), (x, 0))

    return jax.vmap(one)(limits, abs(x))


def swapping(xs, a):
    return lax.scan(lambda c, x: ((c[1], c[0] + x), c[0]), (a, -a), xs, reverse=True)


def branching(xs, a):
    def step(c, row):
        return lax.switch(row[1], [lambda: c + row[0], lambda: c, lambda: -c]), c

    return lax.scan(step, a, (xs, jnp.arange(len(xs)) % 4))


def nested(xs, a):
    return lax.scan(lambda c, x: (doubling(x + 9, c % 5)[0], c), a, xs)


def looking_up(xs, a):
    """Data indexes an array of each system's own, which is too long for selects."""

    def one(xs, a):
        def step(table, x):
            return (table.at[x % 11].set(table[(x + 3) % 11] + x), table[x % 7])

        return lax.scan(step, a + jnp.arange(11), xs)

    return jax.vmap(one, (1, 0))(xs, a)


def long_rows(xs, a):
    """A nest over each system's row has a loop of its own."""

    def step(c, x):
        return (jnp.roll(c, 1, 1) + x[:, None], c.max(1))

    return lax.scan(step, a[:, None] * jnp.arange(41), xs)


def common_table(xs, a):
    """All threads read and write one array, which takes barriers."""

    def step(carry, row):
        table, c = carry
        table = table.at[row[1] % 13].set(table[(row[1] + 12) % 13] + 2)
        return (table, c + table[row[0] % 13]), None

    return lax.scan(step, (jnp.arange(13), a), (xs, jnp.arange(len(xs))))[0]


def common_table_until(xs, a):
    """The test reads the common array just before the exit, and the next step writes it."""

    def step(carry, x):
        def update(state):
            table, n, c = state
            return table.at[n % 13].add(3), n + 1, c + table[x % 13]

        table, _, c = lax.while_loop(lambda s: s[0][s[1] % 13] < 9, update, carry)
        return (table - 2, 0, c), None

    return lax.scan(step, (jnp.arange(13), 0, a), xs)[0]


def summing(xs, a):
    return lax.scan(lambda c, x: (c + x, (c * x).sum()), a, xs)


def two_sweeps(xs, a):
    down = lax.scan(lambda c, x: (c + x, c - x), a, xs)[1]
    return lax.scan(lambda c, x: (x - c,) * 2, a, down, reverse=True)[1]


def tiny_products(xs, a):
    turn = jnp.array([[0, 1, 0], [0, 0, -1], [1, 1, 0]], jnp.float32)

    def step(c, x):
        return (jnp.dot(c, turn, precision="highest") + x[:, None], None)

    return lax.scan(step, jnp.outer(a, jnp.arange(3.0)), xs.astype(jnp.float32))[0]


SCANS = [swapping, branching, nested, looking_up, long_rows, common_table, summing, two_sweeps]
SCANS += [common_table_until, tiny_products]


@pytest.mark.sweep("common_table_until-5-37", "branching-5-37", "summing-5-37")
@pytest.mark.parametrize(("steps", "systems"), [(5, SYSTEMS), (1, SYSTEMS), (6, 3), (2, 64)])
@pytest.mark.parametrize("function", SCANS)
def test_each_thread_takes_a_system_through_all_steps(gpu, function, steps, systems):
    args = numbers(steps, systems), numbers(systems, seed=1)
    assert steps == 1 or IN_LANES in gpu.schedulers(function, *args)
    gpu.check_exact(function, *args)


@pytest.mark.sweep("nested")
@pytest.mark.parametrize("function", SCANS)
def test_the_interpreter_runs_them_too(interpreter, function):
    interpreter.check_exact(function, numbers(5, SYSTEMS), numbers(SYSTEMS, seed=1))


@pytest.mark.sweep("swapping")
@pytest.mark.parametrize("function", SCANS)
def test_a_scan_of_no_steps(gpu, function):
    args = numbers(0, SYSTEMS), numbers(SYSTEMS)
    assert_same_bits(gpu.fuse(function)(*args), function(*args))  # `disable_jit` refuses it


def test_empty_arrays_in_a_loop_that_has_steps(gpu):
    def function(xs, none, a):
        def inner(c):
            return lax.scan(lambda c, x: (c + x, None), c, none)[0]

        return lax.scan(lambda c, x: (inner(c) + x, none), a, xs)

    args = numbers(5, SYSTEMS), numbers(0, SYSTEMS), numbers(SYSTEMS)
    assert gpu.schedulers(function, *args) == [IN_LANES]
    assert_same_bits(gpu.fuse(function)(*args), function(*args))


@pytest.mark.sweep("bfloat16")
@pytest.mark.parametrize("dtype", ["int8", "bfloat16", "float32", "float64"])
def test_a_warp_leaves_a_while_loop_when_its_own_systems_are_done(gpu, x64, dtype):
    limits = np.where(np.arange(70) // 32 == 1, 0, np.arange(70) % 50)  # one warp takes no step
    args = limits.astype(jnp.dtype(dtype)), small_integers(70, dtype=dtype)
    assert gpu.schedulers(doubling, *args) == [IN_LANES]
    gpu.check_exact(doubling, *args)


def legalized(function, *args):
    [kernel] = Backend("mosaic", interpret=True).explain(function, *args).kernels
    return kernel.ir


def test_small_arrays_are_registers():
    states = shaped((SYSTEMS, 2)), shaped((SYSTEMS,))
    assert "shared" not in legalized(whole_programs.oscillator_ensemble, *states)


def test_a_stack_between_two_loops_lies_in_shared_memory_and_needs_no_barrier():
    kernel = legalized(two_sweeps, shaped((100, 4096)), shaped((4096,)))
    assert "shared" in kernel and "barrier" not in kernel


def test_a_stack_that_outgrows_shared_memory_parts_two_loops(interpreter):
    args = shaped((5000, 4096)), shaped((4096,))
    assert interpreter.schedulers(two_sweeps, *args) == [IN_LANES] * 2


def coupled(x):
    return lax.fori_loop(0, 50, lambda _, x: x + jnp.roll(x, 1), x)


def each_row_coupled(x):
    return jax.vmap(coupled)(x)


def with_largest(x):
    return lax.scan(lambda x, _: (x * x, x.max()), x, length=50)


def many_terms(x):
    """One thread would take longer over a step than a launch does."""

    def terms(x):
        return jnp.sin(x[:, None] * jnp.arange(20000.0)).sum(1)

    return lax.fori_loop(0, 50, lambda _, x: terms(x), x)


@pytest.mark.parametrize(
    ("function", "shape"),
    [(coupled, (999,)), (with_largest, (999,)), (each_row_coupled, (99, 999)), (many_terms, (5,))],
)
def test_xla_steers_any_other_loop_around_kernels(interpreter, function, shape):
    report = interpreter.explain(function, shaped(shape))
    assert report.kernels and not loops_in(report)


@needs_triton
def test_xla_steers_every_loop_around_the_kernels_of_triton():
    report = Backend("triton", True).explain(swapping, shaped((9, 999)), shaped((999,)))
    assert report.kernels and not loops_in(report)


SMALL_ARGUMENTS = {
    "oscillator_ensemble": lambda: (random((SYSTEMS, 2)), positive(SYSTEMS, low=0.1, high=0.5)),
    "kepler_newton": lambda: (positive(70, low=0, high=6), positive(70, low=0, high=0.9)),
    "tridiagonal_solves": lambda: (
        positive(SYSTEMS, 7, low=-1, high=0),
        positive(SYSTEMS, 7, low=3, high=4),
        random((SYSTEMS, 7)),
    ),
    "selective_scan": lambda: (
        random((7, SYSTEMS)),
        positive(7, SYSTEMS, low=0.01, high=0.1),
        positive(SYSTEMS, 5, low=-2, high=-0.5),
        random((7, 5), seed=1),
        random((7, 5), seed=2),
    ),
}
CASES = [(name, False) for name in SMALL_ARGUMENTS]
CASES += [(x, True) for x in SMALL_ARGUMENTS if whole_programs.WHOLE_PROGRAMS[x].has_backward]
each_case = pytest.mark.parametrize(("name", "backward"), CASES)


def as_called(function, backward, args, seed=9):
    if not backward:
        return function, args
    return with_backward(function), (
        random(jax.eval_shape(function, *args).shape, seed=seed),
        *args,
    )


@pytest.mark.sweep("tridiagonal_solves-False")
@each_case
def test_each_loop_of_a_benchmark_is_in_a_kernel(gpu, name, backward, monkeypatch):
    if name == "oscillator_ensemble":  # the oracle takes a minute over its 500 steps

        def fewer_steps(step, first, length):
            return lax.scan(step, first, length=7)

        monkeypatch.setattr(whole_programs, "lax", SimpleNamespace(scan=fewer_steps))
    if name == "selective_scan":  # the simulator's `exp` errs by its whole bound, at every step
        exact_decay = SimpleNamespace(exp=lambda x: 1 / (1 - x), zeros_like=jnp.zeros_like)
        monkeypatch.setattr(whole_programs, "jnp", exact_decay)
    function, given = getattr(whole_programs, name), SMALL_ARGUMENTS[name]()
    fused, args = as_called(gpu.fuse(function), backward, given)
    assert loops_in(explain(fused, *args)) == (1 + backward) * (1 + (name == "tridiagonal_solves"))
    draws = [as_called(function, backward, given, seed) for seed in range(1 + 3 * backward)]
    assert_steps_keep_promise(fused, draws[0][0], [args for _, args in draws])


@pytest.mark.skipif(not offline.is_installed(), reason="needs the extra offline-gpu, on Linux")
@pytest.mark.sweep("oscillator_ensemble-False")
@each_case
def test_the_benchmarks_compile_for_an_h100_without_spills(name, backward):
    program = whole_programs.WHOLE_PROGRAMS[name].make("float32")
    fused = fuse(program.function, backend="mosaic", strict=True)
    function, args = as_called(fused, backward, program.args)
    compiled = compile_for(H100, function, *(shaped(x.shape, x.dtype) for x in args))
    assert " while(" not in compiled.hlo
    assert {kernel.spilled_bytes for kernel in compiled.assembled()} == {0}
