"""Exact copies of a Fusion, with its names, as it is or with its scalars bound."""

from collections.abc import Mapping
from typing import Any

from fusedsl.ir.attributes import substitute, with_counterparts
from fusedsl.ir.base import Expr
from fusedsl.ir.extent import Scalar, derived
from fusedsl.ir.fusion import Fusion, FusionGuard, copy_data, located_at
from fusedsl.ir.tensor import TensorView, define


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
    """An equal Fusion that shares nothing with this one. Every value keeps its name."""
    copier = Copier(fusion)
    new = copier.copy_all()
    new.data = copy_data(fusion.data, copier.moved)
    return new
