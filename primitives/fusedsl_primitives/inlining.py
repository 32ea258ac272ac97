"""Inlining calls. It renames variables and traces nothing, so equations keep all they carry."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jax import lax
from jax._src.interpreters import partial_eval as pe
from jax._src.sharding_impls import UnspecifiedValue
from jax.extend.core import ClosedJaxpr, DebugInfo, DropVar, Jaxpr, JaxprEqn, Var
from jax.extend.source_info_util import SourceInfo, new_source_info

from fusedsl_primitives.builtin import builtin_name
from fusedsl_primitives.jaxprs import (
    Atom,
    assemble,
    close,
    drop_dead_code,
    interleave,
    invert,
    keep,
    open_jaxpr,
    rewire,
    substitute,
)
from fusedsl_primitives.locations import is_user_file
from fusedsl_primitives.lowered_as_jax import lowered_jaxpr

# Primitives are named, since not every version has every one.
PLAIN_CALLS = frozenset({"call", "closed_call", "eval_jaxpr", "fusion", "jit"})
# These tell transformations what to do, so they stay until no transformation can follow.
CALLS_WITH_RULES = frozenset({"custom_jvp_call", "custom_vjp_call", "custom_vmap_call", "remat2"})
ALL_CALLS = PLAIN_CALLS | CALLS_WITH_RULES
# A `platform_dependent`, as in jnp.diagonal, whose first branch is for the inside of a TPU kernel.
_ONLY_PALLAS_DIFFERS = (("mosaic",), None)
_STRICT = "fusedsl_strict"  # a scope in the name stack, which every transformation carries along
_RESULT_TYPES = ("dtype", "index_dtype", "new_dtype", "out_dtype", "preferred_element_type")
_WIDER: dict[Any, np.dtype] = {
    np.dtype(narrow): np.dtype(wide)
    for narrow, wide in [("f4", "f8"), ("i4", "i8"), ("u4", "u8"), ("c8", "c16")]
}


def is_strict(eqn: JaxprEqn) -> bool:
    """Tell whether `eqn` comes from a strict function that was inlined into one that is not."""
    return any(scope.name == _STRICT for scope in eqn.source_info.name_stack.stack)


def flatten(jaxpr: Any) -> tuple[Jaxpr, list[Any]]:
    """Inline every call at the top level and drop dead code. The `invars` stay as they are.

    Returns the new jaxpr and the values of its `constvars`. Custom derivatives are lost.
    """
    flat, consts = flatten_to_operands(jaxpr)
    constvars, invars = flat.invars[: len(consts)], flat.invars[len(consts) :]
    unpaired = assemble(invars, flat.eqns, flat.outvars, flat.debug_info, constvars)
    return open_jaxpr(ClosedJaxpr(unpaired, consts))


def flatten_to_operands(jaxpr: Any, outer: Any = None) -> tuple[Jaxpr, list[Any]]:
    """Flatten as `flatten` does, but make the constants the leading `invars`."""
    flat, consts = inline(jaxpr, ALL_CALLS, outer)
    if not flat.is_high:
        return flat, consts
    # Some of jax.numpy (searchsorted) traces to high-level primitives that have no lowering.
    flat, inner_consts = inline(pe.lower_jaxpr2(close(flat)), ALL_CALLS, outer)
    return flat, [*inner_consts, *consts]


def inline(
    jaxpr: Any, calls: Collection[str] = PLAIN_CALLS, outer: Any = None
) -> tuple[Jaxpr, list[Any]]:
    """Inline `calls` and drop dead code. Constants become leading inputs and are returned.

    `outer` is the compiler that will get the result, if that is known.
    """
    opened, _ = open_jaxpr(jaxpr)
    inliner = Inliner(calls, outer)
    outvars = inliner.append(jaxpr, opened.invars, new_source_info())
    return inliner.finish(opened.invars, outvars, opened.debug_info)


def called_jaxpr(eqn: JaxprEqn, outer: Any = None) -> Any | None:
    """Return the body of an equation that does nothing but call it, and None for any other."""
    if builtin_name(eqn) not in ALL_CALLS or _sets_shardings(eqn):
        return None
    if eqn.primitive.name == "fusion" and eqn.params["compiler"].within(outer) is not None:
        return None
    return next(value for value in eqn.params.values() if isinstance(value, (Jaxpr, ClosedJaxpr)))


def _sets_shardings(eqn: JaxprEqn) -> bool:
    shardings = [*eqn.params.get("in_shardings", ()), *eqn.params.get("out_shardings", ())]
    return not all(isinstance(sharding, UnspecifiedValue) for sharding in shardings)


@dataclass
class Inliner:
    """Builds a jaxpr from copies of equations, and inlines the `calls` among them.

    A fusion stays a call if the `outer` compiler cannot do as it asks.
    """

    calls: Collection[str] = PLAIN_CALLS
    outer: Any = None
    eqns: list[JaxprEqn] = field(default_factory=list)
    consts: dict[Var, Any] = field(default_factory=dict)

    def append(self, closed: Any, operands: Sequence[Atom], caller: SourceInfo) -> list[Atom]:
        """Copy a jaxpr's equations. If `caller` has a traceback, it replaces theirs."""
        jaxpr, consts = open_jaxpr(closed)
        renamed: dict[Var, Atom] = dict(zip(jaxpr.invars, operands, strict=True))
        renamed.update(zip(jaxpr.constvars, self._constants(jaxpr.constvars, consts), strict=True))
        for eqn in jaxpr.eqns:
            name_stack = caller.name_stack + eqn.source_info.name_stack
            source = eqn.source_info.replace(traceback=caller.traceback, name_stack=name_stack)
            self.copy(eqn, renamed, source_info=source)
        return substitute(jaxpr.outvars, renamed)

    def append_traced(
        self, jaxpr: Jaxpr, consts: Sequence[Any], operands: Sequence[Atom], caller: SourceInfo
    ) -> list[Atom]:
        """Append a jaxpr whose leading inputs are `consts`."""
        leading = self._constants(jaxpr.invars[: len(consts)], consts)
        return self.append(jaxpr, [*leading, *operands], caller)

    def copy(self, eqn: JaxprEqn, renamed: dict[Var, Atom], **changes: Any) -> None:
        """Copy one equation, and add its results to `renamed`."""
        results = self._append_equation(rewire(eqn, renamed, **changes))
        renamed.update(zip(eqn.outvars, results, strict=True))

    def finish(
        self, invars: Sequence[Var], outvars: Sequence[Atom], origin: DebugInfo
    ) -> tuple[Jaxpr, list[Any]]:
        """Return the jaxpr without dead code, and the constants that are its leading inputs."""
        whole = assemble([*self.consts, *invars], self.eqns, outvars, origin)
        live, used = drop_dead_code(whole, removable_inputs=len(self.consts))
        return live, keep(self.consts.values(), used[: len(self.consts)])

    def _constants(self, like: Sequence[Var], values: Sequence[Any]) -> list[Var]:
        fresh = [Var(var.aval) for var in like]
        self.consts.update(zip(fresh, values, strict=True))
        return fresh

    def _append_equation(self, eqn: JaxprEqn) -> Sequence[Atom]:
        body = called_jaxpr(eqn, self.outer) if eqn.primitive.name in self.calls else None
        if body is not None:
            source = _source_for_body(eqn, body)
            if self._is_stricter(eqn):
                source = source.replace(name_stack=source.name_stack.extend(_STRICT))
            return self.append(body, self._operands_of(eqn), source)
        if self.calls == ALL_CALLS and (body := lowered_jaxpr(eqn)) is not None:
            return self.append(body, eqn.invars, eqn.source_info)
        if self.outer is not None and builtin_name(eqn) == "fusion":
            compiler = eqn.params["compiler"].within(self.outer)
            eqn = eqn.replace(params={**eqn.params, "compiler": compiler})
        if eqn.params.get("branches_platforms") == _ONLY_PALLAS_DIFFERS:
            default = eqn.params["branches"][-1]
            return self.append(default, eqn.invars[1:], _source_for_body(eqn, default))
        outvars = [v if isinstance(v, DropVar) else Var(v.aval) for v in eqn.outvars]
        self.eqns.append(eqn.replace(outvars=outvars, params=_with_actual_types(eqn)))
        return outvars

    def _is_stricter(self, call: JaxprEqn) -> bool:
        is_asked = call.primitive.name == "fusion" and call.params["compiler"].is_strict
        return is_asked and not (self.outer and self.outer.is_strict)

    def _operands_of(self, call: JaxprEqn) -> Sequence[Atom]:
        """Return a call's operands. A checkpoint's pass a barrier, or CSE would undo it."""
        is_guarded = call.params["prevent_cse"] if call.params.get("differentiated") else False
        if not isinstance(is_guarded, tuple):
            is_guarded = (is_guarded,) * len(call.invars)
        if not any(is_guarded):
            return call.invars
        before = keep(call.invars, is_guarded)
        after = [Var(atom.aval) for atom in before]
        barrier = lax.optimization_barrier_p
        self.eqns.append(
            call.replace(primitive=barrier, params={}, invars=before, outvars=after, effects=set())
        )
        return interleave(is_guarded, after, keep(call.invars, invert(is_guarded)))


def _with_actual_types(eqn: JaxprEqn) -> dict[str, Any]:
    """Return the parameters, with any requested result type replaced by the actual one.

    Without x64, JAX may keep a request for 64 bits, and narrow only the result. The setting is
    not recorded, and may have changed by the time that the equation is imported or bound again.
    """
    for name in _RESULT_TYPES:
        if isinstance(asked := eqn.params.get(name), str | type | np.dtype) and builtin_name(eqn):
            actual = getattr(eqn.outvars[-1].aval, "dtype", None) if eqn.outvars else None
            if actual in _WIDER and _WIDER[actual] == asked:
                return {**eqn.params, name: actual}
    return eqn.params


def _source_for_body(call: JaxprEqn, body: Any) -> SourceInfo:
    """Return the source for an inlined body. JAX's cached traces have an old caller's lines."""
    defined_in = open_jaxpr(body)[0].debug_info.func_filename
    if call.primitive.name == "fusion" or is_user_file(defined_in):
        return SourceInfo(None, call.source_info.name_stack)
    return call.source_info
