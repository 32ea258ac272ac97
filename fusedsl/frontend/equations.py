"""Kinds of JAX primitive, as XLA and the rewrites of jaxprs tell them apart."""

import math
from typing import Any

from jax.extend.core import JaxprEqn

from fusedsl.ir.operations import OPERATIONS
from fusedsl_primitives import is_elementwise

SAME_BYTES = frozenset({"copy", "name", "pvary", "reshape", "squeeze", "stop_gradient"})
SLICES = frozenset({"dynamic_slice", "gather", "slice"})
MOVES = SLICES | {"concatenate", "pad", "rev", "split", "stack", "tile", "transpose", "unstack"}
VIEWS = SAME_BYTES | MOVES | {"broadcast_in_dim", "empty", "iota"}
REDUCTIONS = frozenset(f"reduce_{op}" for op in ("and", "max", "min", "or", "prod", "sum", "xor"))
LAPACK_CALLS = frozenset({"cholesky", "triangular_solve"})
# Elementwise, although JAX batches them by rules of their own.
_ELEMENTWISE = frozenset({"add_any", "clamp", "convert_element_type", "select_n"})
_RANDOM_PREFIXES = ("philox", "random_", "raw_bits", "threefry")


def extents(aval: Any) -> list[int]:
    return list(getattr(aval, "shape", ()))


def elements(aval: Any) -> int:
    return math.prod(extents(aval))


def is_arithmetic(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name in _ELEMENTWISE or is_elementwise(eqn.primitive)


def is_elementwise_name(name: str) -> bool:
    """Tell whether the primitive of this name is elementwise, and one that kernels have too."""
    return name in OPERATIONS or name in _ELEMENTWISE or name in ("integer_pow", "square")


def is_fusible_name(name: str) -> bool:
    return name in VIEWS or is_elementwise_name(name)


def is_random(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name.startswith(_RANDOM_PREFIXES)


def is_fusible(eqn: JaxprEqn) -> bool:
    """Tell whether XLA can compute `eqn` element by element, inside the loop of a reader."""
    return eqn.primitive.name in VIEWS or is_arithmetic(eqn)
