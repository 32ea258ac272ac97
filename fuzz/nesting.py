"""A draft whose lines may stand in the bodies of loops and branches."""

from __future__ import annotations

import math
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from fuzz.cases import INDENT, names_in, targets_of
from fuzz.draft import KEY, Draft, Value

ROW_SHARE = 0.35  # of the arrays that a scan's body asks for, which change from step to step


@dataclass
class Body:
    """A function while it is being written."""

    steps: int  # the most times that it runs for one call of its loop
    is_scanned: bool = False
    counter: Value | None = None  # of its steps
    carries: list[Value] = field(default_factory=list)  # or a branch's operands
    updated: dict[Value, Value] = field(default_factory=dict)  # a carry, after its last update
    rows: dict[Value, Value] = field(default_factory=dict)  # each with the stack that it is of
    results: str = ""
    start: int = 0  # the number of its first line
    name: str = ""  # once it is finished

    @property
    def parameters(self) -> list[Value]:
        return [*filter(None, [self.counter]), *self.carries, *self.rows]


class NestedDraft(Draft):
    def __init__(
        self, choose: random.Random, largest: int, x64: bool, kinds: list[str], has_while: bool
    ) -> None:
        """Start a program. Without `has_while`, its loops can be differentiated in reverse."""
        super().__init__(choose, largest, x64, kinds)
        self.has_while = has_while
        self.bodies: list[Body] = []  # that are open, the outermost first

    @property
    def runs(self) -> int:
        """Return the most times that the next line will run."""
        return math.prod(max(body.steps, 1) for body in self.bodies)

    @contextmanager
    def writing(self, body: Body) -> Iterator[Body]:
        """Make a function of the lines that are added meanwhile. Its values then go out of use."""
        body.start, outside = len(self.lines), set(self.values)
        self.bodies.append(body)
        try:
            yield body
        finally:
            lines = self.lines[self.bodies.pop().start :]
            del self.lines[body.start :]
            outside |= {x.name for x in self.inputs}
            outside |= {row.name for around in self.bodies for row in around.rows}
            self.values = {name: x for name, x in self.values.items() if name in outside}
        body.name = self.new_name()
        self.lines.append(f"def {body.name}({listed(body.parameters)}):")
        self.lines += [INDENT + line for line in (*lines, f"return {body.results}")]

    def input(self, shape: tuple[int, ...], dtype: str, kind: str | None = None) -> Value:
        """Return a new input, or in a scan sometimes the step's row of one."""
        scans = [body for body in self.bodies if body.is_scanned]
        if not (scans and self.chance(ROW_SHARE)):
            return super().input(shape, dtype, kind)
        body: Body = self.one_of(scans[-1], *scans)
        return self.row_of(super().input((body.steps, *shape), dtype, kind), body)

    def row_of(self, stack: Value, body: Body) -> Value:
        row = self.new_value(stack.shape[1:], stack.dtype)
        body.rows[row] = stack
        return row

    def copies(self, values: Sequence[Value]) -> list[Value]:
        """Return new values of the same types, for a function's parameters or a call's results."""
        return [self.new_value(*x.type) for x in values]

    def indices(self, shape: tuple[int, ...], extent: int) -> Value:
        """Return indices, which in a loop mostly move with a counter or with the data."""
        counters = [body.counter for body in self.bodies if body.counter]
        if counters and self.chance(0.5):
            counter = self.one_of(*counters)
            forms = ["{i}", "{i}", "{i} - 1", "{i} + 1", "{n} - 1 - {i}", "{i} % {n}", "2 * {i}"]
            moving = self.one_of(*forms).format(i=counter, n=max(extent, 1))
            if shape or self.chance(0.2):
                moving += f" + {super().indices(shape, extent)}.astype('int32')"
            return self.line(moving)
        if self.bodies and not shape and (x := self.recent()).size and self.chance(0.3):
            return self.line(f"jnp.arg{self.one_of('max', 'min')}({x})")
        return super().indices(shape, extent)

    def unread(self, start: int) -> list[Value]:
        """List the values in use that a line from `start` on has made, and that none reads."""
        lines = self.lines[start:]
        made = [name for line in lines for name in targets_of(line) if name in self.values]
        mentions = names_in(" ".join(lines))
        return [self.values[name] for name in made if mentions.count(name) == 1]

    def is_auxiliary(self, x: Value) -> bool:
        is_counter = any(body.counter == x for body in self.bodies)
        return x.dtype == KEY or is_counter or super().is_auxiliary(x)


def listed(values: Sequence[Value]) -> str:
    return ", ".join(map(str, values))
