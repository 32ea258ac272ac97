"""The facts about a machine that schedules are made from, and times are estimated from.

A `Target` is a flat record, so `dataclasses.replace(target, fast_memory=1024)` describes another
machine. The autotuner, the tests and the fuzzer all get other schedules that way.

A CPU's speeds were measured on two AMD Zen 4 cores, with the programs of
`python -m benchmarks.model`. Other CPUs get the same figures, scaled by their lanes and
cores: a choice compares two estimates, so ratios matter and the scale hardly does. The targets of
GPUs are in `gpus`.
"""

import math
from dataclasses import dataclass, replace
from enum import Enum
from typing import NamedTuple

import numpy as np

LINE_BYTES = 64  # in a cache line of a CPU
PAGE_BYTES = 4096  # a CPU's hardware prefetcher stops at the end of a page
WARPGROUP = 128  # threads of a GPU, which multiply matrices together
FILLING_TILES = 4  # of the usual size, whose loads keep an SM's share of the memory busy; a guess
PHASE_BYTES = 64 << 10  # of work, which takes as long as to hand it to a thread that is awake
_BACK_END_BYTES = 12 << 10  # of shared memory, left for reductions and changes of layout


class Memory(NamedTuple):
    """One level of the memory hierarchy."""

    name: str
    capacity: float  # bytes, for all processors together
    bytes_per_second: float  # that one processor reads and writes


class Speeds(NamedTuple):
    """Rates are those of one processor."""

    memories: tuple[Memory, ...]  # the fastest first; the last holds everything
    operations_per_second: float  # on 32-bit elements, in the units of `Operation.cost`
    multiply_adds_per_second: float  # in a large float32 matmul
    launch_seconds: float  # to start a kernel
    wake_seconds: float  # more, to spread it over the processors
    half_matmul_gain: float  # that its own instructions for matmuls of 16-bit floats give

    # These are a GPU's alone. Its `multiply_adds_per_second` are those of tensor cores, in TF32.
    matrix_unit_share: float = 1  # of that rate, which the target's own `matrix_units` reach
    float64_per_second: float = 0  # multiply-adds, without tensor cores
    float64_matmul_per_second: float = 0  # the same with them, if they take float64


# By a feature of the CPU. The first is XLA's on 2048 x 1024 x 1024, and the second a guess.
HALF_MATMUL_GAINS = {"avx512bf16": 2.1, "amx-bf16": 4}


def cpu_speeds(cores: int, lanes: int, l2_bytes: int, half_matmul_gain: float) -> Speeds:
    return Speeds(
        memories=(
            Memory("L2", l2_bytes * cores, 120e9),  # `x * a + y` in a loop, on 400 kB
            Memory("L3", 32 << 20, 50e9),  # the same on 12 MB
            Memory("main memory", math.inf, 16e9),  # the same on 200 MB
        ),
        operations_per_second=4e9 * lanes,  # chains of arithmetic, `exp` and `tanh`, in cache
        multiply_adds_per_second=3.2e9 * lanes,  # 2048 x 1024 x 1024
        launch_seconds=110e-9,  # a loop of kernels on 64 elements
        wake_seconds=3e-6,
        half_matmul_gain=half_matmul_gain,
    )


class Execution(Enum):
    """How one program of a kernel does its work."""

    # One thread runs loops over tiles of a few vectors, and keeps other values in buffers.
    VECTOR_LOOPS = "loops over vectors"
    # Many threads hold one large tile in their registers, and other values in shared memory.
    BLOCK_TILES = "one block tile a program"

    def __repr__(self) -> str:  # as Python, for the scripts that reproduce an error
        return str(self)


@dataclass(frozen=True)
class MatrixUnit:
    """An instruction that multiplies an M-by-K matrix by a K-by-N one."""

    name: str
    operand_dtypes: tuple[str, ...]
    m: int
    n: int  # the least; it may take multiples
    k: int
    threads: int  # that run it together
    rounds_operands: bool = False  # to fewer bits than their type has


