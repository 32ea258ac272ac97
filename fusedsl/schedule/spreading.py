"""Spreads one tensor's transforms over the other nests of its Fusion, as far as their axes match.

With `y = sum(x.T, axis=0)` and `z = x * 2`, spreading `z.split(0, 8)` splits the kept axis of `y`.
"""

from collections.abc import Hashable, Iterator

from networkx.utils import UnionFind

from fusedsl.analysis.axis_map import axis_map
from fusedsl.ir.domain import IterDomain
from fusedsl.ir.fusion import Expr, Fusion, ScheduleStep
from fusedsl.ir.nodes import ReductionOp, ViewOp
from fusedsl.ir.tensor import TensorView
from fusedsl.schedule.nests import Nests
from fusedsl.schedule.replaying import follow

AxisOf = tuple[str, int]  # a tensor's name, and an axis of its shape


def spread_steps(fusion: Fusion, nests: Nests, model: TensorView) -> list[ScheduleStep]:
    """Return the steps that give the loops of `model` to each nest that has no transforms yet."""
    classes = UnionFind()
    for expr in fusion.container.of(Expr):
        for pair in _same_axes(expr):
            classes.union(*pair)

    def by_class(tensor: TensorView) -> dict[Hashable, IterDomain]:
        pairs = zip(_axes_run_over(tensor, nests), tensor.domain.logical, strict=False)
        return {classes[axis]: domain for axis, domain in pairs}

    steps, theirs = [], by_class(model)
    for tensor in nests.places:
        if tensor is not model and tensor.domain.is_untouched:
            matches = {theirs[key]: axis for key, axis in by_class(tensor).items() if key in theirs}
            for name, *arguments in follow(model.domain, tensor.domain, matches):
                steps.append((name, tensor.name, *arguments))
    return steps


def _axes_run_over(tensor: TensorView, nests: Nests) -> list[AxisOf]:
    """Return what the first logical axes of `tensor` are. A reduction's are its operand's."""
    derivation = nests.derived.get(tensor)
    source = derivation.source if derivation else tensor
    roles = {d.role for d in nests.derived.values() if d.source is source} - {"after"}
    does_the_work = derivation.role == "before" if derivation else not roles
    if does_the_work and isinstance(source.definition, ReductionOp):
        source = source.definition.inputs[0]
    return [(source.name, axis) for axis in range(source.ndim)]


def _same_axes(expr: Expr) -> Iterator[tuple[AxisOf, AxisOf]]:
    for operand, axes in zip(expr.inputs, axis_map(expr), strict=True):
        if isinstance(expr, ReductionOp):
            yield from (((operand.name, a), (expr.inputs[0].name, a)) for a in expr.axes)
        if isinstance(expr, ViewOp):  # unit axes are all alike, and a merge needs both of its axes
            axes = axes | dict(zip(_unit_axes(operand), _unit_axes(expr.output), strict=False))
        for result in expr.outputs:
            yield from (((operand.name, a), (result.name, b)) for a, b in axes.items())


def _unit_axes(tensor: TensorView) -> list[int]:
    return [axis for axis, extent in enumerate(tensor.shape) if extent == 1]
