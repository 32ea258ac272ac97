"""Which strategy a loop gets, what joins its kernel, and what its gradient saves."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from benchmarks.more_loops import MORE_LOOPS
from benchmarks.whole_programs import WHOLE_PROGRAMS
from benchmarks.workloads import with_backward
from fusedsl import explain, fuse
from fusedsl.kernel.accesses import in_context
from fusedsl.kernel.nodes import Store, is_step
from fusedsl.kernel.tiles import size_of
from tests.helpers.checking import assert_keeps_promise, random, shaped, small_integers

LOOPS = [name for name, recipe in WHOLE_PROGRAMS.items() if recipe.family == "loops"]


def function_of(name):
    return (WHOLE_PROGRAMS | MORE_LOOPS)[name].make("float32").function


def recurrence(h, xs, w):
    return lax.scan(lambda h, x: (jnp.tanh(h @ w + x),) * 2, h, xs)[1]


def elements_stored_in_a_step(kernel):
    """Count those of the scans' bodies, whichever inner loops store them."""
    total = 0
    for store, (loops, _) in in_context(kernel._call.members[0].kernel.body):
        if isinstance(store, Store) and any(map(is_step, loops)):
            inner = (loop.variable.extent for loop in loops if not is_step(loop))
            total += size_of(store.tile) * np.prod(list(inner))
    return total


@pytest.mark.parametrize(
    ("batch", "width", "scheduler"),
    [(1000, 3, "loop_in_lanes"), (6, 48, "loop_in_blocks"), (1, 20, "loop_in_one_thread")],
)
def test_the_shape_chooses_the_strategy(cpu, batch, width, scheduler):
    shapes = (batch, width), (300, batch, width), (width, width)
    [kernel] = explain(fuse(recurrence), *map(shaped, shapes)).kernels
    assert kernel.scheduler == scheduler
    assert "a scan of 300 steps" in kernel.note


@pytest.mark.parametrize(("batch", "width"), [(83, 3), (6, 70), (1, 20), (35, 17)])
def test_a_recurrence_and_its_gradients(cpu, batch, width):
    """Each program has a share of the weight's gradient, and masked lanes have none in it."""
    args = random((batch, width)), random((9, batch, width)), random((width, width)) / width
    cotangent = random((9, batch, width), seed=1)
    results = jax.jit(with_backward(cpu.fuse(recurrence)))(cotangent, *args)
    assert_keeps_promise(results, with_backward(recurrence), cotangent, *args)


@pytest.mark.parametrize(
    "couple",
    [
        lambda c: jnp.roll(c, 1, 0),
        lambda c: c - c.sum(0),
        lambda c: c + c[:1],
        lambda c: c + c.max(0),
        lambda c: c[::-1],
        lambda c: c.reshape(3, -1).T,
    ],
)
def test_systems_that_meet_are_not_cut_apart(cpu, couple):
    def function(c):
        return lax.fori_loop(0, 3, lambda _, c: (couple(c) + 1) % 7, c)

    cpu.check_exact(function, small_integers(2051, 3, dtype="int32"))


def test_a_sum_over_systems_that_is_not_only_added_needs_them_all(cpu):
    def function(c):
        def step(carry, _):
            total = carry[0].sum()
            return (carry[0] * 2, jnp.abs(total) + carry[1], carry[2] + total), total

        return lax.scan(step, (c, 0.0, 5.0), length=3)

    cpu.check_exact(function, small_integers(4099))


def test_sums_over_systems_are_stacked_in_shares(cpu):
    def function(c, scale):
        def step(carry, s):
            return (carry[0] + s, carry[1] + carry[0].sum(0)), ((carry[0] + 1).sum(), s * 2)

        return lax.scan(step, (c, jnp.zeros(2)), scale)

    args = small_integers(4099, 2), small_integers(50)
    assert cpu.schedulers(function, *args)[0] == "loop_in_lanes"
    cpu.check_exact(function, *args)


