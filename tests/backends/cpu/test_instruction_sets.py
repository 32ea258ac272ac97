"""Kernels of each kind compile for processors other than this one. Nothing here runs them."""

import re
from dataclasses import replace

import jax
import jax.numpy as jnp
import pytest

from fusedsl import explain, fuse
from fusedsl.backends import registry
from fusedsl.backends.cpu import backend as cpu_backend
from fusedsl.backends.cpu import host as host_module
from fusedsl.backends.cpu.codegen import emitter
from fusedsl.backends.cpu.host import OLDER_CPUS
from fusedsl.backends.cpu.runtime import calls as runtime
from fusedsl.backends.cpu.runtime import objects
from fusedsl.backends.cpu.runtime.handler import dispatcher_ir
from fusedsl.machine.facts import cpu_target
from tests.helpers.checking import shaped

ELF, MACH_O = b"\x7fELF", b"\xcf\xfa\xed\xfe"
NEON = frozenset({"fp-armv8", "neon"})
CPUS = {  # triple, name, features, how its object files begin, and its fused multiply-add
    "avx2": ("x86_64-linux-gnu", "haswell", OLDER_CPUS["haswell"], ELF, r"vfmadd\w+ps.*%ymm"),
    "avx512": ("x86_64-linux-gnu", "x86-64-v4", OLDER_CPUS["x86-64-v4"], ELF, r"vfmadd\w+ps.*%zmm"),
    "arm linux": ("aarch64-linux-gnu", "generic", NEON, ELF, r"fmla.*4s"),
    "arm macos": ("arm64-apple-darwin23.0.0", "apple-m1", NEON, MACH_O, r"fmla.*4s"),
}
# A process has the C library. It need not have a compiler's helpers, such as __truncsfbf2.
C_LIBRARY = {
    "aligned_alloc",
    "bzero",
    "clock_gettime",
    "free",
    "madvise",
    "malloc",
    "memcpy",
    "memset",
    "sched_yield",
}


def halves(x, y):
    return (x * y).astype("float16"), (x.astype("float32") / 3).astype("bfloat16") + x


KERNELS = {
    "elementary": (lambda x: jnp.tanh(jnp.exp(x)) + jnp.log(x) * jax.lax.erf(x), [(999,)], "f4"),
    "float64": (lambda x: jnp.round(jnp.log1p(x)).astype("float16"), [(99,)], "f8"),
    "halves": (halves, [(999,), (999,)], "bfloat16"),
    "float16": (lambda x: jnp.maximum(x * x, x).sum(0), [(9, 70)], "f2"),
    "reductions": (lambda x: (x.var(1), x.argmax(1)), [(33, 999)], "f4"),
    "streamed transpose": (lambda x: x.T * 2, [(2048, 2048)], "f4"),
    "gather": (lambda x: x[x.astype("int32")], [(999,)], "f4"),
    "contraction": (jnp.matmul, [(70, 90), (90, 50)], "f4"),
}


def helpers_called(assembly, cpu):
    calls = re.findall(r"^\s+(?:bl?|callq?|jmpq?)\s+\*?([a-z_]\w+)", assembly, re.M)
    own = {*re.findall(r"^(\w+):", assembly, re.M)}
    names = {name if cpu.is_linux else name.removeprefix("_") for name in set(calls) - own}
    return names - C_LIBRARY - {"fusedsl_dispatch"}


@pytest.mark.parametrize("name", CPUS)
def test_kernels_and_their_handler_compile(name, monkeypatch, capfd, x64):
    triple, cpu_name, features, magic, multiply_add = CPUS[name]
    cpu = replace(host_module.host(), triple=triple, cpu_name=cpu_name, features=features)
    for module in (registry, cpu_backend):
        monkeypatch.setattr(module, "host", lambda: cpu)
    monkeypatch.setattr(registry, "cpu_target", cpu_target)
    monkeypatch.delenv("FUSEDSL_PROVE")
    emitted, emit = [], emitter.emit
    monkeypatch.setattr(emitter, "emit", lambda *args: emitted.append(emit(*args)) or emitted[-1])
    sources = {"dispatcher": dispatcher_ir(cpu)}
    for kind, (function, shapes, dtype) in KERNELS.items():
        with jax.default_device(jax.devices("cpu")[0]):
            explain(fuse(function, backend="cpu", strict=True), *(shaped(s, dtype) for s in shapes))
        sources[kind] = runtime.source_of(emitted.pop())

    assemblies = {kind: objects.assembly_of(kind, sources[kind], cpu) for kind in sources}
    assert {k: called for k, a in assemblies.items() if (called := helpers_called(a, cpu))} == {}
    assert all(re.search(multiply_add, assemblies[kind]) for kind in ("elementary", "contraction"))
    for kind, source in sources.items():
        assert objects.object_code(kind, source, cpu).startswith(magic)
    assert capfd.readouterr().err == ""  # LLVM only warns of a feature that it does not know
