"""Fixtures for all tests."""

import fnmatch
import gc
import os
import signal
from dataclasses import replace

import jax
import pytest

from benchmarks import offline
from fusedsl.api import methods  # noqa: F401  (for tests that start from the importer)
from fusedsl.backends import registry
from fusedsl.backends.gpu.cards import has_triton
from fusedsl.machine.gpus import gpu_target

# Prove of every kernel that it stays in bounds and does not race.
os.environ.setdefault("FUSEDSL_PROVE", "1")
# Tests of the disk cache give it a folder of their own. No other may use the user's, where a
# compiled fusion would hide what a test has patched, and a planted fault would outlive its test.
os.environ["FUSEDSL_CACHE"] = "off"
offline.keep_to_cpu_without_a_card()
# Left alone, each of pytest's workers would ask for three quarters of a card's memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# A shell starts a job in the background with Ctrl-C ignored, and tests of interrupts need it.
signal.signal(signal.SIGINT, signal.default_int_handler)
# No test may pass because XLA took over after an internal error, in this process or in a child.
os.environ["PYTHONWARNINGS"] = "error:fusedsl met an internal error"

# These imports start JAX's back ends, so they follow the settings above.
from tests.helpers.checking import Backend, on_cpu  # noqa: E402
from tests.helpers.gpus import card_or_stand_in  # noqa: E402


def pytest_configure(config):
    config.addinivalue_line("filterwarnings", "error::fusedsl.FusionWarning")


def pytest_collection_finish():
    """Keep the collector from walking, again and again, over JAX's modules and caches."""
    gc.freeze()
    gc.set_threshold(50_000, 20, 20)


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem():
    """Mark as long each case of a `sweep` whose id matches none of the marker's patterns."""
    cases = yield
    if isinstance(cases, list) and cases and (sweep := cases[0].get_closest_marker("sweep")):
        ids = [case.callspec.id for case in cases]
        stale = [pattern for pattern in sweep.args if not fnmatch.filter(ids, pattern)]
        assert not stale, f"{cases[0].originalname} has no case like {stale}"
        for case, name in zip(cases, ids, strict=True):
            if not any(fnmatch.fnmatch(name, pattern) for pattern in sweep.args):
                case.add_marker(pytest.mark.long("not among the quick cases of its sweep"))
    return cases


def pytest_collection_modifyitems(items):
    """Start with the sharding tests, so that no worker is left alone with them at the end."""
    items.sort(key=lambda item: item.path.parent.name != "sharding")


@pytest.fixture(autouse=True)
def same_schedules_everywhere(monkeypatch):
    """Tests count kernels and loads, so the machine that runs them must not pick the schedules."""
    real_cpu = registry.cpu_target

    def usual_cpu(cores, vector_bytes, *caches):
        return real_cpu(2, vector_bytes if "FUSEDSL_CPU" in os.environ else 64, 1280 << 10)

    monkeypatch.setattr(registry, "cpu_target", usual_cpu)


@pytest.fixture
def cpu():
    """The CPU back end, also on a machine with a GPU."""
    with on_cpu():
        yield Backend("cpu")


@pytest.fixture
def gpu():
    """Mosaic GPU: on the card, or else on the simulator, or else in the interpreter."""
    with card_or_stand_in() as interpret:
        yield Backend("mosaic", interpret)


@pytest.fixture
def triton():
    """Triton, wherever `gpu` runs."""
    if not has_triton():
        pytest.skip("this JAX has no Triton back end")
    with card_or_stand_in() as interpret:
        yield Backend("triton", interpret)


@pytest.fixture
def interpreter():
    """The interpreter, on any machine. It cannot be in one test with `gpu` or `triton`."""
    return Backend("mosaic", interpret=True)


@pytest.fixture(params=["cpu", "gpu"])
def backend(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def all_in_kernels(monkeypatch):
    """Without `strict`, nothing is left to XLA by choice, however small it is."""
    monkeypatch.setattr("fusedsl.placement.choose.place", lambda *_: {})


@pytest.fixture
def loops_in_xla(monkeypatch):
    """XLA steers every loop around its body's kernels, as it does on several devices."""
    monkeypatch.setattr("fusedsl.placement.choose.choose_loops", lambda *_: set())
    monkeypatch.setattr("fusedsl.placement.choose.find_cheap_loops", lambda *_: [])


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

    def small_gpu(*card):
        return replace(gpu_target(*card), tile_elements=256, largest_tile=1024, **facts)

    monkeypatch.setattr(registry, "cpu_target", small_cpu)
    monkeypatch.setattr(registry, "gpu_target", small_gpu)
