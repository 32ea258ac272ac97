"""Finding and replacing the values that lie inside an expression's attributes."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from fusedsl.ir.extent import Scalar
from fusedsl.ir.fusion import Expr, Statement, Val
from fusedsl.ir.tensor import TensorView
from fusedsl.ir.views import View


def substitute(value: Any, counterpart: Callable[[Any], Any]) -> Any:
    """Return `value` with each Val in it replaced by its counterpart."""
    if isinstance(value, Val):
        return counterpart(value)
    if isinstance(value, View):
        fields = {name: substitute(x, counterpart) for name, x in vars(value).items()}
        return replace(value, **fields)  # type: ignore[type-var]
    if isinstance(value, tuple):
        items = [substitute(item, counterpart) for item in value]
        return getattr(type(value), "_make", tuple)(items)
    return value


def vals_in(value: Any) -> list[Val]:
    if isinstance(value, View):
        return vals_in(tuple(vars(value).values()))
    if isinstance(value, tuple):
        return [val for item in value for val in vals_in(item)]
    return [value] if isinstance(value, Val) else []


def read_by(expr: Expr) -> list[Val]:
    """Return the operands of `expr`, and the scalars in its attributes."""
    return vals_in((expr.inputs, *expr.attributes().values()))


def needed_by(statement: Statement) -> Sequence[Statement]:
    """Return what must come before `statement` in its container."""
    if isinstance(statement, Expr):
        return read_by(statement)
    if isinstance(statement, Scalar):
        return vals_in((statement.formula, statement.source))
    if isinstance(statement, TensorView):
        return [*vals_in(statement.shape), *filter(None, [statement.definition])]
    return []


def with_counterparts(expr: Expr, counterpart: Callable[[Any], Any]) -> Expr:
    """Return the same operation on other operands and scalars. It is in no Fusion yet."""
    fields = {"inputs": expr.inputs, **expr.attributes()}
    return replace(expr, **{name: substitute(x, counterpart) for name, x in fields.items()})
