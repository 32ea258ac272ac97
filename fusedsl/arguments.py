"""Taking through `jax.jit` what it would refuse, or trace without a word.

Such leaves are wrapped in pytree nodes, so the arguments keep their structure, and `in_shardings`
and `donate_argnums` keep their meaning:

    (x, {"mode": "train", "rate": 0.1})  ->  (x, {"mode": Static("train"), "rate": Number(0.1)})
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

from fusedsl.attributes import snapshot
from fusedsl_primitives import static_arguments

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

NUMBERS = (bool, int, float, complex)
# The types met so far. Each leaf of a call is tested, and asking JAX is slow.
ARRAY_TYPES: set[type] = {np.ndarray, jax.ShapeDtypeStruct}
_OTHER_TYPES: set[type] = {str}


@jax.tree_util.register_static
@dataclass(frozen=True, slots=True)
class Static:
    """A value that is part of the structure. Two are equal if their keys are."""

    value: Any = field(compare=False)
    key: Any = None
    is_refused: bool = False  # by jax.jit, so that a call with it has no meaning there to keep

    @classmethod
    def of(cls, value: Any, is_refused: bool = True) -> "Static":
        return cls(value, snapshot(value), is_refused)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, slots=True)
class Number:
    """A Python number that carries its value along, in case the function turns out to need it."""

    traced: Any  # None if the function is compiled for this value alone
    held: Static = field(metadata={"static": True})
    position: int = field(metadata={"static": True})  # among the leaves of the call
    may_get_gradient: bool = field(metadata={"static": True})  # the call, from outside

    @classmethod
    def of(cls, value: Any, position: int, is_fixed: bool, may_get_gradient: bool) -> "Number":
        if is_fixed or (isinstance(value, int) and not _fits(value)):
            return cls(None, Static.of(value, False), position, may_get_gradient)
        return cls(value, Static(value), position, may_get_gradient)


def _fits(value: int) -> bool:
    return value.bit_length() < (64 if jax.enable_x64.value else 32)


def is_number(leaf: Any) -> bool:
    return isinstance(leaf, NUMBERS) and not isinstance(leaf, np.generic)


def is_array(leaf: Any) -> bool:
    """Tell whether JAX can trace `leaf`, which is no Python number."""
    kind = type(leaf)
    if kind not in ARRAY_TYPES and kind not in _OTHER_TYPES and not is_number(leaf):
        try:
            jax.typeof(leaf)
            ARRAY_TYPES.add(kind)
        except (TypeError, ValueError):
            _OTHER_TYPES.add(kind)
    return kind in ARRAY_TYPES


def is_wrapper(node: Any) -> bool:
    return type(node) is Static or type(node) is Number


def unwrapped(tree: Any, is_leaf: Callable[[Any], bool] = is_wrapper) -> Any:
    return jax.tree.map(lambda x: x.value if type(x) is Static else x, tree, is_leaf=is_leaf)


class Parameters(NamedTuple):
    """Those of a function, and the ones that a pair of jit's options picks by number or name."""

    names: list[str]
    picked: frozenset[int | str]

    @classmethod
    def of(cls, fn: Callable[..., Any], numbers: Any, keywords: Any) -> "Parameters":
        try:
            every = list(inspect.signature(fn).parameters.values())
        except (TypeError, ValueError):  # some builtins have no signature
            every = []
        names = [p.name for p in every if p.kind <= p.POSITIONAL_OR_KEYWORD]
        return cls(names, static_arguments(fn, numbers, keywords))

    def map_picked(self, change: Callable[[Any], Any], arguments: Arguments) -> Arguments:
        (args, kwargs), picked = arguments, self.picked
        if not picked:
            return arguments
        return (
            tuple(change(x) if picked & {n, n - len(args)} else x for n, x in enumerate(args)),
            {name: change(x) if name in picked else x for name, x in kwargs.items()},
        )

    def name(self, path: Any) -> str:
        """Write a path into `(args, kwargs)` as the user would."""
        _, key, *rest = path
        if isinstance(key, jax.tree_util.DictKey):
            argument = str(key.key)
        else:
            argument = self.names[key.idx] if key.idx < len(self.names) else f"args[{key.idx}]"
        return argument + jax.tree_util.keystr(tuple(rest))


def as_tuple(option: Any) -> tuple[Any, ...]:
    """Return the items of an option that is None, one number or name, or several."""
    if option is None:
        return ()
    return (option,) if isinstance(option, int | np.integer | str) else tuple(option)
