"""Ways to strain a process with `fuse`. `python tests/helpers/stress.py NAME NUMBER` runs one."""

import atexit
import ctypes
import gc
import itertools
import mmap
import os
import random
import signal
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fusedsl import Fusion, FusionGuard, fuse


def whole_numbers(*shape):
    """Their sums and products are exact, in any order."""
    return np.random.default_rng(shape).integers(-4, 5, shape).astype(np.float32)


def centered(x):
    return x - x.max(1, keepdims=True) + x.sum(0)


def shuffled(x):  # its indices need isl
    return x.T.reshape(x.shape)[:, ::-1] + x


def squares(x):
    return (x * x.sum(1, keepdims=True)).sum()


def attended(x):  # its one pass needs sympy
    return jax.nn.softmax(x @ x.T / 64) @ x


def attended_in_numpy(x):
    weights = np.exp(x.astype(float) @ x.T / 64)
    return weights / weights.sum(1, keepdims=True) @ x


def programs():
    """Fused functions that nothing has compiled, each with its reference."""
    return [
        (fuse(centered, strict=True), centered),
        (fuse(shuffled, strict=True), shuffled),
        (jax.grad(fuse(squares, strict=True)), lambda x: 2 * x.sum(1, keepdims=True) + 0 * x),
        (fuse(attended, strict=True), attended_in_numpy),
    ]


def check(program, x):
    fused, reference = program
    np.testing.assert_allclose(fused(x), reference(x), rtol=0, atol=1e-5)


def resident_bytes():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # malloc keeps up to megabytes of what is already freed
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def memory_maps():
    return len(Path("/proc/self/maps").read_text().splitlines())


def threads(rounds):
    """Eight at once, from the first import on: on one function, on equal ones and on others."""
    sys.setswitchinterval(1e-4)
    shared, together = programs(), threading.Barrier(8, timeout=300)

    def work(thread):
        together.wait()
        for turn in range(rounds):
            program = (programs() if turn % 3 else shared)[(thread + turn) % 4]
            x = whole_numbers(300 + turn + (thread if turn % 3 == 2 else 0), 40)
            for _ in range(5):
                check(program, x)
        check(shared[0], whole_numbers(1000, 500))  # every thread of XLA's pool asks for helpers

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


def tiny_with_heap_scratch():
    """Adds one to a 2 by 8 matrix, in two programs that each have room for a row of 128 KiB."""
    fusion = Fusion()
    with FusionGuard(fusion):
        half = fusion.input((2, 8), "float32") + 0.5
        fusion.output(out := half + 0.5)
    out.split(1, 1 << 15).parallelize(0, "grid")
    half.split(1, 1 << 15).parallelize(0, "grid").compute_at(out, 1)
    return jax.jit(fuse(fusion, strict=True))


