"""JVP, linearization and partial evaluation of a fusion.

The derivative of `f` is two fusions. `f_forward` gives the results and the residuals, and
`f_tangent` gives the tangents. Transposing `f_tangent` gives `f_backward`. A loop has to run twice,
or save every step, to be split like that. So with control flow a JVP stays one fusion, until
linearization or partial evaluation, which reverse mode asks for, splits it.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

from jax._src.interpreters import ad
from jax._src.interpreters import partial_eval as pe
from jax._src.util import weakref_lru_cache
from jax.extend.core import Jaxpr, JaxprEqn, Var, jaxpr_as_fun

from fusedsl_primitives.control_flow import has_control_flow
from fusedsl_primitives.custom_rules import open_custom_jvps
from fusedsl_primitives.derived import bind_derived
from fusedsl_primitives.inlining import called_jaxpr
from fusedsl_primitives.jaxprs import (
    close,
    dependent_outputs,
    dependents,
    interleave,
    invert,
    keep,
    open_jaxpr,
    reads_any,
)
from fusedsl_primitives.jvps import (
    Jvp,
    Method,
    by_jvp,
    by_linearize,
    by_vjp,
    has_tangent,
    jvp_at_once,
    jvp_by_equation,
)
from fusedsl_primitives.primitive import Compiler, bind_fusion, fusion_p
from fusedsl_primitives.references import uses_refs
from fusedsl_primitives.splitting import SplitJaxpr, split, split_as_jax_does
from fusedsl_primitives.tracing import trace

Mask = tuple[bool, ...]

# In newer versions of JAX, a linearization rule returns a second kind of residuals, by name.
_HAS_STRUCTURED_RESIDUALS = "structured_residuals" in ad.LinearizeTrace.__annotations__


def _jvp(
    primals: Sequence[Any], tangents: Sequence[Any], *, jaxpr: Jaxpr, compiler: Compiler
) -> tuple[list[Any], list[Any]]:
    active = _active_inputs(jaxpr, [not isinstance(tangent, ad.Zero) for tangent in tangents])
    linear, active_tangents = compiler.derived("tangent"), keep(tangents, active)
    jvp, parts = _differentiate(jaxpr, active, compiler, by_jvp)
    if parts is None:
        both = bind_derived(linear, jvp.jaxpr, [*jvp.consts, *primals, *active_tangents])
    else:
        halves, consts = parts
        early, saved = halves.run_early(_forward_compiler(linear), [*consts, *jvp.consts, *primals])
        late = bind_fusion(linear, halves.late, [*saved, *active_tangents])
        both = interleave(halves.is_late_output, late, early)
    count = len(jaxpr.outvars)
    return both[:count], _with_zeros(jaxpr, jvp.nonzero, both[count:])


def _linearize(
    is_vjp: bool, is_given: Sequence[bool], *primals: Any, jaxpr: Jaxpr, compiler: Compiler
) -> tuple[Any, ...]:
    active, linear = _active_inputs(jaxpr, is_given), compiler.derived("tangent")
    jvp, parts = _differentiate(jaxpr, active, compiler, by_vjp if is_vjp else by_linearize)
    if parts is None:
        params = {"jaxpr": jaxpr, "compiler": compiler}
        return ad.fallback_linearize_rule(fusion_p, is_vjp, is_given, *primals, **params)
    (halves, consts), count = parts, len(jaxpr.outvars)
    early, saved = halves.run_early(_forward_compiler(linear), [*consts, *jvp.consts, *primals])
    # A linear function that reads no tangent is zero.
    nonzero = interleave(jvp.nonzero, halves.is_late_output[count:], [False] * count)

    def push(saved: Sequence[Any], *rest: Any) -> list[Any]:
        active_tangents = keep(rest[len(rest) - len(active) :], active)
        return _with_zeros(
            jaxpr, nonzero, bind_fusion(linear, halves.late, [*saved, *active_tangents])
        )

    return early[:count], nonzero, saved, *[None] * _HAS_STRUCTURED_RESIDUALS, push


def _active_inputs(jaxpr: Jaxpr, is_given: Sequence[bool]) -> Mask:
    pairs = zip(is_given, jaxpr.in_avals, strict=True)
    return tuple(given and has_tangent(aval) for given, aval in pairs)


def _with_zeros(jaxpr: Jaxpr, nonzero: Sequence[bool], tangents: Sequence[Any]) -> list[Any]:
    zeros = [ad.Zero(aval.to_tangent_aval()) for aval in keep(jaxpr.out_avals, invert(nonzero))]
    return interleave(nonzero, tangents, zeros)


def _needs_joint_jvp(jaxpr: Jaxpr) -> bool:
    """Tell whether splitting the JVP would run a loop, or a checkpoint's effects, twice."""
    has_effectful_remat = any(eqn.primitive.name == "remat2" and eqn.effects for eqn in jaxpr.eqns)
    return has_effectful_remat or has_control_flow(jaxpr)


def _forward_compiler(compiler: Compiler) -> Compiler:
    return compiler.derived("forward", instead_of="tangent")


