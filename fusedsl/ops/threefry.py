"""JAX's default random bits, exactly. Threefry is elementwise, so it fuses like arithmetic."""

from typing import NamedTuple

from fusedsl.ir.dtypes import U32, U64, DType
from fusedsl.ir.extent import Shape, product
from fusedsl.ir.tensor import TensorView
from fusedsl.ops.creation import constant, iota
from fusedsl.ops.elementwise import apply, convert
from fusedsl.ops.views import broadcast_in_dim, reshape

# From Salmon et al., "Parallel random numbers: as easy as 1, 2, 3".
_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = 0x1BD11BDA
MOST_DRAWS = 2**32  # from one key, since positions are counted in one word


class Words(NamedTuple):
    """64 bits, as two tensors of uint32."""

    high: TensorView
    low: TensorView


def threefry(key: Words, counter: Words) -> Words:
    schedule = [key.high, key.low, apply("xor", key.high ^ key.low, _PARITY)]
    a, b = counter.high + schedule[0], counter.low + schedule[1]
    for turn in range(1, 6):
        for bits in _ROTATIONS[(turn - 1) % 2]:
            a = a + b
            b = a ^ (apply("shift_left", b, bits) | apply("shift_right_logical", b, 32 - bits))
        a, b = a + schedule[turn % 3], b + (schedule[(turn + 1) % 3] + turn)
    return Words(a, b)


def draw(key: Words, shape: Shape) -> Words:
    """For each key, a hash of each row-major position in `shape`, which must fit in 32 bits."""
    whole, batch = (*key.high.shape, *shape), range(key.high.ndim)
    position = reshape(iota((product(shape),), 0, U32), shape)
    spread = Words(*(broadcast_in_dim(word, whole, batch) for word in key))
    return threefry(spread, Words(constant(0, U32), position))


def random_bits(key: Words, shape: Shape, dtype: DType) -> TensorView:
    high, low = draw(key, shape)
    if dtype == U64:
        return apply("or", apply("shift_left", convert(high, U64), 32), convert(low, U64))
    return convert(high ^ low, dtype)
