"""Keeping XLA from merging a dynamic slice with the dynamic slice that it is taken from.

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
from jax.extend.core import Jaxpr, JaxprEqn, Var, jaxprs_in_params

from fusedsl_primitives.builtin import builtin_name
from fusedsl_primitives.jaxprs import variables
from fusedsl_primitives.sites import is_offloaded

_XLA_MERGES_WRONGLY = jax.__version_info__ < (0, 12, 1)


def as_whole_array(x: Any) -> Any:
    """Return `x` unchanged, so that XLA cannot tell whether it is a slice of another array."""
    return lax.optimization_barrier(x) if _XLA_MERGES_WRONGLY else x


def slices_at_risk(jaxpr: Jaxpr) -> set[Var]:
    """Return the results of the equations whose first operand needs `as_whole_array`.

    What is larger than all that it is made from is no slice. Behind a barrier, a loop that reads
    one row of such a broadcast would store all of it.
    """
    slices, at_risk = {*jaxpr.constvars, *jaxpr.invars}, set()
    for eqn in jaxpr.eqns:
        name, sources = builtin_name(eqn), slices.intersection(variables(eqn.invars))
        reads_a_slice = not sources.isdisjoint(variables(eqn.invars[:1]))
        if _becomes_dynamic_slice(eqn) and (reads_a_slice or name.startswith("scatter")):
            at_risk.add(eqn.outvars[0])
        may_slice = name in ("dynamic_slice", "gather") or any(jaxprs_in_params(eqn.params))
        slices.update(x for x in eqn.outvars if may_slice or any(_fits(x, y) for y in sources))
    return at_risk


def _becomes_dynamic_slice(eqn: JaxprEqn) -> bool:
    """Tell whether XLA may read the first operand of `eqn` through one dynamic slice."""
    name = builtin_name(eqn)
    if is_offloaded(eqn):  # XLA must see such a slice, to move only that from the host
        return False
    if name == "gather" or name.startswith("scatter"):
        return math.prod(getattr(eqn.invars[1].aval, "shape", ())[:-1]) == 1
    return name == "dynamic_slice"


def _fits(part: Var, whole: Var) -> bool:
    """Tell whether `part` may be no larger than `whole`, as any array of symbolic size may."""
    sizes = [getattr(var.aval, "size", 0) for var in (part, whole)]
    return not all(isinstance(size, int) for size in sizes) or sizes[0] <= sizes[1]
