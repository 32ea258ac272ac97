"""Passing leaves through `jax.jit` that it would refuse, or whose values it would lose.

Such leaves are wrapped in pytree nodes, so the arguments keep their structure, and `in_shardings`
and `donate_argnums` keep their meaning:

    (x, {"mode": "train", "rate": 0.1})  ->  (x, {"mode": Static("train"), "rate": Number(0.1)})
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import numpy as np

from fusedsl.api.libraries import is_module
from fusedsl.api.static_args import snapshot
from fusedsl_primitives import static_arguments

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

NUMBERS = (bool, int, float, complex)
# The types met so far. Each leaf of a call is tested, and asking JAX is slow.
ARRAY_TYPES: set[type] = {np.ndarray, jax.ShapeDtypeStruct}
_OTHER_TYPES: set[type] = {str}


@jax.tree_util.register_static
@dataclass(frozen=True, slots=True)
class Static:
    """A value that is part of the pytree's structure. Two are equal if their keys are."""

    value: Any = field(compare=False)
    key: Any = None
    is_refused: bool = False  # jax.jit would raise for it, so jit's semantics do not bind the call

    @classmethod
    def of(cls, value: Any, is_refused: bool = True) -> "Static":
        return cls(value, snapshot(value), is_refused)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, slots=True)
class Number:
    """A Python number that carries its value along, in case the function turns out to need it."""

    traced: Any  # None if the function is compiled for this value alone
    constant: Static = field(metadata={"static": True})
    position: int = field(metadata={"static": True})  # among the leaves of the call
    may_get_gradient: bool = field(metadata={"static": True})  # the call is under a transformation

    @classmethod
    def of(cls, value: Any, position: int, is_fixed: bool, may_get_gradient: bool) -> "Number":
        bits = 64 if jax.enable_x64.value else 32
        if is_fixed or (isinstance(value, int) and value.bit_length() >= bits):
            return cls(None, Static.of(value, False), position, may_get_gradient)
        return cls(value, Static(value), position, may_get_gradient)


def is_number(leaf: Any) -> bool:
    return isinstance(leaf, NUMBERS) and not isinstance(leaf, np.generic)


def is_array(leaf: Any) -> bool:
    """Tell whether JAX can trace `leaf`. Python numbers do not count."""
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


def leaf_test(has_modules: bool) -> Callable[[Any], bool]:
    """Return the `is_leaf` that keeps wrappers whole, and NNX modules if `nnx.jit` carries them."""
    return (lambda node: is_wrapper(node) or is_module(node)) if has_modules else is_wrapper


def unwrap(tree: Any, is_leaf: Callable[[Any], bool] = is_wrapper) -> Any:
    return jax.tree.map(lambda x: x.value if type(x) is Static else x, tree, is_leaf=is_leaf)


class Parameters(NamedTuple):
    """A function's parameter names, and those that `*_argnums` and `*_argnames` pick."""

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


@dataclass(frozen=True)
class AheadOfTime:
    """A traced, lowered or compiled function of JAX's, which takes and gives unwrapped values."""

    stage: Any
    owner: tuple[Any, ...]
    wrappers: Sequence[Any]  # for each leaf that it was traced for, a wrapper or None
    is_leaf: Callable[[Any], bool]

    def __getattr__(self, name: str) -> Any:
        found = getattr(object.__getattribute__(self, "stage"), name)
        if name not in ("lower", "compile"):
            return found
        return lambda *args, **kwargs: replace(self, stage=found(*args, **kwargs))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        leaves, structure = jax.tree.flatten(((*self.owner, *args), kwargs), self.is_leaf)
        if len(leaves) == len(self.wrappers):  # or else JAX will say how they differ
            leaves = list(map(_wrap_like, self.wrappers, leaves))
        args, kwargs = jax.tree.unflatten(structure, leaves)
        return unwrap(self.stage(*args, **kwargs), self.is_leaf)


def _wrap_like(model: Any, leaf: Any) -> Any:
    if not is_wrapper(model):
        return leaf
    if type(model) is Number and model.traced is not None:
        return replace(model, traced=leaf)
    static = model.constant if type(model) is Number else model
    if Static.of(leaf).key != static.key:
        raise TypeError(f"the function was compiled for {static.value!r}, and got {leaf!r}")
    return model
