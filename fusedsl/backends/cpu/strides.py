"""How the vectors of a tile lie in memory: contiguous, transposed or interleaved."""

from fusedsl.ir.index import Index, Var
from fusedsl.kernel.nodes import Tile, TileVar, dynamic_in
from fusedsl.kernel.tiles import vector_of


def contiguous_lanes(offset: Index, tile: Tile) -> int:
    """Return the length of the tile's vectors if each is contiguous in memory, or else 0."""
    lanes = 1
    for variable in reversed(vector_of(tile)):
        if offset.coefficient(variable) != lanes or offset.divides_by(variable):
            return 0
        lanes *= variable.extent
    return 0 if any(vector_of(leaf.source.tile) for leaf in dynamic_in([offset])) else lanes


def contiguous_across(offset: Index, tile: Tile) -> TileVar | None:
    """Find an unrolled dimension, as long as the vector, that is contiguous where that is not.

    Such a tile, as in `x[100*lane + row]`, is moved along that dimension and transposed in
    registers, by swapping halves. So the side of its square must be a power of two.
    """
    lane = _strided_lane(offset, tile)
    if lane is None or abs(offset.coefficient(lane)) <= 1 or lane.extent.bit_count() != 1:
        return None
    square = (v for v in tile if not v.is_vector and v.extent == lane.extent)
    return next((v for v in square if offset.coefficient(v) == 1), None)


def interleaved_with(offset: Index, tile: Tile) -> tuple[TileVar, ...]:
    """Find the unrolled dimensions that fill the gaps between a vector's lanes, if any do.

    Such a part of a tile, as in `x[3*lane + channel]`, is moved as one run, and shuffled.
    """
    if (lane := _strided_lane(offset, tile)) is None:
        return ()
    gap = offset.coefficient(lane)
    between = sorted((v for v in tile if 0 < offset.coefficient(v) < gap), key=offset.coefficient)
    run = 1
    for variable in between:
        run = run * variable.extent if offset.coefficient(variable) == run else 0
    return tuple(between) if run == gap else ()


def _strided_lane(offset: Index, tile: Tile) -> TileVar | None:
    """Return the tile's only vector dimension, if `offset` has a fixed stride for each variable."""
    along = vector_of(tile)
    is_strided = offset.is_linear and all(isinstance(leaf, Var) for leaf in offset.leaves)
    return along[0] if is_strided and len(along) == 1 else None