def calls(count):
    """So many from Python, and so many in a loop of XLA's. A leak of one malloc each would show."""
    plain, on_heap = fuse(lambda x: x + 1, strict=True), tiny_with_heap_scratch()
    loop = jax.jit(lambda x: lax.fori_loop(0, 1000, lambda _, x: on_heap(x), x))

    def run(thousands):
        x = y = jnp.zeros((2, 8))
        for _ in range(thousands):
            for _ in range(500):
                x = on_heap(plain(x))
            x, y = jax.block_until_ready((x, loop(y)))
        np.testing.assert_array_equal([x, y], 1000 * thousands)
        return resident_bytes()

    before = run(10)
    growth = run(count // 1000) - before
    print(f"{growth} bytes more after {count} calls of each kind")
    assert growth < (1 << 20) + count


def kernels(count):
    """What stays of each after JAX has dropped its own."""
    x, numbers = whole_numbers(8).astype(np.int32), itertools.count(2)

    def run(batches):
        for _ in range(batches):
            factors = list(itertools.islice(numbers, 20))
            parts = [fuse(lambda x, k=k: x * k, strict=True) for k in factors]
            results = jax.jit(lambda x, parts=parts: [part(x) for part in parts])(x)
            np.testing.assert_array_equal(results, np.outer(factors, x))
            jax.clear_caches()
        return np.array([resident_bytes(), memory_maps()])

    before = run(5)
    nbytes, maps = (run(count // 20) - before) / count
    print(f"{nbytes / 1024:.0f} KiB and {maps:.3f} memory maps for each of {count} kernels")
    assert nbytes < 96 << 10 and maps < 0.2


def events_until(last, function, is_counted):
    """Runs `function`, with a SIGINT at that call or return. Gives the number of those seen."""
    seen = 0

    def count(frame, event, _):
        nonlocal seen
        if event in ("call", "c_return") and is_counted(frame.f_code.co_filename):
            seen += 1
            if seen == last:
                sys.setprofile(None)
                signal.raise_signal(signal.SIGINT)

    sys.setprofile(count)
    try:
        function()
    finally:
        sys.setprofile(None)
    return seen


def is_interrupted(last, function, is_counted):
    try:
        events_until(last, function, is_counted)
    except KeyboardInterrupt:
        return True
    return False


PLACES = {  # JAX's own code is left out: it does not survive an interrupt everywhere
    "anywhere": lambda file: "/fusedsl/" in file or "/llvmlite/" in file,
    "in llvmlite": lambda file: "/llvmlite/" in file,
}


def interrupts(count):
    """At random places of a compilation, which is then made again, in turn by another thread."""
    generator, sizes, stopped = random.Random(0), itertools.count(33, 2), 0

    def fresh(number):
        program, x = programs()[number], whole_numbers(next(sizes), 24)
        return lambda: check(program, x)

    first, last = fresh(1), 1  # which also imports the compiler
    while is_interrupted(last, first, PLACES["anywhere"]):
        last += 1 + last // 2
    cases = list(itertools.product(range(3), PLACES.values()))
    lengths = {case: min(events_until(0, fresh(case[0]), case[1]) for _ in "12") for case in cases}
    with ThreadPoolExecutor(1) as other_thread:
        for _ in range(count):
            number, is_counted = case = generator.choice(cases)
            run = fresh(number)
            stopped += is_interrupted(generator.randint(1, lengths[case]), run, is_counted)
            gc.collect(1)
            other_thread.submit(run).result(60) if generator.random() < 0.5 else run()
    print(f"{stopped} of {count} compilations were interrupted")
    assert stopped >= 0.8 * count


def interrupted_import(_):
    """As llvmlite is about to release its lock, in a call that it makes while it is imported."""

    def interrupt(frame, event, _):
        if frame.f_code.co_qualname == "_LLVMLock.__exit__":
            sys.setprofile(None)
            signal.raise_signal(signal.SIGINT)

    assert "llvmlite.binding" not in sys.modules
    program, x = programs()[0], whole_numbers(33, 24)
    sys.setprofile(interrupt)
    try:
        check(program, x)
    except KeyboardInterrupt:
        signal.alarm(60)  # ends the process if the other thread waits for that lock
        with ThreadPoolExecutor(1) as other_thread:
            other_thread.submit(check, program, x).result()
    else:
        raise AssertionError("nothing was interrupted")


def one_core(is_from_the_start):
    def keep_to_one_core():
        core = min(os.sched_getaffinity(0))
        for thread in os.listdir("/proc/self/task"):
            os.sched_setaffinity(int(thread), {core})

    if is_from_the_start:
        keep_to_one_core()
    large, (program, other, *_) = whole_numbers(1000, 500), programs()
    check(program, large)
    keep_to_one_core()
    for _ in range(50):
        check(program, large)
    check(other, large)
    tiny = tiny_with_heap_scratch()
    loop = jax.jit(lambda x: lax.fori_loop(0, 20_000, lambda _, x: tiny(x), x))
    np.testing.assert_array_equal(loop(jnp.zeros((2, 8))), 20_000)


def leave(way):
    """Exit while XLA's threads run kernels."""

    def start_work():
        step = fuse(lambda x: jnp.sin(x) + x.T, strict=True)
        jax.jit(lambda x: lax.fori_loop(0, 50, lambda _, x: step(x), x))(jnp.ones((999, 999)))
        print("started")  # an error at exit would not show in the status

    jnp.zeros(1).block_until_ready()
    if way % 2:
        atexit.register(start_work)  # too late for llvmlite to learn that the process ends
    else:
        start_work()


def fork(children):
    """A child has none of XLA's threads, so it gets no help, and JAX can make only small calls."""
    from fusedsl.backends.cpu.exclusive import exclusive

    tiny, x, stop = tiny_with_heap_scratch(), np.zeros((2, 8), np.float32), threading.Event()
    np.testing.assert_array_equal(tiny(x), 1)

    def keep_llvm_busy():
        while not stop.wait(0.001):
            with exclusive():
                stop.wait(0.02)

    threading.Thread(target=keep_llvm_busy, daemon=True).start()
    warnings.filterwarnings("ignore", message=".*fork")
    for _ in range(children):
        if not (child := os.fork()):
            signal.alarm(30)
            is_right = all((np.asarray(tiny(x)) == 1).all() for _ in range(3000))
            lowered = jax.jit(fuse(lambda x: x * 3, strict=True)).lower(x).as_text()
            os._exit(not (is_right and "fusedsl_" in lowered))
        assert os.waitpid(child, 0)[1] == 0
    stop.set()
    check(programs()[0], whole_numbers(1000, 500))


if __name__ == "__main__":
    globals()[sys.argv[1]](int(sys.argv[2]))
