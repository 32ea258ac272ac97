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
    Passed,
    Static,
    is_array,
    is_number,
    is_wrapper,
    unwrapped,
)
from fusedsl.attributes import stale_arrays
from fusedsl.errors import FusionError
from fusedsl.escaping import printable
from fusedsl.modules import Modules, is_module, is_opaque_with_modules
from fusedsl.mutation import Watch, held_tracers
from fusedsl.needed import Attempt, with_fewest_static
from fusedsl_primitives import caller_location, hide_from_tracebacks

hide_from_tracebacks(__file__)

LONGEST_NAME = 100  # XLA and the caches name files after a function, with more around it


@dataclass(eq=False)
class Retry(Exception):
    """Leaves `jax.jit` from a trace, to tell the caller what to pass differently."""

    error: Exception | None = None  # which stands, unless Python numbers went in without values
    needed: frozenset[int] = frozenset()  # the positions of numbers that went in traced
    changes_modules: bool = False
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


class Call:
    """A call of `fn`, whose arguments are wrapped, and split if there are `modules`."""

    def __init__(
        self,
        fn: Callable[..., Any],
        parameters: Parameters,
        arguments: Arguments,
        modules: Modules | None,
        may_change_modules: bool,
    ) -> None:
        self.fn, self.parameters = fn, parameters
        self.modules, self.may_change_modules = modules, may_change_modules
        pairs, self.structure = jax.tree.flatten_with_path(arguments, is_wrapper)
        self.leaves = [leaf for _, leaf in pairs]
        self.numbers = {path: leaf for path, leaf in pairs if type(leaf) is Number}
        self.groups = {number.position: _group_of(path) for path, number in self.numbers.items()}
        self.statics = {path: x.value for path, x in pairs if type(x) is Static and x.is_refused}

    def trace(self) -> Trace:
        """Trace the function, or raise Retry."""
        self._check_nothing_is_stale()
        best = self._attempt(frozenset())
        suspects = [x for path, x in self.numbers.items() if self._may_be_needed(path, best)]
        if suspects:
            suspects.sort(key=lambda number: type(number.held.value).__name__)
            likely = {self.groups[x.position]: None for x in suspects if x.traced is None}
            others = dict.fromkeys(
                self.groups[x.position] for x in suspects if x.traced is not None
            )
            best = with_fewest_static(self._attempt, best, list(likely), list(others))
        needed = [x for x in suspects if self.groups[x.position] in best.static]
        if best.error or any(number.traced is not None for number in needed):
            raise Retry(best.error, frozenset(number.position for number in needed))
        return best.trace

    def _may_be_needed(self, path: Any, all_traced: Attempt) -> bool:
        if all_traced.error:
            return True
        if _is_float(value := self.numbers[path].held.value):
            # Where jit would refuse the call, tracing a float in a model must not make a library
            # take it for a weight, as Equinox's filters would.
            return bool(self.statics) and len(path) > 2
        # A `fori_loop` has a gradient only if Python knows its length.
        return type(value) is int and all_traced.while_loops > 0

    def _check_nothing_is_stale(self) -> None:
        for path, value in self.statics.items():
            for inner in stale_arrays(value):
                error = error_at_caller(
                    f"{self.parameters.name(path)}{inner} was changed in place, and JAX still "
                    "holds its earlier contents: assign a new array instead"
                )
                raise Retry(error, is_stale=True)

    def _attempt(self, static: frozenset[Hashable]) -> Attempt:
        def given(leaf: Any) -> Any:
            if type(leaf) is not Number:
                return leaf
            if self.groups[leaf.position] in static:
                return Static(leaf.held.value, is_refused=True)
            return leaf.held.value if leaf.traced is None else leaf.traced

        leaves, found = list(map(given, self.leaves)), []
        wrapped = [
            x for x, leaf in zip(self.leaves, leaves, strict=True) if type(leaf) is not Static
        ]

        # With the user's signature and arguments, JAX's errors name their function and parameters.
        @functools.wraps(self.fn, updated=())
        def on_arrays(*args: Any, **kwargs: Any) -> list[Any]:
            tracers = jax.tree.leaves((args, kwargs))
            numbers = {id(t): x for t, x in zip(tracers, wrapped, strict=True) if type(x) is Number}
            is_refused = bool(self.statics or static)
            results, handed_back = self._results((args, kwargs), numbers, is_refused)
            values, structure = jax.tree.flatten(results)
            # Modules come back whole, and what they keep unchanged need not enter the fusion.
            places = {id(tracer): n for n, tracer in enumerate(tracers) if self.modules}
            found.append((structure, [places.get(id(value)) for value in values], handed_back))
            return [value for value in values if id(value) not in places]

        on_arrays.__name__ = printable(on_arrays.__name__)  # jaxlib takes only what it can encode
        args, kwargs = arguments = jax.tree.unflatten(self.structure, leaves)
        try:
            jaxpr = jax.make_jaxpr(on_arrays)(*args, **kwargs)
        except Retry:
            raise
        except Exception as error:
            return Attempt(static, error=error)
        structure, sources, handed_back = found[0]
        trace = Trace(on_arrays, arguments, jaxpr, structure, sources)
        if any(number.may_get_gradient for number in self.numbers.values()):
            return Attempt(static, trace, handed_back, fusedsl_primitives.count_while_loops(jaxpr))
        return Attempt(static, trace, handed_back)

    def _results(
        self, arguments: Arguments, numbers: dict[int, Number], is_refused: bool
    ) -> tuple[Any, list[int | None]]:
        """Call the function. Return its wrapped results, and the ids of floats that it handed back.

        `numbers` has those that are traced, by the ids of their tracers.
        """
        is_leaf = is_opaque_with_modules if self.modules else is_wrapper
        arguments = self.modules.merge(arguments, is_inner=True) if self.modules else arguments
        given = jax.tree.leaves(arguments, is_leaf)
        modules = list(filter(is_module, given))
        unwatched = modules + [x.value for x in given if type(x) is Static and not x.is_refused]
        args, kwargs = arguments = unwrapped(arguments, is_leaf=is_leaf)
        watch = Watch(arguments, unwatched)
        leaves, structure = jax.tree.flatten(returned := self.fn(*args, **kwargs), is_leaf)
        self._check_nothing_is_lost(watch, returned, leaves)

        floats = {id(x.held.value) for x in self.numbers.values() if _is_float(x.held.value)}
        ids = [id(numbers[id(x)].held.value if id(x) in numbers else x) for x in leaves]
        is_data = [is_array(leaf) or is_module(leaf) for leaf in leaves]
        is_refused |= not all(data or is_number(x) for data, x in zip(is_data, leaves, strict=True))
        for n, leaf in enumerate(leaves if is_refused else ()):  # Python's numbers stay Python's
            if id(leaf) in numbers or not is_data[n]:
                leaves[n] = Static(Passed(numbers[id(leaf)].position) if is_data[n] else leaf)
        results = jax.tree.unflatten(structure, leaves)
        results = self.modules.split((modules, results)) if self.modules else results
        return results, [each if each in floats else None for each in ids]

    def _check_nothing_is_lost(self, watch: Watch, returned: Any, leaves: list[Any]) -> None:
        changes = list(watch.changes(returned))
        if self.may_change_modules and any(change.needs_nnx for change in changes):
            raise Retry(changes_modules=True)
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


def _is_float(value: Any) -> bool:
    return isinstance(value, float | complex)


def _group_of(path: Any) -> Hashable:
    """One field of all the layers in a list is static or traced alike, to spare many traces."""
    if not isinstance(path[-1], jax.tree_util.GetAttrKey):
        return path
    return *path[:2], *(None if type(x) is jax.tree_util.SequenceKey else x for x in path[2:])


def name_of(fn: Any) -> str:
    """A function's name, in the characters that a kernel's symbol may have."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    name = str(getattr(fn, "__name__", type(fn).__name__))
    return re.sub(r"\W+", "_", name, flags=re.ASCII).strip("_")[:LONGEST_NAME] or "function"


def error_at_caller(message: str) -> FusionError:
    location = caller_location()
    return FusionError(message if location is None else f"{location[0]}:{location[1]}: {message}")
