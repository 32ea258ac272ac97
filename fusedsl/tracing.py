"""Tracing a user's function for one call, with only the numbers that it needs left static."""

import functools
import re
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax

import fusedsl_primitives
from fusedsl.arguments import (
    Arguments,
    Number,
    Parameters,
    Static,
    is_array,
    is_number,
    is_wrapper,
    unwrapped,
)
from fusedsl.attributes import restorer, stale_arrays
from fusedsl.errors import FusionError
from fusedsl.escaping import printable
from fusedsl.libraries import (
    Modules,
    is_module,
    is_opaque_with_modules,
    leaves_of_equinox,
    modules_in,
    shares_variables,
)
from fusedsl.mutation import Watch, held_tracers
from fusedsl.needed import Attempt, count_held_tracers, with_fewest_static
from fusedsl_primitives import UNSUPPORTED_JAX, caller_location, hide_from_tracebacks

hide_from_tracebacks(__file__)

LONGEST_NAME = 100  # XLA and the caches name files after a function, with more around it
_EQUINOX = "Equinox"  # the group of all numbers in its modules; any other number is a group alone


@dataclass(eq=False)
class Retry(Exception):
    """Leaves `jax.jit` from a trace, to tell the caller what to pass differently."""

    error: Exception | None = None
    wants_numbers: bool = False  # wrapped, with their values
    needed: frozenset[int] = frozenset()  # the positions of numbers that went in traced
    needs_nnx: bool = False
    is_stale: bool = False  # earlier traces hold an array that has changed since


