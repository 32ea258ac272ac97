"""From a schedule's places to nests that share loops, or the reason why they cannot."""

from collections.abc import Sequence
from itertools import count

from fusedsl import limits
from fusedsl.access.body import Body
from fusedsl.access.inlining import expand
from fusedsl.access.map_fusion import Window, producer_iteration, window_read
from fusedsl.errors import FusionError, Refusal
from fusedsl.ir.domain import IterDomain, ParallelType, TensorDomain
from fusedsl.ir.fusion import Fusion
from fusedsl.ir.index import Index, Var
from fusedsl.ir.tensor import TensorView
from fusedsl.kernel.loop_tree import Loop, Nest
from fusedsl.schedule.nests import Nests, Place
from fusedsl.schedule.replaying import resized

_BANDS = {ParallelType.GRID: 0, ParallelType.SERIAL: 1}  # and then the tile


def build_nests(fusion: Fusion, scheduled: Nests) -> list[Nest]:
    """Producers first."""
    placer = _Placer(fusion, scheduled)
    ordered = [placer.nest_of(tensor) for tensor in reversed(placer.bodies)][::-1]
    owner = {tensor: nest for nest in ordered for tensor in nest.body.tensors}
    for nest in ordered:
        for loop in nest.loops:
            loop.nests.append(nest)
        read = (read.tensor for read in nest.body.reads)
        nest.producers = list(dict.fromkeys(owner[t] for t in read if t in owner))
        for producer in nest.producers:
            producer.consumers.append(nest)
        if _grid_of(nest) != _grid_of(ordered[-1]):
            names = f"{nest.body.tensor.name} and {ordered[-1].body.tensor.name}"
            raise FusionError(f"{names} are in one kernel, so they must share all its grid loops")
    return ordered


def _grid_of(nest: Nest) -> list[Loop]:
    return [loop for loop in nest.loops if loop.is_grid]


class _Placer:
    def __init__(self, fusion: Fusion, scheduled: Nests) -> None:
        self.places, self.outputs = scheduled.places, set(fusion.outputs)
        made = (t for root in self.places if root.definition for t in root.definition.outputs)
        held = {*fusion.inputs, *made}
        limits.check_limit(len(self.places), limits.HAND_KERNEL_NESTS, "nests in a kernel")
        self.bodies = {t: expand(t, held) for t in sorted(self.places, key=lambda t: t.position)}
        length = sum(body.length for body in self.bodies.values())
        limits.check_limit(length, limits.HAND_KERNEL_OPERATIONS, "operations in a kernel")
        self.nests: dict[TensorView, Nest | None] = {}
        self.names = (f"i{number}" for number in count())

    def nest_of(self, tensor: TensorView) -> Nest:
        if tensor not in self.nests:
            self.nests[tensor] = None
            self.nests[tensor] = self._placed(self.bodies[tensor], self.places[tensor])
        if (nest := self.nests[tensor]) is None:
            raise FusionError(f"{tensor.name} is computed at its readers, and one of them with it")
        return nest

    def _placed(self, body: Body, place: Place | None) -> Nest:
        name, domain = body.tensor.name, body.tensor.domain
        bands = [_BANDS.get(axis.parallel_type, len(_BANDS)) for axis in domain.leaf]
        if bands != sorted(bands):
            raise FusionError(
                f"{name}: grid loops come first and the tile last, not as in {domain}"
            )
        if place is None:
            return Nest(body, domain, self._extended([], domain.leaf))
        host = self.nest_of(place.beside)
        if host.borrowed + place.depth > len(host.loops):
            raise FusionError(f"{name} cannot lie inside the tile of {place.beside.name}")
        around = host.loops[: host.borrowed + place.depth]
        obstacle = _unlike(domain, around) if host.window is None else "they are over a window"
        is_output = not self.outputs.isdisjoint(body.tensors)
        if place.may_be_windowed and not is_output:
            readers = [self.nest_of(t) for t, other in self.bodies.items() if _reads(other, body)]
            in_step = (reads_in_step(body, reader, around) for reader in readers)
            if readers and (obstacle or not around or not all(in_step)):
                window = _window(body, readers, around)
                domain = resized(domain, window.sizes)
                return Nest(body, domain, self._extended(around, domain.leaf), window)
        if obstacle:
            why = (
                " It is needed outside the kernel, so a window will not do." * place.may_be_windowed
            )
            raise FusionError(
                f"{name} cannot share loops with {place.beside.name}: {obstacle}.{why}"
            )
        return Nest(body, domain, self._extended(around, domain.leaf[len(around) :]))

    def _extended(self, around: Sequence[Loop], own: Sequence[IterDomain]) -> list[Loop]:
        loops = list(around)
        for axis in (axis for axis in own if not axis.parallel_type.is_in_tile):
            is_grid = axis.parallel_type is ParallelType.GRID
            loops.append(Loop(Var(next(self.names), axis.size), len(loops), is_grid))
        return loops


def _reads(reader: Body, producer: Body) -> bool:
    return any(reader.reads_of(tensor) for tensor in producer.tensors)


def _unlike(domain: TensorDomain, loops: Sequence[Loop]) -> str | None:
    theirs = [(x.variable.extent, "grid" if x.is_grid else "serial") for x in loops]
    own = [(axis.size, axis.parallel_type.value) for axis in domain.leaf[: len(loops)]]
    return None if own == theirs else f"its first loops are {own}, and not {theirs}"


def reads_in_step(body: Body, reader: Nest, around: Sequence[Loop]) -> bool:
    """Tells whether each turn of the loops `around` reads only what `body` makes in that turn."""
    domain = body.tensor.domain
    shared = [Index.of(loop.variable) for loop in around if loop in reader.loops]
    for read in (read for tensor in body.tensors for read in reader.body.reads_of(tensor)):
        wanted = tuple(reader.in_loops(i)[0] for i in domain.to_leaf(read.coordinates))
        if isinstance(producer_iteration(domain, wanted, shared, reader.iteration[1]), Refusal):
            return False
    return True


def _window(body: Body, readers: Sequence[Nest], around: Sequence[Loop]) -> Window:
    """Over the logical axes of `body`."""
    # A reader's idle lanes do not count, or each window would be a vector wider than the last.
    visits = [
        (
            r.body,
            r.window.points(r.body) if r.window and r.borrowed >= len(around) else r.iteration[0],
        )
        for r in readers
    ]
    kept = iter(
        zip(*window_read(body.tensor, visits, {loop.variable for loop in around}), strict=True)
    )
    axes = [
        (Index(), v.extent) if a in body.reduced else next(kept)
        for a, v in enumerate(body.variables)
    ]
    return Window(tuple(start for start, _ in axes), tuple(size for _, size in axes))
