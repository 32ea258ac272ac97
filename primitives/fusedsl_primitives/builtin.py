"""Telling JAX's own primitives from others of the same name."""

import functools
import sys

from jax.extend.core import JaxprEqn, Primitive

_OWNERS = ("jax._src.", "fusedsl_primitives.")
_FOUND: set[Primitive] = set()


def builtin_name(eqn: JaxprEqn) -> str:
    """The name of its primitive, or "" if that is a user's, whose name says nothing."""
    return name_if_builtin(eqn.primitive)


@functools.cache
def name_if_builtin(primitive: Primitive) -> str:
    if primitive not in _FOUND:  # its module may have been imported since the last look
        modules = [x for name, x in list(sys.modules.items()) if name.startswith(_OWNERS)]
        values = (value for module in modules for value in list(vars(module).values()))
        _FOUND.update(value for value in values if issubclass(type(value), Primitive))
    return primitive.name if primitive in _FOUND else ""
