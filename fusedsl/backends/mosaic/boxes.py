"""Recognises an access as a box in a many-dimensional view of its buffer, as TMA needs it.

    x[776*row + 256*j + t0] if 256*j + t0 < 776    ->    x[7, 776][row, 256*j :+ 256]

The edge of the view then does the work of the mask.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from fusedsl.analysis.relations import holds
from fusedsl.ir.index import ALWAYS, Coordinates, Index, Predicate, Var, flatten, unflatten
from fusedsl.kernel.accesses import alignment
from fusedsl.kernel.nodes import Buffer, Load, Store, TileVar, tile_of
from fusedsl.kernel.tiles import in_order

# What TMA asks of a box.
COPY_ALIGNMENT = 16  # bytes, of each row's start and length
COPY_QUANTUM = 128  # bytes, of the whole
COPY_EXTENT = 256
COPY_RANK = 5
# Tensor cores read shared memory in blocks of 8 rows, whose bytes are permuted to spread the banks.
BLOCK_ROWS = 8
SWIZZLES = (128, 64, 32)  # the bytes that a block's rows may have


@dataclass(frozen=True)
class Box:
    """The box of `extents` from `starts` on, in `buffer` seen as an array of `shape`."""

    buffer: Buffer
    shape: tuple[int, ...]
    starts: Coordinates
    extents: tuple[int, ...]
    swizzle: int = 0  # with which it lies in shared memory

    @property
    def nbytes(self) -> int:
        return math.prod(self.extents) * self.buffer.dtype.itemsize

    @property
    def lanes(self) -> list[TileVar]:
        """Return a variable for each side of the box, the outermost first."""
        return [TileVar.at(n, extent) for n, extent in enumerate(self.extents[::-1])][::-1]

    @property
    def is_one_run(self) -> bool:
        """Tell whether the box is one run of addresses in both memories, edges aside."""
        sides = (n for n, extent in enumerate(self.extents) if extent > 1)
        return not self.swizzle and all(
            math.prod(self.shape[n + 1 :]) == math.prod(self.extents[n + 1 :]) for n in sides
        )

    @property
    def needs_tensor_map(self) -> bool:
        """Tell whether JAX would store it by a flat copy that could run into the next row."""
        inner = list(zip(self.starts, self.extents, self.shape, strict=True))[1:]
        overhangs = any(start.bounds[1] + extent > length for start, extent, length in inner)
        return self.is_one_run and overhangs

    def element(self, lanes: Sequence[TileVar]) -> tuple[Index, Predicate]:
        """Return the offset of the element at `lanes`, and the condition that it is in the view."""
        places = [start + Index.of(lane) for start, lane in zip(self.starts, lanes, strict=True)]
        constraints = (m for x, n in zip(places, self.shape, strict=True) for m in (x, n - 1 - x))
        return flatten(places, self.shape), Predicate.all_of(constraints)

    def substitute(self, values: Mapping[Var, Index]) -> Box:
        return replace(self, starts=tuple(start.substitute(values) for start in self.starts))

    def __str__(self) -> str:
        sides = zip(self.starts, self.extents, strict=True)
        box = ", ".join(str(start) if n == 1 else f"{start} :+ {n}" for start, n in sides)
        return f"{self.buffer.name}{list(self.shape)}[{box}]"


def uniform(predicate: Predicate) -> Predicate:
    """Return the part of `predicate` that is the same in every lane."""
    return Predicate(tuple(c for c in predicate.constraints if not tile_of([c])))


def direct_box(access: Load | Store, facts: Predicate) -> Box | None:
    """Find a box that lies wholly inside the buffer. A load may take more than its mask allows."""
    facts &= uniform(access.predicate)
    if isinstance(access, Store) and not holds(access.predicate, facts):
        return None
    boxes = _boxes_of(access, in_order(access.tile))
    return next((box for box, inside in boxes if holds(inside, facts)), None)


def tma_box(access: Load | Store, facts: Predicate) -> Box | None:
    """Find a box that TMA can copy, and whose view's edges do the work of the mask."""
    return next((box for box, _ in _tma_boxes(access, in_order(access.tile), facts)), None)


