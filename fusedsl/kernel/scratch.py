"""Where private buffers lie in scratch memory. Those never in use together share their bytes."""

from collections.abc import Container, Sequence

from fusedsl.kernel.nodes import Allocate, Block, Buffer, Load, Statement, Store, walk

ALIGNMENT = 64  # of scratch memory and of each buffer in it, and of streamed results


def place_in_scratch(
    statements: Sequence[Statement], skipped: Container[Buffer], start: int = 0
) -> dict[Buffer, range]:
    """The bytes of each buffer that `statements` allocate, from `start` on."""
    own = {s.buffer for s in statements if isinstance(s, Allocate) and s.buffer not in skipped}
    used_by = [
        dict.fromkeys(
            s.buffer for s in walk([statement]) if isinstance(s, Load | Store) and s.buffer in own
        )
        for statement in statements
    ]
    last_use = {buffer: place for place, used in enumerate(used_by) for buffer in used}
    places: dict[Buffer, range] = {}
    live: dict[Buffer, range] = {}
    for place, (statement, used) in enumerate(zip(statements, used_by, strict=True)):
        for buffer in used:
            if buffer not in live:
                places[buffer] = live[buffer] = _first_gap(
                    list(live.values()), start, buffer.nbytes
                )
        if isinstance(statement, Block):
            top = max((taken.stop for taken in live.values()), default=start)
            places |= place_in_scratch(statement.body, skipped, top)
        live = {buffer: taken for buffer, taken in live.items() if last_use[buffer] > place}
    return places


def _first_gap(taken: Sequence[range], start: int, nbytes: int) -> range:
    size = -(-nbytes // ALIGNMENT) * ALIGNMENT
    for other in sorted(taken, key=lambda bytes_: bytes_.start):
        if start + size <= other.start:
            break
        start = other.stop
    return range(start, start + size)
