"""Fixtures for all tests."""

import collections
import os
import shutil
import signal
import zlib
from dataclasses import replace

import jax
import pytest

from checking import Backend, needs_interpreter
from counting import visits
from fusedsl.backends import registry
from fusedsl.backends.gpu.cards import has_triton
from fusedsl.errors import Refusal
from fusedsl.kernel.nodes import Load, Store

MOST_INTERPRETED_ACCESSES = 700  # in a test; Mosaic's interpreter compares each with all before it

# Prove of every kernel that it stays in bounds and does not race.
os.environ.setdefault("FUSEDSL_PROVE", "1")
# Tests of the disk cache give it a folder of their own. No other may use the user's, where a
# compiled fusion would hide what a test has patched, and a planted fault would outlive its test.
os.environ["FUSEDSL_CACHE"] = "off"
# With no device, the CUDA plugin loads its compilers only if it is not asked to run anything.
if shutil.which("nvidia-smi") is None:
    jax.config.update("jax_platforms", os.environ.setdefault("JAX_PLATFORMS", "cpu"))
# Left alone, each of pytest's workers would ask for three quarters of a card's memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# A shell starts a job in the background with Ctrl-C ignored, and tests of interrupts need it.
signal.signal(signal.SIGINT, signal.default_int_handler)
# No test may pass because XLA took over after an internal error, in this process or in a child.
os.environ["PYTHONWARNINGS"] = "error:fusedsl met an internal error"


def pytest_configure(config):
    config.addinivalue_line("filterwarnings", "error::fusedsl.FusionWarning")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The same cases of a sampled test are quick on every run."""
    sampled = collections.defaultdict(list)
    for item in items:
        if marker := item.get_closest_marker("sampled"):
            sampled[item.path.name, item.originalname, *marker.args].append(item)
    for (_, _, count), cases in sampled.items():
        for case in sorted(cases, key=lambda case: zlib.crc32(case.name.encode()))[count:]:
            case.add_marker("long")


@pytest.fixture(autouse=True)
def same_schedules_everywhere(monkeypatch):
    """Tests count kernels and loads, so the machine that runs them must not pick the schedules."""
    real_cpu = registry.cpu_target

    def usual_cpu(cores, vector_bytes, l2_bytes):
        return real_cpu(2, vector_bytes if "FUSEDSL_CPU" in os.environ else 64, 1280 << 10)

    monkeypatch.setattr(registry, "cpu_target", usual_cpu)


@pytest.fixture
def cpu():
    """The CPU back end, also on a machine with a GPU."""
    with jax.default_device(jax.devices("cpu")[0]):
        yield Backend("cpu")


@pytest.fixture
def triton(request):
    """On the GPU if it can be, and otherwise in Pallas's interpreter.

    Where JAX has no Triton back end, its kernels go to Mosaic GPU, here as for a user.
    """
    if not has_triton():
        request.getfixturevalue("skip_what_needs_triton")
    return Backend("triton", interpret=needs_interpreter("triton"))


@pytest.fixture
def skip_what_needs_triton(monkeypatch):
    """Skips the test at a kernel that Mosaic GPU declines, or would take minutes to interpret."""
    from fusedsl.backends.mosaic import coverage, emitter

    legalize, launch, accesses = coverage.legalize, emitter.launch, []

    def legalize_or_skip(kernel, card):
        if isinstance(legal := legalize(kernel, card), Refusal):
            pytest.skip(f"needs Triton, for Mosaic GPU cannot take a kernel: {legal.reason}")
        return legal

    def launch_or_skip(kernel, name, interpret, *operands):
        accesses.extend(v.runs for v in visits(kernel) if isinstance(v.statement, Load | Store))
        if interpret and sum(accesses) > MOST_INTERPRETED_ACCESSES:
            pytest.skip("needs Triton's interpreter, for Mosaic GPU's is too slow at this size")
        return launch(kernel, name, interpret, *operands)

    monkeypatch.setattr(coverage, "legalize", legalize_or_skip)
    monkeypatch.setattr(emitter, "launch", launch_or_skip)


@pytest.fixture(params=["cpu", "triton"])
def backend(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture
def exact_products():
    """A GPU would round float32 factors."""
    with jax.default_matmul_precision("highest"):
        yield


@pytest.fixture
def small_machine(monkeypatch):
    """Four processors with 16 KiB of cache, on which small arrays are scheduled as large ones."""
    facts = {
        "processors": 4,
        "fast_memory": 16 << 10,
        "program_bytes": 2 << 10,
        "launch_bytes": 4 << 10,
    }
    real_cpu = registry.cpu_target

    def small_cpu(*host):
        return replace(real_cpu(*host), streaming_bytes=32 << 10, **facts)

    small_gpu = replace(registry.GPU, tile_elements=256, largest_tile=1024, **facts)
    monkeypatch.setattr(registry, "cpu_target", small_cpu)
    monkeypatch.setattr(registry, "GPU", small_gpu)
