"""Keeping `jax.Ref`s out of fusions: they are read before the call and written after it."""

from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from typing import Any

import jax
from jax._src import core
from jax._src.state import discharge, types
from jax.extend.core import Jaxpr, JaxprEqn, Var, jaxprs_in_params

from fusedsl_primitives.builtin import builtin_name
from fusedsl_primitives.inlining import inline
from fusedsl_primitives.jaxprs import assemble, bind, close, keep, variables

Call = Callable[[Jaxpr, list[Any]], list[Any]]
Leave = Callable[[JaxprEqn], None]  # is told of an equation that runs outside any fusion

# A scope in the name stack, which is passed on to all that transformations make of an equation.
_OUTSIDE_FUSIONS = "fusedsl_beside_refs"
_READS_AND_WRITES = frozenset({"empty_ref", "free_ref", "freeze", "get", "new_ref", "swap"})


def uses_refs(jaxpr: Jaxpr) -> bool:
    makes_refs = any(isinstance(e, core.InternalMutableArrayEffect) for e in jaxpr.effects)
    return makes_refs or any(_ref_inputs(jaxpr))


def left_beside_refs(jaxpr: Jaxpr) -> list[JaxprEqn]:
    """List the equations of fused functions that run outside any fusion because of a Ref."""
    found = []
    for eqn in jaxpr.eqns:
        if any(scope.name == _OUTSIDE_FUSIONS for scope in eqn.source_info.name_stack.stack):
            found.append(eqn)
        elif builtin_name(eqn) != "fusion":
            found += [x for body in jaxprs_in_params(eqn.params) for x in left_beside_refs(body)]
    return found


def call_without_refs(call: Call, leave: Leave, jaxpr: Jaxpr, operands: Sequence[Any]) -> list[Any]:
    """Run `jaxpr` by handing `call` an equivalent that takes and returns plain arrays."""
    if _hands_a_ref_to_a_rule(jaxpr):
        return _call_between_refs(call, leave, jaxpr, operands)
    is_ref = _ref_inputs(jaxpr)
    pure, consts = inline(discharge.discharge_state(close(jaxpr), lower=False))
    values = [x[...] if ref else x for x, ref in zip(operands, is_ref, strict=True)]
    results = call(pure, [*consts, *values])

    count = len(jaxpr.outvars)
    writes = (types.WriteEffect, types.AccumEffect)
    written = {effect.input for effect in jaxpr.effects if isinstance(effect, writes)}
    refs = keep(zip(jaxpr.invars, operands, strict=True), is_ref)
    for (var, ref), final in zip(refs, results[count:], strict=True):
        if var in written:
            ref[...] = final
    return results[:count]


def _hands_a_ref_to_a_rule(jaxpr: Jaxpr) -> bool:
    """Tell whether a `custom_vjp` takes a Ref.

    Its backward rule may write to the Ref long after the call, and discharging would drop the rule.
    """
    return any(
        (builtin_name(eqn) == "custom_vjp_call" and _touches_a_ref(eqn))
        or any(map(_hands_a_ref_to_a_rule, jaxprs_in_params(eqn.params)))
        for eqn in jaxpr.eqns
    )


def _call_between_refs(
    call: Call, leave: Leave, jaxpr: Jaxpr, operands: Sequence[Any]
) -> list[Any]:
    """Let JAX run the equations on Refs, and hand each stretch of the others to `call`."""
    values = dict(zip(jaxpr.invars, operands, strict=True))

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [values[atom] if isinstance(atom, Var) else atom.val for atom in atoms]

    for is_on_refs, group in groupby(jaxpr.eqns, _touches_a_ref):
        eqns = list(group)
        if is_on_refs:
            for eqn in eqns:
                results = _bind_unfused(eqn, leave, read(eqn.invars))
                values.update(zip(eqn.outvars, results, strict=True))
            continue
        inputs = [var for var in _read_by(eqns) if var in values]
        inside = set(eqns)
        needed = {*_read_by(e for e in jaxpr.eqns if e not in inside), *variables(jaxpr.outvars)}
        outputs = [var for eqn in eqns for var in eqn.outvars if var in needed]
        stretch = assemble(inputs, eqns, outputs, jaxpr.debug_info)
        values.update(zip(outputs, call(stretch, read(inputs)), strict=True))
    return read(jaxpr.outvars)


def _bind_unfused(eqn: JaxprEqn, leave: Leave, operands: Sequence[Any]) -> list[Any]:
    if builtin_name(eqn) in _READS_AND_WRITES:
        return bind(eqn, *operands)
    leave(eqn)
    with jax.named_scope(_OUTSIDE_FUSIONS):
        return bind(eqn, *operands)


def _read_by(eqns: Iterable[JaxprEqn]) -> list[Var]:
    return list(dict.fromkeys(var for eqn in eqns for var in variables(eqn.invars)))


def _touches_a_ref(eqn: JaxprEqn) -> bool:
    return any(map(_is_ref, (*eqn.invars, *eqn.outvars)))


def _ref_inputs(jaxpr: Jaxpr) -> list[bool]:
    return list(map(_is_ref, jaxpr.invars))


def _is_ref(atom: Any) -> bool:
    return isinstance(atom.aval, types.AbstractRef)
