"""A schedule is a list of steps on tensors' loops. Steps name tensors, and so are plain data.

`T1.split(0, 8)` is the step `("split", "T1", 0, 8, True)`. `schema.STEPS` names the fields of each
kind, and the kind's function in `STEPS` takes them by those names.
"""

import math
from collections.abc import Callable, Iterable
from inspect import formatannotation
from typing import Any, get_origin

from fusedsl.errors import FusionError
from fusedsl.ir.control_flow import RegionOp
from fusedsl.ir.domain import SWIZZLES, ParallelType, TensorDomain
from fusedsl.ir.fusion import Fusion, ScheduleStep, tensor_named
from fusedsl.ir.serialize import schema
from fusedsl.ir.tensor import TensorView
from fusedsl.schedule.loop_steps import check_step_on_result
from fusedsl.schedule.nests import Derivation, Nests, Place
from fusedsl.schedule.replaying import factor_domain
from fusedsl.support import limits

_NAME_FIELDS = ("tensor", "other")  # these hold the names of tensors


def apply_steps(steps: Iterable[ScheduleStep], fusion: Fusion) -> Nests:
    """Transform the domains of `fusion`, in place."""
    nests = Nests.of(fusion)
    for count, step in enumerate(steps, 1):
        kind, fields = step[0], fields_of(step)
        limits.check_limit(count, limits.SCHEDULE_STEPS, "steps in a schedule")
        try:
            tensor = nests.named(fields.pop("tensor"))
            if isinstance(tensor.definition, RegionOp):
                check_step_on_result(tensor, kind, fields.get("axis"))
            STEPS[kind](nests, tensor, **fields)
        except FusionError as error:
            raise type(error)(f"{text_of([step]):.200}: {error}") from None
        if kind not in ("stage", "fuse_maps", "cache_after", "cache_before"):
            nests.by_hand.add(tensor)
    return nests


def well_formed(step: Any) -> ScheduleStep:
    """Return a step that comes from the user or from a file, if it has the fields of its kind."""
    if not (isinstance(step, tuple) and step and str(step[0]) in STEPS):
        raise FusionError(f"{step!r:.60} is no step of a schedule: there are {', '.join(STEPS)}")
    expected = schema.STEPS[step[0]]
    if [type(value) for value in step[1:]] != [get_origin(t) or t for t in expected.values()]:
        signature = ", ".join(f"{name}: {formatannotation(t)}" for name, t in expected.items())
        raise FusionError(f"{step[0]} takes ({signature}), not {step[1:]!r:.60}")
    return step


def fields_of(step: ScheduleStep) -> dict[str, Any]:
    return dict(zip(schema.STEPS[step[0]], step[1:], strict=True))


def tensors_of(step: ScheduleStep) -> set[str]:
    """Return the names of the graph's tensors that `step` touches. `T1.after` counts as `T1`."""
    return {tensor_named(x)[0] for name, x in fields_of(step).items() if name in _NAME_FIELDS}


def text_of(steps: Iterable[ScheduleStep]) -> str:
    """Print the steps as the calls that make them."""
    lines = []
    for step in steps:
        fields = fields_of(step).items()
        tensor, *arguments = (x if name in _NAME_FIELDS else repr(x) for name, x in fields)
        lines.append(f"{tensor}.{step[0]}({', '.join(arguments)})")
    return "\n".join(lines)


def _check_axes(domain: TensorDomain, *axes: int) -> None:
    for axis in axes:
        if type(axis) is not int or not 0 <= axis < len(domain.leaf):
            raise FusionError(f"there is no axis {axis!r} among the loops {domain.leaf}")


def _check_pair(domain: TensorDomain, axis: int) -> None:
    """Check that `axis` and the one after it can be transformed together."""
    _check_axes(domain, axis, axis + 1)
    if domain.leaf[axis].is_reduction != domain.leaf[axis + 1].is_reduction:
        raise FusionError("one of the two axes is reduced and the other is not")
    _check_transformable(domain, axis, axis + 1)


def _check_transformable(domain: TensorDomain, *axes: int) -> None:
    limits.check_limit(len(domain.transforms) + 1, limits.TENSOR_TRANSFORMS, "transforms of a nest")
    for axis in axes:
        if domain.leaf[axis].parallel_type is not ParallelType.SERIAL:
            raise FusionError(f"axis {axis} is parallelized already: transform it first")


def _split(nests: Nests, tensor: TensorView, axis: int, factor: int, inner: bool) -> None:
    """Make two loops of one. `inner` tells which of them has `factor` iterations."""
    _check_axes(domain := nests.domain_of(tensor), axis)
    _check_transformable(domain, axis)
    if not 1 <= factor < 2**31:
        raise FusionError(f"the factor must be positive and below 2**31, not {factor}")
    domain.split(axis, factor, inner)
    iterations = math.prod(loop.extent for loop in domain.leaf if type(loop.extent) is int)
    limits.check_limit(iterations, limits.ELEMENTS, "iterations of a nest")


