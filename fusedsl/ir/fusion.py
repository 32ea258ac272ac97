"""A Fusion, the statements that it owns, and the guard that makes one current."""

from __future__ import annotations

import copy
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, fields
from itertools import takewhile
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeVar

from fusedsl.errors import FusionError
from fusedsl_primitives import caller_location

if TYPE_CHECKING:
    from fusedsl.ir.extent import Extent, Scalar, Shape
    from fusedsl.ir.tensor import TensorView

_GIVEN_OUT = re.compile(r"([Tnei]|split|merge|swizzle)\d+")
T = TypeVar("T")
Location = tuple[str, int] | None  # a file and a line of the user's
ScheduleStep = tuple[Any, ...]  # its name, a tensor's name, then ints, strings or tuples of ints

_GUARDED: ContextVar[tuple[Fusion, ...]] = ContextVar("fusedsl_guarded", default=())
_LOCATION: ContextVar[tuple[Location, ...]] = ContextVar("fusedsl_location", default=())


def is_free_name(name: str) -> bool:
    """Tell whether `name` is an identifier that no container will give to a statement."""
    return name.isidentifier() and not _GIVEN_OUT.fullmatch(name)


class Container:
    """Statements in the order of their making, which is also an order of evaluation."""

    def __init__(self) -> None:
        self._statements: dict[Statement, None] = {}
        self.counts: Counter[str] = Counter()  # of the names given out, by prefix
        self.shared: dict[Any, Any] = {}  # statements by what they compute; some may be removed
        self.end = 0  # the position of the next statement

    def __contains__(self, statement: object) -> bool:
        return statement in self._statements

    def __iter__(self) -> Iterator[Statement]:
        return iter(self._statements)

    def __len__(self) -> int:
        return len(self._statements)

    def of(self, kind: type[T]) -> list[T]:
        return [statement for statement in self._statements if isinstance(statement, kind)]

    def add(self, statement: Statement) -> None:
        """Take `statement` in and give it the next name of its kind."""
        statement.name = self.next_name(statement.prefix)
        self.put_last(statement)

    def next_name(self, prefix: str) -> str:
        self.counts[prefix] += 1
        return f"{prefix}{self.counts[prefix] - 1}"

    def put_last(self, statement: Statement) -> None:
        self._statements.pop(statement, None)
        self._statements[statement] = None
        statement.position = self.end
        self.end += 1

    def remove(self, statement: Statement) -> None:
        del self._statements[statement]

    def since(self, position: int) -> list[Statement]:
        recent = takewhile(lambda s: s.position >= position, reversed(self._statements))
        return list(recent)[::-1]

    @contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """Drop what was added inside, if that ends in an exception."""
        start, counts = self.end, self.counts.copy()
        try:
            yield
        except BaseException:
            for statement in self.since(start):
                self.remove(statement)
            self.counts = counts
            raise


class Statement:
    prefix: ClassVar[str]  # of the names of this kind
    fusion: Fusion
    name: str
    position: int  # in its container
    enclosed_by: str | None = None  # the loop or branch in whose body it was built

    def join(self, fusion: Fusion) -> None:
        self.fusion = fusion
        fusion.container.add(self)

    @property
    def signature(self) -> str:
        """Return how a message names it."""
        return self.name

    def forget_schedule(self) -> None:
        """Drop what a schedule made. Axes and their transforms go with it altogether."""
        self.fusion.container.remove(self)

    def __repr__(self) -> str:
        return self.name


class Val(Statement):
    """A tensor, an axis or a scalar."""


class TensorType(NamedTuple):
    shape: Shape
    dtype: Any  # a numpy dtype, or any of JAX's own in a tensor that only XLA touches


@dataclass(eq=False, repr=False)
class Expr(Statement):
    """Defines tensors from tensors. A subclass adds its attributes as hashable fields."""

    prefix = "e"
    detail: ClassVar[str] = ""  # what `details` prints, as a format of the fields
    inputs: tuple[TensorView, ...]
    outputs: tuple[TensorView, ...] = field(init=False)
    location: Location = field(init=False)

    @property
    def output(self) -> TensorView:
        return self.outputs[0]

    @property
    def label(self) -> str:
        """Return what a user would call the operation."""
        raise NotImplementedError

    def forget_schedule(self) -> None:
        pass

    def result_types(self) -> list[TensorType]:
        raise NotImplementedError

    def attributes(self) -> dict[str, Any]:
        """Return the fields that a subclass adds, but for notes."""
        own = fields(self)[len(fields(Expr)) :]
        return {f.name: getattr(self, f.name) for f in own if f.compare}

    def details(self) -> list[str]:
        """Return the attributes that are printed beside the label and the result's type."""
        return [self.detail.format_map(vars(self))] if self.detail else []

    def formula(self) -> str:
        arguments = [tensor.name for tensor in self.inputs] + self.details()
        return f"{self.label}({', '.join(arguments)})"

    def __str__(self) -> str:
        return f"{', '.join(tensor.signature for tensor in self.outputs)} = {self.formula()}"


