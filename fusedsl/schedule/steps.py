"""A schedule is a list of steps on tensors' loops. Steps name tensors, and so are plain data."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from inspect import formatannotation
from typing import ClassVar, Self, cast, get_origin

from fusedsl.errors import FusionError
from fusedsl.ir.domain import SWIZZLES, ParallelType, TensorDomain
from fusedsl.ir.fusion import Fusion, ScheduleStep
from fusedsl.ir.serialize import schema
from fusedsl.ir.tensor import TensorView
from fusedsl.schedule.nests import Derivation, Nests, Place
from fusedsl.schedule.replaying import factor_domain
from fusedsl.support import limits

STEPS: dict[str, type[Step]] = {}  # by the name that they are stored under


@dataclass(frozen=True)
class Step:
    name: ClassVar[str]
    tensor: str

    def __init_subclass__(cls, name: str) -> None:
        cls.name = name
        STEPS[name] = cls

    def apply(self, tensor: TensorView, nests: Nests) -> None:
        raise NotImplementedError

    @property
    def tensors(self) -> set[str]:
        """The names of the graph's tensors that it touches. `T1.after` counts as `T1`."""
        names = (self.tensor, vars(self).get("other", self.tensor))
        return {name.partition(".")[0] for name in names}

    def as_data(self) -> ScheduleStep:
        return (self.name, *(getattr(self, field) for field in schema.STEPS[self.name]))

    @classmethod
    def from_data(cls, data: ScheduleStep) -> Self:
        kind = STEPS.get(str(data[0])) if isinstance(data, tuple) and data else None
        if kind is None:
            raise FusionError(
                f"{data!r:.60} is no step of a schedule: there are {', '.join(STEPS)}"
            )
        expected = schema.STEPS[kind.name]
        if [type(value) for value in data[1:]] != [get_origin(t) or t for t in expected.values()]:
            signature = ", ".join(f"{name}: {formatannotation(t)}" for name, t in expected.items())
            raise FusionError(f"{kind.name} takes ({signature}), not {data[1:]!r:.60}")
        return cast(Self, kind(**dict(zip(expected, data[1:], strict=True))))

    def __str__(self) -> str:
        arguments = (x if name == "other" else repr(x) for name, x in list(vars(self).items())[1:])
        return f"{self.tensor}.{self.name}({', '.join(arguments)})"


def _check_axes(domain: TensorDomain, *axes: int) -> None:
    for axis in axes:
        if type(axis) is not int or not 0 <= axis < len(domain.leaf):
            raise FusionError(f"there is no axis {axis!r} among the loops {domain.leaf}")


def _check_pair(domain: TensorDomain, axis: int) -> None:
    _check_axes(domain, axis, axis + 1)
    if domain.leaf[axis].is_reduction != domain.leaf[axis + 1].is_reduction:
        raise FusionError("one of the two axes is reduced and the other is not")
    _check_transformable(domain, axis, axis + 1)


def _check_transformable(domain: TensorDomain, *axes: int) -> None:
    limits.check_limit(len(domain.transforms) + 1, limits.TENSOR_TRANSFORMS, "transforms of a nest")
    for axis in axes:
        if domain.leaf[axis].parallel_type is not ParallelType.SERIAL:
            raise FusionError(f"axis {axis} is parallelized already: transform it first")


class Stage(Step, name="stage"):
    """Give the tensor a nest of its own, as outputs and reductions always have."""

    def apply(self, tensor: TensorView, nests: Nests) -> None:
        nests.domain_of(tensor)


@dataclass(frozen=True)
class Split(Step, name="split"):
    axis: int
    factor: int
    inner: bool = True  # which of the two loops has `factor` iterations

    def apply(self, tensor: TensorView, nests: Nests) -> None:
        _check_axes(domain := nests.domain_of(tensor), self.axis)
        _check_transformable(domain, self.axis)
        if not 1 <= self.factor < 2**31:
            raise FusionError(f"the factor must be positive and below 2**31, not {self.factor}")
        domain.split(self.axis, self.factor, self.inner)
        iterations = math.prod(axis.extent for axis in domain.leaf if type(axis.extent) is int)
        limits.check_limit(iterations, limits.ELEMENTS, "iterations of a nest")


@dataclass(frozen=True)
class Merge(Step, name="merge"):
    axis: int  # and the one after it

    def apply(self, tensor: TensorView, nests: Nests) -> None:
        _check_pair(domain := nests.domain_of(tensor), self.axis)
        domain.merge(self.axis)


@dataclass(frozen=True)
class Swizzle(Step, name="swizzle"):
    axis: int  # and the one after it
    kind: str

    def apply(self, tensor: TensorView, nests: Nests) -> None:
        _check_pair(domain := nests.domain_of(tensor), self.axis)
        if self.kind not in SWIZZLES:
            raise FusionError(f"the kind must be one of {', '.join(map(repr, SWIZZLES))}")
        domain.swizzle(self.axis, self.kind)