@weakref_lru_cache
def _differentiate(
    jaxpr: Jaxpr, active: Mask, compiler: Compiler, method: Method
) -> tuple[Jvp, tuple[SplitJaxpr, list[Any]] | None]:
    """Return the JVP and, if it can be split, its two parts and the constants that they add."""
    at_once = partial(jvp_at_once, jaxpr, active, method)
    if method is by_jvp and _needs_joint_jvp(jaxpr):
        return at_once(), None
    jvp = compiler.attempt(jaxpr, partial(jvp_by_equation, jaxpr, active, method), at_once)
    if uses_refs(jvp.jaxpr):  # a rule's reads and writes must keep their order
        return at_once(), None
    is_tangent = jvp.input_mask(active)
    if any(dependent_outputs(jvp.jaxpr, is_tangent)[: len(jaxpr.outvars)]):
        return jvp, None  # a rule for forward mode may make a result and its tangent in one step

    def exchange_sums_and_split() -> tuple[SplitJaxpr, list[Any]]:
        opened, consts = open_custom_jvps(jvp.jaxpr, dependents(jvp.jaxpr, is_tangent))
        is_late = [False] * len(consts) + is_tangent
        return split(compiler.exchange_sums(opened, is_late), is_late, compiler), consts

    plainly = partial(split_as_jax_does, jvp.jaxpr, is_tangent)
    return jvp, compiler.attempt(jaxpr, exchange_sums_and_split, plainly)


def _partial_eval(
    staging: pe.JaxprTrace, *args: Any, jaxpr: Jaxpr, compiler: Compiler
) -> Sequence[Any]:
    """Compute now the results that need no unknown input, such as a fused JVP rule's primal."""
    tracers = [staging.to_jaxpr_tracer(arg) for arg in args]
    unknown = tuple(not tracer.is_known() for tracer in tracers)

    def postpone(late: Jaxpr, operands: Sequence[Any]) -> Sequence[Any]:
        params = {"jaxpr": late, "compiler": compiler}
        return staging.default_process_primitive(fusion_p, operands, params)

    parts = _split_known(jaxpr, unknown, compiler) if any(unknown) else None
    if parts is None:
        return postpone(jaxpr, tracers)  # which runs it at once if every input is known
    halves, consts = parts
    known = [tracer.pval.get_known() for tracer in keep(tracers, invert(unknown))]
    early, saved = halves.run_early(_forward_compiler(compiler), [*consts, *known])
    has_work = halves.late.outvars or halves.late.effects
    late = postpone(halves.late, [*saved, *keep(tracers, unknown)]) if has_work else []
    return interleave(halves.is_late_output, late, early)


@weakref_lru_cache
def _split_known(
    jaxpr: Jaxpr, unknown: Mask, compiler: Compiler
) -> tuple[SplitJaxpr, list[Any]] | None:
    """Return the split, and constants for before the known inputs, or None if all must wait."""
    is_mixed = _needs_joint_jvp(jaxpr) or _mixes_results(jaxpr, unknown)
    if not is_mixed and all(dependent_outputs(jaxpr, unknown)) and not jaxpr.effects:
        return None

    def unzip_and_split() -> tuple[SplitJaxpr, list[Any]]:
        whole, consts = _unzip(jaxpr, unknown) if is_mixed else (jaxpr, [])
        is_late = [False] * len(consts) + list(unknown)
        whole, more = open_custom_jvps(whole, dependents(whole, is_late))
        return split(whole, [False] * len(more) + is_late, compiler), [*more, *consts]

    return compiler.attempt(jaxpr, unzip_and_split, partial(split_as_jax_does, jaxpr, unknown))


def _mixes_results(jaxpr: Jaxpr, unknown: Mask) -> bool:
    """Tell whether a call may give both known and unknown results, and so has no transpose."""
    late = dependents(jaxpr, unknown)

    def mixes(call: JaxprEqn) -> bool:
        if not call.params.get("differentiated"):
            return len(call.outvars) > 1
        # A checkpoint's tangent half is mixed only if a checkpoint around it recomputes from it.
        body, _ = open_jaxpr(called_jaxpr(call))
        is_late = tuple(isinstance(x, Var) and x in late for x in call.invars)
        return not all(dependent_outputs(body, is_late)) or _mixes_results(body, is_late)

    calls = (eqn for eqn in jaxpr.eqns if called_jaxpr(eqn) is not None and reads_any(eqn, late))
    return any(map(mixes, calls))


def _unzip(jaxpr: Jaxpr, unknown: Mask) -> tuple[Jaxpr, list[Any]]:
    """Return the same function, with the known part of each loop in a loop of its own."""
    early, late, is_late, saved = pe.partial_eval_jaxpr_nounits(close(jaxpr), unknown, False)

    def in_sequence(*args: Any) -> list[Any]:
        known = jaxpr_as_fun(early)(*keep(args, invert(unknown)))
        count = len(known) - len(saved)
        waited = jaxpr_as_fun(late)(*known[count:], *keep(args, unknown))
        return interleave(is_late, waited, known[:count])

    return trace(in_sequence, jaxpr.in_avals)


ad.primitive_jvps[fusion_p] = _jvp
ad.primitive_linearizations[fusion_p] = _linearize
pe.custom_partial_eval_rules[fusion_p] = _partial_eval
