"""A Fusion, the container of its statements, and the guard that makes one current."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from fusedsl.errors import FusionError
from fusedsl_primitives import caller_location

if TYPE_CHECKING:
    from fusedsl.ir.base import Expr, Statement
    from fusedsl.ir.tensor import TensorView

Location = tuple[str, int] | None  # a file and a line of the user's

_GUARDED: ContextVar[tuple[Fusion, ...]] = ContextVar("fusedsl_guarded", default=())
_LOCATION: ContextVar[tuple[Location, ...]] = ContextVar("fusedsl_location", default=())


class Container:
    """Statements in the order of their making, which is also an order of evaluation."""

    def __init__(self) -> None:
        self.statements: list[Statement] = []
        self._counts: Counter[str] = Counter()

    def add(self, statement: Statement) -> str:
        """Take `statement` in and give it the next name of its kind."""
        self.statements.append(statement)
        number = self._counts[statement.prefix]
        self._counts[statement.prefix] += 1
        return f"{statement.prefix}{number}"


class Fusion:
    """A graph of values and the expressions that define them."""

    def __init__(self, name: str = "fusion") -> None:
        self.name = name
        self.container = Container()
        self.inputs: list[TensorView] = []
        self.outputs: list[TensorView] = []
        self.effects: list[Expr] = []  # run in this order, whether or not their results are used

    if TYPE_CHECKING:  # the language supplies these

        def input(self, shape: Sequence[Any], dtype: Any) -> TensorView: ...
        def output(self, *tensors: TensorView) -> None: ...

    def exprs(self) -> list[Expr]:
        """What the outputs and effects need, producers first."""
        definitions = [tensor.definition for tensor in self.outputs if tensor.definition]
        return exprs_behind([*definitions, *self.effects])

    def __str__(self) -> str:
        inputs = ", ".join(tensor.signature for tensor in self.inputs)
        outputs = ", ".join(tensor.name for tensor in self.outputs)
        body = [f"    {expr}" for expr in self.exprs()]
        return "\n".join([f"def {self.name}({inputs}):", *body, f"    return {outputs}"])


def exprs_behind(last: Iterable[Expr], boundary: Any = ()) -> list[Expr]:
    """`last` and what they depend on, short of the tensors in `boundary`, producers first."""
    found = set(last)
    pending = list(found)
    while pending:
        for operand in pending.pop().inputs:
            expr = operand.definition
            if expr is not None and expr not in found and operand not in boundary:
                found.add(expr)
                pending.append(expr)
    return sorted(found, key=lambda expr: expr.position)


class FusionGuard:
    """Makes `fusion` the one that operations build, in this thread or task."""

    def __init__(self, fusion: Fusion) -> None:
        if not isinstance(fusion, Fusion):
            raise FusionError(f"FusionGuard takes a Fusion, not {type(fusion).__name__}")
        self.fusion = fusion

    def __enter__(self) -> Fusion:
        _GUARDED.set((*_GUARDED.get(), self.fusion))
        return self.fusion

    def __exit__(self, *exception: object) -> None:
        _GUARDED.set(_GUARDED.get()[:-1])


def active_fusion() -> Fusion:
    if not _GUARDED.get():
        raise FusionError("no Fusion is active: build it inside `with FusionGuard(fusion):`")
    return _GUARDED.get()[-1]


@contextmanager
def located_at(location: Location) -> Iterator[None]:
    """Attribute what is built inside to `location` instead of to the running Python code."""
    token = _LOCATION.set((location,))
    try:
        yield
    finally:
        _LOCATION.reset(token)


def current_location() -> Location:
    chosen = _LOCATION.get()
    return chosen[0] if chosen else caller_location()


def describe(location: Location) -> str:
    return f"{location[0]}:{location[1]}" if location else "an unknown line"
