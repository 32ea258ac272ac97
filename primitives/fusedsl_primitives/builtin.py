"""Telling JAX's own primitives from others of the same name."""

import functools
import sys

from jax.extend.core import Primitive


@functools.cache
def is_builtin(primitive: Primitive) -> bool:
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("jax._src.")]
    return any(value is primitive for module in modules for value in vars(module).values())
