"""The contents of a static argument that is hashed by identity, such as a plain `self`.

A trace bakes in whatever it reads from such an object, and would go stale when that changes.
"""

import argparse
import functools
import sys
import types
from collections.abc import Hashable, Iterator
from typing import Any

_LIBRARIES = sys.stdlib_module_names | {"jax", "jaxlib", "numpy"}
_NAMESPACES = (argparse.Namespace, types.SimpleNamespace)


class _Same:
    """Equal only for the very same object, which it keeps alive so that its id is not reused."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


@functools.lru_cache(maxsize=1024)
def is_mutable_record(kind: type) -> bool:
    """Whether instances hold a user's attributes that their hash does not cover."""
    if issubclass(kind, _NAMESPACES):
        return True
    is_users = kind.__module__ == "__main__" or kind.__module__.split(".")[0] not in _LIBRARIES
    return is_users and kind.__hash__ in (object.__hash__, None) and not issubclass(kind, type)


def contents(value: Any, path: str = "", seen: set[int] | None = None) -> Iterator[tuple[str, Any]]:
    """The leaves behind attributes, lists and dicts, each with the path that a user would write."""
    seen = set() if seen is None else seen
    if isinstance(value, dict):
        children = [(f"[{key!r}]", child) for key, child in value.items()]
    elif isinstance(value, list | tuple):
        children = [(f"[{n}]", child) for n, child in enumerate(value)]
    elif is_mutable_record(type(value)):  # type: ignore[arg-type]
        children = [(f".{name}", child) for name, child in getattr(value, "__dict__", {}).items()]
    else:
        children = []
    if not children or id(value) in seen:
        yield path, value
        return
    seen.add(id(value))
    for step, child in children:
        yield from contents(child, path + step, seen)


def snapshot(value: Any) -> tuple[tuple[str, Hashable], ...]:
    """Differs from an earlier one if anything in `value` has been assigned since."""
    return tuple(
        (path, repr(leaf) if type(leaf) in (bool, int, float, str) else _Same(leaf))
        for path, leaf in contents(value)
    )
