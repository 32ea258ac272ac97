"""Keeps XLA from merging a dynamic slice with the dynamic slice that it is taken from.

Before JAX 0.12.1, XLA adds the two starts without clamping either as it should, on any platform
(https://github.com/openxla/xla/issues/49121). A start out of range then reads other elements. XLA
makes such slices itself: of a gather or a scatter with one index, and to cut an array into shards,
where that index is out of range on all devices but one.

    y[i]  ->  barrier(y)[i]
"""

import math
from typing import Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn

from fusedsl_primitives.builtin import builtin_name
from fusedsl_primitives.sites import is_offloaded

_XLA_MERGES_WRONGLY = jax.__version_info__ < (0, 12, 1)


def as_whole_array(x: Any) -> Any:
    """Return `x` unchanged, so that XLA cannot tell whether it is a slice of another array."""
    return lax.optimization_barrier(x) if _XLA_MERGES_WRONGLY else x


def becomes_dynamic_slice(eqn: JaxprEqn) -> bool:
    """Whether XLA may read the first operand of `eqn` through one dynamic slice."""
    name = builtin_name(eqn)
    if is_offloaded(eqn):  # XLA must see such a slice, to move only that from the host
        return False
    if name == "gather" or name.startswith("scatter"):
        return math.prod(getattr(eqn.invars[1].aval, "shape", ())[:-1]) == 1
    return name == "dynamic_slice"
