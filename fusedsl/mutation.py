"""Noticing what a traced function does to its arguments, of which it has only copies."""

from collections.abc import Iterable, Iterator, Mapping, MutableSequence
from typing import Any, NamedTuple

import jax

from fusedsl.attributes import attributes_of, contents
from fusedsl.modules import imported_nnx, is_module


class Change(NamedTuple):
    path: Any  # into the arguments
    attribute: str
    owner: Any
    is_returned: bool  # the owner is among the results, or else the new value is

    @property
    def needs_nnx(self) -> bool:
        """Whether it is to be carried out. NNX's functional style returns its Variables instead."""
        if not is_module(self.owner):
            return False
        return not self.is_returned or not isinstance(self.owner, imported_nnx().Variable)


class Watch:
    """The objects among some arguments, as they are before the call. Dicts and lists are none."""

    def __init__(self, arguments: Any, unwatched: Iterable[Any]) -> None:
        self.objects, self.leaves = [], []
        for path, node, owner in _nodes(arguments, set(map(id, unwatched))):
            if jax.tree_util.all_leaves([node]):
                self.leaves.append((path, node, held_tracers(node)))
            elif is_module(node) or not isinstance(node, Mapping | MutableSequence):
                state = attributes_of(node), jax.tree.flatten(node)
                self.objects.append((path, node, owner, *state))

    def changes(self, results: Any) -> Iterator[Change]:
        returned = {id(node) for _, node, _ in _nodes(results, set())}
        for path, node, owner, before, flat in reversed(self.objects):  # the innermost first
            after = attributes_of(node)
            names = [x for x in before | after if before.get(x, self) is not after.get(x, self)]
            # A module's own dicts and lists are its state too.
            if not (names or is_module(node)) or _is_unchanged(node, *flat):
                continue
            for name in names or [None] * (owner is node):
                new = [id(leaf) for leaf in jax.tree.leaves(after.get(name))]  # type: ignore[arg-type]
                is_returned = bool(new) and returned.issuperset(new)
                is_returned |= id(node) in returned or id(owner) in returned
                yield Change(path, f".{name}" if name else "", owner, is_returned)
        for path, leaf, before in self.leaves:  # these are no copies, so a tracer would leak
            for name, tracer in held_tracers(leaf).items():
                if before.get(name) is not tracer:
                    yield Change(path, name, None, False)

    def had(self, tracers: Iterable[Any]) -> bool:
        """Tell whether objects that are no pytrees came in with all of these inside."""
        ids = (id(tracer) for *_, held in self.leaves for tracer in held.values())
        return not (wanted := set(map(id, tracers))) or wanted.issubset(ids)


def held_tracers(leaf: Any) -> dict[str, Any]:
    """Map the paths of the tracers inside an object that is no pytree to those tracers."""
    return {path: x for path, x in contents(leaf) if path and isinstance(x, jax.core.Tracer)}


def _is_unchanged(node: Any, leaves: list[Any], structure: Any) -> bool:
    now = jax.tree.flatten(node)
    return now[1] == structure and list(map(id, now[0])) == list(map(id, leaves))


def _nodes(tree: Any, skipped: set[int]) -> list[tuple[Any, Any, Any]]:
    """List each node with its path, and the outermost module that holds it, or else itself."""
    found: list[tuple[Any, Any, Any]] = []
    owners: dict[Any, Any] = {}

    def visit(path: Any, node: Any) -> bool:
        above = owners.get(path[:-1])
        owners[path] = above if is_module(above) else node
        if id(node) not in skipped:
            found.append((path, node, owners[path]))
        return id(node) in skipped

    jax.tree.flatten_with_path(tree, visit, is_leaf_takes_path=True)
    return found
