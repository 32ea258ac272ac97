"""How many warps share a program's tiles: as few as keep each thread's registers modest."""

from collections.abc import Sequence

from fusedsl.kernel import nodes
from fusedsl.kernel.nodes import Kernel, Memory, Statement, Value
from fusedsl.kernel.tiles import size_of

MOST_WARPS = 16  # these have all of a processor's registers, so more would only crowd them
# Elements of the largest tile for each thread. With under 8, loads of halves are no longer whole.
USUAL_SHARE, WIDE_SHARE = 16, 8
# Words of tiles for each thread. It has 255 registers, and needs some for addresses.
COMFORTABLE, CROWDED, MOST = 120, 144, 160
FULL = 44 << 10  # words of tiles, in a processor's 64 Ki registers


def choose_warps(kernel: Kernel) -> int:
    largest = max(size_of(statement.tile) for statement in nodes.walk(kernel.body))
    words, threads = _live_words(kernel.body), 32
    while threads < 32 * MOST_WARPS and threads < largest:
        share = largest // threads
        limit = COMFORTABLE if share > WIDE_SHARE else CROWDED
        if share <= USUAL_SHARE and words <= limit * threads:
            break
        threads *= 2
    # Eight warps can have all the registers too, and spend fewer of them on addresses.
    return min(threads // 32, 8 if words > FULL else MOST_WARPS)


def has_spare_registers(kernel: Kernel, warps: int) -> bool:
    return _live_words(kernel.body) <= min(MOST * 32 * warps, FULL * 2 // 3)


def _live_words(statements: Sequence[Statement]) -> int:
    """The most that are live at once, if all loads are issued first, as the assembler likes to."""
    accumulators = sum(
        s.buffer.nbytes // 4
        for s in statements
        if isinstance(s, nodes.Allocate) and s.buffer.memory is Memory.ACCUMULATOR
    )
    live: set[Value] = set()
    peak = 0
    for statement in sorted(statements, key=_is_early_load, reverse=True)[::-1]:
        inside = _live_words(statement.body) if isinstance(statement, nodes.Block) else 0
        within = list(nodes.walk([statement]))
        live = live.union(*(s.uses() for s in within)).difference(within)
        peak = max(peak, inside + sum(map(_words, live)))
    return accumulators + peak


def _is_early_load(statement: Statement) -> bool:
    is_global = isinstance(statement, nodes.Load) and statement.buffer.memory is Memory.GLOBAL
    return is_global and not statement.uses()


def _words(value: Value) -> int:
    is_counted = not isinstance(value, nodes.Load) or value.buffer.memory is not Memory.ACCUMULATOR
    return size_of(value.tile) * value.dtype.itemsize // 4 if is_counted else 0
