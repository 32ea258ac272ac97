"""The facts about this machine's processor that schedules and generated code depend on."""

import functools
import os
import sys
from dataclasses import dataclass

from fusedsl.backends.cpu.exclusive import exclusive, llvm
from fusedsl.errors import FusionError

_V1 = frozenset({"64bit", "cmov", "cx8", "fxsr", "mmx", "sse", "sse2"})
_V2 = _V1 | {"crc32", "cx16", "popcnt", "sahf", "sse3", "sse4.1", "sse4.2", "ssse3"}
_AVX = _V2 | {"avx", "xsave"}
_V3 = _AVX | {"avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe"}
_V4 = _V3 | {"avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl"}

# What FUSEDSL_CPU may name. A table, because llvmlite cannot list a named processor's features
# and LLVM aborts the process on a name that it does not know.
OLDER_CPUS = {
    "x86-64": _V1,
    **dict.fromkeys(["x86-64-v2", "nehalem"], _V2),
    "sandybridge": _AVX,
    **dict.fromkeys(["x86-64-v3", "haswell", "broadwell", "skylake", "znver2", "znver3"], _V3),
    **dict.fromkeys(["x86-64-v4", "skylake-avx512"], _V4),
}

# glibc's numbers for these sysconf names, which Python does not list.
_SC_LEVEL1_DCACHE_SIZE = 188
_SC_LEVEL2_CACHE_SIZE = 191


@dataclass(frozen=True)
class Host:
    triple: str
    cpu_name: str
    features: frozenset[str]  # the enabled ones, by their LLVM names
    cores: int  # those this process may run on
    l1_bytes: int  # data cache of one core
    l2_bytes: int
    # XLA's float64 to float16 is one instruction where there is one, and else goes by float32.
    xla_rounds_once: bool = False

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_linux(self) -> bool:
        return "linux" in self.triple

    @property
    def vector_bytes(self) -> int:
        return 64 if "avx512f" in self.features else 32 if "avx2" in self.features else 16


@functools.cache
@exclusive()
def host() -> Host:
    """Describe this machine, or the older processor that the variable FUSEDSL_CPU names."""
    triple, cpu_name = llvm.get_process_triple(), llvm.get_host_cpu_name()
    features = frozenset(name for name, enabled in detected_features().items() if enabled)
    if triple.startswith(("aarch64", "arm64")):  # all have these, and not every system says so
        features |= {"fp-armv8", "neon"}
    xla_rounds_once = not features.isdisjoint({"avx512fp16", "neon"})
    if older := os.environ.get("FUSEDSL_CPU"):
        cpu_name, features = older, _features_of_older_cpu(older, features)
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    l1_bytes = _cache_bytes(_SC_LEVEL1_DCACHE_SIZE) or 32 << 10
    l2_bytes = _cache_bytes(_SC_LEVEL2_CACHE_SIZE) or 512 << 10
    return Host(triple, cpu_name, features, cores, l1_bytes, l2_bytes, xla_rounds_once)


def detected_features() -> dict[str, bool]:
    """Return every feature that LLVM looks for on this machine, and whether it found it."""
    try:
        return dict(llvm.get_host_cpu_features())
    except RuntimeError:  # On some systems LLVM knows the processor by name only.
        return {}


def _features_of_older_cpu(name: str, available: frozenset[str]) -> frozenset[str]:
    if name not in OLDER_CPUS:
        raise FusionError(f"FUSEDSL_CPU must be one of {', '.join(OLDER_CPUS)}, not {name!r}")
    if missing := OLDER_CPUS[name] - available:
        raise FusionError(
            f"this machine cannot run code for FUSEDSL_CPU={name}: "
            f"it lacks {', '.join(sorted(missing))}"
        )
    return OLDER_CPUS[name]


def _cache_bytes(sysconf_name: int) -> int:
    """Return the size that the C library reports, or 0."""
    try:
        return max(os.sysconf(sysconf_name), 0) if sys.platform == "linux" else 0
    except OSError:
        return 0
