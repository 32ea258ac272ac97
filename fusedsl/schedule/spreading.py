"""Spreading one tensor's transforms over the other nests of its Fusion."""

from collections.abc import Hashable, Iterator

import networkx as nx

from fusedsl.ir.base import Expr
from fusedsl.ir.domain import IterDomain
from fusedsl.ir.fusion import Fusion, ScheduleStep
from fusedsl.ir.nodes import ElementwiseOp, ReductionOp, ViewOp
from fusedsl.ir.tensor import TensorView
from fusedsl.ir.views import Broadcast, Copy, Transpose
from fusedsl.schedule.nests import Nests
from fusedsl.schedule.replaying import follow

AxisOf = tuple[str, int]  # a tensor's name, and an axis of its shape


def spread_steps(fusion: Fusion, nests: Nests, model: TensorView) -> list[ScheduleStep]:
    graph = nx.Graph(pair for expr in fusion.container.of(Expr) for pair in _same_axes(expr))
    classes = {axis: n for n, same in enumerate(nx.connected_components(graph)) for axis in same}

    def by_class(tensor: TensorView) -> dict[Hashable, IterDomain]:
        pairs = zip(_axes_run_over(tensor, nests), tensor.domain.logical, strict=False)
        return {classes.get(axis, axis): domain for axis, domain in pairs}

    steps, theirs = [], by_class(model)
    for tensor in nests.places:
        domain = tensor.domain
        if tensor is not model and domain.is_untouched:
            matches = {theirs[key]: axis for key, axis in by_class(tensor).items() if key in theirs}
            steps += [
                (name, tensor.name, *rest) for name, *rest in follow(model.domain, domain, matches)
            ]
    return steps


def _axes_run_over(tensor: TensorView, nests: Nests) -> list[AxisOf]:
    """For its first logical axes, at least."""
    derivation = nests.derived.get(tensor)
    source = derivation.source if derivation else tensor
    roles = {d.role for d in nests.derived.values() if d.source is source} - {"after"}
    does_the_work = derivation.role == "before" if derivation else not roles
    if does_the_work and isinstance(source.definition, ReductionOp):
        source = source.definition.inputs[0]
    return [(source.name, axis) for axis in range(source.ndim)]


def _same_axes(expr: Expr) -> Iterator[tuple[AxisOf, AxisOf]]:
    for operand in expr.inputs:
        own = range(operand.ndim)
        match expr:
            case ElementwiseOp() | ViewOp(view=Copy()):
                places = dict(zip(own, own, strict=True))
            case ReductionOp(axes=axes):
                places = {a: place for place, a in enumerate(a for a in own if a not in axes)}
                yield from (((operand.name, a), (expr.inputs[0].name, a)) for a in own)
            case ViewOp(view=Broadcast(axes=axes)):
                places = {a: axes[a] for a in own if operand.shape[a] != 1}
            case ViewOp(view=Transpose(permutation=permutation)):
                places = {a: place for place, a in enumerate(permutation)}
            case _:
                places = {}
        for result in expr.outputs:
            yield from (((operand.name, a), (result.name, place)) for a, place in places.items())
