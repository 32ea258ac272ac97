"""For passes that replace values: making later statements refer to the replacements."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import fields, replace
from typing import Any, cast

from fusedsl.ir.index import Data, Index
from fusedsl.ir.predicate import Predicate
from fusedsl.kernel.nodes import Block, Statement, Value

Rule = Callable[[Statement], Iterable[Statement]]


def rewired(part: Any, new: Mapping[Value, Value]) -> Any:
    """A statement or a part of one. A block keeps its body as it is."""
    match part:
        case Value() if part in new:
            return new[part]
        case Statement():
            return replace(
                part, **{f.name: rewired(getattr(part, f.name), new) for f in fields(part)}
            )
        case Predicate():
            return Predicate(rewired(part.margins, new))
        case Index():
            data = (leaf for leaf in part.leaves if isinstance(leaf, Data))
            return part.substitute({d: Index.of(replace(d, source=new[d.source])) for d in data})
    return tuple(rewired(x, new) for x in part) if type(part) is tuple else part


def rewritten(statements: Iterable[Statement], rule: Rule) -> list[Statement]:
    """`rule` gives what runs in place of each statement, and a value's replacement last.

    It sees a block after that block's body.
    """
    new: dict[Value, Value] = {}

    def block(statements: Iterable[Statement]) -> Iterator[Statement]:
        for old in statements:
            statement = rewired(old, new)
            if isinstance(old, Block):
                statement = replace(statement, body=list(block(old.body)))
            yield from (made := list(rule(statement)))
            if isinstance(old, Value):
                new[old] = cast(Value, made[-1])

    return list(block(statements))
