"""Keeping XLA's CPU compiler from reading an array that it is updating in place.

In `y.at[2:].set(y[:-2] * 2)`, XLA computes the box in the loop that writes it over `y`, unless it
sees that the box reads `y`. A reshape of `y` hides that from it, and the box is then made of
elements that are already overwritten. XLA makes reshapes of its own, and moves them across calls
and out of short loops, so no look at a jaxpr can rule one out.

A fence is a call that XLA cannot look through. It copies nothing. On a GPU there is none, since
XLA gets these updates right there (https://github.com/openxla/xla/issues/49176).

    inside a fusion:      y.at[2:].set(box)      ->  y.at[2:].set(fence(box))
    beside such updates:  fusion(x)              ->  fence(fusion(fence(x)))
"""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import jax
from jax import lax
from jax._src.util import weakref_lru_cache
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Jaxpr, JaxprEqn, Var, jaxprs_in_params

from fusedsl_primitives.builtin import builtin_name
from fusedsl_primitives.jaxprs import interleave, invert, keep, reads_any, variables
from fusedsl_primitives.sites import bind_on_mesh, jaxpr_being_lowered
from fusedsl_primitives.slices import as_whole_array, slices_at_risk


def fence(*values: Any) -> list[Any]:
    """Return `values` unchanged, once all of them are in memory."""
    return lax.platform_dependent(list(values), cpu=_through_a_call, default=list)


def _through_a_call(values: Sequence[Any]) -> Sequence[Any]:
    # XLA 0.10 drops a barrier before it fuses, and any version drops a call that does nothing.
    with set_xla_metadata(inlineable="false"):
        return jax.jit(lax.optimization_barrier)(values)


def _fence_some(values: Sequence[Any], chosen: Sequence[bool]) -> list[Any]:
    fenced = fence(*keep(values, chosen)) if any(chosen) else ()
    return interleave(chosen, fenced, keep(values, invert(chosen)))


def binder_for(jaxpr: Jaxpr) -> Callable[..., list[Any]]:
    """Return `bind_on_mesh` for the equations of `jaxpr`, with XLA's known faults kept out."""
    at_risk = _updates_at_risk(jaxpr)
    slices = slices_at_risk(jaxpr)

    def bind(eqn: JaxprEqn, *operands: Any) -> list[Any]:
        if not slices.isdisjoint(eqn.outvars):
            operands = (as_whole_array(operands[0]), *operands[1:])
        if chosen := eqn.outvars and at_risk.get(eqn.outvars[0]):
            # One at a time, since XLA sets memory aside for each tuple.
            pairs = zip(operands, chosen, strict=True)
            operands = tuple(fence(x)[0] if is_chosen else x for x, is_chosen in pairs)
        return bind_on_mesh(eqn, *operands)

    return bind


def run_between_fences(program: Callable[..., Sequence[Any]], *operands: Any) -> Sequence[Any]:
    """Run a fusion that is being lowered, so that its reshapes cannot meet its caller's updates.

    Those updates are not ours to change. Where the caller has none on an array of the size of an
    operand or a result, there is no fence, and XLA stays free to fuse across the fusion's ends.
    """
    sizes = sizes_updated_by_caller()

    def is_exposed(value: Any) -> bool:
        return _holds_data(value) and (sizes is None or _size(value) in sizes)

    exposed = list(map(is_exposed, operands))
    results = program(*_fence_some(operands, exposed))
    if any(exposed) or any(map(is_exposed, results)):  # a result of any size may be the box
        return _fence_some(results, list(map(_holds_data, results)))
    return results


def sizes_updated_by_caller() -> frozenset[Any] | None:
    """Return all that fences depend on outside the fusion being lowered. None means any size."""
    caller = jaxpr_being_lowered()
    return None if caller is None else _sizes_updated_in(caller)


@weakref_lru_cache
def _sizes_updated_in(jaxpr: Jaxpr) -> frozenset[Any]:
    """Return the sizes of the arrays that risky updates outside any fusion write, at any depth."""
    calls = (eqn for eqn in jaxpr.eqns if builtin_name(eqn) != "fusion")
    bodies = (body for eqn in calls for body in jaxprs_in_params(eqn.params))
    return frozenset(map(_size, _updates_at_risk(jaxpr))).union(*map(_sizes_updated_in, bodies))


def _updates_at_risk(jaxpr: Jaxpr) -> dict[Var, list[bool]]:
    """Map the result of each update to which of its box and indices may read the updated array."""
    # A fill is computed again wherever it is read, so nothing reads its buffer.
    fills = {eqn.outvars[0] for eqn in jaxpr.eqns if _is_fill(eqn)}
    readers_of = cache(partial(_possible_readers, jaxpr))
    at_risk = {}
    for eqn in jaxpr.eqns:
        box = _box_of(eqn)
        # A single element is read before it is written.
        if box is None or _size(box) in (0, 1) or not fills.isdisjoint(variables(eqn.invars[:1])):
            continue
        readers = readers_of(_size(eqn.invars[0]))
        reads = [isinstance(x, Var) and x in readers for x in eqn.invars[1:]]
        if any(reads):
            at_risk[eqn.outvars[0]] = [False, *reads]
    return at_risk


def _possible_readers(jaxpr: Jaxpr, size: Any) -> set[Var]:
    """Return the values that XLA might compute from the buffer of an array of `size` elements.

    XLA merges equal operations, so any array of that size may be that buffer, and it fuses across
    calls, so any input may be computed from it.
    """
    found = {*jaxpr.constvars, *jaxpr.invars}
    for eqn in jaxpr.eqns:
        follows = reads_any(eqn, found)
        found.update(var for var in eqn.outvars if follows or _size(var) == size)
    return found


def _box_of(eqn: JaxprEqn) -> Any | None:
    name = builtin_name(eqn)
    if name == "dynamic_update_slice":
        return eqn.invars[1]
    return eqn.invars[2] if name.startswith("scatter") else None


def _is_fill(eqn: JaxprEqn) -> bool:
    return builtin_name(eqn) == "broadcast_in_dim" and _size(eqn.invars[0]) == 1


def _holds_data(value: Any) -> bool:
    return _size(value) != 0 and getattr(value, "dtype", jax.dtypes.float0) != jax.dtypes.float0


def _size(value: Any) -> Any:
    """Return the number of elements of a variable or a tracer, which may be symbolic."""
    return math.prod(getattr(getattr(value, "aval", value), "shape", ()))
