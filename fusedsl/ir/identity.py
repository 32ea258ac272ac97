"""Equality of Fusions. Names, order, source lines, unused statements and `data` do not count."""

import hashlib
from collections.abc import Hashable
from typing import Any

from fusedsl.errors import FusionError
from fusedsl.ir.edit.attributes import substitute
from fusedsl.ir.extent import Scalar, formulas_behind
from fusedsl.ir.fusion import Expr, Fusion, postorder, tensor_named
from fusedsl.ir.nodes import OpaqueOp


def structure(fusion: Fusion) -> Hashable:
    """Return a key that is equal for Fusions that compute the same thing in the same way."""
    numbers: dict[Any, Any] = {tensor: number for number, tensor in enumerate(fusion.inputs)}
    is_symbolic = bool(fusion.container.counts[Scalar.prefix])

    formulas: dict[Hashable, int] = {}  # numbered, so that no key nests as deep as they do
    keys: dict[Scalar, Hashable] = {}

    def key_of(val: Any) -> Hashable:
        if isinstance(val, Scalar) and val.formula is not None:
            formula = tuple(keys[x] if isinstance(x, Scalar) else repr(x) for x in val.formula)
            return "formula", formulas.setdefault(formula, len(formulas))
        if isinstance(val, Scalar) and val.source is not None:
            return "argument", key_of(val.source)
        return "value", numbers.setdefault(val, len(numbers))

    def canonical(val: Any) -> Hashable:
        if not isinstance(val, Scalar):
            return key_of(val)
        for scalar in formulas_behind(val, keys):
            keys[scalar] = key_of(scalar)
        return keys[val]

    def plain(value: tuple[Any, ...]) -> tuple[Any, ...]:
        return substitute(value, canonical) if is_symbolic else value

    inputs = plain(tuple(tensor.type for tensor in fusion.inputs))
    steps = []
    for expr in _depth_first(fusion):
        operands = tuple(numbers[operand] for operand in expr.inputs)
        steps.append((type(expr), operands, *plain(tuple(expr.attributes().values()))))
        for tensor in expr.outputs:
            numbers[tensor] = len(numbers)
    outputs = tuple(numbers[tensor] for tensor in fusion.outputs)
    named = {tensor.name: ("value", number) for tensor, number in numbers.items()}
    schedule = tuple(
        tuple((named.get(name, name), suffix) for name, suffix in map(tensor_named, step))
        for step in fusion.schedule
    )
    assumptions = substitute(tuple(fusion.assumptions), canonical)
    aliases = tuple(sorted(fusion.aliases.items()))
    return inputs, tuple(steps), outputs, aliases, assumptions, schedule, tuple(formulas)


def _depth_first(fusion: Fusion) -> list[Expr]:
    """Return the expressions, producers first, in an order that ignores how they were built."""
    last = [*fusion.effects, *(x.definition for x in fusion.outputs if x.definition)]
    return postorder(last, lambda expr: [x.definition for x in expr.inputs if x.definition])


def are_equal(fusion: Fusion, other: object) -> bool:
    return structure(fusion) == structure(other) if isinstance(other, Fusion) else NotImplemented


def fingerprint(fusion: Fusion) -> str:
    """Return a digest that is equal for equal Fusions, in every process."""
    for expr in fusion.exprs():
        if isinstance(expr, OpaqueOp):
            raise FusionError(f"{expr.label} is a call into XLA, which has no stable fingerprint")
    return hashlib.sha256(repr(structure(fusion)).encode()).hexdigest()
