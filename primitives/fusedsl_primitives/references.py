"""Keeping `jax.Ref`s out of fusions: they are read before the call and written after it."""

from collections.abc import Callable, Sequence
from typing import Any

from jax._src import core
from jax._src.state import discharge, types
from jax.extend.core import Jaxpr

from fusedsl_primitives.inlining import inline
from fusedsl_primitives.jaxprs import close, keep


def uses_refs(jaxpr: Jaxpr) -> bool:
    makes_refs = any(isinstance(e, core.InternalMutableArrayEffect) for e in jaxpr.effects)
    return makes_refs or any(_ref_inputs(jaxpr))


def call_without_refs(
    call: Callable[[Jaxpr, list[Any]], list[Any]], jaxpr: Jaxpr, operands: Sequence[Any]
) -> list[Any]:
    """Run `jaxpr` by handing `call` an equivalent that takes and returns plain arrays."""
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


def _ref_inputs(jaxpr: Jaxpr) -> list[bool]:
    return [isinstance(var.aval, types.AbstractRef) for var in jaxpr.invars]
