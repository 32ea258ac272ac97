"""Random programs against JAX. FUSEDSL_SEEDS=100:400 runs other seeds, to hunt for faults."""

import os

import numpy as np
import pytest

from checking import assert_same_bits, in_float64, op_by_op
from random_programs import IndexingProgram, RandomProgram

SEEDS = range(*map(int, os.environ.get("FUSEDSL_SEEDS", "0:8").split(":")))
# These once found faults: a fold over three lanes, and values kept in tiles of unlike shapes.
KNOWN_HARD = [28, 56, 68, 78, 136, 153]
ROUNDINGS = 32  # about as many as a path through a program has


def check(program, backend):
    print(program)  # shown if the test fails
    results = backend.fuse(program)(*program.arguments)
    if program.dtype == "int32":
        assert_same_bits(results, op_by_op(program, *program.arguments))
    else:
        for result, exact in zip(results, in_float64(program, *program.arguments), strict=True):
            np.testing.assert_allclose(result, exact, ROUNDINGS * np.finfo(np.float32).eps)


def dtype_for(seed):
    return "float32" if seed % 3 == 2 else "int32"


@pytest.mark.parametrize("seed", sorted({*SEEDS, *KNOWN_HARD}))
def test_on_a_small_machine(seed, backend, small_machine):
    check(RandomProgram(seed, dtype_for(seed)), backend)


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 4])
def test_on_this_machine(seed, backend):
    check(RandomProgram(-1 - seed, dtype_for(seed), largest=2_000_000), backend)


@pytest.mark.parametrize("seed", SEEDS)
def test_indexing_on_a_small_machine(seed, backend, small_machine):
    check(IndexingProgram(seed, dtype_for(seed), largest=20_000), backend)


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 4])
def test_indexing_on_this_machine(seed, cpu):
    check(IndexingProgram(-1 - seed, dtype_for(seed), largest=500_000), cpu)
