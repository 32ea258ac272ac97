"""The fusion primitive: a jaxpr, and the compiler that will take it at lowering.

Transformations rewrite the jaxpr and bind the primitive again, so what they derive is fused too.
The jaxpr has no constants and no Refs, and its plain calls are inlined. It is hashed by identity,
so the rules cache what they derive: a layer that is called many times is then lowered once.
"""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, Protocol, Self, TypeVar

import jax
from jax._src import checkify, dispatch
from jax._src.interpreters import partial_eval as pe
from jax._src.util import weakref_lru_cache
from jax.experimental import jet
from jax.extend.core import Jaxpr, JaxprEqn, Primitive, Var, new_jaxpr_eqn

from fusedsl_primitives.constants import with_constants
from fusedsl_primitives.control_flow import defining_constants, keeps_kernels_out, map_bodies
from fusedsl_primitives.cse import merge_rematerialized
from fusedsl_primitives.inlining import ALL_CALLS, flatten_to_operands, inline, is_strict
from fusedsl_primitives.jaxprs import (
    assemble,
    close,
    keep,
    open_jaxpr,
    replay,
    substitute,
    variables,
)
from fusedsl_primitives.references import call_without_refs, uses_refs
from fusedsl_primitives.repeats import is_repeated_by_choice
from fusedsl_primitives.sites import (
    Site,
)

T = TypeVar("T")


class Compiler(Protocol):
    """The object that makes a fusion's decisions. It must be hashable."""

    @property
    def name(self) -> str:
        """Return the user's function's name, with a suffix for each transformation since."""

    def derived(self, step: str, instead_of: str = "") -> Self:
        """Return the compiler for the fusion that `step` makes. It may replace the last step."""

    def in_body_of(self, eqn: JaxprEqn) -> Self:
        """Return the same compiler, for a body of this loop, branch or call."""

    @property
    def is_strict(self) -> bool:
        """Tell whether every operation must be in a kernel."""

    def made_strict(self) -> Self:
        """Return the same compiler, set to leave no operation to XLA."""

    def within(self, outer: Self | None) -> Self | None:
        """Return the compiler for this fusion inside another, or None if it can be part of that."""

    def without_kernels(self) -> Self:
        """Return the same compiler, set to leave every operation to XLA."""

    def attempt(self, jaxpr: Jaxpr, ours: Callable[[], T], plain: Callable[[], T]) -> T:
        """Return `ours()`, or `plain()` after an internal error, which is reported.

        `plain` leaves the same work to JAX. An error that it meets too is the user's own.
        """

    def exchange_sums(self, joint: Jaxpr, is_tangent: Sequence[bool]) -> Jaxpr:
        """Return the same JVP, in a form whose transpose is cheaper."""

    def choose_saved(self, forward: Jaxpr, needed: Sequence[Var]) -> Sequence[Var]:
        """Choose the residuals of `forward`, from which `needed` will be rematerialized."""

    def save_less(self, flat: Jaxpr) -> Jaxpr:
        """Return the same function, whose loops and branches save less for later ones."""

    def speculate(self, flat: Jaxpr) -> tuple[Jaxpr, list[Any]]:
        """Return the same function, with rare callbacks out of its loops, and its new constants."""

    def left_to_xla(self, jaxpr: Jaxpr) -> Collection[int]:
        """Return the positions of the equations that could have kernels and will get none."""

    def leave_to_jax(self, eqn: JaxprEqn) -> None:
        """Raise unless `eqn`, which takes a Ref, may run outside any fusion."""

    def run(self, jaxpr: Jaxpr, site: Site, *args: Any) -> Sequence[Any]:
        """Compute a flat jaxpr without constants while it is lowered, on tracers off any mesh."""


class _FusionPrimitive(Primitive):
    multiple_results = True

    def is_high(self, *avals: Any, **params: Any) -> bool:
        """Tell whether a fusion takes or gives a value of a high-level type, like a partial sum.

        Those inside it do not count, since `jaxpr_to_compile` expands them.
        """
        return any(aval.is_high for aval in (*avals, *params["jaxpr"].out_avals))

    def to_lojax(self, *args: Any, jaxpr: Jaxpr, compiler: Compiler) -> list[Any]:
        """Bind a fusion again, on the plain arrays that make up its values of high-level types."""
        low, consts = inline(pe.lower_jaxpr2(close(jaxpr)), outer=compiler)
        pairs = zip(jaxpr.in_avals, args, strict=True)
        arrays = [array for aval, x in pairs for array in aval.lower_val(x)]
        return pe.raise_lo_outs(jaxpr.out_avals, bind_fusion(compiler, low, [*consts, *arrays]))


fusion_p = _FusionPrimitive("fusion")


def call_fused(traced: Any, compiler: Compiler, *args: Any) -> list[Any]:
    """Run the result of `jax.make_jaxpr` on `args` as one fusion. Python numbers are constants."""
    jaxpr, consts = inline(traced, outer=compiler)
    jaxpr = with_constants(jaxpr, [*consts, *args])
    if uses_refs(jaxpr):
        return call_without_refs(
            partial(_bind_with_bodies, compiler), compiler.leave_to_jax, jaxpr, [*consts, *args]
        )
    return _bind_with_bodies(compiler, jaxpr, [*consts, *args])


def _bind_with_bodies(compiler: Compiler, jaxpr: Jaxpr, operands: Sequence[Any]) -> list[Any]:
    """Bind a fusion, with its bodies fused early so that a loop's residuals are chosen too."""
    return bind_fusion(compiler, _with_fused_bodies(jaxpr, compiler), operands)


