"""The targets of NVIDIA's cards.

The figures are those of NVIDIA's data sheets, and no card has checked them. One card stands for
all of its compute capability: the others differ mostly in the number of SMs.
"""

import math
from dataclasses import replace
from typing import NamedTuple

from fusedsl.machine.facts import WARPGROUP, Execution, MatrixUnit, Memory, Speeds, Target


class DataSheet(NamedTuple):
    """Rates are those of the whole card. Those of tensor cores are for dense operands."""

    name: str
    processors: int
    l1_kib: int  # of one SM, which its shared memory is a part of
    shared_kib: int  # the most that one program may have
    l2_mib: int
    memory_gb_per_second: float
    float32_teraflops: float
    tf32_teraflops: float  # 16-bit floats get twice as many
    float64_teraflops: float
    float64_matmul_teraflops: float
    # The share of its tensor cores' rate that kernels have an instruction for. A B200 needs
    # `tcgen05` for all of it, which only cuBLAS uses here. The share of `mma.sync` is a guess.
    matrix_unit_share: float = 1


A100 = DataSheet("A100", 108, 192, 163, 40, 2039, 19.5, 156, 9.7, 19.5)
L4 = DataSheet("L4", 58, 128, 99, 48, 300, 30.3, 60, 0.47, 0.47)
H100 = DataSheet("H100", 132, 256, 227, 50, 3350, 67, 495, 34, 67)
B200 = DataSheet("B200", 148, 256, 227, 126, 7700, 75, 1100, 37, 37, matrix_unit_share=0.3)
RTX_PRO_6000 = DataSheet("RTX PRO 6000", 188, 128, 99, 128, 1792, 126, 252, 2, 2)
# No card since the A100 has had less memory on an SM, so a kernel for this one fits any other.
UNKNOWN = B200._replace(name="GPU", l1_kib=128, shared_kib=99)

# Each holds from its compute capability up to the next one's.
_DATA_SHEETS = {8.0: A100, 8.6: L4, 9.0: H100, 10.0: B200, 11: UNKNOWN, 12.0: RTX_PRO_6000}
_DATA_SHEETS |= {13: UNKNOWN}

# Only compute capability 9.0 has `wgmma`. Both instructions round float32 to TF32's 11 bits.
_WGMMA = (
    MatrixUnit("wgmma", ("bfloat16", "float16"), m=64, n=8, k=16, threads=WARPGROUP),
    MatrixUnit("wgmma", ("float32",), m=64, n=8, k=8, threads=WARPGROUP, rounds_operands=True),
)
_MMA_SYNC = (
    MatrixUnit("mma.sync", ("bfloat16", "float16"), m=16, n=8, k=16, threads=32),
    MatrixUnit("mma.sync", ("float32",), m=16, n=8, k=8, threads=32, rounds_operands=True),
)


def gpu_target(capability: float, processors: int | None = None) -> Target:
    """Describe a card of this compute capability, with its own number of SMs if that is known."""
    sheet = _DATA_SHEETS[max((x for x in _DATA_SHEETS if x <= capability), default=8.0)]
    return Target(
        name=f"the {sheet.name}",
        execution=Execution.BLOCK_TILES,
        processors=processors or sheet.processors,
        lanes=32,
        speeds=_speeds_of_one_sm(sheet),
        registers=48 << 10,  # of an SM's 64K; the others hold addresses and temporaries
        l1_bytes=sheet.l1_kib << 9,  # half, since shared memory takes its part
        fast_memory=sheet.l1_kib << 9,
        line_bytes=128,
        access_bytes=16,
        tile_elements=2048,
        largest_tile=32768,
        program_bytes=32 << 10,
        launch_bytes=4 << 20,
        longest_chain=32,
        busy_share=3 / 4,
        warps_for_full_rate=16,  # four schedulers, and four cycles until a result can be used
        capability=capability,
        copies_boxes=sheet in (H100, B200),
        most_shared_bytes=sheet.shared_kib << 10,
        scratch_bytes=48 << 10,  # an H100 has room for four such programs, and any card for two
        # An H100 has room for two such programs. Changes of layout need some bytes too.
        shared_memory=min(96, sheet.shared_kib - 32) << 10,
        matrix_units=_WGMMA if sheet is H100 else _MMA_SYNC,
        warpgroups=2,
        accumulator_bytes=160 * 4 * WARPGROUP,  # 160 of a thread's 255 registers
    )


def _speeds_of_one_sm(sheet: DataSheet) -> Speeds:
    def multiply_adds(teraflops: float) -> float:
        return teraflops * 1e12 / 2 / sheet.processors

    bandwidth = sheet.memory_gb_per_second * 1e9 / sheet.processors
    return Speeds(
        memories=(
            Memory("L2", sheet.l2_mib << 20, 1.6 * bandwidth),  # a guess: no data sheet gives it
            Memory("main memory", math.inf, bandwidth),
        ),
        operations_per_second=multiply_adds(sheet.float32_teraflops),
        multiply_adds_per_second=multiply_adds(sheet.tf32_teraflops),
        launch_seconds=3e-6,  # a guess
        wake_seconds=0,
        half_matmul_gain=2,
        matrix_unit_share=sheet.matrix_unit_share,
        float64_per_second=multiply_adds(sheet.float64_teraflops),
        float64_matmul_per_second=multiply_adds(sheet.float64_matmul_teraflops),
    )


def without_scratch(gpu: Target) -> Target:
    """Describe `gpu` to a back end whose programs can keep values only in registers."""
    return replace(gpu, copies_boxes=False, scratch_bytes=0)
