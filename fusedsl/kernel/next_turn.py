"""Prefetches, while a turn of a loop multiplies its tiles, the tiles that the next turn needs.

A product leaves memory idle, and the light loops between products would otherwise wait for it.

    for j < 32:                                for j < 32:
      for b < 21:                                for b < 21:
        for k < 64:                                for k < 64:
          sum += left[b, k] * right[k]    ->         prefetch strip[8192*j + 8192 + 448*b + 7*k]
      strip[8192*j + ...] = ...                      sum += left[b, k] * right[k]
                                                 strip[8192*j + ...] = ...
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from fusedsl.ir.index import Index, Var, flatten
from fusedsl.kernel.nodes import (
    Allocate,
    Block,
    Buffer,
    ForLoop,
    Kernel,
    Load,
    Memory,
    MultiplyAdd,
    Prefetch,
    Statement,
    Store,
    TileVar,
    walk,
)
from fusedsl.schedule.target import Target

Nest = tuple[ForLoop, ...]


class _Tile(NamedTuple):
    buffer: Buffer
    start: Index
    size: int  # in elements; the next turn's tile starts where this one ends


def prefetch_next_turns(kernel: Kernel, target: Target) -> Kernel:
    """Returns `kernel` with prefetches of the buffers that have a tile for each turn of a loop."""
    prefetches: dict[ForLoop, list[Prefetch]] = defaultdict(list)
    for loop in filter(_is_innermost_over_tiles, _loops_in(kernel.body)):
        tiles, products = _tiles_in_turn(loop, target), _products_in(loop)
        for tile, nests in zip(tiles, itertools.cycle(products), strict=False):
            for place, nest in enumerate(nests):
                prefetches[nest[-1]].append(_spread_over(nest, tile, place, len(nests)))
    return replace(kernel, body=_with_prefetches(kernel.body, prefetches)) if prefetches else kernel


def _loops_in(statements: Sequence[Statement]) -> list[ForLoop]:
    return [statement for statement in walk(statements) if isinstance(statement, ForLoop)]


def _is_innermost_over_tiles(loop: ForLoop) -> bool:
    """Tells whether `loop` packs tiles, and the loops inside it only run over their vectors."""

    def packs(x: ForLoop) -> bool:
        return any(isinstance(s, Allocate) and s.buffer.memory is Memory.PANELS for s in x.body)

    return packs(loop) and not any(map(packs, _loops_in(loop.body)))


def _tiles_in_turn(loop: ForLoop, target: Target) -> list[_Tile]:
    """Finds the tiles that lie one after another from turn to turn, if they outgrow the cache."""
    inner = {inside.variable for inside in _loops_in(loop.body)}
    tiles: dict[Buffer, _Tile] = {}
    for access in (s for s in walk(loop.body) if isinstance(s, Load | Store)):
        within = {v for v in access.offset.leaves if v in inner or isinstance(v, TileVar)}
        start = access.offset.substitute(dict.fromkeys(within, Index()))
        step, (low, high) = start.coefficient(loop.variable), (access.offset - start).bounds
        is_written_out = isinstance(access, Store) and access.buffer.memory is Memory.GLOBAL
        is_static = all(isinstance(leaf, Var) for leaf in access.offset.leaves)
        if is_static and not is_written_out and step / 2 < high - low < step:
            tiles.setdefault(access.buffer, _Tile(access.buffer, start, step))
    turn_bytes = sum(tile.size * tile.buffer.dtype.itemsize for tile in tiles.values())
    return list(tiles.values()) if turn_bytes * loop.variable.extent > target.fast_memory else []


def _products_in(loop: ForLoop) -> list[list[Nest]]:
    """Returns for each product the nests of its multiply-adds, but not those of leftover rows."""
    products = [list(_product_nests([statement])) for statement in loop.body]
    longest = max((_turns(nest) for nests in products for nest in nests), default=0)
    main = ([nest for nest in nests if 8 * _turns(nest) > longest] for nests in products)
    return [nests for nests in main if nests]


def _product_nests(statements: Sequence[Statement]) -> Iterator[Nest]:
    """Yields the loops around each multiply-add, the outermost first."""
    for loop in (s for s in statements if isinstance(s, ForLoop)):
        if any(isinstance(s, MultiplyAdd) for s in loop.body):
            yield (loop,)
        yield from ((loop, *inner) for inner in _product_nests(loop.body))


def _turns(nest: Nest) -> int:
    return math.prod(loop.variable.extent for loop in nest)


def _spread_over(nest: Nest, tile: _Tile, place: int, parts: int) -> Prefetch:
    """Makes a prefetch that walks through one part of the tile after `tile` as `nest` runs."""
    variables, length = [loop.variable for loop in nest], tile.size // parts
    progress = flatten([*map(Index.of, variables)], [variable.extent for variable in variables])
    start, step = tile.start + tile.size + place * length, -(-length // _turns(nest))
    return Prefetch(tile.buffer, start + progress * step, is_near=False)


def _with_prefetches(
    statements: Sequence[Statement], prefetches: Mapping[ForLoop, Sequence[Prefetch]]
) -> list[Statement]:
    result = []
    for statement in statements:
        if isinstance(statement, Block):
            own = prefetches.get(statement, ()) if isinstance(statement, ForLoop) else ()
            body = [*own, *_with_prefetches(statement.body, prefetches)]
            statement = replace(statement, body=body)
        result.append(statement)
    return result
