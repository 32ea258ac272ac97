"""Replacing equations of a jaxpr by what functions trace to."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from jax.extend.core import Jaxpr, Var

from fusedsl_primitives.inlining import Inliner
from fusedsl_primitives.jaxprs import Atom, substitute
from fusedsl_primitives.tracing import trace


class Replacement(NamedTuple):
    reads: Sequence[Var]  # defined before the equation
    function: Callable[[Mapping[Var, Any]], Sequence[Any]]  # closes over no array


def with_replaced(jaxpr: Jaxpr, replacements: Mapping[int, Replacement]) -> Jaxpr:
    """Return `jaxpr` with the equations at these positions replaced, and no dead code."""
    inliner = Inliner()
    renamed: dict[Var, Atom] = {}
    for position, eqn in enumerate(jaxpr.eqns):
        if position not in replacements:
            inliner.copy(eqn, renamed)
            continue
        reads, function = replacements[position]
        body = _trace_on(function, list(dict.fromkeys(reads)))
        results = inliner.append(body, substitute(dict.fromkeys(reads), renamed), eqn.source_info)
        renamed.update(zip(eqn.outvars, results, strict=True))
    return inliner.finish(jaxpr.invars, substitute(jaxpr.outvars, renamed), jaxpr.debug_info)[0]


def _trace_on(function: Callable[[Mapping[Var, Any]], Sequence[Any]], reads: list[Var]) -> Jaxpr:
    avals = [var.aval for var in reads]
    return trace(lambda *values: function(dict(zip(reads, values, strict=True))), avals)[0]
