"""`fuse`, and all that lies between a call of a fused function and its jaxpr."""

from fusedsl_primitives import hide_from_tracebacks

hide_from_tracebacks(__path__[0])