def _with_fused_bodies(jaxpr: Jaxpr, compiler: Compiler) -> Jaxpr:
    def fuse_body(eqn: JaxprEqn, body: Jaxpr, role: str) -> Jaxpr:
        # A loop that the backward pass repeats must keep its bits, even if XLA comes to steer it.
        is_bound = is_strict(eqn) or is_repeated_by_choice(eqn)
        inner = compiler.made_strict() if is_bound else compiler
        inner = compiler.without_kernels() if keeps_kernels_out(eqn) else inner
        return _as_one_fusion(body, inner.derived(role).in_body_of(eqn))

    return jaxpr.replace(eqns=[map_bodies(eqn, partial(fuse_body, eqn)) for eqn in jaxpr.eqns])


@weakref_lru_cache
def _as_one_fusion(body: Jaxpr, compiler: Compiler) -> Jaxpr:
    """Make `body` a call of one fusion. What it only forwards stays where JAX's rules see it."""
    inputs = [*body.constvars, *body.invars]
    flat, consts = inline(
        assemble(inputs, body.eqns, body.outvars, body.debug_info), outer=compiler
    )
    if not body.eqns or uses_refs(flat):
        return body
    given, ctx = set(flat.invars), body.eqns[0].ctx
    computed = [var for var in dict.fromkeys(variables(flat.outvars)) if var not in given]
    results = [Var(var.aval) for var in computed]
    eqns = [defining_constants(flat.invars[: len(consts)], consts, body)] if consts else []
    if flat.eqns:
        whole = assemble(flat.invars, flat.eqns, computed, body.debug_info)
        inner, used = pe.dce_jaxpr(_with_fused_bodies(whole, compiler), True)
        operands, params = keep(flat.invars, used), {"jaxpr": inner, "compiler": compiler}
        eqns.append(new_jaxpr_eqn(operands, results, fusion_p, params, inner.effects, ctx=ctx))
    outvars = substitute(flat.outvars, dict(zip(computed, results, strict=True)))
    return body.replace(eqns=eqns, outvars=outvars)


def without_fusion(body: Any, compiler: Compiler) -> Jaxpr:
    """Return a body without its fusion and its custom rules, once no transformation can follow.

    An equation gives its constants. A checkpoint stays, since it has chosen what to save.
    """
    flat, consts = inline(body, ALL_CALLS - {"remat2"}, compiler)
    if not consts:
        return flat
    constants = defining_constants(flat.invars[: len(consts)], consts, open_jaxpr(body)[0])
    eqns = [constants, *flat.eqns]
    return assemble(flat.invars[len(consts) :], eqns, flat.outvars, flat.debug_info)


def bind_fusion(compiler: Compiler, jaxpr: Jaxpr, operands: Sequence[Any]) -> list[Any]:
    if not jaxpr.outvars and not jaxpr.effects:
        return []
    live, used = pe.dce_jaxpr(jaxpr, True)
    return list(fusion_p.bind(*keep(operands, used), jaxpr=live, compiler=compiler))


@weakref_lru_cache
def jaxpr_to_compile(jaxpr: Jaxpr, compiler: Compiler) -> tuple[Jaxpr, list[Any]]:
    """Return the flat jaxpr that the compiler gets, and the constants before its operands."""
    flat, consts = flatten_to_operands(jaxpr, compiler)
    flat, more_consts = compiler.speculate(compiler.save_less(merge_rematerialized(flat)))
    # Transformations split a body's fusion, and custom rules bring loops of their own.
    return _with_fused_bodies(flat, compiler), [*more_consts, *consts]


def _abstract_eval(*_: Any, jaxpr: Jaxpr, compiler: Compiler) -> tuple[list[Any], Any]:
    return [atom.aval for atom in jaxpr.outvars], jaxpr.effects


def _run_now(*args: Any, jaxpr: Jaxpr, compiler: Compiler) -> Any:
    if jax.debug_nans.value or jax.debug_infs.value:  # JAX is looking for the operation at fault
        return replay(jaxpr, *args)
    return dispatch.apply_primitive(fusion_p, *args, jaxpr=jaxpr, compiler=compiler)


def _drop_unused(used_outputs: list[bool], *rest: Any) -> tuple[list[bool], JaxprEqn | None]:
    eqn = rest[-1]  # JAX 0.12 passes the liveness of Refs before it
    if not any(used_outputs) and not pe.has_effects(eqn):
        return [False] * len(eqn.invars), None
    jaxpr, used_inputs = pe.dce_jaxpr(eqn.params["jaxpr"], used_outputs)
    return used_inputs, eqn.replace(
        invars=keep(eqn.invars, used_inputs),
        outvars=keep(eqn.outvars, used_outputs),
        params={**eqn.params, "jaxpr": jaxpr},
        effects=jaxpr.effects,
    )


def _checkify(*args: Any, jaxpr: Jaxpr, compiler: Compiler) -> Any:
    """Let `checkify`, which is for debugging, see every operation. Nothing is fused."""
    first_operand = len(args) - len(jaxpr.invars)
    *context, error, enabled = args[:first_operand]  # JAX 0.10 passes no context
    arguments = [*context, close(jaxpr), enabled, error, *args[first_operand:]]
    return checkify.checkify_jaxpr(*arguments)


def _taylor_series(primals: Any, series: Any, *, jaxpr: Jaxpr, compiler: Compiler) -> Any:
    """Apply `jet` to each operation. Nothing is fused, unless `jet` is inside the fusion."""
    return jet.jet(partial(replay, jaxpr), primals, series, factorial_scaled=False)


fusion_p.def_effectful_abstract_eval(_abstract_eval)
fusion_p.def_impl(_run_now)
pe.dce_rules[fusion_p] = _drop_unused
checkify.error_checks[fusion_p] = _checkify
jet.jet_rules[fusion_p] = _taylor_series  # type: ignore[assignment]
