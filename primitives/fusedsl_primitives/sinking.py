"""Sinking masks and fills into the loops that read them, so that they are never materialized.

To differentiate a scan, JAX hoists loop invariants out of it, such as attention's mask:

    mask = iota >= iota.T
    scan(lambda x: where(mask, x, 0))    ->    scan(lambda x: where(iota >= iota.T, x, 0))

Only exact operations move, so a value that is made in several places has the same bits in all.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, Var
from jax.extend.source_info_util import new_source_info

from fusedsl_primitives.builtin import builtin_name
from fusedsl_primitives.inlining import Inliner
from fusedsl_primitives.jaxprs import Atom, assemble, bytes_of, substitute, variables
from fusedsl_primitives.primitive import Compiler, without_fusion
from fusedsl_primitives.queries import is_elementwise
from fusedsl_primitives.unrolling import carries_of, scan_like

LEAST_ELEMENTS = 2**16  # A smaller array stays in cache.
LEAST_GROWTH = 16  # how many times larger it must be than each array that it is made from
MOST_EQUATIONS = 32

_EXACT = frozenset({"broadcast_in_dim", "iota", "reshape", "select_n", "squeeze", "transpose"})
_EXACT_AND_CHEAP_ON_INTEGERS = frozenset(
    {"add", "and", "convert_element_type", "eq", "ge", "gt", "le", "lt", "ne", "not", "or", "sub"}
)


def sink_masks(jaxpr: Jaxpr, compiler: Compiler) -> list[JaxprEqn]:
    """Return the equations of `jaxpr`, each at its old position. Some may now be dead."""
    producers = {eqn.outvars[0]: n for n, eqn in enumerate(jaxpr.eqns) if _is_exact(eqn)}

    def sink_into(eqn: JaxprEqn) -> JaxprEqn:
        if builtin_name(eqn) != "scan" or eqn.effects:
            return eqn
        constants = enumerate(eqn.invars[: carries_of(eqn).start])
        recipes = {
            n: found
            for n, x in constants
            if (found := _defining_equations(x, jaxpr.eqns, producers))
        }
        if not recipes:
            return eqn
        body = without_fusion(eqn.params["jaxpr"], compiler)
        moved = {n: found for n, found in recipes.items() if _is_read_elementwise(body, n)}
        eqns = [jaxpr.eqns[position] for position in sorted(set().union(*moved.values()))]
        return _with_prologue(eqn, body, eqns) if eqns else eqn

    return list(map(sink_into, jaxpr.eqns))


def _is_exact(eqn: JaxprEqn) -> bool:
    if (name := builtin_name(eqn)) not in _EXACT_AND_CHEAP_ON_INTEGERS:
        return name in _EXACT
    return not any(jnp.issubdtype(x.aval.dtype, jnp.inexact) for x in eqn.invars)  # type: ignore[attr-defined]


def _elements(atom: Any) -> int:
    return math.prod(atom.aval.shape) if bytes_of(atom.aval) else 0


def _defining_equations(
    array: Atom, eqns: Sequence[JaxprEqn], producers: Mapping[Var, int]
) -> set[int]:
    """Find the few equations that make a large `array` from much smaller ones, or none."""
    size, found, pending = _elements(array), set[int](), [array]
    while pending and size >= LEAST_ELEMENTS:
        value = pending.pop()
        if not isinstance(value, Var):
            continue
        if value in producers and producers[value] not in found:
            found.add(producers[value])
            pending += eqns[producers[value]].invars
        is_large_source = value not in producers and _elements(value) * LEAST_GROWTH > size
        if is_large_source or len(found) > MOST_EQUATIONS:
            return set()
    return found


def _is_read_elementwise(body: Jaxpr, position: int) -> bool:
    """Tell whether only elementwise operations read an input. A matmul would need it stored."""
    array = body.invars[position]
    readers = [eqn for eqn in body.eqns if array in variables(eqn.invars)]
    return array not in variables(body.outvars) and all(
        builtin_name(eqn) == "select_n" or is_elementwise(eqn.primitive) for eqn in readers
    )


def _with_prologue(scan: JaxprEqn, body: Jaxpr, eqns: Sequence[JaxprEqn]) -> JaxprEqn:
    """Return `scan` with `eqns` before its `body`, in place of the constants that they make."""
    made, carried = {var for eqn in eqns for var in eqn.outvars}, carries_of(scan)
    read = [*(x for eqn in eqns for x in eqn.invars), *scan.invars[: carried.start]]
    constants = [var for var in dict.fromkeys(variables(read)) if var not in made]
    inliner, renamed = Inliner(calls=()), dict[Var, Atom]()
    inputs = [Var(var.aval) for var in (*constants, *body.invars[carried.start :])]
    renamed.update(zip(constants, inputs, strict=False))
    for eqn in eqns:
        inliner.copy(eqn, renamed)
    given = [*substitute(scan.invars[: carried.start], renamed), *inputs[len(constants) :]]
    outputs = inliner.append(body, given, new_source_info())
    longer = assemble(inputs, inliner.eqns, outputs, body.debug_info)
    operands = [*constants, *scan.invars[carried.start :]]
    carries = range(len(constants), len(constants) + len(carried))
    return scan_like(scan, longer, operands, carries, scan.outvars)
