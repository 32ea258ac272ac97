"""`explain`: what a function's fusions compile to, without running anything."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
from jax.extend.core import Jaxpr

from fusedsl.arguments import separate
from fusedsl.errors import FusionError
from fusedsl.options import Options
from fusedsl.report.report import Report
from fusedsl.tracing import name_of
from fusedsl_primitives import expected_site, fusions_in, is_structural, jaxpr_to_compile, variables


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Report the kernels of `fn(*args, **kwargs)`, and what is left to XLA and why.

    `fn` is a fused function or any JAX function that calls some. Where it takes an array, a
    `jax.ShapeDtypeStruct` will do. Results that `fn` does not use are dropped, as under `jax.jit`.
    """
    from fusedsl.compiler import compile_jaxpr  # slow to import

    if not callable(fn):
        raise FusionError(f"explain takes a function and then its arguments, not {fn!r}")
    calls = [eqn.params for eqn in fusions_in(_trace(fn, (args, kwargs)))]
    fusions = [(jaxpr_to_compile(c["jaxpr"], c["compiler"])[0], c["compiler"]) for c in calls]
    programs = [
        compile_jaxpr(jaxpr, compiler.name, _untuned(compiler.options), site=expected_site(jaxpr))
        for jaxpr, compiler in fusions
    ]
    return Report(
        function=name_of(fn),
        fusions=[compiler.name for _, compiler in fusions],
        kernels=[kernel for program in programs for kernel in program.kernels],
        fallbacks=[fallback for program in programs for fallback in program.fallbacks],
        bytes_moved=sum(program.bytes_moved for program in programs),
        minimum_bytes=sum(_minimum_bytes(jaxpr) for jaxpr, _ in fusions),
    )


def _untuned(options: Options) -> Options:
    """Tuning would run kernels. It changes their schedules, and never what they compute."""
    return replace(options, autotune=False)


def _trace(fn: Callable[..., Any], arguments: Any) -> Any:
    skeleton, arrays = separate(arguments)

    def on_arrays(*traced: Any) -> list[Any]:
        args, kwargs = skeleton.fill(traced)
        return separate(fn(*args, **kwargs))[1]

    return jax.make_jaxpr(on_arrays)(*arrays)


def _minimum_bytes(jaxpr: Jaxpr) -> int:
    """What passes only through a loop is counted in the fusion of its body."""
    eqns = [eqn for eqn in jaxpr.eqns if not is_structural(eqn)]
    loops = [eqn for eqn in jaxpr.eqns if is_structural(eqn)]
    made = {var for eqn in eqns for var in eqn.outvars}
    read = {var for eqn in eqns for var in variables(eqn.invars)} - made
    written = made & set(variables([*jaxpr.outvars, *(x for eqn in loops for x in eqn.invars)]))
    arrays = [var.aval for var in read | written if isinstance(var.aval, jax.core.ShapedArray)]
    return sum(math.prod(aval.shape) * aval.dtype.itemsize for aval in arrays)
