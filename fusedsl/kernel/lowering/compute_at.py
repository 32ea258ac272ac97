"""Turns the places that a schedule gives its tensors into nests that share loops.

p[i] = exp(x[i]);  y[i] = p[i] + p[i + 1];  y.split(0, 8);  p.compute_at(y, 1)

for block:                        An iteration reads what the next would write, so `p` cannot
    for i < 9: p[8 * block + i]   take `block` as its own outer loop. It runs over the window
    for i < 8: y[8 * block + i]   that `y` reads instead.
"""

from collections.abc import Mapping, Sequence, Set
from functools import cache, partial
from itertools import count

from fusedsl.analysis.body import Body, Read
from fusedsl.analysis.inlining import inline_producers, materialized_with
from fusedsl.analysis.legality import SharedLoop, hazard, why_not_share
from fusedsl.analysis.regions import Region, window_read
from fusedsl.errors import FusionError, Refusal
from fusedsl.ir.domain import IterDomain, ParallelType, TensorDomain
from fusedsl.ir.fusion import Fusion
from fusedsl.ir.index import Coordinates, Index, Var
from fusedsl.ir.tensor import TensorView
from fusedsl.kernel.lowering.loop_tree import Loop, Nest
from fusedsl.schedule.nests import Nests, Place
from fusedsl.schedule.replaying import resize_domain
from fusedsl.support import limits

_BANDS = {ParallelType.GRID: 0, ParallelType.SERIAL: 1}  # and then the tile
_LONG_ROW = 16  # vectors of a window, from which one more costs less than misaligned loads do


def build_nests(fusion: Fusion, scheduled: Nests) -> list[Nest]:
    """Return the nests, producers first. Raises FusionError if the schedule is illegal."""
    placer = _Placer(fusion, scheduled)
    nests = [placer.nest_of(tensor) for tensor in reversed(placer.bodies)][::-1]
    owner = {tensor: nest for nest in nests for tensor in nest.body.tensors}
    for nest in nests:
        for loop in nest.loops:
            loop.nests.append(nest)
        read = (read.tensor for read in nest.body.reads)
        nest.producers = list(dict.fromkeys(owner[t] for t in read if t in owner))
        for producer in nest.producers:
            producer.consumers.append(nest)
        if nest.grid != nests[-1].grid:
            names = f"{nest.body.tensor.name} and {nests[-1].body.tensor.name}"
            raise FusionError(f"{names} are in one kernel, so they must share all its grid loops")
    _check_legal(nests)
    return nests


def _check_legal(nests: Sequence[Nest]) -> None:
    for reader in nests:
        for producer in reader.producers:
            depth = producer.depth_shared_with(reader)
            refusal = _why_not_in(reader.loops[producer.borrowed : depth], producer, reader)
            if refusal is not None:
                names = f"{producer.body.tensor.name} and {reader.body.tensor.name}"
                raise FusionError(f"{names} cannot share {depth} loops: {refusal.reason}")
    if (refusal := hazard([nest.body for nest in nests])) is not None:
        raise FusionError(refusal.reason)


def reads_in_step(body: Body, reader: Nest, around: Sequence[Loop]) -> bool:
    """Return whether `body` can take as its own those of the loops `around` that `reader` has."""
    shared = [loop for loop in around if loop in reader.loops]
    return _why_not_in(shared, Nest(body, body.tensor.domain, shared), reader) is None


def _why_not_in(loops: Sequence[Loop], producer: Nest, reader: Nest) -> Refusal | None:
    """Return why some `loops` of `reader` cannot be the first loops of the producer's domain."""
    written_at = cache(partial(writing_iteration, producer))

    def writer_of(depth: int, read: Read) -> Index:
        return reader.in_loops(written_at(read)[depth])[0]

    is_reduced = [axis.is_reduction and axis.size > 1 for axis in producer.domain.leaf]
    shared = [
        SharedLoop(Index.of(loop.variable), partial(writer_of, depth), is_reduced[depth])
        for depth, loop in enumerate(loops)
    ]
    return why_not_share(producer.body, reader.body, shared, reader.iteration[1])


def writing_iteration(producer: Nest, read: Read) -> Coordinates:
    """Return the position in each loop of the producer's domain at which it writes what is read."""
    element = read.coordinates
    if window := producer.window:
        starts = (i for axis, i in enumerate(window.origin) if axis not in producer.body.reduced)
        element = tuple(i - start for i, start in zip(element, starts, strict=True))
    return producer.domain.to_leaf(element)


