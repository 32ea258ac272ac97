"""A Fusion, and the guard that makes one current."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from fusedsl.errors import FusionError
from fusedsl.ir.container import Container
from fusedsl_primitives import caller_location

if TYPE_CHECKING:
    from fusedsl.ir.base import Expr, Statement, Val
    from fusedsl.ir.extent import Extent, Scalar
    from fusedsl.ir.tensor import TensorView

Location = tuple[str, int] | None  # a file and a line of the user's
ScheduleStep = tuple[Any, ...]  # its name, a tensor's name, then ints, strings or tuples of ints

_GUARDED: ContextVar[tuple[Fusion, ...]] = ContextVar("fusedsl_guarded", default=())
_LOCATION: ContextVar[tuple[Location, ...]] = ContextVar("fusedsl_location", default=())


class Assumption(NamedTuple):
    kind: str  # "positive" or "non_negative" of one value, or "equal" of two extents
    values: tuple[Any, ...]


@dataclass(frozen=True, eq=False)
class Mark:
    """A Fusion as it once was. Statements never change, so it need only list them."""

    container: Container
    statements: tuple[Statement, ...]
    counts: Counter[str]
    fields: dict[str, Any]


class Fusion:
    """A graph of values and the expressions that define them."""

    def __new__(cls, name: str = "fusion") -> Self:
        import_module("fusedsl.methods")  # which is slow, so it waits for the first Fusion
        return super().__new__(cls)

    def __init__(self, name: str = "fusion") -> None:
        if not isinstance(name, str):
            raise FusionError(f"a Fusion's name is a string, not {name!r}")
        self.name = name
        self.container = Container()
        self.inputs: list[TensorView] = []
        self.outputs: list[TensorView] = []
        self.effects: list[Expr] = []  # run in this order, whether or not their results are used
        self.aliases: dict[int, int] = {}  # from an output's position to the input's it overwrites
        self.assumptions: list[Assumption] = []
        self.schedule: list[ScheduleStep] = []  # by hand
        self.data: dict[str, Any] = {}  # the user's own

    if TYPE_CHECKING:  # later layers supply these

        def input(self, shape: Sequence[Any], dtype: Any) -> TensorView: ...
        def scalar(self, kind: type, name: str | None = None) -> Scalar: ...
        def output(self, *tensors: TensorView) -> None: ...
        def alias(self, output: TensorView, overwritten: TensorView) -> None: ...
        def assume_equal(self, first: Extent, second: Extent) -> None: ...
        def assume_positive(self, value: Val) -> None: ...
        def assume_non_negative(self, value: Val) -> None: ...
        def remove(self, statement: Statement) -> None: ...
        def copy(self) -> Fusion: ...
        def to_text(self, *, transforms: bool = False) -> str: ...
        def to_dot(self) -> str: ...
        def segment(self, *arguments: Any, backend: str | None = None) -> list[Fusion]: ...
        def scheduled(self, *arguments: Any, backend: str | None = None) -> Fusion: ...
        def schedule_text(self) -> str: ...
        def fingerprint(self) -> str: ...
        def to_json(self) -> str: ...
        @staticmethod
        def from_json(text: str | bytes) -> Fusion: ...

    def replay_schedule(self) -> None:
        """Transform fresh domains as `schedule` says. The layer with the steps supplies it."""

    def exprs(self) -> list[Expr]:
        """What the outputs and effects need, producers first."""
        definitions = [tensor.definition for tensor in self.outputs if tensor.definition]
        return exprs_behind([*definitions, *self.effects])

    def __contains__(self, statement: object) -> bool:
        return statement in self.container

    def check_owns(self, statement: Statement, operation: str) -> None:
        if statement not in self.container:
            fate = "was removed from its" if statement.fusion is self else "belongs to another"
            raise FusionError(f"{operation}: {statement.signature} {fate} Fusion")

    def clear(self) -> None:
        """Forget everything but the name."""
        self.__dict__ = Fusion(self.name).__dict__

    def swap(self, other: Fusion) -> None:
        """Exchange all contents with `other`. Values stay valid, in their new owner."""
        if not isinstance(other, Fusion):
            raise FusionError(f"swap takes a Fusion, not {type(other).__name__}")
        self.__dict__, other.__dict__ = other.__dict__, self.__dict__
        for fusion in (self, other):
            for statement in fusion.container:
                statement.fusion = fusion

    def mark(self) -> Mark:
        """The present state, for `rollback`."""
        held = self.container
        return Mark(held, tuple(held), held.counts.copy(), _copied(vars(self), held))

    def rollback(self, mark: Mark) -> None:
        """Undo everything since `mark`. Values made before it stay valid."""
        if not isinstance(mark, Mark) or mark.container is not self.container:
            raise FusionError("rollback takes a mark of this Fusion, made since it was cleared")
        for statement in list(self.container):
            self.container.remove(statement)
        for statement in mark.statements:
            self.container.put_last(statement)
        self.container.counts = mark.counts.copy()
        vars(self).update(_copied(mark.fields, mark.statements))
        self.set_schedule(self.schedule)

    def set_schedule(self, steps: Iterable[ScheduleStep]) -> None:
        """Start again from untransformed domains."""
        for statement in list(self.container):
            statement.forget_schedule()
        self.schedule = list(steps)
        self.replay_schedule()


def tensor_named(word: Any) -> tuple[Any, str]:
    """For a word of a step: the tensor's name, and what marks one that steps have made from it."""
    name, _, suffix = word.partition(".") if isinstance(word, str) else (word, "", "")
    return name, suffix


def _copied(fields: dict[str, Any], statements: Iterable[Statement]) -> dict[str, Any]:
    """A Fusion's lists and tables, with the same statements in them."""
    copies = {name: copy.copy(value) for name, value in fields.items() if name != "container"}
    return copies | {"data": copy_data(fields["data"], {s: s for s in statements})}


def copy_data(data: dict[str, Any], counterparts: dict[Any, Any]) -> dict[str, Any]:
    """A deep copy in which each key of `counterparts` has become its value."""
    memo = {id(old): new for old, new in counterparts.items()}
    memo |= {id(old.fusion): new.fusion for old, new in counterparts.items()}
    try:
        return copy.deepcopy(data, memo)
    except TypeError as error:
        raise FusionError(f"the Fusion's data cannot be copied: {error}") from None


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


Pass = Callable[[Fusion], Fusion | None]  # None if it works in place
