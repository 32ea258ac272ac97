"""Tracing a user's function for one call, with only the numbers that it needs left static."""

import functools
import re
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax

import fusedsl_primitives
from fusedsl.api.arguments import (
    Arguments,
    Number,
    Parameters,
    Static,
    is_array,
    is_number,
    is_wrapper,
    leaf_test,
    unwrap,
)
from fusedsl.api.libraries import Modules, equinox_leaves, is_module, modules_in, shares_variables
from fusedsl.api.mutation import MutationWatch, tracers_inside
from fusedsl.api.needed_numbers import Attempt, count_reachable_tracers, minimize_static
from fusedsl.api.static_args import make_restorer, stale_arrays
from fusedsl.errors import FusionError
from fusedsl.support.escaping import printable
from fusedsl_primitives import UNSUPPORTED_JAX, caller_location

LONGEST_NAME = 100  # XLA and the caches name files after a function, with more around it
_EQUINOX = "Equinox"  # the numbers in its modules are static together, and others one by one


@dataclass(eq=False)
class Retry(Exception):
    """Raised in a trace to leave `jax.jit`, and to tell the caller what to pass differently."""

    error: Exception | None = None
    needed: frozenset[int] | None = None  # wrap all numbers, and make those here static
    needs_nnx: bool = False
    is_stale: bool = False  # earlier traces hold an array that has changed since


class Trace(NamedTuple):
    function: Callable[..., list[Any]]  # from `arguments` to the arrays that it computes
    arguments: Arguments
    jaxpr: Any
    structure: Any  # of the results
    sources: list[int | None]  # for each result, the leaf of `arguments` that it is, if any

    def results(self, computed: list[Any]) -> Any:
        given, made = jax.tree.leaves(self.arguments), iter(computed)
        return self.structure.unflatten(next(made) if n is None else given[n] for n in self.sources)


