"""Every kind of node, in both IRs, comes out of compiling a real fusion, which then runs."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from fusedsl import Fusion, FusionError, FusionGuard, ops
from fusedsl.backends import registry
from fusedsl.backends.mosaic import nodes as thread_nodes
from fusedsl.backends.mosaic.backend import MosaicBackend
from fusedsl.ir.fusion import Statement
from fusedsl.ir.monoids import Monoid
from fusedsl.ir.views import View
from fusedsl.kernel import nodes
from fusedsl.kernel.printer import format_kernel
from fusedsl.machine.gpus import gpu_target
from tests.helpers import built_fusions
from tests.helpers.checking import (
    assert_keeps_promise,
    random,
    small_integers,
)
from tests.helpers.kernels import capture_kernels


def concrete_kinds(base):
    """Those with no subclass, and those that are made although they have one."""
    found = set()
    for kind in base.__subclasses__():
        if kind.__module__.startswith(("fusedsl.ir.", "fusedsl.kernel.", "fusedsl.backends.")):
            is_made = kind.__name__ in (
                "Load",
                "Store",
                "BinaryReduction",
                "CombinePartials",
            )
            found |= concrete_kinds(kind) | (
                {kind} if is_made or not kind.__subclasses__() else set()
            )
    return found


@pytest.fixture
def made(monkeypatch, small_machine):
    """The kinds of all that joins a Fusion, or reaches Mosaic's last pass."""
    kinds, join = set(), Statement.join

    def joining(statement, *args, **kwargs):
        kinds.update(type(x) for x in (statement, *vars(statement).values()))
        return join(statement, *args, **kwargs)

    def recording(kernel, target):
        kinds.update(map(type, nodes.walk(kernel.body)))
        return kernel

    *early, last = MosaicBackend.passes
    monkeypatch.setattr(MosaicBackend, "passes", (*early, recording, last))
    monkeypatch.setattr(Statement, "join", joining)
    return kinds


def views(x, start):
    rows = lax.dynamic_slice(x, (start, 0), (9, 131))
    turned = jnp.concatenate([jnp.pad(rows.T, 1)[::-1].reshape(-1), x[start + jnp.arange(2), 0]])
    pooled = lax.reduce_window(x, -jnp.inf, lax.max, (9, 9), (9, 9), "VALID")
    return turned * jnp.arange(turned.size), pooled, x.at[start].set(2.0)


def reductions(x):
    return x.var(0), x.argmax(1), jax.nn.softmax(x)


def farthest_points(x):
    distances = abs(x[:, None] - x).sum(-1)
    return distances.max(0), distances.max(1)


def steps_to_one(n):
    def step(state):
        return lax.cond(state[0] % 2 == 0, lambda n: n // 2, lambda n: 3 * n + 1, state[0]), state[
            1
        ] + 1

    return lax.while_loop(lambda state: state[0] > 1, step, (n, 0))[1]


def run_language(cpu):
    fusion = Fusion()
    with FusionGuard(fusion):
        x, z = fusion.input((None, 8), "float32"), fusion.input((), "complex64")
        spread = ops.welford(ops.copy(x), axis=0)[1]
        power = ops.sum(ops.real((x + z) * (x - 1j)), axis=0)
        fusion.output(spread, power / x.shape[0], x + 2j)
    power.split(0, 4).swizzle(0).merge(0).split(0, 3).rfactor(1)
    x = random((21, 8))
    expected = [((x - x.mean(0)) ** 2).sum(0), (x * x + 2).mean(0)]
    results = cpu.fuse(fusion)(x, np.complex64(2j))
    np.testing.assert_allclose(results[1], expected[1], rtol=1e-6)
    np.testing.assert_array_equal(results[2], x + np.complex64(2j))
    np.testing.assert_allclose(results[0], expected[0] / 21, rtol=1e-6)


def run_programs(cpu, gpu, monkeypatch):
    x = random((131, 131))
    cpu.check_exact(views, x, np.int32(5))
    cpu.check(reductions, x)
    cpu.check(farthest_points, random((257, 3)))
    cpu.check_exact(steps_to_one, np.int32(27))
    run_language(cpu)
    assert_keeps_promise(cpu.fuse(jnp.sort, strict=False)(x[0]), jnp.sort, x[0])
    cpu.check_exact(lambda x: lax.fori_loop(0, 2, lambda _, y: lax.optimization_barrier(-y), x), x)

    gpu.check_exact(lambda x: x.sum(0), random((83, 512), "int32"))
    gpu.check_exact(lambda x: x - x.max(1, keepdims=True), random((7, 776)))
    gpu.check_exact(lambda x: x + x, random((1024,)))

    cpu.check(lambda x: jax.nn.softmax(x @ x.T) @ x, random((131, 16)))
    small_cache = replace(registry.gpu_target(9.0), fast_memory=64 << 10)
    monkeypatch.setattr(registry, "gpu_target", lambda *card: small_cache)
    gpu.check_exact(lambda x: x @ abs(x) + 1, small_integers(64, 64, dtype="bfloat16"))
    gpu.check_exact(lambda x: abs(x) @ x.T + 1, small_integers(64, 32))
    gpu.check_exact(lambda x: x @ x.T, small_integers(64, 1024, dtype="bfloat16"))
    monkeypatch.setattr(registry, "gpu_target", lambda *card: gpu_target(8.0))  # with no wgmma
    gpu.check_exact(lambda x: x @ x.T, small_integers(32, 32, dtype="float16"))


@pytest.mark.long("runs many programs, some on the simulator")
def test_every_kind_is_produced(made, cpu, gpu, monkeypatch):
    with capture_kernels() as captured:
        run_programs(cpu, gpu, monkeypatch)
    for kernel in captured:
        assert format_kernel(kernel.emitted).startswith("kernel(")
        made.update(map(type, nodes.walk(kernel.emitted.body)))
    wanted = set().union(*map(concrete_kinds, (Statement, View, Monoid, nodes.Statement)))
    wanted = {kind for kind in wanted if kind.__name__[0] != "_"}  # those never leave their pass
    assert thread_nodes.Barrier in wanted
    assert sorted(kind.__name__ for kind in wanted - made) == []


def test_a_kernel_node_is_refused_in_a_fusion():
    fusion = built_fusions.softmax()
    before = fusion.to_json()
    node = nodes.Allocate(nodes.Buffer("stray", np.dtype("float32"), (4,)))
    with FusionGuard(fusion):
        for use in (ops.exp, fusion.output):
            with pytest.raises(FusionError, match="Allocate"):
                use(node)
    assert fusion.to_json() == before
