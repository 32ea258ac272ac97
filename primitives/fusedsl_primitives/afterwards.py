"""Finding what in a jaxpr runs Python code, or can fail, only after its trace has ended."""

from collections.abc import Iterator
from typing import Any

from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, jaxprs_in_params

from fusedsl_primitives.builtin import builtin_name
from fusedsl_primitives.jaxprs import open_jaxpr

_CALLBACKS = frozenset({"debug_callback", "io_callback", "pure_callback"})
_RULES = frozenset({"custom_jvp_call", "custom_vjp_call", "custom_vmap_call"})


def count_while_loops(jaxpr: Any) -> int:
    """Count the loops that have no fixed length, and so no gradient."""
    return sum(builtin_name(eqn) == "while" for eqn in _all_equations(jaxpr))


def called_later(jaxpr: Any, with_rules: bool) -> list[Any]:
    """List the parameters that hold callbacks and, if `with_rules`, custom derivative rules."""
    names = _CALLBACKS | _RULES if with_rules else _CALLBACKS
    calls = (eqn for eqn in _all_equations(jaxpr) if builtin_name(eqn) in names)
    return [
        x for eqn in calls for x in eqn.params.values() if not isinstance(x, Jaxpr | ClosedJaxpr)
    ]


def _all_equations(jaxpr: Any) -> Iterator[JaxprEqn]:
    pending = [open_jaxpr(jaxpr)[0]]
    seen = set(pending)
    while pending:
        for eqn in pending.pop().eqns:
            yield eqn
            bodies = set(jaxprs_in_params(eqn.params)) - seen
            seen |= bodies
            pending += bodies
