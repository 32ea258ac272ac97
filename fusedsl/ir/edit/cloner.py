"""The two ways to copy a Fusion.

A `Cloner` rebuilds part or all of one whose shapes are known, through a rewrite rule. It drops what
no result needs and names the rest afresh. A `Copier` keeps every statement and name.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from fusedsl.ir.edit.attributes import substitute, with_counterparts
from fusedsl.ir.extent import Scalar, derived
from fusedsl.ir.fusion import Expr, Fusion, FusionGuard, copy_data, exprs_behind, located_at
from fusedsl.ir.tensor import TensorView, add_input, define, redefine

# From an old expression and its operands in the new Fusion to its results there.
Rule = Callable[[Expr, Sequence[TensorView]], Sequence[TensorView]]


class Cloner:
    """Fills a new Fusion with what `rule` makes of old expressions, each at its own source line."""

    def __init__(self, name: str, inputs: Sequence[TensorView], rule: Rule = redefine) -> None:
        self.fusion, self.rule = Fusion(name), rule
        self.moved = {tensor: add_input(self.fusion, tensor.type) for tensor in inputs}

    def copy(self, exprs: Iterable[Expr]) -> None:
        """Clone `exprs`, and whatever they need that has not been cloned yet."""
        container = self.fusion.container
        with FusionGuard(self.fusion):
            for expr in exprs_behind(exprs, self.moved):
                start = container.end
                with located_at(expr.location):
                    results = self.rule(expr, [self.moved[operand] for operand in expr.inputs])
                self.moved.update(zip(expr.outputs, results, strict=True))
                if expr in expr.fusion.effects:
                    made = container.since(start)
                    self.fusion.effects += [x for x in made if isinstance(x, Expr)]

    def clones_of(self, tensors: Sequence[TensorView]) -> list[TensorView]:
        self.copy(t.definition for t in tensors if t.definition and t not in self.moved)
        return [self.moved[tensor] for tensor in tensors]

    def finish(self, outputs: Sequence[TensorView]) -> Fusion:
        self.fusion.outputs = self.clones_of(outputs)
        return self.fusion


def rewrite(fusion: Fusion, rule: Rule = redefine) -> Fusion:
    """Return a new Fusion in which `rule` has rebuilt each expression."""
    cloner = Cloner(fusion.name, fusion.inputs, rule)
    cloner.copy(fusion.exprs())
    cloner.fusion.aliases = dict(fusion.aliases)
    return cloner.finish(fusion.outputs)


def extract(name: str, inputs: Sequence[TensorView], outputs: Sequence[TensorView]) -> Fusion:
    """Return the part of a Fusion between `inputs` and `outputs`, as a Fusion of its own."""
    return Cloner(name, inputs).finish(outputs)


class Copier:
    def __init__(self, original: Fusion) -> None:
        self.original, self.fusion = original, Fusion(original.name)
        self.moved: dict[Any, Any] = {}

    def counterpart(self, val: Any) -> Any:
        return self.moved[val]

    def copy_scalar(self, old: Scalar) -> None:
        formula, source = substitute((old.formula, old.source), self.counterpart)
        if formula is None:
            self._keep_names({old: Scalar(self.fusion, None, old.kind, source)})
        else:
            self._keep_names({old: derived(self.fusion, formula, old.kind)})

    def copy_input(self, old: TensorView) -> None:
        self._keep_names({old: TensorView(self.fusion, substitute(old.type, self.counterpart))})

    def copy_expr(self, old: Expr, new: Expr) -> None:
        with FusionGuard(self.fusion), located_at(old.location):
            define(new)
        self._keep_names({old: new, **dict(zip(old.outputs, new.outputs, strict=True))})

    def _keep_names(self, pairs: Mapping[Any, Any]) -> None:
        for old, new in pairs.items():
            new.name = old.name
        self.moved.update(pairs)

    def copy_all(self) -> Fusion:
        for statement in self.original.container:
            if isinstance(statement, Scalar):
                self.copy_scalar(statement)
            elif isinstance(statement, Expr):
                self.copy_expr(statement, with_counterparts(statement, self.counterpart))
            elif isinstance(statement, TensorView) and statement.definition is None:
                self.copy_input(statement)
        new = self.finish()
        new.assumptions = list(substitute(tuple(self.original.assumptions), self.counterpart))
        new.replay_schedule()
        return new

    def finish(self) -> Fusion:
        old, new = self.original, self.fusion
        new.container.counts = old.container.counts.copy()
        new.inputs = [self.moved[tensor] for tensor in old.inputs]
        new.outputs = [self.moved[tensor] for tensor in old.outputs]
        new.effects = [self.moved[expr] for expr in old.effects]
        new.aliases = dict(old.aliases)
        new.schedule = list(old.schedule)
        return new


def copy_fusion(fusion: Fusion) -> Fusion:
    """Return an equal Fusion, which shares only bodies with this one. Values keep their names."""
    copier = Copier(fusion)
    new = copier.copy_all()
    new.data = copy_data(fusion.data, copier.moved)
    return new
