"""`MapFusion`: making one kernel of a producer's loop nest and a consumer's.

It chooses one of three ways, and adds a step to the schedule. `analysis/legality.py` judges each.

    inline      p = x * x;      y = p.T + 1          y computes each element of p that it needs
    window      p = sum(x, 1);  y = x - p[:, None]   p lies in y's outer loops, on what they read
    epilogue    p = sum(x, 1);  y = p * 3            y lies in p's loop over its elements
"""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass

from fusedsl.analysis.body import Body
from fusedsl.analysis.inlining import inline_producers, materialized_with
from fusedsl.analysis.legality import SharedLoop, why_not_share
from fusedsl.analysis.regions import window_read
from fusedsl.errors import FusionError, Refusal
from fusedsl.ir.control_flow import RegionOp
from fusedsl.ir.fusion import Expr, Fusion, ScheduleStep, exprs_behind
from fusedsl.ir.index import Index, position_in
from fusedsl.ir.nodes import ExtentOp, ReductionOp, is_view
from fusedsl.ir.serialize import schema
from fusedsl.ir.serialize.load import parse_json
from fusedsl.ir.tensor import TensorView
from fusedsl.ir.views import Update
from fusedsl.schedule.methods import extend_schedule, nests_of
from fusedsl.schedule.nests import is_given, read_by_loops
from fusedsl.schedule.steps import fields_of
from fusedsl.segment.materialize import is_worth_a_window
from fusedsl.support.limits import LimitError

FORMAT, VERSION = schema.MAP_FUSION_FORMAT, schema.MAP_FUSION_VERSION
_TENSORS, _OPTIONS = schema.MAP_FUSION_TENSORS, schema.MAP_FUSION_OPTIONS


@dataclass(frozen=True, eq=False)
class MapFusion:
    """Fuses the nests of two tensors of a Fusion whose shapes are known.

    `hoist_initialization=False` forbids moving the start of a reduction into the consumer's loops.
    """

    producer: TensorView
    consumer: TensorView
    hoist_initialization: bool = True
    only_consumer_into_producer: bool = False

    def __post_init__(self) -> None:
        for tensor in (self.producer, self.consumer):
            if not isinstance(tensor, TensorView):
                raise FusionError(f"MapFusion takes two TensorViews, not {tensor!r}")
            self.producer.fusion.check_owns(tensor, "MapFusion")
        for option in _OPTIONS:
            if not isinstance(getattr(self, option), bool):
                raise FusionError(f"{option} must be True or False, not {getattr(self, option)!r}")

    def can_be_applied(self) -> bool:
        return self.reason is None

    @property
    def reason(self) -> str | None:
        """The reason why it cannot be applied, or None if it can."""
        step = self._step()
        return step.reason if isinstance(step, Refusal) else None

    @property
    def direction(self) -> str | None:
        """Either "producer_into_consumer" or "consumer_into_producer"; None if it is refused."""
        pair = ("fuse_maps", self.producer.name, self.consumer.name)
        applied = [x for x in self.producer.fusion.schedule if x[:3] == pair]
        step = applied[-1] if applied else self._step()
        if isinstance(step, Refusal):
            return None
        is_epilogue = fields_of(step)["how"] == "epilogue"
        return "consumer_into_producer" if is_epilogue else "producer_into_consumer"

    def apply(self) -> None:
        """Add it to the Fusion's schedule."""
        if isinstance(step := self._step(), Refusal):
            names = f"{self.producer.name} and {self.consumer.name}"
            raise FusionError(f"{names} cannot be fused: {step.reason}")
        extend_schedule(self.producer.fusion, [step])

    def to_json(self) -> str:
        names = {role: getattr(self, role).name for role in _TENSORS}
        options = {option: getattr(self, option) for option in _OPTIONS}
        return json.dumps({"format": FORMAT, "version": VERSION, **names, **options})

    @staticmethod
    def from_json(text: str | bytes, fusion: Fusion) -> MapFusion:
        """Return the stored MapFusion, on the tensors of `fusion` that have the stored names."""
        stored = parse_json(text)
        if not isinstance(stored, dict) or stored.pop("format", None) != FORMAT:
            raise FusionError(f'this is not the JSON of a MapFusion: "format" is not "{FORMAT}"')
        if (version := stored.pop("version", None)) != VERSION or version is True:
            raise FusionError(
                f"this fusedsl reads version {VERSION} of a MapFusion, not {version!r:.60}"
            )
        if stored.keys() != {*_TENSORS, *_OPTIONS}:
            raise FusionError(f"a MapFusion has producer, consumer, {' and '.join(_OPTIONS)}")
        if not isinstance(fusion, Fusion):
            raise FusionError(f"from_json takes the Fusion to apply it to, not {fusion!r}")
        tensors = {tensor.name: tensor for tensor in fusion.container.of(TensorView)}
        for role in _TENSORS:
            if not isinstance(stored[role], str) or stored[role] not in tensors:
                raise FusionError(f"{fusion.name} has no tensor {stored[role]!r:.60}")
            stored[role] = tensors[stored[role]]
        return MapFusion(**stored)

    def _step(self) -> ScheduleStep | Refusal:
        try:
            return self._first_legal_step()
        except LimitError as error:
            return Refusal(str(error))

    def _first_legal_step(self) -> ScheduleStep | Refusal:
        if self.producer.definition is None or self.consumer.definition is None:
            return Refusal("an input has no loop nest")
        if is_given(self.producer) or is_given(self.consumer):
            return Refusal("a loop or a branch has a kernel of its own")
        pair = _Pair(self.producer, self.consumer, self.hoist_initialization)
        if not pair.reads:
            return Refusal("the consumer does not read the producer, or does through another nest")
        if any(d.source in {pair.producer, pair.consumer} for d in pair.nests.derived.values()):
            return Refusal("a cache or an rfactor stands between the two: place that by hand")
        if self.only_consumer_into_producer:
            attempts = [pair.into_producer]
        elif pair.made.reduction or pair.producer in pair.nests.essential:
            attempts = [pair.into_producer, pair.into_consumer]
        else:
            attempts = [pair.into_consumer, pair.into_producer]
        reasons = []
        for attempt in attempts:
            if not isinstance(step := attempt(), Refusal):
                return step
            reasons.append(step.reason)
        return Refusal("; ".join(dict.fromkeys(reasons)))


