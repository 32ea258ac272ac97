"""Running a loop as if its branches with callbacks were never taken, as those for errors are not.

    scan(step)                                ys, is_taken = scan(fast step)
      step: x = cond(bad, callback, x)   ->     fast step: is_taken |= bad
                                              cond(is_taken, scan(step) by XLA, ys)

Nothing in such a loop has an effect, so the second run gives just the error or the result that
`jax.jit` gives. Once the flag is set the values are wrong, so every while loop stops on it.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax._src.util import weakref_lru_cache
from jax.extend.core import Jaxpr, JaxprEqn, Var

from fusedsl_primitives.bodies import bodies_of
from fusedsl_primitives.builtin import builtin_name
from fusedsl_primitives.control_flow import SECOND_RUN, map_bodies
from fusedsl_primitives.inlining import Inliner, flatten_to_operands
from fusedsl_primitives.jaxprs import Atom, bind, replay, substitute
from fusedsl_primitives.primitive import Compiler, without_fusion
from fusedsl_primitives.sites import is_on_mesh
from fusedsl_primitives.tracing import trace
from fusedsl_primitives.unrolling import carries_of, loop_body

Values = Sequence[Any]
Flagged = tuple[list[Any], Any]  # results, and the flag after them

_flatten = weakref_lru_cache(flatten_to_operands)


def speculate(
    flat: Jaxpr, compiler: Compiler, is_one_kernel: Callable[[Jaxpr], bool]
) -> tuple[Jaxpr, list[Any]]:
    """Rewrite each loop that only such branches keep from being one kernel.

    Returns the new jaxpr, and the constants that lead its inputs.
    """
    faster = {}
    for position, eqn in enumerate(flat.eqns):
        if _may_speculate(eqn, compiler):
            with eqn.ctx.manager:
                fast = trace(partial(_run_flagged, eqn, compiler), [x.aval for x in eqn.invars])
            if is_one_kernel(fast[0]):
                faster[position] = fast
    if not faster:
        return flat, []
    inliner, renamed = Inliner(calls=()), dict[Var, Atom]()
    for position, eqn in enumerate(flat.eqns):
        if position not in faster:
            inliner.copy(eqn, renamed)
            continue
        given = substitute(eqn.invars, renamed)
        guesses = inliner.append_traced(*faster[position], given, eqn.source_info)
        operands = [*given, *guesses]
        results = inliner.append(_trace_check(eqn, compiler, operands), operands, eqn.source_info)
        renamed.update(zip(eqn.outvars, results, strict=True))
    return inliner.finish(flat.invars, substitute(flat.outvars, renamed), flat.debug_info)


def _may_speculate(eqn: JaxprEqn, compiler: Compiler) -> bool:
    if loop_body(eqn) is None or eqn.effects or any(is_on_mesh(x.aval) for x in eqn.invars):
        return False
    return _holds(eqn, compiler, "pure_callback") and not _always_calls_back(eqn, compiler)


def _trace_check(loop: JaxprEqn, compiler: Compiler, atoms: Sequence[Atom]) -> Any:
    """Trace the choice of results. It takes the loop's operands, the guesses, and the flag."""
    count = len(loop.invars)

    def check(*values: Any) -> list[Any]:
        again = partial(bind, _without_fusions(loop, compiler), *values[:count])
        with jax.named_scope(SECOND_RUN):
            return lax.cond(values[-1], again, lambda: list(values[count:-1]))

    with loop.ctx.manager, jax.disable_jit(False):
        return jax.make_jaxpr(check)(*(atom.aval for atom in atoms))


def _without_fusions(eqn: JaxprEqn, compiler: Compiler) -> JaxprEqn:
    def inline_all(body: Jaxpr, _: str) -> Jaxpr:
        flat = without_fusion(body, compiler)
        return flat.replace(eqns=[_without_fusions(inner, compiler) for inner in flat.eqns])

    return map_bodies(eqn, inline_all) if bodies_of(eqn) else eqn


