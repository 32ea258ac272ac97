"""The fused function: a `jax.jit`, which is called again in another way if it refuses a call."""

import functools
import gc
import sys
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax

from fusedsl.api.arguments import (
    ARRAY_TYPES,
    NUMBERS,
    AheadOfTime,
    Arguments,
    Number,
    Static,
    is_array,
    is_number,
    is_wrapper,
    leaf_test,
    unwrap,
)
from fusedsl.api.hooks import KernelCompiler
from fusedsl.api.libraries import imported_nnx, is_module, is_nnx
from fusedsl.api.staging import CALLED, Stager, is_nested_deeply
from fusedsl.api.tracing import Retry, error_at_caller
from fusedsl_primitives import is_staging, is_transformed, transparent_jit, with_short_traceback


class _Plan(NamedTuple):
    """How the calls with one structure of arguments go through jit."""

    fixed: frozenset[int] | None = None  # positions of static numbers; None wraps no number
    has_modules: bool = False  # and so goes through `nnx.jit`


class Fused:
    """What `fuse` returns. It has the methods of a jitted function.

    Args:
        compiler: None for a function that only calls fused ones.
        owner: a model, which `fn` gets as a first argument that the caller does not pass.
        traced: the types of Python numbers that are traced.
    """

    # A decorator around this function copies its `__dict__`, so our own state lives in slots.
    __slots__ = (
        *("__dict__", "__weakref__", "_fast_path", "_first_plan", "_init_args", "_jit_options"),
        *("_jits", "_owner", "_plans", "_stager", "_traced_types"),
    )

    def __init__(
        self,
        fn: Callable[..., Any],
        compiler: KernelCompiler | None,
        jit_options: Mapping[str, Any],
        owner: tuple[Any, ...] = (),
        traced: tuple[type, ...] = NUMBERS,
    ) -> None:
        self._init_args = fn, compiler, jit_options, owner, traced
        functools.update_wrapper(self, types.MethodType(fn, *owner) if owner else fn, updated=())
        self._owner, self._traced_types = owner, traced
        self._jit_options = _normalize_options(jit_options, len(owner))
        self._stager = Stager(fn, compiler, self._jit_options)
        self._jits: dict[tuple[bool, int], Any] = {}
        self._plans: dict[Any, _Plan] = {}
        has_modules = any(is_nnx(x, "StateSharding") for x in self._shardings())
        self._first_plan = _Plan(has_modules=has_modules)
        jitted = self._jit_for(has_modules, 0)  # at once, so that jit checks its options
        self._fast_path = jitted if not (owner or has_modules) and traced == NUMBERS else None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if jax.config.jax_disable_jit:  # type: ignore[attr-defined]
            return self._stager.fn(*self._owner, *args, **kwargs)
        retry, fast_path = None, self._fast_path
        if fast_path is not None and not is_transformed():  # jit takes most calls as they are
            try:
                results = fast_path(*args, **kwargs)
            except Retry as signal:
                retry = signal
            except (TypeError, OverflowError):  # jit has refused a leaf
                pass
            else:
                return unwrap(results) if self._stager.has_static_results else results
        return self._call_with_retries("__call__", (args, kwargs), retry)

    def trace(self, /, *args: Any, **kwargs: Any) -> Any:
        """Trace the function for these arguments, as a jitted function's `trace` does."""
        return self._call_with_retries("trace", (args, kwargs))

    def lower(self, /, *args: Any, **kwargs: Any) -> Any:
        """Lower the function for these arguments, as a jitted function's `lower` does."""
        return self.trace(*args, **kwargs).lower()

    def eval_shape(self, /, *args: Any, **kwargs: Any) -> Any:
        """Return the shapes and types of the results, and compute nothing."""
        return self._call_with_retries("eval_shape", (args, kwargs))

    def clear_cache(self) -> None:
        """Forget every trace and compilation of the function."""
        for jitted in self._jits.copy().values():  # another thread may be adding one
            getattr(jitted, "jitted_fn", jitted).clear_cache()
        self._stager.has_traces = False
        self._stager.watch.variants.clear()
        self._plans.clear()

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __repr__(self) -> str:
        return f"<fused {self.__wrapped__!r}>"  # type: ignore[attr-defined]

    def __reduce__(self) -> Any:
        """Pickle by name, as a function, if the name leads back here."""
        name, found = getattr(self, "__qualname__", ""), sys.modules.get(self.__module__)
        for part in name.split("."):
            found = getattr(found, part, None)
        return name if found is self else (Fused, self._init_args)

    @with_short_traceback
    def _call_with_retries(self, method: str, given: Arguments, retry: Retry | None = None) -> Any:
        """Call a method of the jitted function, and again for as long as its trace raises Retry.

        `retry` is what the fast path has raised already, if anything.
        """
        given = (*self._owner, *given[0]), given[1]
        arguments = self._stager.parameters.map_picked(lambda x: Static(x, x), given)
        leaves, structure = jax.tree.flatten(arguments)
        if retry is not None and not all(is_array(x) or is_number(x) for x in leaves):
            retry = None  # jit takes any object with a `dtype` for an array, until it is traced
        key = structure, *(leaf for leaf in leaves if type(leaf) is str)
        # What other calls needed must not restrict a function that is compiled ahead of time.
        plans = {} if method == "trace" else self._plans
        while True:
            plan = plans.get(key, self._first_plan) if plans else self._first_plan  # skips a hash
            if retry is None:
                try:
                    if plan.has_modules:
                        leaves, structure = jax.tree.flatten(arguments, is_module)
                    return self._call_by_plan(method, given, leaves, structure, plan)
                except Retry as signal:
                    retry = signal
            if retry.is_stale and self._stager.has_traces:
                self.clear_cache()
                gc.collect()
                plans[key] = plan
            elif retry.error is not None:
                raise retry.error
            elif retry.needs_nnx:
                plans[key] = _Plan(has_modules=True)
            elif retry.needed is not None:
                plans[key] = plan._replace(fixed=retry.needed.union(plan.fixed or ()))
            retry = None

    def _call_by_plan(
        self, method: str, given: Arguments, leaves: list[Any], structure: Any, plan: _Plan
    ) -> Any:
        is_traced = method == "__call__" and is_transformed()
        wrapped = self._wrap_leaves(leaves, structure, plan, is_traced)
        if wrapped is not None:
            given = self._unflatten(structure, wrapped, given, may_be_bare=plan.fixed is None)
        args, kwargs = given
        jitted = self._jit_for(plan.has_modules, len(args))
        call = jitted if method == "__call__" else getattr(jitted, method)
        # Without jit's cache, searches for needed numbers would multiply.
        is_simple = not (wrapped or self._jit_options or plan.has_modules)
        if is_traced and is_simple and is_nested_deeply() and is_staging():
            call = jitted.__wrapped__
        before = CALLED.set((self._stager, given))
        try:
            results = call(*args, **kwargs)
        finally:
            CALLED.reset(before)
        if (wrapped or plan.has_modules) and not is_traced:
            self._fast_path = None
        is_leaf = leaf_test(plan.has_modules)
        if method != "trace":
            return unwrap(results, is_leaf) if self._stager.has_static_results else results
        wrappers = [leaf if is_wrapper(leaf) else None for leaf in wrapped or ()]
        is_bare = not (wrapped or self._owner or self._stager.has_static_results)
        return results if is_bare else AheadOfTime(results, self._owner, wrappers, is_leaf)

    def _wrap_leaves(
        self, leaves: list[Any], structure: Any, plan: _Plan, is_traced: bool
    ) -> list[Any] | None:
        """Return the leaves as jit is to get them, or None if it can have them as they are."""
        if ARRAY_TYPES.issuperset(map(type, leaves)):
            return None
        # jit would close over a model, and so leave its numbers alone.
        owned = structure.children()[0].children()[0].num_leaves if self._owner else 0
        fixed = range(len(leaves)) if is_traced and is_staging() else plan.fixed or ()
        wrapped, is_bare = list(leaves), plan.fixed is None and not is_traced
        for n, leaf in enumerate(leaves):
            if is_array(leaf) or (plan.has_modules and is_module(leaf)):
                continue
            if is_module(leaf):  # one that is no pytree
                raise Retry(needs_nnx=True)
            if is_number(leaf) and isinstance(leaf, self._traced_types) and n >= owned:
                wrapped[n] = number = Number.of(leaf, n, n in fixed, is_traced)
                is_bare &= number.traced is not None
            else:
                self._check_hashable(leaf, structure, n)
                wrapped[n], is_bare = Static.of(leaf, is_refused=not is_number(leaf)), False
        return None if is_bare or not any(map(is_wrapper, wrapped)) else wrapped

    def _check_hashable(self, leaf: Any, structure: Any, position: int) -> None:
        try:
            hash(leaf)
        except TypeError:
            numbered = structure.unflatten(range(structure.num_leaves))
            where = self._stager.parameters.name(jax.tree.leaves_with_path(numbered)[position][0])
            raise error_at_caller(
                f"{self._stager.name} got an unhashable {type(leaf).__name__} as {where}. What is "
                "no array or number is static and must be hashable: freeze it, or register it as "
                "a pytree"
            ) from None

    def _unflatten(
        self, structure: Any, wrapped: list[Any], given: Arguments, may_be_bare: bool
    ) -> Arguments:
        try:
            arguments = structure.unflatten(wrapped)
        except (TypeError, AttributeError):  # a class computes with its leaves as it is rebuilt
            if not may_be_bare or any(type(leaf) is Static for leaf in wrapped):
                raise
            return given
        return self._stager.parameters.map_picked(lambda static: static.value, arguments)

    def _shardings(self) -> list[Any]:
        options = [self._jit_options.get(key) for key in ("in_shardings", "out_shardings")]
        return jax.tree.leaves(options, is_module)

    def _jit_for(self, has_modules: bool, count: int) -> Any:
        """Return the jitted function for a call with `count` positional arguments."""
        key = has_modules, count if self._owner else 0
        if key not in self._jits:
            options, shardings = dict(self._jit_options), self._jit_options.get("in_shardings")
            if self._owner and count and shardings is not None:
                is_each = isinstance(shardings, tuple | list)
                rest = count - 1 - len(options.get("static_argnums") or ())
                options["in_shardings"] = None, *(shardings if is_each else [shardings] * rest)
            # Shardings in the shape of a model are jax.jit's habit, which nnx.jit does not take.
            may_use_nnx = not (has_modules or any(map(is_module, self._shardings())))
            stage = self._stager.make_stage(has_modules, may_use_nnx)
            jit = imported_nnx().jit if has_modules else jax.jit
            self._jits[key] = transparent_jit(stage, jit, **options)
        return self._jits[key]


def _normalize_options(jit_options: Mapping[str, Any], shift: int) -> dict[str, Any]:
    """Return jit's options with tuples of arguments, whose numbers are moved up by `shift`."""
    options = dict(jit_options)
    for key in ("static_argnums", "static_argnames", "donate_argnums", "donate_argnames"):
        if (given := options.get(key)) is not None:
            items = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
            options[key] = tuple(x + shift if type(x) is int and x >= 0 else x for x in items)
    return options
