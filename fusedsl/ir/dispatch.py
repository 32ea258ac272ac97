"""Calling one method for each kind of node, as `ast.NodeVisitor` does."""

from typing import Any

from fusedsl.errors import FusionError


class Visitor:
    """Calls `visit_<Class>`, for a node's class or the nearest base that has one, or ignores it."""

    def visit(self, node: Any, *arguments: Any) -> Any:
        for kind in type(node).__mro__:
            if handler := getattr(self, f"visit_{kind.__name__}", None):
                return handler(node, *arguments)
        return self.unhandled(node)

    def unhandled(self, node: Any) -> Any:
        return None


class StrictVisitor(Visitor):
    """A Visitor that must have a handler for every node that it meets."""

    def unhandled(self, node: Any) -> Any:
        raise FusionError(f"{type(self).__name__} has no visit_{type(node).__name__} for {node}")