class _Pair:
    """The two nests under the present schedule, and the ways of fusing them."""

    def __init__(self, producer: TensorView, consumer: TensorView, may_hoist: bool) -> None:
        self.fusion, self.nests = producer.fusion, nests_of(producer.fusion)
        self.producer = self.nests.named(producer.name)
        self.consumer = self.nests.named(consumer.name)
        self.may_hoist = may_hoist
        _check_shapes_are_known(self.fusion, consumer)
        stored = (x for x in self.fusion.container if isinstance(x, ReductionOp | RegionOp))
        with_nests = [*self.nests.places, *(expr.output for expr in stored), self.producer]
        self.materialized = materialized_with(self.fusion, with_nests)
        self.made = inline_producers(self.producer, self.materialized)
        self.body = inline_producers(self.consumer, self.materialized)
        self.reads = [read for t in self.made.tensors for read in self.body.reads_of(t)]

    def into_consumer(self) -> ScheduleStep | Refusal:
        """Inline the producer, or if that would repeat too much, compute it in windows."""
        if not set(self.fusion.outputs).isdisjoint(self.made.tensors):
            return Refusal("the producer is an output, and has to be written whole and once")
        if not set(read_by_loops(self.fusion.exprs())).isdisjoint(self.made.tensors):
            return Refusal("a loop reads the producer, which has to be written whole and once")
        times = len({read.coordinates for read in self.reads})
        work = self.made.operations + len(self.made.reads)
        is_host = self.nests.guests[self.producer] > 0
        if not (self.made.reduction or is_host or is_worth_a_window(times, work)):
            fused = inline_producers(self.consumer, self.materialized - {self.producer})
            refusal = self._why_not(fused, fused)
            return self._as_step("inline") if refusal is None else refusal
        if others := self._other_readers():
            return Refusal(f"{others[0].name} reads the producer too, outside the consumer's loops")
        if self.made.reduction and not self.may_hoist:
            return Refusal("it would hoist the initialization of the producer's reduction")
        if (refusal := self._why_not(self.made, self.body)) is not None:
            return refusal
        return self._unless_scheduled(self._as_step("window", depth=self._depth_without_repeats()))

    def into_producer(self) -> ScheduleStep | Refusal:
        """Make the consumer an epilogue: both run in one loop over the producer's elements."""
        variables, offset = self.body.variables, self.reads[0].offset
        order = sorted(range(len(variables)), key=lambda axis: -offset.coefficient(variables[axis]))
        loop = SharedLoop(position_in([variables[a] for a in order]), lambda read: read.offset)
        refusal = self._why_not(self.made, self.body, [loop])
        if self.body.reduced or self.body.iterations != self.producer.size:
            reason = "the consumer does not make one element of each of the producer's"
            return Refusal(reason if refusal is None else f"{reason} ({refusal.reason})")
        if refusal is not None:
            return refusal
        if self.nests.places.get(self.consumer) or self.consumer.domain.transforms:
            return Refusal("the consumer's loops are fixed already")
        before = {tensor for expr in _exprs_making(self.consumer) for tensor in expr.outputs}
        if between := [tensor for tensor in self._other_readers() if tensor in before]:
            return Refusal(f"carried dependence: {between[0].name} has to run between the two")
        return self._unless_scheduled(self._as_step("epilogue", order=tuple(order)))

    def _as_step(self, how: str, depth: int = 0, order: tuple[int, ...] = ()) -> ScheduleStep:
        return "fuse_maps", self.producer.name, self.consumer.name, how, depth, order

    def _why_not(self, made: Body, body: Body, loops: Sequence[SharedLoop] = ()) -> Refusal | None:
        aliases = {nest: self._overwritten_by(nest.tensor) for nest in (made, body)}
        return why_not_share(made, body, loops, aliases=aliases)

    def _unless_scheduled(self, step: ScheduleStep) -> ScheduleStep | Refusal:
        """Return `step`, unless it would undo what the schedule has already."""
        if self.nests.outermost(self.producer) is self.nests.outermost(self.consumer):
            return Refusal("they are in one kernel already")
        for tensor in (self.producer, self.consumer):
            if tensor in self.nests.by_hand and not tensor.domain.is_untouched:
                return Refusal(f"the loops of {tensor.name} are scheduled by hand: use compute_at")
        return step

    def _other_readers(self) -> list[TensorView]:
        others = (t for t in self.nests.places if t.definition and t is not self.consumer)
        return [t for t in others if inline_producers(t, self.materialized).needs(self.made)]

    def _depth_without_repeats(self) -> int:
        """Return how many of the consumer's loops the producer can enter and repeat nothing."""
        variables = [] if self.consumer.domain.transforms else self.body.variables
        point = tuple(map(Index.of, self.body.variables))
        for depth in range(len(variables), 0, -1):
            window = window_read(self.producer, [(self.body, point)], set(variables[:depth]))
            computed = math.prod(window.sizes) * math.prod(v.extent for v in variables[:depth])
            if computed <= self.producer.size:
                return depth
        return 0

    def _overwritten_by(self, tensor: TensorView) -> TensorView | None:
        """Return the input that `tensor` replaces: as an output, or as a step in updating one."""
        for output, overwritten in self.fusion.aliases.items():
            version = self.fusion.outputs[output]
            while version is not tensor and is_view(version.definition, Update):
                version = version.definition.inputs[0]
            if version is tensor:
                return self.fusion.inputs[overwritten]
        return None


def _exprs_making(tensor: TensorView) -> list[Expr]:
    return exprs_behind([tensor.definition] if tensor.definition else [])


def _check_shapes_are_known(fusion: Fusion, consumer: TensorView) -> None:
    exprs = [*fusion.exprs(), *_exprs_making(consumer)]
    for tensor in (tensor for expr in exprs for tensor in (*expr.inputs, *expr.outputs)):
        if isinstance(tensor.definition, ExtentOp) or not all(type(n) is int for n in tensor.shape):
            raise FusionError(
                f"MapFusion proves its bounds on known shapes, not on {tensor.signature}"
            )
