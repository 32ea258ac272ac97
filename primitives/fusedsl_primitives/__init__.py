"""The JAX primitive behind `fuse`, and all that depends on JAX's internals or its version."""

from fusedsl_primitives import batching, differentiation  # noqa: F401  (they register rules)
from fusedsl_primitives.inlining import called_jaxpr, flatten
from fusedsl_primitives.jaxprs import bind, open_jaxpr, replay, variables
from fusedsl_primitives.locations import caller_location, hide_from_tracebacks, user_location
from fusedsl_primitives.primitive import Compiler, call_fused, fusion_p, jaxpr_to_compile
from fusedsl_primitives.queries import default_platform, fusions_in, is_elementwise
from fusedsl_primitives.tracing import transparent_jit

__all__ = [
    "Compiler",
    "bind",
    "call_fused",
    "called_jaxpr",
    "caller_location",
    "default_platform",
    "flatten",
    "fusion_p",
    "fusions_in",
    "hide_from_tracebacks",
    "is_elementwise",
    "jaxpr_to_compile",
    "open_jaxpr",
    "replay",
    "transparent_jit",
    "user_location",
    "variables",
]
