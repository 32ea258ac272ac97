"""The JVP of a jaxpr, put together from the JVPs of its equations.

Tracing through JAX's rules is slow, and a model repeats a few kinds of equation thousands of times.
So each kind is traced once, and copied. Here the rule for `sin` is traced for the first line alone:

    b = sin a    ->    b = sin a;  db = da * cos a
    c = sin b          c = sin b;  dc = db * cos b
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
from jax._src import core, util
from jax._src.interpreters import ad
from jax.extend.core import Jaxpr, JaxprEqn, Var, jaxprs_in_params
from jax.extend.source_info_util import SourceInfo, new_source_info

from fusedsl_primitives.cse import literal_identity
from fusedsl_primitives.inlining import Inliner
from fusedsl_primitives.jaxprs import (
    Atom,
    interleave,
    invert,
    keep,
    replay,
    substitute,
    variables,
)
from fusedsl_primitives.recurrences import bind_to_differentiate
from fusedsl_primitives.tracing import trace

# It is called as `jax.jvp` is, and returns the results, their tangents and the auxiliary data.
Method = Callable[[Callable[..., Any], list[Any], list[Any]], tuple[Any, ...]]
TangentTypes = tuple[Any, ...]  # one for each input, and None where the tangent is zero


class Jvp(NamedTuple):
    jaxpr: Jaxpr  # (constants, primals, nonzero tangents) -> (results, nonzero tangents)
    consts: list[Any]
    nonzero: list[bool]  # for each result

    def input_mask(self, active: Sequence[bool]) -> list[bool]:
        """Tell for each input of the jaxpr whether it is a tangent."""
        return [False] * (len(self.consts) + len(active)) + [True] * sum(active)


def by_jvp(fn: Callable[..., Any], primals: list[Any], tangents: list[Any]) -> tuple[Any, ...]:
    """Use `jax.jvp`, which keeps even a tangent that a rule computes from primals alone."""
    return jax.jvp(fn, primals, tangents, has_aux=True)


def by_linearize(
    fn: Callable[..., Any], primals: list[Any], tangents: list[Any]
) -> tuple[Any, ...]:
    """Use `jax.linearize`, which drops constant tangents and keeps primals and tangents apart."""
    results, push, aux = jax.linearize(fn, *primals, has_aux=True)
    return results, push(*tangents), aux


def by_vjp(fn: Callable[..., Any], primals: list[Any], tangents: list[Any]) -> tuple[Any, ...]:
    """Linearize by the rules for reverse mode, whose linear part may only be transposed."""

    def in_reverse_mode(*values: Any) -> Any:
        # `jax.vjp` sets this flag too, but does not hand out the linear function.
        values[0]._trace.is_vjp = True
        return fn(*values)

    return by_linearize(in_reverse_mode, primals, tangents)


def has_tangent(aval: Any) -> bool:
    if isinstance(aval, core.AbstractToken):
        return False
    return getattr(aval.to_tangent_aval(), "dtype", None) != jax.dtypes.float0


def jvp_at_once(jaxpr: Jaxpr, active: Sequence[bool], method: Method) -> Jvp:
    """Have JAX differentiate the whole of `jaxpr` with respect to its `active` inputs."""
    pairs = zip(jaxpr.in_avals, active, strict=True)
    types = tuple(aval.to_tangent_aval() if is_active else None for aval, is_active in pairs)
    return _trace_jvp(partial(replay, jaxpr), jaxpr.in_avals, types, method)


def jvp_by_equation(jaxpr: Jaxpr, active: Sequence[bool], method: Method) -> Jvp:
    """Return what `jvp_at_once` returns, but trace each kind of equation only once."""
    given = {var: Var(var.aval.to_tangent_aval()) for var in keep(jaxpr.invars, active)}
    tangents: dict[Var, Atom] = dict(given)
    values: dict[Var, Atom] = {}
    joint = Inliner()
    for eqn in jaxpr.eqns:
        operands = variables(eqn.invars)
        incoming = [tangents[var] for var in operands if var in tangents]
        if not incoming:
            joint.copy(eqn, values)
            continue
        types = tuple(tangents[var].aval if var in tangents else None for var in operands)
        rule, source = _rule_for(eqn, types, method)
        inputs = [*substitute(operands, values), *incoming]
        results = joint.append_traced(rule.jaxpr, rule.consts, inputs, source)
        count = len(eqn.outvars)
        values.update(zip(eqn.outvars, results[:count], strict=True))
        tangents.update(zip(keep(eqn.outvars, rule.nonzero), results[count:], strict=True))
    nonzero = [isinstance(atom, Var) and atom in tangents for atom in jaxpr.outvars]
    pushed = substitute(keep(jaxpr.outvars, nonzero), tangents)
    inputs, outputs = [*jaxpr.invars, *given.values()], substitute(jaxpr.outvars, values)
    return Jvp(*joint.finish(variables(inputs), [*outputs, *pushed], jaxpr.debug_info), nonzero)


@dataclass(frozen=True)
class _Kind:
    """An equation that equals every other with the same JVP."""

    signature: Hashable
    eqn: JaxprEqn = field(compare=False)


def _rule_for(eqn: JaxprEqn, types: TangentTypes, method: Method) -> tuple[Jvp, SourceInfo]:
    """Find the JVP of one equation, and the source line for the copies of its equations."""
    if eqn.effects or any(True for _ in jaxprs_in_params(eqn.params)):
        return _trace_rule(eqn, types, method), new_source_info()  # a body has lines of its own
    operands = tuple(x.aval if isinstance(x, Var) else literal_identity(x) for x in eqn.invars)
    signature = eqn.primitive, operands, frozenset(eqn.params.items()), eqn.ctx
    return _cached_rule(_Kind(signature, eqn), types, method), eqn.source_info


@util.cache()
def _cached_rule(kind: _Kind, types: TangentTypes, method: Method) -> Jvp:
    unnamed = SourceInfo(kind.eqn.source_info.traceback, new_source_info().name_stack)
    return _trace_rule(kind.eqn.replace(source_info=unnamed), types, method)


def _trace_rule(eqn: JaxprEqn, types: TangentTypes, method: Method) -> Jvp:
    is_variable = [isinstance(atom, Var) for atom in eqn.invars]
    literals = [atom.val for atom in eqn.invars if not isinstance(atom, Var)]

    def apply(*operands: Any) -> list[Any]:
        return bind_to_differentiate(eqn, *interleave(is_variable, operands, literals))

    return _trace_jvp(apply, [var.aval for var in variables(eqn.invars)], types, method)


def _trace_jvp(
    fn: Callable[..., list[Any]], avals: Sequence[Any], types: TangentTypes, method: Method
) -> Jvp:
    active = [aval is not None for aval in types]
    nonzero: list[bool] = []

    def joint(primals: list[Any], tangents: list[Any]) -> list[Any]:
        def of_active(*values: Any) -> tuple[list[Any], list[Any]]:
            results = fn(*interleave(active, values, keep(primals, invert(active))))
            nonzero.extend(map(_carries_a_tangent, results))
            return keep(results, nonzero), results

        _, pushed, results = method(of_active, keep(primals, active), tangents)
        return [*results, *pushed]

    return Jvp(*trace(joint, [list(avals), keep(types, active)]), nonzero)


def _carries_a_tangent(value: Any) -> bool:
    """Tell whether `value` has a tangent. Where that is a symbolic zero, it is no tracer."""
    return isinstance(value, ad.JVPTracer | ad.LinearizeTracer) and has_tangent(jax.typeof(value))
