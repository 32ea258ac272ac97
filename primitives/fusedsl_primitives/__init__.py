"""The JAX primitive behind `fuse`, and all that depends on JAX's internals or its version."""

from fusedsl_primitives.inlining import flatten
from fusedsl_primitives.jaxprs import bind, open_jaxpr
from fusedsl_primitives.locations import caller_location, user_location

__all__ = ["bind", "caller_location", "flatten", "open_jaxpr", "user_location"]
