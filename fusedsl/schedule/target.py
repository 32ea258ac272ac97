"""The facts about a machine that schedules are made from."""

from dataclasses import dataclass, replace

LINE_BYTES = 64  # of the caches of a CPU
PAGE_BYTES = 4096
WARPGROUP = 128  # threads of a GPU, which multiply matrices together
TENSOR_ROWS = 64  # that a warpgroup multiplies at a time


@dataclass(frozen=True)
class Target:
    name: str
    processors: int  # programs that run at once
    # With scratch memory, a tile is a few vectors and loops do the rest, as on a CPU. Without, a
    # program keeps values only in its tiles, which are large, as on a GPU.
    has_scratch: bool
    lanes: int  # 32-bit elements that one instruction works on
    tile_elements: int  # in a tile of the best size
    largest_tile: int  # in elements
    fast_memory: int  # bytes that a program can keep close
    program_bytes: int  # the least work that is worth a program of its own
    launch_bytes: int  # below this much work, a kernel's time is mostly that of starting it
    # Each serial loop of a reduction has its own accumulator, whose error grows with its length.
    longest_chain: int = 32
    streaming_bytes: int | None = None  # from this much traffic on, stores should skip the cache
    ahead_bytes: int = 0  # how far ahead of their use inputs are asked for
    registers: int = 0  # the 32-bit elements that a program can hold in them
    warpgroups: int = 0  # that may share the tile of a product
    shared_memory: int = 0  # bytes that a program should spend on the factors of products


def cpu_target(cores: int, vector_bytes: int, l2_bytes: int) -> Target:
    lanes = vector_bytes // 4
    return Target(
        name="cpu",
        processors=cores,
        has_scratch=True,
        lanes=lanes,
        tile_elements=4 * lanes,
        largest_tile=64 * lanes,
        fast_memory=l2_bytes,
        program_bytes=256 << 10,
        launch_bytes=512 << 10,
        longest_chain=16,
        streaming_bytes=16 << 20,
        ahead_bytes=4096,
        registers=(16 if vector_bytes == 32 else 32) * lanes,
    )


# An H100. Other NVIDIA cards since the A100 differ mostly in the number of processors.
GPU = Target(
    name="the GPU",
    processors=132,
    has_scratch=False,
    lanes=32,
    tile_elements=2048,
    largest_tile=32768,
    fast_memory=128 << 10,
    program_bytes=32 << 10,
    launch_bytes=4 << 20,
    registers=48 << 10,
    warpgroups=2,
    shared_memory=96 << 10,  # any card has room for one such program, and an H100 for two
)


def with_one_warpgroup(gpu: Target) -> Target:
    """For programs of 128 threads, which cannot spread a larger tile over more."""
    return replace(
        gpu,
        tile_elements=min(gpu.tile_elements, 8 * 128),
        largest_tile=min(gpu.largest_tile, 64 * 128),
        registers=min(gpu.registers, 128 * 128),
        warpgroups=1,
    )