@dataclass(frozen=True)
class Reorder(Step, name="reorder"):
    order: tuple[int, ...]

    def apply(self, tensor: TensorView, nests: Nests) -> None:
        _check_axes(domain := nests.domain_of(tensor), *self.order)
        if sorted(self.order) != list(range(len(domain.leaf))):
            raise FusionError(f"that is not an order of the loops {domain.leaf}")
        domain.leaf = [domain.leaf[axis] for axis in self.order]


@dataclass(frozen=True)
class Parallelize(Step, name="parallelize"):
    axis: int
    kind: str

    def apply(self, tensor: TensorView, nests: Nests) -> None:
        _check_axes(domain := nests.domain_of(tensor), self.axis)
        if self.kind not in (kinds := [kind.value for kind in ParallelType]):
            raise FusionError(f"the kind must be one of {', '.join(map(repr, kinds))}")
        domain.leaf[self.axis].parallel_type = ParallelType(self.kind)


@dataclass(frozen=True)
class ComputeWith(Step, name="compute_with"):
    other: str
    depth: int
    may_be_windowed: ClassVar[bool] = False

    def apply(self, tensor: TensorView, nests: Nests) -> None:
        nests.place(tensor, Place(nests.named(self.other), self.depth, self.may_be_windowed))


class ComputeAt(ComputeWith, name="compute_at"):
    may_be_windowed = True


class CacheAfter(Step, name="cache_after"):
    def apply(self, tensor: TensorView, nests: Nests) -> None:
        nests.derive(Derivation("after", tensor), TensorDomain.of(tensor.fusion, tensor.shape))


class CacheBefore(Step, name="cache_before"):
    def apply(self, tensor: TensorView, nests: Nests) -> None:
        domain = nests.domain_of(tensor)
        if not domain.is_untouched:
            raise FusionError("its loops are transformed already: make the cache first")
        nests.derive(Derivation("before", tensor), domain)
        tensor.domain = TensorDomain.of(tensor.fusion, tensor.shape)


@dataclass(frozen=True)
class RFactor(Step, name="rfactor"):
    axes: tuple[int, ...]

    def apply(self, tensor: TensorView, nests: Nests) -> None:
        _check_axes(domain := nests.domain_of(tensor), *self.axes)
        chosen = {domain.leaf[axis] for axis in self.axes}
        if not chosen or not chosen < {axis for axis in domain.leaf if axis.is_reduction}:
            raise FusionError(f"choose some but not all of the reduced loops of {domain.leaf}")
        partial, rest = factor_domain(domain, chosen)
        nests.derive(Derivation("partial", tensor, domain), partial)
        for result in tensor.definition.outputs if tensor.definition else ():
            result.domain = rest


@dataclass(frozen=True)
class FuseMaps(Step, name="fuse_maps"):
    """Fuse two nests as a `MapFusion` found. It leaves the shape of the loops to the schedulers."""

    other: str  # the consumer
    how: str
    depth: int = 0  # for "window"
    order: tuple[int, ...] = ()  # for "epilogue": the consumer's axes, as the producer has them

    def apply(self, tensor: TensorView, nests: Nests) -> None:
        consumer = nests.named(self.other)
        nests.domain_of(consumer)
        if self.how == "inline":
            nests.inline(tensor)
        elif self.how == "window":
            nests.place(tensor, Place(consumer, self.depth, may_be_windowed=True))
        elif self.how == "epilogue":
            _merge_kept_loops(consumer, self.order, nests)
            leaf = nests.domain_of(tensor).leaf
            reduced_last = sorted(range(len(leaf)), key=lambda axis: leaf[axis].is_reduction)
            _merge_kept_loops(tensor, reduced_last, nests)
            nests.place(consumer, Place(tensor, min(len(self.order), tensor.ndim, 1)))
        else:
            raise FusionError("maps are fused by 'inline', 'window' or 'epilogue'")


def _merge_kept_loops(tensor: TensorView, order: Iterable[int], nests: Nests) -> None:
    """Make one loop over the elements of `tensor`, outside the loops of its reduction."""
    if not tensor.domain.transforms:
        Reorder(tensor.name, tuple(order)).apply(tensor, nests)
        for _ in range(sum(not axis.is_reduction for axis in tensor.domain.leaf) - 1):
            Merge(tensor.name, 0).apply(tensor, nests)


def apply_steps(steps: Iterable[Step], fusion: Fusion) -> Nests:
    """Transform the domains of `fusion`, in place."""
    nests = Nests.of(fusion)
    for count, step in enumerate(steps, 1):
        limits.check_limit(count, limits.SCHEDULE_STEPS, "steps in a schedule")
        try:
            step.apply(nests.named(step.tensor), nests)
        except FusionError as error:
            raise type(error)(f"{step!s:.200}: {error}") from None
        if not isinstance(step, Stage | FuseMaps | CacheAfter | CacheBefore):
            nests.by_hand.add(nests.named(step.tensor))
    return nests
