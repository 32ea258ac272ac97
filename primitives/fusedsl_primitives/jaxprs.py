"""Taking jaxprs apart, putting them together and running them, alike on every JAX version."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from jax._src import effects, source_info_util
from jax._src.interpreters import partial_eval as pe
from jax.extend.core import ClosedJaxpr, DebugInfo, Jaxpr, JaxprEqn, Literal, Var

Atom = Var | Literal
T = TypeVar("T")


def open_jaxpr(jaxpr: Any) -> tuple[Jaxpr, list[Any]]:
    """Return a jaxpr and the values of its `constvars`, which JAX 0.10 keeps in a ClosedJaxpr."""
    return getattr(jaxpr, "jaxpr", jaxpr), list(getattr(jaxpr, "consts", ()))


def close(jaxpr: Jaxpr) -> Any:
    """Wrap a jaxpr without constants in the form that JAX's own transformations take."""
    return ClosedJaxpr(jaxpr, ())


def assemble(
    invars: Sequence[Var],
    eqns: Sequence[JaxprEqn],
    outvars: Sequence[Atom],
    origin: DebugInfo,
    constvars: Sequence[Var] = (),
) -> Jaxpr:
    """Build a jaxpr from these parts, with the effects that follow from them."""
    all_effects = pe.make_jaxpr_effects(constvars, invars, outvars, eqns)
    is_high = any(e.primitive.is_high(*(v.aval for v in e.invars), **e.params) for e in eqns)
    return Jaxpr(
        constvars, invars, outvars, eqns, all_effects, origin.with_unknown_names(), is_high
    )


def rewire(eqn: JaxprEqn, renamed: Mapping[Var, Atom], **changes: Any) -> JaxprEqn:
    """Return a copy of `eqn` that reads `renamed[v]` wherever it read `v`."""
    moved_effects = {
        effect.replace(renamed.get(effect.input, effect.input))
        if isinstance(effect, effects.JaxprInputEffect)
        else effect
        for effect in eqn.effects
    }
    return eqn.replace(invars=substitute(eqn.invars, renamed), effects=moved_effects, **changes)


def substitute(atoms: Iterable[Atom], renamed: Mapping[Var, Atom]) -> list[Atom]:
    return [renamed.get(atom, atom) if isinstance(atom, Var) else atom for atom in atoms]


def variables(atoms: Iterable[Atom]) -> list[Var]:
    return [atom for atom in atoms if isinstance(atom, Var)]


def bytes_of(aval: Any) -> int:
    """Return the size of an array, and zero for anything else or for one of a symbolic shape."""
    is_known = all(isinstance(extent, int) for extent in getattr(aval, "shape", [None]))
    return math.prod(aval.shape) * aval.dtype.itemsize if is_known else 0


def keep(items: Iterable[T], mask: Iterable[bool]) -> list[T]:
    return [item for item, kept in zip(items, mask, strict=True) if kept]


def interleave(mask: Iterable[bool], chosen: Iterable[Any], others: Iterable[Any]) -> list[Any]:
    """Merge two lists: take from `chosen` where `mask` is true, and from `others` elsewhere."""
    sources = {True: iter(chosen), False: iter(others)}
    return [next(sources[flag]) for flag in mask]


def invert(mask: Iterable[bool]) -> list[bool]:
    return [not flag for flag in mask]


def dependents(jaxpr: Jaxpr, inputs: Iterable[bool]) -> set[Var]:
    """Return the inputs that the mask picks, and every variable that is computed from one."""
    found = set(keep(jaxpr.invars, inputs))
    for eqn in jaxpr.eqns:
        if reads_any(eqn, found):
            found.update(eqn.outvars)
    return found


def dependent_outputs(jaxpr: Jaxpr, inputs: Iterable[bool]) -> list[bool]:
    found = dependents(jaxpr, inputs)
    return [isinstance(atom, Var) and atom in found for atom in jaxpr.outvars]


def reads_any(eqn: JaxprEqn, values: set[Var]) -> bool:
    return not values.isdisjoint(variables(eqn.invars))


def drop_dead_code(jaxpr: Jaxpr, removable_inputs: int = 0) -> tuple[Jaxpr, list[bool]]:
    """Return `jaxpr` without dead code, and which inputs remain. Only leading ones may go."""
    fixed = [index >= removable_inputs for index in range(len(jaxpr.invars))]
    return pe.dce_jaxpr(jaxpr, True, instantiate=fixed)


def source_of(eqn: JaxprEqn) -> AbstractContextManager[None]:
    """Return a context in which new equations get the source line and name stack of `eqn`."""
    name_stack = source_info_util.current_name_stack() + eqn.source_info.name_stack
    return source_info_util.user_context(eqn.source_info.traceback, name_stack=name_stack)


def bind(eqn: JaxprEqn, *args: Any) -> list[Any]:
    """Apply an equation to new arguments, with its own context, source line and name stack."""
    with source_of(eqn), eqn.ctx.manager:
        results = eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(eqn.params))
    return list(results) if eqn.primitive.multiple_results else [results]


def replay(jaxpr: Jaxpr, *args: Any, apply: Callable[..., list[Any]] = bind) -> list[Any]:
    """Run a jaxpr without constants, calling `apply(eqn, *operands)` for each equation."""
    values = dict(zip(jaxpr.invars, args, strict=True))

    def read(atom: Atom) -> Any:
        return atom.val if isinstance(atom, Literal) else values[atom]

    for eqn in jaxpr.eqns:
        values.update(zip(eqn.outvars, apply(eqn, *map(read, eqn.invars)), strict=True))
    return [read(atom) for atom in jaxpr.outvars]
