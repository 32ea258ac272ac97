"""Making one Fusion from another: copies, parts, and rewrites."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence

from fusedsl.ir.base import Expr
from fusedsl.ir.fusion import Fusion, FusionGuard, exprs_behind, located_at
from fusedsl.ir.tensor import TensorView, add_input, redefine

# From an old expression and its operands in the new Fusion to its results there.
Rule = Callable[[Expr, Sequence[TensorView]], Sequence[TensorView]]


def rewrite(fusion: Fusion, rule: Rule = redefine) -> Fusion:
    """A new Fusion in which `rule` has rebuilt each expression, at its own source line."""
    return _rebuild(fusion.name, fusion.inputs, fusion.exprs(), fusion.outputs, rule)


def extract(name: str, inputs: Sequence[TensorView], outputs: Sequence[TensorView]) -> Fusion:
    """The part of a Fusion that lies between `inputs` and `outputs`, as one of its own."""
    given = set(inputs)
    last = [t.definition for t in outputs if t.definition is not None and t not in given]
    return _rebuild(name, inputs, exprs_behind(last, given), outputs, redefine)


def _rebuild(
    name: str,
    inputs: Sequence[TensorView],
    exprs: Sequence[Expr],
    outputs: Sequence[TensorView],
    rule: Rule,
) -> Fusion:
    new = Fusion(name)
    moved = {tensor: add_input(new, tensor.type) for tensor in inputs}
    with FusionGuard(new):
        for expr in exprs:
            start = len(new.container.statements)
            with located_at(expr.location):
                results = rule(expr, [moved[operand] for operand in expr.inputs])
            moved.update(zip(expr.outputs, results, strict=True))
            if expr in expr.fusion.effects:
                new.effects += [s for s in new.container.statements[start:] if isinstance(s, Expr)]
    new.outputs = [moved[tensor] for tensor in outputs]
    return new


def structure(fusion: Fusion) -> Hashable:
    """A key that is equal for Fusions that compute the same thing in the same way."""
    numbers = {tensor: number for number, tensor in enumerate(fusion.inputs)}
    steps = []
    for expr in fusion.exprs():
        operands = tuple(numbers[operand] for operand in expr.inputs)
        steps.append((type(expr), operands, *expr.attributes().values()))
        for tensor in expr.outputs:
            numbers[tensor] = len(numbers)
    inputs = tuple(tensor.type for tensor in fusion.inputs)
    return inputs, tuple(steps), tuple(numbers[tensor] for tensor in fusion.outputs)
