"""What a second process finds of the first one's fusions, and when it must not find them."""

import os
import shutil
import sys
from functools import partial

import pytest

import fusedsl_primitives
from fusedsl.backends.cpu import host
from tests.helpers.processes import ROOT, files_in, finish, start


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEDSL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("FUSEDSL_PROVE", "0")
    return tmp_path / "cache"


def in_new_process(folder, **variables):
    """Returns the bits of the results, and whether the compiler and XLA's compiler were spared."""
    settings = {
        "JAX_COMPILATION_CACHE_DIR": str(folder / "jax"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    [printed] = finish(start("-c", PROGRAM, **settings | variables))
    return tuple(printed.splitlines()[-1].split())


PROGRAM = """
import hashlib, os, sys
if "ONE_CORE" in os.environ:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:1])
sys.path.insert(0, os.environ.get("COMPILER", ""))
import jax, jax.numpy as jnp, numpy as np
from fusedsl import fuse

events = []
jax.monitoring.register_event_listener(lambda name, **_: events.append(name))

def loss(x):
    y, _ = jax.lax.scan(lambda y, _: (jax.nn.softmax(y * 3), None), x, None, 3)
    return jnp.sum(jnp.log(y) * x)

x = np.linspace(-3, 3, 7 * 131, dtype=np.float32).reshape(7, 131)
results = [fuse(jax.grad(loss), strict=True)(x), jax.jit(jax.grad(fuse(loss, strict=True)))(x)]
slow = {"fusedsl.compiler", "islpy", "networkx", "sympy"} & set(sys.modules)
is_known = "/jax/compilation_cache/cache_misses" not in events
print(hashlib.sha256(np.array(results)).hexdigest(), not slow, is_known)
"""


def test_a_second_process_needs_neither_compiler(folder):
    bits, *spared = in_new_process(folder, PYTHONHASHSEED="1")
    entries = files_in(folder / "fusions")
    assert spared == ["False", "False"]
    assert in_new_process(folder, PYTHONHASHSEED="2") == (bits, "True", "True")
    assert files_in(folder / "fusions") == entries
    shutil.rmtree(folder / "kernels")
    assert in_new_process(folder)[:2] == (bits, "False")


def test_the_language_is_imported_for_the_first_fusion():
    program = """
import sys
import fusedsl
assert "fusedsl.ir.nodes" not in sys.modules
fusion = fusedsl.Fusion()
x = fusion.input((3,), "float32")
assert callable(x.split) and callable(x.sum) and fusion.copy() == fusion
"""
    finish(start("-c", program))


@pytest.mark.long("starts several processes")
def test_an_edit_of_the_compiler_changes_the_result(folder, tmp_path):
    for package in (ROOT / "fusedsl", os.path.dirname(fusedsl_primitives.__file__)):
        shutil.copytree(package, tmp_path / "copy" / os.path.basename(package))
    in_copy = partial(in_new_process, folder, COMPILER=str(tmp_path / "copy"))
    bits, _, _ = in_copy()
    with (tmp_path / "copy/fusedsl/driver/build.py").open("a") as file:
        file.write("build = lambda *a, real=build: lambda *x: [-y for y in real(*a)(*x)]\n")
    assert in_copy()[0] != bits


@pytest.mark.long("starts several processes")
@pytest.mark.skipif(sys.platform != "linux", reason="sets a process's cores")
def test_another_processor_or_fewer_cores_compile_again(folder):
    assert [in_new_process(folder)[1] for _ in range(2)] == ["False", "True"]
    if host.host().is_x86:
        assert in_new_process(folder, FUSEDSL_CPU="x86-64")[1] == "False"
    if host.host().cores > 1:
        assert in_new_process(folder, ONE_CORE="1")[1] == "False"


RANDOM_PROGRAMS = """
import hashlib, sys
import jax, numpy as np
from fusedsl import FusionError
from fusedsl.driver import build
from fuzz.generator import generate
from fuzz.judge import _run_fused
from fuzz.transforms import transformed

compiled, real = [], build.build
for seed in range(int(sys.argv[1])):
    build.build = lambda *arguments: compiled.append(seed) or real(*arguments)
    case = generate(seed, "cpu")
    with jax.enable_x64(case.x64):
        try:
            plain, inputs = transformed(case.function(), case.inputs, case.transforms)
            jax.eval_shape(plain, *(args := [given.draw() for given in inputs]))
        except Exception:  # JAX itself refuses it
            continue
        try:
            results = _run_fused(case, args)
        except FusionError:  # an operation has no kernel
            compiled = [other for other in compiled if other != seed]
            continue
    print(seed, hashlib.sha256(b"".join(x.tobytes() for x in results)).hexdigest())
print(len(set(compiled)))
"""


@pytest.mark.long("400 programs, twice")
def test_random_programs_give_the_same_bits_in_a_second_process(count=400):
    cold, warm = (finish(start("-c", RANDOM_PROGRAMS, count))[0].splitlines() for _ in range(2))
    assert cold[:-1] == warm[:-1]
    assert int(cold[-1]) > count * 0.8 and int(warm[-1]) == 0
