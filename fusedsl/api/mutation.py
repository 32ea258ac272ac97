"""Detecting changes that a traced function makes to its arguments.

The function has only copies of pytrees, so `layer.count += 1` is lost unless it returns `layer`.
"""

from collections.abc import Iterable, Iterator, Mapping, MutableSequence
from typing import Any, NamedTuple

import jax

from fusedsl.api.libraries import is_module, is_nnx
from fusedsl.api.static_args import attributes_of, walk_contents

_GONE = object()


class Change(NamedTuple):
    path: Any  # into the arguments
    attribute: str
    is_of_module: bool
    is_returned: bool  # the object is among the results, or its new value is


class MutationWatch:
    """Remembers the objects among some arguments before a call. Dicts and lists do not count."""

    def __init__(self, arguments: Any, unwatched: Iterable[Any]) -> None:
        self.objects, self.leaves = [], []
        for path, node in _nodes(arguments, set(map(id, unwatched))):
            if jax.tree_util.all_leaves([node]):
                self.leaves.append((path, node, tracers_inside(node)))
            elif is_module(node) or not isinstance(node, Mapping | MutableSequence):
                self.objects.append((path, node, attributes_of(node), jax.tree.flatten(node)))

    def changes(self, results: Any) -> Iterator[Change]:
        returned = {id(node) for _, node in _nodes(results, set(), with_states=True)}
        for path, node, before, flat in reversed(self.objects):  # the innermost first
            after = attributes_of(node)
            names = [x for x in before | after if before.get(x, _GONE) is not after.get(x, _GONE)]
            # A module's own dicts and lists are its state too.
            if not (names or is_module(node)) or _is_unchanged(node, *flat):
                continue
            for name in names or [""]:
                new = [id(leaf) for leaf in jax.tree.leaves(after.get(name))]
                is_returned = id(node) in returned or (bool(new) and returned.issuperset(new))
                yield Change(path, name and f".{name}", is_module(node), is_returned)
        for path, leaf, inside in self.leaves:  # these are no copies, so a tracer would leak
            for name, tracer in tracers_inside(leaf).items():
                if inside.get(name) is not tracer:
                    yield Change(path, name, False, False)

    def came_in_with(self, tracers: Iterable[Any]) -> bool:
        """Tell whether objects that are no pytrees came in with all of these inside."""
        known = (id(tracer) for _, _, inside in self.leaves for tracer in inside.values())
        wanted = set(map(id, tracers))
        return not wanted or wanted.issubset(known)


def tracers_inside(leaf: Any) -> dict[str, Any]:
    """Map the paths of the tracers inside an object that is no pytree to those tracers."""
    return {path: x for path, x in walk_contents(leaf) if path and isinstance(x, jax.core.Tracer)}


def _is_unchanged(node: Any, leaves: list[Any], structure: Any) -> bool:
    try:
        now = jax.tree.flatten(node)
    except ValueError:  # it was used up on purpose, as Equinox's State is by `set`
        return True
    return now[1] == structure and list(map(id, now[0])) == list(map(id, leaves))


def _nodes(tree: Any, skipped: set[int], with_states: bool = False) -> list[tuple[Any, Any]]:
    """List each node with its path. An `nnx.State` is left out, unless `with_states` is set."""
    found: list[tuple[Any, Any]] = []

    def visit(path: Any, node: Any) -> bool:
        if id(node) in skipped or (not with_states and is_nnx(node, "State")):
            return True
        found.append((path, node))
        return False

    jax.tree.flatten_with_path(tree, visit, is_leaf_takes_path=True)
    return found
