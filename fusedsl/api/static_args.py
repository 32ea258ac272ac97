"""Snapshots of an argument that is static by default, such as a plain `self`.

A trace bakes in whatever it reads from such an object, and would go stale when that changes.
"""

import argparse
import collections
import configparser
import enum
import functools
import hashlib
import sys
import types
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

_LIBRARIES = sys.stdlib_module_names | {"fusedsl", "jax", "jaxlib", "numpy"}
_RECORDS = (
    argparse.Namespace,
    types.SimpleNamespace,
    collections.UserDict,
    collections.UserList,
    configparser.RawConfigParser,
)
_FLAX = ("flax.ids", "flax.linen")
_DATA = (int, float, complex, str, tuple, list, dict, set, np.ndarray, np.generic, jax.Array)


@dataclass(frozen=True, slots=True)
class _Identity:
    """Stands for one object, and keeps it alive so that its id is not reused."""

    address: int
    value: Any = field(compare=False)


@functools.lru_cache(maxsize=1024)
def _is_record(kind: type) -> bool:
    """Tell whether instances hold a user's attributes."""
    is_users = _is_user_module(kind.__module__) and not issubclass(kind, type | enum.Enum)
    return is_users or issubclass(kind, _RECORDS)


def _is_user_module(module: str) -> bool:
    return module == "__main__" or module.split(".")[0] not in _LIBRARIES


def attributes_of(value: Any) -> dict[str, Any]:
    """Return the attributes of an object, both those in its `__dict__` and those in slots."""
    slots = {name: getattr(value, name, None) for name in _slots_of(type(value))}  # type: ignore[arg-type]
    return {**getattr(value, "__dict__", {}), **slots}


@functools.lru_cache(maxsize=1024)
def _slots_of(kind: type) -> list[str]:
    members = (item for base in kind.__mro__ for item in vars(base).copy().items())
    return [name for name, member in members if isinstance(member, types.MemberDescriptorType)]


def _shared_settings(value: Any) -> list[tuple[str, Any]]:
    """List the plain data of a user's module, or of the classes of a user's object."""
    holders: list[Any]
    if isinstance(value, types.ModuleType):
        holders = [value] if _is_user_module(value.__name__) else []
    else:
        classes = type(value).__mro__ if _is_record(type(value)) else ()  # type: ignore[arg-type]
        holders = [kind for kind in classes if _is_user_module(kind.__module__)]
    # Another thread may add to a module or a class meanwhile, so a copy is read.
    items = (item for holder in holders for item in vars(holder).copy().items())
    return [(name, x) for name, x in items if name[:1] != "_" and isinstance(x, _DATA)]


def _children(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, types.MethodType):
        return [(".__self__", value.__self__)]
    if isinstance(value, functools.partial):
        return [(".func", value.func), (".args", value.args), (".keywords", value.keywords)]
    named = list(attributes_of(value).items()) if _is_record(type(value)) else []  # type: ignore[arg-type]
    # Flax gives each of its modules a private identity, and equal ones should share a trace.
    named = [(n, x) for n, x in named if n[:1] != "_" or not type(x).__module__.startswith(_FLAX)]
    found = [(f".{name}", child) for name, child in [*named, *_shared_settings(value)]]
    if isinstance(value, dict):
        found += [(f"[{key!r}]", child) for key, child in value.items()]
    elif isinstance(value, list | tuple | set | frozenset | collections.deque):
        found += [(f"[{n}]", child) for n, child in enumerate(value)]
    return found


def walk_contents(
    value: Any, path: str = "", seen: set[int] | None = None
) -> Iterator[tuple[str, Any]]:
    """Yield `value` and everything behind its attributes and items, each with its path."""
    yield path, value
    seen = set() if seen is None else seen
    if type(value) not in (bool, int, float, str) and id(value) not in seen:
        seen.add(id(value))
        for step, child in _children(value):
            yield from walk_contents(child, path + step, seen)


def snapshot(value: Any) -> tuple[tuple[str, Hashable], ...]:
    """Return a record that differs from an earlier one if anything in `value` has changed since."""
    return tuple((path, _key_for(item)) for path, item in walk_contents(value))


def _key_for(value: Any) -> Any:
    if isinstance(value, float | complex | np.generic):  # -0.0 equals 0.0, and NaN not even itself
        return type(value), repr(value)
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype, hashlib.sha256(value.tobytes()).digest()
    if isinstance(value, dict | list | set | tuple | collections.deque):
        return type(value)  # its items follow
    try:
        hash(value)
    except TypeError:
        return _Identity(id(value), value)
    return _Identity(id(value), value) if isinstance(value, jax.Ref) else (type(value), value)


def make_restorer(values: Any) -> Callable[[], None]:
    """Return a function that undoes all later assignments within `values`, at any depth."""
    every = [item for _, item in walk_contents(values)]
    copies = [(x, x.copy()) for x in every if type(x) in (dict, list)]
    records = [(x, attributes_of(x)) for x in every if _is_record(type(x))]  # type: ignore[arg-type]

    def restore() -> None:
        for container, copy in copies:
            if list(map(id, _items(container))) != list(map(id, _items(copy))):
                container.clear()
                (container.update if type(copy) is dict else container.extend)(copy)
        for record, before in records:
            now = attributes_of(record)
            for name in now.keys() - before.keys():
                object.__delattr__(record, name)
            for name, old in before.items():
                if name not in now or now[name] is not old:
                    object.__setattr__(record, name, old)

    return restore


def _items(container: Any) -> list[Any]:
    return [*container, *container.values()] if type(container) is dict else container


def stale_arrays(value: Any) -> list[str]:
    """List the paths of NumPy arrays in `value` of which JAX would take outdated contents.

    JAX narrows a 64-bit array once, and reuses that copy for as long as any trace holds it.
    """
    return [path for path, x in walk_contents(value) if isinstance(x, np.ndarray) and _is_stale(x)]


def _is_stale(array: np.ndarray) -> bool:
    narrow = jax.dtypes.canonicalize_dtype(array.dtype) if array.dtype.kind in "iufc" else None
    if narrow is None or narrow == array.dtype or array.size == 0:
        return False
    traced = jax.make_jaxpr(lambda: array)()
    [seen] = traced.consts or [traced.jaxpr.outvars[0].val]
    with np.errstate(over="ignore"):
        return np.asarray(seen).tobytes() != array.astype(narrow).tobytes()
