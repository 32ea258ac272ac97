"""The workloads, compiled to machine code for cards that this machine need not have."""

from importlib.metadata import version

import jax.numpy as jnp
import pytest

from benchmarks import offline, traffic
from benchmarks.offline import A100, H100, compile_for
from checking import shaped
from fusedsl import fuse

pytestmark = [
    pytest.mark.skipif(not offline.is_installed(), reason="needs the extra offline-gpu, on Linux"),
    pytest.mark.filterwarnings("ignore:.*Triton.*deprecated:DeprecationWarning"),
]

DTYPES = ["bfloat16", "float32"]


def each_case(*chosen):
    cases = [case for dtype in DTYPES for case in traffic.cases(chosen, dtype)]
    return pytest.mark.parametrize("case", cases, ids=lambda case: f"{case}-{case.dtype}")


def assert_no_spills(kernels):
    assert kernels
    assert not [kernel for kernel in kernels if kernel.spilled_bytes]


def narrow_kernels(compiled, kernels):
    """Of those that carry the traffic. A second step reads a few columns of partial sums."""
    launches = compiled.launches()
    largest = max(launch.bytes_moved for launch in launches)
    heavy = [launch.name for launch in launches if launch.bytes_moved >= 0.05 * largest]
    return [k for k in kernels if not k.loads_wide and any(name in k.name for name in heavy)]


def test_the_compilers_match_jax():
    assert version("jax-cuda13-plugin") == version("jax-cuda13-pjrt") == version("jaxlib")


@each_case("layers")
@pytest.mark.parametrize("card", [H100, A100], ids=lambda card: card.architecture)
def test_triton_compiles_lean_and_wide(case, card):
    compiled = compile_for(card, *case.program(backend="triton", strict=True))
    kernels = compiled.assembled()
    assert all(f".target {card.architecture}" in module for module in compiled.ptx)
    assert_no_spills(kernels)
    assert not narrow_kernels(compiled, kernels)


@each_case("layers")
def test_mosaic_compiles_lean_and_wide(case):
    compiled = compile_for(H100, *case.program(backend="mosaic", strict=True))
    kernels = compiled.assembled()
    ours = {launch.name for launch in compiled.launches() if "fusedsl" in launch.name}
    assert {kernel.name for kernel in kernels} >= {f"{name}_mosaic_gpu_kernel" for name in ours}
    assert_no_spills(kernels)
    assert not narrow_kernels(compiled, kernels)


def test_the_gate_sees_spills_and_narrow_loads(monkeypatch):
    monkeypatch.setattr("fusedsl.backends.triton.emitter.choose_warps", lambda kernel: 1)
    centered = fuse(lambda x: x[:, ::3] - x[:, ::3].max(1, keepdims=True), strict=True)
    compiled = compile_for(H100, centered, shaped((512, 3 * 16384)))
    [kernel] = compiled.assembled()
    assert kernel.spilled_bytes
    assert narrow_kernels(compiled, [kernel]) == [kernel]


def test_traffic_counts_each_launch_of_xlas():
    def outer(x, y):
        return jnp.exp(x)[:, None] * y

    assert compile_for(H100, outer, shaped((64,)), shaped((32,))).traffic() == [4 * (96 + 2048)]


def test_the_traffic_command_prints_a_table(capsys):
    assert traffic.main(["softmax"]) == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["softmax", "1", "64.0", "1", "64.0", "64.0", "1.00x"] in lines


def test_the_traffic_command_names_an_unknown_workload(capsys):
    with pytest.raises(SystemExit):
        traffic.main(["softmin"])
    assert "no workload softmin" in capsys.readouterr().err