def _merge(nests: Nests, tensor: TensorView, axis: int) -> None:
    _check_pair(domain := nests.domain_of(tensor), axis)
    domain.merge(axis)


def _swizzle(nests: Nests, tensor: TensorView, axis: int, kind: str) -> None:
    _check_pair(domain := nests.domain_of(tensor), axis)
    if kind not in SWIZZLES:
        raise FusionError(f"the kind must be one of {', '.join(map(repr, SWIZZLES))}")
    domain.swizzle(axis, kind)


def _reorder(nests: Nests, tensor: TensorView, order: tuple[int, ...]) -> None:
    _check_axes(domain := nests.domain_of(tensor), *order)
    if sorted(order) != list(range(len(domain.leaf))):
        raise FusionError(f"that is not an order of the loops {domain.leaf}")
    domain.leaf = [domain.leaf[axis] for axis in order]


def _parallelize(nests: Nests, tensor: TensorView, axis: int, kind: str) -> None:
    _check_axes(domain := nests.domain_of(tensor), axis)
    if kind not in (kinds := [known.value for known in ParallelType]):
        raise FusionError(f"the kind must be one of {', '.join(map(repr, kinds))}")
    domain.leaf[axis].parallel_type = ParallelType(kind)


def _compute_with(nests: Nests, tensor: TensorView, other: str, depth: int) -> None:
    nests.place(tensor, Place(nests.named(other), depth))


def _compute_at(nests: Nests, tensor: TensorView, other: str, depth: int) -> None:
    nests.place(tensor, Place(nests.named(other), depth, may_be_windowed=True))


def _cache_after(nests: Nests, tensor: TensorView) -> None:
    nests.derive(Derivation("after", tensor), TensorDomain.of(tensor.fusion, tensor.shape))


def _cache_before(nests: Nests, tensor: TensorView) -> None:
    domain = nests.domain_of(tensor)
    if not domain.is_untouched:
        raise FusionError("its loops are transformed already: make the cache first")
    nests.derive(Derivation("before", tensor), domain)
    tensor.domain = TensorDomain.of(tensor.fusion, tensor.shape)


def _rfactor(nests: Nests, tensor: TensorView, axes: tuple[int, ...]) -> None:
    _check_axes(domain := nests.domain_of(tensor), *axes)
    chosen = {domain.leaf[axis] for axis in axes}
    if not chosen or not chosen < {axis for axis in domain.leaf if axis.is_reduction}:
        raise FusionError(f"choose some but not all of the reduced loops of {domain.leaf}")
    partial, rest = factor_domain(domain, chosen)
    nests.derive(Derivation("partial", tensor, domain), partial)
    for result in tensor.definition.outputs if tensor.definition else ():
        result.domain = rest


def _fuse_maps(
    nests: Nests, tensor: TensorView, other: str, how: str, depth: int, order: tuple[int, ...]
) -> None:
    """Fuse two nests as a `MapFusion` found. It leaves the shape of the loops to the schedulers."""
    consumer = nests.named(other)
    nests.host(consumer)
    if how == "inline":
        nests.inline(tensor)
    elif how == "window":
        _compute_at(nests, tensor, other, depth)
    elif how == "epilogue":  # `order` has the consumer's axes, as the producer has them
        _merge_kept_loops(nests, consumer, order)
        leaf = nests.domain_of(tensor).leaf
        reduced_last = sorted(range(len(leaf)), key=lambda axis: leaf[axis].is_reduction)
        _merge_kept_loops(nests, tensor, reduced_last)
        nests.place(consumer, Place(tensor, min(len(order), tensor.ndim, 1)))
    else:
        raise FusionError("maps are fused by 'inline', 'window' or 'epilogue'")


def _merge_kept_loops(nests: Nests, tensor: TensorView, order: Iterable[int]) -> None:
    """Make one loop over the elements of `tensor`, outside the loops of its reduction."""
    if not tensor.domain.transforms:
        _reorder(nests, tensor, tuple(order))
        for _ in range(sum(not axis.is_reduction for axis in tensor.domain.leaf) - 1):
            _merge(nests, tensor, 0)


STEPS: dict[str, Callable[..., object]] = {
    "stage": Nests.domain_of,  # gives the tensor a nest, as outputs and reductions always have
    "split": _split,
    "merge": _merge,
    "swizzle": _swizzle,
    "reorder": _reorder,
    "parallelize": _parallelize,
    "compute_with": _compute_with,
    "compute_at": _compute_at,
    "cache_after": _cache_after,
    "cache_before": _cache_before,
    "rfactor": _rfactor,
    "fuse_maps": _fuse_maps,
}