class Trace(NamedTuple):
    function: Callable[..., list[Any]]  # from `arguments` to the arrays that it computes
    arguments: Arguments
    jaxpr: Any
    structure: Any  # of the results
    sources: list[int | None]  # for each result, the leaf of `arguments` that it merely is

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
    may_use_nnx: bool  # instead, if the function turns out to need it
    has_bare_numbers: bool  # or might have

    def __post_init__(self) -> None:
        pairs, self.structure = jax.tree.flatten_with_path(self.arguments, is_wrapper)
        self.leaves = [leaf for _, leaf in pairs]
        self.statics = {path: x.value for path, x in pairs if type(x) is Static and x.is_refused}
        self.numbers = [leaf for leaf in self.leaves if type(leaf) is Number]
        self.groups: dict[int, Hashable] = {x.position: x.position for x in self.numbers}
        fields = leaves_of_equinox(self.arguments) if self.numbers else ()
        self.groups |= {x.position: _EQUINOX for x in fields if type(x) is Number}

    def trace(self) -> Trace:
        """Trace the function, or raise Retry."""
        self._check_nothing_is_stale()
        best = self._attempt_and_undo(frozenset())
        if (best.error or best.hazards) and self.has_bare_numbers:
            raise Retry(wants_numbers=True)
        if (best.error or best.hazards) and self.numbers:
            numbers = sorted(self.numbers, key=lambda number: type(number.held.value).__name__)
            likely = {self.groups[x.position]: None for x in numbers if x.traced is None}
            others = {self.groups[x.position]: None for x in numbers if x.traced is not None}
            best = with_fewest_static(self._attempt_and_undo, best, list(likely), list(others))
        needed = [x for x in self.numbers if self.groups[x.position] in best.static]
        if best.error or any(number.traced is not None for number in needed):
            raise Retry(best.error, needed=frozenset(number.position for number in needed))
        best.redo()
        return best.trace

    def _attempt_and_undo(self, static: frozenset[Hashable]) -> Attempt:
        """Static objects are no copies, and only the attempt that is chosen may change them."""
        objects = list(self.statics.values()) if self.numbers else []  # or there is one attempt
        undo = restorer(objects)
        try:
            return self._attempt(static)._replace(redo=restorer(objects))
        finally:
            undo()

    def _check_nothing_is_stale(self) -> None:
        for path, value in self.statics.items():
            for inner in stale_arrays(value):
                error = error_at_caller(
                    f"{self.parameters.name(path)}{inner} was changed in place, and JAX still "
                    "holds its earlier contents: assign a new array instead"
                )
                raise Retry(error, is_stale=True)

    def _attempt(self, static: frozenset[Hashable]) -> Attempt:
        # A call that jit would refuse has no meaning there to keep, and gets `eqx.filter_jit`'s.
        is_refused, found = bool(self.statics or static), []
        static |= {_EQUINOX} if is_refused else set()

        def given(leaf: Any) -> Any:
            if type(leaf) is not Number:
                return leaf
            if self.groups[leaf.position] in static:
                return Static(leaf.held.value, is_refused=True)
            return leaf.held.value if leaf.traced is None else leaf.traced

        # With the user's signature and arguments, JAX's errors name their function and parameters.
        @functools.wraps(self.fn, updated=())
        def on_arrays(*args: Any, **kwargs: Any) -> list[Any]:
            results, misplaced = self._results((args, kwargs), is_refused)
            values, structure = jax.tree.flatten(results)
            # Modules come back whole, and what they keep unchanged need not enter the fusion.
            tracers = jax.tree.leaves((args, kwargs)) if self.modules else ()
            places = {id(tracer): n for n, tracer in enumerate(tracers)}
            found.append((structure, [places.get(id(value)) for value in values], misplaced))
            return [value for value in values if id(value) not in places]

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
        """Count what a traced number may have spoilt, although the trace went through."""
        if UNSUPPORTED_JAX or not (self.numbers or self.has_bare_numbers):
            return 0
        may_get_gradient = any(number.may_get_gradient for number in self.numbers)
        holders = [trace.structure, *fusedsl_primitives.called_later(trace.jaxpr, may_get_gradient)]
        # A `fori_loop` has a gradient only if Python knows its length.
        loops = fusedsl_primitives.count_while_loops(trace.jaxpr) if may_get_gradient else 0
        return count_held_tracers(holders) + loops

    def _results(self, arguments: Arguments, is_refused: bool) -> tuple[Any, int]:
        """Call the function, and return its wrapped results.

        With them comes the count of tracers that look like numbers in fields of Equinox's modules.
        """
        is_leaf = is_opaque_with_modules if self.modules else is_wrapper
        arguments = self.modules.merge(arguments, is_inner=True) if self.modules else arguments
        given = jax.tree.leaves(arguments, is_leaf)
        modules = list(filter(is_module, given))
        unwatched = modules + [x.value for x in given if type(x) is Static and not x.is_refused]
        args, kwargs = arguments = unwrapped(arguments, is_leaf)
        watch = Watch(arguments, unwatched)
        leaves, structure = jax.tree.flatten(returned := self.fn(*args, **kwargs), is_leaf)
        self._check_nothing_is_lost(watch, returned, leaves)

        others = [n for n, leaf in enumerate(leaves) if not (is_array(leaf) or is_module(leaf))]
        is_refused |= not all(is_number(leaves[n]) for n in others)
        for n in others if is_refused else ():  # and so Python's numbers stay Python's
            leaves[n] = Static(leaves[n])
        results = jax.tree.unflatten(structure, leaves) if is_refused and others else returned
        misplaced = sum(map(may_be_number, leaves_of_equinox(results))) if is_refused else 0
        return self.modules.split((modules, results)) if self.modules else results, misplaced

    def _check_nothing_is_lost(self, watch: Watch, returned: Any, leaves: list[Any]) -> None:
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
            if not is_module(leaf) and not watch.had(held_tracers(leaf).values()):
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
    """A function's name, in the characters that a kernel's symbol may have."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    name = str(getattr(fn, "__name__", type(fn).__name__))
    return re.sub(r"\W+", "_", name, flags=re.ASCII).strip("_")[:LONGEST_NAME] or "function"


def error_at_caller(message: str) -> FusionError:
    location = caller_location()
    return FusionError(message if location is None else f"{location[0]}:{location[1]}: {message}")