@dataclass
class Call:
    """A call of `fn`, whose arguments are wrapped, and split if there are `modules`."""

    fn: Callable[..., Any]
    parameters: Parameters
    arguments: Arguments
    modules: Modules | None
    may_use_nnx: bool  # the call may be retried through `nnx.jit`
    has_bare_numbers: bool  # some tracer may be an unwrapped Python number

    def __post_init__(self) -> None:
        pairs, self.structure = jax.tree.flatten_with_path(self.arguments, is_wrapper)
        self.leaves = [leaf for _, leaf in pairs]
        self.statics = {path: x.value for path, x in pairs if type(x) is Static and x.is_refused}
        self.numbers = [leaf for leaf in self.leaves if type(leaf) is Number]
        self.groups: dict[int, Hashable] = {x.position: x.position for x in self.numbers}
        fields = equinox_leaves(self.arguments, is_wrapper) if self.numbers else ()
        self.groups |= {x.position: _EQUINOX for x in fields if type(x) is Number}

    def trace(self) -> Trace:
        """Trace the function, or raise Retry."""
        self._check_nothing_stale()
        best = self._attempt_and_undo(frozenset())
        if (best.error or best.hazards) and self.has_bare_numbers:
            raise Retry(needed=frozenset())  # to learn their values
        if (best.error or best.hazards) and self.numbers:
            numbers = sorted(self.numbers, key=lambda number: type(number.constant.value).__name__)
            likely = {self.groups[x.position]: None for x in numbers if x.traced is None}
            others = {self.groups[x.position]: None for x in numbers if x.traced is not None}
            best = minimize_static(self._attempt_and_undo, best, list(likely), list(others))
        needed = [x for x in self.numbers if self.groups[x.position] in best.static]
        if best.error or any(number.traced is not None for number in needed):
            raise Retry(best.error, needed=frozenset(number.position for number in needed))
        best.redo()
        return best.trace

    def _attempt_and_undo(self, static: frozenset[Hashable]) -> Attempt:
        """Trace once, and undo its changes to static objects: only the chosen trace may stay."""
        objects = list(self.statics.values()) if self.numbers else []  # or there is one attempt
        undo = make_restorer(objects)
        try:
            return self._attempt(static)._replace(redo=make_restorer(objects))
        finally:
            undo()

    def _check_nothing_stale(self) -> None:
        for path, value in self.statics.items():
            for inner in stale_arrays(value):
                error = error_at_caller(
                    f"{self.parameters.name(path)}{inner} was changed in place, and JAX still "
                    "holds its earlier contents: assign a new array instead"
                )
                raise Retry(error, is_stale=True)

    def _attempt(self, static: frozenset[Hashable]) -> Attempt:
        # A call that jit would refuse gets the semantics of `eqx.filter_jit`.
        is_refused, found = bool(self.statics or static), []
        if is_refused:
            static |= {_EQUINOX}

        def given(leaf: Any) -> Any:
            if type(leaf) is not Number:
                return leaf
            if self.groups[leaf.position] in static:
                return Static(leaf.constant.value, is_refused=True)
            return leaf.constant.value if leaf.traced is None else leaf.traced

        # With the user's signature and arguments, JAX's errors name their function and parameters.
        @functools.wraps(self.fn, updated=())
        def on_arrays(*args: Any, **kwargs: Any) -> list[Any]:
            results, misplaced = self._call_function((args, kwargs), is_refused)
            values, structure = jax.tree.flatten(results)
            # Modules come back whole, and what they keep unchanged need not enter the fusion.
            tracers = jax.tree.leaves((args, kwargs)) if self.modules else ()
            positions = {id(tracer): n for n, tracer in enumerate(tracers)}
            found.append((structure, [positions.get(id(value)) for value in values], misplaced))
            return [value for value in values if id(value) not in positions]

        on_arrays.__name__ = printable(on_arrays.__name__)  # jaxlib takes only what it can encode
        try:
            args, kwargs = arguments = jax.tree.unflatten(self.structure, map(given, self.leaves))
            jaxpr = jax.make_jaxpr(on_arrays)(*args, **kwargs)
        except Retry:
            raise
        except Exception as error:
            return Attempt(static, error=error)
        structure, sources, misplaced = found[0]
        trace = Trace(on_arrays, arguments, jaxpr, structure, sources)
        return Attempt(static, trace, misplaced + self._count_hazards(trace))

    def _count_hazards(self, trace: Trace) -> int:
        """Count what a traced number may have broken, although the trace succeeded."""
        if UNSUPPORTED_JAX or not (self.numbers or self.has_bare_numbers):
            return 0
        may_get_gradient = any(number.may_get_gradient for number in self.numbers)
        holders = [trace.structure, *fusedsl_primitives.called_later(trace.jaxpr, may_get_gradient)]
        # A `fori_loop` has a gradient only if Python knows its length.
        loops = fusedsl_primitives.count_while_loops(trace.jaxpr) if may_get_gradient else 0
        return count_reachable_tracers(holders) + loops

    def _call_function(self, arguments: Arguments, is_refused: bool) -> tuple[Any, int]:
        """Call the function. Return its wrapped results, and a count of traced Equinox fields."""
        is_leaf = leaf_test(self.modules is not None)
        arguments = self.modules.merge(arguments, is_inner=True) if self.modules else arguments
        given = jax.tree.leaves(arguments, is_leaf)
        modules = list(filter(is_module, given))
        unwatched = modules + [x.value for x in given if type(x) is Static and not x.is_refused]
        args, kwargs = arguments = unwrap(arguments, is_leaf)
        watch = MutationWatch(arguments, unwatched)
        leaves, structure = jax.tree.flatten(returned := self.fn(*args, **kwargs), is_leaf)
        self._check_nothing_lost(watch, returned, leaves)

        others = [n for n, leaf in enumerate(leaves) if not (is_array(leaf) or is_module(leaf))]
        is_refused |= not all(is_number(leaves[n]) for n in others)
        results = returned
        if is_refused and others:
            for n in others:  # so Python's numbers stay Python's
                leaves[n] = Static(leaves[n])
            results = jax.tree.unflatten(structure, leaves)
        fields = equinox_leaves(results, is_wrapper) if is_refused else ()
        misplaced = sum(map(may_be_number, fields))
        return self.modules.split((modules, results)) if self.modules else results, misplaced

    def _check_nothing_lost(self, watch: MutationWatch, returned: Any, leaves: list[Any]) -> None:
        changes = list(watch.changes(returned))
        is_stateful = any(change.is_of_module for change in changes)
        if self.may_use_nnx and (is_stateful or shares_variables(modules_in(returned))):
            raise Retry(needs_nnx=True)
        for change in changes:
            if not change.is_returned:
                where = self.parameters.name(change.path) + change.attribute
                raise error_at_caller(
                    f"{name_of(self.fn)} changes one of its arguments in place, at {where}. That "
                    "cannot reach the caller, and would be lost: return what it changes"
                )
        for leaf in leaves:
            if not is_module(leaf) and not watch.came_in_with(tracers_inside(leaf).values()):
                raise error_at_caller(
                    f"{name_of(self.fn)} returns arrays inside an object that is not a pytree: "
                    "register its class, for instance with jax.tree_util.register_dataclass"
                )


def may_be_number(leaf: Any) -> bool:
    """Tell whether `leaf` is a tracer of the type that a Python number gets."""
    aval: Any = leaf.aval if isinstance(leaf, jax.core.Tracer) else None
    return getattr(aval, "shape", None) == () and (
        aval.dtype == bool or getattr(aval, "weak_type", False)
    )


def name_of(fn: Any) -> str:
    """Return a function's name, in the characters that a kernel's symbol may have."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    name = str(getattr(fn, "__name__", type(fn).__name__))
    return re.sub(r"\W+", "_", name, flags=re.ASCII).strip("_")[:LONGEST_NAME] or "function"


def error_at_caller(message: str) -> FusionError:
    location = caller_location()
    return FusionError(message if location is None else f"{location[0]}:{location[1]}: {message}")
