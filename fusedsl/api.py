"""`fuse`: the decorator that makes a function one fusion."""

import dataclasses
import functools
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeVar, overload

import jax
from jax.extend.core import Jaxpr, Var

from fusedsl.arguments import Skeleton, separate
from fusedsl.compiler import compile_jaxpr
from fusedsl.errors import FusionError
from fusedsl.frontend.evaluate import as_function
from fusedsl.ir.fusion import Fusion
from fusedsl.options import Options
from fusedsl.segment.placement import left_to_xla
from fusedsl.segment.saving import choose_saved
from fusedsl_primitives import (
    Site,
    call_fused,
    caller_location,
    hide_from_tracebacks,
    transparent_jit,
)

hide_from_tracebacks(__file__)

Function = TypeVar("Function", bound=Callable[..., Any])

_NOT_GIVEN: Any = object()


@overload
def fuse(
    fn_or_fusion: Fusion,
    *,
    backend: str | None = None,
    strict: bool = False,
    interpret: bool = False,
) -> Callable[..., Any]: ...
@overload
def fuse(
    fn_or_fusion: Function,
    *,
    backend: str | None = None,
    strict: bool = False,
    interpret: bool = False,
) -> Function: ...
@overload
def fuse(
    *, backend: str | None = None, strict: bool = False, interpret: bool = False
) -> Callable[[Function], Function]: ...
def fuse(
    fn_or_fusion: Any = _NOT_GIVEN,
    *,
    backend: str | None = None,
    strict: bool = False,
    interpret: bool = False,
    **unknown: Any,
) -> Any:
    """Compile a JAX function, or a `Fusion`, and all its derivatives into generated kernels.

    Use it as `@fuse`, `@fuse(strict=True)` or `fuse(fn)`. Arguments and results are pytrees. Arrays
    are traced, and other leaves are static: a new value for one compiles the function again.

    Args:
        backend: "cpu", "triton", "mosaic", or "xla" for no fusion. None picks by the platform.
        strict: raise `FusionError` for an operation that would be left to XLA.
        interpret: run the GPU back ends in Pallas's interpreter, on any machine.
    """
    options = _checked_options(backend=backend, strict=strict, interpret=interpret, **unknown)
    if fn_or_fusion is _NOT_GIVEN:
        return functools.partial(_fused, options=options)
    return _fused(fn_or_fusion, options)


@dataclass(frozen=True)
class KernelCompiler:
    """What the fusion primitive carries: a `fusedsl_primitives.Compiler`."""

    name: str
    options: Options

    def renamed(self, name: str) -> Self:
        return dataclasses.replace(self, name=name)

    def choose_saved(self, forward: Jaxpr, needed: Sequence[Var]) -> list[Var]:
        return choose_saved(forward, needed, self.left_to_xla(forward))

    def left_to_xla(self, jaxpr: Jaxpr) -> Collection[int]:
        if self.options.backend == "xla":
            return range(len(jaxpr.eqns))
        return () if self.options.strict else left_to_xla(jaxpr)

    def run(self, jaxpr: Jaxpr, site: Site, *args: Any) -> Sequence[Any]:
        return compile_jaxpr(jaxpr, self.name, self.options, site=site)(*args)


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class _Results:
    """Takes the static part of the results through `jit`. It need not be hashable."""

    skeleton: Skeleton


def _fused(fn_or_fusion: Any, options: Options) -> Callable[..., Any]:
    fn = as_function(fn_or_fusion) if isinstance(fn_or_fusion, Fusion) else fn_or_fusion
    if not callable(fn):
        raise _error(f"fuse takes a function or a Fusion, not {fn!r}; options go by keyword")
    compiler = KernelCompiler(name_of(fn), options)

    def stage(skeleton: Skeleton, *arrays: Any) -> tuple[_Results, list[Any]]:
        traced, results = _trace(fn, skeleton, arrays)
        return _Results(results), call_fused(traced, compiler, *arrays)

    stage.__name__ = stage.__qualname__ = compiler.name  # names the module in profiles
    dispatch = transparent_jit(stage, static_argnums=0)

    @functools.wraps(fn, updated=())
    def fused(*args: Any, **kwargs: Any) -> Any:
        skeleton, arrays = separate((args, kwargs))
        if skeleton.statics:
            _check_hashable(compiler.name, skeleton, (args, kwargs))
        results, values = dispatch(skeleton, *arrays)
        return results.skeleton.fill(values)

    return fused