def swizzled_box(
    access: Load | Store,
    axes: Sequence[TileVar],
    facts: Predicate,
    swizzle: int,
    real: Predicate = ALWAYS,
) -> Box | None:
    """Find a TMA box that is a matrix of whole blocks, and has zeros wherever `real` fails."""
    block = (BLOCK_ROWS, swizzle // access.buffer.dtype.itemsize)
    for box, inside in _tma_boxes(access, axes, facts):
        sides = zip(box.shape, box.starts, box.extents, strict=True)
        units = [math.gcd(length, alignment(start), n) for length, start, n in sides if n > 1]
        is_whole = len(units) == 2 and not any(map(operator.mod, units, block))
        if is_whole and holds(real, facts & inside):
            return replace(box, swizzle=swizzle)
    return None


def _tma_boxes(
    access: Load | Store, axes: Sequence[TileVar], facts: Predicate
) -> Iterator[tuple[Box, Predicate]]:
    facts &= uniform(access.predicate)
    for box, inside in _boxes_of(access, axes):
        is_complete = holds(inside, facts & access.predicate)
        is_exact = isinstance(access, Load) or holds(access.predicate, facts & inside)
        if is_complete and is_exact and (copied := _fit_to_tma(box)):
            yield copied, inside


def _boxes_of(access: Load | Store, axes: Sequence[TileVar]) -> Iterator[tuple[Box, Predicate]]:
    """Yield boxes that match the access where they are inside their view, with that condition."""
    offset, size = access.offset, access.buffer.size
    along = {offset.coefficient(variable): variable for variable in axes}
    base = offset.substitute(dict.fromkeys(access.tile, Index()))
    is_linear = offset == sum((Index.of(v) * stride for stride, v in along.items()), base)
    is_in_order = len(along) == len(access.tile) and all(a > b for a, b in pairwise(along))
    if tile_of([base]) or not is_linear or not is_in_order or min(along, default=1) != 1:
        return
    # Where a tile is longer than its rows, the rows' length is no stride of the tile's.
    rows = {math.prod(access.buffer.shape[axis:]) for axis in range(1, len(access.buffer.shape))}
    for extra in [1, *sorted(rows | {c for _, c in base.terms if c > 0})]:
        strides = sorted({1, extra, *along}, reverse=True)
        if not any(outer % inner for outer, inner in pairwise([size, *strides])):
            shape = tuple(outer // inner for outer, inner in pairwise([size, *strides]))
            starts = unflatten(base, shape) if size > 1 else (base,)
            lanes = [along.get(stride, TileVar.at(0, 1)) for stride in strides]
            box = Box(access.buffer, shape, starts, tuple(v.extent for v in lanes))
            yield box, box.element(lanes)[1]


def _fit_to_tma(box: Box) -> Box | None:
    """Cut the long sides of `box` in two, or return None if TMA cannot move it even so."""
    sides: list[tuple[int, Index, int]] = []
    for length, start, extent in zip(box.shape, box.starts, box.extents, strict=True):
        if extent > COPY_EXTENT:
            inner = math.gcd(COPY_EXTENT, extent, length, alignment(start))
            sides += [(length // inner, start // inner, extent // inner), (inner, Index(), inner)]
        else:
            sides.append((length, start, extent))
    shape, starts, extents = zip(*sides, strict=True)
    row = math.gcd(shape[-1], extents[-1], alignment(starts[-1])) * box.buffer.dtype.itemsize
    is_aligned = row % COPY_ALIGNMENT == 0 and box.nbytes % COPY_QUANTUM == 0
    fits = len(shape) <= COPY_RANK and max(extents) <= COPY_EXTENT
    if is_aligned and fits and all(start.bounds[0] >= 0 for start in starts):
        return Box(box.buffer, shape, starts, extents)
    return None
