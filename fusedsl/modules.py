"""Flax NNX's modules, which hold state that a function changes. Flax stays optional."""

import sys
from typing import Any

from fusedsl.arguments import is_wrapper


def imported_nnx() -> Any:
    """Return `flax.nnx`, or None if the user has not imported it and so has no modules."""
    return sys.modules.get("flax.nnx")


def is_module(node: Any) -> bool:
    """Tell whether NNX tracks `node` by its identity, as a model, an optimizer or a Variable."""
    return (nnx := imported_nnx()) is not None and isinstance(node, (nnx.Pytree, nnx.Variable))


def is_opaque_with_modules(node: Any) -> bool:
    return is_wrapper(node) or is_module(node)


class Modules:
    """Takes modules into a trace and their changes out of it, as NNX's own transformations do.

    Within `context()`: split outside, merge inside, split inside, merge outside.
    """

    def context(self) -> Any:
        return imported_nnx().update_context(self)

    def split(self, tree: Any) -> Any:
        return imported_nnx().to_tree(tree, ctxtag=self)

    def merge(self, tree: Any, is_inner: bool) -> Any:
        return imported_nnx().from_tree(tree, ctxtag=self, is_inner=is_inner)