def test_each_vector_leaves_a_while_loop_by_itself(cpu):
    def collatz(n):
        def step(s):
            return jnp.where(s[0] % 2, 3 * s[0] + 1, s[0] // 2), s[1] + 1

        return lax.while_loop(lambda s: s[0] != 1, step, (n, 0))[1]

    # A masked lane starts from zero, and would never end.
    function, starts = jax.vmap(jax.vmap(collatz)), np.arange(1, 1 + 3 * 71).reshape(3, 71)
    [kernel] = cpu.explain(function, starts).kernels
    assert kernel.scheduler == "loop_in_lanes"
    np.testing.assert_array_equal(cpu.fuse(function)(starts), jax.jit(function)(starts))


def test_two_sweeps_and_their_transposes_are_one_kernel(cpu):
    solve = function_of("tridiagonal_solves")
    args = -abs(random((131, 37))) / 4, 4 + abs(random((131, 37), seed=1)), random((131, 37))
    assert cpu.schedulers(solve, *args) == ["loop_in_lanes"]
    cpu.check_exact(solve, *args)


@pytest.mark.parametrize("batch", [(), (20,)])
def test_a_step_writes_only_the_row_that_it_updates(cpu, batch):
    def function(a, n):
        row = lambda i, a: lax.cond(n > i, lambda: a.at[i].add(a[i - 1]), lambda: a)  # noqa: E731
        return lax.while_loop(lambda s: s[0] < n, lambda s: (s[0] + 1, row(*s)), (0, a))[1]

    function = jax.vmap(function) if batch else function
    args = small_integers(*batch, 300, 16), 290 + abs(small_integers(*batch, dtype="int32"))
    [kernel] = cpu.explain(function, *args).kernels
    assert elements_stored_in_a_step(kernel) < 300 * 16 / 2
    np.testing.assert_array_equal(cpu.fuse(function)(*args), jax.jit(function)(*args))


def test_a_large_carry_that_changes_little_stays_in_its_own_memory(cpu):
    def function(x):
        return lax.fori_loop(1, 50, lambda i, x: x.at[i].add(x[i - 1]), x)

    x = random((3000, 300))
    [kernel] = cpu.explain(function, x).kernels
    assert kernel.in_place == 1
    cpu.check_exact(function, x)


def test_the_gradient_of_a_row_is_added_to_that_row_alone(cpu):
    def function(x):
        return lax.fori_loop(0, len(x), lambda i, y: x[i] - y[::-1], x[0]).sum()

    x = random((200, 24))
    kernel = next(k for k in cpu.explain(jax.grad(function), x).kernels if "loop" in k.scheduler)
    assert elements_stored_in_a_step(kernel) < x.size / 8
    cpu.check_exact(jax.grad(function), x)


def test_a_backward_pass_repeats_a_cheap_scan_in_place_of_saving_it():
    program = WHOLE_PROGRAMS["selective_scan"].make("float32")
    args = jax.eval_shape(program.function, *program.args), *program.args
    compiled = jax.jit(with_backward(fuse(program.function))).lower(*args).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 8 << 20  # all the states take 32 MiB


def test_a_repeated_scan_gives_the_right_gradients(cpu, small_machine):
    def layer(x, gates, b):
        def step(h, row):
            h = jnp.sign(row[1])[:, None] * h + row[0][:, None] * row[2]
            return h, (h * h).sum(-1)

        return lax.scan(step, jnp.zeros((1027, 3)), (x, gates, b))[1]

    sizes = (50, 1027), (50, 1027), (50, 1027), (50, 3)
    args = [np.sign(small_integers(*shape, seed=n)) for n, shape in enumerate(sizes)]
    step = with_backward(cpu.fuse(layer))
    assert any(kernel.note.count("a scan of") == 2 for kernel in explain(step, *args).kernels)
    expected = jax.jit(with_backward(layer))(*args)
    jax.tree.map(np.testing.assert_array_equal, jax.jit(step)(*args), expected)


@pytest.mark.parametrize("batch", [(), (100,)])
def test_straight_small_code_is_one_call(batch):
    def chain(ms):
        pose = ms[0]
        for m in ms[1:]:
            pose = jnp.clip(pose @ m, -3, 3)
        return pose

    function, ms = jax.vmap(chain) if batch else chain, small_integers(*batch, 16, 3, 3)
    report = explain(fuse(function), ms)
    assert [kernel.note.startswith("straight code") for kernel in report.kernels] == [True]
    assert not report.fallbacks
    np.testing.assert_array_equal(fuse(function)(ms), jax.jit(function)(ms))


def test_a_body_without_a_kernel_stays_in_a_loop_of_xlas(cpu):
    def function(x):
        return lax.fori_loop(0, 3, lambda _, x: jnp.sort(x) * 2 + x, x)

    x = small_integers(50_000)
    report = explain(fuse(function), x)
    assert not any("loop" in kernel.scheduler for kernel in report.kernels)
    assert "sort" in [fallback.op for fallback in report.fallbacks]
    np.testing.assert_array_equal(fuse(function)(x), jax.jit(function)(x))


def test_the_code_does_not_grow_with_the_trip_count(cpu):
    def lines(steps):
        [kernel] = cpu.explain(recurrence, *map(shaped, [(64, 3), (steps, 64, 3), (3, 3)])).kernels
        return [line for line in kernel.ir.splitlines() if "prefetch" not in line]

    assert len(lines(10**7)) == len(lines(10**4))


@pytest.mark.parametrize("length", [5, 100, 3001, 70_001])
def test_a_long_sum_in_a_step_keeps_the_promise(cpu, length):
    def function(xs):
        return lax.scan(lambda c, x: (c, (x.sum(0), x.argmax(0), x.T @ x)), 0, xs)[1]

    cpu.check(function, random((3, length, 2)) + 3)


@pytest.mark.sweep("kalman*-True", "edit*", "conj*-False")
@pytest.mark.parametrize(
    ("name", "backward"),
    [(x, b) for x in LOOPS for b in (False, True) if WHOLE_PROGRAMS[x].has_backward or not b],
)
def test_no_while_is_left_in_the_benchmarks_loops(cpu, name, backward):
    program = WHOLE_PROGRAMS[name].make("float32")
    function, args = cpu.fuse(program.function), program.args
    if backward:
        function, args = with_backward(function), (jax.eval_shape(program.function, *args), *args)
    assert " while(" not in jax.jit(function).lower(*args).compile().as_text()


def test_a_long_body_writes_out_fewer_vectors(cpu):
    def lines_for_each(count):
        def step(_, x):
            for _ in range(count):
                x = jnp.tanh(x) * x[::-1]
            return x

        [kernel] = cpu.explain(lambda x: lax.fori_loop(0, 9, step, x), shaped((500,))).kernels
        return kernel.ir.count("tanh") / count

    assert lines_for_each(2) == 32 and lines_for_each(200) <= 2


def test_a_carry_may_start_from_a_tangled_view(cpu):
    def function(x):
        for shape in [(6, 350), (14, 150), (100, 21)]:
            x = x.reshape(shape).T
        return lax.fori_loop(0, 50, lambda _, c: (c[1], x), (x, x + 1))

    cpu.check_exact(function, random((2100,)))


def test_tangled_indices_are_cut_in_a_body(cpu):
    def step(_, carry):
        x, table = carry
        for shape in [(6, 35), (14, 15), (10, 21), (7, 30)] * 3:
            x = x.reshape(shape).T
        return x.reshape(-1), table[table[table[table[table[table]]]]]

    table = np.random.default_rng(0).permutation(50)
    cpu.check_exact(lambda *xs: lax.fori_loop(0, 2, step, xs), random((210,)), table)


def test_a_loop_for_the_cpu_is_explained_on_another_back_end():
    def blur(u):
        return lax.fori_loop(0, 50, lambda _, u: (jnp.roll(u, 1, 0) + jnp.roll(u, 1, 1)) / 2, u)

    report = explain(fuse(blur, backend="cpu"), jnp.ones((512, 512)))
    assert [kernel.scheduler for kernel in report.kernels] == ["loop_in_phases"]
    assert (
        report.on("mosaic").fallbacks
        == explain(fuse(blur), jnp.ones((512, 512))).on("mosaic").fallbacks
    )
