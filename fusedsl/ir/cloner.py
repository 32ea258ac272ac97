"""Making one Fusion from another whose shapes are known: parts of it, and rewrites of all of it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from fusedsl.ir.base import Expr
from fusedsl.ir.fusion import Fusion, FusionGuard, exprs_behind, located_at
from fusedsl.ir.tensor import TensorView, add_input, redefine

# From an old expression and its operands in the new Fusion to its results there.
Rule = Callable[[Expr, Sequence[TensorView]], Sequence[TensorView]]


class Cloner:
    """Fills a new Fusion with what `rule` makes of old expressions, each at its own source line."""

    def __init__(self, name: str, inputs: Sequence[TensorView], rule: Rule = redefine) -> None:
        self.fusion, self.rule = Fusion(name), rule
        self.moved = {tensor: add_input(self.fusion, tensor.type) for tensor in inputs}

    def copy(self, exprs: Iterable[Expr]) -> None:
        """`exprs`, and whatever they need that has not moved yet."""
        container = self.fusion.container
        with FusionGuard(self.fusion):
            for expr in exprs_behind(exprs, self.moved):
                start = container.end
                with located_at(expr.location):
                    results = self.rule(expr, [self.moved[operand] for operand in expr.inputs])
                self.moved.update(zip(expr.outputs, results, strict=True))
                if expr in expr.fusion.effects:
                    self.fusion.effects += [
                        s for s in container.since(start) if isinstance(s, Expr)
                    ]

    def clones_of(self, tensors: Sequence[TensorView]) -> list[TensorView]:
        self.copy(t.definition for t in tensors if t.definition and t not in self.moved)
        return [self.moved[tensor] for tensor in tensors]

    def finish(self, outputs: Sequence[TensorView]) -> Fusion:
        self.fusion.outputs = self.clones_of(outputs)
        return self.fusion


def rewrite(fusion: Fusion, rule: Rule = redefine) -> Fusion:
    """A new Fusion in which `rule` has rebuilt each expression."""
    cloner = Cloner(fusion.name, fusion.inputs, rule)
    cloner.copy(fusion.exprs())
    cloner.fusion.aliases = dict(fusion.aliases)
    return cloner.finish(fusion.outputs)


def extract(name: str, inputs: Sequence[TensorView], outputs: Sequence[TensorView]) -> Fusion:
    """The part of a Fusion that lies between `inputs` and `outputs`, as one of its own."""
    return Cloner(name, inputs).finish(outputs)
