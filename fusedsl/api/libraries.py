"""What Flax NNX and Equinox expect of a `jit`. Neither is imported here: both are optional."""

import sys
from typing import Any

import jax


def imported_nnx() -> Any:
    """Return `flax.nnx`, or None if the user has not imported it and so has no modules."""
    return sys.modules.get("flax.nnx")


def is_nnx(node: Any, *kinds: str) -> bool:
    nnx = imported_nnx()
    return nnx is not None and isinstance(node, tuple(getattr(nnx, kind) for kind in kinds))


def is_module(node: Any) -> bool:
    """Tell whether NNX tracks `node` by its identity, as a model, an optimizer or a Variable."""
    return is_nnx(node, "Pytree", "Variable")


def modules_in(tree: Any) -> list[Any]:
    """List the outermost modules, but none in an `nnx.State`, which is a plain value."""
    if imported_nnx() is None:
        return []
    leaves = jax.tree.leaves(tree, lambda x: is_module(x) or is_nnx(x, "State"))
    return list(filter(is_module, leaves))


def shares_variables(modules: list[Any]) -> bool:
    """Tell whether a Variable occurs twice, as a tied weight does. A pytree would untie it."""
    found = [x for x in jax.tree.leaves(modules, lambda x: is_nnx(x, "Variable")) if is_module(x)]
    return len(set(map(id, found))) < len(found)


class Modules:
    """Carries NNX modules into a trace and their changes out, as NNX's transformations do.

    Within `context()`: split outside, merge inside, split inside, merge outside.
    """

    def context(self) -> Any:
        return imported_nnx().update_context(self)

    def split(self, tree: Any) -> Any:
        return imported_nnx().to_tree(tree, ctxtag=self)

    def merge(self, tree: Any, is_inner: bool) -> Any:
        return imported_nnx().from_tree(tree, ctxtag=self, is_inner=is_inner)


def equinox_leaves(tree: Any, is_leaf: Any) -> list[Any]:
    """List the leaves inside Equinox's modules, whose filters take any tracer for a weight."""
    if (equinox := sys.modules.get("equinox")) is None:
        return []
    nodes = jax.tree.leaves(tree, lambda node: isinstance(node, equinox.Module))
    return jax.tree.leaves([x for x in nodes if isinstance(x, equinox.Module)], is_leaf)
