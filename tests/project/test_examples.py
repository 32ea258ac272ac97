"""The examples, at small sizes and without a download."""

import jax
import numpy as np
import pytest

from examples import finetune_gpt2, gray_scott
from fusedsl import explain, fuse
from tests.helpers.replay_compiler import normal


@pytest.mark.long("compiles a whole model")
def test_gpt2_trains_alike_in_less_memory(capsys):
    config = finetune_gpt2.Config(layers=1, heads=2, width=64, vocabulary=301, positions=65)
    weights = {name: normal(*shape) / 8 for name, shape in finetune_gpt2.shapes(config).items()}
    batches = np.tile(np.random.default_rng(0).integers(301, size=(3, 66)), (3, 1, 1))
    plain, fused = (
        finetune_gpt2.train("", loss, weights, batches, config)
        for loss in (finetune_gpt2.loss, fuse(finetune_gpt2.loss))
    )
    np.testing.assert_allclose(fused.losses, plain.losses, rtol=1e-5)
    assert fused.temporary_bytes < 0.75 * plain.temporary_bytes
    finetune_gpt2.compare(plain, fused)
    assert "temporary memory" in capsys.readouterr().out


def test_the_simulation_reads_and_writes_its_state_once_a_step(capsys):
    gray_scott.main(size=104)
    assert "Results match" in capsys.readouterr().out
    state = jax.eval_shape(lambda: gray_scott.initial_state(1024))
    report = explain(fuse(gray_scott.simulate), *state)
    assert not report.fallbacks
    assert max(kernel.bytes_moved for kernel in report.kernels) <= 4 * 4 * 1024**2 + 1024
