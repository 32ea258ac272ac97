"""The bodies of loops and branches as flat jaxprs, for a compiler that takes them whole."""

from typing import Any, NamedTuple

import jax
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
    """Return a scan's body, a while loop's condition and body, or a cond's branches.

    Of branches that are for one platform each, only this platform's is returned.
    """
    if (name := builtin_name(eqn)) != "cond":
        return [_flatten_body(eqn.params[key]) for key in _BODIES.get(name, ())]
    branches, here = eqn.params["branches"], jax.default_backend().replace("gpu", "cuda")
    if platforms := eqn.params.get("branches_platforms"):
        pairs = zip(branches, platforms, strict=True)
        branches = [branch for branch, own in pairs if own is None or here in own][:1]
    return list(map(_flatten_body, branches))


@weakref_lru_cache
def _flatten_body(body: Any) -> FlatBody:
    """Flatten a body as its own fusion would be, if it were compiled alone."""
    for eqn in open_jaxpr(body)[0].eqns:
        if eqn.primitive is fusion_p:
            return FlatBody(*jaxpr_to_compile(body, eqn.params["compiler"]))
    return FlatBody(*flatten_to_operands(body))
