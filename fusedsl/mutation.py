"""Noticing what a traced function does to its arguments, of which it has only copies."""

from collections.abc import Iterable, Iterator, Mapping, MutableSequence
from typing import Any, NamedTuple

import jax

from fusedsl.attributes import attributes_of, contents
from fusedsl.libraries import is_module, is_nnx


class Change(NamedTuple):
    path: Any  # into the arguments
    attribute: str
    is_of_module: bool
    is_returned: bool  # the object is among the results, or its new value is


class Watch:
    """The objects among some arguments, as they are before the call. Dicts and lists are none."""

    def __init__(self, arguments: Any, unwatched: Iterable[Any]) -> None:
        self.objects, self.leaves = [], []
        for path, node in _nodes(arguments, set(map(id, unwatched))):
            if jax.tree_util.all_leaves([node]):
                self.leaves.append((path, node, held_tracers(node)))
            elif is_module(node) or not isinstance(node, Mapping | MutableSequence):
                self.objects.append((path, node, attributes_of(node), jax.tree.flatten(node)))

    def changes(self, results: Any) -> Iterator[Change]:
        returned = {id(node) for _, node in _nodes(results, set(), is_whole=True)}
        for path, node, before, flat in reversed(self.objects):  # the innermost first
            after = attributes_of(node)
            names = [x for x in before | after if before.get(x, self) is not after.get(x, self)]
            # A module's own dicts and lists are its state too.
            if not (names or is_module(node)) or _is_unchanged(node, *flat):
                continue
            for name in names or [""]:
                new = [id(leaf) for leaf in jax.tree.leaves(after.get(name))]
                is_returned = id(node) in returned or (bool(new) and returned.issuperset(new))
                yield Change(path, name and f".{name}", is_module(node), is_returned)
        for path, leaf, held in self.leaves:  # these are no copies, so a tracer would leak
            for name, tracer in held_tracers(leaf).items():
                if held.get(name) is not tracer:
                    yield Change(path, name, False, False)

    def had(self, tracers: Iterable[Any]) -> bool:
        """Tell whether objects that are no pytrees came in with all of these inside."""
        ids = (id(tracer) for *_, held in self.leaves for tracer in held.values())
        return not (wanted := set(map(id, tracers))) or wanted.issubset(ids)


def held_tracers(leaf: Any) -> dict[str, Any]:
    """Map the paths of the tracers inside an object that is no pytree to those tracers."""
    return {path: x for path, x in contents(leaf) if path and isinstance(x, jax.core.Tracer)}


def _is_unchanged(node: Any, leaves: list[Any], structure: Any) -> bool:
    try:
        now = jax.tree.flatten(node)
    except ValueError:  # it was used up on purpose, as Equinox's State is by `set`
        return True
    return now[1] == structure and list(map(id, now[0])) == list(map(id, leaves))


def _nodes(tree: Any, skipped: set[int], is_whole: bool = False) -> list[tuple[Any, Any]]:
    """List each node with its path. Unless `is_whole`, an `nnx.State` is left out, like a dict."""
    found: list[tuple[Any, Any]] = []

    def visit(path: Any, node: Any) -> bool:
        is_skipped = id(node) in skipped or (not is_whole and is_nnx(node, "State"))
        found.extend([] if is_skipped else [(path, node)])
        return is_skipped

    jax.tree.flatten_with_path(tree, visit, is_leaf_takes_path=True)
    return found