def _bodies(eqn: JaxprEqn, compiler: Compiler) -> list[Jaxpr]:
    return [_flatten(body, compiler)[0] for body in bodies_of(eqn)]


def _nested_bodies(eqn: JaxprEqn, compiler: Compiler) -> Iterator[Jaxpr]:
    for body in _bodies(eqn, compiler):
        yield body
        for inner in body.eqns:
            yield from _nested_bodies(inner, compiler)


def _holds(eqn: JaxprEqn, compiler: Compiler, *names: str) -> bool:
    """Tell whether `eqn` is one of these primitives, or has one in its bodies at any depth."""
    inside = (inner for body in _nested_bodies(eqn, compiler) for inner in body.eqns)
    return builtin_name(eqn) in names or any(builtin_name(inner) in names for inner in inside)


def _always_calls_back(eqn: JaxprEqn, compiler: Compiler) -> bool:
    """Tell whether no choice of branches takes `eqn` past all its callbacks."""
    calling = _calling_bodies(eqn, compiler)
    if builtin_name(eqn) == "cond":
        return bool(calling) and all(calling)
    return builtin_name(eqn) == "pure_callback" or any(calling)


def _calling_bodies(eqn: JaxprEqn, compiler: Compiler) -> list[bool]:
    bodies = _bodies(eqn, compiler)
    return [any(_always_calls_back(inner, compiler) for inner in body.eqns) for body in bodies]


def _tested_masks(body: Jaxpr, compiler: Compiler) -> dict[Var, Var]:
    """Map the index of each `cond(any(mask), callback, ...)` to its mask."""
    producers = {eqn.outvars[0]: eqn for eqn in body.eqns if eqn.outvars}

    def operand_of(name: str, atom: Any) -> Any:
        eqn = producers.get(atom) if isinstance(atom, Var) else None
        return eqn.invars[0] if eqn and builtin_name(eqn) == name else None

    masks: dict[Any, Var] = {}
    for eqn in body.eqns:
        if builtin_name(eqn) == "cond" and _calling_bodies(eqn, compiler) == [False, True]:
            mask = operand_of("reduce_or", operand_of("convert_element_type", eqn.invars[0]))
            if isinstance(mask, Var) and getattr(mask.aval, "dtype", None) == jnp.bool_:
                masks[eqn.invars[0]] = mask
    return masks


def _flag_shape(loop: JaxprEqn, compiler: Compiler) -> tuple[int, ...]:
    """Give each system of a batch a flag of its own, or a shared one would tie them together.

    A while loop must stop for all of them, since the callback may change the values of all.
    """
    if _holds(loop, compiler, "while"):
        return ()
    bodies = _nested_bodies(loop, compiler)
    masks: Iterator[Any] = (x for body in bodies for x in _tested_masks(body, compiler).values())
    shapes = (mask.aval.shape[:1] for mask in masks)
    return next((shape for shape in shapes if shape != (0,)), ())  # an empty flag is never set


def _run_flagged(loop: JaxprEqn, compiler: Compiler, *operands: Any) -> list[Any]:
    """Return the results of `loop` without its callbacks, and then whether it needed one."""
    with jax.disable_jit(False):
        flag = jnp.zeros(_flag_shape(loop, compiler), bool)
        results, flag = _Flagger(compiler).apply(loop, operands, flag)
        return [*results, jnp.any(flag)]


def _raised(flag: Any, mask: Any) -> Any:
    """Set `flag` if any of `mask` is set. They share their first axis if they can."""
    kept = flag.ndim if jnp.shape(mask)[:1] == flag.shape else 0
    return flag | jnp.any(mask, tuple(range(kept, jnp.ndim(mask))))


