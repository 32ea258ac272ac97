"""FUSEDSL_CHECK: runs each fused call beside plain JAX, and names the first wrong kernel."""

import functools
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr

from fusedsl.backends.xla.evaluate import evaluate, reduce_arrays
from fusedsl.checking.estimates import difference
from fusedsl.checking.reference import estimate_results
from fusedsl.ir.dtypes import F64, I64, U32, U64
from fusedsl.ir.edit.cloner import rewrite
from fusedsl.ir.fusion import Expr, describe
from fusedsl.ir.monoids import CombinePartials
from fusedsl.ir.tensor import TensorView, redefine
from fusedsl.program.program import CompiledKernel, KernelCall, Program
from fusedsl.support.faults import warn
from fusedsl_primitives.inlining import flatten_to_operands


@dataclass(frozen=True)
class _Comparison:
    """A kernel or a whole call, with the jaxpr that says what it should compute."""

    subject: str
    jaxpr: Jaxpr
    consts: Sequence[Any] = ()
    left_to_xla: Container[int] = ()

    def first_difference(self, operands: Any, results: Any, on_gpu: bool) -> str | None:
        expected = estimate_results(self.jaxpr, [*self.consts, *operands], self.left_to_xla, on_gpu)
        for number, (result, allowed) in enumerate(zip(results, expected, strict=True)):
            if allowed is not None and (text := difference(result, allowed)):
                return f"{self.subject} differs from plain JAX in result {number}: {text}"
        return None


def with_runtime_check(
    program: Program, jaxpr: Jaxpr | None, left_to_xla: Container[int], on_gpu: bool
) -> Callable[..., list[Any]]:
    """Return `program` with the check. `jaxpr` is its source, or None after the user's passes."""

    def run(*args: Any) -> list[Any]:
        calls: list[tuple[_Comparison, Any, Any]] = []  # each with its operands and results
        recording = rewrite(program.fusion, functools.partial(_record_kernel_calls, calls))
        results = evaluate(recording, *args)
        if jaxpr is not None:
            subject = f"no kernel of {program.fusion.name} differs alone, but the whole call"
            calls.append((_Comparison(subject, jaxpr, (), left_to_xla), args, results))
        calls = [call for call in calls if all(map(_is_array, jax.tree.leaves(call[1:])))]
        compare = functools.partial(_compare, [call[0] for call in calls], on_gpu, set())
        _call_back(compare, [call[1:] for call in calls])
        return results

    return run


def _call_back(function: Callable[[Any], None], values: Any) -> None:
    leaves, tree = jax.tree.flatten(values)
    sent = list(map(_encode_for_host, leaves))
    readers = [reader for _, reader in sent]

    def on_host(*arrays: Any) -> None:
        read = (reader(x) for reader, x in zip(readers, arrays, strict=True))
        function(jax.tree.unflatten(tree, read))

    jax.debug.callback(on_host, *(array for array, _ in sent))


def _encode_for_host(value: Any) -> tuple[Any, Callable[[Any], Any]]:
    """Return an array and its decoder, since a callback unwraps keys and may narrow 64 bits."""
    dtype = value.dtype
    if jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key):
        wrap = functools.partial(jax.random.wrap_key_data, impl=jax.random.key_impl(value))
        return jax.random.key_data(value), wrap
    if dtype in (F64, I64, U64):
        words = lax.bitcast_convert_type(value, U32)
        return words, lambda words: np.ascontiguousarray(words).view(dtype)[..., 0]
    return value, np.asarray


def _is_array(value: Any) -> bool:
    aval = jax.typeof(value)
    return isinstance(aval, jax.core.ShapedArray) and aval.dtype != jax.dtypes.float0


def _compare(comparisons: Any, on_gpu: bool, reported: set[str], values: Any) -> None:
    """Warn of the first difference. A function that is called in a loop is reported once."""
    for comparison, (operands, results) in zip(comparisons, values, strict=True):
        with jax.debug_nans(False), jax.debug_infs(False):
            text = None if reported else comparison.first_difference(operands, results, on_gpu)
        if text:
            reported.add(text)
            warn(f"fusedsl: {text}")


def _record_kernel_calls(
    calls: list[Any], expr: Expr, inputs: Sequence[TensorView]
) -> Sequence[TensorView]:
    if not isinstance(expr, KernelCall):
        return redefine(expr, inputs)

    def run(*operands: Any) -> list[Any]:
        results = expr.run(*operands)
        for source, own, buffers in expr.by_member(operands, results):
            calls.append((_comparison_for(source, own), own, _final_results(source, buffers)))
        return results

    return redefine(replace(expr, run=run), inputs)


def _comparison_for(source: CompiledKernel, operands: Sequence[Any]) -> _Comparison:
    traced = jax.make_jaxpr(functools.partial(evaluate, source.fusion))(*operands)
    jaxpr, consts = flatten_to_operands(traced)
    last = source.part.fusion.outputs[-1].definition
    where = describe(last.location if last else None)
    return _Comparison(f"the kernel {source.report.name}, from {where},", jaxpr, consts)


def _final_results(source: CompiledKernel, buffers: dict[Any, Any]) -> list[Any]:
    """Return the results of a kernel's Fusion, with the partials of a split reduction combined."""
    results = {tensor: buffers[buffer] for tensor, buffer in source.lowered.results.items()}
    for expr, parts in source.lowered.unfinished.items():
        shape = parts[0].shape
        programs = tuple(range(len(shape) - expr.output.ndim))
        monoid = CombinePartials(expr.monoid)
        totals = reduce_arrays(monoid, shape, programs, *map(buffers.get, parts))
        results.update(zip(expr.outputs, totals, strict=True))
    return [results[tensor] for tensor in source.fusion.outputs]
