"""`fuse`: the decorator that makes a function one fusion."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, overload

import jax

import fusedsl_primitives
from fusedsl import switches
from fusedsl.arguments import Skeleton, are_arrays, separate
from fusedsl.errors import FusionError
from fusedsl.faults import warn
from fusedsl.frontend.complex_ends import call_on_parts, has_complex_ends
from fusedsl.frontend.evaluate import as_function
from fusedsl.hooks import KernelCompiler
from fusedsl.ir.fusion import Fusion, Pass
from fusedsl.options import Options
from fusedsl.recompiles import RecompileWatch
from fusedsl.tracing import call_on_arrays, check_hashable, error_at_caller, name_of
from fusedsl_primitives import UNSUPPORTED_JAX, hide_from_tracebacks, transparent_jit

hide_from_tracebacks(__file__)

Function = TypeVar("Function", bound=Callable[..., Any])

_NOT_GIVEN: Any = object()
_NEEDS_VALUES = (jax.errors.JAXTypeError, jax.errors.JAXIndexError)


@overload
def fuse(
    fn_or_fusion: Fusion,
    *,
    backend: str | None = None,
    strict: bool = False,
    interpret: bool = False,
    autotune: bool = False,
    passes: Sequence[Pass] = (),
) -> Callable[..., Any]: ...
@overload
def fuse(
    fn_or_fusion: Function,
    *,
    backend: str | None = None,
    strict: bool = False,
    interpret: bool = False,
    autotune: bool = False,
    passes: Sequence[Pass] = (),
) -> Function: ...
@overload
def fuse(
    *,
    backend: str | None = None,
    strict: bool = False,
    interpret: bool = False,
    autotune: bool = False,
    passes: Sequence[Pass] = (),
) -> Callable[[Function], Function]: ...
def fuse(
    fn_or_fusion: Any = _NOT_GIVEN,
    *,
    backend: str | None = None,
    strict: bool = False,
    interpret: bool = False,
    autotune: bool = False,
    passes: Sequence[Pass] = (),
    **unknown: Any,
) -> Any:
    """Compile a JAX function, or a `Fusion`, and all its derivatives into generated kernels.

    Use it as `@fuse`, `@fuse(strict=True)` or `fuse(fn)`. Arguments and results are pytrees. Arrays
    are traced, and other leaves are static: a new value for one compiles the function again.

    Args:
        backend: "cpu", "triton", "mosaic", or "xla" for no fusion. None picks by the platform.
        strict: raise `FusionError` for an operation that would be left to XLA.
        interpret: run the GPU back ends in Pallas's interpreter, on any machine.
        autotune: time a few schedules for each kernel, once, and keep the fastest on disk.
        passes: functions from a Fusion to a Fusion, to run before the built-in ones.
    """
    options = _checked_options(
        backend=backend,
        strict=strict,
        interpret=interpret,
        autotune=autotune,
        passes=passes,
        **unknown,
    )
    if fn_or_fusion is _NOT_GIVEN:
        return functools.partial(_fused, options=options)
    return _fused(fn_or_fusion, options)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Results:
    """Takes results that have static leaves through `jit`."""

    arrays: list[Any]
    rest: _ByIdentity = dataclasses.field(metadata={"static": True})


@dataclass(frozen=True, eq=False)
class _ByIdentity:
    skeleton: Skeleton  # its leaves need not be hashable


def _packed(skeleton: Skeleton, arrays: list[Any]) -> Any:
    return _Results(arrays, _ByIdentity(skeleton)) if skeleton.statics else skeleton.fill(arrays)


def _fused(fn_or_fusion: Any, options: Options) -> Callable[..., Any]:
    if isinstance(fn_or_fusion, Fusion) and has_complex_ends(fn_or_fusion):
        return call_on_parts(fn_or_fusion, functools.partial(_fused, options=options))
    is_by_hand = isinstance(fn_or_fusion, Fusion) and (
        fn_or_fusion.schedule or fn_or_fusion.aliases
    )
    if is_by_hand and not UNSUPPORTED_JAX:
        from fusedsl.by_hand import call_by_hand

        return call_by_hand(fn_or_fusion, options, _fused)
    fn = as_function(fn_or_fusion) if isinstance(fn_or_fusion, Fusion) else fn_or_fusion
    if not callable(fn):
        raise error_at_caller(
            f"fuse takes a function or a Fusion, not {fn!r}; options go by keyword"
        )
    compiler = KernelCompiler(name_of(fn), options)
    owner = fn.__self__ if inspect.ismethod(fn) else fn
    if not separate(owner)[1]:
        return _dispatching(fn, compiler)
    # A model's arrays are arguments. As constants they would go stale when it is trained in place.
    method = _dispatching(fn.__func__ if inspect.ismethod(fn) else type(fn).__call__, compiler)
    return functools.wraps(fn, updated=())(lambda *args, **kwargs: method(owner, *args, **kwargs))


def _dispatching(fn: Callable[..., Any], compiler: KernelCompiler) -> Callable[..., Any]:
    watch = RecompileWatch(compiler.name, fn)

    def stage(skeleton: Skeleton, *arrays: Any) -> Any:
        watch.record(skeleton.fill(arrays))
        if _is_plain_jit(compiler):
            values, results = call_on_arrays(fn, skeleton, arrays, lambda function: function)
            return _packed(results, values)
        try:
            traced, results = call_on_arrays(fn, skeleton, arrays, jax.make_jaxpr)
        except _NEEDS_VALUES:
            if compiler.options.strict or not jax.config.jax_disable_jit:  # type: ignore[attr-defined]
                raise
            args, kwargs = skeleton.fill(arrays)  # as `jax.jit` would, while it is disabled
            return fn(*args, **kwargs)
        return _packed(results, fusedsl_primitives.call_fused(traced, compiler, *arrays))

    def stage_arrays(*arrays: Any) -> Any:
        return dispatch(separate((arrays, {}))[0], *arrays)

    for function in (stage, stage_arrays):
        function.__name__ = function.__qualname__ = compiler.name  # names the module in profiles
    dispatch = transparent_jit(stage, static_argnums=0)
    dispatch_arrays = transparent_jit(stage_arrays)

    @functools.wraps(fn, updated=())
    def fused(*args: Any, **kwargs: Any) -> Any:
        if not kwargs and are_arrays(args):  # spares some microseconds
            results = dispatch_arrays(*args)
        else:
            skeleton, arrays = separate((args, kwargs))
            if skeleton.statics:
                check_hashable(compiler.name, skeleton, (args, kwargs))
            results = dispatch(skeleton, *arrays)
        return results.rest.skeleton.fill(results.arrays) if type(results) is _Results else results

    return fused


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


def _checked_options(**given: Any) -> Options:
    known = [field.name for field in dataclasses.fields(Options)]
    for keyword in given:
        if keyword not in known:
            raise error_at_caller(f"fuse has no option {keyword!r}; it has {', '.join(known)}")
    try:
        return Options(**given)
    except FusionError as error:
        raise error_at_caller(str(error)) from None