class Assumption(NamedTuple):
    kind: str  # "positive" or "non_negative" of one value, or "equal" of two extents
    values: tuple[Any, ...]

    def __str__(self) -> str:
        forms = {"positive": "{} > 0", "non_negative": "{} >= 0", "equal": "{} == {}"}
        return forms[self.kind].format(*self.values)


@dataclass(frozen=True, eq=False)
class Mark:
    """A Fusion as it once was. Statements never change, so it need only list them."""

    container: Container
    statements: tuple[Statement, ...]
    counts: Counter[str]
    fields: dict[str, Any]


class Fusion:
    """A graph of values and the expressions that define them."""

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

    if TYPE_CHECKING:  # api/methods.py attaches these, and says where each is defined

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
        """Return the expressions that the outputs and effects need, producers first."""
        definitions = [tensor.definition for tensor in self.outputs if tensor.definition]
        return exprs_behind([*definitions, *self.effects])

    def __contains__(self, statement: object) -> bool:
        return statement in self.container

    def check_owns(self, statement: Statement, operation: str) -> None:
        if statement in self.container:
            return
        if statement.enclosed_by:
            raise FusionError(
                f"{operation}: {statement.signature} exists only in the body of a "
                f"{statement.enclosed_by} that has ended: return it from the body"
            )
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
        """Return the present state, for `rollback`."""
        held = self.container
        return Mark(held, tuple(held), held.counts.copy(), _copy_fields(vars(self), held))

    def rollback(self, mark: Mark) -> None:
        """Undo everything since `mark`. Values made before it stay valid."""
        if not isinstance(mark, Mark) or mark.container is not self.container:
            raise FusionError("rollback takes a mark of this Fusion, made since it was cleared")
        for statement in list(self.container):
            self.container.remove(statement)
        for statement in mark.statements:
            self.container.put_last(statement)
        self.container.counts = mark.counts.copy()
        vars(self).update(_copy_fields(mark.fields, mark.statements))
        self.set_schedule(self.schedule)

    def set_schedule(self, steps: Iterable[ScheduleStep]) -> None:
        """Replace the schedule, and apply it to untransformed domains."""
        for statement in list(self.container):
            statement.forget_schedule()
        self.schedule = list(steps)
        self.replay_schedule()


def tensor_named(word: Any) -> tuple[Any, str]:
    """Split a name in a step into a tensor's and a suffix, as `T3.partial` into both parts."""
    name, _, suffix = word.partition(".") if isinstance(word, str) else (word, "", "")
    return name, suffix


def _copy_fields(fields: dict[str, Any], statements: Iterable[Statement]) -> dict[str, Any]:
    """Copy a Fusion's lists and tables, but not the statements in them."""
    copies = {name: copy.copy(value) for name, value in fields.items() if name != "container"}
    return copies | {"data": copy_data(fields["data"], {s: s for s in statements})}


def copy_data(data: dict[str, Any], counterparts: dict[Any, Any]) -> dict[str, Any]:
    """Return a deep copy in which each key of `counterparts` has become its value."""
    memo = {id(old): new for old, new in counterparts.items()}
    memo |= {id(old.fusion): new.fusion for old, new in counterparts.items()}
    try:
        return copy.deepcopy(data, memo)
    except TypeError as error:
        raise FusionError(f"the Fusion's data cannot be copied: {error}") from None


def exprs_behind(last: Iterable[Expr], boundary: Any = ()) -> list[Expr]:
    """Return `last` and all that they need, short of the tensors in `boundary`, producers first."""
    found = set(last)
    pending = list(found)
    while pending:
        for operand in pending.pop().inputs:
            expr = operand.definition
            if expr is not None and expr not in found and operand not in boundary:
                found.add(expr)
                pending.append(expr)
    return sorted(found, key=lambda expr: expr.position)


def postorder(
    roots: Sequence[T], operands_of: Callable[[T], Sequence[T]], done: Any = ()
) -> list[T]:
    """Walk a graph depth first, without recursion, and list each node after its operands."""
    order: dict[T, None] = {}
    pending = [(root, False) for root in reversed(roots)]
    while pending:
        node, is_ready = pending.pop()
        if is_ready:
            order[node] = None
        elif node not in order and node not in done:
            pending += [(node, True), *((x, False) for x in reversed(operands_of(node)))]
    return list(order)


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


def uses_in(exprs: Iterable[Expr]) -> dict[TensorView, list[Expr]]:
    """Return, for each tensor, the expressions among `exprs` that read it, once each, in order."""
    uses = defaultdict(list)
    for expr in exprs:
        for operand in dict.fromkeys(expr.inputs):
            uses[operand].append(expr)
    return uses
