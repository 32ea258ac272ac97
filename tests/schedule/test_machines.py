"""The kernel budgets hold, and the results are right, on machines unlike the usual one."""

import jax
import pytest

from benchmarks import workloads
from benchmarks.workloads import WORKLOADS, with_backward
from fusedsl import explain
from fusedsl.backends import registry
from fusedsl.machine.facts import cpu_target
from tests.helpers.checking import counted_kernels, random, shaped

MACHINES = {  # cores, bytes in a vector, bytes in the second-level cache
    "small cache": (2, 32, 512 << 10),
    "many cores": (32, 16, 1 << 20),
}


@pytest.fixture(params=MACHINES)
def machine(request, monkeypatch):
    monkeypatch.setattr(registry, "cpu_target", lambda *_: cpu_target(*MACHINES[request.param]))


@pytest.mark.sweep("*-softmax", "*-layer_norm", "*-column_moments", "small cache-harris")
@pytest.mark.parametrize("name", [n for n, w in WORKLOADS.items() if w.family != "contractions"])
def test_budgets(cpu, machine, monkeypatch, name):
    monkeypatch.delenv("FUSEDSL_PROVE")
    monkeypatch.setattr(workloads, "normal", lambda shape, dtype, *_: shaped(shape, dtype))
    workload = WORKLOADS[name]
    args, fused = workload.make_args("float32"), cpu.fuse(workload.function)
    assert len(counted_kernels(explain(fused, *args))) <= workload.forward
    if workload.train:
        cotangent = jax.eval_shape(workload.function, *args)
        report = explain(with_backward(fused), cotangent, *args)
        assert len(counted_kernels(report)) <= workload.train


@pytest.mark.sweep("small cache")
def test_values(cpu, machine):
    cpu.check(lambda x: (jax.nn.softmax(x), x.var(0)), random((523, 1031)))
    cpu.check_exact(lambda x: workloads.box3(workloads.box3(x * x)).T, random((523, 1031), "int32"))
