"""For passes that replace values: making later statements refer to the replacements."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import fields, replace
from typing import Any, TypeVar, cast

from fusedsl.ir.index import Data, Index
from fusedsl.ir.predicate import Predicate
from fusedsl.kernel.nodes import Block, Statement, Value

Kind = TypeVar("Kind", bound=Statement)
Rule = Callable[[Statement], Iterable[Statement]]


def rewired(statement: Kind, new: Mapping[Value, Value]) -> Kind:
    """A copy of `statement`. A block keeps its body as it is."""
    parts = {f.name: _rewired(getattr(statement, f.name), new) for f in fields(statement)}
    return replace(statement, **parts)


def _rewired(part: Any, new: Mapping[Value, Value]) -> Any:
    match part:
        case Value():
            return new.get(part, part)
        case Predicate():
            return Predicate(_rewired(part.margins, new))
        case Index():
            moved = (leaf for leaf in part.leaves if isinstance(leaf, Data) and leaf.source in new)
            return part.substitute({d: Index.of(replace(d, source=new[d.source])) for d in moved})
    return tuple(_rewired(x, new) for x in part) if type(part) is tuple else part


def rewritten(statements: Iterable[Statement], rule: Rule) -> list[Statement]:
    """`rule` gives what runs in place of each statement, and a value's replacement last.

    It sees a block after that block's body.
    """
    new: dict[Value, Value] = {}

    def block(statements: Iterable[Statement]) -> Iterator[Statement]:
        for old in statements:
            statement = rewired(old, new)
            if isinstance(statement, Block):
                statement = replace(statement, body=list(block(statement.body)))
            yield from (made := list(rule(statement)))
            if isinstance(old, Value):
                new[old] = cast(Value, made[-1])

    return list(block(statements))