class _Placer:
    def __init__(self, fusion: Fusion, scheduled: Nests) -> None:
        self.places, self.outputs = scheduled.places, set(fusion.outputs)
        limits.check_limit(len(self.places), limits.HAND_KERNEL_NESTS, "nests in a kernel")
        in_order = sorted(self.places, key=lambda tensor: tensor.position)
        materialized = materialized_with(fusion, in_order)
        self.bodies = {tensor: inline_producers(tensor, materialized) for tensor in in_order}
        length = sum(body.length for body in self.bodies.values())
        limits.check_limit(length, limits.HAND_KERNEL_OPERATIONS, "operations in a kernel")
        self.nests: dict[TensorView, Nest | None] = {}  # None while it is being placed
        self.needed: dict[Body, Region] = {}  # of each window; the rest of it only aligns
        self.names = (f"i{number}" for number in count())

    def nest_of(self, tensor: TensorView) -> Nest:
        if tensor not in self.nests:
            self.nests[tensor] = None
            self.nests[tensor] = self._place(self.bodies[tensor], self.places[tensor])
        if (nest := self.nests[tensor]) is None:
            raise FusionError(f"{tensor.name} is computed at its readers, and one of them with it")
        return nest

    def _place(self, body: Body, place: Place | None) -> Nest:
        name, domain = body.tensor.name, body.tensor.domain
        bands = [_BANDS.get(axis.parallel_type, len(_BANDS)) for axis in domain.leaf]
        if bands != sorted(bands):
            raise FusionError(
                f"{name}: grid loops come first and the tile last, not as in {domain}"
            )
        if place is None:
            return Nest(body, domain, self._add_loops([], domain.leaf))
        host = self.nest_of(place.beside)
        if host.borrowed + place.depth > len(host.loops):
            raise FusionError(f"{name} cannot lie inside the tile of {place.beside.name}")
        around = host.loops[: host.borrowed + place.depth]
        mismatch = _mismatch(domain, around) if host.window is None else "they are over a window"
        if place.may_be_windowed and self.outputs.isdisjoint(body.tensors):
            readers = [self.nest_of(t) for t, other in self.bodies.items() if other.needs(body)]
            in_step = (reads_in_step(body, reader, around) for reader in readers)
            if readers and (mismatch or not around or not all(in_step)):
                self.needed[body] = _window(body, readers, around, self.needed)
                window = _aligned(self.needed[body], body)
                domain = resize_domain(domain, window.sizes)
                return Nest(body, domain, self._add_loops(around, domain.leaf), window)
        if mismatch:
            message = f"{name} cannot share loops with {place.beside.name}: {mismatch}."
            if place.may_be_windowed:
                message += " It is needed outside the kernel, so a window will not do."
            raise FusionError(message)
        return Nest(body, domain, self._add_loops(around, domain.leaf[len(around) :]))

    def _add_loops(self, around: Sequence[Loop], own: Sequence[IterDomain]) -> list[Loop]:
        """Return `around`, and then a new loop for each axis of `own` that is not in the tile."""
        loops = list(around)
        for axis in own:
            if not axis.parallel_type.is_in_tile:
                is_grid = axis.parallel_type is ParallelType.GRID
                loops.append(Loop(Var(next(self.names), axis.size), len(loops), is_grid))
        return loops


def _mismatch(domain: TensorDomain, loops: Sequence[Loop]) -> str | None:
    """Return how the first loops of `domain` differ from `loops` in extent or kind, if they do."""
    theirs = [(x.variable.extent, "grid" if x.is_grid else "serial") for x in loops]
    own = [(axis.size, axis.parallel_type.value) for axis in domain.leaf[: len(loops)]]
    return None if own == theirs else f"its first loops are {own}, and not {theirs}"


def _window(
    body: Body, readers: Sequence[Nest], around: Sequence[Loop], needed: Mapping[Body, Region]
) -> Region:
    """Return what `readers` need of `body` inside the loops `around`, with reduced axes whole."""
    visits, fixed = [], {loop.variable for loop in around}
    for reader in readers:
        # Masked lanes do not count, or each window would be a vector wider than its reader's.
        if reader.window and reader.borrowed >= len(around):
            visits.append((reader.body, needed[reader.body].points(reader.body)))
        else:
            visits.append((reader.body, _unmasked_points(reader, fixed)))
    origin, sizes = window_read(body.tensor, visits, fixed)
    for axis in sorted(body.reduced):
        origin = (*origin[:axis], Index(), *origin[axis:])
        sizes = (*sizes[:axis], body.variables[axis].extent, *sizes[axis:])
    return Region(origin, sizes)


def _aligned(window: Region, body: Body) -> Region:
    """Start a long row at a whole vector, so that the rows above and below are read aligned.

    512 * block - 3, with the size 518      ->      512 * block - 16, with the size 531
    """
    last = body.tensor.domain.leaf[-1:]
    if body.reduced or not last or last[0].parallel_type is not ParallelType.VECTORIZE:
        return window
    lanes, start, size = last[0].size, window.origin[-1], window.sizes[-1]
    if size < _LONG_ROW * lanes or any(step % lanes for _, step in start.terms):
        return window
    more = start.constant % lanes
    return Region((*window.origin[:-1], start - more), (*window.sizes[:-1], size + more))


def _unmasked_points(reader: Nest, fixed: Set[Var]) -> Coordinates:
    """Return the points of `reader`, but not those by which a block tile overhangs its block.

    120 * block + t0  if t0 < 120, with 128 lanes      ->      120 * block + i, with i < 120
    """
    points, real = reader.iteration
    if any(variable.is_vector for variable in reader.tile):  # whose loads then need no masks
        return points
    unmasked = []
    for variable, point in zip(reader.body.variables, points, strict=True):
        moving = Index(tuple(term for term in point.terms if not Index((term,)).leaves <= fixed))
        (low, high), most = moving.bounds, real.upper_bound(moving)
        inside = (
            Index.of(Var(f"{variable.name}_in", most - low + 1)) + low if most < high else moving
        )
        unmasked.append(point - moving + inside)
    return tuple(unmasked)