def _trace(fn: Callable[..., Any], skeleton: Skeleton, arrays: Any) -> tuple[Any, Skeleton]:
    """A jaxpr from the arrays among the arguments to those among the results; and the rest."""
    result_skeletons = []

    # With the user's signature and arguments, JAX's errors name their function and parameters.
    @functools.wraps(fn, updated=())
    def on_arrays(*traced_args: Any, **traced_kwargs: Any) -> list[Any]:
        args, kwargs = arguments = skeleton.fill(jax.tree.leaves((traced_args, traced_kwargs)))
        before = _state_of(arguments)
        results, values = separate(fn(*args, **kwargs))
        _check_unchanged(name_of(fn), before, _state_of(arguments))
        _check_no_hidden_arrays(name_of(fn), results, before)
        result_skeletons.append(results)
        return values

    args, kwargs = skeleton.fill_without_statics(arrays)
    return jax.make_jaxpr(on_arrays)(*args, **kwargs), result_skeletons[0]


def name_of(fn: Any) -> str:
    """A function's name, in the characters that a kernel's symbol may have."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    name = str(getattr(fn, "__name__", type(fn).__name__))
    return re.sub(r"\W+", "_", name, flags=re.ASCII).strip("_") or "function"


def _checked_options(**given: Any) -> Options:
    known = [field.name for field in dataclasses.fields(Options)]
    for keyword in given:
        if keyword not in known:
            raise _error(f"fuse has no option {keyword!r}; it has {', '.join(known)}")
    try:
        return Options(**given)
    except FusionError as error:
        raise _error(str(error)) from None


def _check_hashable(name: str, skeleton: Skeleton, arguments: Any) -> None:
    for static in skeleton.statics:
        try:
            hash(static.value)
        except TypeError:
            (group, *path), _ = jax.tree.leaves_with_path(arguments)[static.position]
            where = ("args", "kwargs")[group.idx] + jax.tree_util.keystr(tuple(path))
            raise _error(
                f"{name} got an unhashable {type(static.value).__name__} as {where}. What is not "
                "an array is static and must be hashable: freeze it, or register it as a pytree"
            ) from None


@dataclass(frozen=True)
class _State:
    """All that a function could change in its arguments and the caller would never see."""

    structure: Any
    contents: list[Any]  # the leaves, then the tracers that static leaves hold


def _state_of(arguments: Any) -> _State:
    skeleton, arrays = separate(arguments)
    statics = [static.value for static in skeleton.statics]
    return _State(skeleton.structure, [*arrays, *statics, *_tracers_held_by(skeleton)])


def _tracers_held_by(skeleton: Skeleton) -> list[Any]:
    attributes = [
        dict(getattr(static.value, "__dict__", {})).values() for static in skeleton.statics
    ]
    return [x for values in attributes for x in values if isinstance(x, jax.core.Tracer)]


def _check_unchanged(name: str, before: _State, after: _State) -> None:
    same_contents = list(map(id, before.contents)) == list(map(id, after.contents))
    if before.structure != after.structure or not same_contents:
        raise _error(
            f"{name} changes one of its arguments in place. A fused function works on a copy, "
            "so the change would be lost: return the new value instead"
        )


def _check_no_hidden_arrays(name: str, results: Skeleton, arguments: _State) -> None:
    given = set(map(id, arguments.contents))
    if any(id(tracer) not in given for tracer in _tracers_held_by(results)):
        raise _error(
            f"{name} returns arrays inside an object that is not a pytree: "
            "register its class, for instance with jax.tree_util.register_dataclass"
        )


def _error(message: str) -> FusionError:
    location = caller_location()
    return FusionError(message if location is None else f"{location[0]}:{location[1]}: {message}")
