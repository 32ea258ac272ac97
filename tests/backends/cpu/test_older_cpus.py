"""Narrower vectors and fewer instructions. The processor is chosen once a process."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from fusedsl.backends.cpu.host import OLDER_CPUS, host

ROOT = Path(__file__).parents[3]
TESTS = [
    "tests/end_to_end/test_layers.py::test_values_at_a_ragged_size[cpu-layer_norm-bfloat16]",
    "tests/backends/test_dtypes.py::test_each_reduction[cpu-int8]",
    "tests/backends/test_dtypes.py::test_each_reduction[cpu-float16]",
    "tests/backends/test_dtypes.py::test_elementwise_work_with_broadcasts_and_a_transpose[cpu-float64]",
    "tests/end_to_end/test_numerics.py::test_a_product_is_rounded_before_it_is_added[cpu-float32]",
]


@pytest.mark.long("runs other tests again, in a process for each processor")
@pytest.mark.parametrize("name", ["haswell", "x86-64"])
def test_kernels_for_an_older_processor(name):
    if not OLDER_CPUS[name] <= host().features:
        pytest.skip(f"this machine cannot run code for {name}")
    command = [sys.executable, "-m", "pytest", "-q", "-m", "", "-p", "no:cacheprovider", *TESTS]
    environment = os.environ | {"FUSEDSL_CPU": name, "JAX_PLATFORMS": "cpu"}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert f"{len(TESTS)} passed" in done.stdout, done.stdout + done.stderr
