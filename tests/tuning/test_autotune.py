"""Autotuning: every candidate is right, the fastest wins, and it is timed only once."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks import offline, workloads
from benchmarks.workloads import with_backward
from fusedsl import FusionError, explain, fuse
from fusedsl.kernel.nodes import Store
from fusedsl.tuning import autotune, trials
from tests.helpers.checking import assert_keeps_promise, random, shaped
from tests.helpers.counting import accesses
from tests.helpers.kernels import capture_kernels

pytestmark = pytest.mark.usefixtures("small_machine")

X = random((131, 256))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEDSL_CACHE", str(tmp_path))
    monkeypatch.setattr(autotune, "_winners", {})
    return tmp_path / "schedules"


@pytest.fixture
def races(monkeypatch):
    """The entrants of each race. A clock would make tests flaky, so `times` stands in for it."""

    class Races(list):
        def __init__(self):
            self.times = {}

    def race(runs, tick):
        held.append(list(runs))
        return {name: held.times.get(name, 1.0) for name in runs}

    held = Races()
    monkeypatch.setattr(trials, "race", race)
    return held


def tuned(fn):
    return fuse(lambda *args: fn(*args), strict=True, autotune=True)  # a new function each time


def streams(fn, *args):
    """Whether the kernel that finally runs has stores that skip the cache."""
    with capture_kernels() as captured:
        assert_keeps_promise(tuned(fn)(*args), fn, *args)
    return any(visit.statement.streaming for visit in accesses([captured[-1].emitted], Store))


@pytest.mark.long("times kernels with a real clock")
def test_with_a_real_clock_under_grad_and_jit(capsys, monkeypatch):
    monkeypatch.setattr(trials, "MOST_ROUNDS", 1)
    args = random(X.shape, seed=1), X
    step = jax.jit(with_backward(tuned(workloads.softmax)))
    assert_keeps_promise(step(*args), with_backward(workloads.softmax), *args)
    lines = re.findall(
        r"^fusedsl_\w+: .* ms, .*x the default, best of (\d+)$", capsys.readouterr().err, re.M
    )
    assert len(lines) >= 2 and max(map(int, lines)) > 3


def test_made_up_arguments_do_not_trip_the_check_for_nans(races):
    jax.config.update("jax_debug_nans", True)  # the context manager holds for one thread only
    try:
        assert_keeps_promise(tuned(sum_of_roots)(X + 20), sum_of_roots, X + 20)
    finally:
        jax.config.update("jax_debug_nans", False)
    assert races


def sum_of_roots(x):
    return jnp.sqrt(x - 9).sum(0)


CASES = {
    "column sums, in two steps": (lambda x: x.sum(0), [(3001, 20)]),
    "a transpose": (workloads.transpose_add, [(131, 256), (256, 131)]),
    "a stencil": (workloads.harris, [(67, 131)]),
    "a product": (jnp.matmul, [(131, 67), (67, 150)]),
}


@pytest.mark.sweep("a stencil", "a product")
@pytest.mark.parametrize("name", CASES)
def test_every_candidate_agrees_with_the_default(name, races, monkeypatch):
    verdicts, agree = [], trials.agree
    monkeypatch.setattr(trials, "agree", lambda *a: verdicts.append(agree(*a)) or verdicts[-1])
    fn, shapes = CASES[name]
    jax.jit(tuned(fn)).lower(*map(shaped, shapes))
    assert len(verdicts) > 1 and all(verdicts)


def test_the_fastest_runs_unless_its_lead_is_slight(cpu, races, monkeypatch):
    races.times["cached stores"] = 0.5
    assert not streams(jnp.tanh, X)
    races.times["cached stores"] = 0.99
    assert streams(jnp.sin, X)


def test_a_candidate_with_other_results_does_not_race(cpu, races, monkeypatch):
    real = autotune._compile_alone

    def spoiled(part, variant, job):
        program = real(part, variant, job)
        is_spoiled = variant.target.streaming_bytes is None
        return (
            (lambda *args: [x.at[5, 7].add(0.01) for x in program(*args)])
            if is_spoiled
            else program
        )

    monkeypatch.setattr(autotune, "_compile_alone", spoiled)
    races.times["cached stores"] = 0.5
    assert streams(jnp.tanh, X)
    assert "cached stores" not in races[0]


def test_the_winner_is_kept_and_a_damaged_entry_is_tuned_again(cpu, races, folder, monkeypatch):
    races.times["cached stores"] = 0.5
    for damage, expected in [(None, 1), (None, 1), (b"\xffcached", 2), (None, 2)]:
        for entry in folder.rglob("*.bin") if damage else ():
            entry.write_bytes(damage)
        autotune._winners.clear()  # as in a new process
        assert not streams(jnp.tanh, X)
        assert len(races) == expected
    tuned(jnp.tanh)(X[1:])
    assert len(races) == 3


def test_without_a_cache_folder_a_process_still_tunes_once(races, monkeypatch):
    monkeypatch.setenv("FUSEDSL_CACHE", "off")
    np.testing.assert_array_equal(tuned(jnp.tanh)(X), tuned(jnp.tanh)(X))
    assert len(races) == 1


def test_nothing_is_timed_that_cannot_or_need_not_be(races):
    assert explain(tuned(jnp.tanh), X).kernels
    tuned(jnp.tanh)(X[0, :8])
    jax.jit(fuse(jnp.tanh, strict=True, interpret=True, autotune=True)).lower(shaped((512, 1024)))
    if offline.is_installed() and jax.default_backend() == "cpu":
        assert offline.compile_for(offline.H100, tuned(jnp.tanh), shaped(X.shape)).ptx
    assert not races


def test_the_option_is_checked():
    with pytest.raises(FusionError, match="autotune must be True or False"):
        fuse(autotune="yes")


def test_no_candidate_sums_a_recomputed_product_in_another_order(cpu, races, monkeypatch):
    offered, real = [], autotune.variants
    monkeypatch.setattr(autotune, "variants", lambda *a: offered.append(real(*a)) or offered[-1])
    jax.jit(tuned(lambda x: (x @ x.T).max(1))).lower(shaped((67, 16)))
    assert len({variant.target.fast_memory for variant in offered[0].values()}) == 1
