"""Arrays on four devices. With fewer, a test file runs itself in a process that has four."""

import re

import jax
import pytest
from jax.sharding import AxisType

from tests.helpers.processes import finish, start

HAS_FOUR = len(jax.devices()) >= 4
needs_four = pytest.mark.skipif(not HAS_FOUR, reason="runs in the process with four devices")


def run_on_four_devices(file):
    all_tests = ["-q", "-m", "", "-p", "no:cacheprovider", file]
    (output,) = finish(start("-m", "pytest", *all_tests, devices=4))
    assert re.search(r"\d\d passed, 1 skipped", output), output


def mesh_of(kind):
    return jax.make_mesh((2, 2), ("a", "b"), (kind, kind), devices=jax.devices()[:4])


def put(x, spec, kind=AxisType.Auto):
    return jax.device_put(x, jax.NamedSharding(mesh_of(kind), spec))
