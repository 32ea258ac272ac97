"""What `jax.jit` traces in place of the user's function: a call of the fusion primitive."""

import functools
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import jax

import fusedsl_primitives
from fusedsl.api.arguments import Arguments, Parameters, Static, is_number, is_wrapper, leaf_test
from fusedsl.api.hooks import KernelCompiler
from fusedsl.api.libraries import Modules, modules_in, shares_variables
from fusedsl.api.recompiles import RecompileWatch
from fusedsl.api.tracing import Call, Retry, Trace, error_at_caller, may_be_number, name_of
from fusedsl.support import switches
from fusedsl.support.faults import warn
from fusedsl_primitives import UNSUPPORTED_JAX

# The Stager that is being called and its untraced arguments, which a trace cannot see otherwise.
CALLED: ContextVar[tuple["Stager", Arguments] | None] = ContextVar("called", default=None)
# About how many more frames a fused call takes than a jitted one. It must stay below the whole of
# what the call takes, or an endless recursion would never reach the limit.
EXTRA_FRAMES = 16
CACHED_LEVELS = 4  # deeper calls bypass jit's dispatch, whose C frames have a fixed limit

_DEPTH = ContextVar("depth", default=0)
_LOCK = threading.Lock()


class Stager:
    """Makes the functions that jit traces for one fused function, and records their traces."""

    def __init__(
        self, fn: Callable[..., Any], compiler: KernelCompiler | None, options: Mapping[str, Any]
    ) -> None:
        self.fn, self.compiler = fn, compiler
        self.parameters, self.donated = (
            Parameters.of(fn, options.get(f"{kind}_argnums"), options.get(f"{kind}_argnames"))
            for kind in ("static", "donate")
        )
        self.name = compiler.name if compiler else name_of(fn)
        self.watch = RecompileWatch(self.name, self.parameters)
        self.has_traces = False
        self.has_static_results = False  # in any trace so far

    def make_stage(self, has_modules: bool, may_use_nnx: bool) -> Callable[..., Any]:
        """Make the function for `nnx.jit` if `has_modules`, and else for `jax.jit`."""

        @functools.wraps(self.fn, updated=())
        def stage(*args: Any, **kwargs: Any) -> Any:
            arguments = self.parameters.map_picked(lambda x: Static(x, x), (args, kwargs))
            is_bare = self._inspect_call(arguments, has_modules, may_use_nnx)
            self.watch.record(arguments)
            modules = Modules() if has_modules else None
            with modules.context() if modules else nullcontext(), one_level_deeper():
                arguments = modules.split(arguments) if modules else arguments
                call = Call(self.fn, self.parameters, arguments, modules, may_use_nnx, is_bare)
                trace = call.trace()
                results = trace.results(self._call_traced(trace))
                self.has_traces = True
                if any(map(is_wrapper, jax.tree.leaves(results, is_wrapper))):
                    self.has_static_results = True
                return modules.merge(results, is_inner=False)[1] if modules else results

        stage.__name__ = stage.__qualname__ = self.name  # names the module in profiles
        return stage

    def _inspect_call(self, arguments: Arguments, has_modules: bool, may_use_nnx: bool) -> bool:
        """Tell whether the call may have unwrapped numbers. Raise Retry if it needs `nnx.jit`."""
        stager, given = CALLED.get() or (None, arguments)
        if stager is not self:
            if may_use_nnx and modules_in(arguments):
                raise Retry()  # a second call will show them
            return any(map(may_be_number, jax.tree.leaves(arguments, is_wrapper)))
        given = self.parameters.map_picked(Static, given)
        if may_use_nnx and (modules := modules_in(given)):
            kept = modules_in(self.donated.map_picked(Static, given))
            if shares_variables(modules) or len(kept) < len(modules):
                raise Retry(needs_nnx=True)
        return any(map(is_number, jax.tree.leaves(given, leaf_test(has_modules))))

    def _call_traced(self, trace: Trace) -> list[Any]:
        if self.compiler is None or _is_plain_jit(self.compiler):
            args, kwargs = trace.arguments
            return fusedsl_primitives.transparent_jit(trace.function)(*args, **kwargs)
        operands = jax.tree.leaves(trace.arguments)
        return fusedsl_primitives.call_fused(trace.jaxpr, self.compiler, *operands)


def _is_plain_jit(compiler: KernelCompiler) -> bool:
    """Tell whether fusion is off. Unless the user turned it off, warn, or raise if strict."""
    if switches.is_on(switches.DISABLE):
        return True
    if UNSUPPORTED_JAX and compiler.options.strict:
        raise error_at_caller(f"{compiler.name} is strict, and {UNSUPPORTED_JAX}")
    if UNSUPPORTED_JAX:
        _warn_of_unsupported_jax()
    return bool(UNSUPPORTED_JAX)


@functools.cache
def _warn_of_unsupported_jax() -> None:
    warn(f"{UNSUPPORTED_JAX}, so fuse is a plain jax.jit. Upgrade fusedsl, or use an older JAX.")


@contextmanager
def one_level_deeper() -> Iterator[None]:
    _raise_recursion_limit(EXTRA_FRAMES)
    before = _DEPTH.set(_DEPTH.get() + 1)
    try:
        yield
    finally:
        _DEPTH.reset(before)
        _raise_recursion_limit(-EXTRA_FRAMES)


def is_nested_deeply() -> bool:
    return _DEPTH.get() >= CACHED_LEVELS


def _raise_recursion_limit(frames: int) -> None:
    with _LOCK:
        sys.setrecursionlimit(sys.getrecursionlimit() + frames)
