"""A program as lines of Python, with all else that decides how it is compiled."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import MISSING, dataclass, field, fields
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fuzz.data import draw_array

Function = Callable[..., list[Any]]
INDENT = "    "
NAMESPACE: dict[str, Any] = {
    "jax": jax,
    "jnp": jnp,
    "lax": lax,
    "np": np,
    "inf": np.inf,
    "nan": np.nan,
}


class Input(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: str
    kind: str  # of its elements: see `fuzz.data`
    seed: int = 0

    def draw(self) -> np.ndarray:
        return draw_array(self.shape, self.dtype, self.kind, self.seed)


@dataclass(frozen=True, repr=False)
class Case:
    """One program to judge. It prints as the Python that makes it."""

    inputs: Sequence[Input]
    lines: Sequence[str]  # such as "v2 = v0 + v1", and the indented ones of functions
    outputs: Sequence[str]
    before: Sequence[str] = ()  # the values of the first lines, which plain JAX makes
    after: Sequence[str] = ()  # and those of the last lines
    transforms: Sequence[str] = ()  # of `fuzz.transforms`, the innermost first
    is_inside: bool = False  # the transformations are inside the fused function
    backend: str = "cpu"  # or "mosaic", "triton" or "interpreter"
    card: str = "H100"  # that the simulator stands for: a key of `benchmarks.offline.CARDS`
    x64: bool = False
    strict: bool = True
    defaults: bool = False  # a bare `fuse`, on this machine as it is
    machine: dict[str, Any] = field(default_factory=dict)  # where it differs from a usual Target
    schedule: tuple[str, int] | None = None  # a kind of `fuzz.schedules`, and its seed
    guarded: bool = False  # CPU kernels run between guard pages
    sharded: bool = False  # over four devices
    donated: Sequence[str] = ()  # the inputs whose buffers its results may take

    @property
    def has_loops(self) -> bool:
        """Tell whether the program has a loop or a branch."""
        return any(re.search(r"lax\.(scan|\w+_loop|cond|switch)\(", x) for x in self.lines)

    @property
    def has_recurrences(self) -> bool:
        """Tell whether a fusion would derive some operation by a rule of its own."""
        return any(re.search(r"lax\.cum(prod|logsumexp)\(", x) for x in self.lines)

    def function(self, wrap: Callable[[Function], Function] = lambda f: f) -> Function:
        """Return the program, with `wrap` applied to the part between `before` and `after`."""
        names = [given.name for given in self.inputs]
        if not (self.before or self.after):
            return wrap(define(names, self.lines, self.outputs))
        first = [line for line in self.lines if target_of(line) in self.before]
        last = [line for line in self.lines if target_of(line) in self.after]
        middle = [line for line in self.lines if line not in (*first, *last)]
        made, read = list(map(target_of, middle)), names_in(" ".join(middle))
        operands = [name for name in dict.fromkeys(read) if name not in made]
        results = [name for name in made if name in (*self.outputs, *names_in(" ".join(last)))]
        call = f"[{', '.join(results)}] = part({', '.join(operands)})"
        part = wrap(define(operands, middle, results))
        return define(names, [*first, call, *last], self.outputs, part=part)

    def __repr__(self) -> str:
        rows = []
        for each in fields(self):
            value = getattr(self, each.name)
            if each.name in ("inputs", "lines"):
                rows += [f"{each.name}=[", *(f"    {_format_item(item)}," for item in value), "],"]
            elif value != each.default and (value or each.default is not MISSING):
                rows.append(f"{each.name}={value!r},")
        return "\n    ".join(["Case(", *rows]) + "\n)"


def define(
    parameters: Sequence[str], lines: Sequence[str], results: Sequence[str], **known: Any
) -> Function:
    scope = NAMESPACE | known
    header, end = f"def program({', '.join(parameters)}):", f"return [{', '.join(results)}]"
    exec("\n    ".join([header, *lines, end]), scope)
    return scope["program"]


def _format_item(item: Input | str) -> str:
    return f"Input{tuple(item)!r}" if isinstance(item, Input) else repr(item)


def target_of(line: str) -> str:
    return line.split(" = ")[0]


def depth_of(line: str) -> int:
    return (len(line) - len(line.lstrip())) // len(INDENT)


def targets_of(line: str) -> list[str]:
    """List the values that a line assigns. A `def` and a `return` assign none."""
    return names_in(target_of(line)) if " = " in line else []


def names_in(text: str) -> list[str]:
    return re.findall(r"\bv\d+\b", text)