@dataclass(frozen=True)
class _Flagger:
    """Runs equations again, and passes the flag from each to the next."""

    compiler: Compiler

    def apply(self, eqn: JaxprEqn, operands: Values, flag: Any, mask: Any = None) -> Flagged:
        if not bodies_of(eqn) or not _holds(eqn, self.compiler, "pure_callback", "while"):
            return bind(eqn, *operands), flag
        match builtin_name(eqn):
            case "scan":
                return self._scan(eqn, operands, flag)
            case "while":
                return self._while(eqn, operands, flag)
        return self._cond(eqn, operands, flag, mask)

    def _run(self, body: Any, operands: Values, flag: Any) -> Flagged:
        jaxpr, consts = _flatten(body, self.compiler)
        masks, given = _tested_masks(jaxpr, self.compiler), [*consts, *operands]
        values = dict(zip(jaxpr.invars, given, strict=True))

        def step(eqn: JaxprEqn, *operands: Any) -> list[Any]:
            nonlocal flag
            index = eqn.invars[0] if builtin_name(eqn) == "cond" else None
            mask = values[masks[index]] if isinstance(index, Var) and index in masks else None
            results, flag = self.apply(eqn, operands, flag, mask)
            values.update(zip(eqn.outvars, results, strict=True))
            return results

        return replay(jaxpr, *given, apply=step), flag

    def _scan(self, eqn: JaxprEqn, operands: Values, flag: Any) -> Flagged:
        [body], carries = bodies_of(eqn), carries_of(eqn)

        def step(state: Flagged, rows: Values) -> tuple[Flagged, Values]:
            given = [*operands[: carries.start], *state[0], *rows]
            results, flag = self._run(body, given, state[1])
            return (results[: len(carries)], flag), results[len(carries) :]

        start, stacks = list(operands[carries.start : carries.stop]), operands[carries.stop :]
        steps = eqn.params["length"], eqn.params["reverse"]
        (last, flag), stacks = lax.scan(step, (start, flag), list(stacks), *steps)
        return [*last, *stacks], flag

    def _while(self, eqn: JaxprEqn, operands: Values, flag: Any) -> Flagged:
        """Carry the test too, since it may set the flag. It may have axes, as under `vmap`."""
        (condition, body), carries = bodies_of(eqn), carries_of(eqn)
        tested = eqn.params["cond_nconsts"]

        def with_test(carry: list[Any], flag: Any) -> tuple[list[Any], Any, Any]:
            [test], flag = self._run(condition, [*operands[:tested], *carry], flag)
            return carry, test, flag

        def step(state: tuple[list[Any], Any, Any]) -> tuple[list[Any], Any, Any]:
            old, test, flag = state
            new, flag = self._run(body, [*operands[tested : carries.start], *old], flag)
            return with_test(list(map(partial(_where_going_on, test), new, old)), flag)

        start = with_test(list(operands[carries.start :]), flag)
        last, _, flag = lax.while_loop(lambda state: jnp.any(state[1]) & ~state[2], step, start)
        return last, flag

    def _cond(self, eqn: JaxprEqn, operands: Values, flag: Any, mask: Any) -> Flagged:
        """Take some other branch in place of one that calls back. A lone one needs no `cond`."""
        index, branches = operands[0], bodies_of(eqn)
        calling = _calling_bodies(eqn, self.compiler)
        kept = [number for number, calls in enumerate(calling) if not calls]
        for number in sorted({*range(len(branches))}.difference(kept)):
            is_tested = mask is not None and calling == [False, True]
            flag = _raised(flag, mask if is_tested else index == number)
        among_kept = sum((lax.gt(index, jnp.int32(n)).astype(jnp.int32) for n in kept[:-1]), 0)
        runs = [partial(self._run, branches[number]) for number in kept]
        return lax.switch(among_kept, runs, list(operands[1:]), flag)


def _where_going_on(test: Any, new: Any, old: Any) -> Any:
    if jnp.ndim(test) == 0:
        return new
    return lax.select(lax.broadcast_in_dim(test, jnp.shape(new), range(test.ndim)), new, old)
