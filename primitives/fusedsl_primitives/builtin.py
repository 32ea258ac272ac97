"""Telling JAX's own primitives from others of the same name."""

import functools
import sys

from jax.extend.core import JaxprEqn, Primitive

_OWNERS = ("jax._src.", "fusedsl_primitives.")
_FOUND: set[Primitive] = set()


def builtin_name(eqn: JaxprEqn) -> str:
    """Return the name of the equation's primitive, or "" if a user defined that primitive."""
    return name_if_builtin(eqn.primitive)


@functools.cache
def name_if_builtin(primitive: Primitive) -> str:
    if primitive not in _FOUND:  # its module may have been imported since the last look
        # Only `copy` is atomic. Even `list(x.items())` may collect garbage, and so switch threads.
        modules = [x for name, x in sys.modules.copy().items() if name.startswith(_OWNERS)]
        values = (value for module in modules for value in vars(module).copy().values())
        _FOUND.update(value for value in values if issubclass(type(value), Primitive))
    return primitive.name if primitive in _FOUND else ""
