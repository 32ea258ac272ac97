"""Places a CPU kernel's private buffers: small ones on the stack, and the others in scratch.

Buffers that are never in use together share bytes of scratch. `scratch_clashes` checks that apart.
"""

import math
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from itertools import combinations
from typing import NamedTuple

from fusedsl.kernel import nodes
from fusedsl.kernel.nodes import Allocate, Block, Buffer, Kernel, Load, Statement, Store, walk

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
    for buffer in (s.buffer for s in statements if isinstance(s, Allocate)):
        if buffer in totals:
            stack.append(buffer)
        elif buffer.nbytes <= min(REGISTER_BYTES, room):
            stack.append(buffer)
            room -= aligned(buffer.nbytes)
    return Homes(stack, _assign_bytes(kernel.body, set(stack), 0))


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def _assign_bytes(
    statements: Sequence[Statement], skipped: Container[Buffer], start: int
) -> dict[Buffer, range]:
    """Give each buffer that `statements` allocate the first free bytes from `start` on."""
    own = {s.buffer for s in statements if isinstance(s, Allocate) and s.buffer not in skipped}
    used_by = [
        [s.buffer for s in walk([statement]) if isinstance(s, Load | Store) and s.buffer in own]
        for statement in statements
    ]
    last_use = {buffer: place for place, used in enumerate(used_by) for buffer in used}
    places: dict[Buffer, range] = {}
    live: dict[Buffer, range] = {}
    for place, (statement, used) in enumerate(zip(statements, used_by, strict=True)):
        for buffer in used:
            if buffer not in live:
                places[buffer] = live[buffer] = _first_gap([*live.values()], start, buffer.nbytes)
        if isinstance(statement, Block):
            top = max((taken.stop for taken in live.values()), default=start)
            places |= _assign_bytes(statement.body, skipped, top)
        live = {buffer: taken for buffer, taken in live.items() if last_use[buffer] > place}
    return places


def _first_gap(taken: Sequence[range], start: int, nbytes: int) -> range:
    size = aligned(nbytes)
    for other in sorted(taken, key=lambda bytes_: bytes_.start):
        if start + size <= other.start:
            break
        start = other.stop
    return range(start, start + size)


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
        elif isinstance(statement, Load | Store) and statement.buffer in depths:
            start = path[: depths[statement.buffer]]
            lives[statement.buffer] += [start, (*start, math.inf)]
    return lives


def _with_paths(statements: Sequence[Statement], above: Path) -> Iterator[tuple[Path, Statement]]:
    for place, statement in enumerate(statements):
        yield (*above, place), statement
        if isinstance(statement, Block):
            yield from _with_paths(statement.body, (*above, place))
