"""Loops, branches and the like stay JAX's, and each of their bodies becomes a fusion."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax._src import config
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var, jaxprs_in_params

from fusedsl_primitives.builtin import builtin_name
from fusedsl_primitives.jaxprs import assemble, open_jaxpr

# For each primitive: the parameters that hold bodies, and what to call those.
_BODIES = {
    "composite": {"jaxpr": "composite", "call_jaxpr": "composite"},  # by the version of JAX
    "cond": {"branches": "branch"},
    "custom_linear_solve": {"jaxprs": "solver"},
    "jit": {"jaxpr": "call"},  # only one that sets shardings is not inlined
    "scan": {"jaxpr": "body"},
    "shard_map": {"jaxpr": "shard"},
    "while": {"cond_jaxpr": "condition", "body_jaxpr": "body"},
    "xla_metadata_call": {"jaxpr": "call"},
}
# These may run on another processor. Their fusions get no kernels, and only avoid XLA's faults.
_OFFLOADED_BODIES = {"compute_on": {"jaxpr": "offloaded"}}
SECOND_RUN = "fusedsl_second_run"  # a scope in the name stack: see `speculation`

# These allocate, order, place or exchange values, and compute nothing that a kernel could.
_PLUMBING = frozenset(
    {
        "all_gather",
        "all_gather_invariant",
        "all_gather_reduced",
        "all_to_all",
        "axis_index",
        "debug_callback",
        "debug_print",
        "device_put",
        "empty",
        "empty2",
        "layout_constraint",
        "optimization_barrier",
        "pbroadcast",
        "platform_index",
        "pmax",
        "pmin",
        "ppermute",
        "psum",
        "psum_invariant",
        "reduce_scatter",
        "reshard",
        "sharding_constraint",
    }
)


def is_structural(eqn: JaxprEqn) -> bool:
    """Tell whether `eqn` is JAX's by nature or has kernels of its own, and so is no fallback."""
    if builtin_name(eqn) not in _PLUMBING:
        return has_bodies(eqn)
    # `vmap` turns a collective into a reduction over numbered axes.
    return not any(isinstance(axis, int) for axis in eqn.params.get("axes", ()))


def has_bodies(eqn: JaxprEqn) -> bool:
    """Tell whether `eqn` is a loop, a branch or a call whose bodies get kernels of their own."""
    return builtin_name(eqn) in (*_BODIES, "fusion")


def is_second_run(eqn: JaxprEqn) -> bool:
    """Tell whether `eqn` is the branch that repeats a loop which turned out to need a callback."""
    return any(scope.name == SECOND_RUN for scope in eqn.source_info.name_stack.stack)


def keeps_kernels_out(eqn: JaxprEqn) -> bool:
    """Tell whether the bodies of `eqn` get no kernels, as they run elsewhere or hardly ever."""
    return builtin_name(eqn) in _OFFLOADED_BODIES or is_second_run(eqn)


def unfused_within(eqn: JaxprEqn) -> list[JaxprEqn]:
    """List the equations in the bodies of `eqn`, at any depth, that compute and are in no fusion.

    It reads the bodies as they are, and so does not rely on `map_bodies` having reached them all.
    """
    found = []
    bodies = () if builtin_name(eqn) == "fusion" else jaxprs_in_params(eqn.params)
    for inner in (x for body in bodies for x in body.eqns):
        if is_structural(inner):
            found += unfused_within(inner)
        elif not _is_branch_number(inner):
            found.append(inner)
    return found


def _is_branch_number(eqn: JaxprEqn) -> bool:
    """Tell whether `eqn` is the conversion of a predicate that every `lax.cond` makes."""
    if builtin_name(eqn) != "convert_element_type":
        return False
    predicate: Any = eqn.invars[0].aval
    return (predicate.shape, predicate.dtype) == ((), bool)


def defining_constants(outvars: Sequence[Var], values: Sequence[Any], body: Jaxpr) -> JaxprEqn:
    """Make a call without equations that gives `values`, for a place in `body`.

    Some bodies cannot have constants of their own, but any may call a `jit` that has.
    """
    with jax.disable_jit(False), config.eager_constant_folding(False):
        [call] = jax.make_jaxpr(jax.jit(lambda: [0] * len(values)))().eqns
    held = [Var(var.aval) for var in outvars]
    closed = ClosedJaxpr(assemble([], [], held, body.debug_info, held), values)
    params = {**call.params, "jaxpr": closed, "name": "constants"}
    return call.replace(outvars=list(outvars), params=params, ctx=body.eqns[0].ctx)


def has_control_flow(jaxpr: Jaxpr) -> bool:
    return any(
        builtin_name(eqn) in _BODIES or any(map(has_control_flow, jaxprs_in_params(eqn.params)))
        for eqn in jaxpr.eqns
    )


def map_bodies(eqn: JaxprEqn, change: Callable[[Jaxpr, str], Jaxpr]) -> JaxprEqn:
    """Return `eqn` with `change(body, role)` for each body. The variables must stay the same."""

    def map_parameter(held: Any, role: str) -> Any:
        if isinstance(held, tuple):
            parts = [map_parameter(part, role) for part in held]
            return type(held)(*parts) if hasattr(held, "_fields") else tuple(parts)
        if held is None:
            return None
        opened, _ = open_jaxpr(held)
        return change(held, role) if opened is held else held.replace(jaxpr=change(opened, role))

    name = builtin_name(eqn)
    roles = _BODIES.get(name) or _OFFLOADED_BODIES.get(name, {})
    bodies = {
        key: map_parameter(held, roles[key]) for key, held in eqn.params.items() if key in roles
    }
    return eqn.replace(params={**eqn.params, **bodies}) if bodies else eqn
