"""A process under strain: threads, many calls, many kernels, interrupts, one core, exit and fork.

`tests/helpers/stress.py` has the checks. Each gets a process, since it may crash or hang, or
counts its memory.
"""

import sys

import pytest

from tests.helpers.processes import finish, start

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc, and forks")


def run(name, number):
    (output,) = finish(
        start("tests/helpers/stress.py", name, number, FUSEDSL_PROVE=""), timeout=1200
    )
    return output


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long("strains a process for minutes"))


@pytest.mark.parametrize(
    ("name", "number"),
    [
        ("threads", 1),
        ("interrupted_import", 0),
        long("threads", 12),
        long("calls", 1_000_000),
        long("kernels", 2000),
        long("interrupts", 300),
        long("one_core", 0),
        long("one_core", 1),
        long("fork", 10),
    ],
)
def test_under_load(name, number):
    print(run(name, number))


@pytest.mark.parametrize("times", [12])
@pytest.mark.long("starts several processes")
def test_exit_with_work_in_flight(times):
    for way in range(times):
        assert "started" in run("leave", way)
