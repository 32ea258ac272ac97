"""Taking statements out of a Fusion."""

from collections.abc import Iterable
from typing import Any

from fusedsl.errors import FusionError
from fusedsl.ir.edit.attributes import needed_by, vals_in
from fusedsl.ir.extent import Scalar
from fusedsl.ir.fusion import Expr, Fusion, Statement, tensor_named
from fusedsl.ir.tensor import TensorView


def remove(fusion: Fusion, statement: Any) -> None:
    """Remove a value or an expression, with all that is made from it or said about it."""
    if not isinstance(statement, TensorView | Scalar | Expr):
        raise FusionError(f"remove takes a tensor, a scalar or an expression, not {statement!r}")
    fusion.check_owns(statement, "remove")
    doomed = _made_from(fusion, [_origin(statement)])
    for needed in [*fusion.outputs, *fusion.effects]:
        if needed in doomed:
            raise FusionError(
                f"remove: the output {needed.name} needs {statement.name}; a Mutator can replace it"
            )
    names, steps = {x.name for x in doomed}, fusion.schedule
    places = [place for place, tensor in enumerate(fusion.inputs) if tensor not in doomed]
    mark = fusion.mark()
    fusion.inputs = [fusion.inputs[place] for place in places]
    fusion.aliases = {out: places.index(at) for out, at in fusion.aliases.items() if at in places}
    fusion.assumptions = [a for a in fusion.assumptions if doomed.isdisjoint(vals_in(a))]
    for gone in doomed:
        fusion.container.remove(gone)
    try:
        fusion.set_schedule(
            step for step in steps if names.isdisjoint(tensor_named(word)[0] for word in step)
        )
    except FusionError:
        fusion.rollback(mark)
        raise


def drop_unread_inputs(fusion: Fusion) -> list[int]:
    """Remove the inputs that no needed expression reads. Return where the others were."""
    read = {operand for expr in fusion.exprs() for operand in expr.inputs}
    places = [place for place, tensor in enumerate(fusion.inputs) if tensor in read]
    for gone in _made_from(fusion, set(fusion.inputs) - read):
        fusion.container.remove(gone)
    fusion.inputs = [fusion.inputs[place] for place in places]
    return places


def _origin(statement: Statement) -> Statement:
    """Return what goes first: the definition of a result, or the input of a scalar argument."""
    origin = getattr(statement, "definition", getattr(statement, "source", None))
    return statement if origin is None else origin


def _made_from(fusion: Fusion, origins: Iterable[Statement]) -> set[Statement]:
    found = set(origins)
    for statement in fusion.container:
        if not found.isdisjoint(needed_by(statement)):
            found.add(statement)
    return found
