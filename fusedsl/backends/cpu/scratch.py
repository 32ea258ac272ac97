"""Places a CPU kernel's private buffers: small ones on the stack, and the others in scratch.

Buffers that are never in use together share bytes of scratch. `scratch_clashes` checks that apart.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import NamedTuple

from fusedsl.kernel import nodes
from fusedsl.kernel.accesses import Context, accesses_by
from fusedsl.kernel.allocation import assign_bytes
from fusedsl.kernel.nodes import Allocate, Block, Buffer, Kernel, Statement, Store, walk

ALIGNMENT = 64  # a cache line: of scratch, of each buffer in it, and of non-temporal results
# Buffers up to this size go on the stack, from where LLVM can move them into registers. So do the
# accumulators of a micro-kernel, which are sized to fill those.
REGISTER_BYTES = 512  # the register file of AVX2
MOST_SMALL_BYTES = 64 << 10  # of all those small buffers: a quarter of the largest frame

Path = tuple[float, ...]  # a statement's place in each block around it, the outermost first


class Homes(NamedTuple):
    stack: list[Buffer]
    scratch: dict[Buffer, range]  # the bytes of each


def homes_of(kernel: Kernel) -> Homes:
    statements = list(walk(kernel.body))
    stores = (s for s in statements if isinstance(s, Store))
    totals = {store.buffer for store in stores if isinstance(store.value, nodes.MultiplyAdd)}
    stack, room = [], MOST_SMALL_BYTES
    buffers = [s.buffer for s in statements if isinstance(s, Allocate)]
    for buffer in buffers:
        if buffer in totals:
            stack.append(buffer)
        elif buffer.nbytes <= min(REGISTER_BYTES, room):
            stack.append(buffer)
            room -= aligned(buffer.nbytes)
    return Homes(stack, assign_bytes(kernel.body, set(buffers) - set(stack), ALIGNMENT))


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def scratch_clashes(kernel: Kernel) -> Iterator[str]:
    """Prove that no two buffers share bytes while both are in use."""
    places, lives = homes_of(kernel).scratch, _lives(kernel)
    for a, b in combinations(places, 2):
        share_bytes = -a.nbytes < places[a].start - places[b].start < b.nbytes
        if share_bytes and min(lives[a]) <= max(lives[b]) and min(lives[b]) <= max(lives[a]):
            yield f"{a.name} and {b.name} share bytes of scratch while both are in use"


def _lives(kernel: Kernel) -> dict[Buffer, list[Path]]:
    """Find where the statements that use each buffer start and end, in the block that has it."""
    depths: dict[Buffer, int] = {}
    lives: dict[Buffer, list[Path]] = defaultdict(list)
    for path, statement in _with_paths(kernel.body, ()):
        if isinstance(statement, Allocate):
            depths.setdefault(statement.buffer, len(path))
        for buffer in {x.buffer for x in accesses_by(statement, Context())} & depths.keys():
            start = path[: depths[buffer]]
            lives[buffer] += [start, (*start, math.inf)]
    return lives


def _with_paths(statements: Sequence[Statement], above: Path) -> Iterator[tuple[Path, Statement]]:
    for place, statement in enumerate(statements):
        yield (*above, place), statement
        if isinstance(statement, Block):
            yield from _with_paths(statement.body, (*above, place))