@dataclass(frozen=True)
class Target:
    name: str
    execution: Execution
    processors: int  # cores or SMs
    lanes: int  # 32-bit elements that one instruction works on
    speeds: Speeds

    # Memories, as one program sees them.
    registers: int  # in 32-bit elements
    l1_bytes: int
    fast_memory: int  # bytes in the largest cache of one processor: a core's L2, or an SM's L1
    line_bytes: int  # in a cache line
    access_bytes: int  # the most that one thread loads or stores in one instruction

    # The sizes at which the machine works well. They were set by hand, and for the GPU with no
    # device to time them on.
    tile_elements: int  # in a tile of the best size
    largest_tile: int  # in elements
    program_bytes: int  # the least work that is worth a program of its own
    launch_bytes: int  # below this much work, a kernel's time is mostly that of starting it
    # Each serial loop of a reduction has its own accumulator, whose error grows with its length.
    longest_chain: int
    busy_share: float = 1.0  # of the processors, enough to keep the memory busy
    programs_per_processor: int = 8  # a guess: the last programs to finish should leave little idle
    serial_bytes: float = math.inf  # the most work in a program of a kernel that leaves some idle

    # What only some machines have.
    warps_for_full_rate: int = 1  # on one processor, which runs others while one waits
    capability: float = 0  # NVIDIA's compute capability
    copies_boxes: bool = False  # whether it has an engine that copies a box of an array (TMA)
    most_shared_bytes: int = 0  # the most shared memory that one program may have
    # Bytes of it that a program may keep values in, with several programs on an SM. It is 0 where
    # the back end has no addresses in shared memory.
    scratch_bytes: int = 0
    shared_memory: int = 0  # bytes that a program should spend on the operands of matmuls
    matrix_units: tuple[MatrixUnit, ...] = ()
    warpgroups: int = 0  # how many may share the tile of a matmul
    accumulator_bytes: int = 0  # of each warpgroup's registers, for the results of matmuls
    streaming_bytes: int | None = None  # from this much traffic on, stores should skip the cache
    ahead_bytes: int = 0  # how far ahead of their use inputs are prefetched

    @property
    def has_scratch(self) -> bool:
        """Whether a program can keep values in a buffer of its own, and read them at any index."""
        return self.execution is Execution.VECTOR_LOOPS or self.scratch_bytes > 0

    def shared_room(self, tile_elements: int) -> int:
        """Return the bytes of shared memory that a program with such tiles may keep values in.

        The more it takes, the fewer programs share an SM, and the more loads each must have in
        flight. So a program gets all of it only with tiles of `FILLING_TILES` times the usual size.
        """
        if not self.scratch_bytes:
            return 0
        share = min(tile_elements / (FILLING_TILES * self.tile_elements), 1)
        return max(self.scratch_bytes, int(share * (self.most_shared_bytes - _BACK_END_BYTES)))

    @property
    def matrix_m(self) -> int:
        """The rows of a result that a warpgroup computes at a time. Its warps lie along M."""
        return max((unit.m * WARPGROUP // unit.threads for unit in self.matrix_units), default=1)

    @property
    def matrix_k(self) -> int:
        """The least K that all the matrix units take."""
        return max((unit.k for unit in self.matrix_units), default=1)

    def has_matrix_unit_for(self, dtype: np.dtype, precision: str) -> bool:
        """Tell whether a matrix unit may multiply operands of `dtype` at JAX's `precision`."""
        may_round = precision != "highest"
        usable = (unit for unit in self.matrix_units if may_round or not unit.rounds_operands)
        return any(dtype.name in unit.operand_dtypes for unit in usable)


def cpu_target(
    cores: int,
    vector_bytes: int,
    l2_bytes: int,
    l1_bytes: int = 32 << 10,
    half_matmul_gain: float = 1,
) -> Target:
    """Describe a CPU. It multiplies matrices with its vector FMA, so it lists no matrix unit."""
    lanes = vector_bytes // 4
    return Target(
        name="cpu",
        execution=Execution.VECTOR_LOOPS,
        processors=cores,
        lanes=lanes,
        speeds=cpu_speeds(cores, lanes, l2_bytes, half_matmul_gain),
        registers=(16 if vector_bytes == 32 else 32) * lanes,  # AVX2 has 16, AVX-512 and NEON 32
        l1_bytes=l1_bytes,
        fast_memory=l2_bytes,
        line_bytes=LINE_BYTES,
        access_bytes=vector_bytes,
        tile_elements=4 * lanes,
        largest_tile=64 * lanes,
        program_bytes=256 << 10,
        launch_bytes=512 << 10,
        longest_chain=16,
        streaming_bytes=16 << 20,
        ahead_bytes=PAGE_BYTES,
    )


def target_of_phases(target: Target, footprint: int) -> Target:
    """Describe a CPU as the phases of one launch see it, which work on `footprint` bytes.

    Their threads are awake, so much less work is worth sharing. While the data fits the caches,
    each thread gets one program, and so finds its part where it left it.
    """
    speeds = target.speeds._replace(launch_seconds=10e-9, wake_seconds=0.5e-6)
    program_bytes = min(target.program_bytes, PHASE_BYTES)
    is_cached = footprint <= target.processors * target.fast_memory
    return replace(
        target,
        speeds=speeds,
        program_bytes=program_bytes,
        launch_bytes=min(target.launch_bytes, program_bytes),
        programs_per_processor=1 if is_cached else target.programs_per_processor,
        serial_bytes=2 * program_bytes,
    )
