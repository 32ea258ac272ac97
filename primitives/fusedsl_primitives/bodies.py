"""The bodies of loops and branches as flat jaxprs, for a compiler that takes them whole."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from jax._src.util import weakref_lru_cache
from jax.extend.core import Jaxpr, JaxprEqn

from fusedsl_primitives.builtin import builtin_name
from fusedsl_primitives.inlining import flatten_to_operands
from fusedsl_primitives.jaxprs import open_jaxpr
from fusedsl_primitives.primitive import fusion_p, jaxpr_to_compile

_BODIES = {"scan": ("jaxpr",), "while": ("cond_jaxpr", "body_jaxpr")}


class FlatBody(NamedTuple):
    jaxpr: Jaxpr
    constants: list[Any]  # the values of its leading inputs


def flat_bodies(eqn: JaxprEqn) -> list[FlatBody]:
    """Return the `bodies_of` a loop or a branch, without calls."""
    return list(map(_flatten_body, bodies_of(eqn)))


def bodies_of(eqn: JaxprEqn) -> list[Any]:
    """Return a scan's body, a while loop's condition and body, or a cond's branches.

    Of branches that are for some platforms each, only that for kernels is returned, if any is.
    """
    if (name := builtin_name(eqn)) != "cond":
        return [eqn.params[key] for key in _BODIES.get(name, ())]
    branches = eqn.params["branches"]
    if platforms := eqn.params.get("branches_platforms"):
        branches = [] if (number := branch_for_kernels(platforms)) is None else [branches[number]]
    return list(branches)


def branch_for_kernels(platforms: Sequence[Collection[str] | None]) -> int | None:
    """Return the branch of a `platform_dependent` that every platform with kernels takes.

    A body is imported once for all of them. None stands for the default among `platforms`.
    """
    cpu, cuda = (
        next((n for n, own in enumerate(platforms) if own is None or name in own), None)
        for name in ("cpu", "cuda")
    )
    return cpu if cpu == cuda else None


@weakref_lru_cache
def _flatten_body(body: Any) -> FlatBody:
    """Flatten a body as its own fusion would be, if it were compiled alone."""
    for eqn in open_jaxpr(body)[0].eqns:
        if eqn.primitive is fusion_p:
            return FlatBody(*jaxpr_to_compile(body, eqn.params["compiler"]))
    return FlatBody(*flatten_to_operands(body))
